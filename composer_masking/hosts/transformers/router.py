"""What a trainer multiplies each batch's router loss by. Its releases differ, so it is measured."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from composer_masking.errors import MaskingError
from composer_masking.patching import patched


class RouterWeight(NamedTuple):
    """The factor of a batch's router loss in a step of one batch, the coefficient included."""

    alone: float
    #: Whether a step divides it by its number of batches. TRL 1.20 does, and Trainer does not.
    is_averaged: bool

    def in_a_step_of(self, trainer: Any) -> float:
        return self.alone / (trainer.current_gradient_accumulation_steps if self.is_averaged else 1)

    @classmethod
    def measure(cls, trainer: Any, train_on_a_batch: Callable[[], Any]) -> "RouterWeight":
        """Read it off the gradient that the trainer's step gives to the model's ``aux_loss``."""
        gradients: list[float] = []

        def watch(module: Any, args: Any, outputs: Any) -> None:
            if getattr(loss := getattr(outputs, "aux_loss", None), "requires_grad", False):
                loss.register_hook(lambda gradient: gradients.append(float(gradient)))  # type: ignore[union-attr]

        for num_batches in (1, 2):
            with (
                trainer.model.register_forward_hook(watch),
                patched(trainer, current_gradient_accumulation_steps=num_batches),
            ):
                train_on_a_batch()
        for is_averaged in (False, True) if len(gradients) == 2 else ():
            if math.isclose(gradients[0], gradients[1] * (1 + is_averaged), rel_tol=1e-2):
                return cls(gradients[0], is_averaged)
        raise MaskingError(
            "attach cannot tell how the trainer weighs the model's router loss",
            "train some part below the routers, or turn that loss off with "
            "output_router_logits=False in the model's config and router_aux_loss_coef=0.0 in TRL",
        )
