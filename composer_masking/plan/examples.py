"""Apply the mask rule to a batch, and say what each of its examples holds and needs."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from composer_masking.batches import TargetKey, by_name, with_values
from composer_masking.counting import real_tokens
from composer_masking.errors import MaskingError
from composer_masking.masks import MaskRule, as_weights, document_starts, get_labels
from composer_masking.plan.counts import Counts, Over, OwnMask, Unit
from composer_masking.plan.documents import unpack
from composer_masking.plan.labelling import Labelling
from composer_masking.plan.weighting import Weighting
from composer_masking.reductions import safe_divide, sum_by_document

#: The batch key whose value is equal for the rows that must share a microbatch.
STAYS_WITH = "stays_with"


@dataclass(frozen=True)
class Example:
    """One row without its padding. Its tokens, targets and other values stay in the batch."""

    row: int
    counts: Counts
    #: The columns that its targets and terms depend on: the inputs', then the decoder's if any.
    spans: tuple[range, ...]
    is_needed: bool
    #: The later examples that must run in its microbatch, as the other half of a pair must.
    mates: tuple["Example", ...] = ()


@dataclass(frozen=True)
class ExampleBatch:
    """A batch and its examples. All but ``batch`` is on the CPU."""

    batch: Any  # In the user's own form.
    unmasked: Any  # The same rows, before the mask was written in.
    examples: tuple[Example, ...]
    #: The weight of each label, shaped like the labels: as a target, and under each term.
    label_weights: Mapping[Over, Tensor]
    real: tuple[Tensor, ...]  # The inputs' real tokens, then the decoder's if there is one.
    shifts: bool
    target_key: TargetKey
    labelling: Labelling | None
    #: The width that memory allows, if the loader says so and pads to less.
    max_seq_len: int = 0

    @property
    def weights(self) -> Tensor:
        return self.label_weights[Unit.TARGETS]

    @property
    def widths(self) -> list[int]:
        return [side.shape[1] for side in self.real]

    @property
    def leaders(self) -> list[Example]:
        """What a cut deals out: every example that is no other's mate."""
        following = {mate.row for example in self.examples for mate in example.mates}
        return [example for example in self.examples if example.row not in following]

    @property
    def room(self) -> int:
        """The positions that a microbatch may hold for each unit of its size."""
        return sum(max(width, self.max_seq_len) for width in self.widths)

    @property
    def has_row_labels(self) -> bool:
        return self.weights.ndim == 1


def read_examples(
    batch: Any,
    rule: MaskRule,
    weighting: Weighting,
    labelling: Labelling | None = None,
    *,
    runs_every_row: bool = False,
) -> ExampleBatch:
    """Count the batch. With a ``labelling``, the result holds a copy with the mask written in."""
    if weighting.isolate_documents:
        as_packed = replace(weighting, isolate_documents=False)
        packed = read_examples(batch, rule, replace(as_packed, terms={}))
        batch = unpack(batch, rule, weighting.target_key)
        source = read_examples(batch, rule, as_packed, labelling, runs_every_row=runs_every_row)
        return _with_padding(source, sum(each.counts.padding for each in packed.examples))
    named, target_key = by_name(batch, weighting.target_key), weighting.target_key
    labels = get_labels(named)
    if labels.numel() == 0:
        raise MaskingError(
            f"labels has shape {tuple(labels.shape)}; a batch needs at least one row and column"
        )
    rule_weights = rule.weights(named).detach()
    real = tuple(side.cpu() for side in real_tokens(named, rule))
    if len(real[0]) != len(labels):
        raise MaskingError(
            f"the inputs have {len(real[0])} rows but labels has {len(labels)}; give one per row"
        )
    weights = rule_weights.cpu().double().reshape(len(labels), -1)
    is_packable = labels.ndim == 2 and not rule.has_decoder(named)
    starts = document_starts(named).cpu() if is_packable else torch.zeros_like(weights)
    document = starts.cumsum(1).long()
    document_weights = sum_by_document(weights, document)
    if weighting.reduction == "sequence_mean":
        weights = safe_divide(weights, document_weights.gather(1, document))

    unmasked = batch
    counts_tokens = Unit.TOKENS in map(weighting.over, weighting.terms)
    if labelling is not None:
        # A term may need a row that has no target.
        keeps_rows = runs_every_row or bool(counts_tokens or weighting.own_masks)
        values = labelling.masked_values(named, rule, rule_weights != 0, keeps_rows=keeps_rows)
        batch = with_values(batch, values, target_key)
    as_seen = batch
    if weighting.reduction == "sequence_mean" and weighting.own_masks:
        # The model's loss gets these weights, so a term's mask has to be counted from them too.
        as_seen = with_values(batch, {"loss_mask": weights.view_as(labels).to(rule_weights)})
    masks = {over: _own_mask(over, weighting, as_seen, len(labels)) for over in weighting.own_masks}

    whole_row = torch.full((len(labels),), counts_tokens)
    for mask in masks.values():
        whole_row |= mask.reshape(len(labels), -1).any(1)
    shifts = rule.shifts(named)
    examples = zip(
        range(len(labels)),
        _count_rows(weights, document_weights, real, masks),
        _needed_spans(weights != 0, real, masks, whole_row, shifts),
        (weights.any(1) | whole_row).tolist(),
        strict=True,
    )
    label_weights: dict[Over, Tensor] = {Unit.TARGETS: weights.view_as(labels)}
    label_weights.update(masks.items())
    if counts_tokens and len(real) == 1:
        label_weights[Unit.TOKENS] = real[0].double()
    return ExampleBatch(
        batch=batch,
        unmasked=unmasked,
        examples=_bind([Example(*fields) for fields in examples], named.get(STAYS_WITH)),
        label_weights={
            over: each for over, each in label_weights.items() if each.shape == labels.shape
        },
        real=real,
        shifts=shifts,
        target_key=target_key,
        labelling=labelling,
    )


