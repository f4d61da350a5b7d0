"""A model that is only consulted. It belongs to no module, optimizer or checkpoint."""

from collections.abc import Callable
from typing import Any

import torch
from composer import State
from composer.core import get_precision_context
from torch import Tensor, nn

from composer_masking.adapters.choice import adapter_for
from composer_masking.errors import MaskingError
from composer_masking.heads.model_pass import ModelPass


class FrozenModel:
    def __init__(self, model: nn.Module, role: str, *, beside: nn.Module, state: State) -> None:
        freeze_beside(beside, model, role)
        self.role = role
        self.adapter = adapter_for(state.device.module_to_device(model))
        self._state = state

    def scored_logits(self, batch: Any, run: ModelPass) -> Callable[[slice], Tensor]:
        """What gives the logits of any span of the targets, for a batch that is on the device."""
        precision = get_precision_context(self._state.precision, self._state.precision_config)
        with torch.no_grad(), precision:
            return run.scored_logits(batch)


def freeze_beside(model: nn.Module, frozen: nn.Module, role: str) -> None:
    """Freeze a teacher or a reference, unless that would also freeze part of ``model``."""
    trained = set(map(id, model.parameters()))
    if any(id(parameter) in trained for parameter in frozen.parameters()):
        raise MaskingError(
            f"the {role} shares parameters with the trained model, and freezing it would freeze "
            "them; pass a copy, such as copy.deepcopy(model)"
        )
    frozen.requires_grad_(False).eval()
