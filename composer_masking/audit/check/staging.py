"""Ready a model for its replays, and keep the copies that the reference runs."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from composer import Algorithm, Event, Logger, State
from torch import Tensor, nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor, distribute_tensor

from composer_masking.adapters.dropout import disable_dropout
from composer_masking.algorithms.distillation import Distillation
from composer_masking.algorithms.tuning import TuningAlgorithm
from composer_masking.audit.check.reference.subject import silence_router_loss
from composer_masking.audit.check.reference.tuning import Tuning
from composer_masking.loss.frozen import build_frozen

# While a policy equals its reference, most faults in an objective give the right answer.
_MOVE = 0.01


class Staging(Algorithm):
    """Listed last, it acts at INIT before the model is wrapped, and when the first fit starts."""

    def __init__(self, algorithms: Sequence[Algorithm], *, needs_a_twin: bool) -> None:
        self.tuner = next((each for each in algorithms if isinstance(each, TuningAlgorithm)), None)
        self._distillation = next(
            (each for each in algorithms if isinstance(each, Distillation)), None
        )
        self._needs_a_twin = needs_a_twin
        self._frozen: Any = None
        self._start: list[tuple[nn.Parameter, Tensor]] | None = None
        #: What the reference runs. It is the trained model itself, unless that will be wrapped.
        self.model: Any = None
        self.cut_dependent: list[str] = []

    def match(self, event: Event, state: State) -> bool:
        is_first_fit = event == Event.FIT_START and self._start is None
        return event == Event.INIT or (is_first_fit and self.tuner is not None)

    def apply(self, event: Event, state: State, logger: Logger) -> None:
        if event == Event.FIT_START:
            self._move_the_policy()
            return
        model = self._policy = state.model
        disable_dropout(model)
        self.cut_dependent = list(self._turn_off_cut_dependent_terms(model))
        values: Any = self.tuner and self.tuner.objective.values
        if values:
            _move(values.parameter, torch.Generator().manual_seed(1))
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
        start = self._start if reference is not None and reference.given is None else None
        head = objective.values and objective.values.parameter.detach().clone()
        return Tuning(objective.name, self.tuner.arguments, frozen, start or [], head, max_seq_len)

    def _whole(self, frozen: Any, given: Any, state: State) -> Any:
        """A sharded model cannot run one row at a time, as the ranks have other rows."""
        if self._frozen is None and frozen.is_sharded and isinstance(given, Mapping):
            self._frozen = state.device.module_to_device(build_frozen(given, frozen.role, state))
        self._frozen = (self._frozen or frozen.adapter.model).eval()
        return self._frozen

    def _turn_off_cut_dependent_terms(self, model: nn.Module) -> Iterator[str]:
        if silence_router_loss(model):
            yield "the MoE router loss, a statistic of each microbatch, which was set to 0"
        if any(map(_is_batch_norm, model.modules())):
            yield "batch normalisation, whose layers ran in evaluation mode"

    @torch.no_grad()
    def _move_the_policy(self) -> None:
        """Only now has any checkpoint been loaded, and has the trainer taken its reference."""
        generator, self._start = torch.Generator().manual_seed(0), []
        with FullyShardedDataParallel.summon_full_params(self._policy):
            for trained, twin in zip(
                self._policy.parameters(), self.model.parameters(), strict=True
            ):
                twin.copy_(trained.full_tensor() if isinstance(trained, DTensor) else trained)
                if not twin.requires_grad:
                    continue
                self._start.append((twin, twin.detach().clone()))
                _move(twin, generator)
                if isinstance(trained, DTensor):
                    trained.copy_(distribute_tensor(twin, trained.device_mesh, trained.placements))
                else:
                    trained.copy_(twin)


def set_training_mode(model: nn.Module) -> None:
    for module in filter(_is_batch_norm, model.train().modules()):
        module.eval()


def _is_batch_norm(module: nn.Module) -> bool:
    return "BatchNorm" in type(module).__name__


@torch.no_grad()
def _move(parameter: Tensor, generator: torch.Generator) -> None:
    size = float(parameter.float().square().mean().sqrt()) or 1.0
    parameter += (_MOVE * size * torch.randn(parameter.shape, generator=generator)).to(parameter)


def _copy(model: Any) -> Any:
    tokenizer = getattr(model, "tokenizer", None)
    return copy.deepcopy(model, {id(tokenizer): tokenizer})
