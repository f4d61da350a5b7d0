"""The cheapest way to cut rows, sorted by width, into a limited number of microbatches."""

from bisect import bisect_right
from collections import deque
from collections.abc import Sequence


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
    """The cheapest cut when each group costs ``price + ½``; the half rules out ties in count."""
    doubled_cost = [0] * (len(widths) + 1)
    group_start = [0] * (len(widths) + 1)

    def overtakes_at(old: int, new: int) -> int:
        """The first end from which a group starting at ``new`` beats one starting at ``old``."""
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
