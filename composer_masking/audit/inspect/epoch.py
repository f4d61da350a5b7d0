"""Walk one epoch of a loader as its ranks would, keeping only counts and a few examples."""

import copy
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sized
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, DistributedSampler

from composer_masking.audit.inspect.findings import FindingCounts
from composer_masking.audit.inspect.scanning import TextComparer
from composer_masking.plan.dataset_info import NUM_SAMPLES, RowKind, dataset_info_of
from composer_masking.plan.documents import first_tokens, marks_documents
from composer_masking.plan.examples import ExampleBatch


class Epoch:
    """One epoch of a loader on all ranks. ``loader`` is one rank's, and keeps its last batch."""

    def __init__(
        self, loader: Any, world_size: int, drop_last: bool, comparer: TextComparer
    ) -> None:
        self.cases, self._comparer = FindingCounts(), comparer
        self._loader, self._world_size, self._drop_last = loader, world_size, drop_last
        self._dataset_info = dataset_info_of(loader)
        self.ranks = list(self._loaders_of_ranks())
        self.batches = self.data_rows = 0
        #: Histograms, whose size follows the width of an example and not their number.
        self.per_example: dict[str, Counter[int]] = {
            key: Counter() for key in ("slots", "real_tokens", "targets")
        }
        self.sources: dict[str, Counter[str]] = defaultdict(Counter)

    def __iter__(self) -> Iterator[Any]:
        for step in itertools.zip_longest(*self.ranks):
            yield from (batch for batch in step if batch is not None)

    @property
    def length(self) -> int | None:
        try:
            return sum(map(len, self.ranks))
        except TypeError:  # An endless loader.
            return None

    @property
    def is_ours(self) -> bool:
        return self._dataset_info is not None

    @property
    def has_prompts(self) -> bool:
        return self._dataset_info is not None and RowKind.PROMPTS in self._dataset_info.kinds

    def add(self, source: ExampleBatch, *, documents_attend: bool) -> None:
        batch, self.batches = source.batch, self.batches + 1
        counts = [example.counts for example in source.examples]
        self.per_example["slots"][sum(source.widths)] += len(counts)
        self.per_example["real_tokens"].update(int(count.tokens) for count in counts)
        self.per_example["targets"].update(int(count.targets) for count in counts)
        is_packed = _packer_of(self._loader) is not None
        rows = batch.get(NUM_SAMPLES, first_tokens(batch).sum(1) if is_packed else None)
        rows = torch.ones(len(counts), dtype=torch.long) if rows is None else rows
        self.data_rows += int(rows.sum())
        if self._dataset_info is not None and self._dataset_info.source_names:
            for number, row, count in zip(batch["source_id"], rows.tolist(), counts, strict=True):
                shares = {"rows": row, "targets": count.targets, "weight": count.weight}
                self.sources[self._dataset_info.source_names[number]].update(shares)
        self._add_faults(source, documents_attend)

    def finish(self) -> None:
        """Add the findings that show only once the whole epoch has been walked."""
        self._add_last_batch()
        packers = list(filter(None, map(_packer_of, self.ranks)))
        for packer in packers:
            self.cases.add("packing_leftovers", 0)
            for _, example in packer._leftover_bins:
                tokens = example["input_ids"][example["sequence_id"] == 0].tolist()
                self._case("packing_leftovers", int((example["labels"][1:] >= 0).sum()), tokens)

    def _loaders_of_ranks(self) -> Iterator[Any]:
        loader, size = self._loader, self._world_size
        if not isinstance(loader, DataLoader) or loader.batch_size is None:
            yield loader
            return
        sampler, is_dealt = loader.sampler, isinstance(loader.sampler, DistributedSampler)
        if not (is_dealt or isinstance(loader.dataset, torch.utils.data.IterableDataset)):
            yield loader
            return
        for rank in range(size if is_dealt else 1):
            dealt: Any = None
            if isinstance(sampler, DistributedSampler):
                arguments = size, rank, sampler.shuffle, sampler.seed, self._drop_last
                dealt = type(sampler)(loader.dataset, *arguments)
            tokenizer = self._comparer.tokenizer
            yield DataLoader(
                loader.dataset,
                loader.batch_size,
                sampler=dealt,
                # Each rank's packer has leftovers of its own.
                collate_fn=copy.deepcopy(loader.collate_fn, {id(tokenizer): tokenizer}),
                drop_last=self._drop_last,
            )

    def _add_last_batch(self) -> None:
        loader, size = self._loader, self._world_size
        if not (isinstance(loader, DataLoader) and loader.batch_size):
            return
        if not isinstance(loader.dataset, Sized):
            return
        num_rows, sampler = len(loader.dataset), loader.sampler
        order = list(sampler) if isinstance(sampler, DistributedSampler) else None
        if self._drop_last:
            kind, count, place = "last_batch_dropped", num_rows % (loader.batch_size * size), -1
            self.cases.loses_every_row = count == num_rows
        else:
            kind, count, place = "rows_repeated", 0 if self._dataset_info else -num_rows % size, 0
        self._case(kind, count, _tokens_of(loader.dataset[order[place]]) if order and count else [])

    def _add_faults(self, source: ExampleBatch, documents_attend: bool) -> None:
        batch, tokenizer, real = source.batch, self._comparer.tokenizer, source.real[-1]
        labelled, shift = batch["labels"] >= 0, int(source.shifts)
        is_empty = ~source.weights.any(1) & (
            source.real[0].sum(1) > 1 if self._dataset_info else True
        )
        faults = {"labelled_padding": (labelled & ~(real & real.roll(shift, 1)))[:, shift:]}
        if not self.has_prompts:
            faults["rows_without_targets"] = is_empty[:, None]
        if shift and self._dataset_info is None:
            is_eos = batch["input_ids"] == tokenizer.eos_token_id
            is_lost = (is_eos & real & ~labelled)[:, 1:] & labelled[:, :-1]
            faults["eos_never_trained"] = is_lost & (
                tokenizer.eos_token_id == tokenizer.pad_token_id
            )
        for kind, where in faults.items():
            row = int(where.any(1).byte().argmax())
            tokens = batch["input_ids"][row][source.real[0][row]]
            self._case(kind, int(where.sum()), self._first_document(batch, row, tokens))
        if shift and marks_documents(batch):
            documents = first_tokens(batch).cumsum(1) * real
            row = int(documents.amax(1).argmax())
            count = int((documents.amax(1) - 1).clamp(min=0).sum()) * documents_attend
            self._case(
                "documents_attend", count, batch["input_ids"][row][documents[row] == 2].tolist()
            )

    def _first_document(self, batch: Any, row: int, tokens: Tensor) -> list[int]:
        if _packer_of(self._loader) is None:
            return tokens.tolist()
        return batch["input_ids"][row][batch["sequence_id"][row] == 0].tolist()

    def _case(self, kind: str, count: int, tokens: list[int]) -> None:
        is_first = count and not self.cases.counts[kind]
        example = self._comparer.start_of(tokens) if is_first and tokens else None
        self.cases.add(kind, count, example=example, tokens=tokens or None)


def _packer_of(loader: Any) -> Any:
    collator = getattr(loader, "collate_fn", None)
    while collator is not None and not hasattr(collator, "_leftover_bins"):
        collator = getattr(collator, "base_collator", None)
    return collator


def _tokens_of(row: Any) -> list[int]:
    """Return the start of a row, as our loader or `finetuning` stores it."""
    parts = (row.get("examples") or row.get("turns")) if isinstance(row, Mapping) else None
    return list(parts[0]["input_ids"]) if parts else []
