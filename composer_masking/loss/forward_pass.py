"""One microbatch after the model has run on it."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from composer_masking.adapters.base import Adapter
from composer_masking.errors import MaskingError
from composer_masking.heads.base import Head, Predictions
from composer_masking.loss.findings import Findings
from composer_masking.plan.microbatch import Microbatch
from composer_masking.plan.plan import Plan


@dataclass(frozen=True)
class ForwardPass:
    plan: Plan
    microbatch: Microbatch
    adapter: Adapter
    head: Head
    outputs: Any
    loss_mask: Tensor | None  # The weights as the model's own loss got them, if it did.
    findings: Findings

    def predictions(self) -> Predictions:
        return self.head.read(self.outputs, self.microbatch)

    def predictions_if_any(self) -> Predictions | None:
        try:
            return self.predictions()
        except MaskingError:
            return None
