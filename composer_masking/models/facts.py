"""What can be read from a Hugging Face model without running it."""

import inspect
import sys
from collections.abc import Iterator, Mapping
from dataclasses import fields
from functools import cache, cached_property
from itertools import compress
from typing import Any

import torch
from torch import Tensor, nn

from composer_masking.config import IGNORE_INDEX
from composer_masking.models.modifications import (
    Modification,
    find_modifications,
    has_patched_cross_entropy,
    is_stock,
    own_convolutions,
)
from composer_masking.models.records import family_of, text_config_of, usual_classes
from composer_masking.patching import full_name, home_of, inherits

# Where a mixture of experts keeps the coefficient of the `aux_loss` that it adds to its loss.
_ROUTER_COEFFICIENTS = ("router_aux_loss_coef", "aux_loss_coef", "moe_loss_weight")
_SCALED_BY_POSITION = ("llama_4_scaling_beta", "attn_temperature_tuning")
_TESTED_CODE = ("transformers.models.", "llmfoundry.")
# LoRA treats each position alone whatever these say. Any other option must be at its default.
_KNOWN_LORA_OPTIONS = frozenset(
    """
    task_type peft_type auto_mapping peft_version base_model_name_or_path revision inference_mode
    r lora_alpha lora_dropout rank_pattern alpha_pattern use_rslora use_dora bias lora_bias
    target_modules exclude_modules target_parameters layers_to_transform layers_pattern
    fan_in_fan_out modules_to_save trainable_token_indices ensure_weight_tying layer_replication
    init_lora_weights loftq_config eva_config corda_config lora_ga_config runtime_config
    """.split()
)
# A `forward` with **kwargs hands these on to layers that read them.
_PASSED_ON = (
    *("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"),
    *("seq_idx", "is_causal", "adapter_names"),
)


