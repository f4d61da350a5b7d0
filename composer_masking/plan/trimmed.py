"""The trimmed layout: rows are grouped by the columns that they need, and lose the rest."""

import math
from bisect import bisect_right
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from composer_masking.plan.columns import is_per_position, map_columns, side_of
from composer_masking.plan.costs import Budget, Costs, Rounding
from composer_masking.plan.examples import Example, ExampleBatch, with_followers
from composer_masking.plan.layout import Contents, Examples, Layout, TokenPath, rectangle, rows_of

# Tensor cores want multiples of 8.
WIDTH_MULTIPLE = 8


@dataclass(frozen=True)
class Trimmed(Layout):
    """The trimmed layout. With ``trims_left``, rows also lose their leading padding."""

    trims_left: bool = False
    rounding: Rounding = Rounding(WIDTH_MULTIPLE)
    costs: Costs = Costs()

    def paths(self, source: ExampleBatch) -> list[TokenPath]:
        return [
            TokenPath(
                leader,
                sum(sum(self.widths(source, [example])) for example in with_followers([leader])),
            )
            for leader in source.leaders
            if leader.is_needed
        ]

    def cut(self, source: ExampleBatch, budget: Budget) -> list[Examples]:
        return self._cut(source, budget, math.ceil(len(source.leaders) / budget.rows_of(source)))

    def spread(
        self, source: ExampleBatch, budget: Budget, cut: list[Examples], num_microbatches: int
    ) -> list[Examples]:
        free = replace(self, costs=replace(self.costs, microbatch=0))
        cut = free._cut(source, budget, num_microbatches)
        # The largest comes first on every rank, so that like meets like.
        return sorted(cut, key=lambda group: self.cost(source, [group]), reverse=True)

    def cost(self, source: ExampleBatch, cut: list[Examples]) -> float:
        rows = (len(group) * self._row_cost(self.widths(source, group)) for group in cut)
        return sum(rows) + len(cut) * self.costs.microbatch

    def lay_out(self, source: ExampleBatch, group: Examples) -> Contents:
        batch, label_weights = rows_of(source, group)
        widths, full = self.widths(source, group), source.widths
        if widths == full:
            return rectangle(source, group, batch, label_weights)
        first_columns = [min(self._start(example), full[0] - widths[0]) for example in group]
        starts = torch.tensor(first_columns) if any(first_columns) else None
        if starts is not None and batch.get("position_ids") is None:
            # The model would count from 0 again, and learned positions would move.
            batch["position_ids"] = torch.arange(full[0])[None]

        def crop_column(key: Any, value: Any) -> Any:
            return _crop(value, full[side_of(key)], widths[side_of(key)], starts)

        batch, label_weights = (
            map_columns(columns, crop_column) for columns in (batch, label_weights)
        )
        return rectangle(source, group, batch, label_weights)

    def cheapest_group(self, source: ExampleBatch, budget: Budget) -> Examples:
        return [
            min(source.examples, key=lambda example: example.spans[0].stop - self._start(example))
        ]

    def widths(self, source: ExampleBatch, group: Examples) -> list[int]:
        needed = [
            max(example.spans[side].stop - self._start(example) for example in group)
            for side in range(len(source.widths))
        ]
        rounded = list(map(self.rounding.up, needed, source.widths))
        return rounded if self.rounding.allows(sum(rounded)) else needed

    def _start(self, example: Example) -> int:
        return example.spans[0].start if self.trims_left else 0

    def _row_cost(self, widths: Sequence[int]) -> int:
        return round(sum(map(self.costs.of_sequence, widths)))

    def _cut(self, source: ExampleBatch, budget: Budget, max_groups: int) -> list[Examples]:
        needed = [example for example in source.leaders if example.is_needed]
        if not needed:
            return []
        widths = {example.row: self.widths(source, with_followers([example])) for example in needed}

        def cut_sorted_by(side: int) -> list[Examples]:
            order = sorted(needed, key=lambda example: widths[example.row][side], reverse=True)
            # No one order sorts both sides of a seq2seq batch. The widest row still to come bounds
            # each side from above, and is exact for the sorted one.
            sides = zip(*(widths[example.row] for example in order[::-1]), strict=True)
            bounds = list(zip(*(accumulate(column, max) for column in sides), strict=True))[::-1]
            # A microbatch size counts a pair as one, and positions count each of its rows.
            rows = (1 + len(each.followers) * bool(budget.positions) for each in order[::-1])
            most_rows = list(accumulate(rows, max))[::-1]
            cut = cheapest_cut(
                [count * sum(bound) for count, bound in zip(most_rows, bounds, strict=True)],
                max_groups,
                budget.positions_of(source),
                row_costs=list(map(self._row_cost, bounds)),
                price=self.costs.microbatch,
            )
            return [with_followers(order[start:end]) for start, end in pairwise(cut)]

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


