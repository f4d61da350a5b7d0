"""Replay a failed check to name its likely cause, and to try its cure."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from composer.utils import dist
from torch import Tensor

from composer_masking.audit.check.checker import KEPT_KEYS, Failure
from composer_masking.audit.check.reference.entries import Entry
from composer_masking.audit.check.reference.model import Declared
from composer_masking.audit.check.reference.picking import one_document_to_a_row
from composer_masking.audit.check.reference.shares import SEQUENCES, SUM, TARGETS, TOKENS, Shares
from composer_masking.audit.check.reference.tuning import TuningReference
from composer_masking.audit.check.tolerance import compare, dot, relative_error
from composer_masking.audit.report import Cause, CheckReport
from composer_masking.batches import Batch, by_name
from composer_masking.config import WeightingOptions
from composer_masking.errors import MaskingError
from composer_masking.hosts.composer.algorithms import (
    Distillation,
    LossTokenWeighting,
    SkipMaskedTokens,
    StepAlgorithm,
)
from composer_masking.hosts.composer.check.replay import Replayer
from composer_masking.masks import MaskRule, has_row_labels, real_positions

ADD_WEIGHTING = "algorithms:\n  loss_token_weighting: {}"
# Weights read from a gradient also carry any z-loss and half-precision rounding.
_MATCH = 0.02
_MEANS = {TARGETS: "the targets", TOKENS: "all real tokens", SEQUENCES: "the rows"}
_UNREDUCED = "Return it unreduced, shaped like the labels, or as one loss for each row."


@dataclass
class Evidence:
    """One microbatch: whether each fault shows in it, and the counts that could explain it."""

    shows: dict[str, bool]
    mass: float  # The weight that it really got.
    counts: dict[str, float]


_EXPLANATIONS = {
    "padding_trained": "Padding trained: labels on padding, or right after it, are in the loss.",
    "loss_mask_ignored": "loss_mask ignored: the targets do not get the weights that it gives.",
    "stale_counts": "Stale counts: the labels changed after their targets had been counted.",
    "weighted_by_rows": "Weighted by rows: each microbatch counts by its rows, not by its targets.",
    "wrong_shift": "Wrong shift: the targets are counted one position off from those scored.",
    "weighted_by_input_tokens": "Weighted by input tokens: prompts count as if they were targets. "
    "A DataSpec needs a count of each type, as composer_masking.get_token_counts returns them.",
}
_WRONG_REFERENCE = Cause(
    "wrong_reference",
    "Wrong reference: the run does not measure the policy against the model that it should.",
    "List any algorithm that changes the model first, or name the model under `reference`.",
)
_UNKNOWN = Cause(
    "unknown",
    "No known cause fits.",
    "If the loss is your own, return it unreduced, shaped like the labels. Otherwise, check again "
    "without each other algorithm.",
)
_NOT_FINITE = Cause(
    "not_finite",
    "NaN or infinity from real targets.",
    "Look at the model's weights and its precision.",
)


def gather_evidence(
    counted: Batch, trained: Batch, weights: Sequence[Tensor], shares: Shares, rule: MaskRule
) -> list[Evidence]:
    """Return each microbatch's evidence, from the batch as it was counted and as it was trained."""
    if has_row_labels(trained):
        counted, trained = map(_as_one_column, (counted, trained))
    if sum(map(len, weights)) != len(trained["labels"]):
        weights = []  # Rows were left out or added, so the rest cannot be told apart.
    shift, labelled = int(rule.shifts(trained)), trained["labels"] != rule.ignore_index
    key = "decoder_attention_mask" if rule.has_decoder(trained) else "attention_mask"
    real = real_positions(trained, key, labelled)
    on_padding = ~(real & real.roll(shift, 1))
    fresh = (counted["labels"][:, 1:] != rule.ignore_index).sum(1)
    cached = torch.as_tensor(
        [float(count) for count in counted.get("loss_generating_tokens", fresh)]
    )
    before_transform = (counted["labels"][:, shift:] != rule.ignore_index).sum(1)
    stale = cached if (cached != fresh).any() else before_transform

    evidence, start = [], 0
    for got in weights:
        rows, start = slice(start, start + len(got)), start + len(got)
        if got.shape != labelled[rows].shape:
            continue
        got = got.nan_to_num(0.0)
        # Where the model would score if it shifted the other way, by position of the logits.
        other_ways = torch.stack([labelled[rows], shares.scored[rows]]).roll(shift - 1, 2)
        other_ways[..., -1] &= bool(shift)
        is_scored, exact = (got > 0).roll(shift, 1), shares.of_targets[rows]
        is_shifted = any(torch.equal(got > 0, other_way) for other_way in other_ways)
        is_shifted &= not torch.equal(is_scored, exact > 0)
        shows = {
            "wrong_shift": is_shifted,
            "padding_trained": not is_shifted and bool((is_scored & on_padding[rows]).any()),
            "loss_mask_ignored": "loss_mask" in trained
            and not is_shifted
            and _misfit(got.roll(shift, 1)[~on_padding[rows]], exact[~on_padding[rows]]) > _MATCH,
        }
        counts = {
            "exact": float(exact.sum()),
            "as_scored": float(is_scored.sum()),
            "stale_counts": float(stale[rows].sum()),
            "weighted_by_rows": float(len(got)),
            "wrong_shift": float(labelled[rows, 1 - shift :].sum()),
            "weighted_by_input_tokens": float(real[rows].sum()),
        }
        evidence.append(Evidence(shows, float(got.sum()), counts))
    return [item for rank in dist.all_gather_object(evidence) for item in rank]


