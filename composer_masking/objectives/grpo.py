"""Group relative policy optimisation."""

from torch import Tensor

from composer_masking.batches import Batch
from composer_masking.config import Unit
from composer_masking.errors import MaskingError
from composer_masking.loss import Term
from composer_masking.objectives.base import ObjectiveMetrics, PolicyOutputs, RunContext, term
from composer_masking.objectives.on_policy import OnPolicy, kl_penalty
from composer_masking.reductions import widest_float


def group_advantages(rewards: Tensor) -> Tensor:
    """Return ``(r - mean) / (deviation + 1e-4)`` within each row of (prompts, samples).

    The deviation is the unbiased one. A group of equal rewards gets exactly 0.

    >>> import torch
    >>> group_advantages(torch.tensor([[1.0, 3.0], [0.1, 0.1]]))
    tensor([[-0.7071,  0.7071],
            [ 0.0000,  0.0000]])
    """
    if rewards.ndim != 2 or rewards.shape[1] < 2:
        raise MaskingError(
            f"rewards has shape {tuple(rewards.shape)}",
            "give (prompts, samples), with two samples or more",
        )
    # The mean of equal numbers may round to another one, and that of zeros cannot.
    moved = rewards.double() - rewards[:, :1].double()
    advantages = (moved - moved.mean(1, keepdim=True)) / (moved.std(1, keepdim=True) + 1e-4)
    return advantages.to(widest_float(rewards))


class GRPO(OnPolicy):
    """Trains each sample by its reward, standardised among the samples of its prompt."""

    def assess(self, batch: Batch, run: RunContext, metrics: ObjectiveMetrics) -> Batch:
        # A group is whole here. Only afterwards may its samples move to other ranks.
        groups = batch["reward"].view(-1, self.options.samples_per_prompt)
        advantages = group_advantages(groups).float().view(-1, 1) * (batch["loss_mask"] != 0)
        if self.options.steps_per_rollout == 1:
            return {"advantages": advantages}  # The step itself gives the old log-probabilities.
        return {"advantages": advantages, "old_logprobs": run.score_policy(batch).logprobs}

    def further_terms(
        self, outputs: PolicyOutputs, batch: Batch, weights: Tensor, metrics: ObjectiveMetrics
    ) -> list[Term]:
        if not self.options.kl_weight:
            return []
        penalties = kl_penalty(outputs.logprobs, batch["reference_logprobs"], batch["loss_mask"])
        return [term("kl", penalties, weights, Unit.TARGETS, self.options.kl_weight)]
