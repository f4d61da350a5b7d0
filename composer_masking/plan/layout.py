"""Microbatches, what examples need of one, and the layouts that leave their rows unchanged."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from composer_masking.batches import by_name
from composer_masking.config import MeanOver, Unit
from composer_masking.counting import Counts
from composer_masking.errors import MaskingError
from composer_masking.plan.columns import take_rows
from composer_masking.plan.costs import Budget
from composer_masking.plan.examples import Example, ExampleBatch, with_followers

Examples = Sequence[Example]


@dataclass(frozen=True)
class TokenPath:
    """The positions that one example's targets depend on."""

    example: Example
    length: int
    #: One number per position, equal only where the inputs are. Empty if nothing may be shared.
    codes: np.ndarray = field(default_factory=lambda: np.zeros(0, dtype=np.int64))


def in_prefix_order(paths: Sequence[TokenPath]) -> tuple[list[TokenPath], list[int]]:
    """Sort the paths, and say how many positions each shares with the one before it.

    No earlier path shares more with it than that one does.
    """
    ordered = sorted(paths, key=lambda path: path.codes.tobytes())
    return ordered, [0, *(_common_length(a.codes, b.codes) for a, b in pairwise(ordered))]


def as_one(paths: Sequence[TokenPath]) -> TokenPath:
    """Return one path for a group's examples. Other paths can share only their common prefix."""
    if len(paths) == 1:
        return paths[0]
    _, shared = in_prefix_order(paths)
    length = sum(path.length for path in paths) - sum(shared)
    return TokenPath(paths[0].example, length, paths[0].codes[: min(shared[1:])])


def _common_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


@dataclass(frozen=True)
class Targets:
    """A microbatch's targets in order, and where its Layout put each one's prediction."""

    labels: Tensor
    weights: Tensor
    rows: Tensor
    #: Where each prediction lands among the model's output positions, once those are flattened.
    positions: Tensor
    output_shape: tuple[int, ...]
    #: How many columns a label lies after its prediction, in the model's own loss.
    offset: int

    def __len__(self) -> int:
        return len(self.weights)

    def __getitem__(self, index: Tensor | slice) -> "Targets":
        names = ("labels", "weights", "rows", "positions")
        return replace(self, **{name: getattr(self, name)[index] for name in names})


@dataclass(frozen=True)
class PrefixTree:
    """What each position of a flat row attends to: its branch so far, and that branch's prefix."""

    #: For each branch in the row's order, the length of its prefix and its own length. A prefix
    #: lies on the path of the branch before it, and the first one among the kept keys.
    branches: tuple[tuple[int, int], ...]
    #: How many kept positions the microbatch may attend to, or 0 if it reads none.
    past: int = 0
    #: How many later microbatches attend to this one's keys. With any, this one is kept.
    num_readers: int = 0

    @property
    def size(self) -> int:
        return sum(added for _, added in self.branches)

    @property
    def longest_path(self) -> int:
        return max(prefix + added for prefix, added in self.branches)

    @property
    def uses_cache(self) -> bool:
        return bool(self.past or self.num_readers)

    def paths(self) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Yield for each branch its kept depth, the row's positions after that, and its own."""
        depth, path, size = self.past, np.zeros(0, dtype=np.int64), 0
        for prefix, added in self.branches:
            depth = min(depth, prefix)
            path, own = path[: prefix - depth], np.arange(size, size + added)
            yield depth, path, own
            path, size = np.concatenate([path, own]), size + added


class Copies(NamedTuple):
    """Which slots of a padded microbatch hold the same position."""

    #: The first slot of each distinct position, once the rows are flattened.
    firsts: Tensor
    #: For each row and column, which of the distinct positions it holds.
    places: Tensor

    def to(self, device: torch.device) -> "Copies":
        return Copies(*(index.to(device, non_blocking=True) for index in self))


