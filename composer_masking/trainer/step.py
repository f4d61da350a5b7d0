"""One training step, from top to bottom. At each ``yield``, Composer works until that cue."""

import copy
import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from composer import Event, State
from torch import Tensor

from composer_masking.errors import MaskingError
from composer_masking.loss.findings import Doubt, Findings
from composer_masking.loss.forward_pass import ForwardPass
from composer_masking.loss.graph import silent_zero, tensors_in
from composer_masking.loss.handover import offer_weights, weights_for_own_loss
from composer_masking.loss.model_loss import ModelLoss
from composer_masking.loss.terms import TOTAL, Term, add_up
from composer_masking.plan.microbatch import Microbatch
from composer_masking.plan.plan import Plan
from composer_masking.reductions import SEQUENCE_MARK
from composer_masking.trainer.cues import MICROBATCH, Script, after, before
from composer_masking.trainer.fit import Fit
from composer_masking.trainer.guard import TargetGuard
from composer_masking.trainer.link import Attempt
from composer_masking.trainer.ranks import retry_if_any_rank_is_out_of_memory
from composer_masking.trainer.verdict import RunAgain, settle


def train_step(fit: Fit, attempt: Attempt) -> Any:
    """Run the step, and again whenever something about the loss had to be measured first."""
    settled = Doubt.NONE
    while True:
        shows_graph = settled & Doubt.GRAPH
        try:
            with torch.compiler.set_stance("force_eager") if shows_graph else nullcontext():
                return attempt.run(_step(fit, attempt, Findings(settled)))
        except RunAgain as again:
            settled |= again.settled
        attempt.discard()


def _step(fit: Fit, attempt: Attempt, findings: Findings) -> Script:
    yield after(Event.BEFORE_TRAIN_BATCH)  # The last moment at which callbacks may edit the batch.
    retry_if_any_rank_is_out_of_memory(fit.state)
    plan = fit.plan(fit.state.batch)
    attempt.microbatches[:] = [microbatch.batch for microbatch in plan.microbatches]
    for microbatch in plan.microbatches:
        with _metrics_ignoring_fillers(fit.state, microbatch):
            yield from _microbatch(fit, plan, microbatch, findings)
    retry_if_any_rank_is_out_of_memory(fit.state)
    settle(fit, plan, findings)
    fit.link.plan = plan


def _microbatch(fit: Fit, plan: Plan, microbatch: Microbatch, findings: Findings) -> Script:
    state, head = fit.state, fit.head_for(microbatch)
    guard = TargetGuard(microbatch.batch, fit.weighting, findings)

    yield before(MICROBATCH)
    batch = state.batch
    if not guard.check(batch, "microbatch_transforms"):
        batch = state.device.batch_to_device(microbatch.batch)
    state.batch = head.present(batch, microbatch)  # Composer now copies this for the metrics.
    yield before(Event.BEFORE_FORWARD)
    state.batch = batch

    # The frozen models, then the body and the head.
    yield after(Event.BEFORE_FORWARD)
    if guard.check(state.batch, "a callback or the model", fixed=["loss_mask"]):
        batch = state.batch
    frozen_logits = {
        objective: model.scored_logits(batch, microbatch, fit.head_for(microbatch, model))
        for objective, model in fit.objectives.items()
    }
    retry_if_any_rank_is_out_of_memory(state)
    device = state.device.tensor_to_device(torch.zeros(0)).device
    loss_mask = weights_for_own_loss(fit.adapter, plan, microbatch, batch, device)
    state.batch = head.present(offer_weights(batch, loss_mask, to="forward"), microbatch)
    guard = TargetGuard(state.batch, fit.weighting, findings)
    SEQUENCE_MARK.was_compiled = False
    with head.running(microbatch, device):
        yield before(Event.AFTER_FORWARD)
    head.require_it_ran(state.outputs, microbatch)

    # The objectives' terms come first, as a fused loss may overwrite the logits.
    yield after(Event.BEFORE_LOSS)
    forward = ForwardPass(plan, microbatch, fit.adapter, head, state.outputs, loss_mask, findings)
    model_loss = ModelLoss(forward, fit.inference)
    added: list[Term] = []
    with _refusing_later(findings):
        for objective in fit.objectives:
            added.append(objective.term(forward, frozen_logits.pop(objective)))
        if added:
            model_loss.require_intact_logits()
    state.batch = offer_weights(state.batch, loss_mask, to="loss")

    # The model's own loss, as callbacks expect it.
    yield before(Event.AFTER_LOSS)
    with _refusing_later(findings):
        state.loss = model_loss.reduce(state.loss)

    # Its terms, each scaled to its part of the whole batch's loss.
    yield after(Event.BEFORE_BACKWARD)
    guard.check(state.batch, "a callback or the model", fixed=[])
    own_loss, parts = state.loss, None
    with _refusing_later(findings):
        own_coefficient = math.prod(each.own_loss_coefficient for each in fit.objectives)
        parts = add_up(model_loss.terms(own_loss, added, own_coefficient), plan, state.outputs)
    if parts is None:
        state.loss = _only_to_run_backward(own_loss, state.outputs, device)
    elif isinstance(own_loss, dict) or len(parts) > 2:
        findings.note_loss_keys(parts)
        state.loss = parts
    else:
        state.loss = parts[TOTAL]
    retry_if_any_rank_is_out_of_memory(state)

    yield before(Event.AFTER_BACKWARD)
    state.loss = own_loss
    yield after(MICROBATCH)


@contextmanager
def _refusing_later(findings: Findings) -> Iterator[None]:
    try:
        yield
    except MaskingError as error:
        findings.refuse(str(error))


def _only_to_run_backward(loss: Any, outputs: Any, device: torch.device) -> Tensor:
    """The step will be refused, but the other ranks wait in backward until then."""
    zero = torch.zeros((), device=device, requires_grad=True)
    return zero + silent_zero(tensors_in([loss, outputs]), live=[])


@contextmanager
def _metrics_ignoring_fillers(state: State, microbatch: Microbatch) -> Iterator[None]:
    """Composer updates copies, as skipping the update could skip a collective."""
    metrics = state.train_metrics
    if not (microbatch.is_filler and metrics):
        yield
        return
    for metric in metrics.values():
        state.device.module_to_device(metric)
    state.train_metrics = copy.deepcopy(metrics)
    try:
        yield
    finally:
        state.train_metrics = metrics
