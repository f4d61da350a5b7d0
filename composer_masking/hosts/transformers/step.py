"""One optimizer step of a Trainer, run by the engine with the Trainer's own arithmetic."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import asdict
from functools import partial
from typing import Any

import torch
from torch import nn

from composer_masking.batches import Batch
from composer_masking.config import IGNORE_INDEX, SkipOptions
from composer_masking.distributed import Ranks
from composer_masking.engine.engine import Engine, StepResult
from composer_masking.errors import MaskingError
from composer_masking.families.switches import without_dropout
from composer_masking.families.transformer import Transformer
from composer_masking.hosts.transformers.refusals import is_sft, moved_seam
from composer_masking.masks import get_token_labels
from composer_masking.patching import home_of, patched
from composer_masking.plan.rows import collate_completions
from composer_masking.reductions import rounding_tolerance

# For the comparison with the trainer's own step: two batches with unlike numbers of targets.
_BATCHES = [([[11, 5, 17], [11, 5]], [[8, 14, 6, 19], [9, 13]]), ([[16, 4]], [[15, 3]])]
# The trainer would pass these on through **kwargs, where they change the loss or the attention.
_UNREAD_KEYS = ("shift_labels", "num_items_in_batch")


class TrainerStep:
    """Runs a trainer's steps on ``model``, which is its model with any wrappers."""

    def __init__(self, trainer: Any, model: nn.Module, options: SkipOptions) -> None:
        self._trainer, self.model = trainer, model
        self._ranks = Ranks.world(trainer.args.device)
        #: Whether the model's loss divides by the count that it is given. `compare` finds out.
        self._reads_the_count = True
        with own_forwards(model):
            self._engine = Engine(model, scaler=trainer.accelerator.scaler, **asdict(options))
            self._transformer = Transformer.inside(model)

    def run(self, batches: list[Batch], num_items: Any) -> StepResult:
        """Add the gradient that ``training_step`` would for each batch, and TRL's metrics."""
        trainer = self._trainer
        rows, scale, num_labels = self._weighted(batches, num_items)
        # Accelerate's autocast is inside the forward that is set aside.
        has_autocast = any(map(_is_accelerated, self.model.modules()))
        with (
            own_forwards(self.model),
            trainer.compute_loss_context_manager(),
            trainer.accelerator.autocast() if has_autocast else nullcontext(),
        ):
            result = self._engine.forward_backward(rows, scale=scale, with_metrics=is_sft(trainer))
        if (num_targets := result.counts["loss_generating"]) != num_labels:
            raise MaskingError(
                f"the trainer would train on {num_labels:,} labels, but only {num_targets:,} are "
                "targets, as the others are on padding or right after it; pad on the right, and "
                "set the labels of padding to -100"
            )
        if is_sft(trainer):
            metrics = trainer._metrics["train"]
            metrics["entropy"] += [batch["entropy"] for batch in result.metrics]
            trainer._total_train_tokens += result.counts["total"]
            metrics["num_tokens"] = [trainer._total_train_tokens]
            metrics["mean_token_accuracy"] += [batch["accuracy"] for batch in result.metrics]
        return result

    def compare(self, get_batch_samples: Callable[..., Any], own_step: Callable[..., Any]) -> None:
        """Require the trainer's own loss and metrics on a tiny step. All ranks must call."""
        trainer, model, device = self._trainer, self.model, self._trainer.args.device
        assert self._transformer is not None
        has_decoder = self._transformer.has_decoder
        tiny = [collate_completions(*each, is_encoder_decoder=has_decoder) for each in _BATCHES]
        batches, num_items = get_batch_samples(
            map(trainer._prepare_inputs, tiny), len(tiny), device
        )

        def measure(step: Callable[[], float]) -> dict[str, float]:
            random_state = torch.random.fork_rng([device] if device.type == "cuda" else [])
            with random_state, without_dropout(model), metrics_set_aside(trainer) as metrics:
                return {"loss": step(), **{key: sum(values) for key, values in metrics.items()}}

        with (
            torch.compiler.set_stance("force_eager"),
            patched(trainer.accelerator, backward=lambda *_, **__: None),
            warnings.catch_warnings(action="ignore"),
            torch.no_grad(),
        ):
            theirs = measure(lambda: sum(float(own_step(model, {**b}, num_items)) for b in batches))
        errors = []
        for reads_the_count in (True, False):
            self._reads_the_count = reads_the_count
            with torch.compiler.set_stance("force_eager"):
                ours = measure(lambda: self.run(batches, num_items).loss)
            model.zero_grad()
            try:
                return self._ranks.together(partial(self._require_alike, ours, theirs))[0]
            except MaskingError as error:
                errors.append(error)
        raise errors[0]

    def _require_alike(self, ours: dict[str, float], theirs: dict[str, float]) -> None:
        trainer = self._trainer
        types = {each.dtype for each in self.model.parameters() if each.is_floating_point()}
        if trainer.args.bf16 or trainer.accelerator.mixed_precision != "no":
            types.add(torch.bfloat16)
        tolerance = rounding_tolerance(types, trainer.args.device)
        if missing := ours.keys() - theirs.keys():
            raise moved_seam(f"the trainer does not count {min(missing)} where it used to")
        # A rounding error can change which logit is the highest.
        for key in sorted(ours.keys() - {"mean_token_accuracy"}, key=lambda key: key != "loss"):
            if not abs(ours[key] - theirs[key]) <= tolerance * abs(theirs[key]):
                raise MaskingError(
                    f"attach cannot reproduce this run, because on a tiny step the trainer's {key} "
                    f"is {theirs[key]:.5g} and that of the model's logits is {ours[key]:.5g}. "
                    "composer_masking.testing.assert_trainer_exact shows whether the trainer's is "
                    "right; if it is, train without attach"
                )
        if extra := sorted(theirs.keys() - ours.keys()):
            warnings.warn(f"with attach, the trainer does not log {', '.join(extra)}", stacklevel=2)

    def _weighted(self, batches: list[Batch], num_items: Any) -> tuple[list[Batch], float, int]:
        """Return the engine's batches, its scale, and the labels that all ranks would train on.

        The trainer multiplies each batch's summed loss by a factor, and averages over the ranks.
        """
        assert self._transformer is not None
        names, shift = self._transformer.forward_args, int(shifts_labels(self._transformer))

        def count() -> list[tuple[int, float]]:
            for batch in batches:
                _require_known_keys(batch)
            labels = (get_token_labels(batch)[:, shift:] for batch in batches)
            counts = (int((each != IGNORE_INDEX).sum()) for each in labels)
            return [(count, self._factor(count, num_items)) for count in counts]

        def describe(found: list[tuple[int, float]]) -> list[float]:
            counts, factors = zip(*found, strict=True)
            return [sum(counts), sum(n * f for n, f in found), min(factors), max(factors)]

        found, ranks = self._ranks.together(count, describe, 4)
        counts, weights, lowest, highest = zip(*ranks, strict=True)
        rows = [{key: batch[key] for key in batch.keys() & names} for batch in batches]
        if min(lowest) != max(highest):
            for batch, (_, factor) in zip(rows, found, strict=True):
                batch["loss_mask"] = torch.full((len(batch["labels"]),), factor / max(highest))
        return [*rows], sum(weights) / len(ranks), int(sum(counts))

    def _factor(self, num_labels: int, num_items: Any) -> float:
        trainer, args = self._trainer, self._trainer.args
        has_count = num_items is not None
        factor = 1 / max(float(num_items) if has_count and self._reads_the_count else num_labels, 1)
        if has_count and args.average_tokens_across_devices:
            factor *= self._ranks.size
        is_scaled = getattr(trainer, "loss_is_scaled_for_ga", None)
        if has_count if is_scaled is None else is_scaled:
            return factor
        # Transformers 4 divides a short last step by the full number too.
        steps = args.gradient_accumulation_steps
        return factor / getattr(trainer, "current_gradient_accumulation_steps", steps)


