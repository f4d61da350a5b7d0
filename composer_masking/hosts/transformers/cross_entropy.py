"""Training steps on the plain cross-entropy, which the engine runs whole."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from composer_masking.batches import Batch
from composer_masking.config import SkipOptions
from composer_masking.engine.finiteness import conclude
from composer_masking.hosts.transformers.same_step import SameStep
from composer_masking.hosts.transformers.switches import start_a_step
from composer_masking.hosts.transformers.tally import Tally, counts_of
from composer_masking.hosts.transformers.trainer_engine import TrainerEngine


class CrossEntropySteps:
    """Each batch but a step's last has a loss of 0. The last runs them all, or none is ours."""

    _engine: TrainerEngine

    def __init__(
        self, trainer: Any, own: dict[str, Callable[..., Any]], options: SkipOptions, tally: Tally
    ) -> None:
        self._trainer, self._own, self._options, self._tally = trainer, own, options, tally
        self._model: nn.Module | None = None
        #: The router's settings when the engine was last compared with the trainer.
        self._compared: list[Any] | None = None
        self._taken: list[Batch] = []

    def training_step(
        self, model: nn.Module, batch: Batch, num_items: Any, coming: list[Batch], is_last: bool
    ) -> Tensor:
        trainer = self._trainer
        if not self._taken:
            self._loss = torch.zeros((), device=trainer.args.device)
            self._is_handed_back = self._hands_back(model, [batch, *coming])
        batches = [*self._taken, batch]
        self._taken = [] if is_last else batches
        if self._is_handed_back:
            loss = self._own["training_step"](model, batch, num_items)
            self._loss += loss
            if is_last:
                outcome = conclude(
                    model, self._loss, trainer.accelerator.scaler, self._engine.ranks
                )
                outcome.require_finite(trainer.state.global_step + 1)
            return loss
        if not is_last:
            return torch.zeros_like(self._loss)

        model.train()
        result = self._engine.run(batches, num_items)
        self._tally.note(result.counts, result.stages)
        interval = trainer.args.torch_empty_cache_steps
        if interval and trainer.state.global_step % interval == 0:
            torch.cuda.empty_cache()
        return torch.full_like(self._loss, result.loss)

    def _hands_back(self, model: nn.Module, batches: list[Batch]) -> bool:
        """Decide with the other ranks, at a step's first batch, who is to run the step."""
        start_a_step(self._trainer, model)
        if self._model is not model:
            self._model, self._compared = model, None
            self._engine = TrainerEngine(self._trainer, model, self._options)
        engine = self._engine
        reason = engine.ranks.first(engine.why_not_cheaper(batches))
        if not reason and self._compared != engine.router_settings:
            engine.check_real_rows(batches)
            if not (reason := engine.ranks.first(engine.why_not_cheaper(batches))):
                SameStep(engine, self._own, batches).require()
                self._compared = engine.router_settings
        if reason:
            counts = [counts_of(batch, model, engine.facts) for batch in batches]
            self._tally.hand_back(counts, reason, is_last=True)
        return bool(reason)
