"""Notice a change to a microbatch's targets after they have been counted."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

from composer_masking.masks import Batch
from composer_masking.step.exchange import Faults

_COUNTED_KEYS = ("labels", "loss_mask", "attention_mask", "decoder_attention_mask")


class TargetGuard:
    """A copy of the tensors that the counts came from."""

    def __init__(self, batch: Batch, term_keys: Iterable[str]) -> None:
        self._before = {
            key: batch[key].detach().clone() if isinstance(batch.get(key), Tensor) else None
            for key in (*_COUNTED_KEYS, *term_keys)
        }

    def check(self, batch: Any, faults: Faults, culprit: str, *, strict: bool) -> bool:
        """Note any change as a fault, and return whether the batch can still be run.

        Without ``strict``, keys may have come and gone, as models pop and add them.
        """
        can_run = True
        for key, before in self._before.items():
            after = batch.get(key) if isinstance(batch, Mapping) else None
            message = (
                f"{culprit} changed {key} after the step's targets were counted; make the change "
                "in the collator or in the DataSpec's batch_transforms"
            )
            if before is None or not isinstance(after, Tensor):
                if strict and (before is not None or isinstance(after, Tensor)):
                    faults.add(message)
                    can_run = False
            elif after.shape != before.shape:
                faults.add(message)
                can_run = False
            else:
                faults.add(message, when=(after.to(before.device) != before).any())
        return can_run
