"""One training step under Composer, from top to bottom.

Composer itself calls the model, the loss and backward, so that callbacks see its usual events. At
each ``yield`` it works until that point, and these functions then prepare what it does next.
"""

import copy
import functools
import operator
import zlib
from collections.abc import Generator, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from composer import Event, State
from torch import Tensor

from composer_masking.engine.auto_bound import RepeatStep
from composer_masking.engine.finiteness import conclude
from composer_masking.engine.losses import StepLoss
from composer_masking.engine.model_pass import ModelPass
from composer_masking.engine.step import Step
from composer_masking.errors import MaskingError
from composer_masking.heads.base import ChunkedPredictions, DenseHead
from composer_masking.hosts.composer.fit import Fit
from composer_masking.hosts.composer.guards import (
    DeferredErrors,
    InputGuard,
    RetryReason,
    TargetGuard,
)
from composer_masking.hosts.composer.host import retry_if_any_rank_is_out_of_memory
from composer_masking.hosts.composer.inference import (
    ForwardPass,
    inject_loss_mask,
    traced_loss_mask,
)
from composer_masking.hosts.composer.link import (
    MICROBATCH,
    HookPoint,
    MicrobatchLoop,
    StepGenerator,
    after,
    before,
)
from composer_masking.hosts.composer.model_loss import ModelLoss, require_intact_logits
from composer_masking.hosts.composer.outputs import LazyOutputs
from composer_masking.loss import TOTAL, Term, add_up, silent_zero
from composer_masking.plan.columns import tensors_in
from composer_masking.plan.layout import Microbatch
from composer_masking.plan.plan import Plan
from composer_masking.reductions import SEQUENCE_MARK


class RetryStep(Exception):
    """The step was run on an assumption, and what it needs has been measured since."""

    def __init__(self, reasons: RetryReason) -> None:
        self.reasons = reasons


def train_step(fit: Fit, loop: MicrobatchLoop) -> Any:
    """Run the step, and again if the loss had to be measured first, or memory has run out."""
    retried, stages = RetryReason.NONE, fit.planner.stages
    while True:
        shows_graph = retried & RetryReason.GRAPH
        try:
            eager = torch.compiler.set_stance("force_eager") if shows_graph else nullcontext()
            with eager, fit.host.bound.recovering():
                return loop.run(_step(fit, loop, DeferredErrors(retried)))
        except RetryStep as retry:
            retried |= retry.reasons
        except RepeatStep:
            pass
        if retried & RetryReason.INPUTS:
            stages.turn_off("remove_padding", "a callback changes a microbatch's inputs")
        if retried & RetryReason.LOGITS:
            stages.keep_every_logit("a callback changes or trains on the logits")
        loop.discard()


def _step(fit: Fit, loop: MicrobatchLoop, deferred: DeferredErrors) -> StepGenerator:
    yield after(Event.BEFORE_TRAIN_BATCH)  # The last moment at which callbacks may edit the batch.
    retry_if_any_rank_is_out_of_memory(fit.state)
    plan, step_loss = fit.plan(fit.state.batch)
    whole, stages = fit.state.batch, fit.planner.stages
    loop.microbatches[:] = [whole] * len(plan.microbatches)  # Each is set in its turn.
    ruled_out = stages.ruled_out
    bound = fit.host.bound
    with bound.checkpointing(), fit.planner.running(plan, 0, fit.stock_microbatches(plan)) as step:
        for index, microbatch in enumerate(plan.microbatches):
            if index == plan.num_microbatches - 1:
                bound.meet(is_last=True)
            loop.microbatches[index] = microbatch.batch
            with _metrics_ignoring_fillers(fit.state, microbatch):
                guard = TargetGuard(microbatch.batch, fit.weighting, deferred)
                yield before(MICROBATCH)  # Composer runs the DataSpec's microbatch_transforms.
                model_pass = step.start(index, microbatch)
                forward, added, guard = yield from _forward(fit, step, step_loss, model_pass, guard)
                yield from _loss_and_backward(fit, model_pass, forward, added, guard)
                del forward, added  # Or the next forward pass would run beside these logits.
            loop.microbatches[index] = whole
        stages.rescan()
    deferred.retry_if(RetryReason.MODEL, when=stages.ruled_out != ruled_out)
    retry_if_any_rank_is_out_of_memory(fit.state)
    _finalize(fit, plan, deferred, step_loss.error if step_loss else None)
    fit.link.plan = plan


