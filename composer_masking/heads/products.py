"""The LM head's matrix product, its losses and their gradient, a chunk of targets at a time."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from composer_masking.heads.base import LossSpec, log_softmax, logprobs_of
from composer_masking.models.records import LogitTransform
from composer_masking.plan.layout import Targets
from composer_masking.reductions import widest_float

# What a chunk's logits take, in float32 or wider. A cross-entropy holds two such tensors.
CHUNK_BYTES = 2**27
# glibc maps each block above 32 MiB afresh, and its page faults cost more than a few more chunks.
# Fewer targets than these would slow the products down.
_CPU_CHUNK_BYTES, _CPU_CHUNK_TARGETS = 2**24, 128
# On a GPU each chunk reads the whole weight, and with fewer targets than these that takes longest.
# A weight that is trained needs twice as many, as each chunk also adds to its gradient.
_GPU_CHUNK_TARGETS = 256
# A half-precision sum stops growing after a few hundred additions, so it is emptied this often.
_HALF_ADDITIONS = 16


@dataclass(frozen=True)
class Product:
    """One linear layer of the head, not yet run."""

    inputs: Tensor  # (positions, features)
    weight: Tensor
    bias: Tensor | None

    @property
    def tensors(self) -> list[Tensor]:
        return [self.inputs, self.weight, *([] if self.bias is None else [self.bias])]


@dataclass(frozen=True)
class PendingLogits:
    """The logits of some positions, which are computed only when a span is asked for."""

    products: Sequence[Product]
    transform: LogitTransform

    def at(self, positions: Tensor) -> "PendingLogits":
        index = positions.to(self.products[0].inputs.device, non_blocking=True)
        chosen = [
            replace(product, inputs=product.inputs.index_select(0, index))
            for product in self.products
        ]
        return replace(self, products=chosen)

    def raw(self, span: slice) -> Tensor:
        first, *rest = (
            F.linear(product.inputs[span], product.weight, product.bias)
            for product in self.products
        )
        return sum(rest, start=first).to(first.dtype)

    def compute(self, span: slice) -> Tensor:
        return self.transform(self.raw(span))


class ChunkResults(NamedTuple):
    """The means that are trained on, and each target's results."""

    #: The weighted means of the cross-entropy, then of any teacher's loss. They are trained
    #: together: only the sum that the LossSpec gives has the right gradient.
    means: list[Tensor]
    cross_entropies: Tensor
    hits: Tensor
    entropies: Tensor
    logprobs: Tensor


