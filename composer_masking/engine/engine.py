"""The Engine: the exact gradient of one optimizer step, in a plain PyTorch loop."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, replace
from typing import Any

import torch
from torch import Tensor, nn

from composer_masking.batches import Batch
from composer_masking.config import SkipOptions, WeightingOptions
from composer_masking.counting import Counts
from composer_masking.engine.inputs import (
    MAPPING,
    LoopAdapter,
    StepRows,
    as_the_engine_runs_it,
    mappings_in,
    read_step,
)
from composer_masking.engine.pytorch import PyTorchHost
from composer_masking.engine.step import StepRunner
from composer_masking.errors import MaskingError, NotFinite, require_known
from composer_masking.families.adapter import Adapter
from composer_masking.families.switches import in_mode
from composer_masking.families.transformer import Transformer
from composer_masking.heads.base import HeadOutput, LossSpec, Predictions
from composer_masking.loss import TOTAL, add_up, equals_cross_entropy
from composer_masking.plan.costs import Budget
from composer_masking.plan.examples import ExampleBatch, with_padding
from composer_masking.plan.plan import Plan

_SKIPPING = {option.name for option in fields(SkipOptions)}
# The other two describe a ComposerModel's own loss and batches.
_WEIGHTING = {option.name for option in fields(WeightingOptions)} - {"terms", "target_key"}


@dataclass(frozen=True)
class StepResult:
    """The loss and the counts of one step, over all ranks."""

    loss: float
    #: ``total``, ``loss_generating`` and ``padding`` tokens, and the ``body_positions``,
    #: ``head_positions`` and ``shared_positions`` of the work done for them. ``no_grad_positions``
    #: are those of the body that also ran once before, without gradients.
    counts: dict[str, int]
    #: The stages of skipping that were on.
    stages: tuple[str, ...] = ()
    #: If asked for, one for each mapping of the list, over that mapping of every rank: its
    #: ``targets``, and their mean ``accuracy`` and ``entropy``, which are 0 without any.
    metrics: list[dict[str, float]] = field(default_factory=list)


class Engine:
    """Compute the gradient of a whole step's cross-entropy, running only what it needs.

    Each method takes this rank's rows of one step: a mapping of tensors with ``input_ids``,
    ``labels`` and optionally ``attention_mask`` and ``loss_mask``, or a list of such mappings. All
    ranks must make the same calls. For mixed precision, make them under ``torch.autocast``.

    Args:
        model: A Hugging Face causal or seq2seq model, on its device. It may have LoRA adapters and
            gradient checkpointing, and be under DDP or FSDP2.
        max_positions: The most positions in one microbatch, which may be fewer than a row has. By
            default it is the size of the largest mapping on any rank, padding included.
        scaler: A ``GradScaler``. The gradient is then scaled, as after ``scaler.scale(loss)``.
        options: Those of ``SkipMaskedTokens``, and those of ``LossTokenWeighting`` apart from
            ``terms`` and ``target_key``.

    >>> from transformers import GPT2Config, GPT2LMHeadModel
    >>> model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=9))
    >>> tokens = torch.tensor([[1, 2, 3, 4], [1, 2, 7, 8]])
    >>> result = Engine(model).forward_backward({"input_ids": tokens, "labels": tokens})
    >>> result.counts["loss_generating"], result.counts["body_positions"]
    (6, 4)
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        max_positions: int | None = None,
        scaler: torch.amp.GradScaler | None = None,
        **options: Any,
    ) -> None:
        require_known("Engine", options, {"scaler", *_SKIPPING, *_WEIGHTING})
        switches = {key: options.pop(key) for key in _SKIPPING & options.keys()}
        self._skipping = SkipOptions(max_positions=max_positions, **switches)
        self._weighting = WeightingOptions(**options)
        require_language_model(model)
        self.model, self.max_positions = model, max_positions
        self._host = PyTorchHost(model, scaler)
        self._steps: dict[tuple[bool, torch.dtype | None], StepRunner] = {}
        self._num_steps = 0

    def forward_backward(
        self, batch: Batch | Sequence[Batch], *, scale: float = 1.0, with_metrics: bool = False
    ) -> StepResult:
        """Add the gradient of ``scale`` × the mean loss over all ranks' targets to ``.grad``."""
        host, local_loss = self._host, torch.zeros((), device=self._host.device)
        has_another_loss: Tensor | bool = False
        with self._running(is_trained=True) as step, torch.enable_grad():
            had_gradient = any(parameter.grad is not None for parameter in self.model.parameters())
            plan, num_mappings = self._plan(step, batch, numbers_mappings=with_metrics)
            totals = torch.zeros(num_mappings, 3, device=host.device)
            step.start_pass(plan, 1 if self.max_positions else num_mappings)
            checks_the_loss = step.adapter.has_a_foreign_loss
            for index, microbatch in enumerate(plan.microbatches):
                step.prepare(plan, index)
                run = step.model_pass(microbatch)
                rows = host.to_device(microbatch.batch)
                with host.gradient_sync(is_last=index == plan.num_microbatches - 1):
                    spec = step.loss_spec(rows, microbatch, plan)
                    with host.autocast(), run.forward():
                        outputs = self.model(**run.keywords(rows, with_labels=checks_the_loss))
                        predictions = run.read(outputs, replace(spec, wants_entropies=with_metrics))
                        terms = run.terms(outputs, predictions, spec)
                    if checks_the_loss and microbatch.targets:
                        has_another_loss |= _has_another_loss(step.adapter, outputs, predictions)
                    if with_metrics:
                        _add_metrics(totals, predictions, rows[MAPPING])
                    # The ranks' gradients will be averaged, and their parts should be summed.
                    factor = scale * host.ranks.size
                    loss = add_up(terms, plan, outputs, scale=factor, live=run.live)[TOTAL]
                    del outputs, predictions, terms  # The logits need not outlive the forward pass.
                    with run.backward():
                        host.backward(loss)
                local_loss = local_loss + loss.detach()
            flags = [step.skipped_too_much(), had_gradient, bool(has_another_loss)]
            outcome = step.finalize(local_loss, flags)

        must_retry, had_gradient, has_another_loss = map(any, outcome.numbers)
        if has_another_loss:
            if not had_gradient:
                self.model.zero_grad(set_to_none=True)
            raise _not_cross_entropy(step.adapter)
        if must_retry:
            self._discard_gradient(had_gradient)
            return self.forward_backward(batch, scale=scale, with_metrics=with_metrics)
        self._num_steps += 1
        try:
            step.require_finite(outcome, self._num_steps)
        except NotFinite:
            self.model.zero_grad(set_to_none=True)  # A loop that goes on must not step with it.
            host.reshard()
            raise
        metrics = _means(host.ranks.sum(totals)) if with_metrics else []
        return StepResult(outcome.loss, plan.token_counts, step.planner.stages.in_use, metrics)

    def evaluate(self, batch: Batch | Sequence[Batch]) -> StepResult:
        """Return the mean cross-entropy in evaluation mode, without touching any gradient."""
        host = self._host
        with self._running(is_trained=False) as step, in_mode(host.module, training=False):
            plan, local_loss = self._plan(step, batch)[0], torch.zeros((), device=host.device)
            with torch.no_grad(), host.autocast():
                for _, predictions in step.planner.predict(step.runner, plan, LossSpec()):
                    if not (term := predictions.cross_entropy_term()).is_empty:
                        local_loss = local_loss + term.part(plan, scale=1)
                    del predictions  # Or its logits would stay while the next ones are made.
            ranks = host.ranks.gather([float(local_loss), step.skipped_too_much()])
        losses, must_retry = zip(*ranks, strict=True)
        if any(must_retry):
            return self.evaluate(batch)
        counts = {**plan.token_counts, "no_grad_positions": 0}
        return StepResult(sum(losses), counts, step.planner.stages.in_use)

    def plan(self, batch: Batch | Sequence[Batch]) -> Plan:
        """Return the ``microbatches`` and ``token_counts`` of a training step on these rows."""
        with self._running(is_trained=True) as step:
            return self._plan(step, batch)[0]

    @contextmanager
    def _running(self, *, is_trained: bool) -> Iterator[StepRunner]:
        """Lend the model to a StepRunner. Its start-up check is made once for each precision."""
        host, key = self._host, (is_trained, self._host.autocast_dtype)
        if is_trained and not any(value.requires_grad for value in self.model.parameters()):
            raise MaskingError("no parameter of the model requires a gradient; unfreeze some")
        host.reshard()
        if key not in self._steps:
            with torch.inference_mode(False):
                adapter = LoopAdapter(host.module)
                self._steps[key] = StepRunner(
                    host, adapter, self._weighting, self._skipping, is_trained=is_trained
                )
        step = self._steps[key]
        try:
            step.rescan()
            step.skipped_too_much()  # What has changed since the last step is known in time.
            step.watch_hooks()
            yield step
        finally:
            step.end_pass()
            step.runner.hooks.close()
            host.reshard()

    def _plan(
        self, step: StepRunner, batch: Any, *, numbers_mappings: bool = False
    ) -> tuple[Plan, int]:
        """Return the plan, and the most mappings that any rank has."""
        planner = step.planner
        planner.measure(lambda: as_the_engine_runs_it(mappings_in(batch)[0], step.adapter))

        def read_mappings() -> StepRows:
            if step.adapter.measured and step.adapter.measured.differs_from_cross_entropy:
                raise _not_cross_entropy(step.adapter)
            return read_step(batch, planner, numbers_mappings=numbers_mappings)

        def describe(own: StepRows) -> list[float]:
            return [max(part.tokens + part.padding for part in own.counts), len(own.counts)]

        own, numbers = self._host.ranks.together(read_mappings, describe, 2)
        largest, num_mappings = (int(max(column)) for column in zip(*numbers, strict=True))
        budget = Budget(None, self.max_positions or largest, self.max_positions is not None)

        def read(rows: Any) -> list[ExampleBatch]:
            if rows is not own:  # They have come from other ranks, which count them.
                return [planner.read(rows)]
            if len(own.pieces) > 1:
                return list(map(planner.read, own.pieces))
            return [with_padding(planner.read(own.pieces[0]), Counts.total(own.counts).padding)]

        return step.plan(own, budget, read), num_mappings

    def _discard_gradient(self, had_gradient: bool) -> None:
        if had_gradient:
            raise MaskingError(
                "the model's results changed in mid-step, so this step's gradient is wrong, "
                "and it has been added to an earlier one; call zero_grad() and repeat those steps, "
                "which will now skip less"
            )
        self.model.zero_grad(set_to_none=True)


