"""Group relative policy optimisation."""

from torch import Tensor

from composer_masking.batches import Batch
from composer_masking.config import PolicyOptions
from composer_masking.errors import MaskingError
from composer_masking.objectives.on_policy import OnPolicy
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

    def __init__(self, options: PolicyOptions) -> None:
        super().__init__(options)
        self.coefficients = {"policy": 1.0} | (
            {"kl": options.kl_weight} if options.kl_weight else {}
        )

    def assess(self, batch: Batch) -> Batch:
        # A prompt's samples are together here. Only afterwards may they move to other ranks.
        groups = batch["reward"].view(-1, self.options.samples_per_prompt)
        advantages = group_advantages(groups).float().view(-1, 1) * (batch["loss_mask"] != 0)
        if self.options.steps_per_rollout == 1:
            return {"advantages": advantages}  # The step itself gives the old log-probabilities.
        old = self.context.policy.logprobs(batch, temperature=self.spec.temperature)
        return {"advantages": advantages, "old_logprobs": old}
