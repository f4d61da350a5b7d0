"""Check a model and its algorithms on fixed rows. It needs Composer, but not llm-foundry."""

import copy
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch
from composer import Algorithm, DataSpec
from composer.algorithms import SAM, GradientClipping
from composer.utils import dist
from torch import nn

from composer_masking.audit.report import CheckReport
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
from composer_masking.hosts.composer.check import revealing_rows
from composer_masking.hosts.composer.check.diagnosis import Explainer, Failure
from composer_masking.hosts.composer.check.randomness import draws_numbers, fixed_randomness
from composer_masking.hosts.composer.check.reference.gradient import GradientReference, Measurement
from composer_masking.hosts.composer.check.reference.model import Declared, ModelUnderTest
from composer_masking.hosts.composer.check.reference.picking import one_document_to_a_row, pick_rows
from composer_masking.hosts.composer.check.reference.tuning import TuningReference
from composer_masking.hosts.composer.check.replay import (
    Replay,
    Replayer,
    ReplaySetup,
    set_training_mode,
)
from composer_masking.hosts.composer.check.tolerance import compare, rounding_noise, tolerance_for
from composer_masking.hosts.composer.drivers import driver_for
from composer_masking.hosts.composer.link import counts_one_token_type
from composer_masking.hosts.composer.monitor import ONE_COUNT_FOR_ALL
from composer_masking.masks import get_labels, has_row_labels
from composer_masking.plan.dataset_info import max_seq_len_of
from composer_masking.plan.documents import has_packed_rows

_WRAPPING_OPTIONS = ("parallelism_config", "compile_config")
# One replay cuts the longest example into this many microbatches.
_PIECES = 3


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
    checker = Checker(copy.deepcopy(model), algorithms, data_spec, declared, **options)
    with closing(checker.replayer):
        return checker.check([batch], sizes, tolerance=tolerance)


