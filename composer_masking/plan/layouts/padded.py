"""Rows as the loader padded them, in its order: what stock Composer runs."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from composer_masking.batches import by_name
from composer_masking.errors import MaskingError
from composer_masking.plan.counts import Over, Unit
from composer_masking.plan.examples import ExampleBatch, with_mates
from composer_masking.plan.layouts.base import Group, Layout
from composer_masking.plan.microbatch import Microbatch, Targets
from composer_masking.plan.rows import take_rows


@dataclass(frozen=True)
class Padded(Layout):
    reorders_rows = False
    #: What a microbatch's rows × width must be a multiple of, wherever stock's is.
    positions_multiple: int = 1

    def cut(self, source: ExampleBatch, microbatch_size: float) -> list[Group]:
        if not isinstance(microbatch_size, int):
            raise MaskingError(
                f"the microbatch size is {microbatch_size!r}, and Composer's default split_batch "
                "does not support floating point sizes; give a whole number without a decimal point"
            )
        # A classifier need not know how to ignore a label, so its rows without one are left out.
        examples = [each for each in source.leaders if each.is_needed or not source.has_row_labels]
        starts = range(0, len(examples), microbatch_size)
        return [with_mates(examples[start : start + microbatch_size]) for start in starts]

    def lay_out(self, source: ExampleBatch, group: Group) -> Microbatch:
        return rectangle(source, group, *rows_of(source, group), source.widths)

    def cheapest_group(self, source: ExampleBatch, microbatch_size: float) -> Group:
        # A classifier may normalise over its rows, which fails on one.
        fits_one_row = not source.has_row_labels and all(
            width % self.positions_multiple == 0 for width in source.widths
        )
        return source.examples[: 1 if fits_one_row else int(microbatch_size)]


class AsGiven(Layout):
    """A piece that the DataSpec has cut already, and that may hold anything."""

    reorders_rows = False

    def cut(self, source: ExampleBatch, microbatch_size: float) -> list[Group]:
        return [source.examples]

    def lay_out(self, source: ExampleBatch, group: Group) -> Microbatch:
        return rectangle(source, group, source.batch, source.label_weights, source.widths)

    def cheapest_group(self, source: ExampleBatch, microbatch_size: float) -> Group:
        return source.examples


def rows_of(source: ExampleBatch, group: Group) -> tuple[Any, dict[Over, Tensor]]:
    """The group's rows of the batch, and of its label weights."""
    rows = [example.row for example in group]
    weights = {over: each[rows] for over, each in source.label_weights.items()}
    return take_rows(source.batch, rows, len(source.examples)), weights


def rectangle(
    source: ExampleBatch,
    group: Group,
    batch: Any,
    label_weights: Mapping[Over, Tensor],
    widths: list[int],
) -> Microbatch:
    """A microbatch with one example to a row, and one output position to a label."""
    weights, offset = label_weights[Unit.TARGETS], int(source.shifts)
    index = weights.flatten().nonzero()[:, 0]
    targets = Targets(
        labels=by_name(batch, source.target_key)["labels"].cpu().flatten()[index],
        weights=weights.flatten()[index],
        rows=index // weights[0].numel(),
        positions=index - offset,
        output_shape=tuple(weights.shape),
        offset=offset,
    )
    return Microbatch(
        batch=batch,
        targets=targets,
        row_counts=tuple(example.counts for example in group),
        label_weights=label_weights,
        body_positions=len(group) * sum(widths),
    )
