"""The mask rule: which labels are targets, and how much each weighs."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from composer_masking.batches import Batch, TargetKey, by_name
from composer_masking.config import IGNORE_INDEX, WeightingOptions
from composer_masking.errors import MaskingError, require_bool

DECODER_KEYS = ("decoder_attention_mask", "decoder_input_ids", "decoder_inputs_embeds")


def build_loss_mask(
    batch: Any,
    *,
    shift_labels: bool = True,
    ignore_index: int = IGNORE_INDEX,
    mask_document_boundaries: bool = False,
    is_encoder_decoder: bool | None = None,
    target_key: TargetKey = None,
) -> Tensor:
    """Return one float weight per label, of shape (rows, positions) or (rows,).

    The weight is ``(labels != ignore_index) * attention_mask * loss_mask``, each factor where the
    batch has it. ``loss_mask`` may be fractional, and per token or per row. Labels of shape
    (rows,) are one target per row, which neither shifts nor reads ``attention_mask``.

    Args:
        batch: A mapping or a tuple that holds labels. It is not changed.
        shift_labels: Whether position t predicts label t + 1, as in a causal model. Column 0 then
            weighs 0, and so does a target that follows padding.
        ignore_index: The label that marks a position as unscored.
        mask_document_boundaries: Also drop a causal target that follows another document, as told
            by ``sequence_id`` or a restart of ``position_ids``.
        is_encoder_decoder: If true, ``decoder_attention_mask`` replaces ``attention_mask`` and
            nothing shifts. ``None`` tells from the batch; see :func:`has_decoder`.
        target_key: Where the labels are: by default ``labels`` in a mapping, and 1 in a tuple.

    >>> build_loss_mask({
    ...     "labels": torch.tensor([[7, 8, 9, 0]]),
    ...     "attention_mask": torch.tensor([[1, 1, 1, 0]]),
    ... })
    tensor([[0., 1., 1., 0.]])
    """
    batch = by_name(batch, target_key)
    labels = get_labels(batch)
    scored = labels != ignore_index
    if is_encoder_decoder is None:
        is_encoder_decoder = has_decoder(batch, shift_labels=shift_labels)
    if labels.ndim == 2:
        side = "decoder_" if is_encoder_decoder else ""
        _aligned(batch, f"{side}input_ids", labels)
        real = real_positions(batch, f"{side}attention_mask", labels)
        scored &= real
        if shift_labels and not is_encoder_decoder:
            scored[:, :1] = False
            scored[:, 1:] &= real[:, :-1]
            if mask_document_boundaries:
                scored &= ~document_starts(batch)

    if batch.get("loss_mask") is None:
        return scored.float()
    weights = as_weights("loss_mask", batch["loss_mask"]).to(labels.device)
    if weights.shape == labels.shape[:1]:
        weights = weights[:, None]
    if weights.shape not in (labels.shape, (len(labels), 1)):
        raise MaskingError(
            f"loss_mask has shape {tuple(weights.shape)} but labels has {tuple(labels.shape)}",
            "give one weight per label or per row",
        )
    return (weights.flatten() if labels.ndim == 1 else weights) * scored


@dataclass(frozen=True)
class MaskRule:
    """The arguments of :func:`build_loss_mask`, fixed for a run. It reads :func:`by_name`."""

    shift_labels: bool = True
    ignore_index: int = IGNORE_INDEX
    mask_document_boundaries: bool = False
    is_encoder_decoder: bool | None = None

    def __post_init__(self) -> None:
        require_bool("shift_labels", self.shift_labels)
        WeightingOptions(  # It checks the other two.
            ignore_index=self.ignore_index, mask_document_boundaries=self.mask_document_boundaries
        )

    @classmethod
    def of(
        cls, options: WeightingOptions, *, shifts: bool, has_decoder: bool | None = None
    ) -> "MaskRule":
        return cls(
            shift_labels=shifts,
            ignore_index=options.ignore_index,
            mask_document_boundaries=options.mask_document_boundaries or options.isolate_documents,
            is_encoder_decoder=has_decoder,
        )

    def weights(self, batch: Batch) -> Tensor:
        return build_loss_mask(batch, **vars(self))

    def has_decoder(self, batch: Batch) -> bool:
        if has_row_labels(batch):
            return False
        if self.is_encoder_decoder is not None:
            return self.is_encoder_decoder
        return has_decoder(batch, shift_labels=self.shift_labels)

    def shifts(self, batch: Batch) -> bool:
        return self.shift_labels and not (self.has_decoder(batch) or has_row_labels(batch))


def has_decoder(batch: Batch, *, shift_labels: bool) -> bool:
    """Return whether the batch is for an encoder-decoder model, as far as the batch can tell.

    It is if it has a decoder key, or unshifted labels of another width than its ``input_ids``.
    """
    if any(batch.get(key) is not None for key in DECODER_KEYS):
        return True
    inputs, labels = batch.get("input_ids"), batch.get("labels")
    if shift_labels or not isinstance(inputs, Tensor) or not isinstance(labels, Tensor):
        return False
    return inputs.shape[1:] != labels.shape[1:]


def has_row_labels(batch: Batch) -> bool:
    """Return whether each row has one label, as for a classifier."""
    labels = batch.get("labels")
    return isinstance(labels, Tensor) and labels.ndim == 1


def get_labels(batch: Batch) -> Tensor:
    """Return the batch's labels, checked to be a tensor of shape (rows, positions) or (rows,)."""
    labels = batch.get("labels")
    if labels is None:
        raise MaskingError(
            f"the batch has no 'labels', only {list(batch)}",
            "have the collator add them (for a causal model, a copy of input_ids), or set "
            "target_key to where they are",
        )
    if not isinstance(labels, Tensor) or labels.ndim not in (1, 2):
        raise MaskingError(
            f"labels is {_describe(labels)}", "give a tensor of (rows, positions) or (rows,)"
        )
    return labels


