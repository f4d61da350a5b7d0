"""The packed layout: several examples to a row, which MPT's ``sequence_id`` keeps apart."""

import math
from bisect import bisect_left, insort
from dataclasses import dataclass, replace

import torch

from composer_masking.plan.costs import Budget
from composer_masking.plan.examples import Example, ExampleBatch, with_followers
from composer_masking.plan.layout import Contents, Examples, Layout, Outline, TokenPath
from composer_masking.plan.trimmed import Trimmed


class _Rows(list[Example]):
    """The examples of one packed microbatch, and which of them share each row."""

    def __init__(self, rows: list[list[Example]]) -> None:
        super().__init__(example for row in rows for example in row)
        self.rows = rows


@dataclass(frozen=True)
class Packed(Layout):
    """The packed layout, for a causal model and rows that are padded on the right."""

    #: The layout for a batch that packing would not make cheaper. This layout uses its costs too.
    fallback: Trimmed = Trimmed()

    def paths(self, source: ExampleBatch) -> list[TokenPath]:
        needed = (example for example in source.leaders if example.is_needed)
        return [
            TokenPath(example, sum(map(_length, with_followers([example])))) for example in needed
        ]

    def or_fallback(self, source: ExampleBatch, budget: Budget) -> Layout:
        if any(example.followers for example in source.examples):
            return self.fallback
        cut, costs = self.cut(source, budget), self.fallback.costs
        packed = sum(
            costs.microbatch + len(rows) * costs.of_sequence(self._width(source, rows))
            for rows in map(_rows_of, cut)
        )
        trimmed = self.fallback.cost(source, self.fallback.cut(source, budget))
        return self if packed < trimmed else self.fallback

    def cut(self, source: ExampleBatch, budget: Budget) -> list[Examples]:
        needed = [example for example in source.examples if example.is_needed]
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
        fitting = max(budget.positions_of(source) // width, 1)
        step = math.ceil(len(rows) / math.ceil(len(rows) / fitting))
        return [_Rows(rows[start : start + step]) for start in range(0, len(rows), step)]

    def outline(self, source: ExampleBatch, group: Examples) -> Outline:
        rows = _rows_of(group)
        shape = len(rows), self._width(source, rows)
        return replace(
            super().outline(source, group),
            output_shape=shape,
            body_positions=math.prod(shape),
            is_rearranged=True,
        )

    def lay_out(self, source: ExampleBatch, group: Examples) -> Contents:
        apart, rows = self.fallback.lay_out(source, group), _rows_of(group)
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
        )

    def cheapest_group(self, source: ExampleBatch, budget: Budget) -> Examples:
        return [replace(source.examples[0], spans=(range(1),))]

    def _width(self, source: ExampleBatch, rows: list[list[Example]]) -> int:
        return self.fallback.rounding.up(
            max(sum(map(_length, row)) for row in rows), source.widths[0]
        )


def _length(example: Example) -> int:
    # The last target is predicted, but predicts nothing.
    return max(example.spans[0].stop - 1, 1)


def _rows_of(group: Examples) -> list[list[Example]]:
    return group.rows if isinstance(group, _Rows) else [list(group)]
