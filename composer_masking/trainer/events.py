"""Answer the Trainer's events on behalf of all the algorithms in a run."""

from contextlib import AbstractContextManager
from functools import partial

from composer import Evaluator, Event, Logger, State

from composer_masking.adapters.choice import adapter_for
from composer_masking.trainer.evaluation import Evaluation
from composer_masking.trainer.fit import Fit
from composer_masking.trainer.link import Metrics, TrainerLink, loading_of
from composer_masking.trainer.metric_logging import log_groups_by_name
from composer_masking.trainer.options import StepOptions
from composer_masking.trainer.planner import Planner
from composer_masking.trainer.step import train_step

EVENTS = (
    Event.INIT,
    Event.FIT_START,
    Event.BATCH_END,
    Event.FIT_END,
    Event.EVAL_STANDALONE_START,
    Event.EVAL_BATCH_START,
    Event.EVAL_BEFORE_FORWARD,
    Event.EVAL_END,
)


def handle_event(event: Event, state: State, logger: Logger, options: StepOptions) -> None:
    objective = options.policy_objective
    reference = objective.reference if objective else None
    if event == Event.INIT:
        if objective is not None:
            objective.start(state.model, adapter_for(state.model))
        if reference is not None:
            reference.remember(state.model, loading_of(state, logger))
        return
    link = TrainerLink.of(state)
    if reference is not None:
        reference.settle(state, link.model)
    # A fit that ended in an exception never reached FIT_END.
    if event in (Event.FIT_START, Event.FIT_END):
        link.restore()
    if event == Event.FIT_START or link.planner is None:
        link.options, link.planner = options, Planner(state, link.model, options.weighting)
        log_groups_by_name(state, logger, hide_empty_steps=True)
        link.surround_evaluations(partial(_evaluation, link, options))
    if event == Event.FIT_START:
        link.fit = Fit(link.planner, link, options)
        link.fit.take_over_the_cut()
        link.direct_steps(partial(train_step, link.fit))
    elif event == Event.BATCH_END:
        link.fit.end_step(logger)
    elif event == Event.EVAL_BATCH_START:
        link.evaluation.start_batch()
    elif event == Event.EVAL_BEFORE_FORWARD:
        link.evaluation.before_forward()
    elif event == Event.EVAL_END:
        link.evaluation.end(logger)


def _evaluation(
    link: TrainerLink, options: StepOptions, evaluator: Evaluator, metrics: Metrics
) -> AbstractContextManager[None]:
    link.evaluation = Evaluation(link.planner, options, link.fit)
    return link.evaluation.running(evaluator, metrics)
