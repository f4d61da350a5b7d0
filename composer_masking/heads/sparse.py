"""The model's own head, on scored positions only.

A hook gathers the positions that predict a target into one row, and the labels become that row's
targets. The model's own shift, soft-capping, tied weights, loss and metrics then work unchanged.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from composer_masking.config import IGNORE_INDEX
from composer_masking.errors import MaskingError
from composer_masking.heads.base import HookedHead, LossSpec, Predictions, find_logits
from composer_masking.metrics import LOGIT_ROWS
from composer_masking.plan.layout import Microbatch


def with_gathered_labels(batch: Any, microbatch: Microbatch) -> Any:
    targets, size = microbatch.targets, microbatch.head_positions
    labels = F.pad(targets.labels, (targets.offset, size - len(targets)), value=IGNORE_INDEX)
    rows = F.pad(targets.rows, (0, size - len(targets) + targets.offset))
    device = batch["labels"].device
    return {
        **batch,
        "labels": labels[None].to(device, non_blocking=True),
        LOGIT_ROWS: rows[None].to(device, non_blocking=True),
    }


class SparseHead(HookedHead):
    """Gathers the positions that predict a target just before the model's own LM head."""

    def __init__(self, output_embedding: nn.Module, *, keep_hooks: bool = False) -> None:
        super().__init__(keep_hooks=keep_hooks)
        self._module = output_embedding
        self._index: Tensor | None = None
        self._offset = 0

    def with_labels(self, batch: Any, microbatch: Microbatch) -> Any:
        return with_gathered_labels(batch, microbatch)

    @contextmanager
    def running(self, microbatch: Microbatch, device: torch.device) -> Iterator[None]:
        targets = microbatch.targets
        index = F.pad(targets.positions, (0, microbatch.head_positions - len(targets)))
        self._index, self._offset = index.to(device, non_blocking=True), targets.offset
        self._handles = self._handles or [
            self._module.register_forward_pre_hook(self._gather),
            self._module.register_forward_hook(self._add_unscored_position),
        ]
        try:
            yield
        finally:
            self._index = None
            if not self._keep_hooks:
                self.remove_hooks()

    def read(self, outputs: Any, microbatch: Microbatch, spec: LossSpec) -> Predictions:
        targets, logits = microbatch.targets, find_logits(outputs)
        shape = (1, microbatch.head_positions + targets.offset)
        if logits.shape[:2] != shape:
            raise MaskingError(
                "the model did not compute its logits with its output embedding; "
                "set sparse_logits: false in skip_masked_tokens"
            )
        return Predictions(logits, shape, torch.arange(len(targets)), microbatch)

    def _gather(self, module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
        # A tied MPT also calls this module with token ids, for the input lookup.
        if self._index is None or not args[0].is_floating_point():
            return None
        return args[0].flatten(0, 1).index_select(0, self._index)[None], *args[1:]

    def _add_unscored_position(
        self, module: nn.Module, args: tuple[Any, ...], logits: Tensor
    ) -> Tensor | None:
        # A causal loss drops its last position. Adding that one after the head keeps it free.
        if self._index is None or not self._offset or not args[0].is_floating_point():
            return None
        return F.pad(logits, (0, 0, 0, self._offset))
