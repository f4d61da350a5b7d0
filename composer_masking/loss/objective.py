"""A term that the library adds to a model's own loss."""

from abc import ABC, abstractmethod

from composer import State
from torch import Tensor

from composer_masking.adapters.base import Adapter
from composer_masking.loss.frozen import FrozenModel


class Objective(ABC):
    """It compares the model with a frozen one that runs the same microbatches."""

    #: What its term is logged as, and multiplied by.
    name: str
    coefficient: float
    #: What the model's own losses over targets, sequences and rows are multiplied by.
    own_loss_coefficient: float

    @abstractmethod
    def load(self, state: State, trained: Adapter) -> FrozenModel:
        """Return the frozen model, ready to run. This is called at the start of each fit."""

    @abstractmethod
    def require_compatible(self, trained: Adapter, frozen: Adapter) -> None:
        """Refuse two models that cannot be compared, once both have been measured."""

    @abstractmethod
    def losses(self, logits: Tensor, frozen_logits: Tensor) -> Tensor:
        """One loss per target, from both models' (targets, vocabulary) logits for some targets."""
