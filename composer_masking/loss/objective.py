"""A term that the library adds to a model's own loss."""

from abc import ABC, abstractmethod

from composer import State
from torch import Tensor

from composer_masking.adapters.base import Adapter
from composer_masking.loss.forward_pass import ForwardPass
from composer_masking.loss.frozen import FrozenModel
from composer_masking.loss.terms import Term


class Objective(ABC):
    """It compares the model with a frozen one that runs the same microbatches."""

    #: What the model's own losses over targets, sequences and rows are multiplied by.
    own_loss_coefficient: float

    @abstractmethod
    def load(self, state: State, trained: Adapter) -> FrozenModel:
        """Return the frozen model, ready to run. This is called at the start of each fit."""

    @abstractmethod
    def require_compatible(self, trained: Adapter, frozen: Adapter) -> None:
        """Refuse two models that cannot be compared, once both have been measured."""

    @abstractmethod
    def term(self, forward: ForwardPass, frozen_logits: Tensor) -> Term:
        """``frozen_logits`` has one row per target, and none if the microbatch has none."""
