"""Cut a step's prefix tree into microbatches, so that each position is in only one of them.

A subtree that fits a microbatch stays whole. The positions above such subtrees are *kept*: they get
microbatches of their own, which run twice. The first pass has no gradients, and keeps their keys
and values. Then all microbatches below them run, and last they run again, with gradients.

Everything here counts positions by their depth, and knows a path by its place in prefix order.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from composer_masking.plan.balancing import TOLERANCE, Workload, balance
from composer_masking.plan.costs import Costs

# A prefix of up to this part of a microbatch runs again in each one. Keeping it would cost more.
_NOT_WORTH_KEEPING = 0.01
# So may one of up to these parts, where passes are dear.
_PERHAPS_NOT_WORTH_KEEPING = (0.1, 0.5)


class Segment(NamedTuple):
    """The stretch of one path from depth ``start`` to ``stop``, or else to the path's end."""

    path: int
    start: int = 0
    stop: int | None = None


@dataclass(frozen=True)
class Piece:
    """What one microbatch runs, how many kept positions it reads, and how many read its own."""

    segments: Sequence[Segment]
    size: int
    past: int = 0
    num_readers: int = 0


class _Subtree(NamedTuple):
    paths: range
    start: int  # The depth down to which it reads kept keys.


@dataclass
class _Trunk:
    """A chain of kept positions from depth ``start`` to ``stop``, and the subtrees below it."""

    start: int
    stop: int
    #: The subtrees that stay whole, and the paths of each one that needs a trunk of its own.
    whole: list[_Subtree] = field(default_factory=list)
    too_large: list[range] = field(default_factory=list)


@dataclass(frozen=True)
class StepTree:
    """The paths of a step in prefix order. ``shared[i]`` is i's common length with i - 1."""

    lengths: Sequence[int]
    shared: Sequence[int]
    #: For each path, the first position that predicts a target, and how many may be kept.
    first_targets: Sequence[int]
    keepable: Sequence[int]
    costs: Costs
    #: Whether each target takes a position's memory, even if it shares that position.
    holds_logits: bool = False

    def cut(self, limit: int, most: int) -> list[Piece]:
        """Return the pieces in the order in which they run with gradients.

        Only what cannot be kept makes one larger than ``limit``. To get by with ``most`` pieces, a
        prefix that is not kept runs more often than would be cheapest.
        """
        cuts = [_Cutter(self, limit).cut(most)]
        for share in _PERHAPS_NOT_WORTH_KEEPING:
            rerun = min(int(share * limit), self.costs.cheap_prefix)
            if rerun > _NOT_WORTH_KEEPING * limit and any(each.num_readers for each in cuts[-1]):
                cuts.append(_Cutter(self, limit, rerun).cut(most))
        return min(cuts, key=lambda cut: self.cost(cut) + len(cut) * self.costs.microbatch)

    def spread(self, limit: int, pieces: list[Piece], num_pieces: int) -> list[Piece]:
        """Deal a cut without kept positions into ``num_pieces`` even pieces, the largest first."""
        return _Cutter(self, limit).spread(pieces, num_pieces)

    def cost(self, pieces: Sequence[Piece]) -> float:
        """Return a cut's work in positions. A kept one runs forward twice, which adds a third."""
        kept = [piece.size + self.costs.microbatch for piece in pieces if piece.num_readers]
        return sum(piece.size for piece in pieces) + sum(kept) / 3


