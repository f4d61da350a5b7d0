"""What PPO and GRPO share: each step samples from the policy, and trains on a clipped ratio."""

import math
from abc import abstractmethod
from typing import Any

import torch
from torch import Tensor

from composer_masking.batches import Batch
from composer_masking.config import IGNORE_INDEX, PolicyOptions, Unit
from composer_masking.errors import require_number
from composer_masking.loss import Term
from composer_masking.objectives.base import (
    ObjectiveMetrics,
    PolicyObjective,
    PolicyOutputs,
    RunContext,
    Sample,
    term,
)
from composer_masking.objectives.health import SampleWatch, describe_samples
from composer_masking.objectives.rollouts import Rollouts
from composer_masking.plan.dataset_info import RowKind
from composer_masking.plan.rows import join
from composer_masking.reductions import apply_mask

# exp overflows float32 at 88, and the square of a gradient, which Adam keeps, at half of that.
MAX_LOG_RATIO = 20.0


def capped(log_ratios: Tensor, gradient_dtype: torch.dtype) -> Tensor:
    """Cap large log-ratios. Unlike a clamp, this keeps the gradient that pulls them back."""
    limit = MAX_LOG_RATIO / 2 if gradient_dtype == torch.float16 else MAX_LOG_RATIO
    fixed = log_ratios.detach()
    return torch.where(fixed > limit, log_ratios - fixed + limit, log_ratios)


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


class OnPolicy(PolicyObjective):
    """An objective that samples from the policy in each step, and trains on a clipped ratio."""

    kinds = (RowKind.PROMPTS,)
    needs = "policy_optimization samples its own answers"
    otherwise = (
        "set prompts_only: true in the loader's dataset, and the reward gets the other columns"
    )
    prefix = "policy"
    logged: tuple[str, ...] = ("kl", "entropy", "clip_fraction")

    def __init__(self, options: PolicyOptions) -> None:
        super().__init__(options)
        self.rollouts, self.temperature = Rollouts(options), options.temperature
        self.uses_reference = bool(options.kl_weight) or options.reference is not None
        self._watch = SampleWatch(options)
        #: For each earlier step whose samples are still trained on, every rank's.
        self._earlier: list[list[Batch]] = []

    @abstractmethod
    def assess(self, batch: Batch, run: RunContext, metrics: ObjectiveMetrics) -> Batch:
        """Return the ``advantages``, and whatever else is fixed once the samples are drawn."""

    @abstractmethod
    def further_terms(
        self, outputs: PolicyOutputs, batch: Batch, weights: Tensor, metrics: ObjectiveMetrics
    ) -> list[Term]: ...

    def expand(self, batch: Batch, run: RunContext, metrics: ObjectiveMetrics) -> Batch:
        batch, samples = self.rollouts(batch, run)
        metrics.samples += samples
        if run.loader.step is not None:
            self._watch.observe(samples)
        return batch

    def annotate(self, batch: Batch, run: RunContext, metrics: ObjectiveMetrics) -> Batch:
        batch = self._with_reference(batch, run)
        batch = {**batch, **self.assess(batch, run, metrics)}
        if self.options.steps_per_rollout == 1:
            return batch
        # Every rank keeps them all, as a checkpoint holds the first rank's state alone.
        mine = [kept for step in self._earlier for kept in step[run.place_of(0) :: run.num_shards]]
        newest: list[Batch] = run.ranks.gather_objects(batch)[:: run.loader.replicas]
        self._earlier = [*self._earlier, newest][1 - self.options.steps_per_rollout :]
        keys = ("input_ids", "labels")
        parts = [(rows, [rows[key].shape[1] for key in keys]) for rows in (batch, *mine)]
        return join(parts, IGNORE_INDEX)

    def terms(
        self, outputs: PolicyOutputs, batch: Batch, weights: Tensor, metrics: ObjectiveMetrics
    ) -> list[Term]:
        logprobs, mask = outputs.logprobs, batch["loss_mask"] != 0
        old, advantages = batch.get("old_logprobs", logprobs.detach()), batch["advantages"]
        losses = ppo_policy_loss(
            logprobs, old, advantages, mask, clip_range=self.options.clip_range
        )
        is_clipped = torch.expm1(logprobs - old) * advantages.sign() > self.options.clip_range
        metrics.add("clip_fraction", is_clipped.float(), mask)
        self._measure(outputs, batch, metrics)
        policy = term("policy", losses, weights, Unit.TARGETS)
        return [policy, *self.further_terms(outputs, batch, weights, metrics)]

    def evaluate(self, batch: Batch, run: RunContext, metrics: ObjectiveMetrics) -> Batch:
        batch = self.expand(batch, run, metrics)
        self._measure(run.score_policy(batch), self._with_reference(batch, run), metrics)
        return batch

    def summarise(self, metrics: dict[str, float], samples: list[Sample]) -> dict[str, float]:
        return super().summarise({**describe_samples(samples), **metrics}, samples)

    def state_dict(self) -> dict[str, Any]:
        return {"earlier_rollouts": self._earlier}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        kept = self.options.steps_per_rollout - 1
        self._earlier = state["earlier_rollouts"][-kept:] if kept else []

    def _with_reference(self, batch: Batch, run: RunContext) -> Batch:
        if not self.uses_reference:
            return batch
        return {**batch, "reference_logprobs": run.score_reference(batch)}

    def _measure(self, outputs: PolicyOutputs, batch: Batch, metrics: ObjectiveMetrics) -> None:
        mask = batch["loss_mask"] != 0
        metrics.add("entropy", outputs.entropies, mask)
        if self.uses_reference:
            metrics.add("kl", kl_penalty(outputs.logprobs, batch["reference_logprobs"], mask), mask)
