"""The matrices of an LM head or an embedding, inside whatever PEFT or FSDP has put around it."""

from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from composer_masking.patching import full_name, inherits

# These compute `F.linear(input, weight, bias)` and nothing else.
_LINEAR_FORWARDS = (
    "torch.nn.modules.linear.Linear.forward",
    "llmfoundry.models.layers.custom_embedding.SharedEmbedding.forward",
)
_TRAINABLE_TOKENS = "peft.tuners.trainable_tokens.layer.TrainableTokensLayer"


def linear_parts(head: nn.Module) -> dict[nn.Module, float]:
    """Return the layers whose outputs, each times its factor, add up to the head's. LoRA's has two.

    The result is empty for a head that is anything else.
    """
    factors: dict[nn.Module, float] = {}
    module: Any
    for module in head.modules():
        if inherits(module, "peft.tuners.lora.layer.LoraLayer"):
            is_scale_learnt = any(isinstance(scale, Tensor) for scale in module.scaling.values())
            if any(module.use_dora.values()) or is_scale_learnt:
                return {}
            for name, layer in module.lora_B.items():
                factors.update(dict.fromkeys(layer.modules(), module.scaling[name]))
    layers = [layer for layer in head.modules() if isinstance(layer, nn.Linear | nn.Embedding)]
    for module in head.modules():
        if inherits(module, _TRAINABLE_TOKENS):
            # It multiplies by itself, with some rows of its layer's weight replaced.
            is_plain = isinstance(module.base_layer, nn.Linear) and not factors
            return {module: 1.0} if is_plain else {}
    if not all(full_name(layer.forward) in _LINEAR_FORWARDS for layer in layers):
        return {}
    vocabulary = max((shape_of(layer)[0] for layer in layers), default=0)
    return {layer: factors.get(layer, 1.0) for layer in layers if shape_of(layer)[0] == vocabulary}


def shape_of(layer: Any) -> tuple[int, int]:
    """Return the shape of a layer's weight, even if FSDP has sharded that."""
    layer = getattr(layer, "base_layer", layer)
    weight = layer._parameters.get("weight")
    # PEFT gives a head that it has tied to a saved embedding the embedding's sizes, swapped.
    if type(weight) in (nn.Parameter, DTensor) and weight.ndim == 2:
        return weight.shape[0], weight.shape[1]
    if isinstance(layer, nn.Embedding):
        return layer.num_embeddings, layer.embedding_dim
    return layer.out_features, layer.in_features


def vocabulary_of(layer: nn.Module) -> int | None:
    """Return how many tokens an embedding or a head has, inside whatever PEFT has put around it."""
    layers = (each for each in layer.modules() if isinstance(each, nn.Linear | nn.Embedding))
    return max((shape_of(each)[0] for each in layers), default=None)


def weights_of(layer: Any) -> tuple[Tensor, Tensor | None]:
    """Return the weight and the bias with which one of the ``linear_parts`` has just run."""
    if not inherits(layer, _TRAINABLE_TOKENS):
        return layer.weight, getattr(layer, "bias", None)
    names = [] if layer.disable_adapters or layer.merged else layer.active_adapters
    return layer.get_merged_weights(names), layer.base_layer.bias
