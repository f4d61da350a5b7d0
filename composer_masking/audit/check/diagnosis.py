"""Name the likely cause of a failed check, from the weights that the targets really got."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from composer.utils import dist
from torch import Tensor

from composer_masking.audit.check.reference.shares import Shares
from composer_masking.audit.check.report import Cause
from composer_masking.batches import Batch
from composer_masking.masks import MaskRule, has_row_labels, real_positions

ADD_WEIGHTING = "algorithms:\n  loss_token_weighting: {}"
# Weights read from a gradient also carry any z-loss and half-precision rounding.
_MATCH = 0.02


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


def gather_evidence(
    counted: Batch, trained: Batch, weights: Sequence[Tensor], shares: Shares, rule: MaskRule
) -> list[Evidence]:
    """``counted`` is the batch that was cut, and ``trained`` is it after microbatch transforms."""
    if has_row_labels(trained):
        counted, trained = map(_as_one_column, (counted, trained))
    if sum(map(len, weights)) != len(trained["labels"]):
        weights = []  # Rows were left out or added, so the rest cannot be told apart.
    shift, labelled = int(rule.shifts(trained)), trained["labels"] != rule.ignore_index
    key = "decoder_attention_mask" if rule.has_decoder(trained) else "attention_mask"
    real = real_positions(trained, key, labelled)
    on_padding = ~(real & real.roll(shift, 1))
    fresh = (counted["labels"][:, 1:] != rule.ignore_index).sum(1)
    cached = torch.as_tensor([float(each) for each in counted.get("loss_generating_tokens", fresh)])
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
    return [each for rank in dist.all_gather_object(evidence) for each in rank]


def _as_one_column(batch: Batch) -> Batch:
    return {key: batch[key][:, None] for key in ("labels", "loss_mask") if key in batch}


def weighting_causes(evidence: list[Evidence], rule: MaskRule, has_weighting: bool) -> list[Cause]:
    causes = []
    for kind in dict.fromkeys(_weighting_faults(evidence)):
        if not has_weighting:
            cure, yaml = "Add the algorithm:", ADD_WEIGHTING
        elif kind == "wrong_shift":
            cure = "Tell the algorithm what the model's loss does:"
            setting = str(not rule.shift_labels).lower()
            yaml = f"algorithms:\n  loss_token_weighting:\n    shift_labels: {setting}"
        else:
            cure, yaml = "Make the model's loss a mean over the labels that it is given.", None
        causes.append(Cause(kind, _EXPLANATIONS[kind], cure, yaml))
    return causes


def _weighting_faults(evidence: list[Evidence]) -> Iterator[str]:
    shown = [kind for each in evidence for kind, shows in each.shows.items() if shows]
    yield from shown
    scored = [each for each in evidence if each.mass > 0]
    masses = torch.tensor([each.mass for each in scored])
    if len(scored) < 2:
        return
    # Counts can differ by one in hundreds, so the closest fit wins, not the first good one.
    misfits = {
        kind: _misfit(masses, torch.tensor([each.counts[kind] for each in scored]))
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


def not_finite(has_weighting: bool) -> Cause:
    if has_weighting:
        return Cause(
            "not_finite",
            "NaN or infinity from real targets.",
            "Look at the model's weights and its precision.",
        )
    explanation = "NaN: a microbatch without targets divides 0 by 0."
    return Cause("not_finite", explanation, "Add the algorithm:", ADD_WEIGHTING)


def wrong_reference() -> Cause:
    return Cause(
        "wrong_reference",
        "Wrong reference: the run does not measure the policy against the model that it should.",
        "List any algorithm that changes the model first, or name the model under `reference`.",
    )


def unexplained(has_weighting: bool) -> Cause:
    if not has_weighting:
        return Cause("unknown", "No known cause fits.", "Add the algorithm:", ADD_WEIGHTING)
    cure = (
        "If the loss is your own, return it unreduced, shaped like the labels. Otherwise, check "
        "again without each other algorithm."
    )
    return Cause("unknown", "No known cause fits.", cure)


def dot(first: Tensor, second: Tensor) -> Tensor:
    """In float64, a piece at a time: a float32 sum over a whole model loses digits."""
    pieces = zip(first.split(2**22), second.split(2**22), strict=True)
    return torch.stack([a.double() @ b.double() for a, b in pieces]).sum()


def relative_error(actual: Tensor, expected: Tensor) -> float:
    gap = actual - expected
    squared = dot(gap, gap)
    return 0.0 if squared == 0 else float((squared / dot(expected, expected)).sqrt())


def _misfit(first: Tensor, second: Tensor) -> float:
    """How far two sets of weights are from being multiples of each other."""
    if not (first.sum() and second.sum()):
        return float(bool(first.sum() or second.sum()))
    return float((first / first.sum() - second / second.sum()).abs().sum())