def with_mates(leaders: Iterable[Example]) -> list[Example]:
    return [example for leader in leaders for example in (leader, *leader.mates)]


def _bind(examples: list[Example], marks: Tensor | None) -> tuple[Example, ...]:
    bundles: dict[int, list[Example]] = {}
    for example, mark in zip(examples, [] if marks is None else marks.tolist(), strict=False):
        if example.is_needed:
            bundles.setdefault(mark, []).append(example)
    for leader, *mates in bundles.values():
        examples[leader.row] = replace(leader, mates=tuple(mates))
    return tuple(examples)


def _with_padding(source: ExampleBatch, padding: float) -> ExampleBatch:
    """The padding that is logged is the loader's, and not what unpacking has added."""
    examples = [
        replace(each, counts=replace(each.counts, padding=0.0 if each.row else padding))
        for each in source.examples
    ]
    return replace(source, examples=tuple(examples))


def _count_rows(
    weights: Tensor,
    document_weights: Tensor,
    real: tuple[Tensor, ...],
    masks: Mapping[OwnMask, Tensor],
) -> list[Counts]:
    tokens = sum(side.sum(1) for side in real)
    columns = [
        tokens,
        sum(side.shape[1] for side in real) - tokens,
        weights.count_nonzero(1),
        document_weights.count_nonzero(1),
        weights.any(1),
        weights.sum(1),
        weights.square().sum(1),
        *(mask.reshape(len(weights), -1).sum(1) for mask in masks.values()),
    ]
    rows = torch.stack([torch.as_tensor(column).double() for column in columns], dim=1)
    return [Counts.from_numbers(numbers, list(masks)) for numbers in rows.tolist()]


def _needed_spans(
    scored: Tensor,
    real: tuple[Tensor, ...],
    masks: Mapping[OwnMask, Tensor],
    whole_row: Tensor,
    shifts: bool,
) -> list[tuple[range, ...]]:
    """Each row needs its targets, whatever they attend to, and any term's tokens."""
    needs = [side.clone() for side in real]
    if shifts or len(needs) == 2:
        # Attention looks only backwards here, so nothing after the last target matters.
        needs[-1] = scored | (needs[-1] & whole_row[:, None])
    for mask in masks.values():
        for side in needs:
            if mask.shape[:2] == side.shape and side.shape[1] > 1:
                side |= mask.reshape(*side.shape, -1).any(2)
    if len(needs) == 2:
        # An encoder row of padding alone attends to all of it, so its width shows in the result.
        needs[0] |= ~needs[0].any(1, keepdim=True)
    first_real = real[0].byte().argmax(1)
    needs[0][range(len(scored)), first_real] = True

    spans = []
    for side in needs:
        starts = side.byte().argmax(1) if side is needs[0] else torch.zeros_like(first_real)
        ends = (side.shape[1] - side.flip(1).byte().argmax(1)).where(side.any(1), 1)
        spans.append(map(range, starts.tolist(), ends.tolist()))
    return list(zip(*spans, strict=True))


def _own_mask(over: OwnMask, weighting: Weighting, batch: Any, num_rows: int) -> Tensor:
    """The weights that an entry of the loss is a mean over, as (rows, anything)."""
    source = weighting.terms[over.name]
    if isinstance(source, str):
        label, named = source, by_name(batch, weighting.target_key)
        if named.get(source) is None:
            raise MaskingError(
                f"terms gives {over.name!r} the mask {source!r}, but the batch has only "
                f"{list(named)}; use 'loss_generating', 'total', 'sequences' or a key of the batch"
            )
        weights = as_weights(label, named[source])
    else:
        label = f"the mask of term {over.name!r}"
        weights = as_weights(label, source(batch))
    if weights.ndim == 0 or len(weights) != num_rows:
        raise MaskingError(
            f"{label} has shape {tuple(weights.shape)} but labels has {num_rows} rows; "
            "give one weight per row or per position"
        )
    return weights.detach().cpu().double()
