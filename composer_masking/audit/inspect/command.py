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
from composer_masking.algorithms.skip_masked_tokens import SkipMaskedTokens
from composer_masking.audit.foundry.config import build_algorithms, validate
from composer_masking.audit.foundry.loading import build_loader, build_tokenizer
from composer_masking.audit.inspect.estimate import Estimate
from composer_masking.audit.inspect.findings import Losses
from composer_masking.audit.inspect.report import InspectReport, Span
from composer_masking.batches import by_name
from composer_masking.errors import MaskingError
from composer_masking.masks import MaskRule, get_token_labels
from composer_masking.plan.examples import ExampleBatch, read_examples
from composer_masking.plan.weighting import Weighting
from composer_masking.trainer.options import StepOptions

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
    options = _options_for(config)
    weighting, rule = options.weighting, _rule_for(config, options.weighting)
    drop_last = config["train_loader"].get("drop_last", False)
    if "drop_last" in config["train_loader"]:
        config["train_loader"]["drop_last"] = False  # So that every row is seen.
    size = config.get("device_train_microbatch_size", "auto")
    reproducibility.seed_all(config.get("seed", 17))
    tokenizer = build_tokenizer(config)
    losses = Losses(tokenizer, rule)
    tally = _Tally()
    estimate = Estimate(config, options, tokenizer, rows if size == "auto" else size)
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
            batch = by_name(data_spec.batch_transforms(raw), weighting.target_key)
            get_token_labels(batch)
            source = read_examples(batch, rule, Weighting())
            tally.add(source)
            estimate.add(source, rule)
            losses.add_batch(batch, source.weights != 0, source.real[-1])
            wanted = min(request.samples - len(samples), len(source.examples))
            samples += [list(_spans(source, row, tokenizer)) for row in range(wanted)]
            progress(tally.batches, total)
            caught.clear()
        if (num_rows := _length(getattr(loader, "dataset", None))) and loader.batch_size:
            losses.add_last_batch(num_rows, loader.batch_size, request.world_size, drop_last)
    if not tally.batches:
        raise MaskingError("the train loader gave no batch; give it data")

    is_complete = tally.batches != request.max_batches or tally.batches == length
    notes = estimate.notes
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
        skipping=estimate.positions,
        findings=list(losses.findings(is_complete=is_complete)),
        samples=samples,
        notes=notes,
    )


class _Tally:
    """Histograms, whose size follows the width of a row and not the number of rows."""

    def __init__(self) -> None:
        self.batches = 0
        self.per_row: dict[str, Counter[int]] = {
            key: Counter() for key in ("slots", "real_tokens", "targets")
        }

    def add(self, source: ExampleBatch) -> None:
        self.batches += 1
        rows = [example.counts for example in source.examples]
        self.per_row["slots"][sum(source.widths)] += len(rows)
        self.per_row["real_tokens"].update(int(row.tokens) for row in rows)
        self.per_row["targets"].update(int(row.targets) for row in rows)


def _options_for(config: dict[str, Any]) -> StepOptions:
    """The config's own, with the defaults of ``skip_masked_tokens`` if it is not listed."""
    algorithms = [each for each in build_algorithms(config) if isinstance(each, StepAlgorithm)]
    is_listed = any(isinstance(each, SkipMaskedTokens) for each in algorithms)
    return collect_options(algorithms if is_listed else [*algorithms, SkipMaskedTokens()])


def _rule_for(config: dict[str, Any], weighting: Weighting) -> MaskRule:
    # No model is run. A seq2seq batch says what it is, and so does a masking collator.
    is_masked_lm = (config["train_loader"].get("dataset") or {}).get("mlm_probability") is not None
    shifts = not is_masked_lm if weighting.shift_labels is None else weighting.shift_labels
    return weighting.rule(shifts=shifts)


def _spans(source: ExampleBatch, row: int, tokenizer: Any) -> Iterator[Span]:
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

    inputs, labels = source.batch["input_ids"][row], source.batch["labels"][row]
    scored, real = source.weights[row] != 0, [side[row] for side in source.real]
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
