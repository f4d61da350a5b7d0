"""Check a model and its algorithms on fixed rows. It needs Composer, but not llm-foundry."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from typing import Any

from composer import Algorithm, DataSpec
from composer.algorithms import SAM, GradientClipping
from torch import nn

from composer_masking.audit.check.checker import SAMPLING, Checker, Failure, Replay
from composer_masking.audit.check.reference.model import Declared
from composer_masking.audit.check.reference.picking import pick_rows
from composer_masking.audit.check.reference.tuning import Tuning
from composer_masking.audit.report import Cause, CheckReport
from composer_masking.batches import TargetKey, by_name
from composer_masking.config import WeightingOptions
from composer_masking.errors import MaskingError
from composer_masking.hosts.composer.algorithms import (
    Distillation,
    LossTokenWeighting,
    PolicyOptimization,
    SkipMaskedTokens,
    StepAlgorithm,
)
from composer_masking.hosts.composer.check.diagnosis import Explainer
from composer_masking.hosts.composer.check.randomness import draws_numbers, fixed_randomness
from composer_masking.hosts.composer.check.replay import Replayer, ReplaySetup, set_training_mode
from composer_masking.hosts.composer.drivers import driver_for
from composer_masking.hosts.composer.host import ComposerHost
from composer_masking.hosts.composer.link import counts_one_token_type
from composer_masking.hosts.composer.monitor import ONE_COUNT_FOR_ALL
from composer_masking.masks import get_labels
from composer_masking.plan.dataset_info import max_seq_len_of

_WRAPPING_OPTIONS = ("parallelism_config", "compile_config")


def read_declarations(
    algorithms: Sequence[Algorithm],
    *,
    shift_labels: bool | None = None,
    target_key: TargetKey = None,
) -> Declared:
    """Return the algorithms' arguments as the user gave them, before any step read them."""
    stated: dict[str, Any] = {"shift_labels": shift_labels, "target_key": target_key}
    for algorithm in algorithms:
        if isinstance(algorithm, LossTokenWeighting):
            arguments = vars(WeightingOptions.of(algorithm))
            stated.update({name: value for name, value in arguments.items() if value is not None})
        elif isinstance(algorithm, Distillation):
            stated.update(
                temperature=algorithm.temperature,
                alpha=algorithm.alpha,
                divergence=algorithm.divergence,
            )
    return Declared(**stated)


def check_batch(
    model: nn.Module,
    batch: Any,
    algorithms: Sequence[Algorithm],
    declared: Declared,
    **options: Any,
) -> CheckReport:
    """Check a copy of a model on one batch, with the options of ``assert_microbatch_invariant``."""
    data_spec, sizes, tolerance = map(options.pop, ("data_spec", "microbatch_sizes", "tolerance"))
    data_spec = DataSpec([]) if data_spec is None else data_spec
    batch = data_spec.batch_transforms(copy.deepcopy(batch))
    num_rows = len(get_labels(by_name(batch, declared.target_key)))
    sizes = sorted({1, min(3, num_rows), num_rows}) if sizes is None else sizes
    if not sizes or min(sizes) < 1:
        raise MaskingError(f"microbatch_sizes is {sizes!r}", "give one or more positive sizes")
    options.setdefault("precision", "fp32")
    checker = ComposerChecker(copy.deepcopy(model), algorithms, data_spec, declared, **options)
    with closing(checker.replayer):
        return checker.check([batch], sizes, tolerance=tolerance)


class ComposerChecker(Checker):
    """Replays batches through the real Trainer. It turns the model's dropout off."""

    def __init__(
        self,
        model: nn.Module,
        algorithms: Sequence[Algorithm],
        data_spec: DataSpec,
        declared: Declared,
        **trainer_options: Any,
    ) -> None:
        # Gradients are compared before clipping, and at the model's own weights.
        left_out = [
            algorithm for algorithm in algorithms if isinstance(algorithm, GradientClipping | SAM)
        ]
        algorithms = [algorithm for algorithm in algorithms if algorithm not in left_out]
        self.not_covered = ["dropout", *(type(algorithm).__name__ for algorithm in left_out)]
        if any(isinstance(algorithm, PolicyOptimization) for algorithm in algorithms):
            self.not_covered.append(SAMPLING)
        self.has_weighting = any(isinstance(algorithm, StepAlgorithm) for algorithm in algorithms)
        self.keeps_keys = any(
            isinstance(algorithm, SkipMaskedTokens) and algorithm.keep_keys
            for algorithm in algorithms
        )
        is_wrapped = any(trainer_options.get(key) is not None for key in _WRAPPING_OPTIONS)
        self._is_compiled = trainer_options.get("compile_config") is not None
        self.setup = ReplaySetup(algorithms, needs_a_twin=is_wrapped)
        self.replayer = Replayer(model, [*algorithms, self.setup], data_spec, **trainer_options)
        self.model, self.declared = self.setup.model, declared
        self.state = self.replayer.trainer.state
        self._explainer = Explainer(self.replayer, declared, self.has_weighting, self._transformed)
        self.driver, self.host = driver_for(self.model), ComposerHost(self.state)
        self.precision, self.savings = self.state.precision.value, self.replayer.probe.stages
        self.tunes = self.setup.tuning_algorithm is not None
        self.cut_dependent = self.setup.cut_dependent

    def replay(self, batch: Any, size: int, **options: Any) -> Replay:
        return self.replayer.run(batch, size, **options)

    def tuning(self) -> Tuning | None:
        return self.setup.tuning(self.state, max_seq_len_of(self.replayer.data_spec.dataloader))

    def teacher(self) -> nn.Module | None:
        return self.setup.teacher(self.state)

    def causes(self, failure: Failure, report: CheckReport) -> list[Cause]:
        return self._explainer.causes(failure, report)

    def stock_and_exact(self, batch: Any, size: int, reference: Any) -> dict[str, Any]:
        return self._explainer.stock_and_exact(batch, size, reference)

    def _notes(self, batches: Sequence[Any], reference: Any) -> Iterator[str]:
        if not self.has_weighting and counts_one_token_type(self.replayer.data_spec):
            yield "; ".join(ONE_COUNT_FOR_ALL)
        yield from super()._notes(batches, reference)

    def _transformed(self, batch: Any) -> Any:
        return self.replayer.data_spec.microbatch_transforms(super()._transformed(batch))

    def _fixed_randomness(self, batch: Any, report: CheckReport) -> AbstractContextManager[None]:
        # The model stays in training mode, as its loss may be another one outside it.
        num_rows = self._num_rows(batch)
        rows = pick_rows(batch, list(range(min(2, num_rows))), num_rows)
        set_training_mode(self.model)
        if not draws_numbers(self.model, self.state.device.batch_to_device(rows)):
            return nullcontext()
        if self._is_compiled:
            report.not_covered.append("torch.compile, which cannot hold random numbers fixed")
        return fixed_randomness({self.model, self.replayer.probe.model}, report)
