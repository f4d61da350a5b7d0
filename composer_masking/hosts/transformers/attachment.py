"""`attach`: put the engine beneath a Trainer, whose loop goes on as before."""

import sys
from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from tqdm import tqdm

from composer_masking.batches import Batch
from composer_masking.config import SkipOptions
from composer_masking.distributed import Ranks, from_every_rank
from composer_masking.engine.finiteness import conclude
from composer_masking.errors import MaskingError, counted, require_known
from composer_masking.hosts.transformers.refusals import moved_seam, require_reproducible
from composer_masking.hosts.transformers.same_step import SameStep
from composer_masking.hosts.transformers.switches import has_a_fused_loss
from composer_masking.hosts.transformers.trainer_engine import TrainerEngine, count_labels


def attach(trainer: Any, *, max_positions: int | None = None, **switches: bool) -> None:
    """Make a ``transformers.Trainer`` or a ``trl.SFTTrainer`` compute only what its loss needs.

    The run stays the same, and what cannot be reproduced raises ``MaskingError``. A step that
    cannot be made cheaper is left to the trainer's own code. Only this instance is changed.
    Attaching again replaces the arguments.

    Args:
        max_positions: The most positions in one microbatch, which may be fewer than a row has. By
            default it is the size of the step's largest batch, padding included.
        switches: Those of ``SkipMaskedTokens``, such as ``share_prefixes=False``.
    """
    require_known("attach", switches, SkipOptions.names())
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
    but a step's last has a loss of 0, and the last runs the whole step, unless that is handed back.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer, self.options = trainer, SkipOptions()
        names = ("train", "get_batch_samples", "training_step", "log")
        self._own = {name: getattr(trainer, name) for name in names}
        vars(trainer).update({name: getattr(self, name) for name in names})
        self.reset()

    def reset(self) -> None:
        self._step: TrainerEngine | None = None
        self._is_compared = self._is_handed_back = False
        self._router_settings: list[Any] = []
        #: The stages that the engine's latest step had on.
        self.stages: tuple[str, ...] = ()
        self._own_loss: Tensor | float = 0.0  # Of a step that was handed back, so far.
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
        if not self._given:
            self._is_handed_back = self._hands_back(model, self._coming)
        self._given.append(self._coming.pop(0))
        batches, is_last = self._given, not self._coming or trainer.accelerator.sync_gradients
        self._given = [] if is_last else batches
        if self._is_handed_back:
            loss = self._own["training_step"](model, inputs, num_items_in_batch)
            self._own_loss = loss + (self._own_loss if len(batches) > 1 else 0)
            if is_last:
                ranks, number = Ranks.world(loss.device), trainer.state.global_step + 1
                outcome = conclude(model, self._own_loss, trainer.accelerator.scaler, ranks)
                outcome.require_finite(number)
            return loss
        if not is_last:
            return torch.zeros((), device=trainer.args.device)

        assert self._step is not None
        model.train()
        result = self._step.run(batches, num_items_in_batch)
        if self._totals["steps"] == self._totals["handed_back"]:
            most = self.options.max_positions
            bound = (
                f"{most:,} positions" if most else "as many positions as the step's largest batch"
            )
            self._say(f"on: {', '.join(result.stages)}. A microbatch has at most {bound}.")
        self.stages = result.stages
        self._note(result.counts)
        interval = trainer.args.torch_empty_cache_steps
        if interval and trainer.state.global_step % interval == 0:
            torch.cuda.empty_cache()
        return torch.tensor(result.loss, device=trainer.args.device)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs and (steps := self._unlogged):
            for key in steps[0]:
                logs[f"tokens/step/{key}"] = sum(counts[key] for counts in steps) / len(steps)
            steps.clear()
        self._own["log"](logs, *args, **kwargs)

    def _hands_back(self, model: nn.Module, batches: list[Batch]) -> bool:
        """Decide with the other ranks, at a step's first batch, who is to run the step."""
        model.train()
        if callable(getattr(self._trainer.optimizer, "train", None)):
            self._trainer.optimizer.train()  # A schedule-free one swaps its weights back.
        if self._step is None or self._step.model is not model:
            self._step, self._is_compared = TrainerEngine(self._trainer, model, self.options), False
        if isinstance(model, FSDPModule) and not self._is_compared:
            # The trainer turns that off for all but a step's last batch. The checks need it.
            model.set_requires_gradient_sync(True)
        step = self._step
        self._is_compared &= self._router_settings == step.router_settings

        def is_cheaper() -> bool:
            reason = step.why_not_cheaper(batches)
            if not step.ranks.any(reason is not None):
                return True
            self._note_handing_back(step, batches, reason)
            return False

        if not is_cheaper():
            return True
        if not self._is_compared:
            step.check_real_rows(batches)
            if not is_cheaper():
                return True
            self.compare(step, batches)
        return False

    def compare(self, step: TrainerEngine, batches: list[Batch]) -> None:
        """Make the last of the start-up checks, against the trainer's own step."""
        SameStep(step, self._own, batches).require()
        self._is_compared, self._router_settings = True, step.router_settings

    def _note_handing_back(self, step: TrainerEngine, batches: list[Batch], reason: Any) -> None:
        ranks = from_every_rank(lambda: (reason, [_counts(batch, step) for batch in batches]))
        reason = next(filter(None, (their_reason for their_reason, _ in ranks)))
        counts = [each for _, their_counts in ranks for each in their_counts]
        largest, most = max(each["body_positions"] for each in counts), self.options.max_positions
        if most and largest > most:
            raise MaskingError(
                f"max_positions is {most:,}, but the trainer's own code has to run a batch of "
                f"{largest:,} positions, because {reason}",
                "lower the batch size, or leave max_positions out",
            )
        if not self._totals["handed_back"]:
            self._say(f"the trainer's own code runs this step and any like it, because {reason}.")
        self._note({key: sum(each[key] for each in counts) for key in counts[0]})
        self._totals.update(handed_back=1)

    def _note(self, counts: dict[str, int]) -> None:
        self._totals.update(counts, steps=1)
        self._unlogged.append(counts)

    def _say(self, message: str) -> None:
        if self._trainer.is_world_process_zero():
            tqdm.write(f"composer-masking: {message}", file=sys.stderr)


