"""What one rank tells the others about its part of a step."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from composer_masking.plan.counts import Counts, OwnMask
from composer_masking.plan.microbatch import Microbatch


@dataclass(frozen=True)
class Tally:
    """The default is that of a rank with nothing to run."""

    counts: Counts = Counts()
    microbatches: float = 0
    empty_microbatches: float = 0
    fewest_targets: float = math.inf
    most_targets: float = 0
    lightest_weight: float = math.inf
    heaviest_weight: float = 0
    body_positions: float = 0
    head_positions: float = 0
    filler_body_positions: float = 0
    filler_head_positions: float = 0
    shared_positions: float = 0
    width: float = 0  # Of the loader's batch.
    bytes_sent: float = 0  # To other ranks, in balancing.
    fingerprint: float = 0  # Equal on ranks that hold the same rows, where that is asked.

    @classmethod
    def of(
        cls,
        counts: Counts,
        width: int,
        microbatches: Sequence[Microbatch],
        filler: Microbatch | None,
    ) -> "Tally":
        targets = [len(each.targets) for each in microbatches]
        lightest, heaviest = math.inf, 0.0
        if any(targets):
            weights = torch.cat([each.targets.weights for each in microbatches])
            lightest, heaviest = torch.stack(weights.aminmax()).tolist()
        return cls(
            counts=counts,
            width=width,
            microbatches=len(microbatches),
            empty_microbatches=targets.count(0),
            fewest_targets=min(targets, default=math.inf),
            most_targets=max(targets, default=0),
            lightest_weight=lightest,
            heaviest_weight=heaviest,
            body_positions=sum(each.body_positions for each in microbatches),
            head_positions=sum(each.head_positions for each in microbatches),
            shared_positions=sum(each.shared_positions for each in microbatches),
            filler_body_positions=filler.body_positions if filler else 0,
            filler_head_positions=filler.head_positions if filler else 0,
        )

    @classmethod
    def from_numbers(cls, numbers: list[float], masks: list[OwnMask]) -> "Tally":
        split = len(Counts().as_numbers(masks))
        return cls(Counts.from_numbers(numbers[:split], masks), *numbers[split:])

    def as_numbers(self, masks: list[OwnMask]) -> list[float]:
        _, *rest = vars(self).values()
        return [*self.counts.as_numbers(masks), *rest]
