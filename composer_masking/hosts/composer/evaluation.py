"""Make evaluation score the same targets as training, and skip what training skips.

Composer gets each batch back uncut, so that it still knows which row to drop where the sampler has
padded. The cut happens afterwards, inside the one ``eval_forward`` that it then calls.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from typing import Any

from composer import Evaluator, Logger, State
from composer.core.data_spec import default_split_batch
from composer.devices import DeviceCPU
from torch import Tensor
from torchmetrics import Metric

from composer_masking.batches import TargetKey, by_name
from composer_masking.config import StepOptions
from composer_masking.engine.host import Bound
from composer_masking.engine.model_pass import ModelPass
from composer_masking.engine.planner import Planner
from composer_masking.engine.runner import ModelRunner
from composer_masking.errors import MaskingError
from composer_masking.heads.base import LossSpec, TargetScores
from composer_masking.hosts.composer.host import (
    ComposerHost,
    has_microbatch_transforms,
    readers_of_evaluation,
)
from composer_masking.hosts.composer.link import TrainerLink
from composer_masking.hosts.composer.outputs import update_metric
from composer_masking.hosts.composer.tuning import ComposerVerbs, log_completions
from composer_masking.objectives.base import Objective
from composer_masking.patching import patched
from composer_masking.plan.costs import Budget
from composer_masking.plan.dataset_info import dataset_info_of
from composer_masking.plan.documents import unpack
from composer_masking.plan.examples import ExampleBatch
from composer_masking.plan.layout import AsGiven
from composer_masking.plan.plan import make_plan

# The values of `mode` for which Composer's HuggingFaceModel scores labels in a way of its own.
IN_CONTEXT_MODES = ("icl_task", "generate")


class _AllScores(list[TargetScores]):
    """What ``eval_forward`` returns for a batch that it has cut."""


class Evaluation:
    """One evaluator's pass over its loader, with the models of the fit if there is one."""

    def __init__(self, state: State, options: StepOptions) -> None:
        self._state, self._link, self._options = state, TrainerLink.of(state), options
        fit, self._weighting = self._link.fit, replace(options.weighting, terms={})
        self._runner: ModelRunner | None = fit.runner if fit else None
        self._verbs: ComposerVerbs | None = fit.verbs if fit else None
        self._bound: Bound = fit.bound_without_gradients if fit else Bound()
        self._planner = Planner(ComposerHost(state), self._link.driver, self._weighting)
        #: The run's objective, if this loader has the rows that it needs.
        self._objective: Objective | None = None
        self._obstacle: str | None = None
        self._may_skip = self._has_targets = self._skips = self._is_uncut = False

    @contextmanager
    def running(self, evaluator: Evaluator, metrics: Mapping[str, Metric]) -> Iterator[None]:
        self._evaluator, options, driver = evaluator, self._options, self._link.driver
        objective, info = options.objective, dataset_info_of(evaluator.dataloader.dataloader)
        with ExitStack() as stack:
            is_automatic = evaluator.auto_microbatching
            stack.enter_context(patched(self._link, evaluator_finds_its_size=is_automatic))
            if objective and info and info.kinds.keys() <= set(objective.kinds):
                if self._verbs is None:
                    verbs = ComposerVerbs(self._state, options, self._own_runner(stack))
                    self._verbs = stack.enter_context(closing(verbs))
                self._objective = objective
            driver.rescan()
            if options.skipping.sparse_logits and not any(driver.obstacles("sparse_logits")):
                self._obstacle = next(self._obstacles(evaluator, metrics), None)
                if self._obstacle is None:
                    self._take_over_the_cut(stack)
            yield

    def _own_runner(self, stack: ExitStack) -> ModelRunner:
        if self._runner is None:
            runner = ModelRunner(self._planner.host, self._link.driver, self._options.skipping)
            self._runner = stack.enter_context(closing(runner))
        return self._runner

    def _take_over_the_cut(self, stack: ExitStack) -> None:
        driver, runners = self._link.driver, [self._own_runner(stack)]
        host = ComposerHost(self._state, is_quiet=True)  # Training has said which stages are off.
        host.bound = Bound() if self._evaluator.auto_microbatching else self._bound
        self._planner = Planner(host, driver, self._weighting, self._options.skipping, runners)
        self._may_skip, model = True, driver.model
        self._own_forward, self._own_update = model.eval_forward, model.update_metric
        stack.enter_context(patched(self._evaluator.dataloader, split_batch=self._split))
        stack.enter_context(patched(model, eval_forward=self._run, update_metric=self._update))

    @property
    def _budget(self) -> Budget:
        evaluator, most = self._evaluator, self._options.skipping.max_positions
        size = evaluator.device_eval_microbatch_size
        return self._bound.limit(Budget.of(size, most, is_found=evaluator.auto_microbatching))

    def start(self) -> None:
        if self._objective is not None and self._verbs is not None:
            self._verbs.begin(lambda: (self._budget, True))

    def start_batch(self) -> None:
        planner, state = self._planner, self._state
        if self._objective is not None:
            state.batch = self._objective.evaluate(state.batch)
        self._has_targets = _has_targets(state.batch, planner.weighting.target_key)
        batch = state.batch if self._has_targets else None
        planner.measure(lambda: batch)
        masked, votes = planner.host.ranks.together(
            lambda: None if batch is None else self._masked(batch),
            lambda rows: [rows is not None and not planner.driver.needs_labels(rows)],
            1,
        )
        self._skips, self._is_uncut = self._may_skip and all(vote for (vote,) in votes), False
        if masked is not None and not (self._skips or planner.weighting.isolate_documents):
            state.batch = masked
        if self._has_targets and self._obstacle is not None:
            self._link.warn(
                f"skip_masked_tokens: evaluation skips nothing, because {self._obstacle}.",
                key="skip_masked_tokens",
            )

    def before_forward(self) -> None:
        # Documents become rows only now, once Composer has dropped any row that it repeated.
        planner, state = self._planner, self._state
        if self._has_targets and planner.weighting.isolate_documents and not self._skips:
            rule = planner.driver.rule(planner.weighting, state.batch)
            batch = unpack(state.batch, rule, planner.weighting.target_key, keeps_width=False)
            state.batch = self._masked(batch)

    def end(self, logger: Logger) -> None:
        if self._objective is not None:
            values, label = self._objective.end_evaluation(), self._evaluator.label
            log_completions(self._state, logger, self._objective, label)
            logger.log_metrics({f"metrics/{label}/{key}": value for key, value in values.items()})
            self._state.eval_metric_values.update(values)

    def _obstacles(self, evaluator: Evaluator, metrics: Mapping[str, Metric]) -> Iterator[str]:
        if evaluator.dataloader.split_batch is not default_split_batch:
            yield "its DataSpec has a split_batch of its own"
        if has_microbatch_transforms(evaluator.dataloader):
            yield "its DataSpec has microbatch_transforms"
        yield from readers_of_evaluation(self._state, self._planner.driver, metrics)

    def _read(self, batch: Any) -> list[ExampleBatch]:
        return [self._planner.read(batch, runs_every_row=True)]

    def _masked(self, batch: Any) -> Any:
        sources = self._read(batch)
        return make_plan(sources, AsGiven(), Budget()).microbatches[0].batch

    def _split(self, batch: Any, microbatch_size: Any) -> Any:
        # Composer's second call for a batch is the one that drops the repeated row.
        if not self._skips or self._is_uncut:
            return default_split_batch(batch, microbatch_size)
        self._is_uncut = True
        return [batch]

    def _run(self, batch: Any, outputs: Any = None) -> Any:
        if not self._is_uncut:
            return self._own_forward(batch, outputs)
        self._is_uncut = False
        # If a rank's only row is a repeated one, Composer discards all that the rank has scored.
        may_move = len(batch["labels"]) > 1
        batch, scores = DeviceCPU().batch_to_device(batch), None
        while scores is None:
            plan = self._planner.plan(batch, self._budget, self._read, may_move=may_move)
            scores = self._planner.run_without_gradients(plan, _scores)
        return _AllScores(scores)

    def _update(self, batch: Any, outputs: Any, metric: Metric) -> Any:
        if not isinstance(outputs, _AllScores):
            return self._own_update(batch, outputs, metric)
        for scores in outputs:
            update_metric(metric, scores)
        return {}


def _scores(model_pass: ModelPass, batch: Any) -> TargetScores:
    return model_pass.predict(batch, LossSpec()).scores()


def _has_targets(batch: Any, target_key: TargetKey) -> bool:
    try:
        named = by_name(batch, target_key)
    except MaskingError:
        return False
    mode, labels = named.get("mode"), named.get("labels")
    if isinstance(batch, Mapping):
        return labels is not None and not (isinstance(mode, str) and mode in IN_CONTEXT_MODES)
    return isinstance(labels, Tensor) and labels.ndim in (1, 2)
