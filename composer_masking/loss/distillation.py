"""Distillation: a term over a frozen teacher."""

from collections.abc import Mapping

from composer import State
from torch import Tensor

from composer_masking.adapters.base import Adapter
from composer_masking.loss.frozen import FrozenModel, ModelOrConfig
from composer_masking.loss.objective import Objective
from composer_masking.loss.vocabulary import require_same_kind, shared_vocabulary
from composer_masking.objectives.distillation import distillation_loss

ROLES = ("student", "teacher")


class DistillationObjective(Objective):
    name = "distillation"

    def __init__(
        self, teacher: ModelOrConfig, *, temperature: float, alpha: float, divergence: str
    ) -> None:
        self.teacher = teacher
        self.temperature, self.divergence = temperature, divergence
        self.coefficient = alpha
        self.own_loss_coefficient = 1 - alpha
        self.frozen: FrozenModel | None = None
        self._num_tokens: int | None = None

    def load(self, state: State, trained: Adapter) -> FrozenModel:
        if self.frozen is None or not isinstance(self.teacher, Mapping):
            self.frozen = FrozenModel(self.teacher, "teacher", state, trained.model)
        self._num_tokens = shared_vocabulary(trained, self.frozen.adapter, ROLES)
        return self.frozen

    def require_compatible(self, trained: Adapter, frozen: Adapter) -> None:
        require_same_kind(trained, frozen, ROLES)

    def losses(self, logits: Tensor, frozen_logits: Tensor) -> Tensor:
        if self._num_tokens is not None:
            logits, frozen_logits = (
                each[:, : self._num_tokens] for each in (logits, frozen_logits)
            )
        return distillation_loss(
            logits, frozen_logits, temperature=self.temperature, divergence=self.divergence
        )
