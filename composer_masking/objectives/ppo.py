"""Proximal policy optimisation. The tensors of its functions are (rows, positions)."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from composer_masking.batches import Batch
from composer_masking.distributed import Ranks
from composer_masking.errors import MaskingError, require_number
from composer_masking.models.driver import ModelDriver
from composer_masking.models.linear_parts import shape_of
from composer_masking.objectives.on_policy import OnPolicy
from composer_masking.reductions import apply_mask, masked_var, masked_whiten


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
        raise MaskingError(f"rewards has shape {tuple(rewards.shape)}", "give (rows, positions)")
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


class ValueHead:
    """A linear value head that is no part of the model, so that no export of the model has it.

    It is small, so every rank keeps it whole on the CPU, with an Adam of its own.
    """

    def __init__(self, hidden_size: int, lr: float) -> None:
        #: The weights, then the bias.
        self.parameter = nn.Parameter(torch.zeros(hidden_size + 1))
        self._optimizer = torch.optim.Adam([self.parameter], lr)
        self._lr, self._loss_scale = lr, 1.0

    def __call__(self, hidden_states: Tensor) -> Tensor:
        parameter = self.parameter.to(hidden_states.device, non_blocking=True)
        # Not a matrix product, which autocast would round.
        return (hidden_states.float() * parameter[:-1]).sum(-1) + parameter[-1]

    def start_pass(self, loss_scale: float) -> None:
        self.parameter.grad = torch.zeros_like(self.parameter)
        self._loss_scale = loss_scale

    def step(self, ranks: Ranks) -> None:
        """Update the head with the mean of the ranks' gradients. All ranks must call."""
        assert self.parameter.grad is not None
        self.parameter.grad = ranks.sum(self.parameter.grad) / (ranks.size * self._loss_scale)
        if self.parameter.grad.isfinite().all():
            self._optimizer.step()

    def state_dict(self) -> dict[str, Any]:
        return {"parameter": self.parameter.detach(), "optimizer": self._optimizer.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.parameter.data.copy_(state["parameter"])
        self._optimizer.load_state_dict(state["optimizer"])
        self._optimizer.param_groups[0]["lr"] = self._lr


class PPO(OnPolicy):
    """Trains each token by its advantage, which a value head estimates."""

    value_head: ValueHead
    logged = (*OnPolicy.logged, "value_loss")
    #: The sum of the squares of all rewards so far, and their number.
    _squares, _num_rewards = 0.0, 0

    def start(self, driver: ModelDriver) -> None:
        super().start(driver)
        assert driver.output_embedding is not None
        layers = driver.output_embedding.modules()
        layer = next(module for module in layers if isinstance(module, nn.Linear | nn.Embedding))
        self.value_head = ValueHead(shape_of(layer)[1], self.options.value_lr)
        self.spec = replace(self.spec, value_head=self.value_head)
        self.coefficients = {"policy": 1.0, "value": self.options.value_weight}
        self._normalizes = self.options.normalize_rewards

    def assess(self, batch: Batch) -> Batch:
        options, ranks, mask = self.options, self.context.ranks, batch["loss_mask"] != 0
        (old,) = self.context.policy.scores(batch, self.spec)
        scale = self._reward_scale() if self._normalizes else 1.0
        # A sample's reward goes to its last token, and the KL penalty to each.
        is_last = (mask.flip(1).cumsum(1).flip(1) == 1) * mask
        log_ratios = old.logprobs - batch.get("reference_logprobs", old.logprobs)
        rewards = is_last * (batch["reward"] / scale).float()[:, None]
        rewards = rewards - options.kl_weight / scale * log_ratios
        advantages, returns = estimate_advantages(
            rewards, old.values, mask, gamma=options.gamma, lam=options.lam
        )
        unexplained, whole = (
            float(masked_var(each.double().to(ranks.device), mask, across_ranks=ranks.size > 1))
            for each in (returns - old.values, returns)
        )
        if whole > 0:
            self._statistics["explained_variance"] = 1 - unexplained / whole
        whitened = masked_whiten(advantages.to(ranks.device), mask, across_ranks=ranks.size > 1)
        return {
            "old_logprobs": old.logprobs,
            "old_values": old.values,
            "advantages": whitened.cpu(),
            "returns": returns,
        }

    def start_pass(self, loss_scale: float) -> None:
        super().start_pass(loss_scale)
        self.value_head.start_pass(loss_scale)

    def losses(self, logprobs: Tensor, batch: Batch) -> dict[str, Tensor]:
        columns = (batch[key] for key in ("values", "old_values", "returns", "loss_mask"))
        value_losses = ppo_value_loss(*columns, clip_range=self.options.clip_range)
        self._log("value_loss", value_losses, batch["loss_mask"] != 0)
        return {**super().losses(logprobs, batch), "value": value_losses}

    def end_step(self) -> dict[str, float]:
        self.value_head.step(self.context.ranks)
        return super().end_step()

    def state_dict(self) -> dict[str, Any]:
        return {
            **super().state_dict(),
            "value_head": self.value_head.state_dict(),
            "rewards": (self._squares, self._num_rewards),
            "normalizes": self._normalizes,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.value_head.load_state_dict(state["value_head"])
        self._squares, self._num_rewards = state.get("rewards", (0.0, 0))
        if "normalize_rewards" in self.options.unset:  # The value head has learnt one scale.
            self._normalizes = state.get("normalizes", self._num_rewards > 0)

    def _reward_scale(self) -> float:
        # The root mean square. Their deviation would leave the values large if their mean is.
        self._squares += math.fsum(sample.reward**2 for sample in self.samples)
        self._num_rewards += len(self.samples)
        return math.sqrt(self._squares / self._num_rewards) if self._squares else 1.0
