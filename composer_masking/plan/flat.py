"""The flat layout: one row, in which each example adds only what follows its common prefix."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from composer_masking.config import IGNORE_INDEX, Unit
from composer_masking.counting import Counts
from composer_masking.plan.columns import take_windows
from composer_masking.plan.costs import Budget, Rounding
from composer_masking.plan.cutting import Piece, StepTree
from composer_masking.plan.examples import Example, ExampleBatch, with_followers
from composer_masking.plan.layout import (
    Contents,
    Examples,
    Layout,
    Outline,
    PrefixTree,
    TokenPath,
    as_one,
    in_prefix_order,
    rectangle,
)
from composer_masking.plan.trimmed import Trimmed

# Up to this many slots per needed position, attention on whole rows at once is the better deal.
DENSE_RATIO = 1.04
# A smaller microbatch counts as free if it adds up to this much work.
_FREE_COST_RATIO = 1.02


class _Segments(list[Example]):
    """The examples of one flat microbatch, the depths that each runs, and its piece of the tree."""

    def __init__(self, parts: Sequence[tuple[Example, range]], piece: Piece) -> None:
        super().__init__(example for example, _ in parts)
        self.depths, self.piece = {example.row: depths for example, depths in parts}, piece


class _Placed(NamedTuple):
    """Where the flat row has an example's segment."""

    example: Example
    depths: range
    nodes: np.ndarray  # For each of those depths, its place in the row.
    num_shared: int  # How many of them the segment before it has put there.


