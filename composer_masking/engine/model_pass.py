"""One model's pass over one microbatch. Training, evaluation and frozen models all use it."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from composer_masking.attention import TreeAttention
from composer_masking.config import Unit
from composer_masking.errors import MaskingError
from composer_masking.families.adapter import Adapter, HuggingFaceAdapter
from composer_masking.heads.base import Head, HeadOutput, LossSpec
from composer_masking.loss import ROUTER, Term
from composer_masking.plan.layout import Microbatch


class ModelPass:
    """One model's pass over one microbatch. Its caller holds ``forward``, then ``backward``."""

    def __init__(
        self, adapter: Adapter, head: Head, microbatch: Microbatch, device: torch.device
    ) -> None:
        self.adapter, self.head, self.microbatch, self.device = adapter, head, microbatch, device
        self._attention = None
        if microbatch.tree is not None and adapter.transformer is not None:
            self._attention = TreeAttention(microbatch.tree, adapter.transformer, device)

    def inputs(self, batch: Any) -> Any:
        """Return what the model gets, for the microbatch's rows on the device."""
        if self.microbatch.body_inputs is not None:
            batch = self.adapter.with_body_inputs(batch, self.microbatch.body_inputs, self.device)
        return self.head.for_the_model(batch)

    def keywords(self, batch: Any) -> dict[str, Any]:
        """Return those inputs as a Hugging Face model's arguments, without the labels."""
        assert isinstance(self.adapter, HuggingFaceAdapter)
        return self.adapter.keywords(self.inputs(batch))

    @contextmanager
    def forward(self) -> Iterator[None]:
        """Hold this around the forward pass, and until its outputs have been read."""
        with self.backward(), self.head.running(self.microbatch, self.device):
            yield
        if self._attention is not None and not self._attention.ran_in_every_layer:
            raise MaskingError(
                f"{self.adapter.name} did not use the attention that it was given; set "
                "remove_padding: false in skip_masked_tokens"
            )

    def backward(self) -> AbstractContextManager[None]:
        """Hold this around the backward pass, in which checkpointing runs attention again."""
        return nullcontext() if self._attention is None else self._attention.in_use()

    def read(self, outputs: Any, spec: LossSpec) -> HeadOutput:
        return self.head.read(outputs, self.microbatch, spec)

    def terms(self, outputs: Any, spec: LossSpec) -> list[Term]:
        """Return the cross-entropy of the targets, any teacher's loss and any router's."""
        predictions = self.read(outputs, spec)
        own = replace(predictions.cross_entropy_term(), coefficient=spec.own_coefficient)
        terms = [own, *predictions.teacher_terms(spec)]
        if (router_loss := self.adapter.router_loss(outputs)) is not None:
            terms.append(Term(ROUTER, router_loss, self.microbatch.counts.tokens, Unit.TOKENS))
        return terms

    def predict(self, batch: Any, spec: LossSpec) -> HeadOutput:
        """Run the model without its own loss, and read its predictions."""
        with self.forward():
            return self.read(self.adapter.forward_without_loss(self.inputs(batch)), spec)

    def scored_logits(self, batch: Any) -> Callable[[slice], Tensor]:
        """Run the model without its own loss. Return a function from a span to its logits."""
        with self.forward():
            outputs = self.adapter.forward_without_loss(self.inputs(batch))
            return self.head.scored_logits(outputs, self.microbatch)
