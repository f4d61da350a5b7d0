"""One training step, from top to bottom. At each ``yield``, Composer works until that cue."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from composer import Event, State
from torch import Tensor

from composer_masking.errors import MaskingError
from composer_masking.heads.lazy_outputs import LazyOutputs
from composer_masking.loss.findings import Doubt, Findings
from composer_masking.loss.forward_pass import ForwardPass
from composer_masking.loss.graph import silent_zero, tensors_in
from composer_masking.loss.handover import offer_weights, weights_for_own_loss
from composer_masking.loss.model_loss import ModelLoss
from composer_masking.loss.terms import TOTAL, Term, add_up
from composer_masking.plan.counts import Unit
from composer_masking.plan.microbatch import Microbatch
from composer_masking.plan.plan import Plan
from composer_masking.reductions import SEQUENCE_MARK
from composer_masking.trainer.cues import MICROBATCH, Script, after, before
from composer_masking.trainer.fit import Fit
from composer_masking.trainer.guard import InputGuard, TargetGuard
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
        if settled & Doubt.INPUTS:
            fit.stages.turn_off("remove_padding", "a callback changes a microbatch's inputs")
        if settled & Doubt.LOGITS:
            fit.stages.turn_off("chunk_logits", "a callback changes or trains on the logits")
        attempt.discard()


def _step(fit: Fit, attempt: Attempt, findings: Findings) -> Script:
    yield after(Event.BEFORE_TRAIN_BATCH)  # The last moment at which callbacks may edit the batch.
    retry_if_any_rank_is_out_of_memory(fit.state)
    plan = fit.plan(fit.state.batch)
    attempt.microbatches[:] = [microbatch.batch for microbatch in plan.microbatches]
    try:
        for microbatch in plan.microbatches:
            with _metrics_ignoring_fillers(fit.state, microbatch):
                yield from _microbatch(fit, plan, microbatch, findings)
    finally:
        fit.forget_the_pass()
    findings.void_the_step(Doubt.MODEL, when=fit.finds_modifications())
    retry_if_any_rank_is_out_of_memory(fit.state)
    settle(fit, plan, findings)
    fit.link.plan = plan


def _microbatch(fit: Fit, plan: Plan, microbatch: Microbatch, findings: Findings) -> Script:
    state, run = fit.state, fit.model_pass(fit.rig, microbatch)
    head, guard = run.head, TargetGuard(microbatch.batch, fit.weighting, findings)
    input_guard = InputGuard(microbatch, fit.adapter.model, findings)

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
    input_guard.check(batch)
    fit.watch_new_hooks()
    recipe = fit.recipe(batch, microbatch, plan)
    retry_if_any_rank_is_out_of_memory(state)
    loss_mask = weights_for_own_loss(fit.adapter, plan, microbatch, batch, fit.device)
    batch = head.present(offer_weights(batch, loss_mask, to="forward"), microbatch)
    guard = TargetGuard(batch, fit.weighting, findings)
    state.batch, SEQUENCE_MARK.was_compiled = run.inputs(batch), False
    with run.forward():
        yield before(Event.AFTER_FORWARD)
        outputs = state.outputs = head.complete(state.outputs, microbatch, recipe)
    state.batch = batch

    # The objectives' terms come first, as a fused loss may overwrite the logits.
    yield after(Event.BEFORE_LOSS)
    outputs = outputs if isinstance(outputs, LazyOutputs) else state.outputs
    forward = ForwardPass(plan, microbatch, fit.adapter, head, outputs, loss_mask, findings)
    model_loss = ModelLoss(forward, fit.inference)
    added: list[Term] = []
    with _refusing_later(findings):
        compared = head.compare(outputs, microbatch, recipe)
        for each in recipe.comparisons:
            added.append(Term(each.name, *compared[each.name], Unit.TARGETS, each.coefficient))
        if fit.tuning is not None:
            added += fit.tuning.terms(forward, batch)
        if added:
            model_loss.require_intact_logits()
    recipe = replace(recipe, comparisons=[])  # This frees the frozen models' logits.
    state.batch = offer_weights(state.batch, loss_mask, to="loss")

    # The model's own loss, as callbacks expect it.
    with head.taking_the_loss(outputs):
        yield before(Event.AFTER_LOSS)
    with _refusing_later(findings):
        state.loss = model_loss.reduce(state.loss)
    as_reduced, versions = state.loss, [each._version for each in tensors_in(state.loss)]

    # Its terms, each scaled to its part of the whole batch's loss.
    yield after(Event.BEFORE_BACKWARD)
    guard.check(state.batch, "a callback or the model", fixed=[])
    own_loss, parts = state.loss, None
    if fit.tuner is not None and own_loss is not as_reduced:
        findings.refuse(
            f"a callback or an algorithm replaced the loss, which {fit.tuner.objective.name} does "
            "not train on; take it out"
        )
    if own_loss is not as_reduced or versions != [each._version for each in tensors_in(own_loss)]:
        fit.rig.hooks.suspect_the_readers()
    if isinstance(outputs, LazyOutputs) and microbatch.targets:
        is_as_computed = state.outputs is outputs and outputs.is_trained_as_computed(own_loss)
        findings.void_the_step(Doubt.LOGITS, when=not is_as_computed)
    on_the_graph = outputs.computed.loss if isinstance(outputs, LazyOutputs) else state.outputs
    with _refusing_later(findings):
        terms = model_loss.terms(own_loss, added, recipe.own_coefficient)
        parts = add_up(terms, plan, on_the_graph)
        findings.loss = findings.loss + parts[TOTAL].detach()
    if parts is None:
        state.loss = _only_to_run_backward(own_loss, on_the_graph, fit.device)
    elif isinstance(own_loss, dict) or len(parts) > 2:
        findings.note_loss_keys(parts)
        state.loss = parts
    else:
        state.loss = parts[TOTAL]
    retry_if_any_rank_is_out_of_memory(state)

    with run.backward():
        yield before(Event.AFTER_BACKWARD)
    state.loss = own_loss
    yield after(Event.AFTER_BACKWARD)
    with head.updating_metrics(outputs):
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
