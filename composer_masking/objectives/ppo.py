"""Advantages and the clipped losses of PPO. Every tensor is (rows, positions)."""

import math

import torch
from torch import Tensor

from composer_masking.errors import MaskingError, require_number
from composer_masking.reductions import apply_mask

# exp overflows float32 at 88, and the square of a gradient, which Adam keeps, at half of that.
MAX_LOG_RATIO = 20.0


def capped(log_ratios: Tensor, gradient_dtype: torch.dtype) -> Tensor:
    """Unlike a clamp, this keeps the gradient that pulls large log-ratios back."""
    limit = MAX_LOG_RATIO / 2 if gradient_dtype == torch.float16 else MAX_LOG_RATIO
    fixed = log_ratios.detach()
    return torch.where(fixed > limit, log_ratios - fixed + limit, log_ratios)


@torch.no_grad()
def estimate_advantages(
    rewards: Tensor, values: Tensor, mask: Tensor, *, gamma: float, lam: float
) -> tuple[Tensor, Tensor]:
    """Return ``(advantages, returns)`` by generalised advantage estimation; 0 where masked.

    ``A_t = r_t + gamma · V_next - V_t + gamma · lam · A_next``, where "next" is the row's next
    unmasked position. Masked positions take no time, and a reward placed on one is not seen.

    >>> rewards, values = torch.tensor([[0.0, 9.0, 1.0]]), torch.zeros(1, 3)
    >>> estimate_advantages(rewards, values, torch.tensor([[1, 0, 1]]), gamma=0.5, lam=1.0)[0]
    tensor([[0.5000, 0.0000, 1.0000]])
    """
    require_number("gamma", gamma, 0, 1)
    require_number("lam", lam, 0, 1)
    if rewards.ndim != 2:
        raise MaskingError(f"rewards has shape {tuple(rewards.shape)}; give (rows, positions)")
    weights, rewards, values = apply_mask(mask, rewards=rewards, values=values)
    keep = weights != 0
    advantages = torch.zeros_like(values)
    next_value = next_advantage = values.new_zeros(len(values))
    for step in reversed(range(values.shape[1])):
        surprise = rewards[:, step] + gamma * next_value - values[:, step]
        advantage = surprise + gamma * lam * next_advantage
        advantages[:, step] = torch.where(keep[:, step], advantage, 0)
        next_value = torch.where(keep[:, step], values[:, step], next_value)
        next_advantage = torch.where(keep[:, step], advantage, next_advantage)
    return advantages, advantages + values


def ppo_policy_loss(
    logprobs: Tensor,
    old_logprobs: Tensor,
    advantages: Tensor,
    mask: Tensor,
    *,
    clip_range: float = 0.2,
) -> Tensor:
    """Return ``-min(r · A, clip(r, 1 ± clip_range) · A)`` per token, with ``r = p / p_old``.

    A log-ratio counts as at most 20, or 10 in float16, so the value and the gradient stay finite.

    >>> ones = torch.ones(1, 2)
    >>> ppo_policy_loss(ones, 0 * ones, ones, torch.tensor([[1, 0]]))
    tensor([[-1.2000,  0.0000]])
    """
    require_number("clip_range", clip_range, 0, math.inf)
    _, policy, old, advantages = apply_mask(
        mask, logprobs=logprobs, old_logprobs=old_logprobs.detach(), advantages=advantages.detach()
    )
    ratio = capped(policy - old, logprobs.dtype).exp()
    clipped = ratio.clamp(1 - clip_range, 1 + clip_range)
    return 0 - torch.minimum(ratio * advantages, clipped * advantages)


def ppo_value_loss(
    values: Tensor,
    old_values: Tensor,
    returns: Tensor,
    mask: Tensor,
    *,
    clip_range: float = 0.2,
) -> Tensor:
    """Return ``½ · max((V - R)², (clip(V, V_old ± clip_range) - R)²)`` per token.

    >>> ones = torch.ones(1, 2)
    >>> ppo_value_loss(ones, 0 * ones, ones, torch.tensor([[1, 0]]))
    tensor([[0.3200, 0.0000]])
    """
    require_number("clip_range", clip_range, 0, math.inf)
    _, values, old_values, returns = apply_mask(
        mask, values=values, old_values=old_values.detach(), returns=returns.detach()
    )
    clipped = values.clamp(old_values - clip_range, old_values + clip_range)
    return 0.5 * torch.maximum((values - returns).square(), (clipped - returns).square())
