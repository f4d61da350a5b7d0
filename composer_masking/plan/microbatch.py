"""One microbatch, and all that is known about it without asking the device."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor

from composer_masking.plan.counts import Counts, Over, Unit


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


@dataclass(frozen=True)
class Tree:
    """What each position of a flat row attends to: its branch so far, and that branch's prefix."""

    #: For each branch in the row's order, the length of its prefix and its own length.
    branches: tuple[tuple[int, int], ...]
    #: Where in the row each prefix and its branch lie, all end to end. None without any prefix.
    keys: Tensor | None


@dataclass(frozen=True)
class Microbatch:
    batch: Any  # Its rows, in the user's own form. This is what callbacks see.
    targets: Targets
    row_counts: tuple[Counts, ...]
    label_weights: Mapping[Over, Tensor]  # As in ExampleBatch, but laid out like these labels.
    body_positions: int
    #: The positions that a sparse head will gather, or None if the head runs on them all.
    gathered_positions: int | None = None
    may_chunk: bool = False  # Whether the head may take a chunk of the targets at a time.
    is_filler: bool = False
    #: What the model gets in place of the batch's own inputs, if the layout rearranges them.
    body_inputs: Mapping[str, Tensor] | None = None
    tree: Tree | None = None
    #: How many more positions the body would run if no prefix were shared.
    shared_positions: int = 0

    @cached_property
    def counts(self) -> Counts:
        return Counts.total(self.row_counts)

    @property
    def weights(self) -> Tensor:
        return self.label_weights[Unit.TARGETS]

    @property
    def attention_scores(self) -> int:
        """The pairs of a query and a key, which eager attention and a mask hold in memory."""
        if self.tree is not None:
            return sum(added * (prefix + added) for prefix, added in self.tree.branches)
        return self.body_positions**2 // self.targets.output_shape[0]

    @property
    def head_positions(self) -> int:
        return self.weights.numel() if self.gathered_positions is None else self.gathered_positions
