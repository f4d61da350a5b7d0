"""One model's pass over one microbatch. Training, evaluation and frozen models all use it."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from composer_masking.attention.cache import KeyCache
from composer_masking.attention.kernels import Kernel
from composer_masking.attention.tree import TreeAttention
from composer_masking.config import Unit
from composer_masking.errors import MaskingError
from composer_masking.families.adapter import Adapter, HuggingFaceAdapter
from composer_masking.heads.base import Head, HeadOutput, LossSpec, ScoredLogits, find_logits
from composer_masking.loss import ROUTER, Term
from composer_masking.plan.layout import Microbatch


class ModelPass:
    """One model's pass over one microbatch. Its caller holds ``forward``, then ``backward``."""

    def __init__(
        self,
        adapter: Adapter,
        head: Head,
        microbatch: Microbatch,
        cache: KeyCache,
        kernel: type[Kernel] | None,
    ) -> None:
        self.adapter, self.head, self.microbatch = adapter, head, microbatch
        self.device, self._cache = cache.device, cache
        #: What the backward pass has to reach, for the gradient that the kept keys have been left.
        self.live: list[Tensor] = []
        self._attention = None
        if microbatch.tree is not None and adapter.transformer is not None:
            self._attention = TreeAttention(microbatch.tree, adapter.transformer, cache, kernel)
        self._is_second_pass = cache.awaits(microbatch)

    def inputs(self, batch: Any) -> Any:
        """Return what the model gets, for the microbatch's rows on the device."""
        if self.microbatch.body_inputs is not None:
            batch = self.adapter.with_body_inputs(batch, self.microbatch.body_inputs, self.device)
        return self.head.for_the_model(batch)

    def keywords(self, batch: Any, *, with_labels: bool = False) -> dict[str, Any]:
        """Return those inputs as a Hugging Face model's arguments."""
        assert isinstance(self.adapter, HuggingFaceAdapter)
        return self.adapter.keywords(self.inputs(batch), with_labels=with_labels)

    @torch.no_grad()
    def compute_keys(self, batch: Any) -> None:
        """Make the first pass over a microbatch that will run again with gradients."""
        # Compiled, this would be one more graph for each shape.
        with torch.compiler.set_stance("force_eager"), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "None of the inputs have requires_grad")
            with self._cache.recording(self.microbatch), self.forward():
                self.adapter.forward_without_loss(self.inputs(batch))

    @contextmanager
    def forward(self) -> Iterator[None]:
        """Hold this around the forward pass, and until its outputs have been read."""
        with self._attending() as stack, self.head.running(self.microbatch, self.device):
            if self._is_second_pass:
                stack.enter_context(self._cache.replaying(self.microbatch))
            yield
        if self._attention is not None and not self._attention.ran_in_every_layer:
            raise MaskingError(
                f"{self.adapter.name} did not use the attention that it was given",
                "set remove_padding: false in skip_masked_tokens",
            )

    @contextmanager
    def backward(self) -> Iterator[None]:
        """Hold this around the backward pass, in which checkpointing runs attention again."""
        with self._attending():
            yield
        self._cache.note_backward(self.microbatch)

    def read(self, outputs: Any, spec: LossSpec) -> HeadOutput:
        if self._is_second_pass:
            self.live = [find_logits(outputs)[0, 0, :1].sum()]
        return self.head.read(outputs, self.microbatch, spec)

    def terms(self, predictions: HeadOutput, spec: LossSpec) -> list[Term]:
        """Return the cross-entropy of the targets, and any teacher's loss."""
        own = replace(predictions.cross_entropy_term(), coefficient=spec.own_coefficient)
        return [own, *predictions.teacher_terms(spec)]

    def router_terms(self, outputs: Any) -> list[Term]:
        """Return the load-balancing loss of a mixture of experts, if it has one."""
        loss = self.adapter.router_loss(outputs)
        return (
            [] if loss is None else [Term(ROUTER, loss, self.microbatch.counts.tokens, Unit.TOKENS)]
        )

    def predict(self, batch: Any, spec: LossSpec) -> HeadOutput:
        """Run the model without its own loss, and read its predictions."""
        with self.forward():
            return self.read(self.adapter.forward_without_loss(self.inputs(batch)), spec)

    def scored_logits(self, batch: Any) -> ScoredLogits:
        """Run the model without its own loss. Return a function from targets to their logits."""
        with self.forward():
            outputs = self.adapter.forward_without_loss(self.inputs(batch))
            return self.head.scored_logits(outputs, self.microbatch)

    @contextmanager
    def _attending(self) -> Iterator[ExitStack]:
        with ExitStack() as stack:
            if self._attention is not None:
                stack.enter_context(self._attention.in_use())
            if self._is_second_pass and self._cache.draws:
                # Compiled code would draw other numbers than the first pass did.
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            yield stack