def _forward(
    fit: Fit, step: Step, step_loss: StepLoss | None, model_pass: ModelPass, guard: TargetGuard
) -> Generator[HookPoint, None, tuple[ForwardPass, list[Term], TargetGuard]]:
    """Run any teacher and the model. Return the pass, our objectives' terms, and a guard."""
    state: Any = fit.state
    head, microbatch, plan, deferred = (
        model_pass.head,
        model_pass.microbatch,
        step.plan,
        guard.deferred,
    )
    input_guard = InputGuard(microbatch, fit.driver, deferred)

    batch = state.batch
    if not guard.check(batch, "microbatch_transforms"):
        batch = fit.host.to_device(microbatch.batch)
    state.batch = head.with_labels(batch, microbatch)  # Composer now copies this for the metrics.
    yield before(Event.BEFORE_FORWARD)
    state.batch = batch

    yield after(Event.BEFORE_FORWARD)
    if guard.check(state.batch, "a callback or the model", fixed=["loss_mask"]):
        batch = state.batch
    input_guard.check(batch)
    fit.planner.stages.watch_hooks()
    spec = step_loss.spec if step_loss else step.loss_spec(batch, microbatch)
    fit.host.before_collective()  # DDP's forward pass may make one.
    loss_mask = traced_loss_mask(fit.driver, plan, microbatch, batch, model_pass.device)
    batch = head.with_labels(inject_loss_mask(batch, loss_mask, to="forward"), microbatch)
    guard = TargetGuard(batch, fit.weighting, deferred)
    state.batch, SEQUENCE_MARK.was_compiled, lazy = model_pass.inputs(batch), False, None
    with model_pass.forward():
        yield before(Event.AFTER_FORWARD)  # Composer calls the model.
        predictions = None if isinstance(head, DenseHead) else model_pass.read(state.outputs, spec)
        if isinstance(predictions, ChunkedPredictions):
            lazy = state.outputs = LazyOutputs(state.outputs, predictions, fit.driver)
    state.batch = batch

    # The objectives' terms come before the model's loss, as a fused one may overwrite the logits.
    yield after(Event.BEFORE_LOSS)
    outputs = state.outputs if lazy is None else lazy
    forward = ForwardPass(
        plan, microbatch, fit.driver, head, outputs, loss_mask, deferred, spec.own_coefficient
    )
    added: list[Term] = []
    with _refusing_later(deferred):
        if spec.teacher_loss:
            added.append(forward.head_output().teacher_term(spec))
        if step_loss is not None:
            added += step_loss.terms(
                model_pass.scores(forward.head_output(), spec), microbatch, batch
            )
        if added:
            require_intact_logits(forward)
    state.batch = inject_loss_mask(state.batch, loss_mask, to="loss")
    return forward, added, guard


def _loss_and_backward(
    fit: Fit, model_pass: ModelPass, forward: ForwardPass, added: list[Term], guard: TargetGuard
) -> StepGenerator:
    """Turn the model's own loss into terms, and train on their part of the whole batch's loss."""
    state, deferred, model = fit.state, forward.deferred, fit.driver.model
    model_loss = ModelLoss(forward, fit.inference)
    lazy = forward.outputs if isinstance(forward.outputs, LazyOutputs) else None
    with nullcontext() if lazy is None else lazy.standing_in(model, for_metrics=False):
        yield before(Event.AFTER_LOSS)  # Composer calls the model's loss().
    with _refusing_later(deferred):
        state.loss = model_loss.reduce(state.loss)
    as_reduced, versions = state.loss, _versions(state.loss)

    yield after(Event.BEFORE_BACKWARD)
    guard.check(state.batch, "a callback or the model", fixed=[])
    own_loss = state.loss
    if fit.objective is not None and own_loss is not as_reduced:
        problem = "a callback or an algorithm replaced the loss"
        problem += f", which {fit.objective.name} does not train on"
        deferred.refuse(MaskingError(problem, "take it out"))
    if own_loss is not as_reduced or versions != _versions(own_loss):
        fit.runner.hooks.suspect_the_readers()
    if lazy is not None and model_pass.microbatch.targets:
        is_as_computed = state.outputs is lazy and lazy.is_trained_as_computed(own_loss)
        deferred.retry_if(RetryReason.LOGITS, when=not is_as_computed)
    state.loss = _scaled_loss(
        model_loss, own_loss, added, state.outputs if lazy is None else lazy.own_loss, model_pass
    )
    retry_if_any_rank_is_out_of_memory(state)
    with model_pass.backward():
        yield before(Event.AFTER_BACKWARD)  # Composer calls backward.
    state.loss = own_loss

    yield after(Event.AFTER_BACKWARD)
    with nullcontext() if lazy is None else lazy.standing_in(model, for_metrics=True):
        yield after(MICROBATCH)  # Composer updates the train metrics.