class ModelFacts:
    """What can be read from a Hugging Face model, which is ``module``."""

    def __init__(self, module: Any) -> None:
        self.module = module
        #: That of its language model, if it is multimodal.
        self.config = text_config_of(module.config)
        # FSDP2 swaps a module's class for a subclass of its own.
        self.cls = next(
            base for base in type(module).__mro__ if not base.__module__.startswith("torch.")
        )
        self.name = self.cls.__name__
        self.family = family_of(module.config, self.name)
        self.forward_args = _forward_args(module)
        # A classifier built on an encoder alone keeps the config of its encoder-decoder.
        self.has_decoder = (
            self.config.is_encoder_decoder and "decoder_input_ids" in self.forward_args
        )

    @classmethod
    def inside(cls, model: nn.Module) -> "ModelFacts | None":
        """Return the facts of the outermost Hugging Face model in a module, or None."""
        for module in model.modules():
            if inherits(module, "transformers.modeling_utils.PreTrainedModel"):
                return cls(module)
        return None

    @property
    def layer_config(self) -> Any:
        """A config with one layer's sizes. Where layers differ, the model's own has none."""
        differ = getattr(self.config, "is_heterogeneous", False)
        return self.config.per_layer_config[0] if differ else self.config

    @property
    def has_tested_forward(self) -> bool:
        # Remote code and fused kernels keep a model's name, but not its behaviour.
        forward = self.module.forward
        return full_name(forward).startswith(_TESTED_CODE) and is_stock(forward)

    @property
    def has_own_loss_function(self) -> bool:
        if getattr(self.module, "_loss_function", None) is not None:
            return True
        listed = getattr(sys.modules.get("transformers.loss.loss_utils"), "LOSS_MAPPING", {})
        return not is_stock(listed.get(getattr(self.module, "loss_type", None) or "ForCausalLM"))

    @property
    def is_patched(self) -> bool:
        """Whether code that was not tested computes the loss."""
        return (
            not self.has_tested_forward or self.has_own_loss_function or has_patched_cross_entropy()
        )

    @property
    def has_ligers_loss(self) -> bool:
        functions = (self.module.forward, nn.functional.cross_entropy)
        return any(home_of(function).startswith("liger_kernel.") for function in functions)

    @property
    def pinned_shift(self) -> bool | None:
        """Whether its loss shifts the labels, if a test pins that."""
        is_tested = full_name(self.cls).startswith(_TESTED_CODE) and self.has_tested_forward
        classes = usual_classes(self.module.config.model_type, shifts=self.family.shifts)
        is_tested &= (
            self.family.is_pinned and self.name in classes and not self.has_own_loss_function
        )
        return self.family.shifts if is_tested else None

    @property
    def home(self) -> Any:
        """The Python module that defines it."""
        return sys.modules[self.cls.__module__]

    @cached_property
    def towers(self) -> list[nn.Module]:
        """The parts of a multimodal model that a batch of text does not run."""
        if self.config is self.module.config:
            return []
        modules = dict(self.module.named_modules())
        is_text = (getattr(each, "config", None) is self.config for each in modules.values())
        name = next(compress(modules, is_text), "")
        holders = [
            modules[".".join(name.split(".")[:depth])] for depth in range(name.count(".") + 1)
        ]
        on_the_way = {*holders, modules[name], self.module.get_output_embeddings()}
        parts = (part for holder in holders for part in holder.children())
        return [part for part in parts if name and not on_the_way.intersection(part.modules())]

    def forget_modules(self) -> None:
        """Have what was found among the modules be looked for again, as they have changed."""
        for name in ("towers", "mixers", "num_attention_layers"):
            vars(self).pop(name, None)

    def text_modules(self) -> dict[str, nn.Module]:
        """Return by name every module but those of the ``towers``."""
        in_towers = {module for tower in self.towers for module in tower.modules()}
        return {name: each for name, each in self.module.named_modules() if each not in in_towers}

    @cached_property
    def mixers(self) -> list[nn.Module]:
        """A hybrid's layers that mix tokens by a convolution, and perhaps by a scan after it."""
        return list(filter(own_convolutions, self.text_modules().values()))

    @cached_property
    def num_attention_layers(self) -> int:
        if not self.mixers:
            return self.config.num_hidden_layers * hasattr(self.config, "num_attention_heads")
        return sum("is_causal" in vars(module) for module in self.text_modules().values())

    @property
    def attention_shape(self) -> tuple[int, int, int]:
        """The numbers of a layer's query heads and key heads, and the size of a head."""
        config = self.layer_config
        heads = getattr(config, "num_attention_heads", 1)
        size = getattr(config, "head_dim", None) or self.hidden_size // heads
        return heads, getattr(config, "num_key_value_heads", None) or heads, size

    @property
    def hidden_size(self) -> int:
        return getattr(self.layer_config, "hidden_size", None) or self.layer_config.d_model

    @property
    def has_relative_positions(self) -> bool:
        """Whether only distances matter, as with RoPE and no scale that grows with the position."""
        settings = {**vars(self.config), **(getattr(self.config, "rope_parameters", None) or {})}
        has_rope = bool(settings.keys() & {"rope_theta", "rope_parameters", "rotary_emb_base"})
        is_scaled = any(settings.get(name) for name in _SCALED_BY_POSITION)
        return has_rope and self.family.has_relative_positions and not is_scaled

    @property
    def ignores_left_padding(self) -> bool:
        """Whether padding leaves no trace. A mixer only zeroes its inputs, before any bias."""
        parts = (part for mixer in self.mixers for part in mixer.modules())
        return not any(isinstance(part, nn.Linear) and part.bias is not None for part in parts)

    @property
    def router_coefficient(self) -> tuple[Any, str] | None:
        """The object and the name of what the model multiplies its router loss by."""
        owners = [self.module, *[self.config] * hasattr(self.home, "load_balancing_loss_func")]
        places = ((owner, name) for owner in owners for name in _ROUTER_COEFFICIENTS)
        return next((place for place in places if hasattr(*place)), None)

    @property
    def has_the_usual_router_loss(self) -> bool:
        """Whether its router loss is on, and is the one that `engine/router.py` can add up."""
        function = getattr(self.home, "load_balancing_loss_func", None)
        is_on = self.has_router_loss and self.router_coefficient and self.returns_a_mapping
        return bool(is_on and self.has_tested_forward and _balances_as_usual(function))

    @property
    def uses_megablocks(self) -> bool:
        ffn_config = getattr(self.config, "ffn_config", None)
        ffn_type = ffn_config.get("ffn_type") if isinstance(ffn_config, Mapping) else None
        return ffn_type in ("mb_moe", "mb_dmoe")

    @property
    def has_router_loss(self) -> bool:
        if not getattr(self.config, "output_router_logits", False):
            return self.uses_megablocks
        # Some of Transformers' decoders, such as Llama 4, have the setting and no such loss.
        is_known = full_name(self.cls).startswith("transformers.") and not self.has_decoder
        has_experts = getattr(self.config, "num_local_experts", None) != 0
        return not is_known or (has_experts and self.router_coefficient is not None)

    @property
    def uses_flash_attention(self) -> bool:
        return "flash" in str(getattr(self.config, "_attn_implementation", None))

    @property
    def holds_scores(self) -> bool:
        """Whether its own attention keeps a score for each pair of positions until backward."""
        return getattr(self.config, "_attn_implementation", None) == "eager"

    @property
    def returns_a_mapping(self) -> bool:
        return self.module.config.return_dict and not getattr(self.config, "torchscript", False)

    def decoder_inputs(self, labels: Tensor) -> Tensor | None:
        """Return what a seq2seq model would derive from these labels; None if it does not say."""
        if hasattr(self.module, "prepare_decoder_input_ids_from_labels"):
            return self.module.prepare_decoder_input_ids_from_labels(labels=labels)
        start = getattr(self.config, "decoder_start_token_id", None)
        pad = getattr(self.config, "pad_token_id", None)
        if start is None or pad is None:
            return None
        inputs = torch.cat([torch.full_like(labels[:, :1], start), labels[:, :-1]], dim=1)
        return inputs.masked_fill(inputs == IGNORE_INDEX, pad)

    def untested_parts(self, holder: nn.Module) -> Iterator[str]:
        """Yield why no test shows that this model, inside ``holder``, can skip anything."""
        if self.family.trimming is None:
            yield f"model type {self.module.config.model_type!r} is not among those tested"
        if not self.has_tested_forward:
            yield f"{self.name}.forward is not the one that was tested"
        # Prompt and prefix tuning add positions of their own, and ignore `position_ids`.
        for module in holder.modules():
            for adapter in getattr(module, "peft_config", {}).values():
                if adapter.peft_type != "LORA":
                    yield f"the adapter is not LoRA, but has a {type(adapter).__name__}"
                    continue
                defaults = {option.name: option.default for option in fields(adapter)}
                for name in sorted(defaults.keys() - _KNOWN_LORA_OPTIONS):
                    is_off = getattr(adapter, name) in (defaults[name], None, {}, [])
                    yield from [] if is_off else [f"LoRA's {name} is not among the options tested"]

    def modifications(self) -> Iterator[Modification]:
        if self.has_own_loss_function:
            yield Modification("the model has a loss_function of its own", False)
        yield from find_modifications(self.module, self.cls, self.text_modules(), self.config)

    @property
    def rope_threshold(self) -> tuple[str, int] | None:
        """A kind of RoPE that rescales all positions once a batch is wider than this."""
        kind, config = self._rope_kind, self.config
        if kind not in ("dynamic", "longrope"):
            return None
        names = ["original_max_position_embeddings"] if kind == "longrope" else []
        rope = getattr(config, "rope_parameters", None) or {}
        limits = (
            rope.get(name) or getattr(config, name, None)
            for name in [*names, "max_position_embeddings", "max_seq_len"]
        )
        return kind, next(filter(None, limits), 0)

    def readers_of_padding(self, *, shifts: bool) -> Iterator[str]:
        """Yield whatever makes a target's result depend on columns that trimming would drop."""
        # Of the tested types, those with segment embeddings are encoders unless told otherwise.
        is_decoder = getattr(self.config, "is_decoder", False)
        is_an_encoder = hasattr(self.config, "type_vocab_size") and not is_decoder
        if shifts and (is_an_encoder or self._attends_both_ways):
            yield f"{self.name} attends in both directions"
        if self._rope_kind == "xpos":
            yield "xpos RoPE changes with the width of the batch"

    def is_within_rope(self, width: int) -> bool:
        """Return whether a batch with this many positions to a row has RoPE's usual frequencies."""
        if (rope := self.rope_threshold) is None:
            return True
        # Dynamic RoPE stays as a wider batch has left it, until one is narrower than its limit.
        lengths = (vars(each).get("max_seq_len_cached", 0) for each in self.module.modules())
        return width < rope[1] or (
            width == rope[1] and (rope[0] != "dynamic" or max(lengths) <= width)
        )

    @property
    def _attends_both_ways(self) -> bool:
        # Gemma 4's "vision" concerns only the tokens of images.
        return (
            getattr(self.config, "is_causal", None) is False
            or getattr(self.config, "use_bidirectional_attention", None) in (True, "all")
            or any(
                vars(module).get("is_causal") is False
                and not vars(module).get("is_cross_attention")
                for module in self.text_modules().values()
            )
        )

    @property
    def stop_tokens(self) -> set[int]:
        """The tokens at which the model's own ``generate`` stops."""
        stops = self.module.generation_config.eos_token_id
        return {*stops} if isinstance(stops, list | tuple) else {stops} - {None}

    @property
    def max_position(self) -> int | None:
        """How many positions it has an embedding for, if it looks them up in a table."""
        if not self.family.has_position_table:
            return None
        config = self.config
        size = getattr(config, "max_position_embeddings", None) or config.max_seq_len
        # RoBERTa numbers its positions from after the padding's id.
        return size - (config.pad_token_id + 1 if "roberta" in config.model_type else 0)

    @cached_property
    def takes_any_keyword(self) -> bool:
        parameters = inspect.signature(self.module.forward).parameters.values()
        return any(each.kind is inspect.Parameter.VAR_KEYWORD for each in parameters)

    def keywords_passed_on(self) -> set[str]:
        """Return the names that ``forward`` does not list, and that some layer reads."""
        if not self.takes_any_keyword:
            return set()
        declared = getattr(sys.modules["transformers.utils.generic"], "TransformersKwargs", None)
        names = {*_PASSED_ON, *getattr(declared, "__annotations__", ())}
        for cls in {type(module) for module in self.module.modules()}:
            parameters = inspect.signature(cls.forward).parameters.items()
            names |= {name for name, each in parameters if each.default is not each.empty}
        # Only the model's own loss reads this, which a step weighs by itself.
        return names - {"num_items_in_batch"}

    @property
    def _rope_kind(self) -> str | None:
        """The kind of its RoPE, if that changes with the width of the batch."""
        rope = getattr(self.config, "rope_scaling", None) or {}
        attention = getattr(self.config, "attn_config", None)
        if isinstance(attention, Mapping) and attention.get("rope"):
            rope = attention.get(f"rope_{attention.get('rope_impl')}_config") or {}
        # Transformers 5 may hold one such mapping for each type of layer.
        ropes = [each for each in rope.values() if isinstance(each, Mapping)] or [rope]
        kinds = (each.get("rope_type", each.get("type")) for each in ropes)
        return next((kind for kind in kinds if kind in ("dynamic", "longrope", "xpos")), None)


