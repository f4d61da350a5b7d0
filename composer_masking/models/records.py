"""One record for each model type that can skip work. A test compares each one's gradient."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

# Where a model type can lose its padding. Each kind includes those before it.
RIGHT = "right"
BOTH_SIDES = "both sides"  # It takes `position_ids`.
FLAT = "flat"  # It also takes an attention function of ours.


@dataclass(frozen=True)
class LogitTransform:
    """What a model does to its head's output, in this order."""

    bias: Tensor | None = None
    scale: float | None = None
    cap: float | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        logits = logits if self.bias is None else logits + self.bias
        logits = logits if self.scale is None else logits * self.scale
        return logits if self.cap is None else self.cap * torch.tanh(logits / self.cap)


def _unchanged(model: Any) -> LogitTransform:
    return LogitTransform()


def _scaled(model: Any) -> LogitTransform:
    scale, cap = (getattr(model, name, None) for name in ("logit_scale", "final_logit_softcapping"))
    return LogitTransform(scale=scale, cap=cap)


def _divided(model: Any) -> LogitTransform:
    return LogitTransform(scale=1 / model.config.logits_scaling)


def _soft_capped(model: Any) -> LogitTransform:
    return LogitTransform(cap=model.config.final_logit_softcapping)


def _biased(model: Any) -> LogitTransform:
    return LogitTransform(bias=model.final_logits_bias)


def _usual_scale(module: Any, scale: float) -> float:
    return scale


def _gpt2_scale(module: Any, scale: float) -> float:
    scale = scale if module.scale_attn_weights else 1.0
    return scale / (module.layer_idx + 1) if module.scale_attn_by_inverse_layer_idx else scale


@dataclass(frozen=True)
class Family:
    """What tests have shown about one model type. The defaults are those of an untested one."""

    #: The names of its classes whose own loss is the mean cross-entropy of their logits.
    classes: str = ""
    trimming: str | None = None
    #: Whether that loss shifts its labels.
    shifts: bool = True
    #: From the model to what it does to its LM head's output.
    logits: Callable[[Any], LogitTransform] = _unchanged
    #: Whether its own layers hold causal convolutions.
    has_convolutions: bool = False
    #: Whether it takes the padding off any `position_ids` by itself.
    discounts_padding: bool = False
    #: Whether it looks positions up in a table, and fails past its end.
    has_position_table: bool = False

    # The rest matter only to the flat layout.
    has_relative_positions: bool = True
    #: Whether one mask gives all its layers the config's window, unless that has `layer_types`.
    has_one_window: bool = False
    #: Whether it builds an attention mask even when it is given none.
    always_builds_a_mask: bool = True
    #: The softmax scale of eager attention, for models that do not pass `scaling`.
    eager_scale: Callable[[Any, float], float] = _usual_scale


FAMILIES = {
    "cohere": Family("CohereForCausalLM", FLAT, logits=_scaled),
    "cohere2": Family("Cohere2ForCausalLM", FLAT, logits=_scaled),
    "gemma": Family("GemmaForCausalLM", FLAT),
    "gemma2": Family("Gemma2ForCausalLM", FLAT, logits=_soft_capped),
    "gemma3_text": Family("Gemma3ForCausalLM", FLAT, logits=_soft_capped),
    "gemma4_text": Family("Gemma4ForCausalLM", FLAT, logits=_soft_capped),
    "glm": Family("GlmForCausalLM", FLAT),
    "glm4": Family("Glm4ForCausalLM", FLAT),
    "gpt2": Family(
        "GPT2LMHeadModel",
        FLAT,
        has_position_table=True,
        has_relative_positions=False,
        always_builds_a_mask=False,
        eager_scale=_gpt2_scale,
    ),
    "gpt_neox": Family("GPTNeoXForCausalLM", FLAT),
    "gpt_oss": Family("GptOssForCausalLM", FLAT),
    "granite": Family("GraniteForCausalLM", FLAT, logits=_divided),
    "helium": Family("HeliumForCausalLM", FLAT),
    "llama": Family("LlamaForCausalLM", FLAT),
    "ministral": Family("MinistralForCausalLM", FLAT),
    "mistral": Family("MistralForCausalLM", FLAT, has_one_window=True),
    "mixtral": Family("MixtralForCausalLM", FLAT, has_one_window=True),
    "olmo": Family("OlmoForCausalLM", FLAT),
    "olmo2": Family("Olmo2ForCausalLM", FLAT),
    "olmo3": Family("Olmo3ForCausalLM", FLAT),
    "phi": Family("PhiForCausalLM", FLAT),
    "phi3": Family("Phi3ForCausalLM", FLAT, has_one_window=True),
    "qwen2": Family("Qwen2ForCausalLM", FLAT, has_one_window=True),
    "qwen3": Family("Qwen3ForCausalLM", FLAT, has_one_window=True),
    "qwen3_moe": Family("Qwen3MoeForCausalLM", FLAT, has_one_window=True),
    "smollm3": Family("SmolLM3ForCausalLM", FLAT),
    "starcoder2": Family("Starcoder2ForCausalLM", FLAT, has_one_window=True),
    "gptj": Family("GPTJForCausalLM", BOTH_SIDES, has_position_table=True),
    "qwen2_moe": Family("Qwen2MoeForCausalLM", BOTH_SIDES),
    "stablelm": Family("StableLmForCausalLM", BOTH_SIDES),
    "bloom": Family("BloomForCausalLM", RIGHT),
    "falcon": Family("FalconForCausalLM", RIGHT),
    "opt": Family("OPTForCausalLM", RIGHT, has_position_table=True),
    "mpt": Family(
        "MptForCausalLM MPTForCausalLM",
        RIGHT,
        logits=_scaled,
        discounts_padding=True,
        has_position_table=True,
    ),
    # In a flat row, their recurrent or convolutional layers would mix neighbouring examples.
    "lfm2": Family("Lfm2ForCausalLM", RIGHT, has_convolutions=True),
    "qwen3_5_text": Family("Qwen3_5ForCausalLM", RIGHT, has_convolutions=True),
    "albert": Family("AlbertForMaskedLM", RIGHT, shifts=False, has_position_table=True),
    "bert": Family("BertForMaskedLM", RIGHT, shifts=False, has_position_table=True),
    "distilbert": Family("DistilBertForMaskedLM", RIGHT, shifts=False, has_position_table=True),
    "electra": Family("ElectraForMaskedLM", RIGHT, shifts=False, has_position_table=True),
    "roberta": Family("RobertaForMaskedLM", RIGHT, shifts=False, has_position_table=True),
    "xlm-roberta": Family("XLMRobertaForMaskedLM", RIGHT, shifts=False, has_position_table=True),
    "bart": Family(
        "BartForConditionalGeneration", RIGHT, shifts=False, logits=_biased, has_position_table=True
    ),
    "marian": Family("MarianMTModel", RIGHT, shifts=False, logits=_biased, has_position_table=True),
    "mbart": Family(
        "MBartForConditionalGeneration",
        RIGHT,
        shifts=False,
        logits=_biased,
        has_position_table=True,
    ),
    "mt5": Family("MT5ForConditionalGeneration", RIGHT, shifts=False),
    "pegasus": Family(
        "PegasusForConditionalGeneration",
        RIGHT,
        shifts=False,
        logits=_biased,
        has_position_table=True,
    ),
    "t5": Family("T5ForConditionalGeneration", RIGHT, shifts=False),
}
