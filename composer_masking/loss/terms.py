"""A term of the loss, and its part of the whole batch's."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from composer_masking.loss.graph import silent_zero, tensors_in
from composer_masking.plan.counts import Over
from composer_masking.plan.plan import Plan
from composer_masking.reductions import widest_float

TOTAL = "total"


@dataclass(frozen=True)
class Term:
    """It adds ``Σ(weights · values) / global denominator`` to the loss logged under its name."""

    name: str
    #: One value per weight; or a mean over the microbatch, whose weight is its local denominator.
    values: Tensor
    weights: Tensor | float
    over: Over
    #: What it is multiplied by in the total. With None, it is only logged.
    coefficient: float | None = 1.0

    @property
    def is_trained(self) -> bool:
        return self.coefficient is not None

    @property
    def is_empty(self) -> bool:
        return self.weights.numel() == 0 if isinstance(self.weights, Tensor) else not self.weights

    def part(self, plan: Plan) -> Tensor:
        """Composer averages over all microbatches of all ranks, so their number is put back."""
        scale = plan.turns * len(plan.ranks) / plan.global_denominator(self.over)
        if isinstance(self.weights, Tensor):
            return weighted_sum(self.values, self.weights * scale)
        return self.values.reshape(()).to(widest_float(self.values)) * (self.weights * scale)


def weighted_sum(values: Tensor, weights: Tensor) -> Tensor:
    """In float32 or wider, and blind to any value of weight 0."""
    weights = weights.to(widest_float(values)).to(values.device, non_blocking=True)
    return (torch.where(weights != 0, values, 0) * weights).sum()


def add_up(terms: Sequence[Term], plan: Plan, outputs: Any) -> dict[str, Tensor]:
    """Return each name's part of the batch's loss, and their total, which is a fresh tensor."""
    zero = terms[0].values.new_zeros((), dtype=torch.float32)
    logged = dict.fromkeys((term.name for term in terms), zero)
    trained = []
    for term in terms:
        if not term.is_empty:
            part = term.part(plan)
            logged[term.name] = logged[term.name] + part.detach()
            trained += [] if term.coefficient is None else [term.coefficient * part]

    total = sum(trained, start=zero.clone())
    # DDP and FSDP wait for every gradient, so what adds nothing must still run backward.
    idle = [term.values for term in terms if term.is_empty]
    if not all(values.requires_grad for values in idle):
        idle += tensors_in(outputs)  # A model's own guard has returned a constant.
    total = total + silent_zero(idle, live=trained)
    if not trained and plan.global_counts.targets:
        # SAM takes a rank's loss of exactly 0 for a failure, and skips the second pass that the
        # other ranks wait for. This is far below anything that a log can show.
        total = total + 1e-30
    logged.pop(TOTAL, None)  # Last, whichever terms it came from: ranks compare the order.
    return {**logged, TOTAL: total}
