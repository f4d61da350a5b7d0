"""Find out what each entry of a model's own loss is, by trying it on two rows."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from composer_masking.audit.check.reference import world
from composer_masking.audit.check.reference.model import ModelUnderTest, cross_entropies, logits_in
from composer_masking.audit.check.reference.picking import as_columns, pick_rows
from composer_masking.audit.check.reference.shares import (
    ROWS,
    SEQUENCES,
    SUM,
    TARGETS,
    TOKENS,
    Shares,
    own_mask,
)
from composer_masking.batches import by_name, with_values

# How far two results may be apart, relative to their size, and still be one result rounded twice.
_ROUNDING = {True: 2e-2, False: 1e-5}
_FIT_MARGIN = 100
_GRADIENT_SAMPLES = 1024


@dataclass(frozen=True)
class Entry:
    """What one entry of a model's own loss has turned out to be."""

    over: str
    is_trained: bool
    is_per_label: bool = False
    #: A scalar over the targets that leaves their weights out, and so has to be taken apart.
    is_even: bool = False
    is_cross_entropy: bool = False
    is_scalar: bool = False
    #: False for a scalar that no way of weighing the two rows explains.
    is_a_mean: bool = True


@dataclass(frozen=True)
class Rows:
    """Some rows as the model's forward() gets them, and as its loss() does."""

    inputs: Any
    for_loss: Any

    def pick(self, rows: list[int], num_rows: int) -> "Rows":
        return Rows(
            pick_rows(self.inputs, rows, num_rows), pick_rows(self.for_loss, rows, num_rows)
        )

    def scoring(self, weights: Tensor, subject: ModelUnderTest) -> "Rows":
        """Return the rows with these (rows, positions) weights, and no label where one is 0."""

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

    def run(self, subject: ModelUnderTest) -> tuple[Any, dict[str, Tensor]]:
        """Return the outputs, and the entries by the names under which Composer logs them."""
        with subject.on_device([self.inputs, self.for_loss]) as (inputs, for_loss):
            outputs = subject.model(inputs)
            if isinstance(inputs, dict):
                for_loss = {**inputs, **for_loss}  # A forward() may leave values for its loss().
            loss = subject.model.loss(outputs, for_loss)
        if isinstance(loss, tuple | list):
            return outputs, {f"loss{position}": value for position, value in enumerate(loss)}
        return outputs, dict(loss) if isinstance(loss, Mapping) else {"loss": loss}


def classify_entries(subject: ModelUnderTest, shares: Shares) -> dict[str, Entry]:
    """Return what each entry of the loss is. All ranks must call, and all try the same rows."""
    pair, even, counts = _choose_pair(subject, shares)
    pair = pair.scoring(even, subject)
    outputs, values = pair.run(subject)
    together = _signatures(values, subject)
    first, second = (_signatures(pair.pick([row], 2).run(subject)[1], subject) for row in (0, 1))
    uneven = even.clone()
    uneven.view(-1)[even.argmax()] = 1000
    reweighted = _signatures(pair.scoring(uneven, subject).run(subject)[1], subject)
    labels = by_name(pair.inputs, subject.declared.target_key)["labels"]
    plain = _mean_cross_entropy(logits_in(outputs), labels, even != 0, subject)

    rounding = _ROUNDING[subject.host.autocast_dtype is not None]

    def misfit(name: str, over: str) -> float:
        a, b = counts[over]
        expected = (a * first[name] + b * second[name]) / (1 if over == SUM else a + b or 1)
        return float((together[name] - expected).norm() / together[name].norm().clamp(min=1e-30))

    def classify(name: str, over: Any, is_trained: bool) -> Entry:
        value = values[name]
        if over not in (None, TARGETS, TOKENS, SEQUENCES):
            over = own_mask(name)
        if value.shape == labels.shape:
            return Entry(over or TARGETS, is_trained, is_per_label=labels.ndim == 2)
        if value.shape == (2,):
            return Entry(over or ROWS, is_trained)
        if over not in (None, *counts):
            return Entry(over, is_trained)
        # What was declared stands, unless something else explains the two rows far better.
        over = over or TARGETS
        best = min(counts, key=lambda kind: max(misfit(name, kind), rounding))
        if misfit(name, best) < misfit(name, over) / 10 and misfit(name, over) > rounding:
            over = best
        is_a_mean = not misfit(name, over) > _FIT_MARGIN * rounding
        if over != TARGETS or not is_a_mean:
            return Entry(over, is_trained, is_scalar=True, is_a_mean=is_a_mean)
        moved = (reweighted[name] - together[name]).norm() / together[name].norm()
        if moved > rounding:
            return Entry(TARGETS, is_trained, is_scalar=True)
        is_plain = plain is not None and _equal(value, plain)
        return Entry(TARGETS, is_trained, is_even=True, is_cross_entropy=is_plain, is_scalar=True)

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


def _choose_pair(subject: ModelUnderTest, shares: Shares) -> tuple[Rows, Tensor, dict[str, Any]]:
    """Return the row with the most targets on any rank, beside another row's first target.

    Returns them, a mask of those targets, and what each row counts for under each kind of mean.
    """
    num_targets = shares.scored.sum(1)
    order = num_targets.argsort(descending=True, stable=True).tolist()
    # A mean over tokens can be told from one over rows only by rows of different lengths.
    tokens = shares.of[TOKENS].sum(1)
    others = [row for row in order[1:] if num_targets[row]] or order[:1]
    rows = [order[0], max(others, key=lambda row: abs(float(tokens[row] - tokens[order[0]])))]
    mask = shares.scored[rows].double()
    mask[1] *= mask[1].cumsum(0) == 1
    pair = Rows(shares.inputs, shares.for_loss).pick(rows, len(order))
    merit = (int(num_targets[rows[0]]) > 1, rows[0] != rows[1], int(num_targets[rows[0]]))
    counts = {
        TARGETS: mask.sum(1).tolist(),
        SEQUENCES: [float(shares.sequences[rows[0]]), 1],
        TOKENS: tokens[rows].tolist(),
        SUM: [1, 1],
    }
    requests = world.gather((merit, (pair, mask, counts)))
    return max(requests, key=lambda request: request[0])[1]


def _signatures(values: dict[str, Tensor], subject: ModelUnderTest) -> dict[str, Tensor]:
    """Return each scalar with a sample of its gradient, as unlike rows can have one loss."""
    signatures = {}
    for name, value in values.items():
        if value.numel() == 1 and value.requires_grad:
            value.sum().backward(retain_graph=True)
        gradients = (
            torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            for parameter in subject.model.parameters()
            if parameter.requires_grad
        )
        samples = [
            gradient.flatten()[:: 1 + gradient.numel() // _GRADIENT_SAMPLES]
            for gradient in gradients
        ]
        signature = [value.detach().flatten()[:1], *samples]
        signatures[name] = torch.cat([part.double().cpu() for part in signature])
        subject.model.zero_grad(set_to_none=True)
    return signatures


def _mean_cross_entropy(
    logits: Tensor | None, labels: Tensor, scored: Tensor, subject: ModelUnderTest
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
