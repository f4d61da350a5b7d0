"""Run an objective under Composer: give it its models as verbs, and log its samples."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from copy import copy
from dataclasses import replace

from composer import Logger, State

from composer_masking.batches import Batch
from composer_masking.config import StepOptions
from composer_masking.engine.planner import Planner
from composer_masking.engine.runner import ModelRunner
from composer_masking.engine.verbs import Verbs
from composer_masking.errors import MaskingError
from composer_masking.hosts.composer.host import ComposerHost, declared_replicas
from composer_masking.models.driver import ModelDriver
from composer_masking.objectives.base import Context, Objective
from composer_masking.plan.costs import Budget
from composer_masking.plan.dataset_info import dataset_info_of
from composer_masking.plan.plan import Plan
from composer_masking.train.completions import keep_completions

#: Gives the size of a microbatch, and whether anything may be skipped. A retry changes both.
Limits = Callable[[], tuple[Budget, bool]]


class ComposerVerbs(Verbs):
    """The policy of a run with an objective, and any reference. All ranks must build it."""

    _limits: Limits

    def __init__(self, state: State, options: StepOptions, policy: ModelRunner) -> None:
        self._state, self.host, self._samplers = state, ComposerHost(state), {}
        self.objective: Objective = options.objective
        runners, reference = [policy], options.reference
        if frozen := reference and reference.load(state, policy.driver):
            runners.append(
                ModelRunner(self.host, frozen.driver, options.skipping, role=frozen.role)
            )
            self.vocabulary = reference.vocabulary
        if self.objective.spec.value_head is not None:
            policy.keep_hidden_states()  # Before any pass is compiled.
        weighting = replace(options.weighting, terms={})
        self._planner = Planner(self.host, policy.driver, weighting, options.skipping, runners)

    @property
    def driver(self) -> ModelDriver:
        return self._planner.runners[self._model_number].driver

    def begin(self, limits: Limits) -> None:
        """Have the objective begin a step or an evaluation, on the loader that is being read."""
        state, self._limits, reference = self._state, limits, None
        if (dataset_info := dataset_info_of(state.dataloader)) is None:
            raise MaskingError(
                f"{self.objective.name} reads its rows through the loader masked_finetuning",
                "set the loader's name to that",
            )
        if len(self._planner.runners) > 1:
            reference = copy(self)
            reference._model_number = 1
        step = int(state.timestamp.batch) if state.dataloader is state.train_dataloader else None
        others = {"seed": state.rank_zero_seed, "step": step, "replicas": declared_replicas(state)}
        self.objective.begin(Context.of(self, reference, dataset_info, **others))

    def close(self) -> None:
        for reference in self._planner.runners[1:]:
            reference.close()

    def _planner_in_use(self) -> AbstractContextManager[Planner]:
        return nullcontext(self._planner)

    def _plan_scoring(self, planner: Planner, mappings: Sequence[Batch]) -> Plan:
        (batch,), (budget, may_skip) = mappings, self._limits()
        planner.measure(lambda: batch)
        return planner.plan(
            batch, budget, lambda rows: [planner.read(rows)], may_skip=may_skip, may_move=False
        )


def log_completions(
    state: State, logger: Logger, objective: Objective, loader: str = "train"
) -> None:
    """Log a step's or an evaluation's samples, if they are due. All ranks must call."""
    step = int(state.timestamp.batch)
    if table := keep_completions(objective, step, str(state.run_name), loader):
        logger.log_table(*table, f"completions/{loader}")
