"""One Composer algorithm per YAML key. Each only adds its options to the step that they share."""

import io
from collections.abc import Collection, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import asdict, fields
from functools import partial
from typing import Any

import torch
from composer import Algorithm, Evaluator, Event, Logger, State
from torch import nn

from composer_masking.config import (
    DistillationOptions,
    ObjectiveOptions,
    Options,
    PolicyOptions,
    PreferenceOptions,
    SkipOptions,
    StepOptions,
    WeightingOptions,
)
from composer_masking.data.usage import require_compatible
from composer_masking.errors import MaskingError, WarnOnce, require_format
from composer_masking.hosts.composer.checkpoints import save_all_trained_weights
from composer_masking.hosts.composer.drivers import driver_for
from composer_masking.hosts.composer.evaluation import Evaluation
from composer_masking.hosts.composer.fit import Fit
from composer_masking.hosts.composer.frozen import FrozenModel, name_of
from composer_masking.hosts.composer.link import (
    Metrics,
    TrainerLink,
    load_arguments_of,
    require_supported_composer,
)
from composer_masking.hosts.composer.outputs import log_groups_by_name
from composer_masking.hosts.composer.reference import Reference, ReferenceOrigin
from composer_masking.hosts.composer.training import train_step
from composer_masking.lookup import function_name
from composer_masking.objectives.base import build_objective

TUNING_STATE_VERSION = 2
EVENTS = (
    Event.INIT,
    Event.FIT_START,
    Event.BATCH_END,
    Event.FIT_END,
    Event.EVAL_STANDALONE_START,
    Event.EVAL_START,
    Event.EVAL_BATCH_START,
    Event.EVAL_BEFORE_FORWARD,
    Event.EVAL_END,
)


class StepAlgorithm(Options, Algorithm):
    """The base of the algorithms. The first in a Trainer answers its events for all of them."""

    _shown_only_if_set: Collection[str] = ()

    def __post_init__(self) -> None:
        require_supported_composer()
        super().__post_init__()

    def __repr__(self) -> str:
        # Composer stores this in checkpoints, so it must hold no memory address.
        listed = ", ".join(f"{name}={value!r}" for name, value in self._shown().items())
        return f"{type(self).__name__}({listed})"

    def match(self, event: Event, state: State) -> bool:
        return event in EVENTS and step_algorithms(state)[0] is self

    def apply(self, event: Event, state: State, logger: Logger) -> None:
        if options := collect_options(state.algorithms):
            handle_event(event, state, logger, options)

    def _shown(self) -> dict[str, Any]:
        """Return the options for the repr, as released checkpoints have them."""
        return {
            option.name: _without_addresses(option.name, value)
            for option in fields(self)
            if (value := getattr(self, option.name)) != option.default
            or option.name not in self._shown_only_if_set
        }


class LossTokenWeighting(WeightingOptions, StepAlgorithm):
    """Make the gradient and the logged loss those of the whole batch, however it is cut.

    Its arguments are those of :class:`WeightingOptions`.

    >>> LossTokenWeighting("Sequence_Mean").reduction
    'sequence_mean'
    """

    _shown_only_if_set = ("target_key", "isolate_documents")


class SkipMaskedTokens(SkipOptions, StepAlgorithm):
    """Compute the exact gradient without the work that the mask throws away.

    Its arguments are those of :class:`SkipOptions`. A stage that would not be exact for the run
    turns itself off, with a warning. Without ``LossTokenWeighting``, its defaults apply.

    >>> SkipMaskedTokens(balance_ranks=False)
    SkipMaskedTokens(trim_padding=True, sparse_logits=True, balance_ranks=False)
    """

    _shown_only_if_set = SkipOptions.names()[2:]


class Distillation(DistillationOptions, StepAlgorithm):
    """Train on ``(1 - alpha) · cross-entropy + alpha · T² · KL(teacher ‖ student)``.

    Its arguments are those of :class:`DistillationOptions`. Both terms use the same targets and
    weights, and each is logged. Without ``LossTokenWeighting``, its defaults apply.

    >>> Distillation({"name": "hf_causal_lm", "pretrained_model_name_or_path": "gpt2"})
    Distillation(teacher='gpt2', temperature=1.0, alpha=0.5)
    """

    _shown_only_if_set = ("divergence",)

    #: The teacher of the latest fit. One from a config is built only once.
    frozen: FrozenModel | None = None

    def load_teacher(self, state: State, student: nn.Module) -> FrozenModel:
        if self.frozen is None or not isinstance(self.teacher, Mapping):
            self.frozen = FrozenModel(self.teacher, "teacher", state, student)
        return self.frozen


