"""One model's body and head on one microbatch. Training, evaluation and frozen models share it."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from composer_masking.adapters.base import Adapter
from composer_masking.errors import MaskingError
from composer_masking.heads.base import Head, LossRecipe
from composer_masking.heads.scores import Scores
from composer_masking.plan.microbatch import Microbatch


class ModelPass:
    def __init__(
        self, adapter: Adapter, head: Head, microbatch: Microbatch, device: torch.device
    ) -> None:
        self.adapter, self.head, self.microbatch, self.device = adapter, head, microbatch, device
        self._attention = adapter.attention_for(microbatch, device)

    def inputs(self, batch: Any) -> Any:
        """What the model gets, for a batch that is on the device and has the head's labels."""
        if self.microbatch.body_inputs is not None:
            batch = self.adapter.with_body_inputs(batch, self.microbatch.body_inputs, self.device)
        return self.head.for_the_model(batch)

    @contextmanager
    def forward(self) -> Iterator[None]:
        """Hold this around the forward pass, and until the head has completed its outputs."""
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

    def scored_logits(self, batch: Any) -> Callable[[slice], Tensor]:
        """Run the model without its loss. The result gives the logits of a span of the targets."""
        with self.forward():
            outputs = self.adapter.run_frozen(self.inputs(batch))
            return self.head.scored_logits(outputs, self.microbatch)

    def complete(self, batch: Any, recipe: LossRecipe) -> Any:
        """Run the model without its loss, and return the outputs as its head completes them."""
        with self.forward():
            outputs = self.adapter.run_frozen(self.inputs(batch))
            return self.head.complete(outputs, self.microbatch, recipe)

    def scores(self, batch: Any) -> Scores:
        return self.head.scores(self.complete(batch, LossRecipe()), self.microbatch)
