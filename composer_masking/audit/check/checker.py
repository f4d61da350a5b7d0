"""Replay batches in several cuts, and compare each with the reference. A host does the replays."""

import copy
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from composer_masking.audit.check import revealing_rows
from composer_masking.audit.check.reference import world
from composer_masking.audit.check.reference.gradient import GradientReference, Measurement
from composer_masking.audit.check.reference.model import Declared, ModelUnderTest
from composer_masking.audit.check.reference.picking import one_document_to_a_row
from composer_masking.audit.check.reference.tuning import Tuning, TuningReference
from composer_masking.audit.check.tolerance import compare, rounding_noise, tolerance_for
from composer_masking.audit.report import (
    SHRUNK_VOCABULARY,
    Cause,
    CheckReport,
    CheckRequest,
    Comparison,
)
from composer_masking.batches import by_name
from composer_masking.config import OBJECTIVES
from composer_masking.engine.host import Host
from composer_masking.errors import MaskingError
from composer_masking.masks import get_labels, has_row_labels
from composer_masking.models.driver import ModelDriver
from composer_masking.plan.dataset_info import DatasetInfo, FixedBatches
from composer_masking.plan.documents import has_packed_rows
from composer_masking.plan.plan import Plan

KEPT_KEYS = Cause(
    "kept_keys",
    "Kept keys: the result is wrong once a prefix or an example is cut across microbatches.",
    "Keep each example in one microbatch:",
    "algorithms:\n  skip_masked_tokens:\n    keep_keys: false",
)
SAMPLING = "sampling, as both sides train on the same samples"
ROUTER_LOSS = "the MoE router loss, a statistic of each microbatch, which was set to 0"
# One replay cuts the longest example into this many microbatches.
_PIECES = 3
# While a policy equals its reference, most faults in an objective give the right answer.
_MOVE = 0.01


@dataclass
class Replay:
    """What a host did with one batch at one microbatch size."""

    measurement: Measurement
    batch: Any  # As it was when it was cut, after any algorithm had changed it.
    #: For each rank, how many rows each of its microbatches has.
    cut: tuple[tuple[int, ...], ...]
    #: The most positions on one path of a flat microbatch on any rank, or 0 if none was flat.
    longest_path: int
    #: For each microbatch, the weight that the loss at each position of its logits really got.
    weights: list[Tensor] = field(default_factory=list)


@dataclass(frozen=True)
class Failure:
    """A step's first comparison that failed, with both of its sides."""

    batch: Any
    comparison: Comparison
    measured: Measurement
    expected: Measurement
    reference: Any


def first_batches(
    source: Iterator[Any], dataset_info: DatasetInfo | None, request: CheckRequest
) -> FixedBatches:
    """Take the steps to replay, equally many on all ranks."""
    batches = list(itertools.islice(source, request.steps))
    batches = batches[: min(world.gather(len(batches)))]
    if not batches:
        raise MaskingError("the train loader gave no batch", "give it more data, or set --rows")
    if request.shrink and dataset_info is not None:
        pad_token = dataset_info.pad_token % SHRUNK_VOCABULARY
        dataset_info = replace(dataset_info, pad_token=pad_token)
    return FixedBatches(batches, dataset_info)


def tuning_of(
    objective: Any,
    frozen: nn.Module | None,
    start: list[tuple[Any, Tensor]],
    max_seq_len: int,
) -> Tuning:
    """Describe an objective to the reference, which shares no code with it."""
    values = objective.spec.value_head and objective.value_head.parameter.detach().clone()
    function = None if objective.name in OBJECTIVES else objective.function
    options = vars(objective.options)
    return Tuning(objective.name, options, frozen, start, values, max_seq_len, function=function)


def longest_path_in(plan: Plan) -> int:
    return max((each.tree.longest_path for each in plan.outlines if each.tree), default=0)


def savings_in(plan: Plan) -> set[str]:
    """Return the ways to skip work that a plan uses, as a report names them."""
    used = {
        "flat rows": longest_path_in(plan),
        "shared prefixes": plan.shared_positions > 0,
        "kept keys": plan.kept_positions,
        "balancing": any(rank.bytes_sent for rank in plan.ranks),
    }
    return {name for name, is_used in used.items() if is_used}


@torch.no_grad()
def move_a_little(parameter: Tensor, generator: torch.Generator) -> None:
    size = float(parameter.float().square().mean().sqrt()) or 1.0
    parameter += (_MOVE * size * torch.randn(parameter.shape, generator=generator)).to(parameter)


