"""Notice a change to a microbatch after its targets were counted, or its inputs laid out."""

from collections.abc import Collection
from typing import Any

from torch import Tensor

from composer_masking.batches import Batch, by_name
from composer_masking.errors import MaskingError
from composer_masking.loss.findings import Doubt, Findings
from composer_masking.plan.microbatch import Microbatch
from composer_masking.plan.rows import ENCODER_KEYS
from composer_masking.plan.weighting import Weighting

_COUNTED_KEYS = ("labels", "loss_mask", "attention_mask", "decoder_attention_mask")


class TargetGuard:
    """A copy of the tensors that the counts came from."""

    def __init__(self, batch: Any, weighting: Weighting, findings: Findings) -> None:
        self._target_key, self._findings = weighting.target_key, findings
        masks = (weighting.terms[over.name] for over in weighting.own_masks)
        named = self._by_name(batch)
        self._before = {
            key: named[key].detach().clone() if isinstance(named.get(key), Tensor) else None
            for key in (*_COUNTED_KEYS, *(each for each in masks if isinstance(each, str)))
        }

    def check(self, batch: Any, culprit: str, *, fixed: Collection[str] | None = None) -> bool:
        """Refuse any change, and return whether the batch can still be run.

        Only the ``fixed`` keys, by default all, may neither come nor go: models pop and add some.
        """
        named, can_run = self._by_name(batch), True
        for key, before in self._before.items():
            after = named.get(key) if isinstance(named.get(key), Tensor) else None
            message = (
                f"{culprit} changed {key} after the step's targets were counted; make the change "
                "in the collator, in the DataSpec's batch_transforms or at before_train_batch"
            )
            if before is not None and after is not None and after.shape == before.shape:
                before = before.to(after.device, non_blocking=True)
                changed = (after != before) & ~(after.isnan() & before.isnan())
                self._findings.refuse(message, when=changed.any())
            elif (before is not None and after is not None) or (
                before is not after and (fixed is None or key in fixed)
            ):
                self._findings.refuse(message)
                can_run = False
        return can_run

    def _by_name(self, batch: Any) -> Batch:
        try:
            return by_name(batch, self._target_key)
        except MaskingError:
            return {}


class InputGuard:
    """A copy of the inputs that a layout has rearranged, in which a later change would be lost."""

    def __init__(self, microbatch: Microbatch, model: Any, findings: Findings) -> None:
        self._findings, batch = findings, microbatch.batch
        is_rearranged = microbatch.body_inputs is not None
        self._keys = (
            {*ENCODER_KEYS, *model.model_forward_args} - {"labels"} if is_rearranged else ()
        )
        self._before = {
            key: batch[key].clone() for key in self._keys if isinstance(batch.get(key), Tensor)
        }

    def check(self, batch: Any) -> None:
        for key in self._keys:
            before, after = self._before.get(key), batch.get(key)
            changed: Tensor | bool = before is not after
            if before is not None and isinstance(after, Tensor) and after.shape == before.shape:
                changed = (after != before.to(after.device, non_blocking=True)).any()
            self._findings.void_the_step(Doubt.INPUTS, when=changed)
