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
class Microbatch:
    batch: Any  # What the model gets, in the user's own form.
    targets: Targets
    row_counts: tuple[Counts, ...]
    label_weights: Mapping[Over, Tensor]  # As in ExampleBatch, but laid out like these labels.
    body_positions: int
    #: The positions that a sparse head will gather, or None if the head runs on them all.
    gathered_positions: int | None = None
    is_filler: bool = False

    @cached_property
    def counts(self) -> Counts:
        return Counts.total(self.row_counts)

    @property
    def weights(self) -> Tensor:
        return self.label_weights[Unit.TARGETS]

    @property
    def head_positions(self) -> int:
        return self.weights.numel() if self.gathered_positions is None else self.gathered_positions
