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
from composer_masking.heads.base import (
    ChunkedPredictions,
    Head,
    HeadOutput,
    LossSpec,
    Predictions,
    ScoredLogits,
    TargetScores,
    find_logits,
    log_softmax,
    logprobs_of,
)
from composer_masking.loss import weighted_sum
from composer_masking.metrics import LOGIT_ROWS
from composer_masking.plan.layout import Microbatch


def with_gathered_labels(batch: Any, microbatch: Microbatch) -> Any:
    targets, size = microbatch.targets, microbatch.gathered_positions
    assert size is not None
    labels = F.pad(targets.labels, (targets.offset, size - len(targets)), value=IGNORE_INDEX)
    rows = F.pad(targets.rows, (0, size - len(targets) + targets.offset))
    device = batch["labels"].device
    return {
        **batch,
        "labels": labels[None].to(device, non_blocking=True),
        LOGIT_ROWS: rows[None].to(device, non_blocking=True),
    }


def gathered_index(microbatch: Microbatch) -> Tensor:
    """Return the position that predicts each of those labels."""
    targets = microbatch.targets
    assert microbatch.gathered_positions is not None
    return F.pad(targets.positions, (0, microbatch.gathered_positions - len(targets)))


class SparseHead(Head):
    """Gathers the positions that predict a target just before the model's own LM head."""

    _index: Tensor | None = None
    _size = _offset = 0

    def with_labels(self, batch: Any, microbatch: Microbatch) -> Any:
        return with_gathered_labels(batch, microbatch)

    @contextmanager
    def running(self, microbatch: Microbatch, device: torch.device) -> Iterator[None]:
        index, self._offset = self._gathered(microbatch)
        self._index, self._size = index.to(device, non_blocking=True), len(index)
        self._handles = self._handles or [
            self._driver.output_embedding.register_forward_pre_hook(self._gather),
            self._driver.output_embedding.register_forward_hook(self._add_unscored_position),
        ]
        try:
            yield
        finally:
            self._index = None
            if not self._keep_hooks:
                self.remove_hooks()

    def read(self, outputs: Any, microbatch: Microbatch, spec: LossSpec) -> HeadOutput:
        logits = self._logits(outputs)
        return Predictions(
            logits, logits.shape[:2], torch.arange(len(microbatch.targets)), microbatch
        )

    def _gathered(self, microbatch: Microbatch) -> tuple[Tensor, int]:
        """Return the positions for the head, and how many unscored ones follow their logits."""
        return gathered_index(microbatch), microbatch.targets.offset

    def _logits(self, outputs: Any) -> Tensor:
        logits = find_logits(outputs)
        if logits.shape[:2] != (1, self._size + self._offset):
            raise MaskingError(
                "the model did not compute its logits with its output embedding",
                "turn sparse_logits off",
            )
        return logits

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


class MergedHead(SparseHead):
    """Gathers a position once, however many examples share it. The model then gets no labels."""

    passes_labels = False

    def read(self, outputs: Any, microbatch: Microbatch, spec: LossSpec) -> HeadOutput:
        targets, device = microbatch.targets, find_logits(outputs).device
        positions, which = targets.positions.unique(return_inverse=True)
        any_target = torch.empty_like(positions).scatter_(0, which, torch.arange(len(targets)))
        logits = self._logits(outputs)[0, : len(positions)]
        which, labels = (
            each.to(device, non_blocking=True) for each in (which, targets.labels.long())
        )
        logs = log_softmax(logits, 1)
        losses = [-logs[which, labels]]
        losses += [spec.teacher_loss(logits, any_target)[which]] if spec.teacher_loss else []
        shares = targets.weights / targets.weights.sum()
        logprobs, entropies = -losses[0], torch.zeros_like(losses[0])
        if spec.own_coefficient is None:
            logprobs, entropies = logprobs_of(logits, labels, spec, rows=which)
        elif spec.wants_entropies:
            entropies = torch.special.entr(logs.detach().exp()).sum(1)[which]

        def make_logits() -> Tensor:
            padding = len(gathered_index(microbatch)) - len(targets) + targets.offset
            return F.pad(logits[which], (0, 0, 0, padding))[None]

        scores = TargetScores(microbatch, losses[0].detach(), logits.argmax(1)[which] == labels)
        means = [weighted_sum(values, shares) for values in losses]
        return ChunkedPredictions(means, scores, entropies, logprobs, make_logits)

    def scored_logits(self, outputs: Any, microbatch: Microbatch) -> ScoredLogits:
        logits = self._logits(outputs)[0]
        _, which = microbatch.targets.positions.unique(return_inverse=True)
        return lambda index: logits[which[index].to(logits.device, non_blocking=True)]

    def _gathered(self, microbatch: Microbatch) -> tuple[Tensor, int]:
        positions = microbatch.targets.positions.unique()
        assert microbatch.merged_positions is not None
        return F.pad(positions, (0, microbatch.merged_positions - len(positions))), 0
