"""Carry out the plan at each of the Trainer's events."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from composer import Event, Logger, State
from torch import Tensor

from composer_masking.errors import MaskingError
from composer_masking.step.attach import TrainerLink
from composer_masking.step.exchange import Faults, stop_if_any_rank_failed
from composer_masking.step.family import ModelFamily, class_names, find_logits
from composer_masking.step.forward_pass import ForwardPass
from composer_masking.step.graph import silent_zero, tensors_in
from composer_masking.step.guard import TargetGuard
from composer_masking.step.metric_logging import log_groups_by_name
from composer_masking.step.options import StepOptions
from composer_masking.step.planner import StepPlanner
from composer_masking.step.record import TARGETS, Microbatch, StepRecord
from composer_masking.step.scaling import LossScaler
from composer_masking.step.sparse_head import SparseHead, compact_labels
from composer_masking.step.stages import choose_stages
from composer_masking.step.targets import write_mask


class StepRunner:
    """One fit or evaluation of one Trainer. Each public method is named for its event."""

    EVENTS = (
        Event.FIT_START,
        Event.BEFORE_TRAIN_BATCH,
        Event.AFTER_FORWARD,
        Event.BEFORE_LOSS,
        Event.AFTER_LOSS,
        Event.BEFORE_BACKWARD,
        Event.AFTER_BACKWARD,
        Event.BATCH_END,
        Event.FIT_END,
        Event.EVAL_BATCH_START,
    )

    def __init__(self, state: State, logger: Logger, options: StepOptions) -> None:
        self.state = state
        self.options = options
        self.link = TrainerLink.of(state)
        self.family = ModelFamily(self.link.model)
        self.rule = self.family.build_rule(options)
        self._head: SparseHead | None = None
        self._counting_error: Exception | None = None
        self._loss_mask: Tensor | None = None
        self._num_empty_steps = 0
        self._expects_documents = options.mask_document_boundaries
        log_groups_by_name(state, logger, hide_empty_steps=True)
        if self.family.has_stock_loss and "HuggingFaceModel" in class_names(self.family.model):
            # Only the metrics read this, and they must score the same targets as the loss.
            self.family.model.shift_labels = self.rule.shift_labels

    def fit_start(self) -> None:
        self._user_spec = self.link.data_spec
        teacher = self.options.teacher
        if teacher is not None:
            teacher.load(self.state, self.family)
        self._stages = choose_stages(self.options, self.family, self.state, self._user_spec)
        if teacher is not None:
            teacher.choose_head(self._stages)
        if self._stages.sparse_logits:
            head = self.family.transformer.get_output_embeddings()
            self._head = SparseHead(head, keep_hooks=_is_compiled(self.state.model))
        self._planner = StepPlanner(
            self.options, self.family, self.rule, self._stages, self._user_spec.split_batch
        )
        self._scaler = LossScaler(self.options, self.family)
        self.link.accumulate_on_tokens()
        self.link.around_microbatch(self._microbatch_scope)
        self.link.replace_data_spec(
            split_batch=self._split_batch,
            microbatch_transforms=self._start_microbatch,
            get_num_tokens_in_batch=self._count_tokens,
            get_num_samples_in_batch=self._count_samples,
        )

    def before_train_batch(self) -> None:
        # SAM walks the same microbatches twice.
        self._position = -1
        self._faults = Faults()

    def after_forward(self) -> None:
        if self._head is None:
            return
        self._head.disarm()
        labels, logits = self.state.batch["labels"], find_logits(self.state.outputs)
        if self._microbatch.is_sparse and logits.shape[:2] != labels.shape:
            raise MaskingError(
                "the model did not compute its logits with its output embedding; "
                "set sparse_logits: false in skip_masked_tokens"
            )

    def before_loss(self) -> None:
        if self._hands_over_weights and self._loss_mask is None:
            # Added only now, as a forward() may pass every key on to a model that refuses this one.
            self.state.batch = self._with_weights(self.state.batch)

    def after_loss(self) -> None:
        self._guard.check(self.state.batch, self._faults, "a callback or the model", strict=False)
        try:
            self.state.loss = self._scaler.zero_empty_entries(
                self.state.loss, self._microbatch, self._faults
            )
        except MaskingError as error:
            self._faults.add(str(error))

    def before_backward(self) -> None:
        state = self.state
        self._own_loss = state.loss
        step = ForwardPass(
            self._microbatch,
            self._record,
            self.options.reduction,
            state.batch,
            state.outputs,
            self._loss_mask,
        )
        try:
            scaled = self._scaler.scale(state.loss, step, self._faults)
        except MaskingError as error:
            self._faults.add(str(error))
            zero = silent_zero(tensors_in([state.loss, state.outputs]), live=[])
            scaled = state.device.tensor_to_device(torch.zeros((), requires_grad=True)) + zero
        self._faults.note_loss_keys(scaled if isinstance(scaled, dict) else [])
        state.loss = scaled

    def after_backward(self) -> None:
        self.state.loss, self._own_loss = self._own_loss, None  # type: ignore[assignment]
        # Not later: a rank that runs out of memory in its metrics would miss the collective.
        if self._position == len(self._microbatches) - 1:
            self._faults.raise_if_any(self.state.device)

    def batch_end(self) -> None:
        state = self.state
        is_unrepresentative = self._stages.trim_padding or not self._microbatch.num_targets
        if is_unrepresentative and isinstance(state.loss, Tensor):
            # kill_loss_spike and fdiff_metrics take the last microbatch's loss for the step's.
            state.loss = state.loss.new_tensor(state.total_loss_dict["loss/train/total"])
        if not self._record.counts[TARGETS]:
            self._num_empty_steps += 1
            if self._num_empty_steps == 1:
                warnings.warn(
                    f"step {int(state.timestamp.batch)} has no targets on any rank: every label is "
                    "ignored, masked or on padding, as when truncation removes the answers. Its "
                    "loss and gradient are 0, but momentum and weight decay still move weights.",
                    stacklevel=2,
                )

    def fit_end(self) -> None:
        self.detach()
        if self._num_empty_steps > 1:
            warnings.warn(f"{self._num_empty_steps} steps had no targets", stacklevel=2)

    def eval_batch_start(self) -> None:
        batch, error = self.state.batch, None
        # In-context-learning batches name their mode, and score their labels in ways of their own.
        if isinstance(batch, Mapping) and "mode" not in batch and "labels" in batch:
            try:
                self.state.batch, _ = write_mask(batch, self.rule, self.family)
            except MaskingError as masking_error:
                error = masking_error
        stop_if_any_rank_failed(error, self.state.device)

    def detach(self) -> None:
        self.link.restore()
        if self._head is not None:
            self._head.remove_hooks()

    @property
    def _microbatch(self) -> Microbatch:
        return self._microbatches[self._position]

    @property
    def _record(self) -> StepRecord:
        assert self.link.record is not None
        return self.link.record

    @property
    def _hands_over_weights(self) -> bool:
        # Under sequence_mean, the batch's own loss_mask can be unequal when the result is not.
        differ = self.options.reduction == "sequence_mean" or not self._record.has_uniform_weights
        return differ and not self.family.has_stock_loss

    def _count_tokens(self, batch: Any, token_type: str = "total") -> int:
        # With every microbatch counted as 1, Composer's own factor is known and never 0 / 0.
        if token_type == TARGETS:
            return 1
        return self._defer_errors(self._user_spec.get_num_tokens_in_batch, batch, token_type)

    def _count_samples(self, batch: Any) -> int:
        return self._defer_errors(self._user_spec.get_num_samples_in_batch, batch)

    def _defer_errors(self, count: Any, *args: Any) -> int:
        """Composer counts before it splits. Hold an error until the split, where ranks meet."""
        try:
            return count(*args)
        except Exception as error:
            self._counting_error = self._counting_error or error
            return 0

    def _split_batch(self, batch: Any, microbatch_size: int) -> list[Any]:
        error, self._counting_error = self._counting_error, None
        self._microbatches, self.link.record = self._planner.plan(
            batch, microbatch_size, self.state, error
        )
        if self._expects_documents and not {"sequence_id", "position_ids"} & batch.keys():
            self._expects_documents = False
            warnings.warn(
                "mask_document_boundaries does nothing, as the batch has neither sequence_id nor "
                "position_ids; in llm-foundry's text loader, set dataset.eos_token_id",
                stacklevel=2,
            )
        return [microbatch.batch for microbatch in self._microbatches]

    def _start_microbatch(self, planned: dict[str, Any]) -> Any:
        self._position += 1
        term_keys = [key for key in self.options.masked_terms.values() if isinstance(key, str)]
        guard = TargetGuard(planned, term_keys)
        batch = self._user_spec.microbatch_transforms(dict(planned))
        if not guard.check(batch, self._faults, "microbatch_transforms", strict=True):
            batch = planned
        self._loss_mask = None
        if self._hands_over_weights and batch.get("loss_mask") is not None:
            batch = self._with_weights(batch)
        # Here, and not at BEFORE_FORWARD: Composer is about to copy the batch for the metrics.
        if self._microbatch.is_sparse:
            batch = compact_labels(batch, self._microbatch)
        self._guard = TargetGuard(batch, term_keys)
        return batch

    def _with_weights(self, batch: Any) -> Any:
        """Hand the model weights that ask for a gradient, so that its graph shows who used them."""
        weights = batch.get("loss_mask")
        if weights is None or self.options.reduction == "sequence_mean":
            weights = self.state.device.tensor_to_device(self._microbatch.weights.float())
        weights = weights if weights.is_floating_point() else weights.float()
        self._loss_mask = weights.detach().requires_grad_()
        return {**batch, "loss_mask": self._loss_mask}

    @contextmanager
    def _microbatch_scope(self) -> Iterator[None]:
        try:
            if self._head is not None and self._microbatch.is_sparse:
                self._head.arm(self._microbatch, self.state.batch["labels"].device)
            yield
        finally:
            if self._head is not None:
                self._head.disarm()


def _is_compiled(model: torch.nn.Module) -> bool:
    return any(
        hasattr(module.forward, "_torchdynamo_orig_callable")
        or getattr(module, "_compiled_call_impl", None) is not None
        for module in model.modules()
    )
