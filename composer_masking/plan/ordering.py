"""``group_by_prefix``: shuffle rows in runs that share a long prefix, found from tokens alone."""

import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import cache
from itertools import chain, pairwise

import numpy as np
from numpy.typing import ArrayLike

#: Grouping is recommended where a step would run so many times fewer positions.
WORTH_GROUPING = 1.5
# A row's signature has two bytes for each block of so many tokens.
_BLOCK = 16
_MULTIPLIERS = np.array([pow(0x9E3779B97F4A7C15, at + 1, 2**64) for at in range(_BLOCK)], np.uint64)
# Two rows belong together if they share so many tokens, and this part of the shorter one.
_FEWEST_SHARED, _LEAST_SHARE = 32, 0.25
# A step mixes this many runs, if each can still have so many rows.
_RUNS_IN_A_STEP, _SHORTEST_LIMIT = 4, 8
_STEPS_TO_ESTIMATE = 128


class Prefixes:
    """A data set's rows in prefix order. It takes time in proportion to their tokens."""

    def __init__(self, rows: Iterable[ArrayLike]) -> None:
        keys, lengths, copies = [], [], Counter[int]()
        for row in rows:
            tokens = np.asarray(row).astype(np.uint64)
            blocks = tokens[: len(tokens) // _BLOCK * _BLOCK].reshape(-1, _BLOCK)
            signature = ((blocks @ _MULTIPLIERS) >> np.uint64(48)).astype(np.uint16).tobytes()
            # The copies of a repeated row stay apart, or they would act as one row's weight.
            copies[whole := zlib.crc32(tokens.tobytes())] += 1
            keys.append(copies[whole].to_bytes(4) + signature)
            lengths.append(len(tokens))
        self._order = np.array(sorted(range(len(keys)), key=keys.__getitem__), dtype=np.int64)
        self._lengths = np.array(lengths, dtype=np.int64)[self._order]
        pairs = pairwise(map(keys.__getitem__, self._order.tolist()))
        #: How many tokens each row in that order shares with the next.
        self._shared = np.array([*(_shared_tokens(*pair) for pair in pairs), 0])[: len(keys)]
        self._runs = cache(self._find_runs)

    def shuffled(self, step_rows: int, seed: int) -> np.ndarray:
        """Return every row's number once. Each step's rows are whole runs, where they can be."""
        return self._order[self._shuffled(step_rows, seed)]

    def saving(self, step_rows: int) -> float:
        """Return how many times fewer positions such steps run than plainly shuffled ones."""
        plain = np.random.default_rng(0).permutation(len(self._order))
        shares = [
            self._share_run(each, step_rows) for each in (plain, self._shuffled(step_rows, 0))
        ]
        return shares[0] / shares[1]

    def _shuffled(self, step_rows: int, seed: int) -> np.ndarray:
        least = min(max(_SHORTEST_LIMIT, step_rows // _RUNS_IN_A_STEP), step_rows)
        size = next(size for size in range(least, step_rows + 1) if step_rows % size == 0)
        runs, chance = self._runs(size), np.random.default_rng(seed)
        # A step is made of bins. One that a run does not fit waits for a run that fills it.
        full, current = list[list[int]](), list[int]()
        waiting = defaultdict[int, list[list[int]]](list)
        for run in map(runs.__getitem__, chance.permutation(len(runs)).tolist()):
            if waiting[len(run)]:
                full.append(waiting[len(run)].pop() + run)
                continue
            if len(current) + len(run) > size:
                (waiting[size - len(current)] if len(current) < size else full).append(current)
                current = []
            current += run
        unfilled = chain.from_iterable(waiting.values())
        places = np.fromiter(chain(*full, *unfilled, current), np.int64, len(self._order))
        chance.shuffle(places[: len(places) // size * size].reshape(-1, size))
        return places

    def _find_runs(self, most: int) -> list[list[int]]:
        """Join rows from the deepest forks of their tree up, into runs of at most so many."""
        shorter = np.minimum(self._lengths, np.roll(self._lengths, -1))
        depths = self._shared * (self._shared >= np.maximum(_FEWEST_SHARED, _LEAST_SHARE * shorter))
        runs, unfinished = [], list[tuple[int, list[int]]]()
        for place, depth in enumerate(depths.tolist()):
            run = [place]
            while unfinished and unfinished[-1][0] >= depth:
                earlier = unfinished.pop()[1]
                if len(earlier) + len(run) <= most:
                    run = earlier + run
                else:
                    run, finished = sorted((earlier, run), key=len)
                    runs.append(finished)
            if depth:
                unfinished.append((depth, run))
            else:
                runs.append(run)
        return runs

    def _share_run(self, places: np.ndarray, step_rows: int) -> float:
        """Return the share of the first steps' tokens that are distinct within their step."""
        tokens = shared = 0
        for start in range(0, len(places), step_rows)[:_STEPS_TO_ESTIMATE]:
            step = np.sort(places[start : start + step_rows])
            tokens += int(self._lengths[step].sum())
            shared += int(np.minimum.reduceat(self._shared, step)[:-1].sum())
        return 1 - shared / (tokens or 1)


def dealt(order: np.ndarray, step_rows: int, ranks: int, batch_rows: int = 1) -> np.ndarray:
    """Rearrange each whole step, so that ranks which take batches in turn get neighbouring rows.

    >>> dealt(np.arange(9), step_rows=8, ranks=2, batch_rows=2).tolist()
    [0, 1, 4, 5, 2, 3, 6, 7, 8]
    """
    steps, rest = np.split(order, [len(order) // step_rows * step_rows])
    batches = steps.reshape(-1, ranks, step_rows // ranks // batch_rows, batch_rows)
    return np.concatenate([batches.swapaxes(1, 2).flatten(), rest])


def advice(saving: float, setting: str) -> str | None:
    """Return a sentence that recommends grouping, if it is worth it."""
    if saving <= WORTH_GROUPING:
        return None
    return f"with {setting}, a step would run about {saving:.1f} times fewer positions"


def _shared_tokens(first: bytes, second: bytes) -> int:
    length = min(len(first), len(second))
    difference = int.from_bytes(first[:length]) ^ int.from_bytes(second[:length])
    equal_bytes = length - (difference.bit_length() + 7) // 8
    return max(equal_bytes - 4, 0) // 2 * _BLOCK
