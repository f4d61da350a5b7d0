"""Build the loader ``masked_finetuning``: a plain DataLoader, for any trainer."""

import math
import warnings
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils.data import DataLoader

from composer_masking.config import DEFAULT_SEED, IGNORE_INDEX, LoaderOptions
from composer_masking.data.prepared import Mixture, OnceEach
from composer_masking.data.settings import Settings, read_settings
from composer_masking.data.summary import Summary
from composer_masking.errors import MaskingError, counted, naming_what_to_install, require_count
from composer_masking.plan.columns import pad_examples
from composer_masking.plan.dataset_info import (
    NUM_SAMPLES,
    UNNAMED,
    WHERE,
    DatasetInfo,
    Holdout,
    RowKind,
)


def build_loader(
    tokenizer: Any,
    device_batch_size: int,
    options: LoaderOptions,
    *,
    rank: int = 0,
    world_size: int = 1,
    seed: int = DEFAULT_SEED,
) -> DataLoader[Any]:
    """Return one rank's loader, with its ``dataset_info``. All ranks must call.

    The run's ``seed`` orders the rows, unless the dataset has a ``shuffle_seed``.
    """
    settings, drop_last = read_settings(options.dataset, holdout=options.holdout), options.drop_last
    require_count("the device batch size", device_batch_size)
    if tokenizer is None:
        raise MaskingError("masked_finetuning needs a tokenizer", "add one to the config")
    if world_size % settings.replication:
        raise MaskingError(
            f"replication is {settings.replication}, which does not divide "
            f"{counted(world_size, 'rank')}",
            "change one of them",
        )
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token  # As `finetuning` does, so exports are alike.

    batch_size = int(device_batch_size * (settings.packing_ratio or 1))
    order = _seed_of_the_order(settings, seed)
    rows, sampler = _open(settings, order, tokenizer, batch_size), None
    if not settings.is_streamed:
        shards, shard = world_size // settings.replication, rank // settings.replication
        sampler = OnceEach(rows, shards, shard, settings.shuffle, order or 0, drop_last)
    summary = rows.summary
    for message in summary.warnings() if rank == 0 else ():
        warnings.warn(message, stacklevel=2)
    weights = _source_weights(settings, summary)
    dataset_info = _describe(settings, rows, tokenizer, weights)
    _require_rows(settings, rows)
    require_few_lost(dataset_info, settings)
    if not rows.tokenizers[0].chats.template.is_borrowed:
        tokenizer.chat_template = dataset_info.chat_template  # For later loaders too.
    if settings.packing_ratio is None:
        ratio = settings.reading.max_seq_len * summary.rows / summary.tokens
        batch_size = max(math.floor(device_batch_size * ratio), device_batch_size)
    rows.batch_size = batch_size  # The order of each epoch depends on it.
    if drop_last and len(sampler or rows) < batch_size:
        raise MaskingError(
            f"each rank has {counted(len(sampler or rows), 'row')}, fewer than its batch of "
            f"{batch_size}, and drop_last would drop them all",
            "set drop_last: false, or lower the batch size",
        )

    for_workers = {
        name: getattr(options, name)
        for name in ("prefetch_factor", "persistent_workers", "timeout")
    }
    loader: Any = DataLoader(
        rows,
        batch_size,
        sampler=sampler,
        collate_fn=Collator(dataset_info, weights),
        drop_last=drop_last,
        num_workers=options.num_workers,
        pin_memory=options.pin_memory and torch.cuda.is_available(),
        **(for_workers if options.num_workers else {}),
    )
    loader.dataset_info = dataset_info
    return loader


def _seed_of_the_order(settings: Settings, run_seed: int) -> int | None:
    follows_the_run = settings.shuffle_seed is None and settings.reading.reading_version > 1
    if follows_the_run and run_seed != DEFAULT_SEED:
        # Not the run's seed itself: an epoch's is one more than the last one's.
        return zlib.crc32(str(run_seed).encode()) // 2
    return settings.shuffle_seed


def _open(settings: Settings, order: int | None, tokenizer: Any, batch_size: int) -> Any:
    if not settings.is_streamed:
        return Mixture(settings, tokenizer)
    with naming_what_to_install("a source of MDS shards"):
        from composer_masking.data.streams import Streams

    return Streams(replace(settings, shuffle_seed=order), tokenizer, batch_size)


def _require_rows(settings: Settings, rows: Any) -> None:
    for source, summary in zip(settings.sources, rows.summaries, strict=True):
        if not source.is_switched_off:
            summary.require_targets(source, settings.reading)
    if settings.holdout and not rows.summary.held_out_rows:
        raise MaskingError(
            f"validation_fraction {settings.reading.validation_fraction:g} holds out none of the "
            f"{counted(rows.summary.useful_rows, 'row')}",
            "raise it, choose another shuffle_seed, or leave the eval_loader out",
        )
    if not (rows.summary.rows and len(rows)):
        raise MaskingError("no row is left to train on", "raise a source's repeat or choose")


