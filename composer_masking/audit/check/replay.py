"""Run fixed rows through the real Trainer, and keep what it would have stepped with."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from composer import Algorithm, Callback, DataSpec, Logger, State, Trainer
from composer.utils import dist
from torch import Tensor
from torch.distributed.fsdp import FullyShardedDataParallel

from composer_masking.algorithms.loss_token_weighting import LossTokenWeighting
from composer_masking.algorithms.skip_masked_tokens import SkipMaskedTokens
from composer_masking.algorithms.tuning import TuningAlgorithm
from composer_masking.audit.check.reference.gradient import Measurement, read_gradient
from composer_masking.audit.check.reference.subject import logits_in
from composer_masking.audit.check.staging import set_training_mode
from composer_masking.heads.lazy_outputs import LazyOutputs
from composer_masking.loss.graph import tensors_in
from composer_masking.plan.contents import FixedBatches, contents_of
from composer_masking.trainer.link import TrainerLink


@dataclass
class Replay:
    measurement: Measurement
    batch: Any  # As it was when it was cut, after any algorithm had changed it.
    #: For each microbatch, the weight that the loss at each position of its logits really got.
    weights: list[Tensor]
    #: For each rank, how many rows each of its microbatches has.
    cut: tuple[tuple[int, ...], ...]


@dataclass(eq=False)
class _Probe(Callback):
    model: torch.nn.Module
    tunes: bool
    watches_logits: bool = False
    batch: Any = None
    gradient: Tensor | None = None
    weights: list[Tensor] = field(default_factory=list)
    cut: list[int] = field(default_factory=list)
    stages: set[str] = field(default_factory=set)
    reference_logprob: float = 0.0

    def after_load(self, state: State, logger: Logger) -> None:
        TrainerLink.of(state).proofs = {}  # Each replay is a fit.

    def before_train_batch(self, state: State, logger: Logger) -> None:
        self.batch, self.weights, self.cut = copy.deepcopy(state.batch), [], []
        self.reference_logprob = 0.0
        set_training_mode(self.model)

    def before_forward(self, state: State, logger: Logger) -> None:
        tensors = tensors_in(state.batch)
        self.cut.append(max(len(each) for each in tensors if each.ndim))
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
            used = {
                "flat rows": any(each.tree for each in plan.cut),
                "shared prefixes": plan.shared_positions,
                "balancing": any(rank.bytes_sent for rank in plan.ranks),
            }
            self.stages.update(name for name, is_used in used.items() if is_used)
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
        tuners = [each for each in algorithms if isinstance(each, TuningAlgorithm)]
        self.probe = _Probe(model, tunes=bool(tuners))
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
        self._first_states = [(each, each.state_dict()) for each in tuners]
        # Composer turns TF32 on, whose rounding is that of half precision.
        backends: list[Any] = [torch.backends.cuda.matmul, torch.backends.cudnn]
        self._tf32 = [(each, each.allow_tf32) for each in backends]
        for backend, _ in self._tf32:
            backend.allow_tf32 = False

    def run(
        self,
        batch: Any,
        microbatch_size: int,
        *,
        without: tuple[type, ...] = (),
        skips: bool = True,
        weighting: Algorithm | None = None,
        watch_logits: bool = False,
    ) -> Replay:
        """A ``weighting`` takes the place of the listed one."""
        data_spec = copy.copy(self.data_spec)
        contents = contents_of(self.data_spec.dataloader)
        data_spec.dataloader = FixedBatches([copy.deepcopy(batch)], contents)
        data_spec.batch_transforms = lambda fixed: fixed  # Applied once, when the rows were fixed.
        state = self.trainer.state
        without += (LossTokenWeighting,) if weighting else ()
        algorithms = [each for each in self.algorithms if not isinstance(each, without)]
        idle = SkipMaskedTokens(trim_padding=False, sparse_logits=False)
        algorithms = [
            e if skips or not isinstance(e, SkipMaskedTokens) else idle for e in algorithms
        ]
        state.algorithms = algorithms + ([weighting] if weighting else [])
        self.probe.watches_logits = watch_logits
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
        cut = tuple(map(tuple, dist.all_gather_object(sorted(self.probe.cut))))
        return Replay(Measurement(gradient, losses), self.probe.batch, self.probe.weights, cut)

    def close(self) -> None:
        # Composer keeps every State until exit.
        self.trainer.state.outputs = self.trainer.state.loss = None  # type: ignore[assignment]
        self.trainer.engine.close()
        for backend, was_on in self._tf32:
            backend.allow_tf32 = was_on
