"""Join rows that came from several ranks into one batch."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from composer_masking.batches import like
from composer_masking.plan.rows import is_per_position, side_of

# Some rows of a batch, and the batch's widths: the inputs', then any decoder's.
Part = tuple[Mapping[str, Any], Sequence[int]]


def form_of(batch: Mapping[str, Any], widths: Sequence[int], num_rows: int) -> str:
    """Batches can be joined if this is the same for all. It holds what their rows share."""

    def describe(value: Any, width: int) -> Any:
        if isinstance(value, Mapping):
            return {key: describe(inner, width) for key, inner in value.items()}
        if is_per_position(value, width):
            return "per position", value.dtype, value.shape[2:]
        if isinstance(value, Tensor | np.ndarray):
            is_per_row = value.shape[:1] == (num_rows,)
            return (value.dtype, value.shape[1:]) if is_per_row else value.tolist()
        return type(value) if isinstance(value, list | tuple) else value

    form = {key: describe(value, widths[side_of(key)]) for key, value in sorted(batch.items())}
    # Without a mask, the model could not tell the padding that joining adds.
    return repr((form, None if batch.get("attention_mask") is not None else widths[0]))


def join(parts: Sequence[Part], ignore_index: int) -> dict[str, Any]:
    """The parts have one form. Narrower ones are padded on the right."""
    num_rows = [len(batch["labels"]) for batch, _ in parts]
    fills = {"labels": ignore_index, "sequence_id": -1}

    def join_values(values: list[Any], widths: list[int], fill: int) -> Any:
        first = values[0]
        if isinstance(first, Mapping):
            return {key: join_values([each[key] for each in values], widths, 0) for key in first}
        if isinstance(first, list | tuple):
            return like(first, [item for each in values for item in each])
        if is_per_position(first, widths[0]):
            joined = first.new_full((sum(num_rows), max(widths), *first.shape[2:]), fill)
            for rows, value, width in zip(joined.split(num_rows), values, widths, strict=True):
                rows[:, :width] = value
            return joined
        is_array = isinstance(first, Tensor | np.ndarray)
        if not is_array or [each.shape[:1] for each in values] != [(n,) for n in num_rows]:
            return first
        return torch.cat(values) if isinstance(first, Tensor) else np.concatenate(values)

    return {
        key: join_values(
            [batch[key] for batch, _ in parts],
            [widths[side_of(key)] for _, widths in parts],
            fills.get(key, 0),
        )
        for key in parts[0][0]
    }
