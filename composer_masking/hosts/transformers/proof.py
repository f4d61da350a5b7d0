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
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from composer_masking.audit.inspect.spans import Span, spans_of
from composer_masking.batches import Batch
from composer_masking.config import WeightingOptions
from composer_masking.errors import MaskingError
from composer_masking.hosts.transformers.attachment import attachment_of
from composer_masking.hosts.transformers.losses import (
    POST_TRAINERS,
    has_own_loss,
    is_trls,
    what_its_loss_reads,
)
from composer_masking.hosts.transformers.own_loss.rows import labelled
from composer_masking.hosts.transformers.router import RouterWeight
from composer_masking.hosts.transformers.switches import (
    frozen_models,
    own_forwards,
    pass_over,
    state_set_aside,
    with_its_router_loss,
    with_prepared_inputs,
    without_mixed_precision,
)
from composer_masking.hosts.transformers.trainer_engine import shifts_labels
from composer_masking.masks import MaskRule, get_token_labels, real_positions
from composer_masking.models.facts import ModelFacts
from composer_masking.models.switches import in_mode, without_checkpointing, without_dropout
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
    #: Whether the reference is the trainer's own loss, in place of the mean cross-entropy.
    is_own_loss: bool = False

    @property
    def passed(self) -> bool:
        # GRPO's loss is a sum of terms that cancel.
        least = self.tolerance * self.is_own_loss
        is_close = math.isclose(
            self.loss, self.reference_loss, rel_tol=self.tolerance, abs_tol=least
        )
        return is_close and self.gradient_error <= self.tolerance


def check_first_step(trainer: Any, tolerance: float | None) -> TrainerCheck:
    facts, model = _facts_of(trainer), trainer.model
    if trainer.args.world_size > 1 or trainer.args.n_gpu > 1:
        raise MaskingError(
            "this check takes one process and one device", "run it without a launcher"
        )
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    with _as_a_trial(trainer):
        steps, device = trainer.args.gradient_accumulation_steps, trainer.args.device
        attachment, own_step = attachment_of(trainer), partial(type(trainer).training_step, trainer)
        # Unattached, a loss that the user wrote is held to the cross-entropy that it should be.
        is_vouched_for = attachment or what_its_loss_reads(trainer) != "positions"
        is_own_loss = is_trls(trainer, *POST_TRAINERS) or bool(
            is_vouched_for and has_own_loss(trainer)
        )
        first = [*islice(_batches_of(trainer), steps)]

        def loaded() -> list[Batch]:
            return trainer.get_batch_samples(iter(first), steps, device)[0]

        batches, num_items = trainer.get_batch_samples(iter(first), steps, device)

        def train(batches: list[Batch], step: Any = trainer.training_step) -> float:
            model.zero_grad(set_to_none=True)
            losses = []
            for batch in batches:
                trainer.accelerator.sync_gradients = batch is batches[-1]
                with with_prepared_inputs(trainer):
                    losses.append(float(step(model, batch, num_items)))
            return sum(losses)

        def check(loss: float) -> TrainerCheck:
            pairs = zip(
                right, (0 if each.grad is None else each.grad for each in trained), strict=True
            )
            gap = sum((exact - grad).square().sum() for exact, grad in pairs)
            error = float(gap / sum(exact.square().sum() for exact in right)) ** 0.5
            return TrainerCheck(
                loss, reference_loss, error, tolerance or _tolerance(model), is_own_loss
            )

        def reference() -> tuple[float, list[Tensor]]:
            if is_own_loss:
                with ExitStack() as stack:
                    for each in (model, *frozen_models(trainer)):
                        stack.enter_context(_with_a_float64_body(each))
                    loss = train([{**batch} for batch in batches], own_step)
                return loss, _gradient_of(trained)
            router_weight = 0.0
            if facts.has_router_loss:
                run = partial(train, [{**batches[0]}], own_step)
                router_weight = RouterWeight.measure(trainer, run).in_a_step_of(trainer)
            return _reference(model, batches, _rule(facts), router_weight)

        with patched(trainer, current_gradient_accumulation_steps=len(batches)):
            reference_loss, right = reference()
            if not any(each.any() for each in right):
                raise MaskingError(
                    "the first step has no gradient, so it shows nothing",
                    "give it rows that differ, such as samples with unequal rewards",
                )
            longest = max(map(_longest_document, batches))
            whole = check(train(batches))
            if not (whole.passed and attachment and "keep_keys" in attachment.tally.stages):
                return whole
            # A real run may meet a longer prefix or example than these, and cut inside it.
            options = replace(attachment.options, max_positions=math.ceil(longest / _PIECES))
            with patched(attachment, options=options):
                attachment.reset()
                cut = check(train(loaded()))
    return whole if cut.passed else cut


