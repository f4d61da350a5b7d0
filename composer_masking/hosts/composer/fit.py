"""What lasts for one ``fit()`` of one Trainer, and serves each of its steps."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from composer import Logger, State
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from composer_masking.config import StepOptions, Unit
from composer_masking.engine.auto_bound import AutoBound
from composer_masking.engine.host import Bound
from composer_masking.engine.losses import StepLoss
from composer_masking.engine.planner import Planner
from composer_masking.errors import MaskingError, warn
from composer_masking.hosts.composer.host import (
    ComposerHost,
    readers_of_training,
    tensor_parallel_rows_agree,
)
from composer_masking.hosts.composer.inference import LossInference
from composer_masking.hosts.composer.link import TrainerLink
from composer_masking.hosts.composer.memory import MemoryWatch
from composer_masking.hosts.composer.tuning import ComposerVerbs, log_completions
from composer_masking.plan.columns import take_rows, tensors_in, width_of
from composer_masking.plan.costs import Budget
from composer_masking.plan.examples import ExampleBatch
from composer_masking.plan.plan import Plan


class Fit:
    """Plans each step with the engine, and has Composer hand it whole batches."""

    def __init__(self, state: State, link: TrainerLink, options: StepOptions) -> None:
        self.state, self.link, self.data_spec = state, link, link.data_spec
        self.driver = link.driver
        self.weighting = options.weighting
        self.objective = options.objective
        self._max_positions, skipping = options.skipping.max_positions, options.skipping
        readers = partial(readers_of_training, state, self.driver)
        self.host = ComposerHost(state, self.data_spec, readers)
        self._auto: AutoBound | None = None
        if self._max_positions == "auto":
            self._auto = self.host.bound = AutoBound(self.host, self.driver)
        # A rank that waits in a collective of Composer's, or of a split layer, cannot meet in ours.
        can_meet = not state.auto_microbatching and state.tp_config is None
        self.bound_without_gradients = self.host.bound if can_meet else Bound()
        self.inference = LossInference(self.weighting)
        has_terms = bool(options.distillation or options.objective)
        self.memory = MemoryWatch(state, link, has_terms=has_terms)
        distillation, teachers = options.distillation, []
        if distillation is not None:
            teachers = [(distillation.load_teacher(state, self.driver.model).driver, "teacher")]
        self.planner = Planner.checked(
            self.host, self.driver, self.weighting, skipping, teachers, distillation, trains=True
        )
        self.runner, self.verbs = self.planner.runners[0], None
        if self.objective:
            self.verbs = ComposerVerbs(state, options, self.runner)
            self.verbs.host.bound = self.bound_without_gradients
        #: The step's batch with the objective's columns, which SAM or a retry runs several times.
        self._annotated: Any = None
        self._counting_error: Exception | None = None
        self._num_empty_steps = 0

    def take_over_the_cut(self) -> None:
        """Have Composer hand over whole batches, and average equally over what it is given back."""
        count_samples = self.data_spec.get_num_samples_in_batch
        self.link.replace_data_spec(
            batch_transforms=self._transform,
            split_batch=self._leave_whole,
            get_num_tokens_in_batch=self._count_tokens,
            get_num_samples_in_batch=partial(self._counted, count_samples),
        )

    def plan(self, batch: Any) -> tuple[Plan, StepLoss | None]:
        """Plan the device batch with the other ranks. Return the plan, and any objective's loss."""
        planner, step_loss = self.planner, None
        planner.stages.rescan()
        planner.measure(lambda: self._pieces(batch)[0], self.data_spec.microbatch_transforms)
        if self._auto is not None:
            sizes = [width_of(batch), max(map(Tensor.numel, tensors_in(batch)), default=0)]
            columns = zip(*self.host.ranks.gather(sizes), strict=True)
            self._auto.choose(planner.stages, *(int(max(column)) for column in columns))
        budget, may_skip = self._limits()

        def make_plan(mappings: Sequence[Any], may_move: bool) -> Plan:
            (rows,) = mappings
            return planner.plan(rows, budget, self._read, may_skip=may_skip, may_move=may_move)

        if self.objective is None or self.verbs is None:
            plan = make_plan([batch], True)
        else:
            self._annotated = self._annotated or self.objective.annotate(batch)
            spec = replace(self.objective.spec, vocabulary=self.verbs.vocabulary)
            step_loss = StepLoss(self.objective, self._annotated, spec, planner)
            plan = step_loss.plan(make_plan)
        if plan.reorders_rows and not tensor_parallel_rows_agree(self.state, plan):
            raise MaskingError(
                "ranks of one tensor-parallel group got different batches, so trimming would give "
                "them different shapes",
                "set trim_padding: false in skip_masked_tokens",
            )
        if self.state.auto_microbatching:  # Composer then repeats a step that runs out of memory.
            return self.memory.guard(plan), step_loss
        can_meet = self.link.averages_only_once and self.state.tp_config is None
        return self.host.bound.watch(plan, can_meet=can_meet), step_loss

    def stock_microbatches(self, plan: Plan) -> int:
        """Return how many microbatches Composer would have cut these rows into."""
        if self.host.cuts_batches:
            return len(plan.sources)
        if self._max_positions is not None:
            return 1
        budget, _ = self._limits()
        return sum(math.ceil(len(rows.examples) / budget.rows_of(rows)) for rows in plan.sources)

    def end_step(self, logger: Logger) -> None:
        state, plan = self.state, self.link.plan
        assert plan is not None
        self.memory.note_step(plan)
        if self.objective is not None:
            logger.log_metrics(self.objective.end_step())
            log_completions(state, logger, self.objective)
        last = plan.microbatches.outlines[-1]
        is_unrepresentative = plan.reorders_rows or self.objective or not last.num_targets
        if is_unrepresentative and isinstance(state.loss, Tensor):
            # kill_loss_spike and fdiff_metrics take the last microbatch's loss for the step's.
            state.loss = state.loss.new_tensor(state.total_loss_dict["loss/train/total"])
        if not plan.global_counts.targets:
            self._num_empty_steps += 1
            self.host.warn_of_no_targets(int(state.timestamp.batch))

    def close(self) -> None:
        for runner in self.planner.runners:
            runner.close()
        if self.verbs is not None:
            self.verbs.close()
        if self._num_empty_steps > 1:
            warn(f"{self._num_empty_steps} steps had no targets")

    def _limits(self) -> tuple[Budget, bool]:
        size, is_found = self.state.device_train_microbatch_size, self.state.auto_microbatching
        budget = self.host.bound.limit(
            Budget.of(size, self._max_positions, is_found=bool(is_found))
        )
        return self.link.budget or budget, not self.memory.is_on or self._max_positions is not None

    def _transform(self, batch: Any) -> Any:
        # Composer skips this for the batches that a resumed run has already seen.
        batch, self._annotated = self.data_spec.batch_transforms(batch), None
        if self.verbs is not None:
            self.verbs.begin(self._limits)
            batch = self.verbs.objective.roll_out(batch)
        # Before the batch's first event, so that no callback takes its passes for the step's.
        self.planner.check_real_rows(lambda: self._pieces(batch)[0])
        return batch

    def _read(self, batch: Any) -> list[ExampleBatch]:
        counting_error, self._counting_error = self._counting_error, None
        read = partial(self.planner.read, runs_every_row=self.host.cuts_batches)
        sources = list(map(read, self._pieces(batch)))
        if counting_error is not None:
            # Only now, as our own errors say more: taking a row finds a column of another length.
            take_rows(sources[0].batch, [0], len(sources[0].examples))
            raise counting_error
        return sources

    def _pieces(self, batch: Any) -> list[Any]:
        size: Any = self.state.device_train_microbatch_size
        return list(self.data_spec.split_batch(batch, size)) if self.host.cuts_batches else [batch]

    def _leave_whole(self, batch: Any, microbatch_size: float) -> list[Any]:
        # After running out of memory, Composer leaves the microbatch that failed in its place.
        self.state.batch = batch
        if self.state.auto_microbatching and isinstance(self.state.model, DistributedDataParallel):
            # A forward pass that failed on one rank leaves DDP's ranks at odds about this.
            self.state.model.require_forward_param_sync = True
        return []

    def _count_tokens(self, batch: Any, token_type: str = "total") -> int:
        # With every microbatch counted as 1, Composer's own factor is known and never 0 / 0.
        if token_type == Unit.TARGETS.value:
            return 1
        return self._counted(self.data_spec.get_num_tokens_in_batch, batch, token_type)

    def _counted(self, count: Any, *args: Any) -> int:
        """Call a counting function, and hold its error until the ranks meet to plan."""
        try:
            return count(*args)
        except Exception as error:
            self._counting_error = self._counting_error or error
            return 0
