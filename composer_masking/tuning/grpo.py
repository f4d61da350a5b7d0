"""Group relative policy optimisation."""

from torch import Tensor

from composer_masking.batches import Batch
from composer_masking.loss.terms import Term
from composer_masking.objectives.grpo import group_advantages, kl_penalty
from composer_masking.plan.counts import Unit
from composer_masking.tuning.base import Outputs, Run, term
from composer_masking.tuning.on_policy import OnPolicy


class GRPO(OnPolicy):
    name = "grpo"

    def assess(self, batch: Batch, run: Run) -> Batch:
        """A group is whole here. Only afterwards may its samples move to other ranks."""
        groups = batch["reward"].view(-1, self.rollouts.samples_per_prompt)
        advantages = group_advantages(groups).float().view(-1, 1) * (batch["loss_mask"] != 0)
        if self.steps_per_rollout == 1:
            return {"advantages": advantages}  # The step itself gives the old log-probabilities.
        return {"advantages": advantages, "old_logprobs": run.score_policy(batch).logprobs}

    def further_terms(self, outputs: Outputs, batch: Batch, weights: Tensor) -> list[Term]:
        if not self.kl_weight:
            return []
        penalties = kl_penalty(outputs.logprobs, batch["reference_logprobs"], batch["loss_mask"])
        return [term("kl", penalties, weights, Unit.TARGETS, self.kl_weight)]