class _Cutter:
    """Makes one cut. A prefix of up to ``rerun`` positions is not kept."""

    def __init__(self, tree: StepTree, limit: int, rerun: int = 0) -> None:
        self._tree, self._limit = tree, limit
        self._rerun = max(rerun, int(_NOT_WORTH_KEEPING * limit))
        self._shared = np.array(tree.shared)
        # The memory that each path saves by following the one before it.
        self._saved = np.minimum(self._shared, tree.first_targets if tree.holds_logits else 2**62)
        self._memory = [0, *accumulate((np.array(tree.lengths) - self._saved).tolist())]

    def cut(self, most: int) -> list[Piece]:
        pieces: list[Piece] = []
        # Each entry is a subtree to cut, or a trunk's pieces and the index of their first reader.
        pending: list[_Subtree | tuple[list[Piece], int]] = [_Subtree(self._all, 0)]
        while pending:
            if not isinstance(entry := pending.pop(), _Subtree):
                for piece in reversed(entry[0]):
                    pieces.append(replace(piece, num_readers=len(pieces) - entry[1]))
                continue
            trunk = self._grow(entry)
            pending.append((list(self._kept_pieces(trunk)), len(pieces)))
            pending += [_Subtree(paths, trunk.stop) for paths in trunk.too_large]
            subtrees = self._with_positions(trunk)
            for bounds in pairwise(self._bounds(subtrees, most)):
                pieces.append(self._piece(subtrees[slice(*bounds)], trunk.stop))
        return pieces

    def spread(self, pieces: list[Piece], num_pieces: int) -> list[Piece]:
        subtrees = self._with_positions(self._grow(_Subtree(self._all, 0)))
        lengths, _, saved = self._sizes(subtrees)
        work = Workload(np.array(lengths), np.array(saved), num_pieces)
        home = {segment.path: at for at, piece in enumerate(pieces) for segment in piece.segments}
        before = np.array([home[subtree.paths.start] for subtree in subtrees])
        after = balance(work, before)
        bins = after if work.loads(after).max() <= self._limit else before
        order = np.argsort(-work.loads(bins), kind="stable")
        groups = ([subtrees[at] for at in np.flatnonzero(bins == index)] for index in order)
        return [self._piece(group, 0) for group in groups if group]

    @property
    def _all(self) -> range:
        return range(len(self._shared))

    def _grow(self, subtree: _Subtree) -> _Trunk:
        """Keep positions from a subtree's start, until the rest fits or forks into large parts."""
        trunk = _Trunk(subtree.start, subtree.start)
        if not any(self._tree.keepable[path] for path in subtree.paths):
            trunk.whole = [_Subtree(range(path, path + 1), trunk.stop) for path in subtree.paths]
            return trunk
        self._hang(subtree.paths, trunk)
        while len(trunk.too_large) == 1:
            paths = trunk.too_large.pop()
            trunk.stop = min(self._common(paths), self._size(paths) - self._limit)
            self._hang(paths, trunk)
        return trunk

    def _hang(self, paths: range, trunk: _Trunk) -> None:
        """Sort what lies below the trunk's end into the subtrees that stay whole, and the rest."""
        pending, free = [paths], trunk.stop + self._rerun
        while pending:
            paths = pending.pop()
            common = self._common(paths)
            if len(paths) > 1 and common <= free:
                forks = np.flatnonzero(self._shared[paths.start + 1 : paths.stop] == common)
                bounds = [paths.start, *(paths.start + 1 + forks).tolist(), paths.stop]
                pending += reversed([range(*ends) for ends in pairwise(bounds)])
            elif self._size(paths) - trunk.stop > self._limit and common > trunk.stop:
                trunk.too_large.append(paths)
            else:
                trunk.whole.append(_Subtree(paths, trunk.stop))

    def _common(self, paths: range) -> int:
        if len(paths) == 1:
            return self._tree.keepable[paths.start]
        return int(self._shared[paths.start + 1 : paths.stop].min())

    def _size(self, paths: range) -> int:
        return self._memory[paths.stop] - self._memory[paths.start] + int(self._saved[paths.start])

    def _kept_pieces(self, trunk: _Trunk) -> Iterator[Piece]:
        if trunk.stop == trunk.start:
            return
        below = [*trunk.whole, *(_Subtree(paths, trunk.stop) for paths in trunk.too_large)]
        deepest = max(below, key=lambda subtree: subtree.start).paths.start
        # A piece holds the paths whose targets it predicts, and one that has all its tokens.
        first_targets, ends = self._tree.first_targets, {deepest: trunk.stop}
        for paths, end in below:
            ends.update({path: end for path in paths if first_targets[path] < end})
        step = max(self._limit // len(ends), 1) if self._tree.holds_logits else self._limit
        length = trunk.stop - trunk.start
        count = -(-length // step)
        for start, stop in pairwise(trunk.start + length * n // count for n in range(count + 1)):
            segments = [
                Segment(path, start, min(end, stop))
                for path, end in ends.items()
                if path == deepest or max(start, first_targets[path]) < min(end, stop)
            ]
            yield Piece(segments, stop - start, past=start)

    def _with_positions(self, trunk: _Trunk) -> list[_Subtree]:
        """Return the trunk's whole subtrees, the deepest first. A path may also end inside it."""
        subtrees = (each for each in trunk.whole if self._size(each.paths) > each.start)
        return sorted(subtrees, key=lambda subtree: -subtree.start)

    def _sizes(self, subtrees: Sequence[_Subtree]) -> tuple[list[int], list[int], list[int]]:
        """Return each subtree's size, and the work and memory that it shares with the last."""
        shared, saved = [0], [0]
        for before, (paths, start) in pairwise(subtrees):
            between = slice(before.paths.stop, paths.start + 1)
            for sums, values in ((shared, self._shared), (saved, self._saved)):
                common = int(values[between].min()) if before.start == start else 0
                sums.append(max(common - start, 0))
        return [self._size(paths) - start for paths, start in subtrees], shared, saved

    def _piece(self, subtrees: Sequence[_Subtree], height: int) -> Piece:
        lengths, _, saved = self._sizes(subtrees)
        segments = [Segment(path, start) for paths, start in subtrees for path in paths]
        return Piece(segments, sum(lengths) - sum(saved), past=height if subtrees[0].start else 0)

    def _bounds(self, subtrees: Sequence[_Subtree], most: int) -> list[int]:
        """Return where to cut the subtrees into runs of neighbours."""
        if not subtrees:
            return []
        lengths, shared, saved = self._sizes(subtrees)
        # A cut makes the subtree after it run its shared prefix again.
        rerun, price = list(map(self._tree.costs.of_sequence, shared)), self._tree.costs.microbatch
        limit = self._limit
        bounds = _cheapest_runs(lengths, saved, rerun, price, limit)
        while len(bounds) - 1 > most and price < 4 * sum(rerun):
            price = 4 * price + 1
            bounds = _cheapest_runs(lengths, saved, rerun, price, limit)

        # The largest microbatch sets the peak of memory, so even them out where that is as cheap.
        uncut = sum(lengths) - sum(shared)

        def cost(bounds: list[int]) -> float:
            return uncut + sum(rerun[start] for start in bounds[:-1])

        most_cost, too_small = TOLERANCE * cost(bounds), max(lengths)
        while len(bounds) > 2 and limit > TOLERANCE * too_small + 1:
            middle = (too_small + limit) // 2
            evener = _cheapest_runs(lengths, saved, rerun, price, middle)
            if len(evener) <= len(bounds) and cost(evener) <= most_cost:
                bounds, limit = evener, middle
            else:
                too_small = middle
        return bounds


def _cheapest_runs(
    lengths: list[int], saved: list[int], rerun: list[float], price: int, limit: int
) -> list[int]:
    """Return the bounds of the cheapest runs of neighbours that fit ``limit``, or are alone."""
    memory = [0, *accumulate(np.subtract(lengths, saved).tolist())]
    cost, previous = [0.0], [0]
    starts: deque[tuple[float, int]] = deque()  # Those that still fit, in order of cost.
    for end in range(1, len(lengths) + 1):
        new = (cost[-1] + price + rerun[end - 1], end - 1)
        while starts and starts[-1][0] >= new[0]:
            starts.pop()
        starts.append(new)
        while starts[0] != new and memory[end] - memory[at := starts[0][1]] + saved[at] > limit:
            starts.popleft()
        cost.append(starts[0][0])
        previous.append(starts[0][1])
    bounds = [len(lengths)]
    while bounds[-1]:
        bounds.append(previous[bounds[-1]])
    return bounds[::-1]
