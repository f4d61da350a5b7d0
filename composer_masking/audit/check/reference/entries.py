"""Find out what each entry of a model's own loss is, by trying it on two rows."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from composer.utils import dist
from torch import Tensor

from composer_masking.audit.check.reference.rows import as_columns, pick_rows
from composer_masking.audit.check.reference.shares import (
    ROWS,
    SEQUENCES,
    TARGETS,
    TOKENS,
    Shares,
    own_mask,
)
from composer_masking.audit.check.reference.subject import Subject, cross_entropies, logits_in
from composer_masking.batches import by_name, with_values

# How far two results may be apart, relative to their size, and still be one result rounded twice.
_ROUNDING = {True: 2e-2, False: 1e-5}
_GRADIENT_SAMPLES = 1024


@dataclass(frozen=True)
class Entry:
    over: str
    is_trained: bool
    is_per_label: bool = False
    #: A scalar over the targets that leaves their weights out, and so has to be taken apart.
    is_even: bool = False
    is_cross_entropy: bool = False


@dataclass(frozen=True)
class Rows:
    """Some rows as the model's forward() gets them, and as its loss() does."""

    inputs: Any
    for_loss: Any

    def pick(self, rows: list[int], num_rows: int) -> "Rows":
        return Rows(
            pick_rows(self.inputs, rows, num_rows), pick_rows(self.for_loss, rows, num_rows)
        )

    def scoring(self, weights: Tensor, subject: Subject) -> "Rows":
        """With these (rows, positions) weights, and no label where the weight is 0."""

        def rewrite(batch: Any) -> Any:
            named = by_name(batch, subject.declared.target_key)
            labels, values = named["labels"], {}
            if not weights.all():
                is_out = (weights == 0).view_as(labels).to(labels.device)
                values["labels"] = labels.masked_fill(is_out, subject.ignored_label)
            if named.get("loss_mask") is not None:
                shape = torch.as_tensor(named["loss_mask"]).shape
                is_per_label = shape == labels.shape
                values["loss_mask"] = (
                    (weights if is_per_label else weights.amax(1)).view(shape).float()
                )
            return with_values(batch, values, subject.declared.target_key)

        return Rows(rewrite(self.inputs), rewrite(self.for_loss))

    def run(self, subject: Subject) -> tuple[Any, dict[str, Tensor]]:
        """The outputs, and the entries by the names under which Composer logs them."""
        with subject.on_device([self.inputs, self.for_loss]) as (inputs, for_loss):
            outputs = subject.model(inputs)
            if isinstance(inputs, dict):
                for_loss = {**inputs, **for_loss}  # A forward() may leave values for its loss().
            loss = subject.model.loss(outputs, for_loss)
        if isinstance(loss, tuple | list):
            return outputs, {f"loss{position}": value for position, value in enumerate(loss)}
        return outputs, dict(loss) if isinstance(loss, Mapping) else {"loss": loss}


