"""The model's own head, on every position."""

from typing import Any

from composer_masking.errors import MaskingError
from composer_masking.heads.base import Head, Predictions, find_logits
from composer_masking.plan.microbatch import Microbatch


class DenseHead(Head):
    def read(self, outputs: Any, microbatch: Microbatch) -> Predictions:
        targets, shape = microbatch.targets, microbatch.targets.output_shape
        logits = find_logits(outputs, len(shape))
        # One number per label is a regression's prediction, but never a causal model's.
        has_classes = logits.ndim == len(shape) + 1
        if logits.shape[: len(shape)] != shape or (targets.offset and not has_classes):
            raise MaskingError(
                f"logits has shape {tuple(logits.shape)} but labels has {shape}; return unshifted "
                "logits, with one row of scores per label"
            )
        return Predictions(logits, shape, targets.positions, targets)