@dataclass(frozen=True)
class Contents:
    """A microbatch's tensors, all on the CPU."""

    batch: Any  # Its rows, in the user's own form. This is what callbacks see.
    targets: Targets
    #: The batch that the microbatch is cut from, and the number that each row has there.
    source: ExampleBatch
    rows: tuple[int, ...]
    row_counts: tuple[Counts, ...]
    label_weights: Mapping[MeanOver, Tensor]  # As in ExampleBatch, but laid out like these labels.
    #: What the model gets in place of the batch's own inputs, if the layout rearranges them.
    body_inputs: Mapping[str, Tensor] | None = None
    #: If it rearranges them, the position that runs each slot of ``batch``, or -1.
    places: Tensor | None = None
    copies: Copies | None = None

    @cached_property
    def counts(self) -> Counts:
        return Counts.total(self.row_counts)

    @property
    def weights(self) -> Tensor:
        return self.label_weights[Unit.TARGETS]


@dataclass(frozen=True, kw_only=True)
class Outline:
    """A microbatch's sizes. A plan holds only these, and tensors are made when they are to run."""

    lay_out: Callable[[], Contents]
    num_targets: int
    output_shape: tuple[int, ...]
    body_positions: int
    is_rearranged: bool = False
    tree: PrefixTree | None = None
    #: How many more positions the body would run if no prefix were shared. Only the sum over a step
    #: has that meaning, as an example counts where it ends.
    shared_positions: int = 0
    #: How many of the body's positions its linear layers leave out, in the deduplicated layout.
    copied_positions: int = 0
    #: The positions that a sparse head will gather, or None if the head runs on them all.
    gathered_positions: int | None = None
    #: The distinct positions of the targets, if those of one position may share a row of logits.
    merged_positions: int | None = None
    may_chunk: bool = False  # Whether the head may take a chunk of the targets at a time.
    is_filler: bool = False

    def build(self) -> "Microbatch":
        return Microbatch(**vars(self), **vars(self.lay_out()))

    @property
    def is_kept(self) -> bool:
        """Whether others attend to this microbatch, which then first runs without gradients."""
        return self.tree is not None and self.tree.num_readers > 0

    @property
    def attention_scores(self) -> int:
        """The pairs of a query and a key, which eager attention and a mask hold in memory."""
        if self.tree is not None:
            return sum(added * (prefix + added) for prefix, added in self.tree.branches)
        return self.body_positions**2 // self.output_shape[0]

    @property
    def head_positions(self) -> int:
        merged = None if self.may_chunk else self.merged_positions
        return merged or self.gathered_positions or math.prod(self.output_shape)


@dataclass(frozen=True, kw_only=True)
class Microbatch(Outline, Contents):
    """One microbatch: its sizes, and its tensors on the CPU."""

    def routed_tokens(self) -> tuple[Tensor, Tensor]:
        """Return the row of each real token, and the position that runs it."""
        if self.places is None:
            rows, columns = self.label_weights[Unit.TOKENS].nonzero(as_tuple=True)
            return rows, rows * self.output_shape[1] + columns
        is_routed = (self.places >= 0) & (not self.is_filler)
        return is_routed.nonzero()[:, 0], self.places[is_routed]

    def without_targets(self) -> "Microbatch":
        """Return the microbatch for a pass that needs no logits. The head gets one position."""
        if self.is_filler or self.gathered_positions is None:
            return self
        return replace(
            self,
            targets=self.targets[:0],
            num_targets=0,
            gathered_positions=1,
            merged_positions=None,
            may_chunk=False,
        )


class Layout(ABC):
    """How examples become microbatches, and where each target's prediction lands in them."""

    reorders_rows = True

    @abstractmethod
    def cut(self, source: ExampleBatch, budget: Budget) -> list[Examples]:
        """Group the examples into microbatches that fit the budget, in the order they will run."""

    def outline(self, source: ExampleBatch, group: Examples) -> Outline:
        """Return the sizes of the microbatch that ``lay_out`` would make of these examples."""
        widths, label_shape = self.widths(source, group), tuple(source.weights.shape[1:])
        if label_shape == (source.widths[-1],):
            label_shape = (widths[-1],)
        return Outline(
            lay_out=partial(self.lay_out, source, group),
            num_targets=int(sum(example.counts.targets for example in group)),
            output_shape=(len(group), *label_shape),
            body_positions=len(group) * sum(widths),
        )

    def widths(self, source: ExampleBatch, group: Examples) -> list[int]:
        """Return the group's width on each side: the inputs, then any decoder."""
        return source.widths

    @abstractmethod
    def lay_out(self, source: ExampleBatch, group: Examples) -> Contents:
        """Make the tensors of one microbatch of these examples."""

    @abstractmethod
    def cheapest_group(self, source: ExampleBatch, budget: Budget) -> Examples:
        """Return the smallest input that the model can run, from which a filler is made."""

    def too_large(self, source: ExampleBatch, budget: Budget) -> set[int]:
        """Return the first row of each group that does not fit a microbatch while it is whole."""
        return {
            leader.row
            for leader in source.leaders
            if self.outline(source, with_followers([leader])).body_positions
            > budget.positions_of(source)
        }

    def spread(
        self, source: ExampleBatch, budget: Budget, cut: list[Examples], num_microbatches: int
    ) -> list[Examples]:
        """Cut again into ``num_microbatches`` even ones, as FSDP's ranks run theirs in step."""
        return cut

    def paths(self, source: ExampleBatch) -> list[TokenPath] | None:
        """Return what each needed example has to run, or None if examples may not move."""
        return None

    def or_fallback(self, source: ExampleBatch, budget: Budget) -> "Layout":
        """Return this layout, unless a simpler one would cost about as little for this batch."""
        return self


