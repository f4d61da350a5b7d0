"""The flat layout: one row, in which each example adds only what follows its common prefix."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor

from composer_masking.plan.balancing import TOLERANCE, Workload, balance
from composer_masking.plan.costs import Budget, Rounding
from composer_masking.plan.examples import Example, ExampleBatch, with_pair_members
from composer_masking.plan.layout import (
    Group,
    Layout,
    Microbatch,
    PrefixTree,
    TokenPath,
    as_one,
    in_prefix_order,
)
from composer_masking.plan.trimmed import Trimmed

# Up to this many slots per needed position, attention on whole rows at once is the better deal.
DENSE_RATIO = 1.04


@dataclass(frozen=True)
class Flat(Layout):
    """The flat layout, for a causal model and rows whose real tokens are next to each other."""

    #: What runs a batch that has next to nothing to skip. Its costs are this layout's too.
    fallback: Trimmed = Trimmed()
    shares_prefixes: bool = True
    #: Whether only distances matter, so that a row padded on the left may count from 0.
    has_relative_positions: bool = False
    rounding: Rounding = Rounding()

    def paths(self, source: ExampleBatch) -> list[TokenPath]:
        needed = [example for example in source.examples if example.is_needed]
        own = {path.example.row: path for path in self._paths(source, needed)}
        group_heads = (example for example in source.group_heads if example.is_needed)
        return [
            as_one([own[example.row] for example in with_pair_members([group_head])])
            for group_head in group_heads
        ]

    def or_fallback(self, source: ExampleBatch, budget: Budget) -> Layout:
        paths, shared = in_prefix_order(self.paths(source))
        needed = sum(path.length for path in paths) - sum(shared)
        return self.fallback if source.weights.numel() <= DENSE_RATIO * needed else self

    def cut(self, source: ExampleBatch, budget: Budget) -> list[Group]:
        size, costs = budget.rows_of(source), self.fallback.costs
        paths, shared = in_prefix_order(self.paths(source))
        if not paths:
            return []
        lengths = [path.length for path in paths]
        # A cut makes the path after it run its shared prefix again.
        rerun, price = list(map(costs.of_sequence, shared)), costs.microbatch
        cut_at = partial(self._cut_at_price, lengths, shared, rerun)
        limit = max(budget.positions_of(source), *lengths)  # Only a pair can be longer than that.
        bounds, most = cut_at(price, limit), math.ceil(len(source.examples) / size)
        while len(bounds) - 1 > most and price < 4 * sum(rerun):
            price = 4 * price + 1
            bounds = cut_at(price, limit)

        # The largest microbatch sets the peak of memory, so even them out where that is as cheap.
        uncut = sum(lengths) - sum(shared)

        def cost(bounds: list[int]) -> float:
            return uncut + sum(rerun[start] for start in bounds[:-1])

        most_cost, too_small = TOLERANCE * cost(bounds), max(lengths)
        while len(bounds) > 2 and limit > TOLERANCE * too_small + 1:
            middle = (too_small + limit) // 2
            evener = cut_at(price, middle)
            if len(evener) <= len(bounds) and cost(evener) <= most_cost:
                bounds, limit = evener, middle
            else:
                too_small = middle
        return [with_pair_members(path.example for path in paths[a:b]) for a, b in pairwise(bounds)]

    def spread(
        self, source: ExampleBatch, budget: Budget, cut: list[Group], num_microbatches: int
    ) -> list[Group]:
        if not cut or num_microbatches == 1:
            return cut
        paths, shared = in_prefix_order(self.paths(source))
        work = Workload(
            np.array([path.length for path in paths]), np.array(shared), num_microbatches
        )
        home = {example.row: index for index, group in enumerate(cut) for example in group}
        before = np.array([home[path.example.row] for path in paths])
        after = balance(work, before)
        gathered = np.bincount(after, work.lengths, num_microbatches) - work.loads(after)
        memory = work.loads(after) + self.fallback.costs.gathered_memory * gathered
        bins = after if memory.max() <= budget.positions_of(source) else before
        # The largest comes first on every rank, so that like meets like.
        order = np.argsort(-work.loads(bins), kind="stable")
        groups = ([paths[at].example for at in np.flatnonzero(bins == index)] for index in order)
        return [with_pair_members(group) for group in groups if group]

    def lay_out(self, source: ExampleBatch, group: Group) -> Microbatch:
        paths, shared = in_prefix_order(self._paths(source, group))
        rows = replace(self.fallback, trims_left=False).lay_out(source, [p.example for p in paths])
        nodes = np.zeros(rows.targets.output_shape, dtype=np.int64)  # Each slot's place in the row.
        path_nodes, size = np.zeros(0, dtype=np.int64), 0
        new_tokens, new_positions, branches, keys = [], [], [], []
        for row, (path, prefix) in enumerate(zip(paths, shared, strict=True)):
            start, added = path.example.spans[0].start, path.length - prefix
            path_nodes = np.append(path_nodes[:prefix], np.arange(size, size + added))
            nodes[row, start : start + path.length] = path_nodes
            if added:
                tokens, positions = self._inputs(source, path)
                new_tokens.append(tokens[prefix:])
                new_positions.append(positions[prefix:])
                branches.append((prefix, added))
                keys.append(path_nodes)
                size += added
        # Whole rows of the loader's width are never more than stock's microbatch.
        limit = math.ceil(size / source.widths[0]) * source.widths[0]
        if padding := self.rounding.up(size, limit) - size:
            branches.append((0, padding))
            keys.append(np.arange(size, size + padding))
            new_tokens.append(new_tokens[0][:1].repeat(padding))
            new_positions.append(new_positions[0][:1].repeat(padding))

        is_shared = any(prefix for prefix, _ in branches)
        return replace(
            rows,
            targets=replace(
                rows.targets,
                positions=torch.from_numpy(nodes).flatten()[rows.targets.positions],
                output_shape=(1, size + padding),
            ),
            body_inputs={"input_ids": _row(new_tokens), "position_ids": _row(new_positions)},
            tree=PrefixTree(tuple(branches), _row(keys)[0] if is_shared else None),
            body_positions=size + padding,
            shared_positions=sum(shared),
        )

    def cheapest_group(self, source: ExampleBatch, budget: Budget) -> Group:
        first = source.examples[0]
        start = first.spans[0].start
        return [replace(first, spans=(range(start, start + 1),))]

    def _inputs(self, source: ExampleBatch, path: TokenPath) -> tuple[np.ndarray, np.ndarray]:
        """Return the path's tokens, and the position that the model would give each."""
        row, start = path.example.row, path.example.spans[0].start
        tokens, given = source.batch["input_ids"], source.batch.get("position_ids")
        columns = slice(start, start + path.length)
        if given is not None:
            positions = given.expand_as(tokens)[row, columns].cpu().numpy()
        else:
            positions = np.arange(path.length) + (0 if self.has_relative_positions else start)
        return tokens[row, columns].cpu().numpy(), positions

    def _paths(self, source: ExampleBatch, examples: Sequence[Example]) -> list[TokenPath]:
        paths = []
        for example in examples:
            # The last target is predicted, but predicts nothing.
            path = TokenPath(example, max(len(example.spans[0]) - 1, 1))
            if self.shares_prefixes:
                tokens, positions = self._inputs(source, path)
                path = replace(path, codes=(positions.astype(np.int64) << 32) + tokens)
            paths.append(path)
        return paths

    def _cut_at_price(
        self, lengths: list[int], shared: list[int], rerun: list[float], price: int, limit: int
    ) -> list[int]:
        """Return the bounds of the cheapest runs of neighbours that each fit ``limit``."""
        saving = [(1 - self.fallback.costs.gathered_memory) * length for length in shared]
        memory = [
            0.0,
            *accumulate(length - saved for length, saved in zip(lengths, saving, strict=True)),
        ]
        room, cost, previous = [limit - saved for saved in saving], [0.0], [0]
        starts: deque[tuple[float, int]] = deque()  # Those that still fit, in order of cost.
        for end in range(1, len(lengths) + 1):
            new = (cost[-1] + price + rerun[end - 1], end - 1)
            while starts and starts[-1][0] >= new[0]:
                starts.pop()
            starts.append(new)
            # The running sum rounds, so a path of just the limit's length may seem not to fit.
            while starts[0] != new and memory[end] - memory[starts[0][1]] > room[starts[0][1]]:
                starts.popleft()
            cost.append(starts[0][0])
            previous.append(starts[0][1])
        bounds = [len(lengths)]
        while bounds[-1]:
            bounds.append(previous[bounds[-1]])
        return bounds[::-1]


def _row(pieces: list[np.ndarray]) -> Tensor:
    return torch.from_numpy(np.concatenate(pieces))[None]
