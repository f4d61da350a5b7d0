"""Proximal policy optimisation."""

from typing import Any

import torch
from composer import State
from torch import Tensor

from composer_masking.adapters.base import Adapter
from composer_masking.adapters.output_layer import shape_of
from composer_masking.batches import Batch
from composer_masking.loss.terms import Term
from composer_masking.objectives.ppo import estimate_advantages, ppo_value_loss
from composer_masking.plan.counts import Unit
from composer_masking.reductions import masked_whiten
from composer_masking.tuning.base import Outputs, Run, term
from composer_masking.tuning.on_policy import OnPolicy
from composer_masking.tuning.value_head import ValueHead


class PPO(OnPolicy):
    name = "ppo"
    values: ValueHead

    def __init__(
        self,
        *arguments: Any,
        gamma: float = 1.0,
        lam: float = 0.95,
        value_weight: float = 0.1,
        value_lr: float = 1e-3,
        **options: Any,
    ) -> None:
        super().__init__(*arguments, **options)
        self.gamma, self.lam = gamma, lam
        self.value_weight, self.value_lr = value_weight, value_lr

    def start(self, model: Any, adapter: Adapter) -> None:
        super().start(model, adapter)
        assert adapter.output_embedding is not None
        layers = adapter.output_embedding.modules()
        layer = next(
            each for each in layers if isinstance(each, torch.nn.Linear | torch.nn.Embedding)
        )
        self.values = ValueHead(shape_of(layer)[1], self.value_lr)

    def assess(self, batch: Batch, run: Run) -> Batch:
        old = run.score_policy(batch)
        assert old.values is not None
        return assess_samples(
            old.logprobs,
            old.values,
            batch.get("reference_logprobs", old.logprobs),
            batch["reward"].float(),
            batch["loss_mask"] != 0,
            run.state.device.tensor_to_device(torch.zeros(0)).device,
            kl_weight=self.kl_weight,
            gamma=self.gamma,
            lam=self.lam,
        )

    def start_pass(self, state: State) -> None:
        self.values.start_pass(state)

    def further_terms(self, outputs: Outputs, batch: Batch, weights: Tensor) -> list[Term]:
        assert outputs.values is not None
        columns = (batch[key] for key in ("old_values", "returns", "loss_mask"))
        losses = ppo_value_loss(outputs.values, *columns, clip_range=self.clip_range)
        return [term("value", losses, weights, Unit.TARGETS, self.value_weight)]

    def end_step(self, state: State) -> None:
        self.values.step(state)

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "value_head": self.values.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.values.load_state_dict(state["value_head"])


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
    """A score is the reward at its last token. Advantages are whitened over all ranks."""
    is_last = (mask.flip(1).cumsum(1).flip(1) == 1) * mask
    rewards = is_last * scores[:, None] - kl_weight * (logprobs - reference_logprobs)
    advantages, returns = estimate_advantages(rewards, values, mask, gamma=gamma, lam=lam)
    return {
        "old_logprobs": logprobs,
        "old_values": values,
        "advantages": masked_whiten(advantages.to(device), mask, across_ranks=True).cpu(),
        "returns": returns,
    }
