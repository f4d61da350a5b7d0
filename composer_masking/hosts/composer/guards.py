"""Notice what goes wrong during a step, and hold it until all ranks can act on it together."""

from collections.abc import Collection
from enum import IntFlag
from typing import Any

import torch
from torch import Tensor

from composer_masking.batches import Batch, by_name
from composer_masking.config import WeightingOptions
from composer_masking.errors import MaskingError, MaskingWarning
from composer_masking.models.driver import ModelDriver
from composer_masking.plan.columns import ENCODER_KEYS
from composer_masking.plan.layout import Microbatch

_COUNTED_KEYS = ("labels", "loss_mask", "attention_mask", "decoder_attention_mask")


class RetryReason(IntFlag):
    """What has to be measured before the optimizer may step."""

    NONE = 0
    SHAPE = 1  # Is an entry of shape (1,) a scalar, or the loss of the only row?
    GRAPH = 2  # What does compiled code hide about an entry?
    WEIGHTS = 4  # Does an entry read loss_mask off the graph?
    INPUTS = 8  # A callback has changed inputs that were already laid out anew.
    LOGITS = 16  # A callback has trained on logits whose gradient was already taken.
    MODEL = 32  # A hook has acted, or the model has been changed, since skipping was allowed.
    INVALIDATES_THE_STEP = SHAPE | GRAPH | INPUTS | LOGITS | MODEL


class DeferredErrors:
    """The errors, warnings and reasons to retry that come to light during a step.

    Raising at once would leave the other ranks waiting in backward, and reading a flag that is on
    the device would stall it in every microbatch.
    """

    def __init__(self, retried: RetryReason = RetryReason.NONE) -> None:
        #: The reasons for which this step is being run again.
        self.retried = retried
        self.retry_reasons = RetryReason.NONE
        self.loss_keys: dict[str, None] = {}
        #: The sum of the microbatches' losses, on the device.
        self.loss: Tensor | float = 0.0
        self._pending: list[tuple[Tensor | bool, Exception | RetryReason]] = []

    def refuse(self, error: MaskingError, when: Tensor | bool = True) -> None:
        self._pending.append((when, error))

    def warn(self, problem: str, cure: str, when: Tensor | bool = True) -> None:
        self._pending.append((when, MaskingWarning(problem, cure)))

    def request_retry(self, reason: RetryReason, refusal: MaskingError) -> None:
        """Ask for a measurement, or refuse if one has been made and did not help."""
        if reason & self.retried:
            raise refusal
        self.retry_reasons |= reason

    def retry_if(self, reason: RetryReason, when: Tensor | bool) -> None:
        self._pending.append((when, reason))

    def read(self) -> tuple[MaskingError | None, list[MaskingWarning]]:
        """Return the first refusal and the warnings that apply, with one wait for the device."""
        pending, self._pending = self._pending, []
        flags = [when for when, _ in pending if isinstance(when, Tensor)]
        values = iter(flags and torch.stack([flag.to(flags[0].device) for flag in flags]).tolist())
        due = [what for when, what in pending if (next(values) if torch.is_tensor(when) else when)]
        for reason in (what for what in due if isinstance(what, RetryReason)):
            self.retry_reasons |= reason
        refusal = next((what for what in due if isinstance(what, MaskingError)), None)
        return refusal, [what for what in due if isinstance(what, MaskingWarning)]


class TargetGuard:
    """Notices a change to a microbatch's labels or masks after its targets were counted."""

    def __init__(self, batch: Any, weighting: WeightingOptions, deferred: DeferredErrors) -> None:
        self._target_key, self.deferred = weighting.target_key, deferred
        masks = (weighting.terms[over.name] for over in weighting.custom_masks)
        named = self._by_name(batch)
        self._before = {
            key: named[key].detach().clone() if isinstance(named.get(key), Tensor) else None
            for key in (*_COUNTED_KEYS, *(mask for mask in masks if isinstance(mask, str)))
        }

    def check(self, batch: Any, changed_by: str, *, fixed: Collection[str] | None = None) -> bool:
        """Refuse any change, and return whether the batch can still be run.

        Only the ``fixed`` keys, by default all, may neither come nor go: models pop and add some.
        """
        named, can_run = self._by_name(batch), True
        for key, before in self._before.items():
            after = named.get(key) if isinstance(named.get(key), Tensor) else None
            refusal = MaskingError(
                f"{changed_by} changed {key} after the step's targets were counted",
                "make the change in the collator, in the DataSpec's batch_transforms or at "
                "before_train_batch",
            )
            if before is not None and after is not None and after.shape == before.shape:
                before = before.to(after.device, non_blocking=True)
                changed = (after != before) & ~(after.isnan() & before.isnan())
                self.deferred.refuse(refusal, when=changed.any())
            elif (before is not None and after is not None) or (
                before is not after and (fixed is None or key in fixed)
            ):
                self.deferred.refuse(refusal)
                can_run = False
        return can_run

    def _by_name(self, batch: Any) -> Batch:
        try:
            return by_name(batch, self._target_key)
        except MaskingError:
            return {}


class InputGuard:
    """Notices a change to inputs that a layout has already rearranged, where it would be lost."""

    def __init__(
        self, microbatch: Microbatch, driver: ModelDriver, deferred: DeferredErrors
    ) -> None:
        self.deferred, batch = deferred, microbatch.batch
        is_rearranged = microbatch.body_inputs is not None
        self._keys = {*ENCODER_KEYS, *driver.forward_args} - {"labels"} if is_rearranged else ()
        self._before = {
            key: batch[key].clone() for key in self._keys if isinstance(batch.get(key), Tensor)
        }

    def check(self, batch: Any) -> None:
        for key in self._keys:
            before, after = self._before.get(key), batch.get(key)
            changed: Tensor | bool = before is not after
            if before is not None and isinstance(after, Tensor) and after.shape == before.shape:
                changed = (after != before.to(after.device, non_blocking=True)).any()
            self.deferred.retry_if(RetryReason.INPUTS, when=changed)