def shifts_labels(transformer: Transformer) -> bool:
    """Return what a model's kind says. A step verifies it, by the engine's count of targets."""
    return not (transformer.has_decoder or transformer.name.endswith("MaskedLM"))


@contextmanager
def own_forwards(model: nn.Module) -> Iterator[None]:
    """Set aside what Accelerate and TRL have put in place of a model's ``forward``."""
    with ExitStack() as stack:
        for module in model.modules():
            attributes = vars(module)
            if (given := attributes.get("forward")) is None:
                continue
            inner = attributes["_original_forward"] if _is_accelerated(module) else given
            stack.callback(attributes.__setitem__, "forward", given)
            attributes["forward"] = inner
            is_the_classes = getattr(inner, "__func__", None) is type(module).forward
            if is_the_classes or home_of(inner).startswith("trl."):
                del attributes["forward"]
        yield


@contextmanager
def metrics_set_aside(trainer: Any) -> Iterator[dict[str, list[float]]]:
    """Yield TRL's training metrics, which start empty and are thrown away."""
    if not is_sft(trainer):
        yield {}
        return
    saved = trainer._metrics, trainer._total_train_tokens
    trainer._metrics = {mode: defaultdict(list) for mode in trainer._metrics}
    try:
        yield trainer._metrics["train"]
    finally:
        trainer._metrics, trainer._total_train_tokens = saved


def _is_accelerated(module: nn.Module) -> bool:
    return "_original_forward" in vars(module) and home_of(module.forward).startswith("accelerate.")


def _require_known_keys(batch: Batch) -> None:
    for key in _UNREAD_KEYS:
        if key in batch:
            raise MaskingError(f"the batch has {key}, which attach does not read; give only labels")
    if "cu_seq_lens_q" in batch and "position_ids" not in batch:
        raise MaskingError("the batch marks its documents only by cu_seq_lens_q; add position_ids")