def chunks(pending: PendingLogits, count: int, copies: int = 1) -> list[slice]:
    """Return spans of the targets, each small enough to hold this many copies of its logits."""
    weight = pending.products[0].weight
    target_bytes = len(weight) * widest_float(weight).itemsize
    size = max(CHUNK_BYTES // (target_bytes * copies), 1)
    if weight.device.type == "cpu":
        size = min(size, max(_CPU_CHUNK_BYTES // target_bytes, _CPU_CHUNK_TARGETS))
    else:  # Its tensors then take about as much as the weight.
        enough = _GPU_CHUNK_TARGETS * (2 if weight.requires_grad else 1)
        size = max(size, min(weight.shape[1] // (4 * copies), enough))
        size = math.ceil(count / math.ceil(count / size)) if count else size
    return [slice(start, start + size) for start in range(0, count, size)]


def score_in_chunks(pending: PendingLogits, targets: Targets, spec: LossSpec) -> ChunkResults:
    """Compute the losses and their gradient by chunks. ``pending`` has one position per target."""
    weight, count = pending.products[0].weight, len(targets)
    dtype, device = widest_float(weight), weight.device
    labels = targets.labels.long().to(device, non_blocking=True)[:, None]
    shares = (targets.weights / targets.weights.sum()).to(dtype).to(device, non_blocking=True)
    values = torch.zeros(2 if spec.teacher_loss else 1, count, dtype=dtype, device=device)
    hits = torch.zeros(count, dtype=torch.bool, device=device)
    entropies = torch.zeros_like(values[0])
    gradients = [Gradients(product) for product in pending.products]
    trains = any(tensor.requires_grad for product in pending.products for tensor in product.tensors)
    trains &= torch.is_grad_enabled()
    own_coefficient = spec.own_coefficient or 0.0

    def score(span: slice) -> None:
        raw, grad_scales = pending.raw(span), shares[span] * spec.gradient_scale
        with torch.set_grad_enabled(trains):
            logits = pending.transform(raw.requires_grad_(trains))
            compared = [spec.teacher_loss(logits, span)] if spec.teacher_loss else []
        log_softmax = logits.log_softmax(1, dtype=dtype)
        values[:, span] = torch.stack([-log_softmax.gather(1, labels[span])[:, 0], *compared])
        hits[span] = logits.max(1).indices == labels[span, 0]
        if spec.wants_entropies:
            grad = log_softmax.exp()
            entropies[span] = -log_softmax.mul_(grad).sum(1)
        else:
            grad = log_softmax.exp_() if trains else log_softmax
        del log_softmax
        if trains:
            grad.scatter_add_(1, labels[span], -torch.ones_like(grad_scales)[:, None])
            factors = own_coefficient * grad_scales[:, None]
            is_wide = logits.dtype == grad.dtype
            grads = [torch.mul(grad, factors, out=grad if is_wide else torch.empty_like(logits))]
            grads += [spec.teacher_coefficient * grad_scales for _ in compared]
            (grad,) = torch.autograd.grad([logits, *compared], raw, grads)
            for gradient in gradients:
                gradient.add(grad, span)

    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        # A comparison holds several times as many tensors.
        for span in chunks(pending, count, len(values) + spec.wants_entropies):
            score(span)
    means = (values * shares).sum(1)
    if trains and count:
        pairs = [pair for gradient in gradients for pair in gradient.pairs()]
        coefficients = own_coefficient + spec.teacher_coefficient
        tensors, sums = zip(*pairs, strict=True)
        means = means + _KnownGradients.apply(spec.gradient_scale * coefficients, sums, *tensors)
    return ChunkResults(list(means), values[0], hits, entropies, -values[0])


class Gradients:
    """The gradients of one Product's tensors, summed over the chunks."""

    def __init__(self, product: Product) -> None:
        self._product = product
        self._inputs: list[Tensor] = []
        self._weight: Tensor | None = None
        self._earlier_weight: Tensor | None = None
        self._bias: Tensor | int = 0
        self._num_chunks = 0

    def add(self, grad: Tensor, span: slice) -> None:
        product = self._product
        grad, inputs = grad.to(product.weight.dtype), product.inputs[span]
        if product.inputs.requires_grad:
            self._inputs.append(grad @ product.weight)
        if product.bias is not None:
            self._bias = self._bias + grad.sum(0, dtype=widest_float(grad))
        if not product.weight.requires_grad:
            return
        if self._weight is None:
            self._weight = grad.T @ inputs
        else:
            if grad.dtype.itemsize < 4 and self._num_chunks % _HALF_ADDITIONS == 0:
                self._earlier_weight = self._whole_weight().float()
                self._weight.zero_()
            self._weight.addmm_(grad.T, inputs)
        self._num_chunks += 1

    def pairs(self) -> list[tuple[Tensor, Any]]:
        """Return each tensor that is trained, and its gradient."""
        product = self._product
        pairs = [(product.inputs, torch.cat(self._inputs))] if self._inputs else []
        pairs += [] if self._weight is None else [(product.weight, self._whole_weight())]
        return pairs if product.bias is None else [*pairs, (product.bias, self._bias)]

    def _whole_weight(self) -> Tensor:
        assert self._weight is not None
        earlier = self._earlier_weight
        return self._weight if earlier is None else earlier.add_(self._weight)


class _KnownGradients(torch.autograd.Function):
    """A 0 whose gradients are ``found / unit``."""

    @staticmethod
    def forward(context: Any, unit: Any, found: Sequence[Tensor], *tensors: Tensor) -> Tensor:
        context.unit = unit
        context.save_for_backward(*found)
        return tensors[0].new_zeros((), dtype=widest_float(tensors[0]))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        # A copy of the weight's gradient would come at the peak of a step's memory.
        is_needed_again = torch._C._autograd._get_current_graph_task_keep_graph()
        times, factor = torch.mul if is_needed_again else Tensor.mul_, upstream / context.unit
        return None, None, *(times(gradient, factor) for gradient in context.saved_tensors)


def logprobs_in_chunks(pending: PendingLogits, targets: Targets, spec: LossSpec) -> ChunkResults:
    """Return each target's log-probability, and cross-entropies that are for the metrics alone.

    Backward keeps ``CHUNK_BYTES`` of the first logits, and computes any others again.
    """
    weight = pending.products[0].weight
    labels = targets.labels.long().to(weight.device, non_blocking=True)
    table = torch.zeros(4, len(labels), dtype=widest_float(weight), device=weight.device)
    kept: dict[int, Tensor] = {}
    room = CHUNK_BYTES if torch.is_grad_enabled() else 0
    with torch.no_grad(), torch.autocast(weight.device.type, enabled=False):
        for span in chunks(pending, len(labels)):
            raw = pending.raw(span)
            if (room := room - raw.nbytes) >= 0:
                kept[span.start] = raw
            logits, wanted = pending.transform(raw), labels[span]
            plain = tempered = logprobs_of(logits, wanted, spec)
            if spec.temperature != 1 or spec.vocabulary:
                plain = logprobs_of(logits, wanted, LossSpec())
            hits = logits.max(1).indices == wanted
            table[:, span] = torch.stack([*tempered, -plain[0], hits])
    values, entropies, cross_entropies, hits = table
    if len(labels):
        values = _LogprobGradients.apply(values, pending, labels, spec, kept, *_trained(pending))
    mean = cross_entropies.sum() / max(len(labels), 1)
    return ChunkResults([mean], cross_entropies, hits.bool(), entropies, values)


def _trained(pending: PendingLogits) -> Iterator[Tensor]:
    return (
        tensor for product in pending.products for tensor in product.tensors if tensor.requires_grad
    )


class _LogprobGradients(torch.autograd.Function):
    """Gives log-probabilities their gradient, a chunk at a time, once backward has reached them."""

    @staticmethod
    def forward(context: Any, values: Tensor, *arguments: Any) -> Tensor:
        context.arguments = arguments[:4]
        return values.clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        pending, labels, spec, kept = context.arguments
        temperature = spec.temperature
        gradients = [Gradients(product) for product in pending.products]
        with torch.autocast(labels.device.type, enabled=False):
            for span in chunks(pending, len(labels)):
                # The graph can outlive this pass, so it must not go on holding the logits.
                raw = kept.pop(span.start) if span.start in kept else pending.raw(span)
                grad_scales = upstream[span, None] / temperature
                with torch.enable_grad():
                    logits = pending.transform(raw.requires_grad_())
                    logits = logits[:, : spec.vocabulary] if spec.vocabulary else logits
                grad = log_softmax(logits, temperature).exp_().mul_(-grad_scales)
                grad = grad.scatter_add_(1, labels[span, None], grad_scales).to(logits.dtype)
                (grad,) = torch.autograd.grad(logits, raw, grad)
                for summed in gradients:
                    summed.add(grad, span)
        by_id = {
            id(tensor): gradient for summed in gradients for tensor, gradient in summed.pairs()
        }
        return None, None, None, None, None, *(by_id[id(tensor)] for tensor in _trained(pending))
