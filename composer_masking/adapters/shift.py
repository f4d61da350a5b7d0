"""Measure which labels a Hugging Face model's own loss scores.

A mean over no labels is NaN, or 0 where the model guards it. So a label is scored exactly if it
turns that into a number when it stands alone, and no two losses need to be compared.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from composer_masking.adapters.transformer import Transformer
from composer_masking.batches import Batch
from composer_masking.masks import IGNORE_INDEX


@dataclass(frozen=True)
class MeasuredLoss:
    #: How many leading labels go unscored: 0, 1, or 2 for two or more. None if it cannot tell.
    shift: int | None = None
    adds_router_loss: bool = False


def measure_loss(
    transformer: Transformer, forward: Callable[[Batch], Any], row: Batch
) -> MeasuredLoss:
    """Run ``forward`` on one row, equally often on every rank."""
    inputs = {
        key: torch.ones_like(value) if key.endswith("attention_mask") else value
        for key, value in row.items()
        if key != "position_ids" and value is not None
    }
    labels, name = row["labels"], transformer.router_coefficient_name
    label = labels.max().clamp(min=1)
    if transformer.has_decoder and "decoder_inputs_embeds" not in inputs:
        # The model would derive these from the labels, and some cannot from none.
        inputs["decoder_input_ids"] = label.expand_as(labels).contiguous()

    def loss_of(columns: slice, router_coefficient: float = 0.0) -> float:
        only = torch.full_like(labels, IGNORE_INDEX)
        only[:, columns] = label
        if name is not None:
            setattr(transformer.module, name, router_coefficient)
        outputs = forward({**inputs, "labels": only})
        return float(outputs["loss"] if isinstance(outputs, Mapping) else outputs[0])

    coefficient = getattr(transformer.module, name) if name else None
    try:
        spans = [(None, None), (0, 0), (0, 1), (1, 2)]
        whole, empty, *alone = (loss_of(slice(*ends)) for ends in spans)
        adds_router_loss = name is not None and math.isnan(loss_of(slice(None), math.nan))
    finally:
        if name is not None:
            setattr(transformer.module, name, coefficient)
    is_scored = [math.isfinite(loss) and loss != empty for loss in alone]
    scores_only_labels = math.isnan(empty) or empty == 0
    if not (scores_only_labels and math.isfinite(whole) and whole != empty):
        return MeasuredLoss(None, adds_router_loss)
    return MeasuredLoss([*is_scored, True].index(True), adds_router_loss)
