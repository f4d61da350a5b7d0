"""Ready a model for its replays, and keep the copies that the reference runs."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from composer import Algorithm, Event, Logger, State
from torch import nn

from composer_masking.adapters.dropout import disable_dropout
from composer_masking.algorithms.distillation import Distillation
from composer_masking.algorithms.tuning import TuningAlgorithm
from composer_masking.audit.check.reference.subject import silence_router_loss
from composer_masking.audit.check.reference.tuning import Tuning
from composer_masking.loss.frozen import build_frozen

# While a policy equals its reference, most faults in an objective give the right answer.
_MOVE = 0.01


class Staging(Algorithm):
    """It acts once, when the other algorithms have changed the model and nothing has wrapped it."""

    def __init__(self, algorithms: Sequence[Algorithm], *, needs_a_twin: bool) -> None:
        self.tuner = next((each for each in algorithms if isinstance(each, TuningAlgorithm)), None)
        self._distillation = next(
            (each for each in algorithms if isinstance(each, Distillation)), None
        )
        self._needs_a_twin = needs_a_twin
        self._frozen: Any = None
        #: What the reference runs. It is the trained model itself, unless that will be wrapped.
        self.model: Any = None
        self.cut_dependent: list[str] = []
        self.has_batch_norm = False

    def match(self, event: Event, state: State) -> bool:
        return event == Event.INIT

    def apply(self, event: Event, state: State, logger: Logger) -> None:
        model = state.model
        disable_dropout(model)
        self.cut_dependent = list(self._turn_off_cut_dependent_terms(model))
        if self.tuner is not None:
            self._move_the_policy(model, self.tuner.objective)
        self.model = state.device.module_to_device(_copy(model)) if self._needs_a_twin else model

    def teacher(self, state: State) -> Any:
        if self._distillation is None:
            return None
        objective: Any = self._distillation.objective
        return self._whole(objective.frozen, objective.teacher, state)

    def tuning(self, state: State, max_seq_len: int) -> Tuning | None:
        if self.tuner is None:
            return None
        objective: Any = self.tuner.objective
        reference = objective.reference
        if reference is not None and reference.given is not None:
            self._whole(reference.frozen, reference.given, state)
        frozen = self._frozen and state.device.module_to_device(self._frozen)
        head = objective.values and objective.values.parameter.detach().clone()
        arguments = self.tuner.arguments
        return Tuning(objective.name, arguments, frozen, reference is not None, head, max_seq_len)

    def _whole(self, frozen: Any, given: Any, state: State) -> Any:
        """A sharded model cannot run one row at a time, as the ranks have other rows."""
        if self._frozen is None and frozen.is_sharded and isinstance(given, Mapping):
            self._frozen = state.device.module_to_device(build_frozen(given, frozen.role, state))
        self._frozen = (self._frozen or frozen.adapter.model).eval()
        return self._frozen

    def _turn_off_cut_dependent_terms(self, model: nn.Module) -> Iterator[str]:
        if silence_router_loss(model):
            yield "the MoE router loss, a statistic of each microbatch, which was set to 0"
        if any("BatchNorm" in type(each).__name__ for each in model.modules()):
            self.has_batch_norm = True
            yield "batch normalisation; the model ran in evaluation mode"

    @torch.no_grad()
    def _move_the_policy(self, model: Any, objective: Any) -> None:
        reference = objective.reference
        if reference is not None and reference.given is None and not reference.is_the_policy:
            self._frozen = _copy(model).eval()
        generator = torch.Generator().manual_seed(0)
        heads = [objective.values.parameter] if objective.values else []
        for each in (*heads, *(each for each in model.parameters() if each.requires_grad)):
            size = float(each.float().square().mean().sqrt()) or 1.0
            each += (_MOVE * size * torch.randn(each.shape, generator=generator)).to(each)


def _copy(model: Any) -> Any:
    tokenizer = getattr(model, "tokenizer", None)
    return copy.deepcopy(model, {id(tokenizer): tokenizer})
