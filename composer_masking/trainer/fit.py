"""What lasts for one fit of one Trainer, and serves each of its steps."""

import warnings
from typing import Any

import torch
from composer import State
from composer.core.data_spec import default_split_batch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from composer_masking.adapters.base import Adapter
from composer_masking.batches import by_name
from composer_masking.errors import MaskingError
from composer_masking.heads.base import Head
from composer_masking.heads.dense import DenseHead
from composer_masking.heads.sparse import SparseHead
from composer_masking.loss.frozen import FrozenModel
from composer_masking.loss.inference import Inference
from composer_masking.plan.counts import Unit
from composer_masking.plan.layouts.trimmed import Trimmed
from composer_masking.plan.microbatch import Microbatch
from composer_masking.plan.plan import Plan, make_plan
from composer_masking.trainer.link import TrainerLink
from composer_masking.trainer.memory import MemoryTrial
from composer_masking.trainer.notices import Notices
from composer_masking.trainer.options import StepOptions
from composer_masking.trainer.planner import Planner
from composer_masking.trainer.replicas import tensor_parallel_rows_agree
from composer_masking.trainer.stages import Stages


class Fit:
    def __init__(self, planner: Planner, link: TrainerLink, options: StepOptions) -> None:
        self.state: State = planner.state
        self.planner, self.link = planner, link
        self.adapter, self.weighting = planner.adapter, planner.weighting
        self.objectives = {each: each.load(self.state, self.adapter) for each in options.objectives}
        self.data_spec = link.data_spec
        self.notices = Notices()
        self.inference = Inference(self.weighting)
        self.memory = MemoryTrial(self.state, link)
        frozen = list(self.objectives.values())
        self._stages = Stages(
            options, self.adapter, frozen, self.state, self.data_spec, self.notices
        )
        self._sparse_heads: dict[Adapter, SparseHead] = {}
        self._counting_error: Exception | None = None
        self._reorders_rows = False
        self._num_empty_steps = 0

    def take_over_the_cut(self) -> None:
        """Have Composer hand over whole batches, and average equally over what it is given back."""
        self.link.accumulate_on_tokens()
        self.link.replace_data_spec(
            split_batch=self._leave_whole,
            get_num_tokens_in_batch=self._count_tokens,
            get_num_samples_in_batch=self._count_samples,
        )

    def plan(self, batch: Any) -> Plan:
        """Mask, count and cut the device batch, and agree on it with the other ranks."""
        frozen = [each.adapter for each in self.objectives.values()]
        transform = self.data_spec.microbatch_transforms
        self.planner.measure(lambda: self._pieces(batch)[0], transform, frozen)
        for objective, model in self.objectives.items():
            objective.require_compatible(self.adapter, model.adapter)
        plan = self.planner.agree(lambda: self._plan_locally(batch, frozen))
        if self._reorders_rows and not tensor_parallel_rows_agree(self.state, plan):
            raise MaskingError(
                "ranks of one tensor-parallel group got different batches, so trimming would give "
                "them different shapes; set trim_padding: false in skip_masked_tokens"
            )
        return self.memory.guard(plan)

    def head_for(self, microbatch: Microbatch, frozen: FrozenModel | None = None) -> Head:
        if microbatch.gathered_positions is None or (
            frozen and not self._stages.gathers_in(frozen)
        ):
            return DenseHead()
        adapter = frozen.adapter if frozen else self.adapter
        if adapter not in self._sparse_heads:
            assert adapter.output_embedding is not None
            is_compiled = _is_compiled(adapter.model if frozen else self.state.model)
            self._sparse_heads[adapter] = SparseHead(
                adapter.output_embedding, keep_hooks=is_compiled
            )
        return self._sparse_heads[adapter]

    def end_step(self) -> None:
        state, plan = self.state, self.link.plan
        assert plan is not None
        self.memory.note_step(plan)
        is_unrepresentative = self._reorders_rows or not plan.microbatches[-1].targets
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
        for head in self._sparse_heads.values():
            head.remove_hooks()
        if self._num_empty_steps > 1:
            warnings.warn(f"{self._num_empty_steps} steps had no targets", stacklevel=2)

    def _plan_locally(self, batch: Any, frozen: list[Adapter]) -> Plan:
        counting_error, self._counting_error = self._counting_error, None
        is_cut = self.data_spec.split_batch is not default_split_batch
        sources = [
            self.planner.read(piece, frozen, runs_every_row=is_cut) for piece in self._pieces(batch)
        ]
        first, may_skip = sources[0], not self.memory.is_on
        layout = self._stages.layout(first, may_skip=may_skip)
        self._reorders_rows = isinstance(layout, Trimmed)
        plan = make_plan(
            sources,
            layout,
            self._microbatch_size,
            reduction=self.weighting.reduction,
            gather_multiple=self._stages.gather_multiple(first, may_skip=may_skip),
        )
        if counting_error is not None:
            raise counting_error  # Only now, as our own errors say more.
        keys = by_name(first.batch, self.weighting.target_key).keys()
        if self.weighting.mask_document_boundaries and not {"sequence_id", "position_ids"} & keys:
            self.notices.warn(
                "mask_document_boundaries does nothing, as the batch has neither sequence_id nor "
                "position_ids; in llm-foundry's text loader, set dataset.eos_token_id"
            )
        return plan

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


def _is_compiled(model: torch.nn.Module) -> bool:
    return any(
        hasattr(module.forward, "_torchdynamo_orig_callable")
        or getattr(module, "_compiled_call_impl", None) is not None
        for module in model.modules()
    )
