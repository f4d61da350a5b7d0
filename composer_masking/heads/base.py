"""The LM head's interface, the dense head, and what is read from a model's logits."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from composer_masking.config import Unit
from composer_masking.errors import MaskingError
from composer_masking.loss import CROSS_ENTROPY, DISTILLATION, Term
from composer_masking.plan.layout import Microbatch, Targets
from composer_masking.reductions import widest_float

#: A span of a microbatch's targets, or their indices.
TargetIndex = slice | Tensor
ScoredLogits = Callable[[TargetIndex], Tensor]


@dataclass(frozen=True)
class TargetScores:
    """All that the standard metrics need of a microbatch, without its logits."""

    microbatch: Microbatch
    losses: Tensor  # Each target's cross-entropy.
    hits: Tensor  # Whether its label has the highest logit.


def log_softmax(logits: Tensor, temperature: float) -> Tensor:
    dtype = widest_float(logits)
    return (logits if temperature == 1 else logits.to(dtype) / temperature).log_softmax(1, dtype)


def logprobs_of(
    logits: Tensor, labels: Tensor, spec: "LossSpec", rows: Tensor | slice = slice(None)
) -> tuple[Tensor, Tensor]:
    """Return each label's log-probability, and its entropy, which has no gradient.

    ``rows`` has each label's row of the logits, unless they have one row for each.
    """
    logits = logits[:, : spec.vocabulary] if spec.vocabulary else logits
    logs = log_softmax(logits, spec.temperature)
    labels = labels.to(logits.device, non_blocking=True)
    chosen = logs[rows, labels] if torch.is_tensor(rows) else logs.gather(1, labels[:, None])[:, 0]
    if not spec.wants_entropies:
        return chosen, torch.zeros_like(chosen)
    return chosen, torch.special.entr(logs.detach().exp()).sum(1)[rows]


@dataclass(frozen=True)
class LossSpec:
    """What the logits will be trained on, for a head that takes their gradient at once."""

    #: None if an objective takes the place of the model's own loss, and asks for `logprobs`.
    own_coefficient: float | None = 1.0
    #: From the logits of some targets, and which those are, to each one's loss against a teacher.
    teacher_loss: Callable[[Tensor, TargetIndex], Tensor] | None = None
    teacher_coefficient: float = 0.0
    #: Roughly what the loss will be multiplied by, so that float16 has the range that it would.
    gradient_scale: Tensor | float = 1.0
    temperature: float = 1.0
    #: For `logprobs`, how many entries are real tokens, if the rest is to be left out as padding.
    vocabulary: int | None = None
    #: They take two more passes over the logits, so they are 0 unless something logs them.
    wants_entropies: bool = False
    #: From the last hidden states to one value each, which PPO trains beside the logprobs.
    value_head: Callable[[Tensor], Tensor] | None = None


@dataclass(frozen=True)
class Predictions:
    """A model's logits, and which of their positions predicts each target."""

    logits: Tensor
    shape: tuple[int, ...]  # Their leading dimensions, which number the positions.
    positions: Tensor
    microbatch: Microbatch

    @property
    def targets(self) -> Targets:
        return self.microbatch.targets

    def cross_entropy_term(self) -> Term:
        return Term(CROSS_ENTROPY, self._losses(), self.targets.weights, Unit.TARGETS)

    def teacher_term(self, spec: LossSpec) -> Term:
        assert spec.teacher_loss is not None
        weights = self.targets.weights
        values = spec.teacher_loss(self.scored_logits(), slice(None)) if len(weights) else weights
        return Term(DISTILLATION, values, weights, Unit.TARGETS, spec.teacher_coefficient)

    def logprobs(self, spec: LossSpec) -> tuple[Tensor, Tensor]:
        return logprobs_of(self.scored_logits(), self.targets.labels.long(), spec)

    def scores(self) -> TargetScores:
        labels = self.targets.labels.to(self.logits.device, non_blocking=True)
        return TargetScores(
            self.microbatch, self._losses(), self.scored_logits().argmax(1) == labels
        )

    def entropies(self) -> Tensor:
        return torch.special.entr(log_softmax(self.scored_logits(), 1).exp()).sum(1)

    @property
    def has_classes(self) -> bool:
        return self.logits.ndim == len(self.shape) + 1

    def scored_logits(self) -> Tensor:
        """Return a copy of the targets' logits, of shape (targets, vocabulary)."""
        index = self.positions.to(self.logits.device, non_blocking=True)
        return self.logits.flatten(0, len(self.shape) - 1).index_select(0, index)

    def cross_entropies(self) -> tuple[Tensor, Tensor] | None:
        """Return each target's cross-entropy and label logit, or None without classes."""
        if self.targets.labels.is_floating_point() or not self.has_classes:
            return None
        logits = self.scored_logits()
        logits = logits.to(widest_float(logits))
        labels = self.targets.labels.long().clamp(max=logits.shape[1] - 1)
        chosen = logits.gather(1, labels[:, None].to(logits.device, non_blocking=True))[:, 0]
        # Not F.cross_entropy, which Liger replaces with a kernel that overwrites its input.
        return logits.logsumexp(1) - chosen, chosen

    def spread(self, per_target: Tensor, elsewhere: float) -> Tensor:
        """Return one value per position, on the logits' device and shaped to multiply them."""
        values = torch.full(self.shape, elsewhere, dtype=widest_float(self.logits))
        values.view(-1)[self.positions] = per_target.to(values)
        trailing = [1] * (self.logits.ndim - len(self.shape))
        return values.view(*self.shape, *trailing).to(self.logits.device, non_blocking=True)

    def _losses(self) -> Tensor:
        results = self.cross_entropies()
        assert results is not None
        return results[0]