def _as_one_column(batch: Batch) -> Batch:
    return {key: batch[key][:, None] for key in ("labels", "loss_mask") if key in batch}


def _cause_of(fault: str, rule: MaskRule) -> Cause:
    if fault != "wrong_shift":
        cure = "Make the model's loss a mean over the labels that it is given."
        return Cause(fault, _EXPLANATIONS[fault], cure)
    setting = str(not rule.shift_labels).lower()
    yaml = f"algorithms:\n  loss_token_weighting:\n    shift_labels: {setting}"
    return Cause(
        fault, _EXPLANATIONS[fault], "Tell the algorithm what the model's loss does:", yaml
    )


def _cured_by_weighting(cause: Cause) -> Cause:
    return replace(cause, cure="Add the algorithm:", yaml=ADD_WEIGHTING)


def _weighting_faults(evidence: list[Evidence]) -> Iterator[str]:
    shown = [kind for microbatch in evidence for kind, shows in microbatch.shows.items() if shows]
    yield from shown
    scored = [microbatch for microbatch in evidence if microbatch.mass > 0]
    masses = torch.tensor([microbatch.mass for microbatch in scored])
    if len(scored) < 2:
        return
    # Counts can differ by one in hundreds, so the closest fit wins, not the first good one.
    misfits = {
        kind: _misfit(masses, torch.tensor([microbatch.counts[kind] for microbatch in scored]))
        for kind in scored[0].counts
    }
    best = next(kind for kind in misfits if misfits[kind] <= min(misfits.values()) + 1e-6)
    if misfits[best] > _MATCH:
        return
    if best == "as_scored" and "padding_trained" not in shown:
        yield "loss_mask_ignored"
    elif best not in ("exact", "as_scored"):
        yield best


def constant_factor(gradient: Tensor, reference: Tensor, tolerance: float) -> Cause | None:
    factor = float(dot(gradient, reference) / dot(reference, reference))
    if not (abs(factor - 1) > tolerance >= relative_error(gradient, factor * reference)):
        return None
    return Cause(
        "constant_factor",
        f"A constant factor: the gradient points the right way but is {factor:.4g} times as long.",
        "Remove whatever in the model or under `algorithms:` scales the loss, for instance by the "
        "world size or the number of microbatches. Composer already divides by both.",
    )


def _misfit(first: Tensor, second: Tensor) -> float:
    """Return how far two sets of weights are from being multiples of each other."""
    if not (first.sum() and second.sum()):
        return float(bool(first.sum() or second.sum()))
    return float((first / first.sum() - second / second.sum()).abs().sum())


def _called(name: str) -> str:
    return "The loss" if name == "loss" else f"The loss's entry {name!r}"


def beyond_terms(entries: Mapping[str, Entry], has_weighting: bool) -> list[Cause]:
    """Return a cause for each entry of the loss that no declaration can mend."""
    causes, also = [], "" if has_weighting else " Then add loss_token_weighting."
    for name, entry in entries.items():
        if entry.over == SUM:
            explanation = (
                f"{_called(name)} is a sum, and Composer averages over microbatches, so it grows "
                "with their size."
            )
            causes.append(Cause("loss_is_a_sum", explanation, _UNREDUCED + also))
        elif not entry.is_a_mean:
            explanation = f"{_called(name)} is no mean over the targets, the tokens or the rows."
            cure = (
                "If it is a mean over a column of the batch, name that column in `terms`. If it is "
                f"a statistic of the microbatch, no setting makes it exact. Otherwise: {_UNREDUCED}"
            ) + also
            causes.append(Cause("not_a_mean", explanation, cure))
    return causes


def missing_terms(entries: Mapping[str, Entry], declared: Mapping[str, Any]) -> dict[str, str]:
    """Return what trying has shown a scalar to be a mean over, where ``terms`` says otherwise."""
    return {
        name: entry.over
        for name, entry in entries.items()
        if entry.is_scalar
        and entry.over in _MEANS
        and entry.over != declared.get(name, TARGETS)
        and (name != "total" or len(entries) == 1)
    }


