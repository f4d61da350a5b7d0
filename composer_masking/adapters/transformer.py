"""A Hugging Face model, whichever ComposerModel holds it."""

import inspect
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from composer_masking.adapters.modifications import (
    Modification,
    find_modifications,
    has_patched_cross_entropy,
    is_stock,
)
from composer_masking.adapters.output_layer import Finish
from composer_masking.adapters.pinned import (
    LOSS_SHIFTS,
    ROUTER_COEFFICIENTS,
    TRIMS_BOTH_SIDES,
    TRIMS_ON_THE_RIGHT,
    full_name,
    inherits,
)
from composer_masking.masks import IGNORE_INDEX

_TESTED_CODE = ("transformers.models.", "llmfoundry.")


class Transformer:
    def __init__(self, module: Any) -> None:
        self.module = module
        self.config = module.config
        # FSDP2 swaps a module's class for a subclass of its own.
        self.cls = next(
            each for each in type(module).__mro__ if not each.__module__.startswith("torch.")
        )
        self.name = self.cls.__name__
        # A classifier built on an encoder alone keeps the config of its encoder-decoder.
        self.has_decoder = self.config.is_encoder_decoder and self.accepts("decoder_input_ids")

    @classmethod
    def inside(cls, model: nn.Module) -> "Transformer | None":
        """The first match lies inside any FSDP or LoRA wrapper, and outside the bare backbone."""
        for module in model.modules():
            if inherits(module, "transformers.modeling_utils.PreTrainedModel"):
                return cls(module)
        return None

    def accepts(self, argument: str) -> bool:
        return argument in inspect.signature(self.module.forward).parameters

    @property
    def has_tested_forward(self) -> bool:
        """Remote code and fused kernels keep a model's name, but not its behaviour."""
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
    def pinned_shift(self) -> bool | None:
        """Whether its loss shifts the labels, if a test pins that."""
        is_tested = full_name(self.cls).startswith(_TESTED_CODE) and self.has_tested_forward
        return LOSS_SHIFTS.get(self.name) if is_tested and not self.has_own_loss_function else None

    @property
    def router_coefficient_name(self) -> str | None:
        return next((name for name in ROUTER_COEFFICIENTS if hasattr(self.module, name)), None)

    @property
    def uses_megablocks(self) -> bool:
        ffn_config = getattr(self.config, "ffn_config", None)
        ffn_type = ffn_config.get("ffn_type") if isinstance(ffn_config, Mapping) else None
        return ffn_type in ("mb_moe", "mb_dmoe")

    @property
    def has_router_loss(self) -> bool:
        return bool(getattr(self.config, "output_router_logits", False)) or self.uses_megablocks

    @property
    def uses_flash_attention(self) -> bool:
        return getattr(self.config, "_attn_implementation", None) == "flash_attention_2"

    @property
    def trims_left(self) -> bool:
        return self.config.model_type in TRIMS_BOTH_SIDES

    @property
    def finish(self) -> Finish:
        """For the tested types."""
        model_type, module, config = self.config.model_type, self.module, self.config
        if model_type in ("gemma2", "gemma3_text"):
            return Finish(cap=config.final_logit_softcapping)
        if model_type == "granite":
            return Finish(scale=1 / config.logits_scaling)
        # BART and its kin have the first, Cohere the second, and llm-foundry's MPT the last two.
        names = ("final_logits_bias", "logit_scale", "final_logit_softcapping")
        return Finish(*(getattr(module, name, None) for name in names))

    def decoder_inputs(self, labels: Tensor) -> Tensor | None:
        """What a seq2seq model would derive from these labels; None if it does not say."""
        if hasattr(self.module, "prepare_decoder_input_ids_from_labels"):
            return self.module.prepare_decoder_input_ids_from_labels(labels=labels)
        start = getattr(self.config, "decoder_start_token_id", None)
        pad = getattr(self.config, "pad_token_id", None)
        if start is None or pad is None:
            return None
        inputs = torch.cat([torch.full_like(labels[:, :1], start), labels[:, :-1]], dim=1)
        return inputs.masked_fill(inputs == IGNORE_INDEX, pad)

    def untested_parts(self, holder: nn.Module) -> Iterator[str]:
        """Why no test shows that this model, inside ``holder``, can skip anything."""
        model_type = self.config.model_type
        if model_type not in TRIMS_BOTH_SIDES | TRIMS_ON_THE_RIGHT:
            yield f"model type {model_type!r} is not among those tested"
        if not self.has_tested_forward:
            yield f"{self.name}.forward is not the one that was tested"
        # Prompt and prefix tuning add positions of their own, and ignore `position_ids`.
        for module in holder.modules():
            for adapter in getattr(module, "peft_config", {}).values():
                if adapter.peft_type != "LORA":
                    yield f"the adapter is not LoRA, but has a {type(adapter).__name__}"

    def modifications(self) -> Iterator[Modification]:
        if self.has_own_loss_function:
            yield Modification("the model has a loss_function of its own", False)
        yield from find_modifications(self.module, self.cls)

    @property
    def rope_threshold(self) -> tuple[str, int] | None:
        """A kind of RoPE that rescales all positions once a batch is wider than this."""
        kind, config = self._rope_kind, self.config
        if kind not in ("dynamic", "longrope"):
            return None
        names = ["original_max_position_embeddings"] if kind == "longrope" else []
        limits = (
            getattr(config, name, None)
            for name in [*names, "max_position_embeddings", "max_seq_len"]
        )
        return kind, next(filter(None, limits), 0)

    def trimming_obstacles(self, *, shifts: bool) -> Iterator[str]:
        # Of the tested types, those with segment embeddings are encoders unless told otherwise.
        is_encoder = hasattr(self.config, "type_vocab_size") and not self.config.is_decoder
        if shifts and is_encoder:
            yield f"{self.name} attends in both directions"
        if self._rope_kind in ("dynamic", "longrope", "xpos"):
            yield f"{self._rope_kind} RoPE changes with the width of the batch"

    @property
    def _rope_kind(self) -> str | None:
        rope = getattr(self.config, "rope_scaling", None) or {}
        attention = getattr(self.config, "attn_config", None)
        if isinstance(attention, Mapping) and attention.get("rope"):
            rope = attention.get(f"rope_{attention.get('rope_impl')}_config") or {}
        return rope.get("rope_type", rope.get("type"))