def _scaled_loss(
    model_loss: ModelLoss, own_loss: Any, added: list[Term], outputs: Any, model_pass: ModelPass
) -> Any:
    """Return the loss that Composer logs and runs backward on, as a tensor or a dict."""
    plan, deferred = model_loss.forward.plan, model_loss.forward.deferred
    with _refusing_later(deferred):
        terms = model_loss.terms(own_loss, added)
        # Composer averages over all microbatches of all ranks.
        scale = plan.num_microbatches * len(plan.ranks)
        parts = add_up(terms, plan, outputs, scale=scale, live=model_pass.live)
        if plan.global_counts.targets and all(t.is_empty or not t.is_trained for t in terms):
            # SAM takes a rank's loss of exactly 0 for a failure, and skips the second pass that the
            # other ranks wait for. This is far below anything that a log can show.
            parts[TOTAL] = parts[TOTAL] + 1e-30
        deferred.loss = deferred.loss + parts[TOTAL].detach()
        if not (isinstance(own_loss, dict) or len(parts) > 2):
            return parts[TOTAL]
        deferred.loss_keys |= dict.fromkeys(parts)
        return parts
    # The step will be refused, but the other ranks wait in backward until then.
    zero = torch.zeros((), device=model_pass.device, requires_grad=True)
    return zero + silent_zero(tensors_in([own_loss, outputs]), live=[])


def _finalize(fit: Fit, plan: Plan, deferred: DeferredErrors, error: Exception | None) -> None:
    """Raise any rank's refusal on all, or RetryStep. Without a retry this takes one collective."""
    refusal, warnings = deferred.read()
    keys, ranks = list(deferred.loss_keys), fit.host.ranks
    # What a step found under a wrong assumption says nothing.
    is_sound = not deferred.retry_reasons & RetryReason.INVALIDATES_THE_STEP
    error = (error or refusal) if is_sound else None
    numbers = [deferred.retry_reasons, zlib.crc32(repr(keys).encode())]
    outcome = conclude(fit.driver.model, deferred.loss, fit.host.scaler, ranks, numbers, error)
    their_reasons, checksums = outcome.numbers
    if reasons := functools.reduce(operator.or_, map(RetryReason, map(int, their_reasons))):
        is_void = fit.inference.measure(reasons, partial(_dry_run_loss, fit), plan, deferred)
        refusal, more_warnings = deferred.read()
        warnings += more_warnings
        votes = ranks.gather([is_void], refusal)
        # After a forward pass alone, FSDP keeps gathered weights that the optimizer would not see.
        if any(vote for (vote,) in votes) or fit.host.is_sharded:
            raise RetryStep(reasons)
    if len(set(checksums)) > 1:
        # Composer would add up unrelated entries, or wait for one that never comes.
        raise MaskingError(
            f"the entries of the loss differ between ranks: {ranks.gather_objects(keys)}",
            "return the same keys in the same order, even when an entry is empty",
        )
    for warning in warnings:
        fit.host.warn(warning.problem, warning.cure)
    if fit.link.requires_finite_steps:
        outcome.require_finite(int(fit.state.timestamp.batch) + 1, fit.planner)
    if fit.link.before_clipping is not None:
        fit.link.before_clipping(fit.state)


def _dry_run_loss(fit: Fit, batch: Any, weights: Tensor | None) -> Any:
    host, model = fit.host, fit.driver.model
    weights = None if weights is None else weights.to(host.device)
    try:
        with host.dry_run(model):
            batch = fit.data_spec.microbatch_transforms(host.to_device(batch))
            batch = inject_loss_mask(batch, weights, to="forward")
            return model.loss(model(batch), inject_loss_mask(batch, weights, to="loss"))
    except Exception:
        return None  # A loss may need gradients, for instance.


def _versions(loss: Any) -> list[int]:
    return [tensor._version for tensor in tensors_in(loss)]


@contextmanager
def _refusing_later(deferred: DeferredErrors) -> Iterator[None]:
    try:
        yield
    except MaskingError as error:
        deferred.refuse(MaskingError.of(error))  # Its traceback would hold the pass's tensors.


@contextmanager
def _metrics_ignoring_fillers(state: State, microbatch: Microbatch) -> Iterator[None]:
    # Composer updates copies, as skipping the update could skip a collective.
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