@cache
def _balances_as_usual(function: Any) -> bool:
    """Return whether a function gives ``E · Σ f · P`` over the real tokens of all layers."""
    if home_of(function).startswith("composer_masking."):  # A step has already put ours in.
        return True
    names = ["gate_logits", "num_experts", "top_k", "attention_mask"]
    if function is None or list(inspect.signature(function).parameters) != names:
        return False
    with torch.autocast("cpu", enabled=False):
        logits = 3 * torch.randn(2, 6, 5, generator=torch.Generator().manual_seed(0), device="cpu")
        shares = logits[:, :4].flatten(0, 1).softmax(1)
        chosen = shares.topk(2).indices.flatten().bincount(minlength=5) / len(shares)
        mask = torch.tensor([[1, 1, 1], [1, 0, 0]], device="cpu")
        return bool(function(tuple(logits), 5, 2, mask).isclose(5 * chosen @ shares.mean(0)))


def _forward_args(module: nn.Module) -> frozenset[str]:
    """Return the names that ``forward`` takes, or passes on to a base class through **kwargs."""
    names: set[str] = set()
    inherited = (vars(cls)["forward"] for cls in type(module).__mro__ if "forward" in vars(cls))
    for forward in (module.forward, *inherited):
        kinds = {name: p.kind for name, p in inspect.signature(forward).parameters.items()}
        names |= {name for name, kind in kinds.items() if not kind.name.startswith("VAR_")}
        if inspect.Parameter.VAR_KEYWORD not in kinds.values():
            break
    return frozenset(names - {"self"})
