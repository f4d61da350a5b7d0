"""Decide with all ranks whether the optimizer may use a step."""

import functools
import math
import operator
import zlib
from typing import Any

from composer.core import Precision
from composer.utils import dist
from torch import Tensor
from torch.nn.utils import get_total_norm

from composer_masking.errors import MaskingError
from composer_masking.loss.findings import Doubt, Findings
from composer_masking.loss.graph import local_part
from composer_masking.loss.handover import offer_weights
from composer_masking.plan.plan import Plan
from composer_masking.trainer.apart import leaving_no_trace
from composer_masking.trainer.fit import Fit
from composer_masking.trainer.ranks import gather


class RunAgain(Exception):
    """The step was run on an assumption, and what it needs has been measured since."""

    def __init__(self, settled: Doubt) -> None:
        self.settled = settled


def settle(fit: Fit, plan: Plan, findings: Findings) -> None:
    """Raise any rank's refusal on all of them. Without doubts, this takes one collective."""
    refusals, warnings = findings.read()
    keys = list(findings.loss_keys)
    # What a step found under a wrong assumption says nothing.
    is_sound = not findings.doubts & Doubt.VOIDS_THE_STEP
    error = MaskingError(refusals[0]) if refusals and is_sound else None
    are_finite = math.isfinite(findings.loss), _has_finite_gradient(fit)
    ranks = gather(
        fit.state, [findings.doubts, zlib.crc32(repr(keys).encode()), *are_finite], error
    )
    their_doubts, checksums, finite_losses, finite_gradients = zip(*ranks, strict=True)
    doubts = functools.reduce(operator.or_, (Doubt(int(each)) for each in their_doubts))
    if doubts:
        is_void = fit.inference.measure(doubts, functools.partial(_run_apart, fit), plan, findings)
        refusals, more_warnings = findings.read()
        warnings += more_warnings
        votes = gather(fit.state, [is_void], MaskingError(refusals[0]) if refusals else None)
        # After a forward pass alone, FSDP keeps gathered weights that the optimizer would not see.
        if any(vote for (vote,) in votes) or fit.state.fsdp_enabled:
            raise RunAgain(doubts)
    if len(set(checksums)) > 1:
        # Composer would add up unrelated entries, or wait for one that never comes.
        raise MaskingError(
            f"the entries of the loss differ between ranks: {dist.all_gather_object(keys)}; "
            "return the same keys in the same order, even when an entry is empty"
        )
    for message in warnings:
        fit.notices.warn(message)
    fit.note_finiteness(loss=all(finite_losses), gradient=all(finite_gradients))


def _has_finite_gradient(fit: Fit) -> bool:
    """An fp16 scaler overflows on purpose, and skips that step. Below 1, its scale is no cause."""
    scaler = fit.state.scaler
    if fit.state.precision == Precision.AMP_FP16 and scaler is not None and scaler.get_scale() >= 1:
        return True
    found = (each.grad for each in fit.adapter.model.parameters() if each.grad is not None)
    gradients = list(map(local_part, found))
    gradients = [each.coalesce().values() if each.is_sparse else each for each in gradients]
    # The norm is quick, and overflows before its entries do.
    return bool(get_total_norm(gradients).isfinite()) or all(
        each.isfinite().all() for each in gradients
    )


def _run_apart(fit: Fit, batch: Any, weights: Tensor | None) -> Any:
    state, model = fit.state, fit.adapter.model
    weights = None if weights is None else state.device.tensor_to_device(weights)
    try:
        with leaving_no_trace(state, model):
            batch = fit.data_spec.microbatch_transforms(state.device.batch_to_device(batch))
            batch = offer_weights(batch, weights, to="forward")
            return model.loss(model(batch), offer_weights(batch, weights, to="loss"))
    except Exception:
        return None  # A loss may need gradients, for instance.
