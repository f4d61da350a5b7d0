"""The model's own head, run on a chunk of targets at a time once the model has returned.

Hooks take the head's inputs and weights, and hand the model one made-up logit in their place. The
loss depends on that logit, so DDP and FSDP still find the backward pass where they expect it.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from composer_masking.errors import MaskingError
from composer_masking.heads.base import (
    ChunkedPredictions,
    Head,
    LossSpec,
    ScoredLogits,
    TargetScores,
    find_logits,
)
from composer_masking.heads.products import (
    PendingLogits,
    Product,
    logprobs_in_chunks,
    score_in_chunks,
)
from composer_masking.heads.sparse import gathered_index, with_gathered_labels
from composer_masking.models.linear_parts import weights_of
from composer_masking.plan.layout import Microbatch, Targets


class ChunkedHead(Head):
    """Takes over the LM head's product, and computes it for a chunk of targets at a time."""

    passes_labels = False
    #: During a forward pass, the layers' products that the hooks have taken over.
    _products: list[Product] | None = None

    def with_labels(self, batch: Any, microbatch: Microbatch) -> Any:
        is_gathered = microbatch.gathered_positions is not None
        return with_gathered_labels(batch, microbatch) if is_gathered else batch

    @contextmanager
    def running(self, microbatch: Microbatch, device: torch.device) -> Iterator[None]:
        self._products, self._inputs = [], dict[nn.Module, Tensor]()
        self._parts = self._driver.head_parts  # A schedule may have changed LoRA's scale.
        for layer in () if self._handles else self._parts:
            self._handles += [
                layer.register_forward_pre_hook(self._take_inputs),
                # Ahead of FSDP's own, which shards the weight again.
                layer.register_forward_hook(self._take_weights, prepend=True),
            ]
        try:
            yield
        finally:
            self._products, self._inputs = None, {}
            if not self._keep_hooks:
                self.remove_hooks()

    def read(self, outputs: Any, microbatch: Microbatch, spec: LossSpec) -> ChunkedPredictions:
        targets, pending = microbatch.targets, self._pending(microbatch)
        distinct, spec, for_each_target = _without_repeats(targets, spec)
        scored = pending.at(distinct.positions)
        anchor = 0 * find_logits(outputs).flatten()[0].float()
        in_chunks = logprobs_in_chunks if spec.own_coefficient is None else score_in_chunks
        means, *results = in_chunks(scored, distinct, spec)
        cross_entropies, hits, entropies, logprobs = map(for_each_target, results)

        def make_logits() -> Tensor:
            if microbatch.gathered_positions is None:
                return pending.compute(slice(None)).unflatten(0, targets.output_shape).clone()
            logits = pending.at(gathered_index(microbatch)).compute(slice(None))
            return F.pad(logits, (0, 0, 0, targets.offset))[None]

        means = [anchor + mean for mean in means]
        scores = TargetScores(microbatch, cross_entropies, hits)
        return ChunkedPredictions(means, scores, entropies, anchor + logprobs, make_logits)

    def scored_logits(self, outputs: Any, microbatch: Microbatch) -> ScoredLogits:
        pending, positions = self._pending(microbatch), microbatch.targets.positions
        return lambda index: pending.at(positions[index]).compute(slice(None))

    def _pending(self, microbatch: Microbatch) -> PendingLogits:
        products = self._products or []
        sizes = {len(product.inputs) for product in products}
        if sizes != {torch.Size(microbatch.targets.output_shape).numel()}:
            raise MaskingError(
                "the model did not compute its logits with its output embedding",
                "turn sparse_logits off",
            )
        return PendingLogits(products, self._driver.logit_transform)

    @torch.compiler.disable
    def _take_inputs(self, layer: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
        # A tied MPT also calls this module with token ids, for the input lookup.
        if self._products is None or not args[0].is_floating_point():
            return None
        self._inputs[layer] = args[0]
        return args[0].detach()[:, :0], *args[1:]

    @torch.compiler.disable
    def _take_weights(self, layer: Any, args: tuple[Any, ...], nothing: Tensor) -> Tensor | None:
        if self._products is None or layer not in self._inputs:
            return None
        # The layer has run on no positions, which shows the type that it computes in.
        (weight, bias), dtype = weights_of(layer), nothing.dtype
        if layer not in self.weight_copies or self.weight_copies[layer].dtype != dtype:
            # FSDP frees the weight, and the optimizer may change it before the logits are read.
            is_fleeting = self._is_sharded or (weight.requires_grad and self._is_read_late)
            self.weight_copies[layer] = weight.detach().to(dtype, copy=is_fleeting)
        inputs, factor = self._inputs.pop(layer).flatten(0, -2), self._parts[layer]
        if factor != 1:
            inputs, bias = inputs * factor, None if bias is None else bias * factor
        anchor, inputs, weight, bias = _DetachHead.apply(
            self.weight_copies[layer], inputs, weight, bias
        )
        self._products.append(Product(inputs, weight, bias))
        return anchor


def _without_repeats(
    targets: Targets, spec: LossSpec
) -> tuple[Targets, LossSpec, Callable[[Tensor], Tensor]]:
    """Merge the targets of one position and label, as examples with a common prefix have them.

    Return those that remain, the spec for them, and what gives each target its result back.
    """
    pairs, which = ((targets.positions << 32) + targets.labels).unique(return_inverse=True)
    if len(pairs) == len(targets):
        return targets, spec, lambda values: values
    chosen = torch.empty_like(pairs).scatter_(0, which, torch.arange(len(targets)))
    distinct = replace(targets[chosen], weights=which.bincount(targets.weights))
    if (loss := spec.teacher_loss) is not None:
        spec = replace(spec, teacher_loss=lambda logits, index: loss(logits, chosen[index]))
    return distinct, spec, lambda values: values[which.to(values.device, non_blocking=True)]


class _DetachHead(torch.autograd.Function):
    """A made-up logit, and stand-ins for a layer's inputs, weight and bias, as one node.

    No gradient reaches the real ones until the logit's has, and with it every hook of FSDP's.
    """

    @staticmethod
    def forward(context: Any, copy: Tensor, *real: Any) -> tuple[Any, ...]:
        inputs, _, bias = real
        bias = None if bias is None else bias.to(copy.dtype, copy=True)
        stand_ins = inputs.detach().to(copy.dtype), copy.detach(), bias
        pairs = zip(stand_ins, context.needs_input_grad[1:], strict=True)
        context.mark_non_differentiable(
            *(tensor for tensor, is_trained in pairs if tensor is not None and not is_trained)
        )
        context.set_materialize_grads(False)
        context.forms = [
            None if tensor is None else (tensor.shape, tensor.dtype) for tensor in real
        ]
        context.device = copy.device
        return copy.new_zeros(1, 1, 1), *stand_ins

    @staticmethod
    def backward(context: Any, _: Tensor, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        # A microbatch without targets sends none, but the other ranks wait for every gradient.
        results = [
            torch.zeros(form[0], dtype=form[1], device=context.device)
            if gradient is None and is_trained
            else gradient
            for gradient, form, is_trained in zip(
                gradients, context.forms, context.needs_input_grad[1:], strict=True
            )
        ]
        return None, *results
