"""What lasts for one ``fit()`` of one Trainer, and serves each of its steps."""

import math
import warnings
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from composer import Logger, State
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from composer_masking.config import NO_SKIPPING, SkipOptions, Unit, WeightingOptions
from composer_masking.engine.policy import PolicyRunner, PolicyStep
from composer_masking.engine.runner import ModelRunner
from composer_masking.engine.step import StepRunner
from composer_masking.errors import MaskingError
from composer_masking.hosts.composer.completions import log_completions
from composer_masking.hosts.composer.frozen import Teacher
from composer_masking.hosts.composer.host import (
    ComposerHost,
    declared_replicas,
    tensor_parallel_rows_agree,
)
from composer_masking.hosts.composer.inference import LossInference
from composer_masking.hosts.composer.link import TrainerLink
from composer_masking.hosts.composer.memory import MemoryWatch
from composer_masking.hosts.composer.readers import readers_of_training
from composer_masking.hosts.composer.reference import Reference
from composer_masking.objectives.base import LoaderContext, PolicyObjective
from composer_masking.objectives.distillation import DistillationObjective
from composer_masking.plan.costs import Budget
from composer_masking.plan.dataset_info import dataset_info_of
from composer_masking.plan.examples import ExampleBatch
from composer_masking.plan.plan import Plan
from composer_masking.plan.rows import take_rows


@dataclass
class StepOptions:
    """What the algorithms of a run give to the one step that they share."""

    weighting: WeightingOptions = field(default_factory=WeightingOptions)
    skipping: SkipOptions = NO_SKIPPING
    teacher: Teacher | None = None
    policy_objective: PolicyObjective | None = None
    reference: Reference | None = None


