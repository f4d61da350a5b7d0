"""Turn what a ComposerModel's ``loss()`` returns, a tensor, a tuple or a dict, into terms."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from composer_masking.batches import like
from composer_masking.config import CustomMask, MeanOver, Unit
from composer_masking.errors import MaskingError
from composer_masking.hosts.composer.guards import DeferredErrors
from composer_masking.hosts.composer.inference import (
    EVEN_MEAN,
    LONE_ENTRY,
    ForwardPass,
    LossInference,
    Mean,
    name_entries,
)
from composer_masking.hosts.composer.outputs import LazyOutputs
from composer_masking.hosts.composer.reweighting import reweight
from composer_masking.loss import (
    CROSS_ENTROPY,
    ROUTER,
    TOTAL,
    Term,
    equals_cross_entropy,
    weighted_sum,
    zeroed,
)

_TRAINS_ON_TARGETS = (Unit.TARGETS, Unit.SEQUENCES, Unit.ROWS)


def in_form_of(loss: Any, entries: dict[str, Tensor]) -> Any:
    """Undo :func:`name_entries`."""
    if isinstance(loss, tuple | list):
        return like(loss, list(entries.values()))
    return {name: entries[name] for name in loss} if isinstance(loss, Mapping) else entries["loss"]


@dataclass(frozen=True)
class ScalarEntries:
    """A loss whose entries are all scalars."""

    entries: dict[str, Tensor]
    own_total: Tensor | None  # A dict's 'total', which Composer would train on alone.

    @classmethod
    def of(cls, named: Mapping[str, Tensor]) -> "ScalarEntries":
        for name, value in named.items():
            if value.numel() != 1:
                raise MaskingError(
                    f"the loss {name!r} was given the shape {tuple(value.shape)} after loss() had "
                    "returned",
                    "keep it a scalar in callbacks and algorithms",
                )
        entries = dict(named)
        return cls(entries, entries.pop(TOTAL, None) if len(entries) > 1 else None)

    @property
    def trained(self) -> list[str]:
        """The entries that make up the total. Beside a 'total', a detached one is only logged."""
        return [
            name
            for name, value in self.entries.items()
            if self.own_total is None or value.requires_grad
        ]

    @property
    def total_is_their_sum(self) -> bool:
        parts = [self.entries[name] for name in self.trained]
        return self.own_total is None or is_plain_sum(self.own_total, parts)

    def require_total_is_their_sum(
        self, deferred: DeferredErrors, *, has_empty_entries: bool
    ) -> None:
        # Where the graph does not show it, the values must.
        if self.own_total is None or self.total_is_their_sum:
            return
        parts = [self.entries[name] for name in self.trained]
        total = self.own_total.detach().reshape(())
        values = torch.stack([total * 0, *(part.detach().reshape(()) for part in parts)])
        rounding = 8 * max(torch.finfo(tensor.dtype).eps for tensor in (self.own_total, *parts))
        gap, allowed = (total - values.sum()).abs(), rounding * values.abs().sum()
        refusal = MaskingError(
            f"the loss's 'total' is not the plain sum of {self.trained}, so it cannot be rebuilt "
            "once each entry has its own denominator",
            "leave 'total' out, put each coefficient inside its entry, and do not detach the "
            "entries",
        )
        # NaN from an empty entry leaves the sum unproven. NaN from real targets is not ours.
        deferred.refuse(refusal, when=~(gap <= allowed) if has_empty_entries else gap > allowed)

    def with_zeros(self, empty: set[str], deferred: DeferredErrors) -> dict[str, Tensor]:
        """Return all entries, with 0 in place of each empty one and a total to match."""
        entries = {
            name: zeroed(value) if name in empty else value for name, value in self.entries.items()
        }
        if self.own_total is not None and empty >= set(entries):
            entries[TOTAL] = zeroed(self.own_total)
        elif self.own_total is not None:
            self.require_total_is_their_sum(deferred, has_empty_entries=True)
            parts = [entries[name] for name in self.trained] or [self.own_total]
            entries[TOTAL] = sum(parts[1:], start=parts[0])
        return entries


def is_plain_sum(total: Tensor, parts: Iterable[Tensor]) -> bool:
    """Return whether ``total`` was made by adding up exactly these tensors, each once."""
    unused = [part.grad_fn for part in parts]
    pending: list[Any] = [total.grad_fn]
    while pending:
        node = pending.pop()
        if node is None:
            continue
        if node in unused:
            unused.remove(node)
        elif node.name() == "AddBackward0" and node._saved_alpha == 1:
            pending.extend(parent for parent, _ in node.next_functions)
        else:
            return False
    return not unused


class ModelLoss:
    """The loss of one microbatch: first :meth:`reduce` it, then take its :meth:`terms`."""

    def __init__(self, forward: ForwardPass, inference: LossInference) -> None:
        self.forward = forward
        self.inference = inference
        self.weighting = inference.weighting
        self._reduced: dict[str, MeanOver] = {}

    def reduce(self, loss: Any) -> Any:
        """Return the loss as callbacks expect it: each entry a scalar, and 0 in place of 0 / 0."""
        entries = name_entries(loss)
        named = {name: self._to_scalar(name, value) for name, value in entries.items()}
        parsed, counts = ScalarEntries.of(named), self.forward.microbatch.counts
        empty = {name for name in parsed.entries if not counts.of(self._over(name) or Unit.TARGETS)}
        if empty:
            named = parsed.with_zeros(empty, self.forward.deferred)
        return in_form_of(loss, named) if empty or self._reduced else loss

    def terms(self, loss: Any, added: list[Term]) -> list[Term]:
        """Return all terms. Beside the objectives' ``added`` ones, the model's own count for less.

        With an ``own_coefficient`` of None, those over the targets are left out.
        """
        parsed = ScalarEntries.of(name_entries(loss))
        if missing := [name for name in self.weighting.terms if name not in parsed.entries]:
            raise MaskingError(
                f"terms names {missing}, but the model's loss has only {list(parsed.entries)}",
                "name entries of the loss, and return each one even when it is empty",
            )
        if clashes := [term.name for term in added if term.name in parsed.entries]:
            raise MaskingError(f"the model's loss has an entry {clashes[0]!r} already", "rename it")
        values, trained = dict(parsed.entries), parsed.trained
        means = {name: self._mean(name, value) for name, value in values.items()}
        if parsed.own_total is not None and not parsed.total_is_their_sum:
            shared = self._shared_mean(parsed, means)
            if shared is None:
                parsed.require_total_is_their_sum(self.forward.deferred, has_empty_entries=False)
            else:
                # One denominator serves all, so the total may combine its entries in any way.
                values[TOTAL], means[TOTAL], trained = parsed.own_total, shared, [TOTAL]
        router_loss = self.forward.driver.router_loss(self.forward.outputs)
        if isinstance(loss, Tensor) and (router_loss is not None or added):
            values, means = {CROSS_ENTROPY: loss}, {CROSS_ENTROPY: means[LONE_ENTRY]}
            if router_loss is not None:
                values = {CROSS_ENTROPY: loss - router_loss, ROUTER: router_loss}
                means[ROUTER] = Mean(Unit.TOKENS)
            trained = list(values)

        terms = []
        for name, mean in means.items():
            coefficient = self.forward.own_coefficient if mean.over in _TRAINS_ON_TARGETS else 1.0
            if coefficient is None:
                continue
            weight = self._local_denominator(mean)
            terms.append(
                Term(
                    name, values[name], weight, mean.over, coefficient if name in trained else None
                )
            )
        return [*terms, *added, *self._reweight(terms, added, means)]

    def _over(self, name: str) -> MeanOver | None:
        """Return what an entry is known to be a mean over, without any inference."""
        known = self.weighting.over(name) or self.forward.driver.known_terms.get(name)
        return self._reduced.get(name, known)

    def _to_scalar(self, name: str, value: Tensor) -> Tensor:
        microbatch, over = self.forward.microbatch, self._over(name)
        label_shape, num_rows = microbatch.weights.shape, len(microbatch.row_counts)
        if value.shape == label_shape and (over or Unit.TARGETS) in microbatch.label_weights:
            over = over or Unit.TARGETS
            weights = microbatch.label_weights[over]
        elif value.shape != (num_rows,) and value.numel() != 1:
            raise _unknown_shape(name, value, label_shape)
        elif self.inference.is_per_row(name, value, self.forward):
            over = over or Unit.ROWS
            per_row = [counts.of(over) for counts in microbatch.row_counts]
            weights = torch.tensor(per_row, dtype=torch.float64)
        else:
            return value
        self._reduced[name] = over
        return weighted_sum(value, weights / (microbatch.counts.of(over) or 1))

    def _mean(self, name: str, value: Tensor) -> Mean:
        over = self._over(name)
        if isinstance(self.forward.outputs, LazyOutputs):
            return Mean(Unit.TARGETS)
        if over is None or (over == Unit.TARGETS and name not in self._reduced):
            return self.inference.mean_of(name, value, self.forward)
        return Mean(over)

    def _shared_mean(self, parsed: ScalarEntries, means: dict[str, Mean]) -> Mean | None:
        """Return what the model's own total is, if all of its entries are that too."""
        assert parsed.own_total is not None
        of_total = self._mean(TOTAL, parsed.own_total)
        if not parsed.trained and not any(map(self._over, means)):
            return of_total  # The entries are only logged, and say nothing about it.
        distinct = set(means.values())
        if len(distinct) > 1 or (of_total != EVEN_MEAN and distinct == {EVEN_MEAN}):
            return None
        return distinct.pop()

    def _local_denominator(self, mean: Mean) -> float:
        counts = self.forward.microbatch.counts
        return (
            counts.targets * self.forward.plan.mean_weight if mean.is_even else counts.of(mean.over)
        )

    def _reweight(self, terms: list[Term], added: list[Term], means: dict[str, Mean]) -> list[Term]:
        even = [term for term in terms if means[term.name].is_even]
        if self.forward.plan.has_equal_weights or not (even and self.forward.microbatch.targets):
            return []
        others = [term for term in terms if not means[term.name].is_even]
        takes_weights = any(
            self.weighting.terms[term.name] == "loss_mask"
            if isinstance(term.over, CustomMask) and term.name != TOTAL
            else term.over in _TRAINS_ON_TARGETS
            for term in others
            if term.is_trained
        )
        return reweight(
            even, others + added, self.forward, self.inference, another_takes_weights=takes_weights
        )


