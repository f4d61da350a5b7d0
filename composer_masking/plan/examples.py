"""Apply the mask rule to a batch, and say what each of its examples holds and needs."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from composer_masking.batches import Batch, TargetKey, by_name, with_values
from composer_masking.config import IGNORE_INDEX, CustomMask, MeanOver, Unit, WeightingOptions
from composer_masking.counting import Counts, real_tokens
from composer_masking.errors import MaskingError
from composer_masking.masks import DECODER_KEYS, MaskRule, as_weights, document_starts, get_labels
from composer_masking.plan.documents import marks_documents, unpack
from composer_masking.reductions import safe_divide, sum_by_document

#: The batch key whose value is equal for the rows that must share a microbatch.
STAYS_WITH = "stays_with"


@dataclass(frozen=True)
class LabelMasker:
    """Writes the mask rule into a batch, so that a model's own loss scores only the targets."""

    ignored_label: int = IGNORE_INDEX
    #: What a seq2seq model would derive from its labels; None if it does not say.
    decoder_inputs: Callable[[Tensor], Tensor | None] = lambda labels: None
    #: Values to replace, without which the model's result would depend on the cut.
    fix_inputs: Callable[[Batch], Batch] = lambda batch: {}

    def masked_values(
        self, batch: Batch, rule: MaskRule, scored: Tensor, *, keeps_rows: bool
    ) -> dict[str, Any]:
        """Return the batch's values to replace. With ``keeps_rows``, every row will run."""
        labels = batch["labels"]
        has_decoder_keys = any(batch.get(key) is not None for key in DECODER_KEYS)
        if rule.is_encoder_decoder is False and has_decoder_keys:
            raise MaskingError(
                "the batch has decoder inputs but the model is not an encoder-decoder",
                "set decoder_only_format: true in the loader's dataset",
            )
        if not labels.is_floating_point() and (scored & (labels < 0)).any():
            raise MaskingError(
                f"labels holds {labels[scored].min().item()} but ignore_index is "
                f"{rule.ignore_index}",
                "set ignore_index to the label that marks unscored positions",
            )
        labelled = labels != rule.ignore_index
        # A row that is left out keeps its label, as a classifier need not know how to skip one.
        hidden = ~scored if labels.ndim == 2 or keeps_rows else ~labelled
        values = {"labels": self._hide(labels, hidden, labelled), **self.fix_inputs(batch)}
        if batch.get("loss_mask") is not None:
            loss_mask = torch.as_tensor(batch["loss_mask"], device=labels.device)
            is_per_label = loss_mask.shape == labels.shape
            values["loss_mask"] = loss_mask.masked_fill(~scored, 0) if is_per_label else loss_mask

        if rule.has_decoder(batch) and all(batch.get(key) is None for key in DECODER_KEYS[1:]):
            # The model would derive these from the masked labels, and so lose real inputs.
            inputs = self.decoder_inputs(labels.masked_fill(~labelled, IGNORE_INDEX))
            if inputs is not None:
                values["decoder_input_ids"] = inputs
            elif _hides_a_decoder_input(labelled, scored):
                raise MaskingError(
                    "masking these labels would change the decoder's inputs, as the batch has no "
                    "decoder_input_ids",
                    "have the collator add them",
                )
        return values

    def _hide(self, labels: Tensor, hidden: Tensor, labelled: Tensor) -> Tensor:
        if labels.ndim == 1 and labels.is_floating_point() and (hidden & labelled).any():
            raise MaskingError(
                f"row {(hidden & labelled).nonzero()[0].item()} has weight 0 but cannot be left "
                "out here, and no value marks a float label as ignored",
                "remove such rows",
            )
        if labels.dtype.is_signed:
            return labels.masked_fill(hidden, self.ignored_label)
        # Bytes and booleans would wrap the ignored label around into a real one.
        return labels.long().masked_fill(hidden, self.ignored_label) if hidden.any() else labels


def _hides_a_decoder_input(labelled: Tensor, scored: Tensor) -> bool:
    precedes_a_target = scored.flip(1).cumsum(1).flip(1) > 0
    return bool((labelled & ~scored & precedes_a_target).any())


