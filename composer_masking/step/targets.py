"""Apply the mask rule to a batch: write it into the labels, and count every row."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from composer_masking.counting import real_tokens
from composer_masking.errors import MaskingError
from composer_masking.masks import (
    DECODER_KEYS,
    IGNORE_INDEX,
    Batch,
    MaskRule,
    as_weights,
    document_starts,
    get_labels,
)
from composer_masking.reductions import safe_divide, sum_by_document
from composer_masking.step.family import ModelFamily
from composer_masking.step.options import StepOptions, Term
from composer_masking.step.record import BASE_COUNTS, Counts, term_count


@dataclass(frozen=True)
class CountedBatch:
    """A batch and what each of its rows holds. All but ``batch`` is on the CPU."""

    batch: Batch
    weights: Tensor
    real: list[Tensor]  # The inputs' real tokens, then the decoder's if there is one.
    term_weights: dict[str, Tensor]
    row_counts: dict[str, list[float]]
    shifts: bool

    @property
    def num_rows(self) -> int:
        return len(self.weights)

    def counts(self, rows: list[int] | range) -> Counts:
        return {key: sum(values[row] for row in rows) for key, values in self.row_counts.items()}


def write_mask(batch: Batch, rule: MaskRule, family: ModelFamily) -> tuple[dict[str, Any], Tensor]:
    """Return a copy of the batch in which only targets have labels, and the rule's weights."""
    labels = get_labels(batch)
    if rule.is_encoder_decoder is False and any(batch.get(key) is not None for key in DECODER_KEYS):
        raise MaskingError(
            "the batch has decoder inputs but the model is not an encoder-decoder; "
            "set decoder_only_format: true in the loader's dataset"
        )
    weights = rule.weights(batch)
    scored = weights != 0
    if not labels.is_floating_point() and (labels[scored] < 0).any():
        raise MaskingError(
            f"labels holds {labels[scored].min().item()} but ignore_index is {rule.ignore_index}; "
            "set ignore_index to the label that marks unscored positions"
        )
    masked = {**batch, "labels": labels.masked_fill(~scored, family.ignored_label(rule))}
    loss_mask = batch.get("loss_mask")
    if loss_mask is not None:
        loss_mask = torch.as_tensor(loss_mask, device=labels.device)
        is_per_token = loss_mask.shape == labels.shape
        masked["loss_mask"] = loss_mask.masked_fill(~scored, 0) if is_per_token else loss_mask

    has_inputs = any(batch.get(key) is not None for key in DECODER_KEYS[1:])
    if rule.has_decoder(batch) and not has_inputs:
        # The model would derive these from the masked labels, and so lose real inputs.
        inputs = family.decoder_inputs(
            labels.masked_fill(labels == rule.ignore_index, IGNORE_INDEX)
        )
        if inputs is not None:
            masked["decoder_input_ids"] = inputs
        elif _hides_a_decoder_input(labels != rule.ignore_index, scored):
            raise MaskingError(
                "masking these labels would change the decoder's inputs, as the batch has no "
                "decoder_input_ids; have the collator add them"
            )
    return masked, weights


def mask_and_count(
    batch: Batch, rule: MaskRule, family: ModelFamily, options: StepOptions
) -> CountedBatch:
    masked, weights = write_mask(batch, rule, family)
    counted = count_rows(batch, rule, weights, options.reduction)
    as_seen = masked
    if options.reduction == "sequence_mean":
        # The model's loss gets these weights, so a term's mask has to be counted from them too.
        as_seen = {**masked, "loss_mask": counted.weights.to(weights)}
    terms = {
        name: _term_weights(name, over, as_seen) for name, over in options.masked_terms.items()
    }
    term_counts = {term_count(name): each.sum(1).tolist() for name, each in terms.items()}
    return replace(
        counted, batch=masked, term_weights=terms, row_counts=counted.row_counts | term_counts
    )


def count_rows(
    batch: Batch, rule: MaskRule, weights: Tensor, reduction: str = "token_mean"
) -> CountedBatch:
    if weights.numel() == 0:
        raise MaskingError(
            f"labels has shape {tuple(weights.shape)}; a batch needs at least one row and column"
        )
    real = [mask.cpu() for mask in real_tokens(batch, rule)]
    weights = weights.detach().cpu().double()
    is_packed = not rule.has_decoder(batch)
    starts = document_starts(batch).cpu() if is_packed else torch.zeros_like(real[-1])
    document = starts.cumsum(1)
    document_weights = sum_by_document(weights, document)
    if reduction == "sequence_mean":
        weights = safe_divide(weights, document_weights.gather(1, document))
    num_real = torch.cat(real, dim=1).sum(1)
    columns = [
        num_real,
        sum(mask.shape[1] for mask in real) - num_real,
        weights.count_nonzero(1),
        document_weights.count_nonzero(1),
        weights.sum(1),
        weights.square().sum(1),
    ]
    values = torch.stack([column.double() for column in columns]).tolist()
    return CountedBatch(
        batch=batch,
        weights=weights,
        real=real,
        term_weights={},
        row_counts=dict(zip(BASE_COUNTS, values, strict=True)),
        shifts=rule.shifts(batch),
    )


def _hides_a_decoder_input(labelled: Tensor, scored: Tensor) -> bool:
    precedes_a_target = scored.flip(1).cumsum(1).flip(1) > 0
    return bool((labelled & ~scored & precedes_a_target).any())


def _term_weights(name: str, over: Term, batch: Batch) -> Tensor:
    """The weights that an entry of the loss is a mean over, as (rows, anything)."""
    if isinstance(over, str) and batch.get(over) is None:
        raise MaskingError(
            f"terms gives {name!r} the mask {over!r}, but the batch has only {list(batch)}; use "
            "'loss_generating', 'total', 'sequences' or a key of the batch"
        )
    label = over if isinstance(over, str) else f"the mask of term {name!r}"
    weights = as_weights(label, batch[over] if isinstance(over, str) else over(batch))
    num_rows = len(batch["labels"])
    if weights.ndim == 0 or len(weights) != num_rows:
        raise MaskingError(
            f"{label} has shape {tuple(weights.shape)} but labels has {num_rows} rows; "
            "give one weight per row or per position"
        )
    return weights.detach().cpu().double().reshape(num_rows, -1)
