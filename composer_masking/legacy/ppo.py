"""PPO on Composer's Trainer: a model with a value head, and a loader that samples from it."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import Metric

from composer_masking.batches import Batch
from composer_masking.engine.sampler import NO_TOKEN, no_token_error, sample_completions
from composer_masking.errors import MaskingError
from composer_masking.hosts.composer.frozen import freeze_beside
from composer_masking.hosts.composer.link import batches_discarded_by
from composer_masking.legacy.scoring import Policy, in_chunks, require_keys, score_labels
from composer_masking.metrics import MaskedMean
from composer_masking.objectives.on_policy import ppo_policy_loss
from composer_masking.objectives.ppo import assess_samples, ppo_value_loss
from composer_masking.plan.rows import collate_completions
from composer_masking.reductions import masked_mean

Tokens = Sequence[int]


class PPOModel(Policy):
    """A policy and a linear value head. Its loss has the entries ``policy`` and ``value``.

    Batches hold ``old_logprobs``, ``old_values``, ``advantages`` and ``returns``, aligned with the
    labels, as :class:`PPORollouts` makes them. A per-row ``score`` is logged as a train metric.
    """

    def __init__(
        self, language_model: Any, *, clip_range: float = 0.2, value_weight: float = 0.1
    ) -> None:
        super().__init__(language_model)
        self.clip_range = clip_range
        self.value_weight = value_weight
        self.value_head = nn.Linear(language_model.config.hidden_size, 1)
        nn.init.zeros_(self.value_head.weight)
        nn.init.zeros_(self.value_head.bias)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        logprobs, weights, hidden = score_labels(self.language_model, batch, hidden_states=True)
        assert hidden is not None
        scored = weights != 0
        values = self.value_head(torch.where(scored[..., None], hidden, 0))[..., 0]
        return {"logprobs": logprobs, "values": torch.where(scored, values, 0)}

    def loss(self, outputs: dict[str, Tensor], batch: Batch) -> Any:
        keys = ("old_logprobs", "advantages", "old_values", "returns")
        require_keys(batch, keys, "train on PPORollouts")
        old_logprobs, advantages, old_values, returns = (batch[key] for key in keys)
        mask = self.rule.weights(batch)
        policy = ppo_policy_loss(
            outputs["logprobs"], old_logprobs, advantages, mask, clip_range=self.clip_range
        )
        value = ppo_value_loss(
            outputs["values"], old_values, returns, mask, clip_range=self.clip_range
        )
        return {
            "policy": masked_mean(policy, mask),
            "value": self.value_weight * masked_mean(value, mask),
        }

    def get_metrics(self, is_train: bool = False) -> dict[str, Metric]:
        return {"score": MaskedMean()}

    def update_metric(self, batch: Batch, outputs: Any, metric: Metric) -> None:
        if "score" in batch:
            metric.update(batch["score"], self.rule.weights(batch).any(1))
        else:
            metric.update(outputs["values"][:0])


class PPORollouts:
    """A train loader that samples from the current policy, scores, and estimates advantages.

    Args:
        model: The model being trained, on one process or under DDP.
        reference: A copy of its language model from before training. It is frozen.
        prompts: This rank's batches, each a list of token-id lists.
        score: From a prompt's and a completion's token ids to the reward at its last token.
        max_new_tokens: The longest completion. One also ends with its first EOS.
        kl_weight: The penalty per token on ``log p - log p_reference``.
        steps_per_rollout: How many optimizer steps reuse one batch of samples.
        forward_batch_size: Rows per scoring pass. It changes memory, and no result.
    """

    def __init__(
        self,
        model: PPOModel,
        reference: nn.Module,
        prompts: Iterable[Sequence[Tokens]],
        score: Callable[[Tokens, Tokens], float],
        *,
        max_new_tokens: int = 16,
        kl_weight: float = 0.05,
        gamma: float = 1.0,
        lam: float = 0.95,
        steps_per_rollout: int = 2,
        forward_batch_size: int = 8,
    ) -> None:
        freeze_beside(model, reference, "reference")
        self.model, self.reference, self.prompts, self.score = model, reference, prompts, score
        self.max_new_tokens, self.kl_weight = max_new_tokens, kl_weight
        self.gamma, self.lam = gamma, lam
        self.steps_per_rollout, self.forward_batch_size = steps_per_rollout, forward_batch_size

    def __iter__(self) -> Iterator[dict[str, Tensor]]:
        discarded = batches_discarded_by(sys._getframe(1))
        for rollout, prompts in enumerate(self.prompts):
            batch: dict[str, Tensor] = {}
            for step in range(self.steps_per_rollout):
                if not batch and rollout * self.steps_per_rollout + step >= discarded:
                    batch = self.build_batch(prompts, self.sample(prompts))
                yield batch

    def sample(self, prompts: Sequence[Tokens]) -> list[list[int]]:
        """Draw one completion per prompt from the policy's unaltered distribution."""
        if not prompts or not all(len(prompt) for prompt in prompts):
            raise MaskingError("a batch of prompts, or a prompt, is empty; give each one a token")
        model = self.model.language_model
        draws = torch.rand(len(prompts), self.max_new_tokens, dtype=torch.float64)
        completions = sample_completions(model.generate, model, prompts, draws.to(self._device))
        if any(NO_TOKEN in completion for completion in completions):
            raise no_token_error()
        return completions

    def build_batch(
        self, prompts: Sequence[Tokens], completions: Sequence[Tokens]
    ) -> dict[str, Tensor]:
        """Score given completions. Advantages are whitened over all ranks, so all must call."""
        batch = collate_completions(
            prompts, completions, is_encoder_decoder=not self.model.shift_labels
        )
        self.reference.to(self._device)

        def run_both(chunk: Batch) -> Tensor:
            outputs = self.model(chunk)
            reference = score_labels(self.reference, chunk).logprobs
            return torch.stack([outputs["logprobs"], outputs["values"], reference], dim=-1)

        scored = in_chunks(run_both, batch, self.forward_batch_size, self._device)
        logprobs, values, reference_logprobs = scored.unbind(-1)
        scores = torch.tensor(list(map(self.score, prompts, completions)), dtype=torch.float32)
        assessed = assess_samples(
            logprobs,
            values,
            reference_logprobs,
            scores,
            self.model.rule.weights(batch),
            self._device,
            kl_weight=self.kl_weight,
            gamma=self.gamma,
            lam=self.lam,
        )
        return {**batch, **assessed, "score": scores}

    @property
    def _device(self) -> torch.device:
        return self.model.value_head.weight.device
