"""The rows that a trainer's loss runs its models on, and the shorter batch that it gets for them.

A loss that reads only its targets is given rows without their prompts, so that its head has less to
do. One *ticket* column takes each prompt's place. Its token is the row's number, by which the
body's stand-in knows the row. Its mask is the number of tokens left out, so that counts stay right.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from composer_masking.batches import Batch
from composer_masking.config import IGNORE_INDEX
from composer_masking.engine.slots import SLOT
from composer_masking.hosts.transformers.losses import Reads
from composer_masking.plan.columns import take_rows
from composer_masking.plan.documents import KERNEL_KEYS

#: The inputs that say which row a body is called on.
ROW_KEYS = ("input_ids", "attention_mask", "position_ids")
# These restate others, wherever a batch may run on the engine.
_RESTATED = {"token_type_ids", "mm_token_type_ids", *KERNEL_KEYS}
# KTO's baseline has rows of its own.
_PREFIXES = ("", "KL_")
_EXCERPT_PROMPT = 6


@dataclass(frozen=True)
class BodyRows:
    """Rows whose hidden states a loss reads. The states are numbered from 1."""

    #: For the engine. A target follows each such position, and its ``SLOT`` is the state's number.
    mapping: Batch
    #: For each row as the body is called on it, the number of each column's state, or 0.
    places: dict[bytes, Tensor]


@dataclass(frozen=True)
class LossBatch:
    """The batch that a loss is given, and each kind of its rows. The first kind is trained on."""

    batch: Batch
    rows: list[BodyRows]
    is_short: bool


def labelled(batch: Batch) -> list[dict[str, Tensor]]:
    """Return each kind of a batch's rows as a causal model's inputs and labels, on the CPU."""
    if "prompt_ids" in batch and "completion_ids" in batch:
        prompts, completions = batch["prompt_mask"], batch["completion_mask"]
        batch = {
            "input_ids": torch.cat([batch["prompt_ids"], batch["completion_ids"]], 1),
            "attention_mask": torch.cat([prompts, completions], 1),
            "completion_mask": F.pad(completions, (prompts.shape[1], 0)),
        }
    kinds = []
    for prefix in (each for each in _PREFIXES if torch.is_tensor(batch.get(f"{each}input_ids"))):
        values = {key: batch.get(prefix + key) for key in (*ROW_KEYS, "labels", "completion_mask")}
        rows = {key: value.cpu() for key, value in values.items() if torch.is_tensor(value)}
        if (marks := rows.pop("completion_mask", None)) is not None and "labels" not in rows:
            rows["labels"] = rows["input_ids"].masked_fill(marks == 0, IGNORE_INDEX)
        kinds.append({"labels": rows["input_ids"], **rows})
    return kinds


def why_unreadable(batch: Batch, reads: Reads) -> str | None:
    """Return why the engine cannot give a loss the states of this batch, if it cannot."""
    if not (kinds := labelled(batch)):
        return "its batches have no input_ids"
    for rows in kinds:
        if any(
            value.ndim != 2 or value.shape != rows["input_ids"].shape for value in rows.values()
        ):
            return "its tokens, masks and labels are not all of one shape"
        real = _real(rows)
        if reads != "positions" and (_is_target(rows) & ~(real & _after(real))).any():
            return "a batch has labels on padding, or right after it"
        if reads == "positions" and ((real & ~_after(real)).sum(1) > 1).any():
            return "a row has padding between its tokens"
    return None


def read(batch: Batch, reads: Reads) -> LossBatch:
    if reads == "positions":
        return LossBatch(batch, list(map(_whole, labelled(batch))), is_short=False)
    short, kinds = {key: value for key, value in batch.items() if key not in _RESTATED}, []
    first_ticket = 0
    for prefix, rows in zip(_PREFIXES, labelled(batch), strict=False):
        is_target = _is_target(rows)
        values = {**rows, SLOT: _numbers(is_target), "real": _real(rows)}
        if reads == "targets":
            values = {key: value.reshape(1, -1) for key, value in values.items()}
        if "prompt_ids" in batch:  # Other columns line up with the completions, so those stay.
            columns = torch.arange(batch["prompt_ids"].shape[1], is_target.shape[1])
            columns = columns.expand(len(is_target), -1)
        else:
            is_other = values[SLOT] == 0
            columns = is_other.argsort(dim=1, stable=True)[:, : max((~is_other).sum(1).max(), 1)]
        tokens, labels, numbers = (
            values[key].gather(1, columns) for key in ("input_ids", "labels", SLOT)
        )
        is_kept = (numbers != 0).long()
        tickets = first_ticket + torch.arange(len(tokens))[:, None]
        left_out = (values["real"].sum(1) - is_kept.sum(1))[:, None]
        seen = {
            "input_ids": torch.cat([tickets, tokens], 1),
            "attention_mask": torch.cat([left_out, is_kept], 1),
        }
        if "prompt_ids" in batch:
            new = {"prompt_ids": tickets, "prompt_mask": left_out}
        elif f"{prefix}completion_mask" in batch and "labels" not in batch:
            new = {**seen, "completion_mask": F.pad(is_kept, (1, 0))}
        else:
            labels = labels.masked_fill(is_kept == 0, IGNORE_INDEX)
            new = {**seen, "labels": F.pad(labels, (1, 0), value=IGNORE_INDEX)}
        device = batch.get("prompt_ids", batch.get("input_ids")).device
        short |= {prefix + key: value.to(device) for key, value in new.items()}
        short.pop("position_ids", None)
        first_ticket += len(tokens)
        kinds.append(_rows(rows, is_target, seen, F.pad(numbers, (0, 1))))
    return LossBatch(short, kinds, is_short=True)


def keys_of(inputs: Batch) -> list[bytes]:
    """Return what tells each row of a body's inputs from any other."""
    tokens = inputs["input_ids"]
    given = (inputs[key] for key in ROW_KEYS if inputs.get(key) is not None)
    table = torch.cat([value.long().expand_as(tokens) for value in given], 1)
    return [row.tobytes() for row in table.cpu().numpy()]


