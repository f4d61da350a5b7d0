"""Direct preference optimisation."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from composer_masking.batches import Batch
from composer_masking.errors import require_number
from composer_masking.objectives.preferences import Answers, Preferences, sum_by_group
from composer_masking.plan.dataset_info import RowKind
from composer_masking.reductions import require_same_shape, widest_float


def dpo_loss(
    chosen_log_ratios: Tensor,
    rejected_log_ratios: Tensor,
    *,
    beta: float = 0.1,
    label_smoothing: float = 0.0,
) -> Tensor:
    """Return ``-(1 - ε) · log σ(m) - ε · log σ(-m)`` for each pair.

    A log-ratio is the policy's log-probability of a whole answer minus the reference's. The margin
    m is ``beta`` times the chosen one minus the rejected one, and ε is ``label_smoothing``.

    >>> dpo_loss(torch.tensor([0.0, 12.0]), torch.tensor([0.0, 2.0]))
    tensor([0.6931, 0.3133])
    """
    require_number("beta", beta, 0, math.inf)
    require_number("label_smoothing", label_smoothing, 0, 0.5)
    require_same_shape(chosen_log_ratios=chosen_log_ratios, rejected_log_ratios=rejected_log_ratios)
    dtype = widest_float(chosen_log_ratios, rejected_log_ratios)
    margin = beta * (chosen_log_ratios.to(dtype) - rejected_log_ratios.to(dtype))
    return torch.lerp(F.softplus(-margin), F.softplus(margin), float(label_smoothing))


class DPO(Preferences):
    """Trains on pairs, by the margin between the two answers' log-ratios."""

    kinds = (RowKind.PAIRS,)
    needs = "DPO needs prompt, chosen and rejected"
    otherwise = "for answers with labels, use objective: kto"

    def example_losses(self, answers: Answers, batch: Batch) -> Tensor:
        desirable = batch["desirable"]
        chosen, rejected = (
            sum_by_group(answers.log_ratios * side, batch) for side in (desirable, ~desirable)
        )
        return dpo_loss(
            chosen, rejected, beta=self.options.beta, label_smoothing=self.options.label_smoothing
        )
