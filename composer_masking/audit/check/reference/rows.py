"""The reference's own way to take a batch apart."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor


def pick_rows(batch: Any, rows: list[int], num_rows: int) -> Any:
    def pick(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [value[row] for row in rows] if len(value) == num_rows else value
        return value[rows] if getattr(value, "shape", ())[:1] == (num_rows,) else value

    return _on_each_column(batch, pick)


def without_trailing_padding(row: Any) -> Any:
    """For a causal model's batch of one row."""
    real = row.get("attention_mask") if isinstance(row, Mapping) else None
    if real is None or not real.any():
        return row
    end = int(real[0].nonzero().max()) + 1

    def shorten(value: Any) -> Any:
        is_per_position = torch.is_tensor(value) and value.shape[:2] == real.shape
        return value[:, :end] if is_per_position else value

    return _on_each_column(row, shorten)


def as_columns(values: Tensor) -> Tensor:
    """(rows, positions), where a classifier's one label per row makes one column."""
    return values.reshape(len(values), -1)


def _on_each_column(batch: Any, change: Callable[[Any], Any]) -> Any:
    if not isinstance(batch, Mapping):
        return tuple(map(change, batch))
    return {
        key: _on_each_column(value, change) if isinstance(value, Mapping) else change(value)
        for key, value in batch.items()
    }