def require_few_lost(dataset_info: DatasetInfo, settings: Settings) -> None:
    """Refuse a source that loses more of its targets than ``max_lost`` allows."""
    for targets in dataset_info.targets:
        if targets.lost_share > settings.max_lost:
            splitting = "" if settings.reading.too_long == "split" else " set too_long: split,"
            raise MaskingError(
                f"{targets.label} loses {targets.lost:,} of its {targets.kept + targets.lost:,} "
                f"targets ({targets.lost_share:.0%}) at max_seq_len {dataset_info.max_seq_len}, "
                f"and max_lost is {settings.max_lost:g}",
                f"set max_seq_len to {targets.needed_length} to keep them all,{splitting} or raise "
                "max_lost",
            )


def _source_weights(settings: Settings, summary: Summary) -> dict[str, float]:
    if settings.sources[0].name is not None:
        return {str(source.name): source.weight for source in settings.sources}
    # A stream that was not checked may yet hold rows without a name.
    return dict.fromkeys([*summary.sources, *([UNNAMED] if settings.is_streamed else [])], 1.0)


def _describe(
    settings: Settings, rows: Any, tokenizer: Any, weights: Mapping[str, float]
) -> DatasetInfo:
    summary, reading, template = rows.summary, settings.reading, rows.tokenizers[0].chats.template
    has_template = not template.is_borrowed or "template_borrowed:" in summary.notes
    weighted = (f"the source {name!r}" for name, weight in weights.items() if weight not in (0, 1))
    first_row_weight = next(weighted, summary.weighted.get("row"))
    return DatasetInfo(
        kinds={RowKind(kind): where for kind, where in summary.kinds.items()},
        max_seq_len=reading.max_seq_len,
        has_decoder=not reading.decoder_only_format,
        pad_token=tokenizer.pad_token_id or 0,
        tokenizer=tokenizer,
        pad_to_multiple_of=settings.pad_to_multiple_of,
        source_names=tuple(weights) if any(summary.sources.values()) else (),
        first_weight=first_row_weight or summary.weighted.get("target"),
        first_row_weight=first_row_weight,
        columns=tuple(summary.columns),
        end_token=summary.end_token,
        chat_template=template.source if has_template else None,
        targets=tuple(
            part.targets_of(source)
            for source, part in zip(settings.sources, rows.summaries, strict=True)
            if not source.is_switched_off
        ),
        max_lost=settings.max_lost,
        holdout=Holdout(reading.validation_fraction, reading.validation_seed, settings.holdout),
        labels=_weigh_labels(settings, rows.summaries),
    )


def _weigh_labels(settings: Settings, summaries: list[Summary]) -> tuple[float, float]:
    desirable = undesirable = 0.0
    for source, part in zip(settings.sources, summaries, strict=True):
        options, rows = source.options, part.rows or 1
        amount = options.get("choose", options.get("proportion", options.get("repeat", 1) * rows))
        desirable += source.weight * amount / rows * part.desirable
        undesirable += source.weight * amount / rows * part.undesirable
    return desirable, undesirable


@dataclass(frozen=True)
class Collator:
    """Makes a batch of stored rows."""

    dataset_info: DatasetInfo
    #: Every source that a row can have, in the order of their ids.
    source_weights: Mapping[str, float]

    def __call__(self, rows: Sequence[Mapping[str, Any] | None]) -> dict[str, Any]:
        dataset_info = self.dataset_info
        ids = {name: at for at, name in enumerate(self.source_weights)}
        present = [row for row in rows if row is not None]
        entries = [(row, at) for row in present for at in range(len(row["examples"]))]
        entries = entries or [(self._nothing(), 0)]
        weights = [row["weight"] * self.source_weights[row["source"]] for row, _ in entries]
        batch: dict[str, Any] = pad_examples(
            [row["examples"][at] for row, at in entries],
            weights,
            pad_token=dataset_info.pad_token,
            has_decoder=dataset_info.has_decoder,
            multiple=dataset_info.pad_to_multiple_of,
        )
        batch["source_id"] = torch.tensor([ids[row["source"]] for row, _ in entries])
        batch[NUM_SAMPLES] = torch.tensor([int(at == 0) for _, at in entries])
        batch[NUM_SAMPLES][0] += len(present) - batch[NUM_SAMPLES].sum()  # Rows without examples.
        batch[WHERE] = [row["where"] for row, _ in entries]
        if RowKind.ANSWERS in dataset_info.kinds:
            return batch
        batch["group"] = torch.tensor([at == 0 for _, at in entries]).cumsum(0) - 1
        batch["row_weight"] = torch.tensor(weights)
        if RowKind.PROMPTS in dataset_info.kinds:
            texts = {key: [row[key] for row, _ in entries] for key in ("prompt", "columns")}
            return {**batch, **texts}
        batch["desirable"] = torch.tensor([row["desirable"][at] for row, at in entries])
        return batch

    def _nothing(self) -> dict[str, Any]:
        """Return a row without targets, for a rank whose last batch is empty."""
        example = {
            "input_ids": [self.dataset_info.pad_token],
            "labels": [IGNORE_INDEX],
            "weights": [0],
        }
        return {
            "examples": [example],
            "weight": 0.0,
            "source": next(iter(self.source_weights)),
            "desirable": [True],
            "prompt": "",
            "columns": "{}",
            "where": "",
        }
