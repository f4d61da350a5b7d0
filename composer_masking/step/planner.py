"""The one way through a step: mask, order and cut, count over all ranks, equalise."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from composer import State
from composer.core.data_spec import default_split_batch

from composer_masking.errors import MaskingError
from composer_masking.masks import Batch, MaskRule, require_mapping
from composer_masking.step.exchange import count_over_ranks
from composer_masking.step.family import ModelFamily
from composer_masking.step.options import StepOptions
from composer_masking.step.record import TARGETS, TOTAL, Counts, Microbatch, StepRecord
from composer_masking.step.replicas import fingerprint, tensor_parallel_rows_agree
from composer_masking.step.rows import take_rows
from composer_masking.step.stages import Stages
from composer_masking.step.targets import CountedBatch, mask_and_count
from composer_masking.step.trimming import RowSpans, group_rows, measure_spans, trim

SplitBatch = Callable[[Any, Any], Sequence[Any]]

# Up to this many positions per target, gathering them would cost more than it saves.
DENSE_HEAD_RATIO = 1.05


class StepPlanner:
    """Turns a device batch into microbatches, without changing it."""

    def __init__(
        self,
        options: StepOptions,
        family: ModelFamily,
        rule: MaskRule,
        stages: Stages,
        user_split: SplitBatch = default_split_batch,
    ) -> None:
        self.options = options
        self.family = family
        self.rule = rule
        self.stages = stages
        self.user_split = user_split

    def plan(
        self, batch: Batch, microbatch_size: int, state: State, error: Exception | None = None
    ) -> tuple[list[Microbatch], StepRecord]:
        """Plan this rank's step with one collective, in which any rank's error reaches all."""
        try:
            microbatches, filler, counts = self.plan_locally(batch, microbatch_size)
        except Exception as planning_error:
            microbatches, filler, counts, error = [], None, {}, planning_error
        terms = list(self.options.masked_terms)
        record = count_over_ranks(
            microbatches, filler, counts, terms, state.device, error, fingerprint(state, batch)
        )
        if self.stages.trim_padding and not tensor_parallel_rows_agree(state, record):
            raise MaskingError(
                "ranks of one tensor-parallel group got different batches, so trimming would give "
                "them different shapes; set trim_padding: false in skip_masked_tokens"
            )
        # FSDP, some DDP strategies and automatic microbatching hang on unequal numbers.
        assert filler is not None
        return microbatches + [filler] * (record.microbatches_per_rank - len(microbatches)), record

    def plan_locally(
        self, batch: Batch, microbatch_size: int
    ) -> tuple[list[Microbatch], Microbatch, Counts]:
        """Return the microbatches, one that only fills a turn, and the whole batch's counts."""
        require_mapping(batch)
        if self.user_split is not default_split_batch:
            pieces = [self._mask(piece) for piece in self.user_split(batch, microbatch_size)]
            microbatches = [self._build(piece, range(piece.num_rows), None) for piece in pieces]
            keys = microbatches[0].counts
            counts = {key: sum(each.counts[key] for each in microbatches) for key in keys}
            return microbatches, self._as_filler(microbatches[0]), counts

        counted = self._mask(batch)
        all_rows = range(counted.num_rows)
        spans = None
        groups: Sequence[Sequence[int]]
        if self.stages.can_trim(batch):
            keep_real_tokens = TOTAL in self.options.terms.values()
            spans = measure_spans(
                counted, keep_real_tokens=keep_real_tokens, trim_left=self.stages.trim_left
            )
            groups = group_rows(spans, math.floor(microbatch_size))
            filler_row = min(all_rows, key=spans.widths[0].__getitem__)
        else:
            groups = [all_rows[row : row + microbatch_size] for row in all_rows[::microbatch_size]]
            filler_row = 0
        microbatches = [self._build(counted, rows, spans) for rows in groups]
        filler = self._as_filler(self._build(counted, [filler_row], spans))
        return microbatches, filler, counted.counts(all_rows)

    def _mask(self, batch: Batch) -> CountedBatch:
        return mask_and_count(batch, self.rule, self.family, self.options)

    def _build(
        self, counted: CountedBatch, rows: Sequence[int], spans: RowSpans | None
    ) -> Microbatch:
        if self.user_split is default_split_batch:
            batch = take_rows(counted.batch, rows, counted.num_rows)
        else:
            batch = dict(counted.batch)
        weights = counted.weights[list(rows)]
        widths = [mask.shape[1] for mask in counted.real]
        if spans is not None:
            batch, weights = trim(batch, weights, spans, rows)
            widths = spans.group_widths(rows)
        counts = counted.counts(list(rows))
        is_sparse = weights.numel() > DENSE_HEAD_RATIO * counts[TARGETS]
        return Microbatch(
            batch=batch,
            weights=weights,
            counts=counts,
            shifts=counted.shifts,
            body_positions=len(rows) * sum(widths),
            is_sparse=is_sparse and self.stages.can_gather(batch),
        )

    def _as_filler(self, microbatch: Microbatch) -> Microbatch:
        """Keep the inputs, so that the model runs as usual, and remove all that could count."""
        batch = dict(microbatch.batch)
        batch["labels"] = torch.full_like(batch["labels"], self.family.ignored_label(self.rule))
        if batch.get("loss_mask") is not None:
            batch["loss_mask"] = torch.zeros_like(batch["loss_mask"])
        return replace(
            microbatch,
            batch=batch,
            weights=torch.zeros_like(microbatch.weights),
            counts=dict.fromkeys(microbatch.counts, 0.0),
            is_sparse=self.stages.can_gather(batch),
        )
