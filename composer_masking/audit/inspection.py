"""`composer-masking inspect`: walk the train loader, keeping only counts and a few rows."""

import itertools
import re
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sized
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from composer.utils import reproducibility
from torch import Tensor

from composer_masking.algorithms.base import StepAlgorithm, collect_options
from composer_masking.audit.config import build_algorithms, validate
from composer_masking.audit.findings import Losses
from composer_masking.audit.loading import build_loader, build_tokenizer
from composer_masking.audit.report import InspectReport, Span
from composer_masking.errors import MaskingError
from composer_masking.masks import MaskRule
from composer_masking.step.targets import CountedBatch, count_rows
from composer_masking.step.trimming import group_rows, measure_spans

Progress = Callable[[int, int | None], None]  # Batches done, and how many there are if known.


@dataclass(frozen=True)
class InspectRequest:
    samples: int = 3
    max_batches: int | None = None
    world_size: int = 1
    read_remote: bool = False


def run_inspection(
    config: dict[str, Any], request: InspectRequest, caught: list[Any], progress: Progress
) -> InspectReport:
    """``caught`` collects warnings, where alone llm-foundry counts the rows that it drops."""
    validate(config)
    rows, spare = divmod(config["global_train_batch_size"], request.world_size)
    if spare:
        raise MaskingError(
            f"global_train_batch_size does not divide over {request.world_size} ranks"
        )
    rule, drop_last = _rule_for(config), config["train_loader"].get("drop_last", False)
    if "drop_last" in config["train_loader"]:
        config["train_loader"]["drop_last"] = False  # So that every row is seen.
    size = config.get("device_train_microbatch_size", "auto")
    reproducibility.seed_all(config.get("seed", 17))
    tokenizer = build_tokenizer(config)
    losses = Losses(tokenizer, rule)
    tally = _Tally(rows if size == "auto" else size)
    samples: list[list[Span]] = []

    with tempfile.TemporaryDirectory() as scratch:
        data_spec = build_loader(
            config, tokenizer, rows, Path(scratch), read_remote=request.read_remote
        )
        loader: Any = data_spec.dataloader
        for warning in caught:
            if dropped := re.match(r"Dropped (\d+) examples", str(warning.message)):
                losses.counts["rows_dropped"] = int(dropped[1])
        losses.watch(loader)
        length = _length(loader)
        total = min(filter(None, (length, request.max_batches)), default=None)
        for raw in itertools.islice(loader, request.max_batches):
            batch = data_spec.batch_transforms(raw)
            counted = count_rows(batch, rule, rule.weights(batch))
            tally.add(counted)
            losses.add_batch(batch, counted.weights != 0, counted.real[-1])
            wanted = min(request.samples - len(samples), counted.num_rows)
            samples += [list(_spans(counted, row, tokenizer)) for row in range(wanted)]
            progress(tally.batches, total)
            caught.clear()
        if (num_rows := _length(getattr(loader, "dataset", None))) and loader.batch_size:
            losses.add_last_batch(num_rows, loader.batch_size, request.world_size, drop_last)
    if not tally.batches:
        raise MaskingError("the train loader gave no batch; give it data")

    is_complete = tally.batches != request.max_batches or tally.batches == length
    notes = []
    if request.world_size == 1 and not drop_last:
        notes.append("on several ranks, rows may be repeated; give --world-size to count them")
    return InspectReport(
        batches=tally.batches,
        rows=tally.per_row["slots"].total(),
        is_complete=is_complete,
        totals={
            key: sum(n * times for n, times in seen.items()) for key, seen in tally.per_row.items()
        },
        per_row={key: _spread(seen) for key, seen in tally.per_row.items()},
        skipping=dict(tally.positions),
        findings=list(losses.findings(is_complete=is_complete)),
        samples=samples,
        notes=notes,
    )


class _Tally:
    """Histograms, whose size follows the width of a row and not the number of rows."""

    def __init__(self, microbatch_size: int) -> None:
        self.microbatch_size = microbatch_size
        self.batches = 0
        self.per_row: dict[str, Counter[int]] = {
            key: Counter() for key in ("slots", "real_tokens", "targets")
        }
        self.positions = {"body": 0, "head": 0, "stock_head": 0}

    def add(self, counted: CountedBatch) -> None:
        self.batches += 1
        targets = [int(count) for count in counted.row_counts["loss_generating"]]
        self.per_row["slots"][sum(side.shape[1] for side in counted.real)] += counted.num_rows
        self.per_row["real_tokens"].update(map(int, counted.row_counts["total"]))
        self.per_row["targets"].update(targets)
        spans = measure_spans(counted, keep_real_tokens=False, trim_left=counted.shifts)
        for group in group_rows(spans, self.microbatch_size):
            self.positions["body"] += len(group) * sum(spans.group_widths(group))
        self.positions["head"] += sum(targets)
        self.positions["stock_head"] += counted.weights.numel()


def _rule_for(config: dict[str, Any]) -> MaskRule:
    options = collect_options(
        [each for each in build_algorithms(config) if isinstance(each, StepAlgorithm)]
    )
    # No model is built. A seq2seq batch says what it is, and so does a masking collator.
    is_masked_lm = (config["train_loader"].get("dataset") or {}).get("mlm_probability") is not None
    return MaskRule(
        shift_labels=not is_masked_lm if options.shift_labels is None else options.shift_labels,
        ignore_index=options.ignore_index,
        mask_document_boundaries=options.mask_document_boundaries,
    )


def _spans(counted: CountedBatch, row: int, tokenizer: Any) -> Iterator[Span]:
    def group(tokens: Tensor, real: Tensor, scored: Tensor, unscored_kind: str) -> Iterator[Span]:
        kinds = [
            "trained" if is_scored else unscored_kind if is_real else "padding"
            for is_real, is_scored in zip(real.tolist(), scored.tolist(), strict=True)
        ]
        for kind, run in itertools.groupby(
            zip(kinds, tokens.tolist(), strict=True), lambda each: each[0]
        ):
            ids = [token for _, token in run]
            text = (
                "" if kind == "padding" else tokenizer.decode([each for each in ids if each >= 0])
            )
            yield Span(kind, len(ids), text)

    inputs, labels = counted.batch["input_ids"][row], counted.batch["labels"][row]
    scored, real = counted.weights[row] != 0, [side[row] for side in counted.real]
    if len(real) == 2:
        yield from group(inputs, real[0], real[0] & False, "input")
        yield from group(labels, real[1], scored, "prompt")
    else:
        yield from group(labels.where(scored, inputs), real[0], scored, "prompt")


def _spread(histogram: Counter[int]) -> dict[str, int]:
    values = sorted(histogram)
    ranks = list(itertools.accumulate(histogram[value] for value in values))
    return {
        name: next(
            value for value, rank in zip(values, ranks, strict=True) if rank >= share * ranks[-1]
        )
        for name, share in {"min": 0, "median": 0.5, "p90": 0.9, "max": 1}.items()
    }


def _length(value: object) -> int | None:
    try:
        return len(value) if isinstance(value, Sized) else None
    except TypeError:  # A DataLoader over an endless data set.
        return None