class Checker:
    """Replays batches and compares them with the reference. It turns the model's dropout off."""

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
            self.not_covered.append("sampling, as both sides train on the same samples")
        self.has_weighting = any(isinstance(algorithm, StepAlgorithm) for algorithm in algorithms)
        self._keeps_keys = any(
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
        self._subject: ModelUnderTest | None = None
        self._given_tolerance: float | None = None
        #: Whether rows with targets were cut in two ways, and into microbatches that were unalike.
        self._was_cut = self._was_uneven = False
        dtypes = {parameter.dtype for parameter in self.model.parameters()}
        self.is_half = self.state.precision.value != "fp32" or bool(
            dtypes & {torch.float16, torch.bfloat16}
        )

    def check(
        self,
        batches: Sequence[Any],
        microbatch_sizes: Sequence[int],
        *,
        tolerance: float | None = None,
        with_weights: bool = False,
        further_batches: Iterable[Any] = (),
    ) -> CheckReport:
        """Check these batches, and any of ``further_batches`` that can show more faults."""
        self._given_tolerance = tolerance
        report = CheckReport(
            passed=True,
            world_size=dist.get_world_size(),
            precision=self.state.precision.value,
            rounding_noise=math.nan,
            tolerance=math.nan,
            rows=[],
            targets=[],
            comparisons=[],
            causes=[],
            cut_dependent=self.setup.cut_dependent,
            not_covered=self.not_covered,
        )
        with self._fixed_randomness(batches[0], report):
            for batch in batches:
                reference = self._check_step(batch, microbatch_sizes, report)
                if with_weights and report.weights is None:
                    size = min(microbatch_sizes)
                    report.weights = self._explainer.stock_and_exact(batch, size, reference)
            if report.passed and self.setup.tuning_algorithm is None:
                self._check_revealing_rows(batches, further_batches, microbatch_sizes, report)
        if not any(report.targets):
            raise MaskingError("these rows have no targets, so they prove nothing", "see `inspect`")
        if report.passed and not self._was_cut:
            raise MaskingError(
                "no two microbatch sizes cut these rows differently, so they prove nothing",
                "give each rank two rows with targets, or more",
            )
        report.notes += self._notes(batches, reference)
        width = max(get_labels(by_name(b, self.declared.target_key)).shape[-1] for b in batches)
        report.cut_dependent += filter(None, [driver_for(self.model).dependence_on_width(width)])
        report.ran = sorted(set().union(*dist.all_gather_object(self.replayer.probe.stages)))
        return report

    def _check_revealing_rows(
        self,
        batches: Sequence[Any],
        further: Iterable[Any],
        sizes: Sequence[int],
        report: CheckReport,
    ) -> None:
        assert self._subject is not None
        reading = self._subject.rule, self.declared.target_key
        seen = set().union(*(revealing_rows.traits_of(batch, *reading) for batch in batches))
        for batch, traits in revealing_rows.search(further, seen, *reading):
            self._check_step(batch, sizes, report)
            shown = " and with ".join(sorted(traits))
            report.notes.append(f"step {len(report.rows)} is the first batch of rows with {shown}")
            if not report.passed:
                return
        is_a_classifier = has_row_labels(by_name(batches[0], self.declared.target_key))
        if self._was_uneven or is_a_classifier or not self._was_cut:
            return
        self._check_step(revealing_rows.with_uneven_targets(batches[0], *reading), sizes, report)
        report.notes.append(f"step {len(report.rows)} is step 1 with some of its targets hidden")
        if not (report.passed and self._was_uneven):
            raise MaskingError(
                "no verdict: all rows that were read have about equally many targets, so they "
                "cannot show a wrong weighting, and the check fails once some targets are hidden",
                "check rows of unequal lengths, or add loss_token_weighting",
            )

    def _check_step(self, batch: Any, sizes: Sequence[int], report: CheckReport) -> Any:
        """Add a step to the report, and return its reference."""
        report.rows.append(sum(dist.all_gather_object(self._num_rows(batch))))
        step, reference = len(report.rows), cast(Any, None)
        cuts: set[Any] = set()
        first, failure, longest_path = cast(Measurement, None), None, 0
        depends_on_the_cut = needs_single_rows = False
        # Different sizes may give the same cut, and skipping may put short rows together at any.
        further = [
            (size, True) for size in (1, self._num_rows(batch, most=True)) if size not in sizes
        ]

        def add(replay: Replay, size: int, **options: Any) -> None:
            nonlocal depends_on_the_cut, failure
            measured, tolerance = replay.measurement, report.tolerance
            comparison = compare(step, size, measured, expected, tolerance)
            comparison = replace(comparison, microbatches=max(map(len, replay.cut)), **options)
            report.comparisons.append(comparison)
            depends_on_the_cut |= not compare(step, size, measured, first, tolerance).passed
            if not comparison.passed and failure is None:
                failure = Failure(batch, comparison, measured, expected, reference)

        for number, (size, skips) in enumerate(
            [*((each, True) for each in sizes), *further, (1, False)]
        ):
            if number >= len(sizes) and len(cuts) > 1 and not (needs_single_rows and size == 1):
                break
            replay = self.replayer.run(batch, size, skips=skips)
            needs_single_rows &= size != 1
            longest_path = max(longest_path, replay.longest_path)
            if number >= len(sizes) and replay.cut in cuts:
                continue
            cuts.add(replay.cut)
            if reference is None:
                # From the replay's batch, as algorithms may add to it before it is cut.
                reference, first = self._reference(replay.batch), replay.measurement
                expected = self._measure(reference, report)
                is_uneven = partial(revealing_rows.is_uneven, reference.shares.scored.sum(1))
                self._was_uneven |= is_uneven(1)
                needs_single_rows = is_uneven(1) and not any(map(is_uneven, sizes))
            add(replay, size, skips=skips)
        if longest_path and self._keeps_keys:
            # A real run may meet a longer prefix or example than these, and cut inside it.
            size, most = min(sizes), math.ceil(longest_path / _PIECES)
            add(self.replayer.run(batch, size, max_positions=most), size, max_positions=most)
        if failure is not None and report.passed:
            report.passed, report.depends_on_the_cut = False, depends_on_the_cut
            report.causes = self._explainer.causes(failure, report)
        self._was_cut |= len(cuts) > 1 and reference.shares.num_targets > 0
        return reference

    def _measure(self, reference: Any, report: CheckReport) -> Measurement:
        expected = reference.measure()
        report.targets.append(reference.shares.num_targets)
        if not report.rounding_noise > 0:
            report.rounding_noise = rounding_noise(reference, expected, is_half=self.is_half)
            measured = tolerance_for(self.model, report.rounding_noise, is_half=self.is_half)
            report.tolerance = self._given_tolerance or measured
        return expected

    def _notes(self, batches: Sequence[Any], reference: Any) -> Iterator[str]:
        if not self.has_weighting and counts_one_token_type(self.replayer.data_spec):
            yield ONE_COUNT_FOR_ALL
        if names := reference.logged_unweighted:
            yield f"{', '.join(names)}: logged as the model's own mean, without the weights"
        driver = driver_for(self.model)
        named = [by_name(batch, self.declared.target_key) for batch in batches]
        may_attend = reference.shift and not self.declared.isolate_documents
        if may_attend and any(
            driver.attends_across_documents(rows) and has_packed_rows(rows) for rows in named
        ):
            yield (
                f"{driver.name} attends across the documents of a packed row, in the reference "
                "too; to train them apart, set isolate_documents: true in loss_token_weighting"
            )
        if self.setup.tuning_algorithm is not None:
            yield "the policy was moved a little from its reference, and each step was the first"

    def _num_rows(self, batch: Any, *, most: bool = False) -> int:
        count = len(get_labels(by_name(batch, self.declared.target_key)))
        return max(dist.all_gather_object(count)) if most else count

    def _reference(self, batch: Any) -> Any:
        batch, loader = self._transformed(batch), self.replayer.data_spec.dataloader
        if self._subject is None:
            self._subject = ModelUnderTest(self.model, self.declared, self.state, batch)
        if tuning := self.setup.tuning(self.state, max_seq_len_of(loader)):
            return TuningReference(batch, self._subject, tuning)
        return GradientReference(batch, self._subject, self.setup.teacher(self.state))

    def _transformed(self, batch: Any) -> Any:
        batch = dict(batch) if isinstance(batch, Mapping) else batch
        batch = one_document_to_a_row(copy.deepcopy(batch), self.declared)
        return self.replayer.data_spec.microbatch_transforms(batch)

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