def get_token_labels(batch: Batch) -> Tensor:
    """Return the batch's labels, checked to have the shape (rows, positions)."""
    if has_row_labels(batch):
        raise MaskingError(f"labels is {_describe(batch['labels'])}", "give (rows, positions)")
    return get_labels(batch)


def real_positions(batch: Batch, key: str, like: Tensor, like_key: str = "labels") -> Tensor:
    """Return the attention mask under ``key`` as booleans; all true if the batch has none."""
    mask = _aligned(batch, key, like, like_key)
    if mask is None:
        return torch.ones(like.shape[:2], dtype=torch.bool, device=like.device)
    # An additive mask (0 and -inf) would otherwise be read as its own opposite.
    if mask.is_floating_point() or mask.device.type == "cpu":
        mask = as_weights(key, mask)
    return mask != 0


def document_starts(batch: Batch) -> Tensor:
    """Mark each real token that belongs to another document than the real token before it."""
    labels = get_labels(batch)
    starts = torch.zeros_like(labels, dtype=torch.bool)
    sequence_id, positions = _aligned(batch, "sequence_id", labels), batch.get("position_ids")
    if isinstance(positions, Tensor) and positions.shape != (1, labels.shape[1]):
        positions = _aligned(batch, "position_ids", labels)
    if sequence_id is None and not isinstance(positions, Tensor):
        return starts
    # Padding inside a document does not end it, whatever marks it carries.
    real = real_positions(batch, "attention_mask", labels)
    columns = torch.arange(labels.shape[1], device=labels.device)
    previous = columns.where(real, -1).cummax(1).values[:, :-1]
    for marks, is_another in [(sequence_id, torch.ne), (positions, torch.le)]:
        if isinstance(marks, Tensor):
            marks = marks.to(labels.device).expand_as(labels)
            starts[:, 1:] |= is_another(marks[:, 1:], marks.gather(1, previous.clamp(min=0)))
    starts[:, 1:] &= real[:, 1:] & (previous >= 0)
    return starts


def as_weights(name: str, mask: Any, *, check: bool = True) -> Tensor:
    """Return ``mask`` in float32 or wider. With ``check``, refuse what cannot be a weight."""
    try:
        weights = torch.as_tensor(mask)
    except (TypeError, ValueError, RuntimeError) as error:
        raise MaskingError(f"{name} is {_describe(mask)}", "give a tensor of numbers") from error
    needs_check = check and weights.dtype != torch.bool
    weights = weights.to(torch.float64 if weights.dtype == torch.float64 else torch.float32)
    if needs_check:
        bad = ~(weights.isfinite() & (weights >= 0))
        if bad.any():
            where = tuple(bad.nonzero()[0].tolist())
            raise MaskingError(
                f"{name} holds {weights[where].item():g} at {where}",
                "weights must be finite and not negative, so use 0 to leave a position out",
            )
    return weights


def _aligned(batch: Batch, key: str, like: Tensor, like_key: str = "labels") -> Tensor | None:
    value = batch.get(key)
    if value is None:
        return None
    if not isinstance(value, Tensor) or value.shape != like.shape[:2]:
        raise MaskingError(
            f"{key} is {_describe(value)} but {like_key} has shape {tuple(like.shape)}",
            "give a tensor with one value per position, padded to the same width",
        )
    return value.to(like.device)


def _describe(value: object) -> str:
    if isinstance(value, Tensor):
        return f"a tensor of shape {tuple(value.shape)}"
    return f"a {type(value).__name__}"
