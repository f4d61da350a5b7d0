"""The advantages and the penalty of group relative policy optimisation."""

import torch
from torch import Tensor

from composer_masking.errors import MaskingError
from composer_masking.objectives.ppo import capped
from composer_masking.reductions import apply_mask, widest_float


def group_advantages(rewards: Tensor) -> Tensor:
    """Return ``(r - mean) / (deviation + 1e-4)`` within each row of (prompts, samples).

    The deviation is the unbiased one. A group of equal rewards gets exactly 0.

    >>> group_advantages(torch.tensor([[1.0, 3.0], [0.1, 0.1]]))
    tensor([[-0.7071,  0.7071],
            [ 0.0000,  0.0000]])
    """
    if rewards.ndim != 2 or rewards.shape[1] < 2:
        raise MaskingError(
            f"rewards has shape {tuple(rewards.shape)}; give (prompts, samples), with two samples "
            "or more"
        )
    # The mean of equal numbers may round to another one, and that of zeros cannot.
    moved = rewards.double() - rewards[:, :1].double()
    advantages = (moved - moved.mean(1, keepdim=True)) / (moved.std(1, keepdim=True) + 1e-4)
    return advantages.to(widest_float(rewards))


def kl_penalty(logprobs: Tensor, reference_logprobs: Tensor, mask: Tensor) -> Tensor:
    """Return ``exp(d) - d - 1`` per token, with ``d = reference - policy``; 0 where masked.

    Its mean over the policy's own samples estimates KL(policy ‖ reference). d counts as at most 20,
    or 10 in float16, so the value and the gradient stay finite.

    >>> policy, reference = torch.tensor([[-1.0, -2.0]]), torch.tensor([[-2.0, 9.0]])
    >>> kl_penalty(policy, reference, torch.tensor([[1, 0]]))
    tensor([[0.3679, 0.0000]])
    """
    _, policy, reference = apply_mask(
        mask, logprobs=logprobs, reference_logprobs=reference_logprobs.detach()
    )
    log_ratios = capped(reference - policy, logprobs.dtype)
    return torch.expm1(log_ratios) - log_ratios
