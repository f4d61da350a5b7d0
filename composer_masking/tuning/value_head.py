"""A linear value head that is no part of the model, so that nothing which saves a model sees it.

It is small, so every rank keeps it whole on the CPU, with an Adam of its own.
"""

from typing import Any

import torch
from composer import State
from composer.utils import dist
from torch import Tensor, nn


class ValueHead:
    def __init__(self, hidden_size: int, lr: float) -> None:
        #: The weights, then the bias.
        self.parameter = nn.Parameter(torch.zeros(hidden_size + 1))
        self._optimizer = torch.optim.Adam([self.parameter], lr)
        self._lr, self._loss_scale = lr, 1.0

    def __call__(self, hidden_states: Tensor) -> Tensor:
        parameter = self.parameter.to(hidden_states.device, non_blocking=True)
        # Not a matrix product, which autocast would round.
        return (hidden_states.float() * parameter[:-1]).sum(-1) + parameter[-1]

    def start_pass(self, state: State) -> None:
        self.parameter.grad = torch.zeros_like(self.parameter)
        self._loss_scale = 1.0 if state.scaler is None else state.scaler.get_scale()

    def step(self, state: State) -> None:
        """All ranks must call."""
        assert self.parameter.grad is not None
        gradient = state.device.tensor_to_device(self.parameter.grad)
        dist.all_reduce(gradient)
        self.parameter.grad = gradient.cpu() / (dist.get_world_size() * self._loss_scale)
        if self.parameter.grad.isfinite().all():
            self._optimizer.step()

    def state_dict(self) -> dict[str, Any]:
        return {"parameter": self.parameter.detach(), "optimizer": self._optimizer.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.parameter.data.copy_(state["parameter"])
        self._optimizer.load_state_dict(state["optimizer"])
        self._optimizer.param_groups[0]["lr"] = self._lr