def _batches_of(trainer: Any) -> Iterator[Batch]:
    """Yield the batches as its loss gets them. GRPO samples them from the loader's prompts."""
    for batch in trainer.get_train_dataloader():
        yield (prepared := trainer._prepare_inputs(batch))
        if "prompt_ids" in prepared:
            step = partial(type(trainer).training_step, trainer)
            with patched(trainer, current_gradient_accumulation_steps=1):
                pass_over(trainer, step, trainer.model, prepared)


def _longest_document(batch: Batch) -> int:
    if batch.get("position_ids") is not None:
        return int(batch["position_ids"].max()) + 1
    rows = next(iter(labelled(batch)), batch)
    return int(rows.get("attention_mask", torch.ones_like(rows["labels"])).sum(1).max())


def first_examples(trainer: Any, count: int) -> list[list[Span]]:
    rule, owner = _rule(_facts_of(trainer)), trainer.processing_class
    if (tokenizer := owner or getattr(trainer.data_collator, "tokenizer", None)) is None:
        raise MaskingError("the trainer has no tokenizer", "give it one as processing_class")

    def examples() -> Iterator[list[Span]]:
        for batch in _batches_of(trainer):
            rows = {key: value.cpu() for key, value in batch.items() if torch.is_tensor(value)}
            source = read_examples(
                rows if "labels" in rows else labelled(rows)[0], rule, WeightingOptions()
            )
            for example in source.examples:
                yield list(spans_of(source, example.row, tokenizer.decode))

    with _as_a_trial(trainer):
        return list(islice(examples(), count))


def _facts_of(trainer: Any) -> ModelFacts:
    is_a_trainer = inherits(trainer, "transformers.trainer.Trainer")
    facts = ModelFacts.inside(trainer.model) if is_a_trainer else None
    if facts is None or facts.module.get_output_embeddings() is None:
        raise MaskingError(
            f"this is a {type(trainer).__name__} without a Hugging Face language model",
            "give a transformers.Trainer or one of TRL's that has one",
        )
    return facts


def _rule(facts: ModelFacts) -> MaskRule:
    return MaskRule(shift_labels=shifts_labels(facts), is_encoder_decoder=facts.has_decoder)


@contextmanager
def _as_a_trial(trainer: Any) -> Iterator[None]:
    """Turn dropout and mixed precision off, and afterwards leave the trainer as it was."""
    model = trainer.model
    with ExitStack() as stack:
        stack.enter_context(state_set_aside(trainer))
        stack.enter_context(in_mode(model, training=True))
        stack.enter_context(without_dropout(model))
        for each in (model, *frozen_models(trainer)):
            stack.enter_context(without_mixed_precision(trainer, each))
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
    return total, _gradient_of([each for each in model.parameters() if each.requires_grad])


def _gradient_of(trained: list[nn.Parameter]) -> list[Tensor]:
    return [
        (torch.zeros_like(each) if each.grad is None else each.grad).double() for each in trained
    ]


@contextmanager
def _with_a_float64_body(model: nn.Module) -> Iterator[None]:
    """Have the model's own body compute in float64. Its gradient still reaches the weights."""
    facts = ModelFacts.inside(model)
    assert facts is not None
    body, softmax = facts.module.base_model, F.softmax
    own, dtype = body.forward, facts.module.get_input_embeddings().weight.dtype

    def cast(values: Any, dtype: torch.dtype) -> Any:
        return tree_map_only(Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, values)

    def forward(*args: Any, **named: Any) -> Any:
        weights = dict([*body.named_parameters(), *body.named_buffers()])
        # In float32, the scores of a row's left padding would all be -inf.
        wide_softmax = lambda scores, dim=None, **_: softmax(scores, dim)  # noqa: E731
        with patched(body, forward=own), patched(F, softmax=wide_softmax):
            given = cast((weights, args, named), torch.float64)
            return cast(torch.func.functional_call(body, *given), dtype)

    with ExitStack() as stack:
        stack.enter_context(patched(body, forward=forward))
        plain = dict.fromkeys(
            ["_attn_implementation_internal", "_experts_implementation_internal"], "eager"
        )
        stack.enter_context(patched(facts.config, **plain))
        # A layer that ran again would find its own weights back.
        stack.enter_context(without_checkpointing(body))
        yield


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
