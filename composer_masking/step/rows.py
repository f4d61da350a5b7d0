"""Take rows and columns out of a batch, whatever else it carries."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from composer_masking.errors import MaskingError
from composer_masking.masks import Batch

ENCODER_KEYS = frozenset(
    (
        "input_ids",
        "inputs_embeds",
        "attention_mask",
        "token_type_ids",
        "position_ids",
        "sequence_id",
    )
)


def take_rows(batch: Batch, rows: Sequence[int], num_rows: int) -> dict[str, Any]:
    """Copy ``rows`` of every per-row value. Scalars and one-row tensors are shared by all rows."""
    index = torch.tensor(rows)
    taken: dict[str, Any] = {}
    for key, value in batch.items():
        is_array = isinstance(value, Tensor | np.ndarray) and value.ndim > 0
        if isinstance(value, Mapping):
            taken[key] = take_rows(value, rows, num_rows)
        elif not (is_array or isinstance(value, list | tuple)):
            taken[key] = value
        elif len(value) == num_rows and isinstance(value, list | tuple):
            taken[key] = (tuple if isinstance(value, tuple) else list)(value[row] for row in rows)
        elif len(value) == num_rows:
            taken[key] = value[index if isinstance(value, Tensor) else list(rows)]
        elif is_array and len(value) == 1:
            taken[key] = value
        else:
            raise MaskingError(
                f"{key} has {len(value)} entries but labels has {num_rows} rows; give one per row"
            )
    return taken


def crop(value: Any, full_width: int, width: int, starts: Tensor | None = None) -> Any:
    """Keep ``width`` columns of a per-position tensor, from each row's start or from column 0."""
    if isinstance(value, Mapping):
        return {key: crop(inner, full_width, width, starts) for key, inner in value.items()}
    if not isinstance(value, Tensor) or value.ndim < 2 or value.shape[1] != full_width:
        return value
    if starts is None:
        return value[:, :width].contiguous()
    rows = torch.arange(len(starts))[:, None]
    return value.expand(len(starts), *value.shape[1:])[rows, starts[:, None] + torch.arange(width)]
