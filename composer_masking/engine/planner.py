"""From each rank's batch to the microbatches that it will run: measure, read, balance and cut."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from composer_masking.attention.cache import KeyCache
from composer_masking.batches import by_name
from composer_masking.config import NO_SKIPPING, DistillationOptions, SkipOptions, WeightingOptions
from composer_masking.counting import Counts
from composer_masking.engine.distillation import Distiller
from composer_masking.engine.host import Host, Result
from composer_masking.engine.model_pass import ModelPass
from composer_masking.engine.rebalance import RebalanceRequest, rebalance
from composer_masking.engine.runner import ModelRunner
from composer_masking.engine.slots import SLOT, numbered
from composer_masking.engine.stages import KNOWN_INPUTS, Choice, Stages
from composer_masking.engine.step import Step
from composer_masking.masks import get_labels
from composer_masking.models.driver import ModelDriver
from composer_masking.models.measured_loss import MeasuredLoss
from composer_masking.models.probe import excerpt_of
from composer_masking.models.vocabulary import require_same_kind
from composer_masking.plan.columns import join, take_rows
from composer_masking.plan.costs import Budget
from composer_masking.plan.documents import has_packed_rows, marks_documents
from composer_masking.plan.examples import ExampleBatch, read_examples, with_groups_released
from composer_masking.plan.layout import Microbatch
from composer_masking.plan.plan import Plan, RankStats, make_plan

#: From a batch to its examples. A trainer that cuts its own batches gives one for each piece.
Reader = Callable[[Any], list[ExampleBatch]]


class Planner:
    """Makes the ranks agree on one Plan, for training, evaluation and counting alike.

    ``runners`` has the model's own, then those of any frozen models that run the same layout. With
    a ``distiller``, the second is the teacher, which runs beside the model in each training step.
    Every rank must make each call but :meth:`read`, and an error on one is raised on all.
    """

    def __init__(
        self,
        host: Host,
        driver: ModelDriver,
        weighting: WeightingOptions,
        skipping: SkipOptions = NO_SKIPPING,
        runners: Sequence[ModelRunner] = (),
        distiller: Distiller | None = None,
        *,
        trains: bool = False,
    ) -> None:
        self.host, self.driver, self.weighting = host, driver, weighting
        self.stages = Stages(host, driver, weighting, skipping, runners)
        self._frozen = [runner.driver for runner in runners[1:]]
        self.runners, self._max_positions = runners, skipping.fixed_positions
        self._distiller, self._trains = distiller, trains
        self._has_collective_passes = any(runner.is_sharded for runner in runners)

    @classmethod
    def checked(
        cls,
        host: Host,
        driver: ModelDriver,
        weighting: WeightingOptions,
        skipping: SkipOptions,
        frozen: Sequence[tuple[ModelDriver, str]] = (),
        distillation: DistillationOptions | None = None,
        *,
        trains: bool,
    ) -> "Planner":
        """Run the start-up check of a model and of each ``frozen`` one, and return their planner.

        Each frozen model comes with its role. With ``distillation``, the first is the teacher.
        """
        distiller = Distiller(distillation, driver, frozen[0][0]) if distillation else None
        runners = [ModelRunner(host, driver, skipping, is_trained=trains)]
        runners += [ModelRunner(host, other, skipping, role=role) for other, role in frozen]
        return cls(host, driver, weighting, skipping, runners, distiller, trains=trains)

    def measure(
        self, get_batch: Callable[[], Any], transform: Callable[[Any], Any] = lambda batch: batch
    ) -> None:
        """Measure what only real rows can show, on the first batch that has some."""
        self._measure_losses(get_batch, transform)
        self.check_real_rows(get_batch)

    def check_real_rows(self, get_batch: Callable[[], Any]) -> None:
        """Finish each model's start-up check, unless no rank's batch has rows to run it on."""
        pending = [runner for runner in self.runners if runner.awaits_real_rows]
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
            if self.stages.unknown_inputs(source) or self.stages.rope_reasons([source]):
                return None  # Nothing is skipped in such a batch.
            return excerpt_of(source, KNOWN_INPUTS, self._max_positions)
        except Exception:
            return None  # Planning comes next, and raises that on all ranks.

    def _measure_losses(
        self, get_batch: Callable[[], Any], transform: Callable[[Any], Any]
    ) -> None:
        """Measure the loss of any model that no test pins, on a row of the batch."""
        pending = [other for other in self._frozen if other.needs_measuring(WeightingOptions())]
        pending += [self.driver] if self.driver.needs_measuring(self.weighting) else []
        if not pending:
            return

        def first_row() -> tuple[Any, bool]:
            if (batch := get_batch()) is None:
                return None, False
            labels = get_labels(by_name(batch, self.weighting.target_key))
            has_token_labels = labels.ndim == 2 and not labels.is_floating_point()
            return take_rows(batch, [0], len(labels)), has_token_labels

        (row, _), ranks = self.host.ranks.together(first_row, lambda x: [x[0] is not None, x[1]], 2)
        if not all(has_row for has_row, _ in ranks):
            return
        for driver in pending:
            measured = MeasuredLoss()
            if all(can_measure for _, can_measure in ranks):
                measured = self._measure(driver, row, transform)
            is_agreed = set(self.host.ranks.gather_objects(measured)) == {measured}
            driver.measured = measured if is_agreed else MeasuredLoss()

    def read(self, batch: Any, *, runs_every_row: bool = False) -> ExampleBatch:
        """Return the batch's examples, with the mask written in as the models need it."""
        rule = self.driver.rule(self.weighting, batch)
        self.driver.require_tokens(batch)
        self.driver.align_metrics(rule)
        masker = self.driver.masker(rule, self._frozen)
        is_routed = self._trains and self.driver.has_an_exact_router_loss and rule.shifts(batch)
        needs = {"runs_every_row": runs_every_row, "needs_every_token": is_routed}
        source = read_examples(batch, rule, self.weighting, masker, **needs)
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
        """Mask, count, balance and cut this rank's batch, once the models have been measured.

        ``may_move`` lets this rank's rows run on other ranks.
        """
        for frozen in self.runners[1:]:
            require_same_kind(self.driver, frozen.driver, str(frozen.role))
        #: Plans the latest batch again, with each row on its own rank.
        self.plan_in_place = partial(self._plan, batch, budget, read, True, False)
        plan = self._plan(batch, budget, read, may_skip, may_move)
        if any(rank.has_another_model for rank in plan.ranks):
            for runner in self.runners:
                runner.check_again()
            self.stages.reconsider()
            self.measure(lambda: plan.sources[0].unmasked)
            plan = self._plan(batch, budget, read, may_skip, may_move)
        self._warn_about(plan)
        return plan

    def _plan(
        self, batch: Any, budget: Budget, read: Reader, may_skip: bool, may_move: bool
    ) -> Plan:
        ranks, stages = self.host.ranks, self.stages

        def choose(sources: list[ExampleBatch]) -> tuple[Choice, list[ExampleBatch]]:
            choice = stages.choose(sources, budget, may_skip=may_skip)
            layout = choice.layout.or_fallback(sources[0], budget)
            if budget.positions is not None and any(e.stays_whole for e in sources[0].examples):
                sources = [
                    with_groups_released(each, layout.too_large(each, budget)) for each in sources
                ]
            return replace(choice, layout=layout), sources

        def plan_for(sources: list[ExampleBatch], num_microbatches: int | None = None) -> Plan:
            choice, sources = choose(sources)
            for source in sources:
                for driver in (self.driver, *self._frozen):
                    driver.require_positions(source, choice.layout)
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
        parts, bytes_sent = rebalance(ranks, request, numbers)

        def read_arrivals() -> list[ExampleBatch]:
            if parts is None:
                return loaded
            if parts:
                rows = join(parts, self.weighting.ignore_index)
                return read(numbered([rows])[0] if SLOT in rows else rows)
            # Its own rows are running elsewhere, and serve here only to make a filler.
            idle = tuple(replace(example, is_needed=False) for example in loaded[0].examples)
            return [replace(loaded[0], examples=idle)]

        def as_loaded(plan: Plan) -> Plan:
            # A rank reports the counts of its loader's rows, wherever those run.
            counts = Counts.total(source.counts for source in loaded)
            stats = replace(plan.ranks[0], counts=counts, bytes_sent=bytes_sent)
            stats = stats if parts is None else replace(stats, sources=0)
            return replace(plan, ranks=(stats,), has_arrivals=bool(parts))

        if not self.host.is_sharded:
            return self.agree(lambda: as_loaded(plan_for(read_arrivals())))

        # FSDP makes each microbatch last as long as the slowest rank's, so all should be of a size.
        def count_microbatches(sources: list[ExampleBatch]) -> list[float]:
            choice, sources = choose(sources)
            return [sum(len(choice.layout.cut(source, budget)) for source in sources)]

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
                has_another_model=any(runner.has_changed for runner in self.runners),
            ).as_numbers(masks)

        num_numbers = len(RankStats().as_numbers(masks))
        plan, ranks = self.host.ranks.together(plan_locally, describe, num_numbers)
        plan = plan.among([RankStats.from_numbers(numbers, masks) for numbers in ranks])
        if not (self._has_collective_passes and plan.kept_positions):
            return plan
        counts = self.host.ranks.gather(list(map(len, plan.key_passes)))
        return replace(plan, num_key_passes=tuple(map(int, map(max, zip(*counts, strict=True)))))

    @contextmanager
    def running(
        self, plan: Plan, model_number: int = 0, stock_microbatches: int = 1
    ) -> Iterator[Step]:
        """Yield a Step of one model. What its passes show ends up in ``stages.ruled_out``."""
        runners = self.runners if self._distiller else [self.runners[model_number]]
        models = [partial(self._model_pass, runner) for runner in runners]
        step = Step(self.host, plan, models, self._distiller, stock_microbatches)
        try:
            yield step
            for runner in runners if self.stages.wanted.skips else ():
                runner.note_modifications()
            if reason := step.kept_keys_failure():
                self.stages.turn_off("keep_keys", reason)
        finally:
            step.close()
            for runner in runners:
                runner.forget_weights()

    def run_without_gradients(
        self, plan: Plan, read: Callable[[ModelPass, Any], Result], model_number: int = 0
    ) -> list[Result] | None:
        """Return ``read(model_pass, batch)`` for each microbatch, or None to plan smaller ones."""

        def passes() -> list[Result]:
            with self.running(plan, model_number) as step:
                return step.run(read, takes_gradients=False)

        # A sharded rank that has left a pass cannot join the others in it again.
        return passes() if self._has_collective_passes else self.host.bound.attempt(plan, passes)

    def _model_pass(self, runner: ModelRunner, microbatch: Microbatch, keys: KeyCache) -> ModelPass:
        head = self.stages.head(runner, microbatch)
        return ModelPass(runner.driver, head, microbatch, keys, runner.kernel, runner.hidden_states)

    def _warn_about(self, plan: Plan) -> None:
        """Warn of what keeps a batch from training as its user is likely to expect."""
        driver, warn, source = self.driver, self.host.warn, plan.sources[0]
        named = by_name(source.unmasked, self.weighting.target_key)
        for name in ("mask_document_boundaries", "isolate_documents"):
            if getattr(self.weighting, name) and not marks_documents(named):
                warn(
                    f"{name} does nothing, as the batch has neither sequence_id nor position_ids",
                    "in llm-foundry's text loader, set dataset.eos_token_id",
                )
        mixes = driver.mixes_documents(named, self.runners[0].keeps_documents_apart)
        if source.shifts and mixes and has_packed_rows(named):
            warn(
                f"{driver.name} attends across the documents of a packed row, as it does without "
                "this library",
                "to train them apart, set isolate_documents: true in loss_token_weighting or in "
                "Engine, or do not pack them",
            )
        if reason := driver.dependence_on_width(max(rank.width for rank in plan.ranks)):
            warn(
                f"the gradient depends on the cut, as {driver.name} has {reason}",
                "keep max_seq_len within that width, or pad every row to one width",
            )

    def _measure(
        self, driver: ModelDriver, row: Any, transform: Callable[[Any], Any]
    ) -> MeasuredLoss:
        try:
            with self.host.dry_run(driver.model):
                return driver.measure(transform(self.host.to_device(row)))
        except Exception:
            # The model may have no loss of its own. Its shift then has to be declared.
            return MeasuredLoss()
