"""Facts about Transformers' models. A test compares gradients for each name listed here."""

from typing import Any

# Classes whose own loss is the mean cross-entropy of their logits, and whether it shifts.
_CAUSAL = (
    "Bloom Cohere Cohere2 Falcon Gemma Gemma2 Gemma3 Glm Glm4 GPTJ GPTNeoX Granite Helium Llama "
    "Mistral Mixtral MPT Mpt Olmo Olmo2 OPT Phi Phi3 Qwen2 Qwen2Moe Qwen3 Qwen3Moe StableLm "
    "Starcoder2"
)
_MASKED = "Albert Bert DistilBert Electra Roberta XLMRoberta"
_SEQ2SEQ = "Bart MBart MT5 Pegasus T5"
LOSS_SHIFTS = {
    "GPT2LMHeadModel": True,
    "MarianMTModel": False,
    **{f"{name}ForCausalLM": True for name in _CAUSAL.split()},
    **{f"{name}ForMaskedLM": False for name in _MASKED.split()},
    **{f"{name}ForConditionalGeneration": False for name in _SEQ2SEQ.split()},
}

# These model types take an attention function of ours. All but gpt2 have rotary positions.
RUNS_FLAT = frozenset(
    "cohere cohere2 gemma gemma2 gemma3_text glm glm4 gpt2 gpt_neox granite helium llama "
    "mistral mixtral olmo olmo2 phi phi3 qwen2 qwen3 qwen3_moe starcoder2".split()
)
# The releases of Transformers whose masks and windows the flat layout's tests have run against.
FLAT_RELEASES = ("4.51",)
# Without flash attention, these put `sliding_window` into one mask for all their layers.
MASKS_WITH_THE_CONFIGS_WINDOW = frozenset(
    "mistral mixtral phi3 qwen2 qwen3 qwen3_moe starcoder2".split()
)
# These number their positions from column 0 unless given `position_ids`.
TRIMS_BOTH_SIDES = RUNS_FLAT | {"gptj", "qwen2_moe", "stablelm"}
TRIMS_ON_THE_RIGHT = frozenset(
    "albert bart bert bloom distilbert electra falcon marian mbart mpt mt5 opt pegasus roberta t5 "
    "xlm-roberta".split()
)
# Where a mixture of experts keeps the coefficient of the `aux_loss` that it adds to its loss.
ROUTER_COEFFICIENTS = ("router_aux_loss_coef", "aux_loss_coef", "moe_loss_weight")


def full_name(value: Any) -> str:
    """Where a class or a function was defined, which tells it from another of the same name."""
    while hasattr(value, "_torchdynamo_orig_callable"):
        value = value._torchdynamo_orig_callable
    return f"{getattr(value, '__module__', None)}.{getattr(value, '__qualname__', None)}"


def inherits(value: object, name: str) -> bool:
    """``isinstance`` by a class's full name, for a package that need not be installed."""
    return name in map(full_name, type(value).__mro__)
