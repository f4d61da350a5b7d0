"""Check a model and its algorithms on fixed rows. It needs Composer, but not llm-foundry."""

import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from composer import Algorithm, DataSpec
from composer.algorithms import SAM, GradientClipping
from composer.utils import dist
from torch import nn

from composer_masking.adapters.choice import adapter_for
from composer_masking.adapters.dropout import disable_dropout
from composer_masking.algorithms.base import StepAlgorithm
from composer_masking.algorithms.distillation import Distillation
from composer_masking.algorithms.loss_token_weighting import LossTokenWeighting
from composer_masking.algorithms.skip_masked_tokens import SkipMaskedTokens
from composer_masking.audit.check import diagnosis
from composer_masking.audit.check.diagnosis import relative_error
from composer_masking.audit.check.reference.gradient import Measurement, Reference
from composer_masking.audit.check.reference.rows import one_document_to_a_row, pick_rows
from composer_masking.audit.check.reference.subject import Declared, Subject, silence_router_loss
from composer_masking.audit.check.replay import Replayer
from composer_masking.audit.check.report import Cause, CheckReport, Comparison
from composer_masking.batches import TargetKey, by_name
from composer_masking.errors import MaskingError
from composer_masking.masks import get_labels
from composer_masking.trainer.link import counts_one_token_type
from composer_masking.trainer.watching import ONE_COUNT_FOR_ALL

# The tolerance is this many times the measured noise, kept between a floor and a ceiling that
# depend on the precision. The ceiling stops an ill-conditioned model from passing everything.
NOISE_MARGIN = 10
TOLERANCE_RANGE = {"float32": (1e-5, 5e-3), "half": (1e-2, 1e-1)}


def read_declarations(
    algorithms: Sequence[Algorithm],
    *,
    shift_labels: bool | None = None,
    target_key: TargetKey = None,
) -> Declared:
    """The algorithms' arguments as the user gave them, and not what the step made of them."""
    found: dict[str, Any] = {"shift_labels": shift_labels, "target_key": target_key}
    for algorithm in algorithms:
        if isinstance(algorithm, LossTokenWeighting):
            names = "reduction shift_labels ignore_index mask_document_boundaries terms target_key"
            arguments = {name: getattr(algorithm, name) for name in names.split()}
            arguments["isolate_documents"] = algorithm.isolate_documents
            found.update({name: value for name, value in arguments.items() if value is not None})
        elif isinstance(algorithm, Distillation):
            found.update(temperature=algorithm.temperature, alpha=algorithm.alpha)
    return Declared(**found)