def classify_entries(subject: Subject, shares: Shares) -> dict[str, Entry]:
    """Every rank must call, and all try the same rows."""
    pair, even, num_sequences = _choose_pair(subject, shares)
    pair = pair.scoring(even, subject)
    outputs, values = pair.run(subject)
    together = _signatures(values, subject)
    first, second = (_signatures(pair.pick([row], 2).run(subject)[1], subject) for row in (0, 1))
    uneven = even.clone()
    uneven.view(-1)[even.argmax()] = 1000
    reweighted = _signatures(pair.scoring(uneven, subject).run(subject)[1], subject)
    labels = by_name(pair.inputs, subject.declared.target_key)["labels"]
    plain = _mean_cross_entropy(logits_in(outputs), labels, even != 0, subject)

    def misfit(name: str, weight_of_first: float) -> float:
        expected = (weight_of_first * first[name] + second[name]) / (weight_of_first + 1)
        return float((together[name] - expected).norm())

    def classify(name: str, over: Any, is_trained: bool) -> Entry:
        value = values[name]
        if over not in (None, TARGETS, TOKENS, SEQUENCES):
            over = own_mask(name)
        if value.shape == labels.shape:
            return Entry(over or TARGETS, is_trained, is_per_label=labels.ndim == 2)
        if value.shape == (2,):
            return Entry(over or ROWS, is_trained)
        if over not in (None, TARGETS):
            return Entry(over, is_trained)
        if misfit(name, num_sequences) < misfit(name, float(even[0].sum())) / 10:
            return Entry(SEQUENCES, is_trained)
        moved = (reweighted[name] - together[name]).norm() / together[name].norm()
        if moved > _ROUNDING[subject.state.precision.value != "fp32"]:
            return Entry(TARGETS, is_trained)
        is_plain = plain is not None and _equal(value, plain)
        return Entry(TARGETS, is_trained, is_even=True, is_cross_entropy=is_plain)

    terms, has_total = subject.declared.terms, "total" in values and len(values) > 1
    parts = [name for name in values if not has_total or name != "total"]
    trained = [name for name in parts if not has_total or values[name].requires_grad]
    declared = {repr(terms.get(name)) for name in parts}
    is_sum = not has_total or _equal(
        values["total"].mean(), sum(values[name].mean() for name in trained)
    )
    if is_sum or len(declared) > 1:
        return {name: classify(name, terms.get(name), name in trained) for name in parts}
    entries = {name: classify(name, terms.get(name), False) for name in parts}
    shared = Entry(entries[parts[0]].over, True) if parts[0] in terms else None
    return {**entries, "total": shared or classify("total", None, True)}


def _choose_pair(subject: Subject, shares: Shares) -> tuple[Rows, Tensor, float]:
    """The row with the most targets on any rank, beside another row's first target.

    Returns them, a mask of those targets, and the number of sequences in the first row.
    """
    num_targets = shares.scored.sum(1)
    order = num_targets.argsort(descending=True, stable=True).tolist()
    rows = [order[0], order[1] if len(order) > 1 and num_targets[order[1]] else order[0]]
    mask = shares.scored[rows].double()
    mask[1] *= mask[1].cumsum(0) == 1
    pair = Rows(shares.inputs, shares.for_loss).pick(rows, len(order))
    merit = (int(num_targets[rows[0]]) > 1, rows[0] != rows[1], int(num_targets[rows[0]]))
    offers = dist.all_gather_object((merit, (pair, mask, float(shares.sequences[rows[0]]))))
    return max(offers, key=lambda offer: offer[0])[1]


def _signatures(values: dict[str, Tensor], subject: Subject) -> dict[str, Tensor]:
    """Each scalar with a sample of its gradient, as rows can have one loss and still differ."""
    signatures = {}
    for name, value in values.items():
        if value.numel() == 1 and value.requires_grad:
            value.sum().backward(retain_graph=True)
        gradients = (
            torch.zeros_like(each) if each.grad is None else each.grad
            for each in subject.model.parameters()
            if each.requires_grad
        )
        samples = [each.flatten()[:: 1 + each.numel() // _GRADIENT_SAMPLES] for each in gradients]
        signature = [value.detach().flatten()[:1], *samples]
        signatures[name] = torch.cat([each.double().cpu() for each in signature])
        subject.model.zero_grad(set_to_none=True)
    return signatures


def _mean_cross_entropy(
    logits: Tensor | None, labels: Tensor, scored: Tensor, subject: Subject
) -> Tensor | None:
    if logits is None or logits.shape[:-1] != labels.shape or labels.is_floating_point():
        return None
    rows, columns = scored.nonzero().T
    targets = as_columns(labels).cpu()[rows, columns]
    if not len(targets) or targets.max() >= logits.shape[-1]:
        return None
    by_position = logits.detach().reshape(*scored.shape, -1)
    return cross_entropies(
        by_position[rows, columns - int(subject.rule.shift_labels)], targets
    ).mean()


def _equal(value: Tensor, other: Any) -> bool:
    is_half = value.dtype in (torch.float16, torch.bfloat16)
    return not abs(float(value) - float(other)) > _ROUNDING[is_half] * abs(float(value))
