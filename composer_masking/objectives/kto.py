"""The loss of Kahneman-Tversky optimisation, and its baseline."""

import math

import torch
from torch import Tensor

from composer_masking.errors import MaskingError, require_number
from composer_masking.reductions import masked_mean, require_same_shape, widest_float


def kto_loss(
    policy_logprobs: Tensor,
    reference_logprobs: Tensor,
    desirable: Tensor,
    *,
    kl_baseline: Tensor | float,
    beta: float = 0.1,
    desirable_weight: float = 1.0,
    undesirable_weight: float = 1.0,
) -> Tensor:
    """Return one loss per example, in the order given, for any mix of the two kinds.

    The log-probabilities are sums over each completion. With ``r = policy - reference`` and z the
    baseline, a desirable example costs ``desirable_weight · σ(beta · (z - r))`` and an undesirable
    one ``undesirable_weight · σ(beta · (r - z))``. Only the policy gets a gradient.

    >>> policy, reference = torch.tensor([-1.0, -1.0]), torch.tensor([-3.0, -3.0])
    >>> kto_loss(policy, reference, torch.tensor([True, False]), kl_baseline=0.0)
    tensor([0.4502, 0.5498])
    """
    require_number("beta", beta, 0, math.inf)
    require_number("desirable_weight", desirable_weight, 0, math.inf)
    require_number("undesirable_weight", undesirable_weight, 0, math.inf)
    desirable = torch.as_tensor(desirable, device=policy_logprobs.device)
    require_same_shape(
        policy_logprobs=policy_logprobs, reference_logprobs=reference_logprobs, desirable=desirable
    )
    if desirable.dtype != torch.bool and ((desirable != 0) & (desirable != 1)).any():
        raise MaskingError("desirable holds values other than 0 and 1; give one boolean per row")
    dtype = widest_float(policy_logprobs, reference_logprobs)
    baseline = torch.as_tensor(kl_baseline, dtype=dtype, device=desirable.device).detach()
    if baseline.numel() != 1:
        require_same_shape(policy_logprobs=policy_logprobs, kl_baseline=baseline)
    margin = beta * (policy_logprobs.to(dtype) - reference_logprobs.detach().to(dtype) - baseline)
    return torch.where(
        desirable.bool(),
        desirable_weight * torch.sigmoid(-margin),
        undesirable_weight * torch.sigmoid(margin),
    )


@torch.no_grad()
def estimate_kl_baseline(
    policy_logprobs: Tensor,
    reference_logprobs: Tensor,
    mask: Tensor | None = None,
    *,
    across_ranks: bool = False,
) -> Tensor:
    """Return ``max(0, mean(policy - reference))`` over mismatched prompts and completions.

    >>> estimate_kl_baseline(torch.tensor([-1.0, -2.0]), torch.tensor([-2.0, -4.0]))
    tensor(1.5000)
    """
    require_same_shape(policy_logprobs=policy_logprobs, reference_logprobs=reference_logprobs)
    log_ratio = policy_logprobs - reference_logprobs
    if mask is None:
        mask = torch.ones_like(log_ratio, dtype=torch.bool)
    return masked_mean(log_ratio, mask, across_ranks=across_ranks).clamp(min=0)