class Checker:
    """Takes over ``model``: its dropout, and any term that depends on the cut, are turned off."""

    def __init__(
        self,
        model: nn.Module,
        algorithms: Sequence[Algorithm],
        data_spec: DataSpec,
        declared: Declared,
        **trainer_options: Any,
    ) -> None:
        # Gradients are compared before clipping, and at the model's own weights.
        algorithms = [each for each in algorithms if not isinstance(each, GradientClipping | SAM)]
        self.has_weighting = any(isinstance(each, StepAlgorithm) for each in algorithms)
        self.model, self.declared = model, declared
        self.replayer = Replayer(model, algorithms, data_spec, **trainer_options)
        self.state = self.replayer.trainer.state
        self._subject: Subject | None = None
        disable_dropout(model)
        self.cut_dependent = list(self._turn_off_cut_dependent_terms())
        dtypes = {parameter.dtype for parameter in model.parameters()}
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
    ) -> CheckReport:
        rows = [sum(dist.all_gather_object(self._num_rows(batch))) for batch in batches]
        if max(rows) < 2:
            raise MaskingError("a batch of one row cannot be cut, so it proves nothing; give more")
        self._make_repeatable(batches[0])
        report = CheckReport(
            passed=True,
            world_size=dist.get_world_size(),
            precision=self.state.precision.value,
            rounding_noise=math.nan,
            tolerance=math.nan,
            rows=rows,
            targets=[],
            comparisons=[],
            causes=[],
            cut_dependent=self.cut_dependent,
        )
        if not self.has_weighting and counts_one_token_type(self.replayer.data_spec):
            report.notes.append(ONE_COUNT_FOR_ALL)
        reference = None
        for step, batch in enumerate(batches, start=1):
            reference = None
            for size in microbatch_sizes:
                replay = self.replayer.run(batch, size)
                if reference is None:
                    # From the replay's batch, as algorithms may add to it before it is cut.
                    reference = self._reference(replay.batch)
                    expected = reference.measure()
                    report.targets.append(reference.shares.num_targets)
                    if not report.rounding_noise > 0:
                        report.rounding_noise = self._rounding_noise(reference, expected)
                        report.tolerance = tolerance or self._tolerance(report.rounding_noise)
                comparison = _compare(step, size, replay.measurement, expected, report.tolerance)
                report.comparisons.append(comparison)
                if not comparison.passed and report.passed:
                    report.passed = False
                    report.causes = self._diagnose(
                        batch, comparison, replay.measurement, expected, reference, report.tolerance
                    )
            if with_weights and step == 1 and reference is not None:
                report.weights = self._stock_and_exact(batch, min(microbatch_sizes), reference)
        if reference is not None and (names := reference.logged_unweighted):
            report.notes.append(
                f"{', '.join(names)}: logged as the model's own mean, which leaves the weights out"
            )
        if not any(report.targets):
            raise MaskingError("these rows have no targets, so they prove nothing; see `inspect`")
        return report

    def _num_rows(self, batch: Any) -> int:
        return len(get_labels(by_name(batch, self.declared.target_key)))

    def _reference(self, batch: Any) -> Reference:
        batch = self._transformed(batch)
        if self._subject is None:
            self._subject = Subject(self.model, self.declared, self.state, batch)
        # By now the algorithm has built a teacher that was given as a config.
        distillations = (
            each for each in self.replayer.algorithms if isinstance(each, Distillation)
        )
        teacher = next((each.objective.frozen for each in distillations), None)
        return Reference(batch, self._subject, teacher and teacher.adapter.model)

    def _transformed(self, batch: Any) -> Any:
        batch = dict(batch) if isinstance(batch, Mapping) else batch
        batch = one_document_to_a_row(copy.deepcopy(batch), self.declared)
        return self.replayer.data_spec.microbatch_transforms(batch)

    def _turn_off_cut_dependent_terms(self) -> Iterator[str]:
        if silence_router_loss(self.model):
            yield "the MoE router loss, a statistic of each microbatch, which was set to 0"
        if any("BatchNorm" in type(each).__name__ for each in self.model.modules()):
            self.replayer.probe.evaluates = True
            yield "batch normalisation; the model ran in evaluation mode"

    def _make_repeatable(self, batch: Any) -> None:
        """Fall back to evaluation mode if the model still draws random numbers."""
        row = pick_rows(batch, [0], self._num_rows(batch))
        self.model.train(not self.replayer.probe.evaluates)
        states = _random_states()
        try:
            with torch.no_grad():
                self.model(self.state.device.batch_to_device(row))
        except Exception:
            pass  # The model may need what an algorithm adds. The replay shows any real error.
        drew = not all(map(torch.equal, states, _random_states()))
        self.replayer.probe.evaluates |= any(dist.all_gather_object(drew))

    def _rounding_noise(self, reference: Reference, expected: Measurement) -> float:
        """How far the reference moves under changes that only rounding can tell apart."""
        subject = reference.subject
        # Only the tolerance rests on this, and only below its ceiling.
        obstacles = adapter_for(self.model).trimming_obstacles(shifts=bool(reference.shift))
        ignores_padding = subject.is_plain and reference.teacher is None and not any(obstacles)
        ceiling = TOLERANCE_RANGE["half" if self.is_half else "float32"][1]
        with _nudged(self.model, 2.0**-8 if self.is_half else 2.0**-23):
            for unpadded in (True, False) if ignores_padding else (False,):
                moved = reference.measure(unpadded=unpadded)
                noise = relative_error(moved.gradient, expected.gradient)
                if noise <= ceiling:
                    break
        return noise

    def _tolerance(self, noise: float) -> float:
        floor, ceiling = TOLERANCE_RANGE["half" if self.is_half else "float32"]
        # A sum over the vocabulary rounds alike under any nudge, but differently in the kernel
        # that a handful of rows gets. Its error grows with the root of its length.
        longest_sum = max(max(each.shape, default=1) for each in self.model.parameters())
        summing = 2 * torch.finfo(torch.float32).eps * math.sqrt(longest_sum)
        return min(max(floor, NOISE_MARGIN * max(noise, summing)), ceiling)

    def _diagnose(
        self,
        batch: Any,
        comparison: Comparison,
        measured: Measurement,
        expected: Measurement,
        reference: Reference,
        tolerance: float,
    ) -> list[Cause]:
        # These two move the logits or add to their gradient, which would blur the weights.
        without = (SkipMaskedTokens, Distillation)
        replay = self.replayer.run(
            batch, comparison.microbatch_size, without=without, watch_logits=True
        )
        rule, cut = reference.subject.rule, one_document_to_a_row(replay.batch, self.declared)
        batches = cut, self._transformed(cut)
        counted, trained = (by_name(each, self.declared.target_key) for each in batches)
        evidence = diagnosis.gather_evidence(
            counted, trained, replay.weights, reference.shares, rule
        )
        causes = []
        if not math.isfinite(comparison.gradient_error + comparison.loss):
            causes.append(diagnosis.not_finite(self.has_weighting))
        if factor := diagnosis.constant_factor(measured.gradient, expected.gradient, tolerance):
            return [*causes, factor]
        faults = diagnosis.weighting_causes(evidence, rule, self.has_weighting)
        errors = comparison.loss_errors
        entries = [name for name in errors if name != "total" and not errors[name] <= tolerance]
        if self.has_weighting and 0 < len(entries) < len(errors) - 1:
            faults = []  # Other entries are right, so the logits show these ones and no bad mask.
        return causes + faults or [diagnosis.unexplained(entries, self.has_weighting)]

    def _stock_and_exact(self, batch: Any, size: int, reference: Reference) -> dict[str, Any]:
        batch = one_document_to_a_row(batch, self.declared)
        weights = self.replayer.run(
            batch, size, without=(StepAlgorithm,), watch_logits=True
        ).weights
        exact = reference.shares.of_targets
        if not weights or torch.cat(weights).shape != exact.shape:
            raise MaskingError("--plot reads the weights from logits, and this model returns none")
        stock = torch.cat(weights).nan_to_num(0.0).roll(reference.shift, 1)
        shown, scale = (stock > 0) | (exact > 0), reference.shares.num_targets

        def from_all_ranks(values: torch.Tensor) -> list[float]:
            ranks = dist.all_gather_object((scale * values[shown]).tolist())
            return [value for rank in ranks for value in rank]

        return {
            "microbatch_size": size,
            "stock": from_all_ranks(stock),
            "exact": from_all_ranks(exact),
        }


