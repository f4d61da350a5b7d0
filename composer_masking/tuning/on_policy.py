"""What PPO and GRPO share: each step samples from the policy, and trains on a clipped ratio."""

from abc import abstractmethod
from typing import Any

import torch
from composer.utils import dist
from torch import Tensor

from composer_masking.batches import Batch
from composer_masking.loss.terms import Term
from composer_masking.masks import IGNORE_INDEX
from composer_masking.objectives.grpo import kl_penalty
from composer_masking.objectives.ppo import ppo_policy_loss
from composer_masking.plan.contents import Kind
from composer_masking.plan.counts import Unit
from composer_masking.plan.joining import join
from composer_masking.tuning.base import Means, Outputs, PolicyObjective, Run, term
from composer_masking.tuning.reference import Reference
from composer_masking.tuning.rollouts import Rollouts


class OnPolicy(PolicyObjective):
    kinds = (Kind.PROMPTS,)
    needs = (
        "policy_optimization samples its own answers; set prompts_only: true in the loader's "
        "dataset, and the reward gets the other columns"
    )
    prefix = "policy"
    logged = ("reward", "kl", "entropy", "clip_fraction", "completion_length")

    def __init__(
        self,
        reference: Reference | None,
        rollouts: Rollouts,
        *,
        kl_weight: float,
        clip_range: float,
        steps_per_rollout: int,
    ) -> None:
        super().__init__(reference)
        self.rollouts, self.temperature = rollouts, rollouts.temperature
        self.kl_weight, self.clip_range = kl_weight, clip_range
        self.steps_per_rollout = steps_per_rollout
        #: For each earlier step whose samples are still trained on, every rank's.
        self._earlier: list[list[Batch]] = []

    @abstractmethod
    def assess(self, batch: Batch, run: Run) -> Batch:
        """The ``advantages``, and whatever else is fixed once the samples are drawn."""

    @abstractmethod
    def further_terms(self, outputs: Outputs, batch: Batch, weights: Tensor) -> list[Term]: ...

    def expand(self, batch: Batch, run: Run, means: Means) -> Batch:
        batch = self.rollouts(batch, run)
        lengths = batch["loss_mask"].count_nonzero(1)
        means.add("reward", batch["reward"], lengths > 0)
        means.add("completion_length", lengths.float(), lengths > 0)
        return batch

    def annotate(self, batch: Batch, run: Run, means: Means) -> Batch:
        batch = self._with_reference(batch, run)
        batch = {**batch, **self.assess(batch, run)}
        if self.steps_per_rollout == 1:
            return batch
        # Every rank keeps them all, as a checkpoint holds the first rank's state alone.
        shards = dist.get_world_size() // run.replicas
        mine = [each for step in self._earlier for each in step[run.place_of(0) :: shards]]
        newest: list[Batch] = [*dist.all_gather_object(batch)[:: run.replicas]]
        self._earlier = [*self._earlier, newest][1 - self.steps_per_rollout :]
        keys = ("input_ids", "labels")
        parts = [(each, [each[key].shape[1] for key in keys]) for each in (batch, *mine)]
        return join(parts, IGNORE_INDEX)

    def terms(self, outputs: Outputs, batch: Batch, weights: Tensor, means: Means) -> list[Term]:
        logprobs, mask = outputs.logprobs, batch["loss_mask"] != 0
        old, advantages = batch.get("old_logprobs", logprobs.detach()), batch["advantages"]
        losses = ppo_policy_loss(logprobs, old, advantages, mask, clip_range=self.clip_range)
        is_clipped = torch.expm1(logprobs - old) * advantages.sign() > self.clip_range
        means.add("clip_fraction", is_clipped.float(), mask)
        self._measure(outputs, batch, means)
        policy = term("policy", losses, weights, Unit.TARGETS)
        return [policy, *self.further_terms(outputs, batch, weights)]

    def evaluate(self, batch: Batch, run: Run, means: Means) -> Batch:
        batch = self.expand(batch, run, means)
        self._measure(run.score_policy(batch), self._with_reference(batch, run), means)
        return batch

    def state_dict(self) -> dict[str, Any]:
        return {"earlier_rollouts": self._earlier}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        kept = self.steps_per_rollout - 1
        self._earlier = state["earlier_rollouts"][-kept:] if kept else []

    def _with_reference(self, batch: Batch, run: Run) -> Batch:
        if self.reference is None:
            return batch
        return {**batch, "reference_logprobs": run.score_reference(batch)}

    def _measure(self, outputs: Outputs, batch: Batch, means: Means) -> None:
        mask = batch["loss_mask"] != 0
        means.add("entropy", outputs.entropies, mask)
        if self.reference is not None:
            means.add("kl", kl_penalty(outputs.logprobs, batch["reference_logprobs"], mask), mask)
