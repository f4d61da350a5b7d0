"""Run the LM head on scored positions only.

A hook gathers the n positions that predict a target into one row, and the labels become that row's
targets. The model's own shift, soft-capping, tied weights, loss and metrics then work unchanged.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from composer_masking.errors import MaskingError
from composer_masking.masks import IGNORE_INDEX
from composer_masking.metrics import LOGIT_ROWS
from composer_masking.step.family import find_logits
from composer_masking.step.record import Microbatch


class SparseHead:
    """Hooks on one output embedding. They act only between ``arm`` and ``disarm``."""

    def __init__(self, head: nn.Module, *, keep_hooks: bool = False) -> None:
        self._head = head
        # torch.compile would compile again for each new hook, so there they stay, idle.
        self._keep_hooks = keep_hooks
        self._handles: list[RemovableHandle] = []
        self._index: Tensor | None = None
        self._shifts = False
        if keep_hooks:
            self._add_hooks()

    def arm(self, microbatch: Microbatch, device: torch.device) -> None:
        self._index = _head_index(microbatch).to(device, non_blocking=True)
        self._shifts = microbatch.shifts
        self._add_hooks()

    def disarm(self) -> None:
        self._index = None
        if not self._keep_hooks:
            self.remove_hooks()

    def remove_hooks(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def _add_hooks(self) -> None:
        if not self._handles:
            self._handles = [
                self._head.register_forward_pre_hook(self._gather),
                self._head.register_forward_hook(self._add_unscored_position),
            ]

    def _gather(self, module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
        # A tied MPT also calls this module with token ids, for the input lookup.
        if self._index is None or not args[0].is_floating_point():
            return None
        return args[0].flatten(0, 1).index_select(0, self._index)[None], *args[1:]

    def _add_unscored_position(
        self, module: nn.Module, args: tuple[Any, ...], logits: Tensor
    ) -> Tensor | None:
        # A causal loss drops its last position. Adding that one after the head keeps it free.
        if self._index is None or not self._shifts or not args[0].is_floating_point():
            return None
        return F.pad(logits, (0, 0, 0, 1))


def compact_labels(batch: dict[str, Any], microbatch: Microbatch) -> dict[str, Any]:
    """Return the batch with its targets in one row of labels, to match the sparse logits."""
    labels, shift = batch["labels"], int(microbatch.shifts)
    index = _head_index(microbatch).to(labels.device, non_blocking=True)
    if microbatch.num_targets:
        targets = labels.flatten()[index + shift]
    else:
        targets = labels.new_full((1,), IGNORE_INDEX)
    return {
        **batch,
        "labels": F.pad(targets, (shift, 0), value=IGNORE_INDEX)[None],
        LOGIT_ROWS: F.pad(index // labels.shape[1], (0, shift))[None],
    }


def scored_logits(outputs: Any, microbatch: Microbatch, *, is_sparse: bool) -> Tensor:
    """Return the (targets, vocabulary) logits that predict the microbatch's targets."""
    logits = find_logits(outputs)
    if is_sparse:
        return logits[0, : microbatch.num_targets]
    if logits.shape[:2] != microbatch.weights.shape:
        raise MaskingError(
            f"logits has shape {tuple(logits.shape)} but labels has "
            f"{tuple(microbatch.weights.shape)}; return unshifted logits, one row per label"
        )
    index = microbatch.logit_index.to(logits.device, non_blocking=True)
    return logits.flatten(0, 1).index_select(0, index)


def _head_index(microbatch: Microbatch) -> Tensor:
    return microbatch.logit_index if microbatch.num_targets else torch.zeros(1, dtype=torch.long)