@dataclass(frozen=True)
class Example:
    """One row without its padding. Its tokens, targets and other values stay in the batch."""

    row: int
    counts: Counts
    #: The columns that its targets and terms depend on: the inputs', then the decoder's if any.
    spans: tuple[range, ...]
    is_needed: bool
    #: The later examples of its group, such as the rejected answer of a pair.
    followers: tuple["Example", ...] = ()
    #: Whether its targets and those of its followers must all be in one microbatch.
    stays_whole: bool = False
    #: Whether each of its tokens has to run, as a router loss counts them all.
    needs_every_token: bool = False

    @property
    def length(self) -> int:
        """How many positions of a causal model it needs. Its last target predicts nothing."""
        return max(len(self.spans[0]) - (not self.needs_every_token), 1)


@dataclass(frozen=True)
class ExampleBatch:
    """A batch and its examples. All but ``batch`` is on the CPU."""

    batch: Any  # In the user's own form.
    unmasked: Any  # The same rows, before the mask was written in.
    examples: tuple[Example, ...]
    #: The weight of each label, shaped like the labels: as a target, and under each term.
    label_weights: Mapping[MeanOver, Tensor]
    real: tuple[Tensor, ...]  # The inputs' real tokens, then the decoder's if there is one.
    shifts: bool
    target_key: TargetKey
    masker: LabelMasker | None
    #: The width that memory allows, if the loader says so and pads to less.
    max_seq_len: int = 0

    @property
    def weights(self) -> Tensor:
        return self.label_weights[Unit.TARGETS]

    @property
    def counts(self) -> Counts:
        return Counts.total(example.counts for example in self.examples)

    @property
    def widths(self) -> list[int]:
        return [side.shape[1] for side in self.real]

    @property
    def leaders(self) -> list[Example]:
        """The examples that a cut deals out: each group's first, and every example without one."""
        following = {member.row for example in self.examples for member in example.followers}
        return [example for example in self.examples if example.row not in following]

    @property
    def needs_every_token(self) -> bool:
        return any(example.needs_every_token for example in self.examples)

    @property
    def has_row_labels(self) -> bool:
        return self.weights.ndim == 1


def read_examples(
    batch: Any,
    rule: MaskRule,
    weighting: WeightingOptions,
    masker: LabelMasker | None = None,
    *,
    runs_every_row: bool = False,
    needs_every_token: bool = False,
) -> ExampleBatch:
    """Count the batch. With a ``masker``, the result holds a copy with the mask written in."""
    if weighting.isolate_documents:
        as_packed = replace(weighting, isolate_documents=False)
        packed = read_examples(batch, rule, replace(as_packed, terms={}))
        batch = unpack(batch, rule, weighting.target_key)
        needs = {"runs_every_row": runs_every_row, "needs_every_token": needs_every_token}
        source = read_examples(batch, rule, as_packed, masker, **needs)
        return with_padding(source, sum(example.counts.padding for example in packed.examples))
    named, target_key = by_name(batch, weighting.target_key), weighting.target_key
    labels = get_labels(named)
    if labels.numel() == 0:
        raise MaskingError(
            f"labels has shape {tuple(labels.shape)}", "a batch needs at least one row and column"
        )
    rule_weights = rule.weights(named).detach()
    real = tuple(side.cpu() for side in real_tokens(named, rule))
    if len(real[0]) != len(labels):
        raise MaskingError(
            f"the inputs have {len(real[0])} rows but labels has {len(labels)}", "give one per row"
        )
    weights = rule_weights.cpu().double().reshape(len(labels), -1)
    is_target = weights.bool()
    if labels.ndim == 2 and marks_documents(named) and not rule.has_decoder(named):
        document = document_starts(named).cpu().cumsum(1)
        document_weights = sum_by_document(weights, document)
    else:
        document = torch.zeros(len(labels), 1, dtype=torch.long)
        document_weights = weights.sum(1, keepdim=True)
    if weighting.reduction == "sequence_mean":
        weights = safe_divide(weights, document_weights.gather(1, document))

    unmasked = batch
    counts_tokens = needs_every_token or Unit.TOKENS in map(weighting.over, weighting.terms)
    if masker is not None:
        # A term may need a row that has no target.
        keeps_rows = runs_every_row or bool(counts_tokens or weighting.custom_masks)
        values = masker.masked_values(named, rule, rule_weights.bool(), keeps_rows=keeps_rows)
        batch = with_values(batch, values, target_key)
    as_seen = batch
    if weighting.reduction == "sequence_mean" and weighting.custom_masks:
        # The model's loss gets these weights, so a term's mask has to be counted from them too.
        as_seen = with_values(batch, {"loss_mask": weights.view_as(labels).to(rule_weights)})
    masks = {
        over: _custom_mask(over, weighting, as_seen, len(labels)) for over in weighting.custom_masks
    }

    whole_row = real[0].any(1) if needs_every_token else torch.full((len(labels),), counts_tokens)
    for mask in masks.values():
        whole_row |= mask.reshape(len(labels), -1).any(1)
    shifts = rule.shifts(named)
    rows = zip(
        range(len(labels)),
        _count_per_row(weights, document_weights, real, masks),
        _needed_spans(is_target, real, masks, whole_row, shifts),
        (is_target.any(1) | whole_row).tolist(),
        strict=True,
    )
    examples = [Example(*fields, needs_every_token=needs_every_token) for fields in rows]
    label_weights: dict[MeanOver, Tensor] = {Unit.TARGETS: weights.view_as(labels)}
    label_weights.update(masks.items())
    if counts_tokens and len(real) == 1:
        label_weights[Unit.TOKENS] = real[0].double()
    return ExampleBatch(
        batch=batch,
        unmasked=unmasked,
        examples=_bind(examples, named.get(STAYS_WITH)),
        label_weights={
            over: mask for over, mask in label_weights.items() if mask.shape == labels.shape
        },
        real=real,
        shifts=shifts,
        target_key=target_key,
        masker=masker,
    )


