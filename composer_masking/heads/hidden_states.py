"""Catch what goes into a model's LM head, whichever way the head is run."""

from typing import Any

import torch
from torch import Tensor, nn

from composer_masking.plan.microbatch import Targets


class HiddenStates:
    def __init__(self, output_embedding: nn.Module) -> None:
        self._caught: Tensor | None = None
        self.handle = output_embedding.register_forward_pre_hook(self._catch, prepend=True)

    def take(self, targets: Targets) -> Tensor:
        """The state that predicts each target, from the latest forward pass."""
        caught, self._caught = self._caught, None
        assert caught is not None
        index = targets.positions.to(caught.device, non_blocking=True)
        return caught.flatten(0, -2).index_select(0, index)

    def forget(self) -> None:
        self._caught = None

    @torch.compiler.disable
    def _catch(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        # A tied MPT also calls this module with token ids, for the input lookup.
        if args[0].is_floating_point():
            self._caught = args[0]