class Fit:
    """Holds the engine's StepRunner, and has Composer hand it whole batches."""

    def __init__(self, state: State, link: TrainerLink, options: StepOptions) -> None:
        self.state, self.link, self.data_spec = state, link, link.data_spec
        self.adapter, self.weighting = link.adapter, options.weighting
        self._max_positions = options.skipping.max_positions
        readers = partial(readers_of_training, state, self.adapter)
        self.host = ComposerHost(state, self.data_spec, readers)
        self.inference = LossInference(self.weighting)
        has_terms = bool(options.teacher or options.policy_objective)
        self.memory = MemoryWatch(state, link, has_terms=has_terms)
        teacher = None
        if options.teacher is not None:
            frozen = options.teacher.load(state, self.adapter)
            objective = DistillationObjective(options.teacher.options, self.adapter, frozen.adapter)
            teacher = frozen.runner(self.host, options.skipping), objective
        self.step = StepRunner(
            self.host, self.adapter, self.weighting, options.skipping, teacher=teacher
        )
        self.policy = make_policy_runner(state, options, self.step.runner)
        self.policy_step: PolicyStep | None = None
        self._counting_error: Exception | None = None
        self._num_empty_steps = 0

    def take_over_the_cut(self) -> None:
        """Have Composer hand over whole batches, and average equally over what it is given back."""
        self.link.accumulate_on_tokens()
        self.link.replace_data_spec(
            batch_transforms=self._transform,
            split_batch=self._leave_whole,
            get_num_tokens_in_batch=self._count_tokens,
            get_num_samples_in_batch=self._count_samples,
        )

    def plan(self, batch: Any) -> Plan:
        """Plan the device batch, and agree on that with the other ranks."""
        transform = self.data_spec.microbatch_transforms
        may_skip = not self.memory.is_on or self._max_positions is not None
        self.step.rescan()
        self.step.planner.measure(lambda: self._pieces(batch)[0], transform)
        if self.policy_step is not None:
            batch = self.policy_step.start_pass(batch, self._budget, may_skip=may_skip)
        plan = self.step.plan(batch, self._budget, self._read, may_skip=may_skip)
        if plan.reorders_rows and not tensor_parallel_rows_agree(self.state, plan):
            raise MaskingError(
                "ranks of one tensor-parallel group got different batches, so trimming would give "
                "them different shapes",
                "set trim_padding: false in skip_masked_tokens",
            )
        return self.memory.guard(plan)

    def stock_microbatches(self, plan: Plan) -> int:
        """Return how many microbatches Composer would have cut these rows into."""
        if self.host.cuts_batches:
            return len(plan.sources)
        if self._max_positions is not None:
            return 1
        return sum(
            math.ceil(len(rows.examples) / self._budget.rows_of(rows)) for rows in plan.sources
        )

    def end_pass(self) -> None:
        self.step.end_pass()
        if self.policy is not None:
            self.policy.forget()

    def end_step(self, logger: Logger) -> None:
        state, plan = self.state, self.link.plan
        assert plan is not None
        self.memory.note_step(plan)
        if self.policy_step is not None:
            logger.log_metrics(self.policy_step.end())
            log_completions(state, logger, self.policy_step.objective, self.policy_step.samples)
        last = plan.microbatches.outlines[-1]
        is_unrepresentative = plan.reorders_rows or self.policy or not last.num_targets
        if is_unrepresentative and isinstance(state.loss, Tensor):
            # kill_loss_spike and fdiff_metrics take the last microbatch's loss for the step's.
            state.loss = state.loss.new_tensor(state.total_loss_dict["loss/train/total"])
        if not plan.global_counts.targets:
            self._num_empty_steps += 1
            self.host.warn(
                f"step {int(state.timestamp.batch)} has no targets on any rank: every label is "
                "ignored, masked or on padding, as when truncation removes the answers. Its "
                "loss and gradient are 0, but momentum and weight decay still move weights.",
                topic="empty step",
            )

    def close(self) -> None:
        self.step.close()
        if self.policy is not None:
            self.policy.close()
        if self._num_empty_steps > 1:
            warnings.warn(f"{self._num_empty_steps} steps had no targets", stacklevel=2)

    @property
    def _budget(self) -> Budget:
        size, is_found = self.state.device_train_microbatch_size, self.state.auto_microbatching
        return self.link.budget or Budget.of(size, self._max_positions, is_found=bool(is_found))

    def _transform(self, batch: Any) -> Any:
        # Composer skips this for the batches that a resumed run has already seen.
        batch = self.data_spec.batch_transforms(batch)
        if self.policy is not None:
            self.policy_step = PolicyStep(self.policy)
            batch = self.policy_step.expand(batch, self._budget)
        # Before the batch's first event, so that no callback takes its passes for the step's.
        self.step.planner.check_real_rows(lambda: self._pieces(batch)[0])
        return batch

    def _read(self, batch: Any) -> list[ExampleBatch]:
        counting_error, self._counting_error = self._counting_error, None
        read = partial(self.step.planner.read, runs_every_row=self.host.cuts_batches)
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
        return self._defer_errors(self.data_spec.get_num_tokens_in_batch, batch, token_type)

    def _count_samples(self, batch: Any) -> int:
        return self._defer_errors(self.data_spec.get_num_samples_in_batch, batch)

    def _defer_errors(self, count: Any, *args: Any) -> int:
        """Call a counting function, and hold its error until the ranks meet to plan."""
        try:
            return count(*args)
        except Exception as error:
            self._counting_error = self._counting_error or error
            return 0


def make_policy_runner(
    state: State, options: StepOptions, policy: ModelRunner
) -> PolicyRunner | None:
    """Return None if the run has no PolicyObjective. All ranks must call."""
    if (objective := options.policy_objective) is None:
        return None

    def describe_loader() -> LoaderContext:
        if (dataset_info := dataset_info_of(state.dataloader)) is None:
            raise MaskingError(
                f"{objective.name} reads its rows through the loader masked_finetuning",
                "set the loader's name to that",
            )
        is_training = state.dataloader is state.train_dataloader
        step = int(state.timestamp.batch) if is_training else None
        return LoaderContext(dataset_info, declared_replicas(state), state.rank_zero_seed, step)

    host, frozen = (
        ComposerHost(state),
        options.reference and options.reference.load(state, policy.adapter),
    )
    reference = frozen.runner(host, options.skipping) if frozen else None
    return PolicyRunner(
        host,
        objective,
        options.weighting,
        options.skipping,
        policy,
        reference,
        describe_loader,
        vocabulary=options.reference.vocabulary if options.reference else None,
    )