@torch.no_grad()
def _add_metrics(totals: Tensor, predictions: HeadOutput, mapping_of_row: Tensor) -> None:
    scores, entropies = predictions.scores(), predictions.entropies()
    values = torch.stack([torch.ones_like(entropies), scores.hits, entropies], dim=1)
    rows = scores.microbatch.targets.rows.to(totals.device, non_blocking=True)
    totals.index_add_(0, mapping_of_row[rows], values.to(totals))


def _means(totals: Tensor) -> list[dict[str, float]]:
    return [
        {"targets": targets, "accuracy": hits / (targets or 1), "entropy": entropy / (targets or 1)}
        for targets, hits, entropy in totals.tolist()
    ]


def require_language_model(model: Any) -> None:
    transformer = Transformer.inside(model) if isinstance(model, nn.Module) else None
    is_composers = hasattr(model, "eval_forward")
    if transformer is None or is_composers or "labels" not in transformer.forward_args:
        raise MaskingError(
            f"the model is a {type(model).__name__}; give a Hugging Face model with an LM head, "
            "such as one from AutoModelForCausalLM or AutoModelForSeq2SeqLM"
        )
    has_coefficient = transformer.router_coefficient_name is not None
    if transformer.has_router_loss and not (has_coefficient and transformer.returns_a_mapping):
        raise MaskingError(
            f"the engine cannot find the router loss of {transformer.name} in its outputs; set "
            "return_dict=True in its config, or turn that loss off with output_router_logits=False"
        )


@torch.no_grad()
def _has_another_loss(adapter: Adapter, outputs: Any, predictions: HeadOutput) -> Tensor:
    """Return whether the loss in a model's outputs is other than their cross-entropy."""
    assert isinstance(predictions, Predictions)
    loss, router_loss = adapter.loss(outputs, None), adapter.router_loss(outputs)
    cross_entropies = predictions.cross_entropies()
    assert cross_entropies is not None
    return ~equals_cross_entropy(
        loss if router_loss is None else loss - router_loss, *cross_entropies
    )


def _not_cross_entropy(adapter: Adapter) -> MaskingError:
    return MaskingError(
        f"the loss of {adapter.name} is not the plain cross-entropy of its logits, which is "
        "what the engine trains on; take out what changes it, or train under Composer"
    )
