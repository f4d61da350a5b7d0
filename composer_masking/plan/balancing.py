"""Deal examples into bins, which are ranks or microbatches, so that the fullest holds least.

A bin's load is its number of positions, with each common prefix counted once. Examples are in
prefix order throughout. The result depends on the arguments alone, so all ranks find the same one.
"""

import heapq
import math
from collections.abc import Iterator, Sequence

import numpy as np
from numpy import ndarray as Array

from composer_masking.plan.layout import TokenPath

# A gain smaller than this is not worth moving anything for.
TOLERANCE = 1.01
# An example belongs with its neighbour if more than this fraction of it is their common prefix.
_FAMILY_SHARE = 0.1
_OFFERS_PER_BIN = 24
_MAX_ROUNDS = 64
_MAX_FRUITLESS_ROUNDS = 3
# Each prefix is this much longer than the last, which bounds the error in what is shared.
_GROWTH = 1.03
_DEPTHS = np.unique(np.ceil(_GROWTH ** np.arange(math.log(2**24, _GROWTH))).astype(int))
_ODD = np.uint64(0x9E3779B97F4A7C15)


class Workload:
    """The examples to balance. ``shared[i]`` is the length of i's common prefix with i - 1."""

    def __init__(self, lengths: Array, shared: Array, num_bins: int) -> None:
        self.lengths, self.shared, self.num_bins = lengths, shared, num_bins
        # Row k holds the least of 2^k neighbouring values, so that any range takes two look-ups.
        minima = [shared]
        while 2 ** len(minima) <= len(shared):
            minima.append(np.minimum(minima[-1], np.roll(minima[-1], -(2 ** (len(minima) - 1)))))
        self._minima = np.stack(minima)

    def common(self, first: Array, second: Array) -> Array:
        """Return the length of the common prefix of each pair of different examples."""
        low, high = np.minimum(first, second), np.maximum(first, second)
        level = np.log2(np.maximum(high - low, 1)).astype(int)
        from_low = self._minima[level, np.minimum(low + 1, high)]
        return np.minimum(from_low, self._minima[level, high + 1 - 2**level])

    def loads(self, bins: Array) -> Array:
        order = np.argsort(bins, kind="stable")
        before = np.roll(order, 1)
        follows = (bins[before] == bins[order]) & (before < order)
        added = self.lengths[order] - follows * self.common(before, order)
        return np.bincount(bins[order], added, self.num_bins)


def balance(work: Workload, home: Array) -> Array:
    """Return each example's bin. It stays at ``home`` unless moving pays."""
    added = work.lengths - work.shared
    least_possible = max(added.sum() / work.num_bins, work.lengths.max())
    best, peak = home, work.loads(home).max()
    for start in _starts(work, home):
        bins = _refine(work, start)
        if TOLERANCE * (new_peak := work.loads(bins).max()) < peak:
            best, peak = bins, new_peak
        if peak <= TOLERANCE**2 * least_possible:
            break
    return best


def _starts(work: Workload, home: Array) -> Iterator[Array]:
    # Trading single examples seldom pays for moving a prefix, so much depends on the start.
    yield home
    # Neighbours in prefix order share the most, so cutting that order keeps them together.
    added = work.lengths - work.shared
    yield ((added.cumsum() - added / 2) * work.num_bins / (added.sum() + 1)).astype(int)

    # Deal out whole families, the largest first. What all examples share makes no family.
    by_all = min(work.shared[1:], default=0)
    family = (work.shared - by_all <= _FAMILY_SHARE * (work.lengths - by_all)).cumsum() - 1
    sizes = np.bincount(family, work.lengths - np.maximum(work.shared, by_all))
    if work.num_bins <= len(sizes) < len(family):
        bins, loads = np.zeros(len(sizes), dtype=int), [(0.0, at) for at in range(work.num_bins)]
        for index in np.argsort(-sizes, kind="stable"):
            load, bins[index] = loads[0]
            heapq.heapreplace(loads, (load + sizes[index], bins[index]))
        yield bins[family]


