"""What lasts for one fit of one Trainer, and serves each of its steps."""

import math
import warnings
from functools import partial
from typing import Any

import torch
from composer import Logger, State
from composer.core import Precision
from composer.core.data_spec import default_split_batch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from composer_masking.batches import by_name
from composer_masking.errors import MaskingError
from composer_masking.heads.base import Comparison, LossRecipe
from composer_masking.heads.model_pass import ModelPass
from composer_masking.loss.inference import Inference
from composer_masking.loss.objective import Objective
from composer_masking.plan.counts import Unit
from composer_masking.plan.documents import has_packed_rows, marks_documents
from composer_masking.plan.examples import ExampleBatch
from composer_masking.plan.microbatch import Microbatch
from composer_masking.plan.plan import Plan
from composer_masking.plan.rows import take_rows
from composer_masking.trainer.link import TrainerLink
from composer_masking.trainer.memory import MemoryTrial
from composer_masking.trainer.options import StepOptions
from composer_masking.trainer.planner import Planner
from composer_masking.trainer.readers import readers_of_training
from composer_masking.trainer.replicas import tensor_parallel_rows_agree
from composer_masking.trainer.rig import Rig
from composer_masking.trainer.scheduling import schedule
from composer_masking.trainer.stages import Stages
from composer_masking.trainer.tuner import StepTuning, Tuner


