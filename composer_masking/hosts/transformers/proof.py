"""`check` and `inspect` for a Transformers Trainer, whether or not the engine is attached."""

import copy
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from composer_masking.audit.inspect.spans import Span, spans_of
from composer_masking.batches import Batch
from composer_masking.config import WeightingOptions
from composer_masking.errors import MaskingError
from composer_masking.hosts.transformers.attachment import attachment_of
from composer_masking.hosts.transformers.router import RouterWeight
from composer_masking.hosts.transformers.switches import (
    metrics_set_aside,
    own_forwards,
    with_its_router_loss,
    without_loss_scale,
    without_mixed_precision,
)
from composer_masking.hosts.transformers.trainer_engine import shifts_labels
from composer_masking.masks import MaskRule, get_token_labels, real_positions
from composer_masking.models.facts import ModelFacts
from composer_masking.models.switches import in_mode, without_dropout
from composer_masking.patching import inherits, patched
from composer_masking.plan.documents import unpack
from composer_masking.plan.examples import read_examples
from composer_masking.precision import without_tf32

# One more step cuts the longest example into this many microbatches.
_PIECES = 3
_ROUTED_INPUTS = {"input_ids", "attention_mask", "position_ids"}


@dataclass(frozen=True)
class TrainerCheck:
    """A trainer's first step beside the float64 reference. Errors are relative."""

    loss: float
    reference_loss: float
    gradient_error: float
    tolerance: float

    @property
    def passed(self) -> bool:
        is_close = math.isclose(self.loss, self.reference_loss, rel_tol=self.tolerance)
        return is_close and self.gradient_error <= self.tolerance


def check_first_step(trainer: Any, tolerance: float | None) -> TrainerCheck:
    facts, model = _facts_of(trainer), trainer.model
    if trainer.args.world_size > 1 or trainer.args.n_gpu > 1:
        raise MaskingError(
            "this check takes one process and one device", "run it without a launcher"
        )
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    with _as_a_trial(trainer):
        loader = iter(trainer.get_train_dataloader())
        steps, device = trainer.args.gradient_accumulation_steps, trainer.args.device
        batches, num_items = trainer.get_batch_samples(loader, steps, device)

        def train(batches: list[Batch], own_step: Any = trainer.training_step) -> float:
            model.zero_grad(set_to_none=True)
            losses = []
            for batch in batches:
                trainer.accelerator.sync_gradients = batch is batches[-1]
                losses.append(float(own_step(model, batch, num_items)))
            return sum(losses)

        def check(loss: float) -> TrainerCheck:
            pairs = zip(
                right, (0 if each.grad is None else each.grad for each in trained), strict=True
            )
            gap = sum((exact - grad).square().sum() for exact, grad in pairs)
            error = float(gap / sum(exact.square().sum() for exact in right)) ** 0.5
            return TrainerCheck(loss, reference_loss, error, tolerance or _tolerance(model))

        router_weight, attachment = 0.0, attachment_of(trainer)
        with patched(trainer, current_gradient_accumulation_steps=len(batches)):
            if facts.has_router_loss:
                own_step = partial(type(trainer).training_step, trainer)
                run = partial(train, [{**batches[0]}], own_step)
                router_weight = RouterWeight.measure(trainer, run).in_a_step_of(trainer)
            reference_loss, right = _reference(model, batches, _rule(facts), router_weight)
            whole = check(train(batches))
            if not (whole.passed and attachment and "keep_keys" in attachment.stages):
                return whole
            # A real run may meet a longer prefix or example than these, and cut inside it.
            longest = max(map(_longest_document, batches))
            options = replace(attachment.options, max_positions=math.ceil(longest / _PIECES))
            with patched(attachment, options=options):
                attachment.reset()
                cut = check(train(trainer.get_batch_samples(iter(batches), steps, device)[0]))
    return whole if cut.passed else cut


def _longest_document(batch: Batch) -> int:
    if batch.get("position_ids") is not None:
        return int(batch["position_ids"].max()) + 1
    return int(real_positions(batch, "attention_mask", batch["labels"]).sum(1).max())


def first_examples(trainer: Any, count: int) -> list[list[Span]]:
    rule, owner = _rule(_facts_of(trainer)), trainer.processing_class
    if (tokenizer := owner or getattr(trainer.data_collator, "tokenizer", None)) is None:
        raise MaskingError("the trainer has no tokenizer", "give it one as processing_class")

    def examples() -> Iterator[list[Span]]:
        for batch in trainer.get_train_dataloader():
            rows = {key: value.cpu() for key, value in batch.items() if torch.is_tensor(value)}
            source = read_examples(rows, rule, WeightingOptions())
            for example in source.examples:
                yield list(spans_of(source, example.row, tokenizer.decode))

    with torch.random.fork_rng([]):
        return list(islice(examples(), count))


