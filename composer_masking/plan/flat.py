"""The flat layout: one row, in which each example adds only what follows its common prefix."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from composer_masking.config import IGNORE_INDEX
from composer_masking.counting import Counts
from composer_masking.plan.costs import Budget, Rounding
from composer_masking.plan.cutting import Piece, StepTree
from composer_masking.plan.examples import Example, ExampleBatch, with_pair_members
from composer_masking.plan.layout import (
    Group,
    Layout,
    Microbatch,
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
    """A group, the depths that each of its examples runs, and the piece that they come from."""

    def __init__(self, parts: Sequence[tuple[Example, range]], piece: Piece) -> None:
        super().__init__(example for example, _ in parts)
        self.depths, self.piece = {example.row: depths for example, depths in parts}, piece


@dataclass(frozen=True)
class Flat(Layout):
    """The flat layout, for a causal model and rows whose real tokens are next to each other."""

    #: What runs a batch that has next to nothing to skip. Its costs are this layout's too.
    fallback: Trimmed = Trimmed()
    shares_prefixes: bool = True
    #: Whether only distances matter, so that a row padded on the left may count from 0.
    has_relative_positions: bool = False
    rounding: Rounding = Rounding()
    #: Whether a microbatch may attend to the keys of another, so that a cut can fall anywhere.
    keeps_keys: bool = True
    #: Whether the head will hold the logits of all a microbatch's targets at once.
    holds_logits: bool = False

    def paths(self, source: ExampleBatch) -> list[TokenPath]:
        return [
            as_one([self._path(source, example) for example in with_pair_members([group_head])])
            for group_head in source.group_heads
            if group_head.is_needed
        ]

    def or_fallback(self, source: ExampleBatch, budget: Budget) -> Layout:
        paths, shared = in_prefix_order(self.paths(source))
        needed = sum(path.length for path in paths) - sum(shared)
        most_rows = 1 + max(len(example.pair_members) for example in source.examples)
        fits = most_rows * source.widths[0] <= (budget.positions or math.inf)
        return self.fallback if fits and source.weights.numel() <= DENSE_RATIO * needed else self

    def cut(self, source: ExampleBatch, budget: Budget) -> list[Group]:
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

    def spread(
        self, source: ExampleBatch, budget: Budget, cut: list[Group], num_microbatches: int
    ) -> list[Group]:
        pieces = [group.piece for group in cut if isinstance(group, _Segments)]
        if not cut or num_microbatches == 1 or any(piece.num_readers for piece in pieces):
            return cut
        paths, tree = self._tree(source)
        limit = max(budget.positions_of(source), *(piece.size for piece in pieces))
        return [_group(paths, piece) for piece in tree.spread(limit, pieces, num_microbatches)]

    def lay_out(self, source: ExampleBatch, group: Group) -> Microbatch:
        assert isinstance(group, _Segments)
        paths, shared = self._in_row_order(source, group)
        rows = self._rows(source, [path.example for path in paths], group.depths)
        nodes = np.zeros(rows.targets.output_shape, dtype=np.int64)  # Each slot's place in the row.
        path_nodes, size = np.zeros(0, dtype=np.int64), 0
        new_tokens, new_positions = [], []
        branches: list[tuple[int, int]] = []
        for row, (path, common) in enumerate(zip(paths, shared, strict=True)):
            depths, added = group.depths[path.example.row], path.length - common
            path_nodes = np.append(path_nodes[:common], np.arange(size, size + added))
            first = path.example.spans[0].start + depths.start
            nodes[row, first : first + path.length] = path_nodes
            if added:
                tokens, positions = self._inputs(source, path.example, depths[common:])
                new_tokens.append(tokens)
                new_positions.append(positions)
                prefix, size = depths.start + common, size + added
                if common and prefix == sum(branches[-1]):  # It only goes on from the last one.
                    prefix, added = branches[-1][0], added + branches.pop()[1]
                branches.append((prefix, added))
        # Whole rows of the loader's width are never more than stock's microbatch.
        limit = math.ceil(size / source.widths[0]) * source.widths[0]
        if padding := self.rounding.up(size, limit) - size:
            branches.append((0, padding))
            new_tokens.append(new_tokens[0][:1].repeat(padding))
            new_positions.append(new_positions[0][:1].repeat(padding))

        return replace(
            rows,
            targets=replace(
                rows.targets,
                positions=torch.from_numpy(nodes).flatten()[rows.targets.positions],
                output_shape=(1, size + padding),
            ),
            body_inputs={"input_ids": _row(new_tokens), "position_ids": _row(new_positions)},
            tree=PrefixTree(tuple(branches), group.piece.past, group.piece.num_readers),
            body_positions=size + padding,
            shared_positions=sum(_length(e) for e in group if _ends(e, group.depths[e.row])) - size,
        )

    def cheapest_group(self, source: ExampleBatch, budget: Budget) -> Group:
        first = source.examples[0]
        start = first.spans[0].start
        return _Segments(
            [(replace(first, spans=(range(start, start + 1),)), range(1))], Piece([], 1)
        )

    def _tree(self, source: ExampleBatch) -> tuple[list[TokenPath], StepTree]:
        first_columns = (source.weights != 0).byte().argmax(1).tolist()

        def first_target(path: TokenPath) -> int:
            examples = with_pair_members([path.example])
            return max(min(first_columns[e.row] - 1 - e.spans[0].start for e in examples), 0)

        def keepable(path: TokenPath) -> int:
            if not self.keeps_keys:
                return 0
            common = len(path.codes) if path.example.pair_members else path.length
            return min(common, first_target(path)) if source.has_whole_answers else common

        paths = self.paths(source)
        if self.keeps_keys:
            paths = [replace(path, codes=path.codes[: keepable(path)]) for path in paths]
        paths, shared = in_prefix_order(paths)
        lengths = [path.length for path in paths]
        columns = lengths, shared, list(map(first_target, paths)), list(map(keepable, paths))
        return paths, StepTree(*columns, self.fallback.costs, self.holds_logits)

    def _in_row_order(
        self, source: ExampleBatch, group: _Segments
    ) -> tuple[list[TokenPath], list[int]]:
        """Return the segments that start deepest first, and what each shares with the last."""

        def start(example: Example) -> int:
            return group.depths[example.row].start

        paths, shared = [], []
        for _, examples in groupby(sorted(group, key=start, reverse=True), start):
            found = in_prefix_order([self._path(source, e, group.depths[e.row]) for e in examples])
            paths += found[0]
            shared += found[1]
        return paths, shared

    def _rows(
        self, source: ExampleBatch, examples: list[Example], depths: dict[int, range]
    ) -> Microbatch:
        """Return the examples' trimmed rows, with only the targets that these depths predict."""
        trimmed = replace(self.fallback, trims_left=False)
        if all(len(depths[example.row]) == _length(example) for example in examples):
            return trimmed.lay_out(source, examples)
        starts = torch.tensor([[e.spans[0].start + depths[e.row].start + 1] for e in examples])
        stops = starts + torch.tensor([[len(depths[example.row])] for example in examples])
        cropped = [
            replace(example, spans=(range(example.spans[0].start, stop),))
            for example, (stop,) in zip(examples, stops.tolist(), strict=True)
        ]
        rows = trimmed.lay_out(source, cropped)
        columns = torch.arange(rows.weights.shape[1])
        elsewhere = (columns < starts) | (columns >= stops)

        def hide(values: Tensor, fill: int) -> Tensor:
            return values.masked_fill(elsewhere.to(values.device), fill)

        ignored = source.masker.ignored_label if source.masker else IGNORE_INDEX
        batch = {**rows.batch, "labels": hide(rows.batch["labels"].long(), ignored)}
        if getattr(batch.get("loss_mask"), "shape", None) == elsewhere.shape:
            batch["loss_mask"] = hide(batch["loss_mask"], 0)
        label_weights = {over: hide(weights, 0) for over, weights in rows.label_weights.items()}
        weights = hide(rows.weights, 0)
        sums = torch.stack([weights.count_nonzero(1), weights.sum(1), weights.square().sum(1)], 1)
        # The tokens of an example count in the microbatch where it ends.
        counted = [
            replace(
                example,
                counts=replace(
                    example.counts if _ends(example, depths[example.row]) else Counts(),
                    targets=targets,
                    weight=weight,
                    weight_squared=weight_squared,
                ),
            )
            for example, (targets, weight, weight_squared) in zip(
                examples, sums.tolist(), strict=True
            )
        ]
        return rectangle(source, counted, batch, label_weights, [len(columns)])

    def _inputs(
        self, source: ExampleBatch, example: Example, depths: range
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the tokens at these depths, and the position that the model would give each."""
        row, start = example.row, example.spans[0].start
        tokens, given = source.batch["input_ids"], source.batch.get("position_ids")
        columns = slice(start + depths.start, start + depths.stop)
        if given is not None:
            positions = given.expand_as(tokens)[row, columns].cpu().numpy()
        else:
            offset = 0 if self.has_relative_positions else start
            positions = np.arange(depths.start, depths.stop) + offset
        return tokens[row, columns].cpu().numpy(), positions

    def _path(
        self, source: ExampleBatch, example: Example, depths: range | None = None
    ) -> TokenPath:
        depths = depths or range(_length(example))
        if not self.shares_prefixes:
            return TokenPath(example, len(depths))
        tokens, positions = self._inputs(source, example, depths)
        return TokenPath(example, len(depths), (positions.astype(np.int64) << 32) + tokens)


def _group(paths: Sequence[TokenPath], piece: Piece) -> _Segments:
    parts = [
        (example, range(start, stop or _length(example)))
        for path, start, stop in piece.segments
        for example in with_pair_members([paths[path].example])
    ]
    # A path may have ended among the kept positions above the piece.
    return _Segments([(example, depths) for example, depths in parts if depths], piece)


def _length(example: Example) -> int:
    # The last target is predicted, but predicts nothing.
    return max(len(example.spans[0]) - 1, 1)


def _ends(example: Example, depths: range) -> bool:
    return depths.stop == _length(example)


def _row(pieces: list[np.ndarray]) -> Tensor:
    return torch.from_numpy(np.concatenate(pieces))[None]
