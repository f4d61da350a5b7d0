"""Run a model's own loss on one row, to find its shift and whether it is the cross-entropy."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from composer_masking.batches import Batch
from composer_masking.config import IGNORE_INDEX
from composer_masking.models.facts import ModelFacts


@dataclass(frozen=True)
class MeasuredLoss:
    """What running a model on one row has shown about its own loss."""

    #: How many leading labels go unscored: 0, 1, or 2 for two or more. None if it cannot tell.
    shift: int | None = None
    adds_router_loss: bool = False
    #: Whether, router aside, the loss was something else than the cross-entropy of the logits.
    differs_from_cross_entropy: bool = field(default=False, compare=False)
    #: Whether it came with the logits, which a fused kernel does without.
    has_logits: bool = False


def measure_loss(facts: ModelFacts, forward: Callable[[Batch], Any], row: Batch) -> MeasuredLoss:
    """Find which labels the model's own loss scores, by running ``forward`` on one row.

    A mean over no labels is NaN, or 0 where the model guards it. So a label is scored exactly if
    it turns that into a number when it stands alone. Every rank runs the model equally often.
    """
    inputs = {
        key: torch.ones_like(value) if key.endswith("attention_mask") else value
        for key, value in row.items()
        if key != "position_ids" and value is not None
    }
    labels, router = row["labels"], facts.router_coefficient
    label = labels.max().clamp(min=1)
    if facts.has_decoder and "decoder_inputs_embeds" not in inputs:
        # The model would derive these from the labels, and some cannot from none.
        inputs["decoder_input_ids"] = label.expand_as(labels).contiguous()

    def run(columns: slice, router_coefficient: float = 0.0) -> tuple[Tensor, Tensor | None]:
        only = torch.full_like(labels, IGNORE_INDEX)
        only[:, columns] = label
        if router is not None:
            setattr(*router, router_coefficient)
        outputs = forward({**inputs, "labels": only})
        if isinstance(outputs, Mapping):
            return outputs["loss"], outputs.get("logits")
        return outputs[0], outputs[1] if len(outputs) > 1 else None

    coefficient = getattr(*router) if router else None
    try:
        loss, logits = run(slice(None))
        per_position = _cross_entropies(logits, label, labels.shape)
        del logits
        empty, *alone = (float(run(slice(*ends))[0]) for ends in [(0, 0), (0, 1), (1, 2)])
        adds_router_loss = router is not None and math.isnan(run(slice(None), math.nan)[0])
    finally:
        if router is not None:
            setattr(*router, coefficient)
    whole = float(loss)
    is_scored = [math.isfinite(value) and value != empty for value in alone]
    scores_only_labels = math.isnan(empty) or empty == 0
    if not (scores_only_labels and math.isfinite(whole) and whole != empty):
        return MeasuredLoss(None, adds_router_loss)
    shift = [*is_scored, True].index(True)
    if per_position is None:
        return MeasuredLoss(shift, adds_router_loss)
    gap = abs(whole - float(per_position[: len(per_position) - shift].mean()))
    rounding = max(1e-5, 2 * torch.finfo(loss.dtype).eps) * (1 + abs(whole))
    return MeasuredLoss(shift, adds_router_loss, gap > rounding, has_logits=True)


def _cross_entropies(logits: Any, label: Tensor, shape: torch.Size) -> Tensor | None:
    """Return each position's cross-entropy for one label, or None if the logits do not fit."""
    if not isinstance(logits, Tensor) or logits.shape[:-1] != shape or label >= logits.shape[-1]:
        return None
    return logits[0].float().logsumexp(1) - logits[0, :, int(label)]