@dataclass(frozen=True)
class ChunkedPredictions:
    """What a head has computed in place of each target's logits. It is read as Predictions is."""

    #: The weighted means of the cross-entropy, then of any teacher's loss.
    means: list[Tensor]
    target_scores: TargetScores
    target_entropies: Tensor
    #: They have a gradient only if the LossSpec has no ``own_coefficient``.
    target_logprobs: Tensor
    #: Computes the logits that a sparse or a dense head would have given.
    make_logits: Callable[[], Tensor]

    def cross_entropy_term(self) -> Term:
        return self._term(CROSS_ENTROPY, self.means[0], 1.0)

    def teacher_term(self, spec: LossSpec) -> Term:
        return self._term(DISTILLATION, self.means[1], spec.teacher_coefficient)

    def logprobs(self, spec: LossSpec) -> tuple[Tensor, Tensor]:
        return self.target_logprobs, self.target_entropies

    def scores(self) -> TargetScores:
        return self.target_scores

    def entropies(self) -> Tensor:
        return self.target_entropies

    def _term(self, name: str, mean: Tensor, coefficient: float) -> Term:
        weight = self.target_scores.microbatch.counts.weight
        return Term(name, mean, weight, Unit.TARGETS, coefficient)


HeadOutput = Predictions | ChunkedPredictions


class Head(ABC):
    """A way to run a model's LM head. Its methods come in the order of a microbatch.

    With ``keep_hooks`` its hooks stay, idle, between passes, as torch.compile would compile again
    for each new one.
    """

    #: Whether the model gets the labels, and computes its own loss from this head's logits.
    passes_labels = True

    def __init__(
        self,
        driver: Any = None,
        is_sharded: bool = False,
        *,
        keep_hooks: bool = False,
        is_read_late: bool = True,
    ) -> None:
        self._driver, self._is_sharded, self._keep_hooks = driver, is_sharded, keep_hooks
        self._is_read_late = is_read_late
        #: Copies of its layers' weights, which hold for one step.
        self.weight_copies: dict[nn.Module, Tensor] = {}
        self._handles: list[RemovableHandle] = []

    def with_labels(self, batch: Any, microbatch: Microbatch) -> Any:
        """Return the batch with labels that match the logits that this head gives."""
        return batch

    @contextmanager
    def running(self, microbatch: Microbatch, device: torch.device) -> Iterator[None]:
        """Hold this around the forward pass, and around :meth:`read` or :meth:`scored_logits`."""
        yield

    @abstractmethod
    def read(self, outputs: Any, microbatch: Microbatch, spec: LossSpec) -> HeadOutput:
        """Find the targets' predictions, from the model's outputs."""

    def scored_logits(self, outputs: Any, microbatch: Microbatch) -> ScoredLogits:
        """Return a function from any of the targets to their logits."""
        predictions: Any = self.read(outputs, microbatch, LossSpec())
        return predictions.scored_logits().__getitem__

    def remove_hooks(self) -> None:
        while self._handles:
            self._handles.pop().remove()


def find_logits(outputs: Any, num_position_dims: int = 2) -> Tensor:
    """Return the outputs' ``logits``, the lone tensor, or the first with a dimension of classes."""
    if isinstance(outputs, Mapping):
        logits = outputs.get("logits")
    elif isinstance(outputs, tuple | list) and not hasattr(outputs, "logits"):
        tensors = (value for value in outputs if isinstance(value, Tensor))
        logits = next((tensor for tensor in tensors if tensor.ndim == num_position_dims + 1), None)
    else:
        logits = getattr(outputs, "logits", outputs)
    if not isinstance(logits, Tensor):
        raise MaskingError(
            f"the model's outputs (a {type(outputs).__name__}) hold no logits, which loss_mask "
            "weights, sequence reductions and distillation need",
            "return them from forward(), alone or under 'logits', and turn off any fused kernel "
            "that skips them",
        )
    return logits


class DenseHead(Head):
    """The model's own LM head, on every position."""

    def read(self, outputs: Any, microbatch: Microbatch, spec: LossSpec) -> Predictions:
        targets, shape = microbatch.targets, microbatch.targets.output_shape
        logits = find_logits(outputs, len(shape))
        # One number per label is a regression's prediction, but never a causal model's.
        has_classes = logits.ndim == len(shape) + 1
        if logits.shape[: len(shape)] != shape or (targets.offset and not has_classes):
            raise MaskingError(
                f"logits has shape {tuple(logits.shape)} but labels has {shape}",
                "return unshifted logits, with one row of scores per label",
            )
        return Predictions(logits, shape, targets.positions, microbatch)


class HiddenStates:
    """Captures the inputs of a model's LM head, whichever way that is run."""

    def __init__(self, output_embedding: nn.Module) -> None:
        self.caught: Tensor | None = None
        self.handle = output_embedding.register_forward_pre_hook(self._captured, prepend=True)

    def take(self, targets: Targets) -> Tensor:
        """Return the state that predicts each target, from the latest forward pass."""
        caught, self.caught = self.caught, None
        assert caught is not None
        index = targets.positions.to(caught.device, non_blocking=True)
        return caught.flatten(0, -2).index_select(0, index)

    @torch.compiler.disable
    def _captured(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        # A tied MPT also calls this module with token ids, for the input lookup.
        if args[0].is_floating_point():
            self.caught = args[0]
