"""Group rows by the columns that they need, and cut away the rest."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from composer_masking.step.cutting import cheapest_cut
from composer_masking.step.rows import ENCODER_KEYS, crop
from composer_masking.step.targets import CountedBatch

# Tensor cores want multiples of 8, and torch.compile wants few distinct shapes.
WIDTH_MULTIPLE = 8


@dataclass(frozen=True)
class RowSpans:
    """The columns that each row needs. Widths are per side: the inputs, then any decoder."""

    is_needed: list[bool]
    starts: list[int]
    widths: list[list[int]]
    full_widths: list[int]

    def group_widths(self, rows: Sequence[int]) -> list[int]:
        return [max(side[row] for row in rows) for side in self.widths]


def measure_spans(counted: CountedBatch, *, keep_real_tokens: bool, trim_left: bool) -> RowSpans:
    """Find what each row needs: its targets, whatever they attend to, and any term's tokens."""
    scored = counted.weights != 0
    whole_row = torch.full((counted.num_rows,), keep_real_tokens)
    for weights in counted.term_weights.values():
        whole_row |= (weights != 0).any(1)

    needs = [mask.clone() for mask in counted.real]
    if counted.shifts or len(needs) == 2:
        # Attention looks only backwards here, so nothing after the last target matters.
        needs[-1] = scored | (needs[-1] & whole_row[:, None])
    for weights in counted.term_weights.values():
        for side in needs:
            if weights.shape == side.shape and side.shape[1] > 1:
                side |= weights != 0
    if len(needs) == 2:
        # An encoder row of padding alone attends to all of it, so its width shows in the result.
        needs[0] |= ~needs[0].any(1, keepdim=True)

    first_real = counted.real[0].byte().argmax(1)
    starts = first_real if trim_left else torch.zeros_like(first_real)
    if trim_left:
        starts = torch.minimum(starts, needs[0].byte().argmax(1).where(needs[0].any(1), starts))
    widths = []
    for side in needs:
        ends = (side * torch.arange(1, side.shape[1] + 1)).amax(1)
        if side is needs[0]:
            ends = torch.maximum(ends, first_real + 1)
        rounded = ((ends - starts).clamp(min=1) + WIDTH_MULTIPLE - 1) // WIDTH_MULTIPLE
        widths.append((rounded * WIDTH_MULTIPLE).clamp(max=side.shape[1]).tolist())
    return RowSpans(
        is_needed=(scored.any(1) | whole_row).tolist(),
        starts=starts.tolist(),
        widths=widths,
        full_widths=[side.shape[1] for side in needs],
    )


def group_rows(spans: RowSpans, microbatch_size: int) -> list[list[int]]:
    """Group the needed rows into no more, and no larger, microbatches than stock would run."""
    rows = [row for row, is_needed in enumerate(spans.is_needed) if is_needed]
    if not rows:
        return []
    max_groups = math.ceil(len(spans.is_needed) / microbatch_size)
    max_positions = microbatch_size * sum(spans.full_widths)

    def cut_sorted_by(side: list[int]) -> list[list[int]]:
        order = sorted(rows, key=side.__getitem__, reverse=True)
        # No one order sorts both sides of a seq2seq batch. The widest row still to come bounds
        # each side from above, and is exact for the sorted one.
        bounds = [accumulate((each[row] for row in order[::-1]), max) for each in spans.widths]
        widths = [sum(sides) for sides in zip(*bounds, strict=True)][::-1]
        return [order[a:b] for a, b in pairwise(cheapest_cut(widths, max_groups, max_positions))]

    return min(
        map(cut_sorted_by, spans.widths),
        key=lambda groups: sum(len(group) * sum(spans.group_widths(group)) for group in groups),
    )


def trim(
    batch: dict[str, Any], weights: Tensor, spans: RowSpans, rows: Sequence[int]
) -> tuple[dict[str, Any], Tensor]:
    """Crop a microbatch that holds ``rows``, and its weights, to the columns that they need."""
    widths, full_widths = spans.group_widths(rows), spans.full_widths
    if widths == full_widths:
        return batch, weights
    first_columns = [min(spans.starts[row], full_widths[0] - widths[0]) for row in rows]
    starts = torch.tensor(first_columns) if any(first_columns) else None
    if starts is not None and batch.get("position_ids") is None:
        # The model would count from 0 again, and learned positions would move.
        batch = {**batch, "position_ids": torch.arange(full_widths[0])[None]}
    cropped = {}
    for key, value in batch.items():
        side = 0 if key in ENCODER_KEYS else -1
        cropped[key] = crop(value, full_widths[side], widths[side], starts)
    return cropped, crop(weights, full_widths[-1], widths[-1], starts)
