"""One model's pass over one microbatch. Training, evaluation and frozen models all use it."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from composer_masking.attention.cache import KeyCache
from composer_masking.attention.kernels import Kernel
from composer_masking.attention.states import TreeMixers
from composer_masking.attention.tree import TreeAttention
from composer_masking.batches import without_labels
from composer_masking.config import Unit
from composer_masking.engine.router import Balance, balancing_with, no_loss
from composer_masking.errors import MaskingError
from composer_masking.heads.base import (
    Head,
    HeadOutput,
    HiddenStates,
    LossSpec,
    ScoredLogits,
    find_logits,
)
from composer_masking.loss import ROUTER, Term
from composer_masking.models.driver import HuggingFaceDriver, ModelDriver
from composer_masking.models.positionwise import on_distinct_positions
from composer_masking.models.switches import seeded
from composer_masking.plan.layout import Microbatch


class Scores(NamedTuple):
    """A model's results for some targets. The last two are 0 unless a LossSpec wants them."""

    logprobs: Tensor
    entropies: Tensor
    values: Tensor


class ModelPass:
    """One model's pass over one microbatch. Its caller holds ``forward``, then ``backward``."""

    def __init__(
        self,
        driver: ModelDriver,
        head: Head,
        microbatch: Microbatch,
        cache: KeyCache,
        kernel: type[Kernel] | None,
        hidden_states: HiddenStates | None = None,
    ) -> None:
        self._hidden_states = hidden_states
        self.driver, self.head, self.microbatch = driver, head, microbatch
        self.device, self._cache = cache.device, cache
        #: Tensors that the backward pass must reach, so that the kept keys' gradient flows on.
        self.live: list[Tensor] = []
        self._is_second_pass = is_second = cache.awaits(microbatch)
        #: What mixes the tokens of a flat row, in place of the model's own functions.
        self._mixing: list[TreeAttention | TreeMixers] = []
        #: What computes the model's router loss, unless it does so itself.
        self.balance: Balance | None = None
        #: What its random draws start from, if not from the process's own state.
        self.seed: int | None = None
        tree, facts = microbatch.tree, driver.facts
        if tree is not None and facts is not None:
            self._mixing = [TreeAttention(tree, facts, cache, kernel)]
            if facts.mixers:
                self._mixing.append(TreeMixers(tree, facts, cache, is_second_pass=is_second))
            if microbatch.is_kept and not is_second:
                cache.forget_states(tree)
            self.balance = no_loss if driver.has_an_exact_router_loss else None

    def inputs(self, batch: Any) -> Any:
        """Return what the model gets, for the microbatch's rows on the device."""
        if self.microbatch.body_inputs is not None:
            batch = self.driver.with_body_inputs(batch, self.microbatch.body_inputs, self.device)
        return batch if self.head.passes_labels else without_labels(batch)

    def keywords(self, batch: Any, *, with_labels: bool = False) -> dict[str, Any]:
        """Return the result of :meth:`inputs` as a Hugging Face model's arguments."""
        assert isinstance(self.driver, HuggingFaceDriver)
        return self.driver.keywords(self.inputs(batch), with_labels=with_labels)

    @torch.no_grad()
    def rehearse(self, batch: Any) -> None:
        """Run the body of a microbatch that will run again with gradients."""
        # Compiled, this would be one more graph for each shape.
        with torch.compiler.set_stance("force_eager"), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "None of the inputs have requires_grad")
            with self.forward():
                self.driver.forward_without_loss(self.inputs(batch))

    @contextmanager
    def forward(self) -> Iterator[None]:
        """Hold this around the forward pass, and until its outputs have been read."""
        with self._attending() as stack, self.head.running(self.microbatch, self.device):
            if self._is_second_pass:
                stack.enter_context(self._cache.replaying(self.microbatch))
            if self.seed is not None:
                stack.enter_context(seeded(self.seed, self.device))
            if self.balance is not None and self.driver.facts is not None:
                stack.enter_context(balancing_with(self.driver.facts, self.balance))
            yield
        for mixing in self._mixing:
            if not mixing.ran_in_every_layer:
                what = "attention" if mixing is self._mixing[0] else "convolutions and scans"
                raise MaskingError(
                    f"{self.driver.name} did not use the {what} that it was given",
                    "turn remove_padding off",
                )

    @contextmanager
    def backward(self) -> Iterator[None]:
        """Hold this around the backward pass, in which checkpointing runs attention again."""
        with self._attending():
            yield
        self._cache.note_backward(self.microbatch)

    def read(self, outputs: Any, spec: LossSpec) -> HeadOutput:
        """Find the targets' predictions in the model's outputs."""
        if self._is_second_pass:
            self.live = [find_logits(outputs)[0, 0, :1].sum()]
        return self.head.read(outputs, self.microbatch, spec)

    def terms(self, predictions: HeadOutput, spec: LossSpec) -> list[Term]:
        """Return the cross-entropy of the targets, and any teacher's loss."""
        term = replace(predictions.cross_entropy_term(), coefficient=spec.own_coefficient)
        return [term, predictions.teacher_term(spec)] if spec.teacher_loss else [term]

    def scores(self, predictions: HeadOutput, spec: LossSpec) -> Scores:
        """Return one log-probability, entropy and value for each target."""
        logprobs, entropies = predictions.logprobs(spec)
        values = torch.zeros_like(entropies)
        if spec.value_head is not None and self._hidden_states is not None:
            values = spec.value_head(self._hidden_states.take(self.microbatch.targets))
        return Scores(logprobs, entropies, values)

    def router_terms(self, outputs: Any, coefficient: float | None = None) -> list[Term]:
        """Return any load-balancing loss, times the model's own coefficient or this one."""
        if (loss := self.driver.router_loss(outputs)) is None:
            return []
        loss = loss if coefficient is None else coefficient * outputs["aux_loss"]
        return [Term(ROUTER, loss, self.microbatch.counts.tokens, Unit.TOKENS)]

    def predict(self, batch: Any, spec: LossSpec) -> HeadOutput:
        """Run the model without its own loss, and read its predictions."""
        with self.forward():
            return self.read(self.driver.forward_without_loss(self.inputs(batch)), spec)

    def scored_logits(self, batch: Any) -> ScoredLogits:
        """Run the model without its own loss. Return a function from targets to their logits."""
        with self.forward():
            outputs = self.driver.forward_without_loss(self.inputs(batch))
            return self.head.scored_logits(outputs, self.microbatch)

    @contextmanager
    def _attending(self) -> Iterator[ExitStack]:
        with ExitStack() as stack:
            for mixing in self._mixing:
                stack.enter_context(mixing.in_use())
            if (copies := self.microbatch.copies) is not None:
                modules = self.driver.positionwise
                stack.enter_context(on_distinct_positions(modules, copies.to(self.device)))
            if self._is_second_pass and self._cache.draws:
                # Compiled code would draw other numbers than the first pass did.
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            yield stack
