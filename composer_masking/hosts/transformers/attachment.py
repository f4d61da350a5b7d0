"""`attach`: put the engine beneath a Trainer, whose loop goes on as before."""

import sys
from collections import Counter
from dataclasses import fields
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm

from composer_masking.batches import Batch
from composer_masking.config import SkipOptions
from composer_masking.engine.engine import StepResult
from composer_masking.errors import counted, require_known
from composer_masking.hosts.transformers.refusals import moved_seam, require_reproducible
from composer_masking.hosts.transformers.step import TrainerStep


def attach(trainer: Any, *, max_positions: int | None = None, **switches: bool) -> None:
    """Make a ``transformers.Trainer`` or a ``trl.SFTTrainer`` compute only what its loss needs.

    The run stays the same, and what cannot be reproduced raises ``MaskingError``. Only this
    instance is changed. Attaching again replaces the arguments.

    Args:
        max_positions: The most positions in one microbatch, which may be fewer than a row has. By
            default it is the size of the step's largest batch, padding included.
        switches: Those of ``SkipMaskedTokens``, such as ``share_prefixes=False``.
    """
    require_known("attach", switches, {option.name for option in fields(SkipOptions)})
    options = SkipOptions(max_positions=max_positions, **switches)
    require_reproducible(trainer)
    attachment = attachment_of(trainer) or Attachment(trainer)
    attachment.options = options
    attachment.reset()


def attachment_of(trainer: Any) -> "Attachment | None":
    owner = getattr(trainer.training_step, "__self__", None)
    return owner if isinstance(owner, Attachment) else None


class Attachment:
    """Stands in for four methods of one trainer.

    The trainer's loop still sees every batch, so its epochs and callbacks are unchanged. Each batch
    but a step's last has a loss of 0, and the last runs the whole step.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer, self.options = trainer, SkipOptions()
        names = ("train", "get_batch_samples", "training_step", "log")
        self._own = {name: getattr(trainer, name) for name in names}
        vars(trainer).update({name: getattr(self, name) for name in names})
        self.reset()

    def reset(self) -> None:
        self._step: TrainerStep | None = None
        #: The step's batches that the loop has yet to give to `training_step`, and the others.
        self._coming: list[Batch] = []
        self._given: list[Batch] = []
        self._totals, self._unlogged = Counter[str](), list[dict[str, int]]()

    def train(self, *args: Any, **kwargs: Any) -> Any:
        require_reproducible(self._trainer)
        self.reset()
        try:
            result = self._own["train"](*args, **kwargs)
            self._say(_savings(self._totals))
            return result
        finally:
            self.reset()

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        result = self._own["get_batch_samples"](*args, **kwargs)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[0], list)):
            raise moved_seam("get_batch_samples does not return a list of batches and a count")
        self._coming, self._given = [*result[0]], []
        return result

    def training_step(
        self,
        model: nn.Module,
        inputs: Batch,
        num_items_in_batch: Any = None,
        *more: Any,
        **named: Any,
    ) -> Tensor:
        trainer = self._trainer
        if more or named or not (self._coming and inputs is self._coming[0]):
            raise moved_seam("training_step did not get just the next batch of get_batch_samples")
        self._given.append(self._coming.pop(0))
        if self._coming and not trainer.accelerator.sync_gradients:
            return torch.zeros((), device=trainer.args.device)

        model.train()
        if callable(getattr(trainer.optimizer, "train", None)):
            trainer.optimizer.train()  # A schedule-free one swaps its weights back.
        if self._step is None or self._step.model is not model:
            self.start(model)
        assert self._step is not None
        batches, self._given = self._given, []
        result = self._step.run(batches, num_items_in_batch)
        self._note(result)
        return torch.tensor(result.loss, device=trainer.args.device)

    def start(self, model: nn.Module) -> None:
        """Make the start-up checks, now that the trainer has wrapped its model."""
        step = TrainerStep(self._trainer, model, self.options)
        step.compare(self._own["get_batch_samples"], self._own["training_step"])
        self._step = step

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs and (steps := self._unlogged):
            for key in steps[0]:
                logs[f"tokens/step/{key}"] = sum(counts[key] for counts in steps) / len(steps)
            steps.clear()
        self._own["log"](logs, *args, **kwargs)

    def _note(self, result: StepResult) -> None:
        if not self._totals:
            most = self.options.max_positions
            bound = (
                f"{most:,} positions" if most else "as many positions as the step's largest batch"
            )
            self._say(
                f"on: {', '.join(result.stages) or 'nothing'}. A microbatch has at most {bound}."
            )
        self._totals.update(result.counts, steps=1)
        self._unlogged.append(result.counts)
        interval = self._trainer.args.torch_empty_cache_steps
        if interval and self._trainer.state.global_step % interval == 0:
            torch.cuda.empty_cache()

    def _say(self, message: str) -> None:
        if self._trainer.is_world_process_zero():
            tqdm.write(f"composer-masking: {message}", file=sys.stderr)


def _savings(totals: Counter[str]) -> str:
    if not totals:
        return "it ran none of the trainer's steps."
    positions, ran = totals["total"] + totals["padding"], totals["body_positions"]
    return (
        f"in {counted(totals['steps'], 'step')} the model ran {ran:,} of the batches' "
        f"{positions:,} positions ({ran / positions:.0%}), and {totals['no_grad_positions']:,} of "
        f"them once more without gradients. Its head ran {totals['head_positions']:,}."
    )