class Checker(ABC):
    """Compares a host's replays with the reference. All ranks must make each call."""

    #: What the reference runs: a whole model, which nothing wraps.
    model: nn.Module
    driver: ModelDriver
    host: Host
    declared: Declared
    precision: str
    keeps_keys: bool
    #: Whether the run has an objective.
    tunes: bool
    cut_dependent: list[str]
    not_covered: list[str]
    #: The ways to skip work that the replays have used on this rank.
    savings: set[str]

    _subject: ModelUnderTest | None = None
    #: Whether rows with targets were cut in two ways, and into microbatches that were unalike.
    _was_cut = _was_uneven = False

    @abstractmethod
    def replay(
        self, batch: Any, size: int, *, skips: bool = True, max_positions: int | None = None
    ) -> Replay:
        """Take one step's gradient. What ``max_positions`` cannot cut so small runs whole."""

    @abstractmethod
    def tuning(self) -> Tuning | None: ...

    @abstractmethod
    def teacher(self) -> nn.Module | None: ...

    @abstractmethod
    def causes(self, failure: Failure, report: CheckReport) -> list[Cause]: ...

    def stock_and_exact(self, batch: Any, size: int, reference: Any) -> dict[str, Any]:
        """Return the weights that `--plot` draws."""
        raise MaskingError("--plot draws stock llm-foundry's weights, which needs llm-foundry")

    @property
    def is_half(self) -> bool:
        dtypes = {parameter.dtype for parameter in self.model.parameters()}
        return self.precision != "fp32" or bool(dtypes & {torch.float16, torch.bfloat16})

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
            world_size=world.size(),
            precision=self.precision,
            rounding_noise=math.nan,
            tolerance=math.nan,
            rows=[],
            targets=[],
            comparisons=[],
            causes=[],
            cut_dependent=self.cut_dependent,
            not_covered=self.not_covered,
        )
        with self._fixed_randomness(batches[0], report):
            for batch in batches:
                reference = self._check_step(batch, microbatch_sizes, report)
                if with_weights and report.weights is None:
                    size = min(microbatch_sizes)
                    report.weights = self.stock_and_exact(batch, size, reference)
            if report.passed and not self.tunes:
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
        report.cut_dependent += filter(None, [self.driver.dependence_on_width(width)])
        report.ran = sorted(set().union(*world.gather(self.savings)))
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
        report.rows.append(sum(world.gather(self._num_rows(batch))))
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
            replay = self.replay(batch, size, skips=skips)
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
        if longest_path and self.keeps_keys:
            # A real run may meet a longer prefix or example than these, and cut inside it.
            size, most = min(sizes), math.ceil(longest_path / _PIECES)
            add(self.replay(batch, size, max_positions=most), size, max_positions=most)
        if failure is not None and report.passed:
            report.passed, report.depends_on_the_cut = False, depends_on_the_cut
            report.causes = self.causes(failure, report)
        self._was_cut |= len(cuts) > 1 and reference.shares.num_targets > 0
        return reference

    def _measure(self, reference: Any, report: CheckReport) -> Measurement:
        expected = reference.measure()
        report.targets.append(reference.shares.num_targets)
        if not report.rounding_noise > 0:
            report.rounding_noise = rounding_noise(
                reference, expected, self.driver, is_half=self.is_half
            )
            measured = tolerance_for(self.model, report.rounding_noise, is_half=self.is_half)
            report.tolerance = self._given_tolerance or measured
        return expected

    def _notes(self, batches: Sequence[Any], reference: Any) -> Iterator[str]:
        if names := reference.logged_unweighted:
            yield f"{', '.join(names)}: logged as the model's own mean, without the weights"
        driver = self.driver
        named = [by_name(batch, self.declared.target_key) for batch in batches]
        may_attend = reference.shift and not self.declared.isolate_documents
        if may_attend and any(
            driver.attends_across_documents(rows) and has_packed_rows(rows) for rows in named
        ):
            yield (
                f"{driver.name} attends across the documents of a packed row, in the reference "
                "too; to train them apart, set isolate_documents: true in loss_token_weighting"
            )
        if self.tunes:
            yield "the policy was moved a little from its reference, and each step was the first"

    def _num_rows(self, batch: Any, *, most: bool = False) -> int:
        count = len(get_labels(by_name(batch, self.declared.target_key)))
        return max(world.gather(count)) if most else count

    def _reference(self, batch: Any) -> Any:
        batch = self._transformed(batch)
        if self._subject is None:
            self._subject = ModelUnderTest(self.model, self.declared, self.host, batch)
        if tuning := self.tuning():
            return TuningReference(batch, self._subject, tuning)
        return GradientReference(batch, self._subject, self.teacher())

    def _transformed(self, batch: Any) -> Any:
        batch = dict(batch) if isinstance(batch, Mapping) else batch
        return one_document_to_a_row(copy.deepcopy(batch), self.declared)

    def _fixed_randomness(self, batch: Any, report: CheckReport) -> AbstractContextManager[None]:
        """Return the context of the check, in which any draws of the model's are held fixed."""
        return nullcontext()
