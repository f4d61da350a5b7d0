"""A model's LM head taken apart, so that its logits can be computed a few at a time."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from composer_masking.adapters.pinned import full_name, inherits

# These compute `F.linear(input, weight, bias)` and nothing else.
_LINEAR_FORWARDS = (
    "torch.nn.modules.linear.Linear.forward",
    "llmfoundry.models.layers.custom_embedding.SharedEmbedding.forward",
)


@dataclass(frozen=True)
class Finish:
    """What a model does to its head's output, in this order."""

    bias: Tensor | None = None
    scale: float | None = None
    cap: float | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        logits = logits if self.bias is None else logits + self.bias
        logits = logits if self.scale is None else logits * self.scale
        return logits if self.cap is None else self.cap * torch.tanh(logits / self.cap)


def linear_parts(head: nn.Module) -> dict[nn.Module, float]:
    """The layers whose outputs, each times its factor, add up to the head's. LoRA's has two.

    The result is empty for a head that is anything else.
    """
    factors: dict[nn.Module, float] = {}
    module: Any
    for module in head.modules():
        if inherits(module, "peft.tuners.lora.layer.LoraLayer"):
            is_scale_learnt = any(isinstance(each, Tensor) for each in module.scaling.values())
            if any(module.use_dora.values()) or is_scale_learnt:
                return {}
            for name, layer in module.lora_B.items():
                factors.update(dict.fromkeys(layer.modules(), module.scaling[name]))
    layers = [each for each in head.modules() if isinstance(each, nn.Linear | nn.Embedding)]
    if not all(full_name(each.forward) in _LINEAR_FORWARDS for each in layers):
        return {}
    vocabulary = max((shape_of(each)[0] for each in layers), default=0)
    return {each: factors.get(each, 1.0) for each in layers if shape_of(each)[0] == vocabulary}


def shape_of(layer: Any) -> tuple[int, int]:
    """Its weight's, which FSDP may have sharded."""
    if isinstance(layer, nn.Embedding):
        return layer.num_embeddings, layer.embedding_dim
    return layer.out_features, layer.in_features