def _facts_of(trainer: Any) -> ModelFacts:
    is_a_trainer = inherits(trainer, "transformers.trainer.Trainer")
    facts = ModelFacts.inside(trainer.model) if is_a_trainer else None
    if facts is None or facts.module.get_output_embeddings() is None:
        raise MaskingError(
            f"this is a {type(trainer).__name__} without a Hugging Face language model",
            "give a transformers.Trainer or a trl.SFTTrainer that has one",
        )
    return facts


def _rule(facts: ModelFacts) -> MaskRule:
    return MaskRule(shift_labels=shifts_labels(facts), is_encoder_decoder=facts.has_decoder)


@contextmanager
def _as_a_trial(trainer: Any) -> Iterator[None]:
    """Turn dropout and mixed precision off, and afterwards leave the trainer as it was."""
    model, device = trainer.model, trainer.args.device
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else []))
        stack.enter_context(in_mode(model, training=True))
        stack.enter_context(without_dropout(model))
        stack.enter_context(metrics_set_aside(trainer))
        stack.enter_context(without_mixed_precision(trainer, model))
        stack.enter_context(without_loss_scale(trainer))
        stack.enter_context(without_tf32())
        stack.enter_context(with_its_router_loss(trainer))
        for parameter in model.parameters():
            stack.callback(setattr, parameter, "grad", parameter.grad)
            parameter.grad = None
        if (attachment := attachment_of(trainer)) is not None:
            attachment.reset()
            stack.callback(attachment.reset)
        yield


def _reference(
    model: nn.Module, batches: list[Batch], rule: MaskRule, router_weight: float
) -> tuple[float, list[Tensor]]:
    """Return the targets' mean cross-entropy and its gradient, from one example at a time.

    Any router loss is the model's own on each whole batch, times ``router_weight``.
    """
    with own_forwards(model):
        model = copy.deepcopy(model).double()
    facts = ModelFacts.inside(model)
    assert facts is not None
    # The faster kernels have no float64.
    facts.config._attn_implementation = facts.config._experts_implementation = "eager"
    are_targets = [rule.weights(batch) != 0 for batch in batches]
    if not (num_targets := sum(int(each.sum()) for each in are_targets)):
        raise MaskingError("the first step has no target, so it shows nothing", "check the labels")
    total = 0.0
    for batch, is_target in zip(batches, are_targets, strict=True):
        if router_weight:
            inputs = {key: batch[key] for key in _ROUTED_INPUTS & batch.keys()}
            if facts.mixers:  # Only its kernels could keep packed documents apart.
                inputs = unpack(
                    {**inputs, "labels": batch["labels"]}, rule, None, keeps_width=False
                )
                del inputs["labels"]
            loss = router_weight * model(**inputs, use_cache=False).aux_loss
            loss.backward()
            total += loss.item()
        for number in is_target.any(1).nonzero()[:, 0].tolist():
            row = {
                key: value[[number % len(value)]]
                for key, value in batch.items()
                if key in facts.forward_args and torch.is_tensor(value) and value.ndim
            }
            labels, columns = get_token_labels(row)[0], is_target[number].nonzero()[:, 0]
            if rule.shifts(row):
                logits = _causal_logits(model, row, columns - 1)
            else:
                logits = model(**row).logits[0, columns]
            loss = -logits.log_softmax(1).gather(1, labels[columns, None]).sum() / num_targets
            loss.backward()
            total += loss.item()
    trained = (parameter for parameter in model.parameters() if parameter.requires_grad)
    return total, [torch.zeros_like(each) if each.grad is None else each.grad for each in trained]


def _causal_logits(model: nn.Module, row: Batch, wanted: Tensor) -> Tensor:
    """Return the logits at these columns. Each document of the row runs alone, without padding."""
    columns = real_positions(row, "attention_mask", row["labels"])[0].nonzero()[:, 0]
    positions = row["position_ids"][0, columns] if "position_ids" in row else columns
    starts = ((positions.diff() < 1).nonzero()[:, 0] + 1).tolist()
    parts = []
    for span, at in zip(columns.tensor_split(starts), positions.tensor_split(starts), strict=True):
        outputs = model(input_ids=row["input_ids"][:, span], position_ids=at[None], use_cache=False)
        parts.append(outputs.logits[0, torch.isin(span, wanted)])
    return torch.cat(parts)


def _tolerance(model: nn.Module) -> float:
    # As in `check`: kernels sum over the vocabulary in different orders.
    parameters = [parameter for parameter in model.parameters() if parameter.is_floating_point()]
    longest_sum = max(max(parameter.shape, default=1) for parameter in parameters)
    rounding = max(8 * torch.finfo(parameter.dtype).eps for parameter in parameters)
    return max(1e-5, rounding, 20 * torch.finfo(torch.float32).eps * math.sqrt(longest_sum))
