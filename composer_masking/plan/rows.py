"""Take rows out of a batch, whatever else it carries."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from composer_masking.batches import like
from composer_masking.errors import MaskingError

ENCODER_KEYS = frozenset(
    "input_ids inputs_embeds attention_mask token_type_ids position_ids sequence_id".split()
)


def side_of(key: Any) -> int:
    """Which of a batch's widths the key has: the inputs', or the last, which is the labels'."""
    return 0 if key in ENCODER_KEYS else -1


def is_per_position(value: Any, width: int) -> bool:
    return isinstance(value, Tensor) and value.ndim >= 2 and value.shape[1] == width


def map_columns(batch: Any, change: Callable[[Any, Any], Any]) -> Any:
    """Return a batch of the same form, with ``change(key, value)`` in place of each value."""
    if isinstance(batch, Mapping):
        return {key: change(key, value) for key, value in batch.items()}
    if not isinstance(batch, tuple | list):
        raise MaskingError(
            f"the batch is a {type(batch).__name__}, whose rows cannot be taken apart; have the "
            "collator return a mapping or a tuple"
        )
    return like(batch, [change(index, value) for index, value in enumerate(batch)])


def take_rows(batch: Any, rows: Sequence[int], num_rows: int) -> Any:
    """Copy ``rows`` of every per-row value. Scalars and one-row tensors are shared by all rows."""
    index = torch.tensor(rows)

    def take(key: Any, value: Any) -> Any:
        is_array = isinstance(value, Tensor | np.ndarray) and value.ndim > 0
        if isinstance(value, Mapping):
            return map_columns(value, take)
        if not (is_array or isinstance(value, list | tuple)):
            return value
        if len(value) == num_rows and not is_array:
            return like(value, [value[row] for row in rows])
        if len(value) == num_rows:
            return value[index if isinstance(value, Tensor) else list(rows)]
        if is_array and len(value) == 1:
            return value
        name = key if isinstance(key, str) else f"item {key} of the batch"
        raise MaskingError(
            f"{name} has {len(value)} entries but labels has {num_rows} rows; give one per row"
        )

    return map_columns(batch, take)
