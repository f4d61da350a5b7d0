"""Keep Hugging Face's flash attention 2 from depending on the cut.

It keeps the documents of a packed row apart, by restarts of ``position_ids``, only in a microbatch
that has no padding. With the padding presented as documents of one token, it always does.
"""

import torch
from torch import Tensor

from composer_masking.batches import Batch
from composer_masking.errors import MaskingError
from composer_masking.masks import real_positions


def keep_documents_apart(batch: Batch, *, obstacle: str | None) -> Batch:
    """Return the values to replace. ``obstacle`` says why the padding must stay masked, if so."""
    positions = batch.get("position_ids")
    if not isinstance(positions, Tensor) or positions.ndim != 2:
        return {}
    positions = positions.expand(len(batch["labels"]), -1)
    real = real_positions(batch, "attention_mask", positions, "position_ids")
    steps, follows_a_token = positions.diff(dim=1), real[:, 1:] & real[:, :-1]
    restarts = (steps <= 0) & follows_a_token
    if not restarts.any():
        return {}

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
    if obstacle is not None:
        raise _depends_on_the_cut(obstacle, "pack the rows without padding")
    return {
        "attention_mask": torch.ones_like(batch["attention_mask"]),
        "position_ids": positions * real,
    }


def _depends_on_the_cut(problem: str, cure: str) -> MaskingError:
    return MaskingError(
        "flash attention would keep packed documents apart in some microbatches and not in "
        f"others, because {problem}; {cure}, or use another attn_implementation"
    )