def with_followers(leaders: Iterable[Example]) -> list[Example]:
    return [example for leader in leaders for example in (leader, *leader.followers)]


def _bind(examples: list[Example], marks: Tensor | None) -> tuple[Example, ...]:
    groups: dict[int, list[Example]] = {}
    for example, mark in zip(examples, [] if marks is None else marks.tolist(), strict=False):
        if example.is_needed:
            groups.setdefault(mark, []).append(example)
    for leader, *followers in groups.values():
        examples[leader.row] = replace(leader, followers=tuple(followers), stays_whole=True)
    return tuple(examples)


def with_groups_released(source: ExampleBatch, leaders: Collection[int]) -> ExampleBatch:
    """Return the batch with some groups free to be split. ``leaders`` has their first rows."""
    examples = [
        replace(example, followers=(), stays_whole=False) if example.row in leaders else example
        for example in source.examples
    ]
    return replace(source, examples=tuple(examples))


def with_padding(source: ExampleBatch, padding: float) -> ExampleBatch:
    """Return the batch with ``padding`` as its count of padding, which is the loader's own."""
    examples = [
        replace(example, counts=replace(example.counts, padding=0.0 if example.row else padding))
        for example in source.examples
    ]
    return replace(source, examples=tuple(examples))


def _count_per_row(
    weights: Tensor,
    document_weights: Tensor,
    real: tuple[Tensor, ...],
    masks: Mapping[CustomMask, Tensor],
) -> list[Counts]:
    tokens = sum(side.sum(1) for side in real)
    columns = [
        tokens,
        sum(side.shape[1] for side in real) - tokens,
        weights.count_nonzero(1),
        document_weights.count_nonzero(1),
        weights.any(1),
        weights.sum(1),
        torch.einsum("ij,ij->i", weights, weights),
        *(mask.reshape(len(weights), -1).sum(1) for mask in masks.values()),
    ]
    rows = torch.stack([torch.as_tensor(column).double() for column in columns], dim=1)
    return [Counts.from_numbers(numbers, list(masks)) for numbers in rows.tolist()]


def _needed_spans(
    scored: Tensor,
    real: tuple[Tensor, ...],
    masks: Mapping[CustomMask, Tensor],
    whole_row: Tensor,
    shifts: bool,
) -> list[tuple[range, ...]]:
    # Each row needs its targets, whatever they attend to, and any term's tokens.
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


def _custom_mask(
    over: CustomMask, weighting: WeightingOptions, batch: Any, num_rows: int
) -> Tensor:
    """Return the weights that an entry of the loss is a mean over, as (rows, anything)."""
    source = weighting.terms[over.name]
    if isinstance(source, str):
        label, named = source, by_name(batch, weighting.target_key)
        if named.get(source) is None:
            raise MaskingError(
                f"terms gives {over.name!r} the mask {source!r}, but the batch has only "
                f"{list(named)}",
                "use 'loss_generating', 'total', 'sequences' or a key of the batch",
            )
        weights = as_weights(label, named[source])
    else:
        label = f"the mask of term {over.name!r}"
        weights = as_weights(label, source(batch))
    if weights.ndim == 0 or len(weights) != num_rows:
        raise MaskingError(
            f"{label} has shape {tuple(weights.shape)} but labels has {num_rows} rows",
            "give one weight per row or per position",
        )
    return weights.detach().cpu().double()
