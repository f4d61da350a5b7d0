"""The loss of own_loss.yaml. Each argument has one entry for each pair."""

from torch import Tensor
from torch.nn.functional import softplus


def dpo_positive(
    chosen: Tensor, rejected: Tensor, reference_chosen: Tensor, reference_rejected: Tensor
) -> Tensor:
    """DPO, with a penalty for making the chosen answer less likely than it was."""
    gain, other = chosen - reference_chosen, rejected - reference_rejected
    return softplus(-0.1 * (gain - other - 5 * (-gain).relu()))
