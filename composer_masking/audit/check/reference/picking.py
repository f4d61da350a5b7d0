"""The reference's own way to take a batch apart."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from composer_masking.batches import by_name, with_values
from composer_masking.masks import document_starts, real_positions


def pick_rows(batch: Any, rows: list[int], num_rows: int) -> Any:
    def pick(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [value[row] for row in rows] if len(value) == num_rows else value
        return value[rows] if getattr(value, "shape", ())[:1] == (num_rows,) else value

    return _on_each_column(batch, pick)


def without_trailing_padding(row: Any) -> Any:
    """Return a causal model's batch of one row, cut after its last real token."""
    real = row.get("attention_mask") if isinstance(row, Mapping) else None
    if real is None or not real.any():
        return row
    end = int(real[0].nonzero().max()) + 1

    def shorten(value: Any) -> Any:
        is_per_position = torch.is_tensor(value) and value.shape[:2] == real.shape
        return value[:, :end] if is_per_position else value

    return _on_each_column(row, shorten)


def one_document_to_a_row(batch: Any, declared: Any) -> Any:
    """Return what ``isolate_documents`` promises to train on. Each row keeps the batch's width."""
    named = by_name(batch, declared.target_key)
    marks = [key for key in ("sequence_id", "position_ids") if named.get(key) is not None]
    if not (declared.isolate_documents and marks):
        return batch
    shape = named["labels"].shape
    real = real_positions(named, "attention_mask", named["labels"])
    documents: list[tuple[int, Tensor]] = []
    for row in range(shape[0]):
        columns = real[row].nonzero()[:, 0]
        row_marks = {key: named[key].expand(shape)[row, columns][None] for key in marks}
        numbers = document_starts({"labels": columns[None], **row_marks})[0].cumsum(0)
        documents += [(row, columns[numbers == number]) for number in numbers.unique()]
    documents = documents or [(0, real[0].nonzero()[:, 0])]

    def gather(value: Any, fill: int = 0) -> Any:
        if not torch.is_tensor(value) or value.shape[1:2] != shape[1:]:
            return value
        value = value.expand(len(documents), *value.shape[1:])
        result = torch.full_like(value, fill)
        for at, (_, columns) in enumerate(documents):
            result[at, : len(columns)] = value[at, columns]
        return result

    rows = pick_rows(batch, [row for row, _ in documents], shape[0])
    is_token = gather(torch.ones(1, shape[1], dtype=torch.long, device=real.device))
    fresh = {"sequence_id": is_token - 1, "position_ids": torch.ones_like(is_token).cumsum(1) - 1}
    values = {key: fresh[key] for key in marks} | {"attention_mask": is_token}
    values["labels"] = gather(by_name(rows, declared.target_key)["labels"], declared.ignore_index)
    return with_values(_on_each_column(rows, gather), values, declared.target_key)


def as_columns(values: Tensor) -> Tensor:
    """Return the values as (rows, positions). A classifier's labels make one column."""
    return values.reshape(len(values), -1)


def _on_each_column(batch: Any, change: Callable[[Any], Any]) -> Any:
    if not isinstance(batch, Mapping):
        return tuple(map(change, batch))
    return {
        key: _on_each_column(value, change) if isinstance(value, Mapping) else change(value)
        for key, value in batch.items()
    }
