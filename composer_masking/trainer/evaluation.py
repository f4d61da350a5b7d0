"""Make evaluation score the same targets as training, and skip what training skips.

Composer gets each batch back uncut, so that it still knows which row to drop where the sampler has
padded. The cut happens afterwards, inside the one ``eval_forward`` that it then calls.
"""

import copy
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from typing import Any

from composer import Evaluator, Logger
from composer.core.data_spec import default_split_batch
from composer.devices import DeviceCPU
from torch import Tensor
from torchmetrics import Metric

from composer_masking.batches import TargetKey, by_name
from composer_masking.errors import MaskingError
from composer_masking.heads.model_pass import ModelPass
from composer_masking.heads.scores import Scores
from composer_masking.masks import DECODER_KEYS
from composer_masking.patching import patched
from composer_masking.plan.contents import contents_of
from composer_masking.plan.documents import unpack
from composer_masking.plan.examples import ExampleBatch
from composer_masking.plan.layouts.padded import AsGiven
from composer_masking.plan.plan import make_plan
from composer_masking.trainer.fit import Fit
from composer_masking.trainer.notices import Notices
from composer_masking.trainer.options import StepOptions
from composer_masking.trainer.planner import Planner
from composer_masking.trainer.ranks import gather
from composer_masking.trainer.readers import readers_of_evaluation
from composer_masking.trainer.rig import Rig
from composer_masking.trainer.scheduling import schedule
from composer_masking.trainer.stages import Stages, has_microbatch_transforms
from composer_masking.trainer.tuner import Tuner
from composer_masking.tuning.base import Means

# The values of `mode` for which Composer's HuggingFaceModel scores labels in a way of its own.
IN_CONTEXT_MODES = ("icl_task", "generate")


class _AllScores(list[Scores]):
    """What ``eval_forward`` returns for a batch that it has cut."""