def _compare(
    step: int, size: int, measured: Measurement, expected: Measurement, tolerance: float
) -> Comparison:
    # An entry that averages to about 0, as PPO's does, is judged on the scale of the whole loss.
    scale = max(abs(value) for value in expected.losses.values())
    loss_errors = {}
    for name, value in expected.losses.items():
        if name in measured.losses:
            gap = abs(measured.losses[name] - value)
            loss_errors[name] = gap / (max(abs(value), 0.01 * scale) or 1.0)
    gradient_error = relative_error(measured.gradient, expected.gradient)
    passed = all(error <= tolerance for error in (gradient_error, *loss_errors.values()))
    return Comparison(
        step=step,
        microbatch_size=size,
        gradient_error=gradient_error,
        loss=measured.losses["total"],
        reference_loss=expected.losses["total"],
        loss_errors=loss_errors,
        # Ranks must agree, or only some would go on to the diagnosis.
        passed=all(dist.all_gather_object(passed)),
    )


def _random_states() -> list[torch.Tensor]:
    return [
        torch.get_rng_state(),
        *([torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else []),
    ]


@contextmanager
def _nudged(model: nn.Module, size: float) -> Iterator[None]:
    generator = torch.Generator().manual_seed(0)
    parameters = [each for each in model.parameters() if each.is_floating_point()]
    saved = [each.detach().to("cpu", copy=True) for each in parameters]
    try:
        for parameter, original in zip(parameters, saved, strict=True):
            noise = torch.rand(original.shape, generator=generator) * 2 - 1
            parameter.data.copy_(original.float() + original * noise * size)
        yield
    finally:
        for parameter, original in zip(parameters, saved, strict=True):
            parameter.data.copy_(original)