def _refine(work: Workload, bins: Array) -> Array:
    """Pair full bins with empty ones, and let each pair make its best trade, until none helps."""
    random, loads, fruitless = np.random.default_rng(0), work.loads(bins), 0
    for _ in range(_MAX_ROUNDS):
        ranking = np.argsort(loads, kind="stable")
        full = ranking[::-1][: work.num_bins // 2]
        full = full[loads[full] > TOLERANCE * loads.mean()]
        if not len(full) or fruitless == _MAX_FRUITLESS_ROUNDS:
            break
        empty = ranking[: -len(full)]
        empty = (random.permutation(empty) if fruitless else empty)[: len(full)]
        traded = _trade(work, bins, loads, full, empty, random)
        new_loads = work.loads(traded)
        helps = np.maximum(new_loads[full], new_loads[empty]) < loads[full]
        is_kept = np.zeros(work.num_bins, dtype=bool)
        is_kept[full], is_kept[empty] = helps, helps
        bins, loads = np.where(is_kept[bins], traded, bins), np.where(is_kept, new_loads, loads)
        fruitless = 0 if helps[0] else fruitless + 1
    return bins


def _trade(
    work: Workload,
    bins: Array,
    loads: Array,
    full: Array,
    empty: Array,
    random: np.random.Generator,
) -> Array:
    # Each pair of bins swaps at most one example from each side.
    partner = np.arange(work.num_bins)
    partner[full], partner[empty] = empty, full
    count = len(bins)
    _, at_home, _ = _closest(work, bins, bins)
    nearest, abroad, without_mate = _closest(work, bins, partner[bins])
    # The index `count` stands for giving nothing.
    saved, cost, cost_without_mate = (
        np.append(work.lengths - common, 0) for common in (at_home, abroad, without_mate)
    )
    nearest = np.append(nearest, -1)

    shuffled = np.lexsort((random.random(count), bins))
    sizes = np.bincount(bins, minlength=work.num_bins)
    slots = np.arange(min(sizes.max(), _OFFERS_PER_BIN))
    offers = shuffled[np.minimum((sizes.cumsum() - sizes)[:, None] + slots, count - 1)]
    offers = np.pad(
        np.where(slots < sizes[:, None], offers, count),
        ((0, 0), (0, 1)),
        "constant",
        constant_values=count,
    )
    offered, taken = offers[full][:, :, None], offers[empty][:, None, :]

    def load_after(load: Array, leaving: Array, coming: Array) -> Array:
        added = np.where(nearest[coming] == leaving, cost_without_mate[coming], cost[coming])
        return load[:, None, None] - saved[leaving] + added

    peaks = np.maximum(
        load_after(loads[full], offered, taken), load_after(loads[empty], taken, offered)
    )
    rows, columns = np.divmod(peaks.reshape(len(full), -1).argmin(1), offers.shape[1])
    traded = np.append(bins, 0)
    traded[offers[full, rows]], traded[offers[empty, columns]] = empty, full
    return traded[:count]


def _closest(work: Workload, bins: Array, wanted: Array) -> tuple[Array, Array, Array]:
    """Return each example's closest match in its ``wanted`` bin, and its two longest shares."""
    count, examples = len(bins), np.arange(len(bins))
    keys = np.sort(bins * count + examples)
    places = np.searchsorted(keys, wanted * count + examples)[:, None] + np.arange(-2, 2)
    their_bins, others = np.divmod(keys[places.clip(0, count - 1)], count)
    is_other = (places >= 0) & (places < count) & (others != examples[:, None])
    common = work.common(examples[:, None], others) * (is_other & (their_bins == wanted[:, None]))
    ranked = np.sort(common, axis=1)
    return others[examples, common.argmax(1)], ranked[:, -1], ranked[:, -2]


def prefix_hashes(paths: Sequence[TokenPath]) -> Array:
    """Return a row of int32 for each path: its length, then checksums of ever longer prefixes.

    Two examples share a prefix about as far as their checksums agree. A chance match can only make
    the balance worse.
    """
    counts = np.searchsorted(_DEPTHS, [len(path.codes) for path in paths], side="right")
    rows = np.zeros((len(paths), 1 + counts.max(initial=0)), dtype=np.int32)
    for row, path, count in zip(rows, paths, counts, strict=True):
        mixed = path.codes.view(np.uint64) * _ODD
        sums = ((mixed ^ (mixed >> np.uint64(29))) * _ODD).cumsum()[_DEPTHS[:count] - 1]
        row[0], row[1 : 1 + count] = path.length, (sums >> np.uint64(33)) | np.uint64(1)
    return rows


def destinations(hashes: Array) -> Array:
    """Return each example's rank, from (ranks, examples, hashes). A length of 0 is no example."""
    num_ranks = len(hashes)
    result = np.arange(num_ranks)[:, None].repeat(hashes.shape[1], axis=1)
    is_example = hashes[..., 0] > 0
    if not is_example.any():
        return result
    lengths = hashes[is_example][:, 0].astype(np.int64)
    sums = np.pad(hashes[is_example][:, 1:], ((0, 0), (0, 1)))
    order = np.argsort(np.ascontiguousarray(sums).view(f"V{sums[0].nbytes}")[:, 0], kind="stable")
    sums = sums[order]
    agreeing = ((sums[1:] == sums[:-1]) & (sums[1:] != 0)).argmin(1)
    shared = np.append(0, np.append(0, _DEPTHS)[agreeing])
    ranks = result[is_example]
    ranks[order] = balance(Workload(lengths[order], shared, num_ranks), ranks[order])
    result[is_example] = ranks
    return result
