"""Token counts under the mask rule."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from composer_masking.batches import Batch, TargetKey, by_name
from composer_masking.config import IGNORE_INDEX, CustomMask, MeanOver, Unit
from composer_masking.errors import MaskingError, choose
from composer_masking.masks import MaskRule, get_labels, has_row_labels, real_positions

TOKEN_TYPES = ("total", "loss_generating", "padding")


def get_token_counts(
    batch: Any,
    *,
    shift_labels: bool = True,
    ignore_index: int = IGNORE_INDEX,
    mask_document_boundaries: bool = False,
    is_encoder_decoder: bool | None = None,
    target_key: TargetKey = None,
) -> dict[str, int]:
    """Return every count of :func:`get_num_tokens_in_batch`, as ``DataSpec`` expects them.

    Pass this as a ``DataSpec``'s ``get_num_tokens_in_batch``. Composer never tells that function
    which type it wants, so one that returns a single number is taken for all of them.

    >>> get_token_counts({
    ...     "labels": torch.tensor([[-100, -100, 9, 0]]),
    ...     "attention_mask": torch.tensor([[1, 1, 1, 0]]),
    ... })
    {'total': 3, 'loss_generating': 1, 'padding': 1}
    """
    rule = MaskRule(shift_labels, ignore_index, mask_document_boundaries, is_encoder_decoder)
    return {kind: _count(by_name(batch, target_key), kind, rule) for kind in TOKEN_TYPES}


def get_num_tokens_in_batch(
    batch: Any,
    token_type: str = "total",
    *,
    shift_labels: bool = True,
    ignore_index: int = IGNORE_INDEX,
    mask_document_boundaries: bool = False,
    is_encoder_decoder: bool | None = None,
    target_key: TargetKey = None,
) -> int:
    """Count a batch's tokens from its tensors. Counts cached in the batch are not read.

    ``token_type`` is ``total`` (real tokens, the decoder's included), ``loss_generating`` (targets
    of non-zero weight) or ``padding`` (the slots that hold no real token). The other arguments are
    those of :func:`build_loss_mask`. For a ``DataSpec``, use :func:`get_token_counts`.

    >>> batch = {
    ...     "labels": torch.tensor([[-100, -100, 9, 0]]),
    ...     "attention_mask": torch.tensor([[1, 1, 1, 0]]),
    ... }
    >>> [get_num_tokens_in_batch(batch, kind) for kind in ("total", "loss_generating", "padding")]
    [3, 1, 1]
    """
    token_type = choose("token_type", token_type, TOKEN_TYPES)
    rule = MaskRule(shift_labels, ignore_index, mask_document_boundaries, is_encoder_decoder)
    return _count(by_name(batch, target_key), token_type, rule)


def _count(batch: Batch, token_type: str, rule: MaskRule) -> int:
    if token_type == "loss_generating":
        return int(rule.weights(batch).count_nonzero())
    real = torch.cat(real_tokens(batch, rule), dim=1)
    return int((real if token_type == "total" else ~real).sum())


def real_tokens(batch: Batch, rule: MaskRule) -> list[Tensor]:
    """Mark the real tokens: one mask for the inputs, then one for the decoder if there is one."""
    keys = ("input_ids", "inputs_embeds", "attention_mask", "labels")
    key = next((key for key in keys if isinstance(batch.get(key), Tensor)), None)
    if key == "labels" and has_row_labels(batch):
        return [torch.ones_like(batch["labels"], dtype=torch.bool)[:, None]]
    if key is None or batch[key].ndim < 2:
        raise MaskingError(
            f"the batch has {list(batch)} and no tensor of (rows, positions) to count",
            "give it 'input_ids'",
        )
    inputs = real_positions(batch, "attention_mask", batch[key], key)
    if not rule.has_decoder(batch):
        return [inputs]

    decoder_keys = ("labels", "decoder_input_ids", "decoder_attention_mask")
    decoder_key = next((key for key in decoder_keys if batch.get(key) is not None), "labels")
    like = get_labels(batch) if decoder_key == "labels" else batch[decoder_key]
    decoder = real_positions(batch, "decoder_attention_mask", like, decoder_key)
    if batch.get("decoder_attention_mask") is None and decoder_key == "labels":
        # Without a mask, Hugging Face's collators pad the decoder with ignored labels.
        decoder = (like != rule.ignore_index).flip(1).cumsum(1).flip(1) > 0
    if key == "labels":
        return [decoder]
    if len(inputs) != len(decoder):
        raise MaskingError(
            f"{key} has {len(inputs)} rows but {decoder_key} has {len(decoder)}",
            "give every key one entry per row",
        )
    return [inputs, decoder]


@dataclass(frozen=True)
class Counts:
    """The tokens, targets and weights of some rows."""

    tokens: float = 0.0
    padding: float = 0.0
    targets: float = 0.0
    sequences: float = 0.0  # Only those with a target, and likewise for the rows.
    rows: float = 0.0
    weight: float = 0.0
    weight_squared: float = 0.0
    masks: Mapping[CustomMask, float] = field(default_factory=dict)

    @classmethod
    def total(cls, parts: Iterable["Counts"]) -> "Counts":
        parts = list(parts)
        masks = list(parts[0].masks) if parts else []
        columns = zip(*(part.as_numbers(masks) for part in parts), strict=True)
        return cls.from_numbers([sum(column) for column in columns], masks)

    @classmethod
    def from_numbers(cls, numbers: list[float], masks: list[CustomMask]) -> "Counts":
        split = len(numbers) - len(masks)
        by_mask = dict(zip(masks, numbers[split:], strict=True))
        return cls(*numbers[:split], masks=by_mask)  # type: ignore[misc, arg-type]

    def as_numbers(self, masks: list[CustomMask]) -> list[float]:
        *plain, _ = vars(self).values()
        return [*plain, *map(self.of, masks)]

    def of(self, over: MeanOver) -> float:
        if isinstance(over, CustomMask):
            return self.masks.get(over, 0.0)
        return {
            Unit.TARGETS: self.weight,
            Unit.TOKENS: self.tokens,
            Unit.SEQUENCES: self.sequences,
            Unit.ROWS: self.rows,
            Unit.STEP: 1.0,
        }[over]

    @property
    def effective_targets(self) -> float:
        return self.weight**2 / self.weight_squared if self.weight_squared else 0.0
