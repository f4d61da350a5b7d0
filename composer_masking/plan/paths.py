"""The positions that an example's targets depend on, and what examples have in common."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from composer_masking.plan.examples import Example


@dataclass(frozen=True)
class Path:
    example: Example
    length: int
    #: One number per position, equal only where the inputs are. Empty if nothing may be shared.
    codes: np.ndarray = field(default_factory=lambda: np.zeros(0, dtype=np.int64))


def in_prefix_order(paths: Sequence[Path]) -> tuple[list[Path], list[int]]:
    """Sort the paths, and say how many positions each shares with the one before it.

    No earlier path shares more with it than that one does.
    """
    ordered = sorted(paths, key=lambda path: path.codes.tobytes())
    return ordered, [0, *(_common_length(a.codes, b.codes) for a, b in pairwise(ordered))]


def as_one(paths: Sequence[Path]) -> Path:
    """An example's and its mates'. Other examples can share only what all of these do."""
    if len(paths) == 1:
        return paths[0]
    _, shared = in_prefix_order(paths)
    length = sum(path.length for path in paths) - sum(shared)
    return Path(paths[0].example, length, paths[0].codes[: min(shared[1:])])


def _common_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length