def cheapest_cut(
    widths: Sequence[int],
    max_groups: int,
    max_positions: int,
    *,
    row_costs: Sequence[int] | None = None,
    price: int = 0,
) -> list[int]:
    """Return the bounds of the groups that minimise the sum of ``price`` + rows × dearest row.

    ``widths`` is positive and descending, and so is ``row_costs``, which defaults to it. Some cut
    must fit both limits. Among the cheapest cuts this one has the fewest groups. The least cost is
    convex in the number of groups, so raising the price finds it, in one linear pass per price.

    >>> cheapest_cut([64, 16, 16, 8, 8, 8], max_groups=3, max_positions=128)
    [0, 1, 3, 6]
    >>> cheapest_cut([64, 16, 16, 8, 8, 8], max_groups=3, max_positions=128, price=32)
    [0, 1, 6]
    """
    costs = widths if row_costs is None else row_costs
    fewer = _cut_at_price(widths, costs, max_positions, price)
    if len(fewer) - 1 <= max_groups:
        return fewer
    more, low, high = fewer, price, price + len(costs) * costs[0]
    fewer = _cut_at_price(widths, costs, max_positions, high)
    while high - low > 1 and len(fewer) - 1 < max_groups:
        price = (low + high) // 2
        bounds = _cut_at_price(widths, costs, max_positions, price)
        if len(bounds) - 1 > max_groups:
            more, low = bounds, price
        else:
            fewer, high = bounds, price
    return fewer if len(fewer) - 1 >= max_groups else _splice(more, fewer, max_groups)


def _cut_at_price(
    widths: Sequence[int], costs: Sequence[int], max_positions: int, price: int
) -> list[int]:
    """Return the cheapest cut at ``price + ½`` a group. The half rules out ties in count."""
    doubled_cost = [0] * (len(widths) + 1)
    group_start = [0] * (len(widths) + 1)

    def overtakes_at(old: int, new: int) -> int:
        """Return the first end at which starting a group at ``new`` beats ``old``."""
        too_large_at = old + max_positions // widths[old] + 1
        gap = doubled_cost[new] - doubled_cost[old] + 2 * (old * costs[old] - new * costs[new])
        slope = 2 * (costs[old] - costs[new])
        if slope == 0:
            return 0 if gap <= 0 else too_large_at
        return min(-(-gap // slope), too_large_at)

    # A later start is no wider and fits at least as far, so once it is ahead it stays ahead.
    starts: deque[int] = deque()
    for end in range(1, len(widths) + 1):
        new = end - 1
        while len(starts) > 1 and overtakes_at(starts[-1], new) <= overtakes_at(
            starts[-2], starts[-1]
        ):
            starts.pop()
        starts.append(new)
        while len(starts) > 1 and overtakes_at(starts[0], starts[1]) <= end:
            starts.popleft()
        start = group_start[end] = starts[0]
        doubled_cost[end] = doubled_cost[start] + 2 * ((end - start) * costs[start] + price) + 1

    bounds = [len(widths)]
    while bounds[-1]:
        bounds.append(group_start[bounds[-1]])
    return bounds[::-1]


def _splice(more: list[int], fewer: list[int], num_groups: int) -> list[int]:
    """Join two cuts that are equally good at one price into one of exactly ``num_groups``.

    Crossing over where a group of ``more`` lies inside a group of ``fewer`` costs nothing extra.
    """
    for position in range(len(more) - 1):
        enclosing = bisect_right(fewer, more[position]) - 1
        is_inside = more[position + 1] <= fewer[enclosing + 1]
        if is_inside and position + len(fewer) - enclosing - 1 == num_groups:
            return more[: position + 1] + fewer[enclosing + 1 :]
    return fewer
