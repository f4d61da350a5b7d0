"""What PPO and GRPO share: each step samples from the policy, and trains on a clipped ratio."""

import math
from abc import abstractmethod
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from composer_masking.batches import Batch
from composer_masking.config import IGNORE_INDEX, PolicyOptions
from composer_masking.engine.verbs import logprobs_at
from composer_masking.errors import require_number
from composer_masking.objectives.base import Context, Objective
from composer_masking.objectives.health import SampleWatch, describe_samples
from composer_masking.objectives.rollouts import Rollouts, Sample
from composer_masking.plan.columns import join
from composer_masking.plan.dataset_info import RowKind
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


class OnPolicy(Objective):
    """An objective that samples from the policy in each step, and trains on a clipped ratio."""

    kinds = (RowKind.PROMPTS,)
    needs = "policy_optimization samples its own answers"
    otherwise = (
        "set prompts_only: true in the loader's dataset, and the reward gets the other columns"
    )
    prefix = "policy"
    logged: tuple[str, ...] = ("kl", "entropy", "clip_fraction")
    reads_groups = False

    def __init__(self, options: PolicyOptions) -> None:
        super().__init__(options)
        self.spec = replace(logprobs_at(options.temperature), wants_entropies=True)
        self.uses_reference = bool(options.kl_weight) or options.reference is not None
        self._rollouts, self._watch = Rollouts(options), SampleWatch(options)
        #: For each earlier step whose samples are still trained on, every rank's.
        self._earlier: list[list[Batch]] = []

    @abstractmethod
    def assess(self, batch: Batch) -> Batch:
        """Return the ``advantages``, and whatever else is fixed once the samples are drawn."""

    def begin(self, context: Context) -> None:
        super().begin(context)
        #: All ranks' samples of this step or evaluation, in the order of their rows.
        self.samples: list[Sample] = []

    def roll_out(self, batch: Batch) -> Batch:
        batch, samples = self._rollouts(batch, self.context)
        self.samples += samples
        if self.context.step is not None:
            self._watch.observe(samples)
        return batch

    def annotate(self, batch: Batch) -> Batch:
        batch, context = self._with_reference(batch), self.context
        batch = {**batch, **self.assess(batch)}
        if self.options.steps_per_rollout == 1:
            return batch
        # Every rank keeps all ranks' samples, as a checkpoint holds the first rank's state alone.
        share = slice(context.place_of(0), None, context.num_shards)
        earlier = [kept for step in self._earlier for kept in step[share]]
        newest: list[Batch] = context.ranks.gather_objects(batch)[:: context.replicas]
        self._earlier = [*self._earlier, newest][1 - self.options.steps_per_rollout :]
        keys = ("input_ids", "labels")
        parts = [(rows, [rows[key].shape[1] for key in keys]) for rows in (batch, *earlier)]
        return join(parts, IGNORE_INDEX)

    def losses(self, logprobs: Tensor, batch: Batch) -> dict[str, Tensor]:
        mask, clip_range = batch["loss_mask"] != 0, self.options.clip_range
        old, advantages = batch.get("old_logprobs", logprobs.detach()), batch["advantages"]
        is_clipped = torch.expm1(logprobs - old) * advantages.sign() > clip_range
        self._log("clip_fraction", is_clipped, mask)
        policy = ppo_policy_loss(logprobs, old, advantages, mask, clip_range=clip_range)
        return {"policy": policy, **self._measure(logprobs, batch)}

    def evaluate(self, batch: Batch) -> Batch:
        batch = self.roll_out(batch)
        (scores,) = self.context.policy.scores(batch, replace(self.spec, value_head=None))
        self._measure(
            scores.logprobs, {**self._with_reference(batch), "entropies": scores.entropies}
        )
        return batch

    def state_dict(self) -> dict[str, Any]:
        return {"earlier_rollouts": self._earlier}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        kept = self.options.steps_per_rollout - 1
        self._earlier = state["earlier_rollouts"][-kept:] if kept else []

    def _means(self) -> dict[str, float]:
        return {**describe_samples(self.samples), **super()._means()}

    def _with_reference(self, batch: Batch) -> Batch:
        if not self.uses_reference:
            return batch
        return {**batch, "reference_logprobs": self._reference_logprobs(batch)}

    def _measure(self, logprobs: Tensor, batch: Batch) -> dict[str, Tensor]:
        """Log the entropy and any ``kl`` from the reference. Return the latter for each label."""
        mask = batch["loss_mask"] != 0
        self._log("entropy", batch["entropies"], mask)
        if not self.uses_reference:
            return {}
        penalties = kl_penalty(logprobs, batch["reference_logprobs"], mask)
        self._log("kl", penalties, mask)
        return {"kl": penalties}
