"""Proximal policy optimisation. The tensors of its functions are (rows, positions)."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from composer_masking.batches import Batch
from composer_masking.config import Unit
from composer_masking.distributed import Ranks
from composer_masking.errors import MaskingError, require_number
from composer_masking.families.adapter import Adapter
from composer_masking.families.transformer import shape_of
from composer_masking.loss import Term
from composer_masking.objectives.base import (
    ObjectiveMetrics,
    PolicyOutputs,
    RunContext,
    Sample,
    term,
)
from composer_masking.objectives.on_policy import OnPolicy
from composer_masking.reductions import apply_mask, masked_var, masked_whiten, safe_divide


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

    values: ValueHead
    logged = (*OnPolicy.logged, "value_loss", "explained_variance")
    #: The sum of the squares of all rewards so far, and their number.
    _squares, _num_rewards = 0.0, 0

    def start(self, model: Any, adapter: Adapter) -> None:
        super().start(model, adapter)
        assert adapter.output_embedding is not None
        layers = adapter.output_embedding.modules()
        layer = next(
            module for module in layers if isinstance(module, torch.nn.Linear | torch.nn.Embedding)
        )
        self.values = ValueHead(shape_of(layer)[1], self.options.value_lr)
        self._normalizes = self.options.normalize_rewards

    def assess(self, batch: Batch, run: RunContext, metrics: ObjectiveMetrics) -> Batch:
        old, mask = run.score_policy(batch), batch["loss_mask"] != 0
        assert old.values is not None
        scale = self._reward_scale(metrics.samples) if self._normalizes else 1.0
        assessed = assess_samples(
            old.logprobs,
            old.values,
            batch.get("reference_logprobs", old.logprobs),
            (batch["reward"] / scale).float(),
            mask,
            run.ranks.device,
            kl_weight=self.options.kl_weight / scale,
            gamma=self.options.gamma,
            lam=self.options.lam,
        )
        unexplained, whole = (
            masked_var(values.double().to(run.ranks.device), mask, across_ranks=True)
            for values in (assessed["returns"] - old.values, assessed["returns"])
        )
        metrics.add("explained_variance", 1 - safe_divide(unexplained, whole), whole > 0)
        return assessed

    def start_pass(self, loss_scale: float) -> None:
        self.values.start_pass(loss_scale)

    def further_terms(
        self, outputs: PolicyOutputs, batch: Batch, weights: Tensor, metrics: ObjectiveMetrics
    ) -> list[Term]:
        assert outputs.values is not None
        columns = (batch[key] for key in ("old_values", "returns", "loss_mask"))
        losses = ppo_value_loss(outputs.values, *columns, clip_range=self.options.clip_range)
        metrics.add("value_loss", losses, batch["loss_mask"] != 0)
        return [term("value", losses, weights, Unit.TARGETS, self.options.value_weight)]

    def end_step(self, ranks: Ranks) -> None:
        self.values.step(ranks)

    def state_dict(self) -> dict[str, Any]:
        own = {
            "value_head": self.values.state_dict(),
            "rewards": (self._squares, self._num_rewards),
            "normalizes": self._normalizes,
        }
        return {**super().state_dict(), **own}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.values.load_state_dict(state["value_head"])
        self._squares, self._num_rewards = state.get("rewards", (0.0, 0))
        if "normalize_rewards" in self.options.unset:  # The value head has learnt one scale.
            self._normalizes = state.get("normalizes", self._num_rewards > 0)

    def _reward_scale(self, samples: list[Sample]) -> float:
        # Not their deviation, which would leave the values large if the rewards have a large mean.
        self._squares += math.fsum(sample.reward**2 for sample in samples)
        self._num_rewards += len(samples)
        return math.sqrt(self._squares / self._num_rewards) if self._squares else 1.0


def assess_samples(
    logprobs: Tensor,
    values: Tensor,
    reference_logprobs: Tensor,
    scores: Tensor,
    mask: Tensor,
    device: torch.device,
    *,
    kl_weight: float,
    gamma: float,
    lam: float,
) -> dict[str, Tensor]:
    """Return PPO's columns. A score rewards its last token, and whitening is over all ranks."""
    is_last = (mask.flip(1).cumsum(1).flip(1) == 1) * mask
    rewards = is_last * scores[:, None] - kl_weight * (logprobs - reference_logprobs)
    advantages, returns = estimate_advantages(rewards, values, mask, gamma=gamma, lam=lam)
    return {
        "old_logprobs": logprobs,
        "old_values": values,
        "advantages": masked_whiten(advantages.to(device), mask, across_ranks=True).cpu(),
        "returns": returns,
    }
