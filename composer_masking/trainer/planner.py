"""Make the ranks agree on one Plan, for training, evaluation and the monitor alike."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from composer import State
from composer.utils import dist

from composer_masking.adapters.base import Adapter
from composer_masking.adapters.choice import adapter_for
from composer_masking.adapters.shift import MeasuredLoss
from composer_masking.batches import by_name
from composer_masking.masks import get_labels
from composer_masking.plan.contents import max_seq_len_of
from composer_masking.plan.examples import ExampleBatch, read_examples
from composer_masking.plan.plan import Plan
from composer_masking.plan.rows import take_rows
from composer_masking.plan.tally import Tally
from composer_masking.plan.weighting import Weighting
from composer_masking.trainer.apart import leaving_no_trace
from composer_masking.trainer.notices import Notices
from composer_masking.trainer.ranks import gather, together
from composer_masking.trainer.replicas import fingerprint


class Planner:
    def __init__(self, state: State, model: Any, weighting: Weighting) -> None:
        self.state = state
        self.weighting = weighting
        self.adapter = adapter_for(model)
        self.notices = Notices()
        #: Whether the evaluator that is running looks for its own microbatch size.
        self.has_automatic_size = False

    def measure(
        self,
        get_batch: Callable[[], Any],
        transform: Callable[[Any], Any] = lambda batch: batch,
        frozen: Sequence[Adapter] = (),
    ) -> None:
        """Measure the loss of any model that no test pins, on a row of the first batch."""
        pending = [each for each in frozen if each.needs_measuring(Weighting())]
        pending += [self.adapter] if self.adapter.needs_measuring(self.weighting) else []
        if not pending:
            return
        row, has_token_labels, error = None, False, None
        try:
            if (batch := get_batch()) is not None:
                labels = get_labels(by_name(batch, self.weighting.target_key))
                has_token_labels = labels.ndim == 2 and not labels.is_floating_point()
                row = take_rows(batch, [0], len(labels))
        except Exception as bad_batch:
            error = bad_batch
        ranks = gather(self.state, [row is not None, has_token_labels], error)
        if not all(has_row for has_row, _ in ranks):
            return
        for adapter in pending:
            found = MeasuredLoss()
            if all(can_measure for _, can_measure in ranks):
                found = self._measure(adapter, row, transform)
            is_agreed = set(dist.all_gather_object(found)) == {found}
            adapter.measured = found if is_agreed else MeasuredLoss()

    def read(
        self,
        batch: Any,
        frozen: Sequence[Adapter] = (),
        *,
        runs_every_row: bool = False,
        has_terms: bool = True,
    ) -> ExampleBatch:
        """The batch's examples, with the mask written in as the models need it."""
        weighting = self.weighting if has_terms else replace(self.weighting, terms={})
        rule = self.adapter.rule(weighting, batch)
        self.adapter.align_metrics(rule)
        labelling = self.adapter.labelling(rule, frozen)
        source = read_examples(batch, rule, weighting, labelling, runs_every_row=runs_every_row)
        # A size that was found by trying says what fits at the batch's own width, and no more.
        is_found = self.state.auto_microbatching or self.has_automatic_size
        return replace(source, max_seq_len=0 if is_found else max_seq_len_of(self.state.dataloader))

    def agree(self, plan_locally: Callable[[], Plan]) -> Plan:
        """Join this rank's plan to the others' in one collective, where any error reaches all."""
        masks = self.weighting.own_masks

        def describe(plan: Plan) -> list[float]:
            checksum = fingerprint(self.state, self.state.batch)
            return replace(plan.ranks[0], fingerprint=checksum).as_numbers(masks)

        plan, ranks = together(self.state, plan_locally, describe, len(Tally().as_numbers(masks)))
        return plan.among([Tally.from_numbers(numbers, masks) for numbers in ranks])

    def _measure(self, adapter: Adapter, row: Any, transform: Callable[[Any], Any]) -> MeasuredLoss:
        try:
            with leaving_no_trace(self.state, adapter.model):
                return adapter.measure(transform(self.state.device.batch_to_device(row)))
        except Exception:
            # The model may have no loss of its own. Its shift then has to be declared.
            return MeasuredLoss()
