"""Each target's log-probability, for a loss whose slope is known only once all of them are."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from composer_masking.heads import products
from composer_masking.heads.base import Logprobs, LossRecipe, log_shares
from composer_masking.heads.products import ChunkResults, Gradients, PendingLogits, chunks
from composer_masking.plan.microbatch import Targets
from composer_masking.reductions import widest_float


def logprobs_in_chunks(
    pending: PendingLogits, targets: Targets, recipe: LossRecipe
) -> tuple[Logprobs, ChunkResults]:
    """The results are for the metrics alone.

    Backward keeps ``CHUNK_BYTES`` of the first logits, and computes any others again.
    """
    weight, temperature = pending.products[0].weight, recipe.temperature
    labels = targets.labels.long().to(weight.device, non_blocking=True)
    found = torch.zeros(4, len(labels), dtype=widest_float(weight), device=weight.device)
    kept: dict[int, Tensor] = {}
    room = products.CHUNK_BYTES if torch.is_grad_enabled() else 0
    with torch.no_grad(), torch.autocast(weight.device.type, enabled=False):
        for span in chunks(pending, len(labels)):
            raw = pending.unfinished(span)
            if (room := room - raw.nbytes) >= 0:
                kept[span.start] = raw
            logits, wanted = pending.finish(raw), labels[span]
            plain = tempered = Logprobs.of(logits, wanted, recipe)
            if temperature != 1:
                plain = Logprobs.of(logits, wanted, LossRecipe())
            hits = logits.max(1).indices == wanted
            found[:, span] = torch.stack([tempered.values, tempered.entropies, -plain.values, hits])
    values, entropies, cross_entropies, hits = found
    if len(labels):
        values = _Deferred.apply(values, pending, labels, temperature, kept, *_trained(pending))
    mean = cross_entropies.sum() / max(len(labels), 1)
    return Logprobs(values, entropies), ChunkResults(cross_entropies, hits.bool(), [mean])


def _trained(pending: PendingLogits) -> Iterator[Tensor]:
    return (each for product in pending.products for each in product.tensors if each.requires_grad)


class _Deferred(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: Tensor, *arguments: Any) -> Tensor:
        context.arguments = arguments[:4]
        return values.clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        pending, labels, temperature, kept = context.arguments
        gradients = [Gradients(product) for product in pending.products]
        with torch.autocast(labels.device.type, enabled=False):
            for span in chunks(pending, len(labels)):
                # The graph can outlive this pass, so it must not go on holding the logits.
                raw = kept.pop(span.start) if span.start in kept else pending.unfinished(span)
                pull = upstream[span, None] / temperature
                with torch.enable_grad():
                    logits = pending.finish(raw.requires_grad_())
                slope = log_shares(logits, temperature).exp_().mul_(-pull)
                slope = slope.scatter_add_(1, labels[span, None], pull).to(logits.dtype)
                (slope,) = torch.autograd.grad(logits, raw, slope)
                for each in gradients:
                    each.add(slope, span)
        found = {id(tensor): gradient for each in gradients for tensor, gradient in each.pairs()}
        return None, None, None, None, None, *(found[id(each)] for each in _trained(pending))