def _counts(batch: Batch, step: TrainerEngine) -> dict[str, int]:
    """Count a batch that the trainer's own code runs, whatever else it holds."""
    facts, labels = step.driver.facts, batch.get("labels", batch.get("shift_labels"))
    positions = tokens = batch.get("input_ids", labels).shape[:2].numel()
    if getattr(batch.get("attention_mask"), "ndim", None) == 2:
        tokens = int(batch["attention_mask"].count_nonzero())
    targets = count_labels(batch, facts)
    if facts.has_decoder:
        positions, tokens = positions + labels.numel(), tokens + targets
    return {
        "total": tokens,
        "loss_generating": targets,
        "padding": positions - tokens,
        "body_positions": positions,
        "no_grad_positions": 0,
        "head_positions": targets if has_a_fused_loss(step.model) else labels.numel(),
        "shared_positions": 0,
    }


def _savings(totals: Counter[str]) -> str:
    if not totals:
        return "it ran none of the trainer's steps."
    handed_back = totals["handed_back"]
    positions, ran = totals["total"] + totals["padding"], totals["body_positions"]
    return (
        f"in {counted(totals['steps'], 'step')} the model ran {ran:,} of the batches' "
        f"{positions:,} positions ({ran / positions:.0%}), and {totals['no_grad_positions']:,} of "
        f"them once more without gradients. Its head ran {totals['head_positions']:,}."
    ) + (f" The trainer's own code ran {counted(handed_back, 'step')}." if handed_back else "")