class Evaluation:
    """One evaluator's pass over its loader, with the models of the fit if there is one."""

    def __init__(self, planner: Planner, options: StepOptions, fit: Fit | None) -> None:
        self._planner, self._state = planner, planner.state
        self._rig: Rig | None = fit.rig if fit else None
        self._tuner: Tuner | None = fit.tuner if fit else None
        self._means: Means | None = None
        self._options = replace(options, weighting=replace(options.weighting, terms={}))
        self._stages: Stages | None = None
        self._obstacle: str | None = None
        self._has_targets = self._skips = self._is_uncut = False

    @contextmanager
    def running(self, evaluator: Evaluator, metrics: Mapping[str, Metric]) -> Iterator[None]:
        self._evaluator, objective = evaluator, self._options.policy_objective
        contents = contents_of(evaluator.dataloader.dataloader)
        with ExitStack() as stack:
            is_automatic = evaluator.auto_microbatching
            stack.enter_context(patched(self._planner, has_automatic_size=is_automatic))
            if objective and contents and contents.kinds.keys() <= set(objective.kinds):
                if self._tuner is None:
                    tuner = Tuner(self._planner, self._options, self._own_rig(stack))
                    self._tuner = stack.enter_context(closing(tuner))
                self._means = self._tuner.new_means()
            if self._options.sparse_logits and not any(self._planner.adapter.gathering_obstacles()):
                self._obstacle = next(self._obstacles(evaluator, metrics), None)
                if self._obstacle is None:
                    self._take_over_the_cut(stack)
            yield

    def _own_rig(self, stack: ExitStack) -> Rig:
        if self._rig is None:
            rig = Rig(self._state, self._planner.adapter, self._options)
            self._rig = stack.enter_context(closing(rig))
        return self._rig

    def _take_over_the_cut(self, stack: ExitStack) -> None:
        data_spec, model = self._evaluator.dataloader, self._planner.adapter.model
        # Training has already said which stages are off, and why.
        quiet, rigs = Notices(is_quiet=True), [self._own_rig(stack)]
        self._stages = Stages(self._options, rigs, self._state, copy.copy(data_spec), quiet, tuple)
        self._own_forward, self._own_update = model.eval_forward, model.update_metric
        stack.enter_context(patched(data_spec, split_batch=self._split))
        stack.enter_context(patched(model, eval_forward=self._run, update_metric=self._update))

    def start_batch(self) -> None:
        planner, state, error = self._planner, self._state, None
        if self._tuner is not None and self._means is not None:
            run = self._tuner.run(self._evaluator.device_eval_microbatch_size)
            state.batch = self._tuner.objective.evaluate(state.batch, run, self._means)
        self._has_targets = _has_targets(state.batch, planner.weighting.target_key)
        batch = state.batch if self._has_targets else None
        planner.measure(lambda: batch)
        masked, may_skip, self._is_uncut = None, False, False
        if batch is not None:
            try:
                masked = self._masked(batch)
                may_skip = self._stages is not None and self._has_every_input(masked)
            except MaskingError as masking_error:
                error = masking_error
        self._skips = all(each for (each,) in gather(state, [may_skip], error))
        if masked is not None and not (self._skips or planner.weighting.isolate_documents):
            state.batch = masked
        if self._has_targets and self._obstacle is not None:
            planner.notices.warn(
                f"skip_masked_tokens: evaluation skips nothing, because {self._obstacle}."
            )

    def before_forward(self) -> None:
        """Documents become rows only now, once Composer has dropped any row that it repeated."""
        planner, state = self._planner, self._state
        if self._has_targets and planner.weighting.isolate_documents and not self._skips:
            rule = planner.adapter.rule(planner.weighting, state.batch)
            batch = unpack(state.batch, rule, planner.weighting.target_key, keeps_width=False)
            state.batch = self._masked(batch)

    def end(self, logger: Logger) -> None:
        if self._tuner is not None and self._means is not None:
            values, label = self._tuner.summarise(self._means), self._evaluator.label
            logger.log_metrics({f"metrics/{label}/{key}": each for key, each in values.items()})
            self._state.eval_metric_values.update(values)

    def _obstacles(self, evaluator: Evaluator, metrics: Mapping[str, Metric]) -> Iterator[str]:
        if evaluator.dataloader.split_batch is not default_split_batch:
            yield "its DataSpec has a split_batch of its own"
        if has_microbatch_transforms(evaluator.dataloader):
            yield "its DataSpec has microbatch_transforms"
        yield from readers_of_evaluation(self._state, self._planner.adapter, metrics)

    def _read(self, batch: Any) -> list[ExampleBatch]:
        return [self._planner.read(batch, runs_every_row=True, has_terms=False)]

    def _masked(self, batch: Any) -> Any:
        sources = self._read(batch)
        return make_plan(sources, AsGiven(), len(sources[0].examples)).microbatches[0].batch

    def _has_every_input(self, batch: Any) -> bool:
        """Without its labels, a seq2seq model cannot derive its decoder's inputs."""
        return not self._planner.adapter.has_decoder or bool(set(DECODER_KEYS[1:]) & batch.keys())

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
        state, rig, stages = self._state, self._rig, self._stages
        assert rig is not None and stages is not None
        size: Any = self._evaluator.device_eval_microbatch_size
        # If a rank's only row is a repeated one, Composer discards all that the rank has scored.
        may_move = len(batch["labels"]) > 1
        device, scores = batch["labels"].device, _AllScores()
        batch = DeviceCPU().batch_to_device(batch)
        plan = schedule(self._planner, stages, self._read, batch, size, may_move=may_move)
        try:
            for microbatch in plan.microbatches if state.fsdp_enabled else plan.cut:
                run = ModelPass(rig.adapter, stages.head(rig, microbatch), microbatch, device)
                scores.append(run.scores(state.device.batch_to_device(microbatch.batch)))
        finally:
            rig.forget_weights()
        return scores

    def _update(self, batch: Any, outputs: Any, metric: Metric) -> Any:
        if not isinstance(outputs, _AllScores):
            return self._own_update(batch, outputs, metric)
        for scores in outputs:
            scores.update(metric)
        return {}


def _has_targets(batch: Any, target_key: TargetKey) -> bool:
    try:
        named = by_name(batch, target_key)
    except MaskingError:
        return False
    mode, labels = named.get("mode"), named.get("labels")
    if isinstance(batch, Mapping):
        return labels is not None and not (isinstance(mode, str) and mode in IN_CONTEXT_MODES)
    return isinstance(labels, Tensor) and labels.ndim in (1, 2)
