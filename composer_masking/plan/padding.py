"""Make a batch of examples that are lists of tokens."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from composer_masking.masks import IGNORE_INDEX


def pad_rows(
    rows: Sequence[Sequence[float]],
    value: float,
    *,
    side: str = "right",
    dtype: torch.dtype = torch.long,
) -> Tensor:
    tensors = [torch.tensor(row, dtype=dtype) for row in rows]
    return nn.utils.rnn.pad_sequence(tensors, True, value, padding_side=side)


def pad_examples(
    examples: Sequence[Mapping[str, Any]],
    row_weights: Sequence[float],
    *,
    pad_token: int,
    has_decoder: bool,
    multiple: int = 1,
) -> dict[str, Tensor]:
    """Each has ``input_ids``, ``labels`` and ``weights``. The keys are those of `finetuning`.

    Padding goes on the right, where it moves no position whatever else is in the batch.
    """

    def padded(rows: list[Any], value: int, dtype: torch.dtype = torch.long) -> Tensor:
        tensor = pad_rows(rows, value, dtype=dtype)
        width = math.ceil(tensor.shape[1] / multiple) * multiple
        return F.pad(tensor, (0, width - tensor.shape[1]), value=value)

    def real(rows: list[Any], like: Tensor) -> Tensor:
        return torch.arange(like.shape[1]) < torch.tensor([len(row) for row in rows])[:, None]

    inputs, labels, weights = (
        [example[key] for example in examples] for key in ("input_ids", "labels", "weights")
    )
    input_ids, given = padded(inputs, pad_token), padded(labels, IGNORE_INDEX)
    loss_mask = padded(weights, 0, torch.float32) * torch.tensor(row_weights)[:, None]
    loss_mask[given == IGNORE_INDEX] = 0
    batch = {
        "input_ids": input_ids,
        "attention_mask": real(inputs, input_ids).long(),
        "labels": given.masked_fill(loss_mask == 0, IGNORE_INDEX),
        "loss_mask": loss_mask,
    }
    if not has_decoder:
        return {**batch, "sequence_id": batch["attention_mask"] - 1}
    shifted = F.pad(given[:, :-1], (1, 0), value=pad_token)
    return {
        **batch,
        "decoder_input_ids": shifted.masked_fill(shifted == IGNORE_INDEX, pad_token),
        "decoder_attention_mask": real(labels, given),
    }
