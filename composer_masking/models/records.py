"""What is known of a model type. A record is only for an exception to what any decoder gets."""

import sys
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from composer_masking.models.flat_types import FLAT_TYPES, FLAT_WITHOUT_MASK_FUNCTIONS

# Where a model type can lose its padding. Each kind includes those before it.
RIGHT = "right"
BOTH_SIDES = "both sides"  # It takes `position_ids`.
FLAT = "flat"  # It also takes our attention, convolutions and scans.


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

    @classmethod
    def of(cls, model: Any, config: Any) -> "LogitTransform":
        """Read it from the usual names. The start-up check compares it with what the model does."""

        def setting(name: str) -> Any:
            return getattr(model, name, getattr(config, name, None))

        scale = setting("logit_scale") or setting("lm_head_multiplier")
        if divisor := setting("logits_scaling"):
            scale = 1 / divisor
        return cls(setting("final_logits_bias"), scale, setting("final_logit_softcapping"))


@dataclass(frozen=True)
class Family:
    """How one model type may be run. The defaults are those of any decoder."""

    trimming: str | None = RIGHT
    #: Whether its loss shifts its labels.
    shifts: bool = True
    #: Whether a test pins that the loss of its usual class is the mean cross-entropy of its logits.
    is_pinned: bool = True
    #: Whether it takes the padding off any `position_ids` by itself.
    discounts_padding: bool = False
    #: Whether it looks positions up in a table, and fails past its end.
    has_position_table: bool = False
    #: Whether its RoPE, if it has any, makes only distances matter.
    has_relative_positions: bool = True

    # The rest matter only to the flat layout, before Transformers 4.53.
    #: Whether one mask gives all its layers the config's window.
    has_one_window: bool = False
    #: Whether it builds an attention mask even when it is given none.
    always_builds_a_mask: bool = True


_ENCODER = Family(shifts=False, has_position_table=True)
RECORDS = {
    "gpt2": Family(has_position_table=True, always_builds_a_mask=False),
    **dict.fromkeys(
        "mistral mixtral phi3 qwen2 qwen3 qwen3_moe starcoder2".split(), Family(has_one_window=True)
    ),
    "gptj": Family(BOTH_SIDES, has_position_table=True),
    **dict.fromkeys(["qwen2_moe", "stablelm"], Family(BOTH_SIDES)),
    # They norm or scale their queries after RoPE.
    **dict.fromkeys(
        ["beam", "hunyuan_v1_dense", "hunyuan_v1_moe"], Family(has_relative_positions=False)
    ),
    **dict.fromkeys(["bloom", "falcon"], Family()),
    "opt": Family(has_position_table=True),
    "mpt": Family(discounts_padding=True, has_position_table=True),
    **dict.fromkeys("albert bert distilbert electra roberta xlm-roberta".split(), _ENCODER),
    **dict.fromkeys("bart marian mbart pegasus".split(), _ENCODER),
    **dict.fromkeys(["mt5", "t5"], Family(shifts=False)),
}


def family_of(config: Any, class_name: str | None = None) -> Family:
    """Return how a model of this config may be run. A multimodal one goes by its text model too."""
    kind, text_kind = config.model_type, text_config_of(config).model_type
    flat_types = FLAT_TYPES if masks_follow_positions() else FLAT_WITHOUT_MASK_FUNCTIONS
    if {kind, text_kind} <= flat_types:
        return replace(RECORDS.get(text_kind, Family()), trimming=FLAT)
    is_a_decoder = not config.is_encoder_decoder and class_name in usual_classes(kind, shifts=True)
    return RECORDS.get(kind) or Family(RIGHT if is_a_decoder else None, is_pinned=False)


def usual_classes(model_type: str, *, shifts: bool) -> list[str]:
    """Return the names of the classes that Transformers loads as this type's language model."""
    from transformers.models.auto import modeling_auto

    tasks = ("CAUSAL_LM", "IMAGE_TEXT_TO_TEXT") if shifts else ("MASKED_LM", "SEQ_TO_SEQ_CAUSAL_LM")
    tables = (getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES") for task in tasks)
    foundrys = ["MPTForCausalLM"] if model_type == "mpt" else []
    return [table[model_type] for table in tables if model_type in table] + foundrys


def text_config_of(config: Any) -> Any:
    """Return the config of a multimodal decoder's language model, or else the config itself."""
    text = getattr(config, "text_config", None)
    return text if hasattr(text, "model_type") and not config.is_encoder_decoder else config


def masks_follow_positions() -> bool:
    """Return whether Transformers, given no mask, builds one that keeps packed documents apart."""
    return "transformers.masking_utils" in sys.modules  # From 4.53 on.
