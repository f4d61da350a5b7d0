"""Several examples to a row, which MPT's ``sequence_id`` keeps apart."""

import math
from bisect import bisect_left, insort
from dataclasses import dataclass, replace

import torch

from composer_masking.plan.examples import Example, ExampleBatch, with_mates
from composer_masking.plan.layouts.base import Group, Layout
from composer_masking.plan.layouts.trimmed import Trimmed, whole_rows
from composer_masking.plan.microbatch import Microbatch
from composer_masking.plan.paths import Path


class _Rows(list[Example]):
    """A group, and how its examples are put into rows."""

    def __init__(self, rows: list[list[Example]]) -> None:
        super().__init__(example for row in rows for example in row)
        self.rows = rows


@dataclass(frozen=True)
class Packed(Layout):
    """For a causal model, and rows that are padded on the right."""

    #: What runs a batch that packing would not make cheaper. Its costs are this layout's too.
    plainer: Trimmed = Trimmed()

    def paths(self, source: ExampleBatch) -> list[Path]:
        needed = (each for each in source.leaders if each.is_needed)
        return [Path(each, sum(map(_length, with_mates([each])))) for each in needed]

    def or_simpler(self, source: ExampleBatch, microbatch_size: float) -> Layout:
        if any(example.mates for example in source.examples):
            return self.plainer
        cut, costs = self.cut(source, microbatch_size), self.plainer.costs
        packed = sum(
            costs.microbatch + len(rows) * costs.of_sequence(self._width(source, rows))
            for rows in map(_rows_of, cut)
        )
        trimmed = self.plainer.cost(source, self.plainer.cut(source, microbatch_size))
        return self if packed < trimmed else self.plainer

    def cut(self, source: ExampleBatch, microbatch_size: float) -> list[Group]:
        needed = [each for each in source.examples if each.is_needed]
        if not needed:
            return []
        # Attention costs more in a wider row, so none is wider than the longest example needs.
        needed.sort(key=_length, reverse=True)
        width = self._width(source, [needed[:1]])
        rows: list[list[Example]] = []
        spaces: list[tuple[int, int]] = []  # The room that is left in a row, and that row.
        for example in needed:
            at = bisect_left(spaces, (_length(example), 0))
            room, row = spaces.pop(at) if at < len(spaces) else (width, len(rows))
            if row == len(rows):
                rows.append([])
            rows[row].append(example)
            insort(spaces, (room - _length(example), row))
        fitting = whole_rows(microbatch_size) * source.room // width
        step = math.ceil(len(rows) / math.ceil(len(rows) / fitting))
        return [_Rows(rows[start : start + step]) for start in range(0, len(rows), step)]

    def lay_out(self, source: ExampleBatch, group: Group) -> Microbatch:
        apart, rows = self.plainer.lay_out(source, group), _rows_of(group)
        shape, width = apart.targets.output_shape, self._width(source, rows)
        is_needed = torch.arange(shape[1]) < torch.tensor(list(map(_length, group)))[:, None]
        filled = torch.tensor([sum(map(_length, row)) for row in rows])
        is_real = torch.arange(width) < filled[:, None]
        places = torch.zeros(shape, dtype=torch.long)
        places[is_needed] = is_real.flatten().nonzero()[:, 0]

        def packed(values: torch.Tensor, fill: int) -> torch.Tensor:
            result = torch.full(is_real.shape, fill)
            result[is_real] = values.cpu().expand(shape)[is_needed].long()
            return result

        # Documents that the loader has packed stay apart, and each row counts its own from 0.
        documents = apart.batch["sequence_id"].cpu().unique(return_inverse=True)[1]
        documents = documents + documents.numel() * torch.arange(len(group))[:, None]
        documents = packed(documents, 0).unique(return_inverse=True)[1]
        first = documents.masked_fill(~is_real, documents.numel()).amin(1, keepdim=True)
        positions = apart.batch.get("position_ids")
        return replace(
            apart,
            targets=replace(
                apart.targets,
                positions=places.flatten()[apart.targets.positions],
                output_shape=tuple(is_real.shape),
            ),
            body_inputs={
                "input_ids": packed(apart.batch["input_ids"], 0),
                "attention_mask": is_real,
                "sequence_id": (documents - first).masked_fill(~is_real, -1),
                "position_ids": packed(
                    torch.arange(shape[1]) if positions is None else positions, 0
                ),
            },
            body_positions=is_real.numel(),
        )

    def cheapest_group(self, source: ExampleBatch, microbatch_size: float) -> Group:
        return [replace(source.examples[0], spans=(range(1),))]

    def _width(self, source: ExampleBatch, rows: list[list[Example]]) -> int:
        return self.plainer.rounding.up(
            max(sum(map(_length, row)) for row in rows), source.widths[0]
        )


def _length(example: Example) -> int:
    # The last target is predicted, but predicts nothing.
    return max(example.spans[0].stop - 1, 1)


def _rows_of(group: Group) -> list[list[Example]]:
    return group.rows if isinstance(group, _Rows) else [list(group)]
