"""The plain records that planning produces: one per microbatch and one per step."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor

# Keys of the counts. A term with a mask of its own adds `term_count(name)`.
TOTAL = "total"
PADDING = "padding"
TARGETS = "loss_generating"
SEQUENCES = "sequences"
WEIGHT = "weight"
WEIGHT_SQUARED = "weight_squared"
BASE_COUNTS = (TOTAL, PADDING, TARGETS, SEQUENCES, WEIGHT, WEIGHT_SQUARED)

Counts = dict[str, float]


def term_count(name: str) -> str:
    return f"term/{name}"


@dataclass(frozen=True)
class Microbatch:
    """What Composer will train on, and what is known about it without asking the device."""

    batch: Any
    weights: Tensor  # On the CPU, aligned with the labels, after the reduction's reweighting.
    counts: Counts
    shifts: bool
    body_positions: int
    is_sparse: bool = False

    @property
    def num_targets(self) -> int:
        return int(self.counts[TARGETS])

    @property
    def head_positions(self) -> int:
        # The head needs one position to stay on the graph, even when nothing is scored.
        return max(self.num_targets, 1) if self.is_sparse else self.weights.numel()

    @cached_property
    def label_index(self) -> Tensor:
        """Where the targets are in the flattened labels."""
        return self.weights.flatten().nonzero()[:, 0]

    @property
    def logit_index(self) -> Tensor:
        """Which flattened positions predict the targets."""
        return self.label_index - int(self.shifts)

    @property
    def target_weights(self) -> Tensor:
        return self.weights.flatten()[self.label_index]


@dataclass(frozen=True)
class StepRecord:
    """One step over all ranks. Sums include replicas, as the gradient average does."""

    counts: Counts
    rank_targets: tuple[int, ...]
    rank_fingerprints: tuple[int, ...]
    microbatches_per_rank: int
    min_microbatch_targets: int
    max_microbatch_targets: int
    num_empty_microbatches: int
    has_uniform_weights: bool
    body_positions: int
    head_positions: int

    @property
    def num_microbatches(self) -> int:
        return self.microbatches_per_rank * len(self.rank_targets)

    @property
    def effective_targets(self) -> float:
        squares = self.counts[WEIGHT_SQUARED]
        return self.counts[WEIGHT] ** 2 / squares if squares else 0.0
