"""Give a user's own loss the weights, in case it applies them itself."""

from collections.abc import Mapping
from typing import Any, Literal

import torch
from torch import Tensor

from composer_masking.adapters.base import Adapter
from composer_masking.plan.microbatch import Microbatch
from composer_masking.plan.plan import Plan


def weights_for_own_loss(
    adapter: Adapter, plan: Plan, microbatch: Microbatch, batch: Any, device: torch.device
) -> Tensor | None:
    """Weights that ask for a gradient, so that the graph shows which entries used them."""
    if not (adapter.has_own_loss and isinstance(batch, Mapping)):
        return None
    if plan.reduction == "sequence_mean":
        weights = microbatch.weights.float().to(device, non_blocking=True)
    elif not plan.has_equal_weights and batch.get("loss_mask") is not None:
        weights = batch["loss_mask"]
    else:
        return None
    return (weights if weights.is_floating_point() else weights.float()).detach().requires_grad_()


def offer_weights(batch: Any, weights: Tensor | None, *, to: Literal["forward", "loss"]) -> Any:
    """A forward() gets no new key, as it may pass them all on to a model that refuses this one."""
    if weights is None or (batch.get("loss_mask") is None) == (to == "forward"):
        return batch
    return {**batch, "loss_mask": weights}