class TuningAlgorithm(ObjectiveOptions, StepAlgorithm):
    """An algorithm that puts an Objective in place of the model's own loss."""

    reference: Any

    def __post_init__(self) -> None:
        super().__post_init__()
        self.built_objective = build_objective(self)
        uses_reference = self.built_objective.uses_reference
        self.loaded_reference = Reference(self.reference) if uses_reference else None

    def state_dict(self) -> dict[str, Any]:
        reference = self.loaded_reference
        origin = asdict(reference.origin) if reference and reference.origin else None
        # As bytes, which a sharded checkpoint stores whole, whatever the shapes inside.
        torch.save({**self.built_objective.state_dict(), "origin": origin}, saved := io.BytesIO())
        return {
            **super().state_dict(),
            "format_version": TUNING_STATE_VERSION,
            "objective": function_name(self.objective),
            "state": saved.getvalue(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        version, reference = state.get("format_version"), self.loaded_reference
        require_format(f"the checkpoint's {type(self).__name__}", version, TUNING_STATE_VERSION)
        if state["objective"] != function_name(self.objective):
            return
        saved = torch.load(io.BytesIO(state["state"]))
        self.built_objective.load_state_dict(saved)
        if reference is not None and version == 1:
            reference.resume_version_1()
        elif reference is not None:
            reference.resume(saved["origin"] and ReferenceOrigin(**saved["origin"]))

    def _shown(self) -> dict[str, Any]:
        hidden = {*self.unset, "sampling_batch_size"}
        shown = {name: value for name, value in super()._shown().items() if name not in hidden}
        return dict(sorted(shown.items(), key=lambda item: item[0] == "reference"))


class PreferenceTuning(PreferenceOptions, TuningAlgorithm):
    """Train a stock language model on preferences, with rows from ``masked_finetuning``.

    Its arguments are those of :class:`PreferenceOptions`.

    >>> PreferenceTuning("DPO", label_smoothing=0.1)
    PreferenceTuning(objective='dpo', beta=0.1, chosen_weight=0.0, label_smoothing=0.1)
    """


class PolicyOptimization(PolicyOptions, TuningAlgorithm):
    """Train a stock language model with PPO or GRPO, on prompts from ``masked_finetuning``.

    Its arguments are those of :class:`PolicyOptions`.
    """


def handle_event(event: Event, state: State, logger: Logger, options: StepOptions) -> None:
    """Answer one of the Trainer's events on behalf of all the algorithms in a run."""
    objective, reference = options.objective, options.reference
    if event == Event.INIT:
        save_all_trained_weights(state.model)
        if objective is not None:
            objective.start(driver_for(state.model))
        if reference is not None:
            reference.snapshot(state.model, load_arguments_of(state, logger))
        return
    link = TrainerLink.of(state)
    if reference is not None:
        reference.finalize(state, link.model)
    # A fit that ended in an exception never reached FIT_END.
    if event in (Event.FIT_START, Event.FIT_END):
        link.restore()
    if event == Event.FIT_START or link.options is None:
        link.options, link.warn = options, WarnOnce()
        log_groups_by_name(state, logger, hide_empty_steps=True)
        link.surround_evaluations(partial(_evaluation, state, options))
    if event == Event.FIT_START:
        link.fit = Fit(state, link, options)
        link.fit.take_over_the_cut()
        link.direct_steps(partial(train_step, link.fit))
    elif event == Event.BATCH_END:
        link.fit.end_step(logger)
    elif event == Event.EVAL_START:
        link.evaluation.start()
    elif event == Event.EVAL_BATCH_START:
        link.evaluation.start_batch()
    elif event == Event.EVAL_BEFORE_FORWARD:
        link.evaluation.before_forward()
    elif event == Event.EVAL_END:
        link.evaluation.end(logger)


def _evaluation(
    state: State, options: StepOptions, evaluator: Evaluator, metrics: Metrics
) -> AbstractContextManager[None]:
    evaluation = TrainerLink.of(state).evaluation = Evaluation(state, options)
    return evaluation.running(evaluator, metrics)


def step_algorithms(state: State) -> list[StepAlgorithm]:
    return [algorithm for algorithm in state.algorithms if isinstance(algorithm, StepAlgorithm)]


def collect_options(listed: Iterable[Algorithm]) -> StepOptions | None:
    """Return what this library's algorithms among these ask for, or None if there are none."""
    options = StepOptions()
    algorithms = [algorithm for algorithm in listed if isinstance(algorithm, StepAlgorithm)]
    kinds = [type(algorithm) for algorithm in algorithms]
    for algorithm in algorithms:
        if kinds.count(type(algorithm)) > 1:
            raise MaskingError(f"{type(algorithm).__name__} is listed twice", "keep one")
        if isinstance(algorithm, LossTokenWeighting):
            options.weighting = WeightingOptions.of(algorithm)
        elif isinstance(algorithm, SkipMaskedTokens):
            options.skipping = SkipOptions.of(algorithm)
        elif not isinstance(algorithm, TuningAlgorithm):
            options.distillation = algorithm
        elif options.objective is None:
            options.objective = algorithm.built_objective
            options.reference = algorithm.loaded_reference
        else:
            both = "preference_tuning and policy_optimization are both listed"
            raise MaskingError(both, "keep one")
    require_compatible(options)
    return options if algorithms else None


def _without_addresses(name: str, value: Any) -> Any:
    if name in ("teacher", "reference") and value is not None:
        return name_of(value)
    if isinstance(value, Mapping):
        return {_without_addresses("", k): _without_addresses("", v) for k, v in value.items()}
    if name == "reward" and isinstance(value, list | tuple):
        return list(map(function_name, value))
    is_plain = isinstance(value, str | int | float | None)
    return value if is_plain else function_name(value)
