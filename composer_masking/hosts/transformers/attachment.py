"""`attach`: put the engine beneath a Trainer, whose loop goes on as before."""

from typing import Any

from torch import Tensor, nn

from composer_masking.batches import Batch
from composer_masking.config import MaxPositions, SkipOptions
from composer_masking.errors import require_bool, require_known
from composer_masking.hosts.transformers.cross_entropy import CrossEntropySteps
from composer_masking.hosts.transformers.losses import has_own_loss
from composer_masking.hosts.transformers.own_loss.steps import OwnLossSteps
from composer_masking.hosts.transformers.refusals import moved_seam, require_reproducible
from composer_masking.hosts.transformers.sampling import (
    GroupedSampler,
    advice_on_grouping,
    require_groupable,
)
from composer_masking.hosts.transformers.tally import Tally


def attach(
    trainer: Any,
    *,
    max_positions: MaxPositions = None,
    group_by_prefix: bool = False,
    **switches: bool,
) -> None:
    """Make a ``transformers.Trainer``, or one of TRL's, compute only what its loss needs.

    Of TRL's it takes those for SFT, DPO, KTO, GRPO, RLOO and distillation.

    The run stays the same, and what cannot be reproduced raises ``MaskingError``. A step that
    cannot be made cheaper is left to the trainer's own code. Only this instance is changed.
    Attaching again replaces the arguments.

    Args:
        max_positions: The most positions in one microbatch, which may be fewer than a row has. By
            default it is the size of the step's largest batch, padding included. ``"auto"``
            chooses it from the memory that is free.
        group_by_prefix: Shuffle the rows in runs that share a long prefix, such as the turns of one
            conversation. That changes which rows share a step.
        switches: Those of ``SkipMaskedTokens``, such as ``share_prefixes=False``.
    """
    require_known("attach", switches, [*SkipOptions.names(), "group_by_prefix"])
    options = SkipOptions(max_positions=max_positions, **switches)
    require_reproducible(trainer)
    if require_bool("group_by_prefix", group_by_prefix):
        require_groupable(trainer)
    attachment = attachment_of(trainer) or Attachment(trainer)
    attachment.options, attachment.groups_by_prefix = options, group_by_prefix
    attachment.reset()


def attachment_of(trainer: Any) -> "Attachment | None":
    owner = getattr(trainer.training_step, "__self__", None)
    return owner if isinstance(owner, Attachment) else None


class Attachment:
    """Stands in for six methods of one trainer.

    The trainer's loop still sees every batch, so its epochs and callbacks are unchanged.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer, self.options, self.groups_by_prefix = trainer, SkipOptions(), False
        names = ["train", "get_batch_samples", "training_step", "prediction_step", "log"]
        names += ["_get_train_sampler"]
        self._own = {name: getattr(trainer, name) for name in names}
        vars(trainer).update({name: getattr(self, name) for name in names})

    def reset(self) -> None:
        self.tally = Tally(self._trainer, self.options.max_positions)
        parts = self._trainer, self._own, self.options, self.tally
        self._own_loss = OwnLossSteps(*parts)
        self._steps = self._own_loss if has_own_loss(self._trainer) else CrossEntropySteps(*parts)
        #: The step's batches that the loop has yet to give to `training_step`.
        self._coming: list[Batch] = []

    def train(self, *args: Any, **kwargs: Any) -> Any:
        require_reproducible(self._trainer)
        self.reset()
        if self._trainer.is_world_process_zero() and not self.groups_by_prefix:
            self.tally.advice = advice_on_grouping(self._trainer)
        try:
            result = self._own["train"](*args, **kwargs)
            self.tally.close()
            return result
        finally:
            self.reset()

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        result = self._own["get_batch_samples"](*args, **kwargs)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[0], list)):
            raise moved_seam("get_batch_samples does not return a list of batches and a count")
        self._coming = [*result[0]]
        return result

    def training_step(
        self,
        model: nn.Module,
        inputs: Batch,
        num_items_in_batch: Any = None,
        *more: Any,
        **named: Any,
    ) -> Tensor:
        if more or named or not (self._coming and inputs is self._coming.pop(0)):
            raise moved_seam("training_step did not get just the next batch of get_batch_samples")
        is_last = not self._coming or self._trainer.accelerator.sync_gradients
        return self._steps.training_step(model, inputs, num_items_in_batch, self._coming, is_last)

    def _get_train_sampler(self, *args: Any, **kwargs: Any) -> Any:
        if self.groups_by_prefix:
            return GroupedSampler(self._trainer)
        return self._own["_get_train_sampler"](*args, **kwargs)

    def prediction_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._own_loss.prediction_step(*args, **kwargs)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        self.tally.add_to(logs)
        self._own["log"](logs, *args, **kwargs)
