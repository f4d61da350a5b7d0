"""Two things that people expect from other trainers: a scaled decay, and a logged norm."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from composer import Callback, Logger, State
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor
from torch.nn.utils import get_total_norm

from composer_masking.errors import yaml_key
from composer_masking.hosts.composer.host import ComposerHost
from composer_masking.hosts.composer.link import TrainerLink


class AdamW(torch.optim.AdamW):
    """PyTorch's AdamW, with the defaults of the Transformers Trainer.

    A step shrinks each weight by ``lr × weight_decay``.
    """

    @yaml_key("adamw")
    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 5e-5,
        betas: Sequence[float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(params, lr, (betas[0], betas[1]), eps, weight_decay)


class GradientNormMonitor(Callback):
    """Log ``gradient_norm``. In a run with any of our algorithms, that is before clipping."""

    def __init__(self) -> None:
        self._norm: float | None = None

    def fit_start(self, state: State, logger: Logger) -> None:
        TrainerLink.of(state).before_clipping = self._measure

    def after_train_batch(self, state: State, logger: Logger) -> None:
        if self._norm is None:  # Without those algorithms, this is as early as it can be seen.
            self._norm = _norm_of(state.model)
        logger.log_metrics({"gradient_norm": self._norm})
        self._norm = None

    def _measure(self, state: State) -> None:
        scaler = ComposerHost(state).scaler
        self._norm = _norm_of(state.model) / (1 if scaler is None else scaler.get_scale())


def _norm_of(model: torch.nn.Module) -> float:
    if roots := FullyShardedDataParallel.fsdp_modules(model, root_only=True):
        return math.hypot(*(float(root.clip_grad_norm_(math.inf)) for root in roots))
    gradients = [each.grad for each in model.parameters() if each.grad is not None]
    norm = get_total_norm([each.to_dense() if each.is_sparse else each for each in gradients])
    return float(norm.full_tensor() if isinstance(norm, DTensor) else norm)
