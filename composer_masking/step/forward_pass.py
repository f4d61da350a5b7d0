"""One microbatch after its loss has been computed."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from composer_masking.step.record import SEQUENCES, TARGETS, WEIGHT, Microbatch, StepRecord


@dataclass(frozen=True)
class ForwardPass:
    microbatch: Microbatch
    record: StepRecord
    reduction: str
    batch: Any
    outputs: Any
    loss_mask: Tensor | None  # The weights as the model got them, if it could have read them.

    @property
    def scale_of_a_weight(self) -> float:
        """What a target of weight 1 multiplies its loss by, given that Composer will average."""
        denominator = WEIGHT if self.reduction == "token_mean" else SEQUENCES
        return self.record.num_microbatches / self.record.counts[denominator]

    @property
    def mean_weight(self) -> float:
        return self.record.counts[WEIGHT] / self.record.counts[TARGETS]
