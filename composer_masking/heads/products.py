"""The head's product, its losses and their gradient, a chunk of targets at a time."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from composer_masking.adapters.output_layer import Finish
from composer_masking.heads.base import LossRecipe
from composer_masking.plan.microbatch import Targets
from composer_masking.reductions import widest_float

# The most that a chunk's logits take, in float32 or wider. A cross-entropy holds two such tensors.
CHUNK_BYTES = 2**27
# glibc maps each block above 32 MiB afresh, and its page faults cost more than a few more chunks.
# Fewer targets than these would slow the products down.
_CPU_CHUNK_BYTES, _CPU_CHUNK_TARGETS = 2**24, 128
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
    products: Sequence[Product]
    finish: Finish

    def at(self, positions: Tensor) -> "PendingLogits":
        index = positions.to(self.products[0].inputs.device, non_blocking=True)
        chosen = [
            replace(each, inputs=each.inputs.index_select(0, index)) for each in self.products
        ]
        return replace(self, products=chosen)

    def unfinished(self, span: slice) -> Tensor:
        first, *rest = (
            F.linear(each.inputs[span], each.weight, each.bias) for each in self.products
        )
        return sum(rest, start=first).to(first.dtype)

    def compute(self, span: slice) -> Tensor:
        return self.finish(self.unfinished(span))


@dataclass(frozen=True)
class ChunkResults:
    cross_entropies: Tensor
    hits: Tensor
    #: The weighted means of the cross-entropy, then of each comparison. They are trained together:
    #: only the sum that the recipe gives has the right gradient.
    means: list[Tensor]


def chunks(pending: PendingLogits, count: int, copies: int = 1) -> list[slice]:
    """Spans of the targets, each small enough to hold this many copies of its logits."""
    weight = pending.products[0].weight
    target_bytes = len(weight) * widest_float(weight).itemsize
    size = max(CHUNK_BYTES // (target_bytes * copies), 1)
    if weight.device.type == "cpu":
        size = min(size, max(_CPU_CHUNK_BYTES // target_bytes, _CPU_CHUNK_TARGETS))
    return [slice(start, start + size) for start in range(0, count, size)]


def score_in_chunks(pending: PendingLogits, targets: Targets, recipe: LossRecipe) -> ChunkResults:
    """``pending`` has one position per target. Each chunk's gradient is taken at once."""
    weight, count = pending.products[0].weight, len(targets)
    dtype, device = widest_float(weight), weight.device
    labels = targets.labels.long().to(device, non_blocking=True)[:, None]
    shares = (targets.weights / targets.weights.sum()).to(dtype).to(device, non_blocking=True)
    values = torch.zeros(1 + len(recipe.comparisons), count, dtype=dtype, device=device)
    hits = torch.zeros(count, dtype=torch.bool, device=device)
    gradients = [Gradients(each) for each in pending.products]
    trains = any(each.requires_grad for product in pending.products for each in product.tensors)
    trains &= torch.is_grad_enabled()
    own_coefficient = recipe.own_coefficient or 0.0

    def score(span: slice) -> None:
        raw, pull = pending.unfinished(span), shares[span] * recipe.gradient_scale
        with torch.set_grad_enabled(trains):
            logits = pending.finish(raw.requires_grad_(trains))
            compared = [each.losses(logits, span) for each in recipe.comparisons]
        log_shares = logits.log_softmax(1, dtype=dtype)
        values[:, span] = torch.stack([-log_shares.gather(1, labels[span])[:, 0], *compared])
        hits[span] = logits.max(1).indices == labels[span, 0]
        if trains:
            slope = log_shares.exp_().scatter_add_(1, labels[span], -torch.ones_like(pull)[:, None])
            slopes = [slope.mul_(own_coefficient * pull[:, None]).to(logits.dtype)]
            slopes += [each.coefficient * pull for each in recipe.comparisons]
            (slope,) = torch.autograd.grad([logits, *compared], raw, slopes)
            for each in gradients:
                each.add(slope, span)

    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        # A comparison holds several times as many tensors.
        for span in chunks(pending, count, len(values)):
            score(span)
    means = (values * shares).sum(1)
    if trains and count:
        pairs = [pair for each in gradients for pair in each.pairs()]
        coefficients = own_coefficient + sum(each.coefficient for each in recipe.comparisons)
        tensors, found = zip(*pairs, strict=True)
        means = means + _KnownGradients.apply(recipe.gradient_scale * coefficients, found, *tensors)
    return ChunkResults(values[0], hits, list(means))


class Gradients:
    """Those of one product, summed over the chunks."""

    def __init__(self, product: Product) -> None:
        self._product = product
        self._inputs: list[Tensor] = []
        self._weight: Tensor | None = None
        self._earlier_weight: Tensor | None = None
        self._bias: Tensor | int = 0
        self._num_chunks = 0

    def add(self, slope: Tensor, span: slice) -> None:
        product = self._product
        slope, inputs = slope.to(product.weight.dtype), product.inputs[span]
        if product.inputs.requires_grad:
            self._inputs.append(slope @ product.weight)
        if product.bias is not None:
            self._bias = self._bias + slope.sum(0, dtype=widest_float(slope))
        if not product.weight.requires_grad:
            return
        if self._weight is None:
            self._weight = slope.T @ inputs
        else:
            if slope.dtype.itemsize < 4 and self._num_chunks % _HALF_ADDITIONS == 0:
                self._earlier_weight = self._whole_weight().float()
                self._weight.zero_()
            self._weight.addmm_(slope.T, inputs)
        self._num_chunks += 1

    def pairs(self) -> list[tuple[Tensor, Any]]:
        """Each tensor that is trained, and its gradient."""
        product = self._product
        found = [(product.inputs, torch.cat(self._inputs))] if self._inputs else []
        found += [] if self._weight is None else [(product.weight, self._whole_weight())]
        return found if product.bias is None else [*found, (product.bias, self._bias)]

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
        return None, None, *(each * (upstream / context.unit) for each in context.saved_tensors)