class Fit:
    def __init__(self, planner: Planner, link: TrainerLink, options: StepOptions) -> None:
        self.state: State = planner.state
        state, self.planner, self.link = self.state, planner, link
        self.adapter, self.weighting = planner.adapter, planner.weighting
        self.device = state.device.tensor_to_device(torch.zeros(0)).device
        self.data_spec, self.notices = link.data_spec, planner.notices
        self.inference = Inference(self.weighting)
        self.memory = MemoryTrial(
            state,
            link,
            self.adapter,
            has_terms=bool(options.objectives or options.policy_objective),
        )
        self._frozen = {each: each.load(state, self.adapter) for each in options.objectives}
        self._frozen_rigs = {
            objective: Rig(state, model.adapter, options, model)
            for objective, model in self._frozen.items()
        }
        self.rig = Rig(state, self.adapter, options, is_trained=True)
        self.rigs = [self.rig, *self._frozen_rigs.values()]
        readers = partial(readers_of_training, state, self.adapter)
        self.stages = Stages(options, self.rigs, state, self.data_spec, self.notices, readers)
        self.tuner = Tuner(planner, options, self.rig) if options.policy_objective else None
        self.tuning: StepTuning | None = None
        self._counting_error: Exception | None = None
        self._num_empty_steps = 0
        self._was_finite = True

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
        """Mask, count, balance and cut the device batch, and agree on it with the other ranks."""
        frozen = [each.adapter for each in self._frozen.values()]
        transform = self.data_spec.microbatch_transforms
        self.planner.measure(lambda: self._pieces(batch)[0], transform, frozen)
        for objective, model in self._frozen.items():
            objective.require_compatible(self.adapter, model.adapter)
        size, may_skip = self._microbatch_size, not self.memory.is_on
        if self.tuning is not None:
            batch = self.tuning.start_pass(batch, size, may_skip)
        plan = schedule(self.planner, self.stages, self._read, batch, size, may_skip=may_skip)
        if plan.reorders_rows and not tensor_parallel_rows_agree(self.state, plan):
            raise MaskingError(
                "ranks of one tensor-parallel group got different batches, so trimming would give "
                "them different shapes; set trim_padding: false in skip_masked_tokens"
            )
        if reason := self.adapter.dependence_on_width(max(rank.width for rank in plan.ranks)):
            self.notices.warn(
                f"the gradient depends on the cut, as {self.adapter.name} has {reason}; keep "
                "max_seq_len within that width, or pad every row to one width"
            )
        return self.memory.guard(plan)

    def model_pass(self, rig: Rig, microbatch: Microbatch) -> ModelPass:
        return ModelPass(rig.adapter, self.stages.head(rig, microbatch), microbatch, self.device)

    def recipe(self, batch: Any, microbatch: Microbatch, plan: Plan) -> LossRecipe:
        """Run the frozen models, and say what the trained one's logits will be compared with."""
        if self.tuner is not None:
            return self.tuner.recipe
        scale: Tensor | float = 1.0
        if self.state.precision == Precision.AMP_FP16 and self.state.scaler is not None:
            scale = self.state.scaler.scale(torch.full((), 1 / plan.turns, device=self.device))
        return LossRecipe(
            math.prod(each.own_loss_coefficient for each in self._frozen),
            [self._comparison(each, batch, microbatch) for each in self._frozen],
            scale,
        )

    def watch_new_hooks(self) -> None:
        for rig in self.rigs if self.rig.skips else ():
            rig.hooks.watch_new_hooks()

    def finds_modifications(self) -> bool:
        """Whether a model has changed in a way for which the last pass skipped too much."""
        return self.rig.skips and any([rig.look_for_modifications() for rig in self.rigs])  # noqa: C419

    def forget_the_pass(self) -> None:
        for rig in self.rigs:
            rig.forget_weights()
        if self.tuner is not None:
            self.tuner.forget()

    def note_finiteness(self, *, loss: bool, gradient: bool) -> None:
        """Warn at each step where a run stops being finite, and not at every step after it."""
        faulty = [
            name for name, is_finite in (("loss", loss), ("gradient", gradient)) if not is_finite
        ]
        if faulty and self._was_finite:
            warnings.warn(
                f"step {int(self.state.timestamp.batch) + 1} has NaN or infinity in its "
                f"{' and its '.join(faulty)}, which can ruin the weights; resume from an earlier "
                "checkpoint with a lower learning rate or a wider precision",
                stacklevel=2,
            )
        self._was_finite = not faulty

    def end_step(self, logger: Logger) -> None:
        state, plan = self.state, self.link.plan
        assert plan is not None
        self.memory.note_step(plan)
        if self.tuning is not None:
            logger.log_metrics(self.tuning.end())
        is_unrepresentative = plan.reorders_rows or self.tuner or not plan.microbatches[-1].targets
        if is_unrepresentative and isinstance(state.loss, Tensor):
            # kill_loss_spike and fdiff_metrics take the last microbatch's loss for the step's.
            state.loss = state.loss.new_tensor(state.total_loss_dict["loss/train/total"])
        if not plan.global_counts.targets:
            self._num_empty_steps += 1
            self.notices.warn(
                f"step {int(state.timestamp.batch)} has no targets on any rank: every label is "
                "ignored, masked or on padding, as when truncation removes the answers. Its "
                "loss and gradient are 0, but momentum and weight decay still move weights.",
                topic="empty step",
            )

    def close(self) -> None:
        for rig in self.rigs:
            rig.close()
        if self.tuner is not None:
            self.tuner.close()
        if self._num_empty_steps > 1:
            warnings.warn(f"{self._num_empty_steps} steps had no targets", stacklevel=2)

    def _comparison(self, objective: Objective, batch: Any, microbatch: Microbatch) -> Comparison:
        frozen = self._frozen[objective]
        if microbatch.targets or frozen.is_sharded:
            run = self.model_pass(self._frozen_rigs[objective], microbatch)
            frozen_logits = frozen.scored_logits(batch, run, self.state)
        return Comparison(
            objective.name,
            objective.coefficient,
            lambda logits, span: objective.losses(logits, frozen_logits(span)),
        )

    def _transform(self, batch: Any) -> Any:
        """Composer skips this for the batches that a resumed run has already seen."""
        batch = self.data_spec.batch_transforms(batch)
        if self.tuner is None:
            return batch
        self.tuning = StepTuning(self.tuner, self.state)
        return self.tuning.expand(batch)

    def _read(self, batch: Any) -> list[ExampleBatch]:
        counting_error, self._counting_error = self._counting_error, None
        frozen = [each.adapter for each in self._frozen.values()]
        is_cut = self.data_spec.split_batch is not default_split_batch
        sources = [
            self.planner.read(piece, frozen, runs_every_row=is_cut) for piece in self._pieces(batch)
        ]
        if counting_error is not None:
            # Only now, as our own errors say more: taking a row finds a column of another length.
            take_rows(sources[0].batch, [0], len(sources[0].examples))
            raise counting_error
        self._warn_about_documents(sources[0])
        return sources

    def _warn_about_documents(self, source: ExampleBatch) -> None:
        named, weighting = by_name(source.unmasked, self.weighting.target_key), self.weighting
        for name in ("mask_document_boundaries", "isolate_documents"):
            if getattr(weighting, name) and not marks_documents(named):
                self.notices.warn(
                    f"{name} does nothing, as the batch has neither sequence_id nor position_ids; "
                    "in llm-foundry's text loader, set dataset.eos_token_id"
                )
        attends = source.shifts and self.adapter.attends_across_documents(named)
        if attends and has_packed_rows(named):
            self.notices.warn(
                f"{self.adapter.name} attends across the documents of a packed row, as it does "
                "without this library; to train them apart, set isolate_documents: true in "
                "loss_token_weighting"
            )

    @property
    def _microbatch_size(self) -> float:
        assert self.state.device_train_microbatch_size is not None
        return self.state.device_train_microbatch_size

    def _pieces(self, batch: Any) -> list[Any]:
        if self.data_spec.split_batch is default_split_batch:
            return [batch]
        return list(self.data_spec.split_batch(batch, self._microbatch_size))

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
        """Composer counts before the step. Hold an error until the plan, where the ranks meet."""
        try:
            return count(*args)
        except Exception as error:
            self._counting_error = self._counting_error or error
            return 0