def excerpt(batch: Batch, num_targets: int) -> dict[str, Any]:
    """Return a few tokens of a few rows, in the form of this batch. The last row has padding."""
    short = {key: value for key, value in batch.items() if key not in _RESTATED}
    size = len(labelled(batch)[0]["input_ids"])
    # DPO has the first sides of its pairs, and then the second ones.
    rows = [0, size // 2, size // 2, 0]
    for key, value in short.items():
        if (
            key.endswith("logps")
            and value is not None
            and "input_ids" in batch
            and len(value) == size // 2
        ):
            short[key] = value[[0, 0]]
        elif (isinstance(value, list) or getattr(value, "ndim", 0) > 0) and len(value) == size:
            short |= take_rows({key: value}, rows, size)
    short = _cut_prompts(short, num_targets) if "prompt_ids" in batch else _cut(short, num_targets)
    # The real numbers are those of whole rows. With them, a loss would overflow or stand still.
    for key, value in short.items():
        if key.endswith("logps") and value is not None:
            short[key] = torch.full_like(value, -5.0 * (num_targets if value.ndim == 1 else 1))
        elif key == "advantages":
            short[key] = torch.ones_like(value)
            short[key][1::2] = -0.5
    return short


def _cut_prompts(batch: dict[str, Any], num_targets: int) -> dict[str, Any]:
    width = batch["completion_ids"].shape[1]
    for key, value in batch.items():
        if key in ("prompt_ids", "prompt_mask"):
            batch[key] = value[:, -_EXCERPT_PROMPT:]
        elif getattr(value, "ndim", 0) > 1 and value.shape[1] == width:
            batch[key] = value[:, :num_targets]
    batch["completion_mask"] = torch.ones_like(batch["completion_mask"])
    batch["completion_mask"][-1, 1:] = 0
    return batch


def _cut(batch: dict[str, Any], num_targets: int) -> dict[str, Any]:
    for prefix, rows in zip(_PREFIXES, labelled(batch), strict=False):
        shape, device = rows["input_ids"].shape, batch["input_ids"].device
        width = min(_EXCERPT_PROMPT + num_targets, shape[1])
        firsts = _is_target(rows).byte().argmax(1, keepdim=True)
        columns = (firsts - _EXCERPT_PROMPT).clamp(0, shape[1] - width) + torch.arange(width)
        for key, value in batch.items():
            is_ours = key.startswith(_PREFIXES[1]) == bool(prefix)
            if is_ours and getattr(value, "shape", ())[:2] == shape:
                batch[key] = value[torch.arange(shape[0])[:, None], columns]
        if "position_ids" in rows:
            batch["position_ids"] = torch.arange(width, device=device).repeat(shape[0], 1)
        blanks = {"attention_mask": 0, "completion_mask": 0, "labels": IGNORE_INDEX}
        for key, blank in blanks.items() if "attention_mask" in rows and width > 3 else ():
            if prefix + key in batch:
                batch[prefix + key][-1, -2:] = blank
    if "position_ids" in batch and "attention_mask" not in batch:  # Such a batch is one long row.
        shape = batch["input_ids"].shape
        tables = {key: each for key, each in batch.items() if getattr(each, "shape", ()) == shape}
        batch |= {key: each.reshape(1, -1) for key, each in tables.items()}
    return batch


def _whole(rows: Batch) -> BodyRows:
    """Ask for every real position. The last of a row needs one more token to be its target."""
    real = _real(rows)
    is_target = F.pad(real, (1, 0))
    longer = {"input_ids": F.pad(rows["input_ids"], (0, 1))}
    if "attention_mask" in rows:
        longer["attention_mask"] = (F.pad(real, (0, 1)) | is_target).long()
    if (positions := rows.get("position_ids")) is not None:
        longer["position_ids"] = torch.cat([positions, positions[:, -1:] + 1], 1)
    return _rows(longer, is_target, rows, _numbers(real))


def _rows(inputs: Batch, is_target: Tensor, seen: Batch, places: Tensor) -> BodyRows:
    inputs = {key: inputs[key] for key in ROW_KEYS if key in inputs}
    if not is_target.any():  # The body still has to run, to give states of the right size.
        inputs, is_target = (
            {key: inputs[key].new_ones(1, 2) for key in inputs},
            torch.eye(2)[1:] > 0,
        )
        inputs |= {"position_ids": torch.arange(2)[None]} if "position_ids" in inputs else {}
    labels = inputs["input_ids"].masked_fill(~is_target, IGNORE_INDEX)
    mapping = {**inputs, "labels": labels, SLOT: _numbers(is_target)}
    return BodyRows(mapping, dict(zip(keys_of(seen), places, strict=True)))


def _real(rows: Batch) -> Tensor:
    return rows.get("attention_mask", torch.ones_like(rows["input_ids"])) != 0


def _is_target(rows: Batch) -> Tensor:
    return F.pad(rows["labels"][:, 1:] != IGNORE_INDEX, (1, 0))


def _after(marks: Tensor) -> Tensor:
    return F.pad(marks[:, :-1], (1, 0))


def _numbers(marks: Tensor) -> Tensor:
    return marks.flatten().cumsum(0).view_as(marks) * marks
