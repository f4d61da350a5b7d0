"""Ready a model, run fixed rows through the real Trainer, and keep the gradient of each step."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed
from composer import Algorithm, Callback, DataSpec, Event, Logger, State, Trainer
from composer.utils import dist
from torch import Tensor, nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor, distribute_tensor

from composer_masking.audit.check.checker import (
    ROUTER_LOSS,
    Replay,
    longest_path_in,
    move_a_little,
    savings_in,
    tuning_of,
)
from composer_masking.audit.check.reference.gradient import Measurement, read_gradient
from composer_masking.audit.check.reference.model import logits_in, silence_router_loss
from composer_masking.audit.check.reference.tuning import Tuning
from composer_masking.hosts.composer.algorithms import (
    Distillation,
    LossTokenWeighting,
    SkipMaskedTokens,
    TuningAlgorithm,
    collect_options,
)
from composer_masking.hosts.composer.drivers import driver_for
from composer_masking.hosts.composer.frozen import build_frozen
from composer_masking.hosts.composer.link import TrainerLink
from composer_masking.hosts.composer.outputs import LazyOutputs
from composer_masking.models.switches import disable_dropout
from composer_masking.patching import patched
from composer_masking.plan.columns import tensors_in
from composer_masking.plan.costs import Budget
from composer_masking.plan.dataset_info import FixedBatches, dataset_info_of
from composer_masking.precision import without_tf32


class ReplaySetup(Algorithm):
    """Readies the model for replays. It is the last algorithm, and acts before any wrapping."""

    def __init__(self, algorithms: Sequence[Algorithm], *, needs_a_twin: bool) -> None:
        self.tuning_algorithm = next(
            (algorithm for algorithm in algorithms if isinstance(algorithm, TuningAlgorithm)), None
        )
        self._distillation = next(
            (algorithm for algorithm in algorithms if isinstance(algorithm, Distillation)), None
        )
        self._needs_a_twin, options = needs_a_twin, collect_options(algorithms)
        self._has_a_plain_loss = bool(
            options and not (options.objective or options.weighting.terms)
        )
        self._frozen: Any = None
        self._start: list[tuple[nn.Parameter, Tensor]] | None = None
        #: What the reference runs. It is the trained model itself, unless that will be wrapped.
        self.model: Any = None
        self.cut_dependent: list[str] = []

    def match(self, event: Event, state: State) -> bool:
        is_first_fit = event == Event.FIT_START and self._start is None
        return event == Event.INIT or (is_first_fit and self.tuning_algorithm is not None)

    def apply(self, event: Event, state: State, logger: Logger) -> None:
        if event == Event.FIT_START:
            self._move_the_policy()
            return
        model = self._policy = state.model
        disable_dropout(model)
        self.cut_dependent = list(self._turn_off_cut_dependent_terms(model))
        values: Any = (
            self.tuning_algorithm and self.tuning_algorithm.built_objective.spec.value_head
        )
        if values:
            move_a_little(values.parameter, torch.Generator().manual_seed(1))
        self.model = state.device.module_to_device(_copy(model)) if self._needs_a_twin else model

    def teacher(self, state: State) -> Any:
        if self._distillation is None:
            return None
        return self._whole(self._distillation.frozen, self._distillation.teacher, state)

    def tuning(self, state: State, max_seq_len: int) -> Tuning | None:
        if self.tuning_algorithm is None:
            return None
        reference = self.tuning_algorithm.loaded_reference
        if reference is not None and reference.given is not None:
            self._whole(reference.frozen, reference.given, state)
        frozen = self._frozen and state.device.module_to_device(self._frozen)
        start = self._start if reference is not None and reference.given is None else None
        return tuning_of(self.tuning_algorithm.built_objective, frozen, start or [], max_seq_len)

    def _whole(self, frozen: Any, given: Any, state: State) -> Any:
        # A sharded model cannot run one row at a time, as the ranks have other rows.
        if self._frozen is None and frozen.is_sharded and isinstance(given, Mapping):
            self._frozen = state.device.module_to_device(build_frozen(given, frozen.role, state))
        self._frozen = (self._frozen or frozen.driver.model).eval()
        return self._frozen

    def _turn_off_cut_dependent_terms(self, model: nn.Module) -> Iterator[str]:
        # The references of objectives and of own losses have no router loss.
        is_exact = driver_for(model).has_an_exact_router_loss and self._has_a_plain_loss
        if not is_exact and silence_router_loss(model):
            yield ROUTER_LOSS
        if any(map(_is_batch_norm, model.modules())):
            yield "batch normalisation, whose layers ran in evaluation mode"

    @torch.no_grad()
    def _move_the_policy(self) -> None:
        # Only now has any checkpoint been loaded, and has the trainer taken its reference.
        generator, self._start = torch.Generator().manual_seed(0), []
        with FullyShardedDataParallel.summon_full_params(self._policy):
            for trained, twin in zip(
                self._policy.parameters(), self.model.parameters(), strict=True
            ):
                twin.copy_(trained.full_tensor() if isinstance(trained, DTensor) else trained)
                if not twin.requires_grad:
                    continue
                self._start.append((twin, twin.detach().clone()))
                move_a_little(twin, generator)
                if isinstance(trained, DTensor):
                    trained.copy_(distribute_tensor(twin, trained.device_mesh, trained.placements))
                else:
                    trained.copy_(twin)


def set_training_mode(model: nn.Module) -> None:
    for module in filter(_is_batch_norm, model.train().modules()):
        module.eval()


def _is_batch_norm(module: nn.Module) -> bool:
    return "BatchNorm" in type(module).__name__


def _copy(model: Any) -> Any:
    tokenizer = getattr(model, "tokenizer", None)
    return copy.deepcopy(model, {id(tokenizer): tokenizer})


@dataclass(eq=False)
class _Probe(Callback):
    """A callback that keeps a replay's gradient, its cut and the weights of its targets."""

    model: torch.nn.Module
    tunes: bool
    watches_logits: bool = False
    batch: Any = None
    gradient: Tensor | None = None
    weights: list[Tensor] = field(default_factory=list)
    cut: list[int] = field(default_factory=list)
    stages: set[str] = field(default_factory=set)
    reference_logprob: float = 0.0
    longest_path: int = 0

    def after_load(self, state: State, logger: Logger) -> None:
        link = TrainerLink.of(state)
        link.start_up_results = {}  # Each replay is a fit.
        link.requires_finite_steps = False

    def before_train_batch(self, state: State, logger: Logger) -> None:
        self.batch, self.weights, self.cut = copy.deepcopy(state.batch), [], []
        self.reference_logprob, self.longest_path = 0.0, 0
        set_training_mode(self.model)

    def before_forward(self, state: State, logger: Logger) -> None:
        tensors = tensors_in(state.batch)
        self.cut.append(max(len(tensor) for tensor in tensors if tensor.ndim))
        if self.tunes and "reference_logprobs" in state.batch:
            scored = state.batch["reference_logprobs"][state.batch["loss_mask"] != 0]
            self.reference_logprob += float(scored.double().sum())

    def after_forward(self, state: State, logger: Logger) -> None:
        if isinstance(state.outputs, LazyOutputs):
            self.stages.add("the chunked head")
        if not self.watches_logits:
            return
        logits = logits_in(state.outputs)
        if logits is None or logits.ndim not in (2, 3):
            return
        weights = torch.zeros(len(logits), logits[0, ..., 0].numel(), dtype=torch.float64)
        self.weights.append(weights)
        scores = logits.detach()

        def read_weights(gradient: Tensor) -> None:
            # Cross-entropy's gradient is weight × probability at every token but the label.
            largest, token = gradient.float().max(-1, keepdim=True)
            probability = scores.float().softmax(-1).gather(-1, token)
            ratio = torch.where(largest == 0, 0, largest / probability)
            weights.copy_(ratio.view_as(weights) / dist.get_world_size())

        if logits.requires_grad:
            logits.register_hook(read_weights)

    def after_train_batch(self, state: State, logger: Logger) -> None:
        with FullyShardedDataParallel.summon_full_params(
            self.model, with_grads=True, writeback=False
        ):
            self.gradient = read_gradient(self.model)
        self.model.zero_grad(set_to_none=True)
        if (plan := TrainerLink.of(state).plan) is not None:
            self.longest_path = longest_path_in(plan)
            self.stages.update(savings_in(plan))
        self.stages.update(["FSDP"] if state.fsdp_enabled else [])


