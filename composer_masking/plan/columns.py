"""Take, join and pad the rows of a batch, whatever else it carries."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from composer_masking.batches import like
from composer_masking.config import IGNORE_INDEX
from composer_masking.errors import MaskingError

ENCODER_KEYS = frozenset(
    "input_ids inputs_embeds attention_mask token_type_ids position_ids sequence_id".split()
)
# Some rows of a batch, and the batch's widths: the inputs', then any decoder's.
RowBlock = tuple[Mapping[str, Any], Sequence[int]]


def side_of(key: Any) -> int:
    """Return the index of a key's width: 0 for the inputs', and -1 for the labels'."""
    return 0 if key in ENCODER_KEYS else -1


def is_per_position(value: Any, width: int) -> bool:
    return isinstance(value, Tensor) and value.ndim >= 2 and value.shape[1] == width


def map_columns(batch: Any, change: Callable[[Any, Any], Any]) -> Any:
    """Return a batch of the same form, with ``change(key, value)`` in place of each value."""
    if isinstance(batch, Mapping):
        return {key: change(key, value) for key, value in batch.items()}
    if not isinstance(batch, tuple | list):
        raise MaskingError(
            f"the batch is a {type(batch).__name__}, whose rows cannot be taken apart",
            "have the collator return a mapping or a tuple",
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
            f"{name} has {len(value)} entries but labels has {num_rows} rows", "give one per row"
        )

    return map_columns(batch, take)


def take_windows(batch: Any, rows: Sequence[int], columns: Tensor, shape: Sequence[int]) -> Any:
    """Copy ``rows`` of a batch. Row i keeps the positions ``columns[i]`` of each value."""
    (num_rows, width), index = shape, torch.tensor(rows)[:, None]

    def take(key: Any, value: Any) -> Any:
        if isinstance(value, Mapping):
            return map_columns(value, take)
        if is_per_position(value, width) and len(value) in (1, num_rows):
            return value.expand(num_rows, *value.shape[1:])[index, columns]
        return take_rows({key: value}, rows, num_rows)[key]

    return map_columns(batch, take)


def signature_of(batch: Mapping[str, Any], widths: Sequence[int], num_rows: int) -> str:
    """Return a batch's keys, types and shared values. Batches with equal ones can be joined."""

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


def join(parts: Sequence[RowBlock], ignore_index: int) -> dict[str, Any]:
    """Join blocks of rows that have one signature. Narrower ones are padded on the right."""
    num_rows = [len(batch["labels"]) for batch, _ in parts]
    fills = {"labels": ignore_index, "sequence_id": -1}

    def join_values(values: list[Any], widths: list[int], fill: int) -> Any:
        first = values[0]
        if isinstance(first, Mapping):
            return {key: join_values([value[key] for value in values], widths, 0) for key in first}
        if isinstance(first, list | tuple):
            return like(first, [item for value in values for item in value])
        if is_per_position(first, widths[0]):
            joined = first.new_full((sum(num_rows), max(widths), *first.shape[2:]), fill)
            for rows, value, width in zip(joined.split(num_rows), values, widths, strict=True):
                rows[:, :width] = value
            return joined
        is_array = isinstance(first, Tensor | np.ndarray)
        if not is_array or [value.shape[:1] for value in values] != [(n,) for n in num_rows]:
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


def pad_rows(
    rows: Sequence[Sequence[float]],
    value: float,
    *,
    side: str = "right",
    dtype: torch.dtype = torch.long,
) -> Tensor:
    tensors = [torch.tensor(row, dtype=dtype) for row in rows]
    return nn.utils.rnn.pad_sequence(tensors, True, value, padding_side=side)


def collate_completions(
    prompts: Sequence[Sequence[int]],
    completions: Sequence[Sequence[int]],
    *,
    is_encoder_decoder: bool = False,
) -> dict[str, Tensor]:
    """Make a right-padded batch whose targets are the completions' tokens.

    >>> collate_completions([[5, 6], [7]], [[8], [9]])["labels"]
    tensor([[-100, -100,    8],
            [-100,    9, -100]])
    """
    pairs = list(zip(prompts, completions, strict=True))
    if is_encoder_decoder:
        inputs, labels = list(prompts), list(completions)
    else:
        inputs = [[*prompt, *completion] for prompt, completion in pairs]
        labels = [[*[IGNORE_INDEX] * len(prompt), *completion] for prompt, completion in pairs]
    return {
        "input_ids": pad_rows(inputs, 0),
        "attention_mask": pad_rows([[1] * len(row) for row in inputs], 0),
        "labels": pad_rows(labels, IGNORE_INDEX),
    }


def pad_examples(
    examples: Sequence[Mapping[str, Any]],
    row_weights: Sequence[float],
    *,
    pad_token: int,
    has_decoder: bool,
    multiple: int = 1,
) -> dict[str, Tensor]:
    """Pad examples of ``input_ids``, ``labels`` and ``weights`` into a batch like `finetuning`'s.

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
    input_ids, all_labels = padded(inputs, pad_token), padded(labels, IGNORE_INDEX)
    loss_mask = padded(weights, 0, torch.float32) * torch.tensor(row_weights)[:, None]
    loss_mask[all_labels == IGNORE_INDEX] = 0
    batch = {
        "input_ids": input_ids,
        "attention_mask": real(inputs, input_ids).long(),
        "labels": all_labels.masked_fill(loss_mask == 0, IGNORE_INDEX),
        "loss_mask": loss_mask,
    }
    if not has_decoder:
        return {**batch, "sequence_id": batch["attention_mask"] - 1}
    shifted = F.pad(all_labels[:, :-1], (1, 0), value=pad_token)
    return {
        **batch,
        "decoder_input_ids": shifted.masked_fill(shifted == IGNORE_INDEX, pad_token),
        "decoder_attention_mask": real(labels, all_labels),
    }


def width_of(batch: Any) -> int:
    """Return the most columns that any of a batch's tensors has."""
    return max((each.shape[1] for each in tensors_in(batch) if each.ndim > 1), default=1)


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for inner in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(inner)
    elif hasattr(value, "__dataclass_fields__"):
        yield from tensors_in(vars(value))
