"""Replay a step again to find why it failed, and whether a cure works."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from composer.utils import dist

from composer_masking.algorithms.base import StepAlgorithm
from composer_masking.algorithms.distillation import Distillation
from composer_masking.algorithms.loss_token_weighting import LossTokenWeighting
from composer_masking.algorithms.skip_masked_tokens import SkipMaskedTokens
from composer_masking.audit.check import curing, diagnosis
from composer_masking.audit.check.reference.gradient import Measurement
from composer_masking.audit.check.reference.rows import one_document_to_a_row
from composer_masking.audit.check.reference.subject import Declared
from composer_masking.audit.check.reference.tuning import TuningReference
from composer_masking.audit.check.replay import Replayer
from composer_masking.audit.check.report import Cause, CheckReport, Comparison
from composer_masking.audit.check.tolerance import compare
from composer_masking.batches import by_name
from composer_masking.errors import MaskingError

WEIGHTING_ARGUMENTS = (
    "reduction shift_labels ignore_index mask_document_boundaries terms target_key "
    "isolate_documents"
).split()


@dataclass(frozen=True)
class Failure:
    """A step's first comparison that failed, with both of its sides."""

    batch: Any
    comparison: Comparison
    measured: Measurement
    expected: Measurement
    reference: Any


@dataclass(frozen=True)
class Explainer:
    replayer: Replayer
    declared: Declared
    has_weighting: bool
    #: From a batch to what the model gets.
    transformed: Callable[[Any], Any]

    def causes(self, failure: Failure, report: CheckReport) -> list[Cause]:
        batch, comparison, reference = failure.batch, failure.comparison, failure.reference
        if isinstance(reference, TuningReference):
            self.replayer.run(batch, comparison.microbatch_size)
            used = sum(dist.all_gather_object(self.replayer.probe.reference_logprob))
            if used and not math.isclose(
                used, reference.reference_logprob, rel_tol=report.tolerance
            ):
                return [diagnosis.wrong_reference()]
            return [diagnosis.unexplained(has_weighting=True)]

        def passes_with(terms: Mapping[str, str]) -> bool:
            given = {name: getattr(self.declared, name) for name in WEIGHTING_ARGUMENTS}
            cure = LossTokenWeighting(**{**given, "terms": {**self.declared.terms, **terms}})
            sizes = [e.microbatch_size for e in report.comparisons if e.step == comparison.step]
            try:
                replays = (self.replayer.run(batch, size, weighting=cure) for size in sizes)
                return all(
                    compare(0, 0, each.measurement, failure.expected, report.tolerance).passed
                    for each in replays
                )
            except MaskingError:
                return False

        causes = curing.beyond_terms(reference.entries, self.has_weighting)
        if terms := curing.missing_terms(reference.entries, self.declared.terms):
            is_cured = None if causes else passes_with(terms)
            causes.append(curing.wrong_denominator(terms, is_cured=is_cured))
        if causes:
            return causes
        causes = self._weighting_causes(failure, report)
        if any(each.yaml == diagnosis.ADD_WEIGHTING for each in causes) and not passes_with({}):
            return list(map(curing.despite_weighting, causes))
        return causes

    def _weighting_causes(self, failure: Failure, report: CheckReport) -> list[Cause]:
        batch, comparison, reference = failure.batch, failure.comparison, failure.reference
        size, causes = comparison.microbatch_size, []
        # These two move the logits or add to their gradient, which would blur the weights.
        replay = self.replayer.run(
            batch, size, without=(SkipMaskedTokens, Distillation), watch_logits=True
        )
        rule, cut = reference.subject.rule, one_document_to_a_row(replay.batch, self.declared)
        batches = cut, self.transformed(cut)
        counted, trained = (by_name(each, self.declared.target_key) for each in batches)
        evidence = diagnosis.gather_evidence(
            counted, trained, replay.weights, reference.shares, rule
        )
        if not math.isfinite(comparison.gradient_error + comparison.loss):
            causes.append(diagnosis.not_finite(self.has_weighting))
        gradients = failure.measured.gradient, failure.expected.gradient
        if factor := diagnosis.constant_factor(*gradients, report.tolerance):
            return [*causes, factor]
        causes += diagnosis.weighting_causes(evidence, rule, self.has_weighting)
        return causes or [diagnosis.unexplained(self.has_weighting)]

    def stock_and_exact(self, batch: Any, size: int, reference: Any) -> dict[str, Any]:
        if isinstance(reference, TuningReference):
            raise MaskingError("--plot draws a cross-entropy's weights, and this run has none")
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