def wrong_denominator(terms: Mapping[str, str], *, is_cured: bool | None) -> Cause:
    """Return the cause that prints ``terms``. ``is_cured`` is None if another fault hides that."""
    means = " ".join(
        f"{_called(name)} is a mean over {_MEANS[over]}." for name, over in terms.items()
    )
    explanation = f"Wrong denominator. {means}"
    if is_cured is False:
        return Cause(
            "wrong_denominator", explanation, f"Declaring that is not enough. {_UNREDUCED}"
        )
    lines = "".join(f"\n      {name}: {over}" for name, over in terms.items())
    yaml = f"algorithms:\n  loss_token_weighting:\n    terms:{lines}"
    cure = "Declare that. With this, the check passes:" if is_cured else "Declare that too:"
    return Cause("wrong_denominator", explanation, cure, yaml)


def despite_weighting(cause: Cause) -> Cause:
    cure = "Adding loss_token_weighting is not enough. Add it, and check again to see what is left."
    return replace(cause, cure=cure, yaml=None) if cause.yaml else cause


@dataclass(frozen=True)
class Explainer:
    """Replays a failed step to find its cause, and to try each cure before it is printed."""

    replayer: Replayer
    declared: Declared
    has_weighting: bool
    #: From a batch to what the model gets.
    transformed: Callable[[Any], Any]

    def causes(self, failure: Failure, report: CheckReport) -> list[Cause]:
        batch, comparison, reference = failure.batch, failure.comparison, failure.reference
        if comparison.max_positions is not None:
            return [KEPT_KEYS]  # It is the last replay, and the others passed.
        if isinstance(reference, TuningReference):
            self.replayer.run(batch, comparison.microbatch_size)
            used = sum(dist.all_gather_object(self.replayer.probe.reference_logprob))
            is_right = math.isclose(used, reference.reference_logprob, rel_tol=report.tolerance)
            return [_WRONG_REFERENCE if used and not is_right else _UNKNOWN]

        def passes_with(terms: Mapping[str, str]) -> bool:
            options = vars(WeightingOptions.of(self.declared))
            cure = LossTokenWeighting(**{**options, "terms": {**self.declared.terms, **terms}})
            sizes = [
                compared.microbatch_size
                for compared in report.comparisons
                if compared.step == comparison.step
            ]
            try:
                replays = (self.replayer.run(batch, size, weighting=cure) for size in sizes)
                return all(
                    compare(0, 0, replay.measurement, failure.expected, report.tolerance).passed
                    for replay in replays
                )
            except MaskingError:
                return False

        causes = beyond_terms(reference.entries, self.has_weighting)
        if terms := missing_terms(reference.entries, self.declared.terms):
            is_cured = None if causes else passes_with(terms)
            causes.append(wrong_denominator(terms, is_cured=is_cured))
        if causes:
            return causes
        causes = self._weighting_causes(failure, report)
        if any(cause.yaml == ADD_WEIGHTING for cause in causes) and not passes_with({}):
            return list(map(despite_weighting, causes))
        return causes

    def _weighting_causes(self, failure: Failure, report: CheckReport) -> list[Cause]:
        batch, comparison, reference = failure.batch, failure.comparison, failure.reference
        size, causes = comparison.microbatch_size, []
        # These two move the logits or add to their gradient, which would blur the weights.
        replay = self.replayer.run(
            batch, size, without=(SkipMaskedTokens, Distillation), watch_logits=True
        )
        rule, cut = reference.subject.rule, one_document_to_a_row(replay.batch, self.declared)
        batches = cut, self.transformed(cut)
        counted, trained = (by_name(rows, self.declared.target_key) for rows in batches)
        evidence = gather_evidence(counted, trained, replay.weights, reference.shares, rule)
        if not math.isfinite(comparison.gradient_error + comparison.loss):
            empty = Cause("not_finite", "NaN: a microbatch without targets divides 0 by 0.", "")
            causes.append(_NOT_FINITE if self.has_weighting else _cured_by_weighting(empty))
        gradients = failure.measured.gradient, failure.expected.gradient
        if factor := constant_factor(*gradients, report.tolerance):
            return [*causes, factor]
        causes += [_cause_of(kind, rule) for kind in dict.fromkeys(_weighting_faults(evidence))]
        causes = causes or [_UNKNOWN]
        return causes if self.has_weighting else list(map(_cured_by_weighting, causes))

    def stock_and_exact(self, batch: Any, size: int, reference: Any) -> dict[str, Any]:
        if isinstance(reference, TuningReference):
            raise MaskingError("--plot draws a cross-entropy's weights, and this run has none")
        batch = one_document_to_a_row(batch, self.declared)
        weights = self.replayer.run(
            batch, size, without=(StepAlgorithm,), watch_logits=True
        ).weights
        exact = reference.shares.of_targets
        if not weights or torch.cat(weights).shape != exact.shape:
            raise MaskingError("--plot reads the weights from logits, and this model returns none")
        stock = torch.cat(weights).nan_to_num(0.0).roll(reference.shift, 1)
        shown, scale = (stock > 0) | (exact > 0), reference.shares.num_targets

        def from_all_ranks(values: torch.Tensor) -> list[float]:
            ranks = dist.all_gather_object((scale * values[shown]).tolist())
            return [value for rank in ranks for value in rank]

        return {
            "microbatch_size": size,
            "stock": from_all_ranks(stock),
            "exact": from_all_ranks(exact),
        }
