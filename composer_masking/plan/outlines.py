"""What ranks tell each other about their examples, so that each can work out where all should run.

An outline is an example's length, then checksums of some of its prefixes. Two examples share a
prefix about as far as their checksums agree. A chance match can only make the balance worse.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy import ndarray as Array

from composer_masking.plan.balancing import Workload, balance
from composer_masking.plan.paths import Path

# Each prefix is this much longer than the last, which bounds the error in what is shared.
_GROWTH = 1.03
_DEPTHS = np.unique(np.ceil(_GROWTH ** np.arange(math.log(2**24, _GROWTH))).astype(int))
_ODD = np.uint64(0x9E3779B97F4A7C15)


def outline(paths: Sequence[Path]) -> Array:
    """One row of int32 for each path, filled up with zeros."""
    counts = np.searchsorted(_DEPTHS, [len(path.codes) for path in paths], side="right")
    rows = np.zeros((len(paths), 1 + counts.max(initial=0)), dtype=np.int32)
    for row, path, count in zip(rows, paths, counts, strict=True):
        mixed = path.codes.view(np.uint64) * _ODD
        sums = ((mixed ^ (mixed >> np.uint64(29))) * _ODD).cumsum()[_DEPTHS[:count] - 1]
        row[0], row[1 : 1 + count] = path.length, (sums >> np.uint64(33)) | np.uint64(1)
    return rows


def destinations(outlines: Array) -> Array:
    """From (ranks, examples, numbers), where a length of 0 is no example, each example's rank."""
    num_ranks = len(outlines)
    result = np.arange(num_ranks)[:, None].repeat(outlines.shape[1], axis=1)
    is_example = outlines[..., 0] > 0
    if not is_example.any():
        return result
    lengths = outlines[is_example][:, 0].astype(np.int64)
    sums = np.pad(outlines[is_example][:, 1:], ((0, 0), (0, 1)))
    order = np.argsort(np.ascontiguousarray(sums).view(f"V{sums[0].nbytes}")[:, 0], kind="stable")
    sums = sums[order]
    agreeing = ((sums[1:] == sums[:-1]) & (sums[1:] != 0)).argmin(1)
    shared = np.append(0, np.append(0, _DEPTHS)[agreeing])
    ranks = result[is_example]
    ranks[order] = balance(Workload(lengths[order], shared, num_ranks), ranks[order])
    result[is_example] = ranks
    return result
