"""Run fixed rows through the real Trainer, and keep what it would have stepped with."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from composer import Algorithm, Callback, DataSpec, Logger, State, Trainer
from composer.utils import dist
from torch import Tensor

from composer_masking.audit.check.reference.gradient import Measurement, take_gradient
from composer_masking.audit.check.reference.subject import logits_in


@dataclass
class Replay:
    measurement: Measurement
    batch: Any  # As it was when it was cut, after any algorithm had changed it.
    #: For each microbatch, the weight that the loss at each position of its logits really got.
    weights: list[Tensor]


@dataclass(eq=False)
class _Probe(Callback):
    model: torch.nn.Module
    evaluates: bool = False
    watches_logits: bool = False
    batch: Any = None
    gradient: Tensor | None = None
    weights: list[Tensor] = field(default_factory=list)

    def before_train_batch(self, state: State, logger: Logger) -> None:
        self.batch, self.weights = copy.deepcopy(state.batch), []
        self.model.train(not self.evaluates)

    def after_forward(self, state: State, logger: Logger) -> None:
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
        self.gradient = take_gradient(self.model)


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
        self.probe = _Probe(model)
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

    def run(
        self,
        batch: Any,
        microbatch_size: int,
        *,
        without: tuple[type, ...] = (),
        watch_logits: bool = False,
    ) -> Replay:
        data_spec = copy.copy(self.data_spec)
        data_spec.dataloader = [copy.deepcopy(batch)]
        data_spec.batch_transforms = lambda fixed: fixed  # Applied once, when the rows were fixed.
        state = self.trainer.state
        state.algorithms = [each for each in self.algorithms if not isinstance(each, without)]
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
        return Replay(Measurement(gradient, losses), self.probe.batch, self.probe.weights)

    def close(self) -> None:
        # Composer keeps every State until exit.
        self.trainer.state.outputs = self.trainer.state.loss = None  # type: ignore[assignment]
        self.trainer.engine.close()
