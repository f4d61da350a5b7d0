"""Split attention over a prefix tree into blocks that a kernel takes without any mask.

Keys are numbered from the first kept one, and the row's own follow those. There are two ways to
split. By shared keys, no key is copied, and each query's blocks have to be merged afterwards. By
whole paths, each branch has one block, for which its prefix is copied.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from composer_masking.plan.layout import PrefixTree

# One call gathers at most this many times a row's positions, unless it has only one block.
_MAX_COPIES = 8


class Block(NamedTuple):
    """Some queries, and the keys that they attend to."""

    queries: range
    keys: Sequence[range]


class Call:
    """Blocks end to end, as a variable-length kernel takes them.

    With ``is_causal``, a block's last query belongs to its last key. Otherwise each sees all.
    """

    def __init__(self, blocks: Sequence[Block], device: torch.device, *, is_causal: bool) -> None:
        self.is_causal = is_causal
        self.queries = _index([block.queries for block in blocks], device)
        self.keys = _index([span for block in blocks for span in block.keys], device)
        self.query_lengths = [len(block.queries) for block in blocks]
        self.key_lengths = [sum(map(len, block.keys)) for block in blocks]
        bounds = [[0, *accumulate(lengths)] for lengths in (self.query_lengths, self.key_lengths)]
        #: Where each block starts, among the queries and among the keys.
        self.bounds = torch.tensor(bounds, dtype=torch.int32).to(device, non_blocking=True)


def by_shared_keys(tree: PrefixTree, device: torch.device) -> list[Call]:
    """Return a causal call for each branch's own keys, and then calls for the prefixes."""
    causal = [
        Block(queries, [range(tree.past + queries.start, tree.past + queries.stop)])
        for queries in _queries(tree)
    ]
    shared = list(_shared_blocks(tree))
    groups = _in_groups(shared, [len(block.queries) for block in shared], _MAX_COPIES * tree.size)
    return [
        Call(causal, device, is_causal=True),
        *(Call(group, device, is_causal=False) for group in groups),
    ]


def by_paths(tree: PrefixTree, device: torch.device, window: int | None) -> list[Call]:
    """Return causal calls with each branch's whole path, or the end that ``window`` reaches."""
    blocks, path = [], [range(tree.past)]
    for (prefix, _), queries in zip(tree.branches, _queries(tree), strict=True):
        path = _at_depths(path, 0, prefix)
        run = range(tree.past + queries.start, tree.past + queries.stop)
        blocks.append(Block(queries, [*_at_depths(path, prefix - (window or prefix), prefix), run]))
        path.append(run)
    sizes = [sum(map(len, block.keys)) for block in blocks]
    groups = _in_groups(blocks, sizes, _MAX_COPIES * (tree.past + tree.size))
    return [Call(group, device, is_causal=True) for group in groups]


def _queries(tree: PrefixTree) -> list[range]:
    ends = accumulate(added for _, added in tree.branches)
    return [range(end - added, end) for end, (_, added) in zip(ends, tree.branches, strict=True)]


def _shared_blocks(tree: PrefixTree) -> Iterator[Block]:
    """Yield each run of keys without a fork, with the queries of all later branches below it."""
    # The runs on the latest branch's path: each one's depth, its keys and its first such query.
    path = [(0, range(tree.past), 0)]
    last = (0, range(tree.size, tree.size))
    for prefix, queries in [*zip((p for p, _ in tree.branches), _queries(tree), strict=True), last]:
        while path and path[-1][0] + len(path[-1][1]) > prefix:
            depth, keys, first = path.pop()
            staying = keys[: max(prefix - depth, 0)]
            if first < queries.start:
                yield Block(range(first, queries.start), [keys[len(staying) :]])
            path += [(depth, staying, first)] if staying else []
        run = range(tree.past + queries.start, tree.past + queries.stop)
        path.append((prefix, run, queries.stop))


def _at_depths(path: Sequence[range], start: int, stop: int) -> list[range]:
    depths = accumulate(map(len, path), initial=0)
    parts = (
        keys[max(start - depth, 0) : max(stop - depth, 0)]
        for keys, depth in zip(path, depths, strict=False)
    )
    return [keys for keys in parts if keys]


def _in_groups(blocks: Sequence[Block], sizes: Sequence[int], limit: int) -> list[list[Block]]:
    groups: list[list[Block]] = []
    room = 0
    for block, size in zip(blocks, sizes, strict=True):
        if size > room:
            groups.append([])
            room = limit
        groups[-1].append(block)
        room -= size
    return groups


def _index(spans: Sequence[range], device: torch.device) -> Tensor | slice:
    """Return what takes these positions from a tensor: without a copy, if they are in a line."""
    if all(first.stop == second.start for first, second in zip(spans, spans[1:], strict=False)):
        return slice(spans[0].start, spans[-1].stop)
    index = np.concatenate([np.arange(span.start, span.stop) for span in spans])
    return torch.from_numpy(index).to(device, non_blocking=True)


def take(tensor: Tensor, index: Tensor | slice) -> Tensor:
    return tensor[index] if isinstance(index, slice) else tensor.index_select(0, index)
