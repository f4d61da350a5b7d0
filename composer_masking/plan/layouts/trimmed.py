"""Rows grouped by the columns that they need, with the rest cut away."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from composer_masking.errors import require_number
from composer_masking.plan.costs import Costs
from composer_masking.plan.cutting import cheapest_cut
from composer_masking.plan.examples import Example, ExampleBatch, with_mates
from composer_masking.plan.layouts.base import Group, Layout
from composer_masking.plan.layouts.padded import rectangle, rows_of
from composer_masking.plan.microbatch import Microbatch
from composer_masking.plan.paths import Path
from composer_masking.plan.rows import is_per_position, map_columns, side_of
from composer_masking.plan.shapes import Rounding

# Tensor cores want multiples of 8.
WIDTH_MULTIPLE = 8


def whole_rows(microbatch_size: float) -> int:
    return math.floor(require_number("the microbatch size", microbatch_size, 1, math.inf))


@dataclass(frozen=True)
class Trimmed(Layout):
    trims_left: bool = False
    rounding: Rounding = Rounding(WIDTH_MULTIPLE)
    costs: Costs = Costs()

    def paths(self, source: ExampleBatch) -> list[Path]:
        return [
            Path(leader, sum(sum(self._widths(source, [each])) for each in with_mates([leader])))
            for leader in source.leaders
            if leader.is_needed
        ]

    def cut(self, source: ExampleBatch, microbatch_size: float) -> list[Group]:
        size = whole_rows(microbatch_size)
        return self._cut(source, size, math.ceil(len(source.leaders) / size))

    def spread(
        self, source: ExampleBatch, microbatch_size: float, cut: list[Group], turns: int
    ) -> list[Group]:
        free = replace(self, costs=replace(self.costs, microbatch=0))
        cut = free._cut(source, whole_rows(microbatch_size), turns)
        # The largest comes first on every rank, so that like meets like.
        return sorted(cut, key=lambda group: self.cost(source, [group]), reverse=True)

    def cost(self, source: ExampleBatch, cut: list[Group]) -> float:
        rows = (len(group) * self._row_cost(self._widths(source, group)) for group in cut)
        return sum(rows) + len(cut) * self.costs.microbatch

    def lay_out(self, source: ExampleBatch, group: Group) -> Microbatch:
        batch, label_weights = rows_of(source, group)
        widths, full = self._widths(source, group), source.widths
        if widths == full:
            return rectangle(source, group, batch, label_weights, widths)
        first_columns = [min(self._start(example), full[0] - widths[0]) for example in group]
        starts = torch.tensor(first_columns) if any(first_columns) else None
        if starts is not None and batch.get("position_ids") is None:
            # The model would count from 0 again, and learned positions would move.
            batch["position_ids"] = torch.arange(full[0])[None]

        def crop_column(key: Any, value: Any) -> Any:
            return _crop(value, full[side_of(key)], widths[side_of(key)], starts)

        batch, label_weights = (map_columns(each, crop_column) for each in (batch, label_weights))
        return rectangle(source, group, batch, label_weights, widths)

    def cheapest_group(self, source: ExampleBatch, microbatch_size: float) -> Group:
        return [min(source.examples, key=lambda each: each.spans[0].stop - self._start(each))]

    def _start(self, example: Example) -> int:
        return example.spans[0].start if self.trims_left else 0

    def _widths(self, source: ExampleBatch, group: Group) -> list[int]:
        """The group's width on each side: the inputs, then any decoder."""
        widths = []
        for side, full in enumerate(source.widths):
            needed = max(each.spans[side].stop - self._start(each) for each in group)
            widths.append(self.rounding.up(needed, full))
        return widths

    def _row_cost(self, widths: Sequence[int]) -> int:
        return round(sum(map(self.costs.of_sequence, widths)))

    def _cut(self, source: ExampleBatch, size: int, max_groups: int) -> list[Group]:
        needed = [example for example in source.leaders if example.is_needed]
        if not needed:
            return []
        widths = {example.row: self._widths(source, with_mates([example])) for example in needed}

        def cut_sorted_by(side: int) -> list[Group]:
            order = sorted(needed, key=lambda example: widths[example.row][side], reverse=True)
            # No one order sorts both sides of a seq2seq batch. The widest row still to come bounds
            # each side from above, and is exact for the sorted one.
            sides = zip(*(widths[example.row] for example in order[::-1]), strict=True)
            bounds = list(zip(*(accumulate(each, max) for each in sides), strict=True))[::-1]
            cut = cheapest_cut(
                list(map(sum, bounds)),
                max_groups,
                size * source.room,
                row_costs=list(map(self._row_cost, bounds)),
                price=self.costs.microbatch,
            )
            return [with_mates(order[start:end]) for start, end in pairwise(cut)]

        cuts = [cut_sorted_by(side) for side in range(len(source.widths))]
        return cuts[0] if len(cuts) == 1 else min(cuts, key=lambda cut: self.cost(source, cut))


def _crop(value: Any, full_width: int, width: int, starts: Tensor | None) -> Any:
    """Keep ``width`` columns of a per-position tensor, from each row's start or from column 0."""
    if isinstance(value, Mapping):
        return {key: _crop(inner, full_width, width, starts) for key, inner in value.items()}
    if not is_per_position(value, full_width):
        return value
    if starts is None:
        return value[:, :width].contiguous()
    rows = torch.arange(len(starts))[:, None]
    return value.expand(len(starts), *value.shape[1:])[rows, starts[:, None] + torch.arange(width)]
