"""What every head does, and the one result that they all give."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from composer_masking.errors import MaskingError
from composer_masking.heads.scores import Scores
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


def log_shares(logits: Tensor, temperature: float) -> Tensor:
    dtype = widest_float(logits)
    return (logits if temperature == 1 else logits.to(dtype) / temperature).log_softmax(1, dtype)


@dataclass(frozen=True)
class Logprobs:
    """One value per target. Only ``values`` has a gradient."""

    values: Tensor
    entropies: Tensor

    @classmethod
    def of(cls, logits: Tensor, labels: Tensor, recipe: "LossRecipe") -> "Logprobs":
        logs = log_shares(logits, recipe.temperature)
        chosen = logs.gather(1, labels.to(logits.device, non_blocking=True)[:, None])[:, 0]
        if not recipe.wants_entropies:
            return cls(chosen, torch.zeros_like(chosen))
        return cls(chosen, torch.special.entr(logs.detach().exp()).sum(1))


@dataclass(frozen=True)
class Comparison:
    """A loss beside the model's own, such as one against a teacher."""

    name: str
    coefficient: float
    #: From the logits of a span of the targets, and that span, to one loss per target.
    losses: Callable[[Tensor, slice], Tensor]


@dataclass(frozen=True)
class LossRecipe:
    """What the logits will be trained on, for a head that takes their gradient at once."""

    #: None if an objective takes the place of the model's own loss, and asks for `logprobs`.
    own_coefficient: float | None = 1.0
    comparisons: list[Comparison] = field(default_factory=list)
    #: Roughly what the loss will be multiplied by, so that float16 has the range that it would.
    gradient_scale: Tensor | float = 1.0
    temperature: float = 1.0
    #: They take two more passes over the logits, so they are 0 unless something logs them.
    wants_entropies: bool = False


class Head(ABC):
    """A way to run one model's output layer. Its methods come in the order of a microbatch."""

    #: Whether the loss that the model returns is already the weighted mean.
    applies_weights = False

    def present(self, batch: Any, microbatch: Microbatch) -> Any:
        """The batch, with labels that match the logits in the outputs."""
        return batch

    def for_the_model(self, batch: Any) -> Any:
        return batch

    @contextmanager
    def running(self, microbatch: Microbatch, device: torch.device) -> Iterator[None]:
        """Hold this around the forward pass and :meth:`complete` or :meth:`scored_logits`."""
        yield

    def complete(self, outputs: Any, microbatch: Microbatch, recipe: LossRecipe) -> Any:
        """The outputs as the rest of the step gets them."""
        return outputs

    def scored_logits(self, outputs: Any, microbatch: Microbatch) -> Callable[[slice], Tensor]:
        """In place of completing: what gives the logits of any span of the targets."""
        return self.read(outputs, microbatch).scored_logits().__getitem__

    @abstractmethod
    def read(self, outputs: Any, microbatch: Microbatch) -> Predictions:
        """Find the targets' predictions in the model's outputs."""

    def compare(
        self, outputs: Any, microbatch: Microbatch, recipe: LossRecipe
    ) -> dict[str, tuple[Tensor, Tensor | float]]:
        """The values and weights of each comparison, as a Term takes them."""
        weights = microbatch.targets.weights
        if not (recipe.comparisons and len(weights)):
            return {each.name: (torch.zeros(0), weights) for each in recipe.comparisons}
        logits = self.read(outputs, microbatch).scored_logits()
        return {
            each.name: (each.losses(logits, slice(None)), weights) for each in recipe.comparisons
        }

    def logprobs(self, outputs: Any, microbatch: Microbatch, recipe: LossRecipe) -> Logprobs:
        logits = self.read(outputs, microbatch).scored_logits()
        return Logprobs.of(logits, microbatch.targets.labels.long(), recipe)

    def taking_the_loss(self, outputs: Any) -> AbstractContextManager[None]:
        """Hold this while Composer calls the model's ``loss()``."""
        return nullcontext()

    def updating_metrics(self, outputs: Any) -> AbstractContextManager[None]:
        """Hold this while Composer updates the train metrics."""
        return nullcontext()

    def scores(self, outputs: Any, microbatch: Microbatch) -> Scores:
        predictions = self.read(outputs, microbatch)
        found = predictions.cross_entropies()
        assert found is not None
        labels = microbatch.targets.labels.to(predictions.logits.device, non_blocking=True)
        return Scores(microbatch, found[0], predictions.scored_logits().argmax(1) == labels)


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