@dataclass(frozen=True)
class Padded(Layout):
    """The padded layout: rows as the loader padded and ordered them, as a trainer runs them."""

    reorders_rows = False
    #: What a microbatch's rows × width must be a multiple of, wherever stock's is.
    positions_multiple: int = 1

    def cut(self, source: ExampleBatch, budget: Budget) -> list[Examples]:
        if not isinstance(budget.rows, int | None):
            raise MaskingError(
                f"the microbatch size is {budget.rows!r}, and Composer's default split_batch does "
                "not support floating point sizes",
                "give a whole number without a decimal point",
            )
        # A classifier need not know how to ignore a label, so its rows without one are left out.
        examples = [
            example for example in source.leaders if example.is_needed or not source.has_row_labels
        ]
        # A microbatch size counts a pair as one, and positions count each of its rows.
        rows = 1 + max(len(example.followers) for example in source.examples)
        size = max(budget.rows_of(source) // (rows if budget.positions else 1), 1)
        starts = range(0, len(examples), size)
        return [with_followers(examples[start : start + size]) for start in starts]

    def lay_out(self, source: ExampleBatch, group: Examples) -> Contents:
        return rectangle(source, group, *rows_of(source, group))

    def cheapest_group(self, source: ExampleBatch, budget: Budget) -> Examples:
        # A classifier may normalise over its rows, which fails on one.
        fits_one_row = not source.has_row_labels and all(
            width % self.positions_multiple == 0 for width in source.widths
        )
        return source.examples[: 1 if fits_one_row else budget.rows_of(source)]


class AsGiven(Layout):
    """The layout of a microbatch that the trainer has cut already. It runs unchanged."""

    reorders_rows = False

    def cut(self, source: ExampleBatch, budget: Budget) -> list[Examples]:
        return [source.examples]

    def lay_out(self, source: ExampleBatch, group: Examples) -> Contents:
        return rectangle(source, group, source.batch, source.label_weights)

    def cheapest_group(self, source: ExampleBatch, budget: Budget) -> Examples:
        return source.examples


def rows_of(source: ExampleBatch, group: Examples) -> tuple[Any, dict[MeanOver, Tensor]]:
    """Return the group's rows of the batch, and of its label weights."""
    rows = [example.row for example in group]
    weights = {over: mask[rows] for over, mask in source.label_weights.items()}
    return take_rows(source.batch, rows, len(source.examples)), weights


def rectangle(
    source: ExampleBatch, group: Examples, batch: Any, label_weights: Mapping[MeanOver, Tensor]
) -> Contents:
    """Return a microbatch with one example to a row, and one output position to a label."""
    weights, offset = label_weights[Unit.TARGETS], int(source.shifts)
    index = weights.flatten().nonzero()[:, 0]
    targets = Targets(
        labels=by_name(batch, source.target_key)["labels"].cpu().flatten()[index],
        weights=weights.flatten()[index],
        rows=index // weights[0].numel(),
        positions=index - offset,
        output_shape=tuple(weights.shape),
        offset=offset,
    )
    rows, counts = zip(*((example.row, example.counts) for example in group), strict=True)
    return Contents(batch, targets, source, rows, counts, label_weights)
