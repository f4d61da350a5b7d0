"""Keep the documents of a packed row from attending to each other."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from composer_masking.batches import Batch, TargetKey, by_name, with_values
from composer_masking.errors import MaskingError
from composer_masking.masks import MaskRule, document_starts, has_row_labels, real_positions
from composer_masking.plan.columns import is_per_position, map_columns, take_rows

DOCUMENT_KEYS = ("sequence_id", "position_ids")
KERNEL_KEYS = ("seq_idx", "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")


def marks_documents(named: Batch) -> bool:
    return any(named.get(key) is not None for key in DOCUMENT_KEYS)


def has_packed_rows(named: Batch) -> bool:
    return marks_documents(named) and bool((first_tokens(named).sum(1) > 1).any())


def position_jumps(named: Batch) -> Tensor:
    """Mark each real token whose position does not follow that of a real token just before it."""
    real = real_positions(named, "attention_mask", named["labels"])
    jumps = torch.zeros_like(real)
    if (positions := named.get("position_ids")) is not None:
        jumps[:, 1:] = (positions.diff() != 1) & real[:, 1:] & real[:, :-1]
    return jumps


def first_tokens(named: Batch) -> torch.Tensor:
    """Mark the first real token of each document."""
    real = real_positions(named, "attention_mask", named["labels"])
    return document_starts(named) | (real & (real.cumsum(1) == 1))


def without_restated_documents(batch: Batch) -> dict[str, Any]:
    """Drop the kernels' document keys, if ``position_ids`` already says the same.

    Those keys count through all rows, so the rows then become one, as the kernels would run them.
    """
    positions = batch.get("position_ids")
    keys = (key for key in KERNEL_KEYS if batch.get(key) is not None)
    stated = {key: torch.as_tensor(batch[key]) for key in keys}
    if not (stated and isinstance(positions, Tensor) and positions.ndim == 2):
        return dict(batch)
    starts = (positions == 0).flatten().cpu()
    bounds = [*starts.nonzero()[:, 0].tolist(), len(starts)]
    longest = int(torch.tensor([0, *bounds]).diff().max())
    restated = {
        "seq_idx": (starts.cumsum(0) - 1).view(positions.shape).tolist(),
        **dict.fromkeys(["cu_seq_lens_q", "cu_seq_lens_k"], bounds),
        **dict.fromkeys(["max_length_q", "max_length_k"], longest),
    }
    # TRL pads the bounds with empty documents.
    stated |= {key: value.unique_consecutive() for key, value in stated.items() if value.ndim == 1}
    if any(value.tolist() != restated[key] for key, value in stated.items()):
        return dict(batch)
    rows = {key: value for key, value in batch.items() if key not in KERNEL_KEYS}
    if len(positions) == 1:
        return rows
    is_alike = all(getattr(value, "shape", None) == positions.shape for value in rows.values())
    if not is_alike or positions[:, 0].any() or (rows["labels"][:, 0] >= 0).any():
        return dict(batch)
    return {key: value.reshape(1, -1) for key, value in rows.items()}


def unpack(batch: Any, rule: MaskRule, target_key: TargetKey, *, keeps_width: bool = True) -> Any:
    """Return the batch with one document to a row, padded on the right and numbered from 0."""
    named = by_name(batch, target_key)
    if not (isinstance(batch, Mapping) and marks_documents(named)):
        return batch
    if rule.has_decoder(named) or has_row_labels(named):
        raise MaskingError(
            "isolate_documents needs one label for each input position, which a seq2seq model or a "
            "classifier does not have",
            "leave it out, and give one example to a row",
        )
    labels = named["labels"]
    (num_rows, width), device = labels.shape, labels.device
    real, starts = real_positions(named, "attention_mask", labels), first_tokens(named)
    starts[:, 0] |= ~real.any(1)  # A row of padding alone stays a row.
    rows = starts.nonzero()[:, 0]
    document = (starts.flatten().cumsum(0) - 1).view_as(real)[real]
    lengths = torch.bincount(document, minlength=len(rows))
    columns = torch.arange(width if keeps_width else max(int(lengths.max()), 1), device=device)
    is_token = columns < lengths[:, None]
    sources = torch.zeros_like(is_token, dtype=torch.long)
    sources[is_token] = real.nonzero()[:, 1]

    def move(key: Any, value: Any) -> Any:
        if isinstance(value, Mapping):
            return map_columns(value, move)
        if not is_per_position(value, width):
            return value
        moved = value.expand(len(rows), *value.shape[1:])[torch.arange(len(rows))[:, None], sources]
        moved[~is_token] = 0
        return moved

    unpacked = map_columns(take_rows(batch, rows.tolist(), num_rows), move)
    values = {
        "labels": by_name(unpacked, target_key)["labels"].masked_fill(~is_token, rule.ignore_index),
        "attention_mask": unpacked.get("attention_mask", is_token.long()),
        "sequence_id": is_token.long() - 1,
        "position_ids": columns.repeat(len(rows), 1),
    }
    absent = {key for key in DOCUMENT_KEYS if named.get(key) is None}
    return with_values(unpacked, {key: values[key] for key in values.keys() - absent}, target_key)


def keep_documents_apart(
    batch: Batch, *, unsupported_reason: str | None, needs_one_row: bool
) -> Batch:
    """Return the values to replace, so that flash attention 2 does not depend on the cut.

    Transformers keeps documents apart, by restarts of ``position_ids``, only in a microbatch with
    no padding. With the padding presented as documents of one token, it always does.
    ``unsupported_reason`` says why the padding must stay masked, if it must. ``needs_one_row`` is
    for the later releases, which look for documents only in a microbatch of one row.
    """
    positions = batch.get("position_ids")
    if not isinstance(positions, Tensor) or positions.ndim != 2:
        return {}
    positions = positions.expand(len(batch["labels"]), -1)
    real = real_positions(batch, "attention_mask", positions, "position_ids")
    steps, follows_a_token = positions.diff(dim=1), real[:, 1:] & real[:, :-1]
    restarts = (steps <= 0) & follows_a_token
    if not restarts.any():
        return {}

    if needs_one_row and len(positions) > 1:
        raise _depends_on_the_cut(
            "this Transformers finds them only in a batch of one row",
            "pack a batch into one row, set isolate_documents",
        )
    if (real[:, 1:] & ~real[:, :-1]).any():
        raise _depends_on_the_cut("a row is not padded on the right", "pad on the right")
    if positions[:, 0][real[:, 0]].any() or positions[:, 1:][restarts].any():
        raise _depends_on_the_cut("a document does not start at 0", "number each one from 0")
    if (restarts.any(1) & ~((steps < 0) & follows_a_token).any(1)).any():
        raise _depends_on_the_cut(
            "a row's position_ids never fall, as its first documents have one token each",
            "leave out documents of one token",
        )
    if real.all():
        return {"position_ids": positions.contiguous()}
    if unsupported_reason is not None:
        raise _depends_on_the_cut(unsupported_reason, "pack the rows without padding")
    return {
        "attention_mask": torch.ones_like(batch["attention_mask"]),
        "position_ids": positions * real,
    }


def _depends_on_the_cut(problem: str, cure: str) -> MaskingError:
    return MaskingError(
        "flash attention would keep packed documents apart in some microbatches and not in others, "
        f"because {problem}",
        f"{cure}, or use another attn_implementation",
    )
