"""Name the cause of a failed check in a user's own loss, and the `terms` that cure it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from composer_masking.audit.check.reference.entries import Entry
from composer_masking.audit.check.reference.shares import SEQUENCES, SUM, TARGETS, TOKENS
from composer_masking.audit.check.report import Cause

_MEANS = {TARGETS: "the targets", TOKENS: "all real tokens", SEQUENCES: "the rows"}
_UNREDUCED = "Return it unreduced, shaped like the labels, or as one loss for each row."


def _called(name: str) -> str:
    return "The loss" if name == "loss" else f"The loss's entry {name!r}"


def beyond_terms(entries: Mapping[str, Entry], has_weighting: bool) -> list[Cause]:
    """Entries that no declaration can mend."""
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
    """What trying has shown a scalar to be a mean over, where ``terms`` says otherwise."""
    return {
        name: entry.over
        for name, entry in entries.items()
        if entry.is_scalar
        and entry.over in _MEANS
        and entry.over != declared.get(name, TARGETS)
        and (name != "total" or len(entries) == 1)
    }


def wrong_denominator(terms: Mapping[str, str], *, is_cured: bool | None) -> Cause:
    """``is_cured`` is None where another fault hides the answer."""
    found = " ".join(
        f"{_called(name)} is a mean over {_MEANS[over]}." for name, over in terms.items()
    )
    explanation = f"Wrong denominator. {found}"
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
