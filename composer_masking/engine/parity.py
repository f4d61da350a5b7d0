"""The start-up check: a faster way to run a model must match the model's own on a few rows.

For a model that is trained, it compares gradients in training mode. For one that is only consulted
or evaluated, it compares logits. All ranks run the same passes, on the run's device.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from composer_masking.attention.cache import KeyCache
from composer_masking.attention.kernels import Kernel
from composer_masking.batches import Batch
from composer_masking.config import WeightingOptions
from composer_masking.distributed import Ranks
from composer_masking.engine.comparison import (
    Comparer,
    Gap,
    RunFailed,
    folded_gradient,
    with_fewer_gradients,
)
from composer_masking.engine.host import Host
from composer_masking.engine.model_pass import ModelPass
from composer_masking.engine.step import Step
from composer_masking.heads.base import ChunkedPredictions, DenseHead, Head, LossSpec, find_logits
from composer_masking.masks import MaskRule
from composer_masking.models.driver import ModelDriver
from composer_masking.models.positionwise import find_positionwise
from composer_masking.models.probe import WIDTH, WINDOW, probe_batch, probe_rows
from composer_masking.models.switches import (
    in_mode,
    keeping_random_state,
    with_narrow_windows,
    without_checkpointing,
)
from composer_masking.plan.costs import Budget, Rounding
from composer_masking.plan.deduplicated import Deduplicated
from composer_masking.plan.examples import read_examples
from composer_masking.plan.layout import Layout, Microbatch, Padded
from composer_masking.plan.plan import Plan, make_plan

# Microbatches of this size keep a prefix longer than the probe's window, and share one too.
_SMALL_BUDGET = Budget(positions=9)
# It keeps a float16 gradient in range, as a scaler would.
_LOSS_SCALE = 32.0


class ParityCheck:
    """Runs rows the model's own way, and then with each layout and head to compare.

    Without an ``excerpt`` of a real batch, it makes up four rows.
    """

    def __init__(
        self, host: Host, driver: ModelDriver, *, is_trained: bool, excerpt: Batch | None = None
    ) -> None:
        self._host, self._driver, self._is_made_up = host, driver, excerpt is None
        assert driver.facts is not None
        self._facts = driver.facts
        batch = dict(
            excerpt or probe_batch(self._facts.config, has_decoder=self._facts.has_decoder)
        )
        batch["row"] = torch.arange(len(batch["labels"]))
        # A subclass's own shift is measured only at the first step.
        shifts = driver.family.shifts if driver.loss_shift is None else driver.loss_shift
        rule = MaskRule(shift_labels=bool(shifts), is_encoder_decoder=driver.has_decoder)
        # Such a hook may step an optimizer.
        acts_on_gradients = any(p._post_accumulate_grad_hooks for p in driver.model.parameters())
        self.takes_gradients = (
            is_trained and driver.loss_shift is not None and not acts_on_gradients
        )
        self._source = self._as_it_is = read_examples(batch, rule, WeightingOptions())
        if self.takes_gradients and driver.has_an_exact_router_loss:
            self._source = read_examples(batch, rule, WeightingOptions(), needs_every_token=True)
        #: What flat rows attend with.
        self.kernel: type[Kernel] | None = None
        self._whole = Budget(len(self._source.examples))
        self._comparison = self._compared_with(
            partial(self._run, Padded(), DenseHead(), self._whole, is_reference=True)
        )

    @property
    def can_rearrange(self) -> bool:
        return self._driver.can_rearrange(self._source)

    @property
    def run_type(self) -> torch.dtype:
        """The narrowest type that the model computes in, outside this check."""
        return self._comparison.run_type

    def failures(
        self, layout: Layout | None, head: Head | None, fallback_head: Head
    ) -> tuple[str | None, str | None]:
        """Return why the layout fails and why the head does, or None for one that passes."""
        if layout and head and self.failure(layout, head) is None:
            return None, None
        return (
            self.failure(layout, fallback_head) if layout else None,
            self.failure(Padded(), head) if head else None,
        )

    def failure(self, layout: Layout, head: Head, *, keeps_keys: bool = False) -> str | None:
        """Return why this layout and head cannot be trusted together, if they fail on any rank."""
        gap = partial(self.gap, layout, head, keeps_keys=keeps_keys)
        return self._compare(gap, "gradient was" if self.takes_gradients else "logits were")

    def gap(self, layout: Layout, head: Head, *, keeps_keys: bool = False) -> Gap:
        budget = _SMALL_BUDGET if keeps_keys and self._is_made_up else self._whole
        with self._trial(is_training=self.takes_gradients):
            return self._comparison.gap(partial(self._run, layout, head, budget))

    def documents_failure(self) -> str | None:
        """Return how a row's second document differs from that document alone, if it does."""
        tokens = torch.tensor(probe_rows(self._facts.config)[:1])
        length = tokens.shape[1] // 2
        positions = torch.arange(length).repeat(1, 2)

        def second_half(start: int) -> Tensor:
            row = {"input_ids": tokens[:, start:], "position_ids": positions[:, start:]}
            outputs = self._driver.forward_without_loss(self._host.to_device(row))
            logits = find_logits(outputs)[0, -length:].float()
            return logits - logits.mean(1, keepdim=True)

        def gap() -> Gap:
            with self._trial(is_training=False):
                return self._compared_with(partial(second_half, length)).gap(lambda: second_half(0))

        return self._compare(gap, "logits were")

    def transform_failure(self) -> str | None:
        """Return why the driver's ``logit_transform`` is not what the model does to its logits.

        A new model's logits are too small to show a soft-cap, so large ones are put in their place.
        """
        planted: list[Tensor] = []

        def plant(module: nn.Module, args: Any, logits: Tensor) -> Tensor | None:
            if not args[0].is_floating_point():  # A tied MPT also looks its inputs up in it.
                return None
            ramp = torch.linspace(-5, 5, logits.shape[-1], device=logits.device).sinh()
            planted.append(ramp.to(logits.dtype))
            return planted[-1].expand_as(logits).clone()

        def errors() -> Gap:
            head = self._driver.output_embedding
            assert head is not None
            with self._trial(is_training=False), head.register_forward_hook(plant):
                comparer = self._compared_with(lambda: find_logits(self._forward())[0, 0].float())
                return comparer.gap(
                    lambda: self._driver.logit_transform(planted[-1]).flatten().float()
                )

        return self._compare(errors, "logits were")

    def positionwise(self) -> list[nn.Module]:
        """Return the modules that may run each distinct position of these rows only once."""
        source = self._as_it_is
        copies = Deduplicated(rounding=Rounding(WIDTH)).copies(source, source.examples)
        with self._trial(is_training=False), suppress(Exception):  # The comparison shows an error.
            return find_positionwise(self._facts, copies, self._forward)
        return []

    def _forward(self) -> Any:
        return self._driver.forward_without_loss(self._host.to_device(self._as_it_is.batch))

    def _compare(self, measure: Callable[[], Gap], what: str) -> str | None:
        rows = "on a tiny input" if self._is_made_up else "on some of the batch's rows"
        try:
            gap = measure()
        except RunFailed as failure:
            return f"{rows} {failure}"
        return None if gap.is_small else f"{rows} its {what} {gap.error:.1%} off the model's own"

    def _compared_with(self, reference: Callable[[], Tensor]) -> Comparer:
        host = self._host
        return Comparer(self._driver.model, host.ranks, host.autocast_dtype, reference)

    @contextmanager
    def _trial(self, *, is_training: bool) -> Iterator[None]:
        model = self._driver.model
        with ExitStack() as stack:
            stack.enter_context(self._host.dry_run(model))
            stack.enter_context(in_mode(model, training=is_training))
            if self._is_made_up:
                stack.enter_context(with_narrow_windows(model, WINDOW))
            if is_training:
                stack.enter_context(with_fewer_gradients(model))
            else:  # PEFT would leave hooks for a backward pass that never comes.
                stack.enter_context(without_checkpointing(model))
            yield

    def _run(
        self, layout: Layout, head: Head, budget: Budget, *, is_reference: bool = False
    ) -> Tensor:
        """Return the folded gradient of the mean loss, or else the targets' logits."""
        model, device = self._driver.model, self._host.device
        gathers = None if isinstance(head, DenseHead) else WIDTH
        plan = make_plan(
            [self._as_it_is if is_reference else self._source],
            layout,
            budget,
            gather_multiple=gathers,
        )

        def model_pass(microbatch: Microbatch, cache: KeyCache) -> ModelPass:
            if gathers and microbatch.gathered_positions is None:  # Nearly all are targets.
                microbatch = replace(microbatch, gathered_positions=microbatch.num_targets)
            return ModelPass(self._driver, head, microbatch, cache, self.kernel)

        # The comparison has chosen the precision, and the trainer's scaler and wrappers stay out.
        step = Step(Host(model, Ranks(device)), plan, [model_pass])
        # Each run draws the same numbers, and starts with no weight cast by an earlier one.
        with keeping_random_state(device), closing(step):
            torch.clear_autocast_cache()
            if not self.takes_gradients:
                return _in_order_of_rows(step.run(_logits_and_rows, takes_gradients=False))
            try:
                with torch.enable_grad():
                    step.run(partial(self._loss, plan), takes_gradients=True)
                return folded_gradient(model, device)
            finally:
                model.zero_grad(set_to_none=True)

    def _loss(self, plan: Plan, model_pass: ModelPass, batch: Any) -> Tensor:
        """Return a microbatch's part of the model's own loss, or of a chunked head's stand-in."""
        driver, batch = self._driver, model_pass.head.with_labels(batch, model_pass.microbatch)
        scale = _LOSS_SCALE * len(model_pass.microbatch.targets) / plan.global_counts.targets
        with model_pass.forward():
            outputs = driver.forward(model_pass.inputs(batch))
            predictions = model_pass.read(outputs, LossSpec(gradient_scale=scale))
        router_loss = driver.router_loss(outputs)
        if isinstance(predictions, ChunkedPredictions):
            loss = predictions.means[0]
        else:
            loss = driver.loss(outputs, batch)
            loss = loss["total"] if isinstance(loss, Mapping) else loss
            loss = loss if router_loss is None else loss - router_loss
        if router_loss is None:
            return scale * loss
        share = model_pass.microbatch.counts.tokens / plan.global_counts.tokens
        # A microbatch without targets has no mean of them.
        return _LOSS_SCALE * share * router_loss + (scale * loss if scale else 0)


def _logits_and_rows(model_pass: ModelPass, batch: Any) -> tuple[Tensor, Tensor]:
    rows = model_pass.microbatch.batch["row"][model_pass.microbatch.targets.rows]
    return model_pass.scored_logits(batch)(slice(None)), rows


def _in_order_of_rows(results: list[tuple[Tensor, Tensor]]) -> Tensor:
    logits, rows = map(torch.cat, zip(*results, strict=True))
    logits = logits.float()[rows.argsort(stable=True)]
    # A softmax sees only how a position's logits differ from each other.
    return logits - logits.mean(1, keepdim=True)
