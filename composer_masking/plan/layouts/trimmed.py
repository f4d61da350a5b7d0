"""Rows grouped by the columns that they need, with the rest cut away."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from composer_masking.errors import require_number
from composer_masking.plan.cutting import cheapest_cut
from composer_masking.plan.examples import Example, ExampleBatch
from composer_masking.plan.layouts.base import Group, Layout
from composer_masking.plan.layouts.padded import rectangle, rows_of
from composer_masking.plan.microbatch import Microbatch
from composer_masking.plan.rows import map_columns

ENCODER_KEYS = frozenset(
    "input_ids inputs_embeds attention_mask token_type_ids position_ids sequence_id".split()
)
# Tensor cores want multiples of 8, and torch.compile wants few distinct shapes.
WIDTH_MULTIPLE = 8


@dataclass(frozen=True)
class Trimmed(Layout):
    trims_left: bool = False
    width_multiple: int = WIDTH_MULTIPLE

    def cut(self, source: ExampleBatch, microbatch_size: float) -> list[Group]:
        size = math.floor(require_number("the microbatch size", microbatch_size, 1, math.inf))
        needed = [example for example in source.examples if example.is_needed]
        if not needed:
            return []
        max_groups = math.ceil(len(source.examples) / size)
        widths = {example.row: self._widths(source, [example]) for example in needed}

        def cut_sorted_by(side: int) -> list[Group]:
            order = sorted(needed, key=lambda example: widths[example.row][side], reverse=True)
            # No one order sorts both sides of a seq2seq batch. The widest row still to come bounds
            # each side from above, and is exact for the sorted one.
            sides = zip(*(widths[example.row] for example in order[::-1]), strict=True)
            bounds = zip(*(accumulate(each, max) for each in sides), strict=True)
            cut = cheapest_cut(list(map(sum, bounds))[::-1], max_groups, size * sum(source.widths))
            return [order[start:end] for start, end in pairwise(cut)]

        cuts = [cut_sorted_by(side) for side in range(len(source.widths))]
        if len(cuts) == 1:
            return cuts[0]
        return min(cuts, key=lambda cut: sum(self._positions(source, group) for group in cut))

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
            side = 0 if key in ENCODER_KEYS else -1
            return _crop(value, full[side], widths[side], starts)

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
            widths.append(min(math.ceil(needed / self.width_multiple) * self.width_multiple, full))
        return widths

    def _positions(self, source: ExampleBatch, group: Group) -> int:
        return len(group) * sum(self._widths(source, group))


def _crop(value: Any, full_width: int, width: int, starts: Tensor | None) -> Any:
    """Keep ``width`` columns of a per-position tensor, from each row's start or from column 0."""
    if isinstance(value, Mapping):
        return {key: _crop(inner, full_width, width, starts) for key, inner in value.items()}
    if not isinstance(value, Tensor) or value.ndim < 2 or value.shape[1] != full_width:
        return value
    if starts is None:
        return value[:, :width].contiguous()
    rows = torch.arange(len(starts))[:, None]
    return value.expand(len(starts), *value.shape[1:])[rows, starts[:, None] + torch.arange(width)]
