"""From each rank's batch to the microbatches that it will run: measure, read, balance and cut."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

from composer_masking.attention.cache import KeyCache
from composer_masking.batches import by_name
from composer_masking.config import NO_SKIPPING, SkipOptions, WeightingOptions
from composer_masking.counting import Counts
from composer_masking.engine.host import Host
from composer_masking.engine.model_pass import ModelPass
from composer_masking.engine.rebalance import RebalanceRequest, rebalance
from composer_masking.engine.runner import ModelRunner
from composer_masking.engine.stages import KNOWN_INPUTS, Choice, Stages
from composer_masking.families.adapter import Adapter
from composer_masking.families.transformer import MeasuredLoss
from composer_masking.heads.base import HeadOutput, LossSpec
from composer_masking.masks import get_labels
from composer_masking.plan.costs import Budget
from composer_masking.plan.examples import ExampleBatch, read_examples, with_groups_released
from composer_masking.plan.excerpt import excerpt_of
from composer_masking.plan.layout import Microbatch
from composer_masking.plan.plan import Plan, RankStats, make_plan
from composer_masking.plan.rows import join, take_rows

#: From a batch to its examples. A trainer that cuts its own batches gives one for each piece.
Reader = Callable[[Any], list[ExampleBatch]]


class Planner:
    """Makes the ranks agree on one Plan, for training, evaluation and counting alike.

    ``runners`` has the model's own, then those of any frozen models that run the same microbatches.
    Every rank must make each call but :meth:`read`, and an error on one is raised on all.
    """

    def __init__(
        self,
        host: Host,
        adapter: Adapter,
        weighting: WeightingOptions,
        skipping: SkipOptions = NO_SKIPPING,
        runners: Sequence[ModelRunner] = (),
    ) -> None:
        self.host, self.adapter, self.weighting = host, adapter, weighting
        self.stages = Stages(host, adapter, weighting, skipping, runners)
        self._frozen = [runner.adapter for runner in runners[1:]]
        self._runners, self._max_positions = runners, skipping.max_positions
        self._has_collective_passes = any(runner.is_sharded for runner in runners)

    def measure(
        self, get_batch: Callable[[], Any], transform: Callable[[Any], Any] = lambda batch: batch
    ) -> None:
        """Measure what only real rows can show, on the first batch that has some."""
        self._measure_losses(get_batch, transform)
        self.check_real_rows(get_batch)

    def check_real_rows(self, get_batch: Callable[[], Any]) -> None:
        """Finish each model's start-up check, unless no rank's batch has rows to run it on."""
        pending = [runner for runner in self._runners if runner.awaits_real_rows]
        if not pending:
            return
        # All ranks run the same rows, so that their passes are the same too.
        excerpts = self.host.ranks.gather_objects(self._excerpt(get_batch))
        if (excerpt := next(filter(None, excerpts), None)) is not None:
            for runner in pending:
                runner.check_real_rows(excerpt)
            self.stages.reconsider()

    def _excerpt(self, get_batch: Callable[[], Any]) -> dict[str, Any] | None:
        try:
            source = self.read(get_batch(), runs_every_row=True)
            if self.stages.unknown_inputs(source):
                return None  # Nothing is skipped in such a batch.
            return excerpt_of(source, KNOWN_INPUTS, self._max_positions)
        except Exception:
            return None  # Planning comes next, and raises that on all ranks.

    def _measure_losses(
        self, get_batch: Callable[[], Any], transform: Callable[[Any], Any]
    ) -> None:
        """Measure the loss of any model that no test pins, on a row of the batch."""
        pending = [other for other in self._frozen if other.needs_measuring(WeightingOptions())]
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
        ranks = self.host.ranks.gather([row is not None, has_token_labels], error)
        if not all(has_row for has_row, _ in ranks):
            return
        for adapter in pending:
            found = MeasuredLoss()
            if all(can_measure for _, can_measure in ranks):
                found = self._measure(adapter, row, transform)
            is_agreed = set(self.host.ranks.gather_objects(found)) == {found}
            adapter.measured = found if is_agreed else MeasuredLoss()

    def read(self, batch: Any, *, runs_every_row: bool = False) -> ExampleBatch:
        """Return the batch's examples, with the mask written in as the models need it."""
        rule = self.adapter.rule(self.weighting, batch)
        self.adapter.require_tokens(batch)
        self.adapter.align_metrics(rule)
        masker = self.adapter.masker(rule, self._frozen)
        source = read_examples(batch, rule, self.weighting, masker, runs_every_row=runs_every_row)
        return replace(source, max_seq_len=self.host.max_seq_len)

    def plan(
        self,
        batch: Any,
        budget: Budget,
        read: Reader,
        *,
        may_skip: bool = True,
        may_move: bool = True,
    ) -> Plan:
        """Plan a step. ``may_move`` lets this rank's rows run on other ranks."""
        plan = self._plan(batch, budget, read, may_skip=may_skip, may_move=may_move)
        if not any(rank.has_another_model for rank in plan.ranks):
            return plan
        for runner in self._runners:
            runner.check_again()
        self.stages.reconsider()
        self.measure(lambda: plan.sources[0].unmasked)
        return self._plan(batch, budget, read, may_skip=may_skip, may_move=may_move)

    def _plan(
        self, batch: Any, budget: Budget, read: Reader, *, may_skip: bool, may_move: bool
    ) -> Plan:
        ranks, stages = self.host.ranks, self.stages

        def choose(sources: list[ExampleBatch]) -> Choice:
            choice = stages.choose(sources, budget, may_skip=may_skip)
            return replace(choice, layout=choice.layout.or_fallback(sources[0], budget))

        def plan_for(sources: list[ExampleBatch], num_microbatches: int | None = None) -> Plan:
            choice = choose(sources)
            if budget.splits_groups:
                too_large = partial(choice.layout.too_large, budget=budget)
                sources = [with_groups_released(each, too_large(each)) for each in sources]
            for source in sources:
                for adapter in (self.adapter, *self._frozen):
                    adapter.require_positions(source, choice.layout)
            return make_plan(
                sources,
                budget=budget,
                reduction=self.weighting.reduction,
                num_microbatches=num_microbatches,
                **vars(choice),
            )

        if not (may_skip and stages.balances()):
            return self.agree(lambda: plan_for(read(batch)))

        def make_request() -> tuple[list[ExampleBatch], RebalanceRequest]:
            loaded = read(batch)
            paths = stages.choose(loaded, budget, may_skip=True).layout.paths(loaded[0])
            is_free = may_move and len(loaded) == 1
            return loaded, RebalanceRequest(loaded[0], paths if is_free else None)

        (loaded, request), numbers = ranks.together(
            make_request, lambda made: made[1].as_numbers(), RebalanceRequest.NUMBERS
        )
        result = rebalance(ranks, request, numbers)

        def read_arrivals() -> list[ExampleBatch]:
            if result.parts is None:
                return loaded
            if result.parts:
                return read(join(result.parts, self.weighting.ignore_index))
            # Its own rows are running elsewhere, and serve here only to make a filler.
            idle = tuple(replace(example, is_needed=False) for example in loaded[0].examples)
            return [replace(loaded[0], examples=idle)]

        def as_loaded(plan: Plan) -> Plan:
            # A rank reports the counts of its loader's rows, wherever those run.
            counts = Counts.total(source.counts for source in loaded)
            return plan.among([replace(plan.ranks[0], counts=counts, bytes_sent=result.bytes_sent)])

        if not self.host.is_sharded:
            return self.agree(lambda: as_loaded(plan_for(read_arrivals())))

        # FSDP makes each microbatch last as long as the slowest rank's, so all should be of a size.
        def count_microbatches(sources: list[ExampleBatch]) -> list[float]:
            layout = choose(sources).layout
            return [sum(len(layout.cut(source, budget)) for source in sources)]

        sources, counts = ranks.together(read_arrivals, count_microbatches, 1)
        most = int(max(1, *(count for (count,) in counts)))
        return self.agree(lambda: as_loaded(plan_for(sources, most)))

    def agree(self, plan_locally: Callable[[], Plan]) -> Plan:
        """Join this rank's plan to the others', in one collective."""
        masks = self.weighting.custom_masks

        def describe(plan: Plan) -> list[float]:
            return replace(
                plan.ranks[0],
                fingerprint=self.host.batch_checksum(),
                has_another_model=any(runner.has_changed for runner in self._runners),
            ).as_numbers(masks)

        num_numbers = len(RankStats().as_numbers(masks))
        plan, ranks = self.host.ranks.together(plan_locally, describe, num_numbers)
        plan = plan.among([RankStats.from_numbers(numbers, masks) for numbers in ranks])
        if not (self._has_collective_passes and plan.kept_positions):
            return plan
        counts = self.host.ranks.gather(list(map(len, plan.key_passes)))
        return replace(plan, num_key_passes=tuple(map(int, map(max, zip(*counts, strict=True)))))

    def model_pass(self, runner: ModelRunner, microbatch: Microbatch, cache: KeyCache) -> ModelPass:
        head = self.stages.head(runner, microbatch)
        return ModelPass(runner.adapter, head, microbatch, cache, runner.kernel)

    def predict(
        self, runner: ModelRunner, plan: Plan, spec: LossSpec
    ) -> Generator[tuple[Microbatch, HeadOutput], None, None]:
        """Run a plan forward only. Fillers run only where a forward pass is a collective."""
        fillers = plan.microbatches[len(plan.cut) :] if self.host.is_sharded else ()
        cache = KeyCache(plan.outlines, self.host.device)
        try:
            for microbatch in chain(plan.in_forward_order, fillers):
                batch = self.host.to_device(microbatch.batch)
                yield microbatch, self.model_pass(runner, microbatch, cache).predict(batch, spec)
        finally:
            runner.forget_weights()

    def _measure(self, adapter: Adapter, row: Any, transform: Callable[[Any], Any]) -> MeasuredLoss:
        try:
            with self.host.dry_run(adapter.model):
                return adapter.measure(transform(self.host.to_device(row)))
        except Exception:
            # The model may have no loss of its own. Its shift then has to be declared.
            return MeasuredLoss()
