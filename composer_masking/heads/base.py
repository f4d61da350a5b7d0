"""What every head does, and the one result that they all give."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from composer_masking.errors import MaskingError
from composer_masking.plan.microbatch import Microbatch, Targets
from composer_masking.reductions import widest_float


@dataclass(frozen=True)
class Predictions:
    """A model's logits, and which of their positions predicts each target."""

    logits: Tensor
    shape: tuple[int, ...]  # Their leading dimensions, which number the positions.
    positions: Tensor
    targets: Targets

    @property
    def has_classes(self) -> bool:
        return self.logits.ndim == len(self.shape) + 1

    def scored_logits(self) -> Tensor:
        """A copy of shape (targets, vocabulary)."""
        index = self.positions.to(self.logits.device, non_blocking=True)
        return self.logits.flatten(0, len(self.shape) - 1).index_select(0, index)

    def cross_entropies(self) -> tuple[Tensor, Tensor] | None:
        """Each target's cross-entropy and its label's logit; None if the labels are not classes."""
        if self.targets.labels.is_floating_point() or not self.has_classes:
            return None
        logits = self.scored_logits()
        logits = logits.to(widest_float(logits))
        labels = self.targets.labels.long().clamp(max=logits.shape[1] - 1)
        chosen = logits.gather(1, labels[:, None].to(logits.device, non_blocking=True))[:, 0]
        # Not F.cross_entropy, which Liger replaces with a kernel that overwrites its input.
        return logits.logsumexp(1) - chosen, chosen

    def spread(self, per_target: Tensor, elsewhere: float) -> Tensor:
        """One value per position, on the logits' device and shaped to multiply them."""
        values = torch.full(self.shape, elsewhere, dtype=widest_float(self.logits))
        values.view(-1)[self.positions] = per_target.to(values)
        trailing = [1] * (self.logits.ndim - len(self.shape))
        return values.view(*self.shape, *trailing).to(self.logits.device, non_blocking=True)


class Head(ABC):
    """A way to run one model's output layer."""

    def present(self, batch: Any, microbatch: Microbatch) -> Any:
        """The batch, with labels that match the logits that the model will return."""
        return batch

    @contextmanager
    def running(self, microbatch: Microbatch, device: torch.device) -> Iterator[None]:
        """Hold this around the model's forward pass, and around nothing else."""
        yield

    def require_it_ran(self, outputs: Any, microbatch: Microbatch) -> None:
        """Refuse outputs that do not match the labels from :meth:`present`."""
        return

    @abstractmethod
    def read(self, outputs: Any, microbatch: Microbatch) -> Predictions:
        """Find the targets' predictions in the model's outputs."""


def find_logits(outputs: Any, num_position_dims: int = 2) -> Tensor:
    """Return the outputs' ``logits``, the lone tensor, or the first with a dimension of classes."""
    if isinstance(outputs, Mapping):
        logits = outputs.get("logits")
    elif isinstance(outputs, tuple | list) and not hasattr(outputs, "logits"):
        tensors = (each for each in outputs if isinstance(each, Tensor))
        logits = next((each for each in tensors if each.ndim == num_position_dims + 1), None)
    else:
        logits = getattr(outputs, "logits", outputs)
    if not isinstance(logits, Tensor):
        raise MaskingError(
            f"the model's outputs (a {type(outputs).__name__}) hold no logits, which loss_mask "
            "weights, sequence reductions and distillation need; return them from forward(), alone "
            "or under 'logits', and turn off any fused kernel that skips them"
        )
    return logits