class Replayer:
    """One Trainer without loggers, checkpoints or evaluation, whose steps move no weight."""

    def __init__(
        self,
        model: Any,
        algorithms: Sequence[Algorithm],
        data_spec: DataSpec,
        **trainer_options: Any,
    ) -> None:
        self.algorithms = list(algorithms)
        self.data_spec = data_spec
        tuning_algorithms = [
            algorithm for algorithm in algorithms if isinstance(algorithm, TuningAlgorithm)
        ]
        self.probe = _Probe(model, tunes=bool(tuning_algorithms))
        self.trainer = Trainer(
            model=model,
            algorithms=self.algorithms,
            callbacks=self.probe,
            optimizers=torch.optim.SGD(model.parameters(), lr=0.0),
            max_duration="1ba",
            device_train_microbatch_size=1,
            progress_bar=False,
            run_name="check",
            seed=0,
            **trainer_options,
        )
        self._first_states = [
            (tuning_algorithm, tuning_algorithm.state_dict())
            for tuning_algorithm in tuning_algorithms
        ]
        self._held = ExitStack()
        self._held.enter_context(without_tf32())  # Composer has just turned it on.

    def run(
        self,
        batch: Any,
        microbatch_size: int,
        *,
        without: tuple[type, ...] = (),
        skips: bool = True,
        max_positions: int | None = None,
        weighting: Algorithm | None = None,
        watch_logits: bool = False,
    ) -> Replay:
        """Train on one batch. A ``weighting`` takes the place of the listed one.

        ``max_positions`` takes that of the size, and what cannot be cut so small runs whole.
        """
        data_spec = copy.copy(self.data_spec)
        dataset_info = dataset_info_of(self.data_spec.dataloader)
        data_spec.dataloader = FixedBatches([copy.deepcopy(batch)], dataset_info)
        data_spec.batch_transforms = lambda fixed: fixed  # Applied once, when the rows were fixed.
        state = self.trainer.state
        without += (LossTokenWeighting,) if weighting else ()
        algorithms = [
            algorithm for algorithm in self.algorithms if not isinstance(algorithm, without)
        ]
        idle = SkipMaskedTokens(trim_padding=False, sparse_logits=False)
        algorithms = [
            algorithm if skips or not isinstance(algorithm, SkipMaskedTokens) else idle
            for algorithm in algorithms
        ]
        state.algorithms = algorithms + ([weighting] if weighting else [])
        self.probe.watches_logits = watch_logits
        TrainerLink.of(state).budget = Budget(positions=max_positions) if max_positions else None
        self.trainer.fit(
            train_dataloader=data_spec,
            device_train_microbatch_size=microbatch_size,
            duration="1ba",
            reset_time=True,
        )
        gradient, self.probe.gradient = self.probe.gradient, None
        assert gradient is not None
        losses = {
            key.removeprefix("loss/train/"): value for key, value in state.total_loss_dict.items()
        }
        for algorithm, first_state in self._first_states:
            algorithm.load_state_dict(first_state)
        probe, measurement = self.probe, Measurement(gradient, losses)
        cut = tuple(map(tuple, dist.all_gather_object(sorted(probe.cut))))
        longest_path = max(dist.all_gather_object(probe.longest_path))
        return Replay(measurement, probe.batch, cut, longest_path, probe.weights)

    def close(self) -> None:
        # Composer keeps every State until exit.
        self.trainer.state.outputs = self.trainer.state.loss = None  # type: ignore[assignment]
        self.trainer.engine.close()
        self._held.close()


@contextmanager
def fsdp_on_cpu() -> Iterator[None]:
    reduce_scatter = torch.distributed.reduce_scatter_tensor

    def with_average(output: Any, input: Any, op: Any = None, group: Any = None, **_: Any) -> None:
        # gloo accepts AVG here, and sums.
        reduce_scatter(output, input, group=group)
        if op == torch.distributed.ReduceOp.AVG:
            output /= torch.distributed.get_world_size(group)

    with (
        patched(torch.cuda, current_device=lambda: torch.device("cpu")),
        patched(torch.distributed, reduce_scatter_tensor=with_average),
    ):
        yield