@dataclass(frozen=True)
class Flat(Layout):
    """The flat layout, for a causal model and rows whose real tokens are next to each other."""

    #: The layout for a batch with next to nothing to skip. This layout uses its costs too.
    fallback: Trimmed = Trimmed()
    shares_prefixes: bool = True
    #: Whether only distances matter, so that a row padded on the left may count from 0.
    has_relative_positions: bool = False
    rounding: Rounding = Rounding()
    #: Whether a microbatch may attend to the keys of another, so that a cut can fall anywhere.
    keeps_keys: bool = True
    #: Whether the head will hold the logits of all a microbatch's targets at once.
    holds_logits: bool = False
    #: Whether the model's own attention would hold all its scores, as eager attention does.
    spares_scores: bool = False

    def paths(self, source: ExampleBatch) -> list[TokenPath]:
        return [
            as_one([self._path(source, example) for example in with_followers([leader])])
            for leader in source.leaders
            if leader.is_needed
        ]

    def or_fallback(self, source: ExampleBatch, budget: Budget) -> Layout:
        if self.spares_scores:
            return self
        paths, shared = in_prefix_order(self.paths(source))
        needed = sum(path.length for path in paths) - sum(shared)
        most_rows = 1 + max(len(example.followers) for example in source.examples)
        fits = most_rows * source.widths[0] <= (budget.positions or math.inf)
        return self.fallback if fits and source.weights.numel() <= DENSE_RATIO * needed else self

    def cut(self, source: ExampleBatch, budget: Budget) -> list[Examples]:
        paths, tree = self._tree(source)
        if not paths:
            return []
        limit = budget.positions_of(source)
        if budget.positions is None:
            limit = max(limit, *tree.lengths)  # Only a pair can be longer than that.
        most = math.ceil(len(source.examples) / budget.rows_of(source))
        pieces = tree.cut(limit, most)
        # Unless the user has chosen the memory, take less wherever that costs no time.
        most_cost, enough = _FREE_COST_RATIO * tree.cost(pieces), self.fallback.costs.enough
        while not budget.is_strict and (largest := max(p.size for p in pieces)) > enough:
            smaller = tree.cut(max(3 * largest // 4, int(enough)), len(paths))
            if tree.cost(smaller) > most_cost or max(p.size for p in smaller) >= largest:
                break
            pieces = smaller
        return [_group(paths, piece) for piece in pieces]

    def too_large(self, source: ExampleBatch, budget: Budget) -> set[int]:
        paths, tree = self._tree(source)
        return {
            path.example.row
            for path, keepable in zip(paths, tree.keepable, strict=True)
            if path.length - keepable > budget.positions_of(source)
        }

    def spread(
        self, source: ExampleBatch, budget: Budget, cut: list[Examples], num_microbatches: int
    ) -> list[Examples]:
        pieces = [group.piece for group in cut if isinstance(group, _Segments)]
        if not cut or num_microbatches == 1 or any(piece.num_readers for piece in pieces):
            return cut
        paths, tree = self._tree(source)
        limit = max(budget.positions_of(source), *(piece.size for piece in pieces))
        return [_group(paths, piece) for piece in tree.spread(limit, pieces, num_microbatches)]

    def outline(self, source: ExampleBatch, group: Examples) -> Outline:
        assert isinstance(group, _Segments)
        weights, size, num_targets = source.weights.numpy(), 0, 0
        branches: list[tuple[int, int]] = []
        is_scored = np.zeros(sum(map(len, group.depths.values())), dtype=bool)
        for example, depths, nodes, num_shared in self._place(source, group):
            (span,) = example.spans
            labels = span[depths.start + 1 : depths.stop + 1]
            (predicting,) = weights[example.row, labels.start : labels.stop].nonzero()
            is_scored[nodes[predicting]] = True
            num_targets += len(predicting)
            if added := len(depths) - num_shared:
                prefix, size = depths.start + num_shared, size + added
                if num_shared and prefix == sum(branches[-1]):  # It only goes on from the last one.
                    prefix, added = branches[-1][0], added + branches.pop()[1]
                branches.append((prefix, added))
        if padding := self._rounded(source, size) - size:
            branches.append((0, padding))
        num_scored = int(is_scored.sum())
        return Outline(
            lay_out=partial(self.lay_out, source, group),
            num_targets=num_targets,
            output_shape=(1, size + padding),
            body_positions=size + padding,
            is_rearranged=True,
            tree=PrefixTree(tuple(branches), group.piece.past, group.piece.num_readers),
            shared_positions=sum(e.length for e in group if _ends(e, group.depths[e.row])) - size,
            merged_positions=None if self.holds_logits or num_scored == num_targets else num_scored,
        )

    def lay_out(self, source: ExampleBatch, group: Examples) -> Contents:
        assert isinstance(group, _Segments)
        placed = list(self._place(source, group))
        rows, first_columns = self._rows(source, placed)
        nodes = np.full(rows.targets.output_shape, -1)  # Each slot's place in the row.
        for slots, first, segment in zip(nodes, first_columns, placed, strict=True):
            slots[first : first + len(segment.depths)] = segment.nodes
        added = [
            self._inputs(source, example, depths[num_shared:])
            for example, depths, _, num_shared in placed
            if num_shared < len(depths)
        ]
        tokens, positions = map(np.concatenate, zip(*added, strict=True))
        size = self._rounded(source, len(tokens))

        def padded(values: np.ndarray) -> Tensor:
            return torch.from_numpy(np.append(values, values[:1].repeat(size - len(values))))[None]

        return replace(
            rows,
            targets=replace(
                rows.targets,
                positions=torch.from_numpy(nodes).flatten()[rows.targets.positions],
                output_shape=(1, size),
            ),
            body_inputs={"input_ids": padded(tokens), "position_ids": padded(positions)},
            places=torch.from_numpy(nodes),
        )

    def cheapest_group(self, source: ExampleBatch, budget: Budget) -> Examples:
        first = source.examples[0]
        start = first.spans[0].start
        return _Segments(
            [(replace(first, spans=(range(start, start + 1),)), range(1))], Piece([], 1)
        )

    def _tree(self, source: ExampleBatch) -> tuple[list[TokenPath], StepTree]:
        first_columns = (source.weights != 0).byte().argmax(1).tolist()

        def first_target(path: TokenPath) -> int:
            examples = with_followers([path.example])
            return max(min(first_columns[e.row] - 1 - e.spans[0].start for e in examples), 0)

        def keepable(path: TokenPath) -> int:
            if not self.keeps_keys:
                return 0
            common = len(path.codes) if path.example.followers else path.length
            return min(common, first_target(path)) if path.example.stays_whole else common

        paths = self.paths(source)
        if self.keeps_keys:
            paths = [replace(path, codes=path.codes[: keepable(path)]) for path in paths]
        paths, shared = in_prefix_order(paths)
        lengths = [path.length for path in paths]
        # A kept piece holds the paths from their first target on, and a router counts them all.
        firsts = [0 if path.example.needs_every_token else first_target(path) for path in paths]
        columns = lengths, shared, firsts, list(map(keepable, paths))
        return paths, StepTree(*columns, self.fallback.costs, self.holds_logits)

    def _rounded(self, source: ExampleBatch, size: int) -> int:
        # Whole rows of the loader's width are never more than stock's microbatch.
        return self.rounding.up(size, math.ceil(size / source.widths[0]) * source.widths[0])

    def _place(self, source: ExampleBatch, group: _Segments) -> Iterator[_Placed]:
        """Yield the segments in the order of the flat row, where the deepest starts come first."""

        def start(example: Example) -> int:
            return group.depths[example.row].start

        nodes, size = np.zeros(0, dtype=np.int64), 0
        for _, examples in groupby(sorted(group, key=start, reverse=True), start):
            paths = [self._path(source, e, group.depths[e.row]) for e in examples]
            for path, num_shared in zip(*in_prefix_order(paths), strict=True):
                added = path.length - num_shared
                nodes = np.append(nodes[:num_shared], np.arange(size, size + added))
                size += added
                yield _Placed(path.example, group.depths[path.example.row], nodes, num_shared)

    def _rows(self, source: ExampleBatch, placed: list[_Placed]) -> tuple[Contents, list[int]]:
        """Return a row for each segment, with only its targets, and the column where it starts."""
        examples = [segment.example for segment in placed]
        firsts = torch.tensor([each.example.spans[0].start + each.depths.start for each in placed])
        if all(len(segment.depths) == segment.example.length for segment in placed):
            whole = replace(self.fallback, trims_left=False).lay_out(source, examples)
            return whole, firsts.tolist()
        # From column 0, the pieces of a long prefix would each copy all that is before them.
        lengths = torch.tensor([len(segment.depths) for segment in placed])
        width = min(int(lengths.max()) + 1, source.widths[0])
        columns = firsts.clamp(max=source.widths[0] - width)[:, None] + torch.arange(width)
        batch, label_weights = (
            take_windows(values, [e.row for e in examples], columns, source.weights.shape)
            for values in (source.batch, source.label_weights)
        )
        elsewhere = (columns <= firsts[:, None]) | (columns > (firsts + lengths)[:, None])

        def hide(values: Tensor, fill: int) -> Tensor:
            return values.masked_fill(elsewhere.to(values.device), fill)

        ignored = source.masker.ignored_label if source.masker else IGNORE_INDEX
        batch["labels"] = hide(batch["labels"].long(), ignored)
        if getattr(batch.get("loss_mask"), "shape", None) == elsewhere.shape:
            batch["loss_mask"] = hide(batch["loss_mask"], 0)
        label_weights = {over: hide(weights, 0) for over, weights in label_weights.items()}
        weights = label_weights[Unit.TARGETS]
        sums = torch.stack([weights.count_nonzero(1), weights.sum(1), weights.square().sum(1)], 1)

        def num_tokens(example: Example, depths: range) -> float:
            # Unless a router counts them where they run, they count where their example ends.
            whole = example.counts.tokens * _ends(example, depths)
            return len(depths) if example.needs_every_token else whole

        counted = [
            replace(
                example,
                counts=replace(
                    example.counts if _ends(example, depths) else Counts(),
                    tokens=num_tokens(example, depths),
                    targets=targets,
                    weight=weight,
                    weight_squared=weight_squared,
                ),
            )
            for (example, depths, *_), (targets, weight, weight_squared) in zip(
                placed, sums.tolist(), strict=True
            )
        ]
        return rectangle(source, counted, batch, label_weights), (firsts - columns[:, 0]).tolist()

    def _inputs(
        self, source: ExampleBatch, example: Example, depths: range
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the tokens at these depths, and the position that the model would give each."""
        row, start = example.row, example.spans[0].start
        tokens, stated = source.batch["input_ids"], source.batch.get("position_ids")
        columns = slice(start + depths.start, start + depths.stop)
        if stated is not None:
            positions = stated.expand_as(tokens)[row, columns].cpu().numpy()
        else:
            offset = 0 if self.has_relative_positions else start
            positions = np.arange(depths.start, depths.stop) + offset
        return tokens[row, columns].cpu().numpy(), positions

    def _path(
        self, source: ExampleBatch, example: Example, depths: range | None = None
    ) -> TokenPath:
        depths = depths or range(example.length)
        if not self.shares_prefixes:
            return TokenPath(example, len(depths))
        tokens, positions = self._inputs(source, example, depths)
        return TokenPath(example, len(depths), (positions.astype(np.int64) << 32) + tokens)


def _group(paths: Sequence[TokenPath], piece: Piece) -> _Segments:
    parts = [
        (example, range(start, stop or example.length))
        for path, start, stop in piece.segments
        for example in with_followers([paths[path].example])
    ]
    # A path may have ended among the kept positions above the piece.
    return _Segments([(example, depths) for example, depths in parts if depths], piece)


def _ends(example: Example, depths: range) -> bool:
    return depths.stop == example.length