def require_intact_logits(forward: ForwardPass) -> None:
    """Refuse logits that a fused cross-entropy may have overwritten with its gradient."""
    outputs = forward.outputs
    loss = outputs.get("loss") if isinstance(outputs, Mapping) else None
    if loss is None or not (forward.driver.may_overwrite_logits and forward.microbatch.targets):
        return
    with torch.no_grad():
        results = forward.predictions().cross_entropies()
        router_loss = forward.driver.router_loss(outputs)
        loss = loss if router_loss is None else loss - router_loss
    refusal = MaskingError(
        f"{forward.driver.name} computes its loss with patched code, and that loss is not the "
        "cross-entropy of the logits that it returns, so they may have been overwritten",
        "turn off the fused cross-entropy, or compute the loss in the ComposerModel's loss()",
    )
    forward.deferred.refuse(refusal, when=results is None or ~equals_cross_entropy(loss, *results))


def _unknown_shape(name: str, value: Tensor, label_shape: torch.Size) -> MaskingError:
    problem = f"the model's loss {name!r} has shape {tuple(value.shape)}"
    if value.shape == label_shape:
        return MaskingError(
            f"{problem}, but what terms gives it has no weight per label",
            "give it a mask of that shape, or leave it out of terms and set reduction",
        )
    is_shifted = len(label_shape) == 2 and value.shape == (label_shape[0], label_shape[1] - 1)
    hint = ". Label 0 has no prediction, so use F.pad(losses, (1, 0))" if is_shifted else ""
    return MaskingError(
        f"{problem} but labels has {tuple(label_shape)}",
        f"return a scalar tensor, one loss per row, or one loss per label{hint}",
    )
