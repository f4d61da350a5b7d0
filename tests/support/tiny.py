"""Tiny Hugging Face models with fixed random weights and no dropout, on any Transformers."""

import copy
import functools
import importlib.util
import sys
from unittest import mock

import peft
import torch
import transformers
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

from composer_masking.models.records import RECORDS

VOCAB = 40
SEQ2SEQ = {"t5", "mt5", "bart", "mbart", "marian", "pegasus", "m2m_100"}
MASKED = {"bert", "roberta", "xlm-roberta", "distilbert", "electra", "albert"}

HAS_COMPOSER = importlib.util.find_spec("composer") is not None
#: The types that the tests go through one by one. The sweep has all the others.
_OFTEN_FLAT = """
    cohere cohere2 gemma gemma2 gemma3_text gemma4_text glm glm4 gpt2 gpt_neox gpt_oss granite
    helium llama ministral mistral mixtral olmo olmo2 olmo3 phi phi3 qwen2 qwen3 qwen3_moe smollm3
    starcoder2
""".split()
_ALL = dict.fromkeys([*_OFTEN_FLAT, *RECORDS, "lfm2", "qwen3_5_text"])
TYPES = [name for name in _ALL if name in transformers.CONFIG_MAPPING]
RUNS_FLAT = {*_OFTEN_FLAT} & {*TYPES}

_SIZES = {
    16: "hidden_size d_model n_embd dim embedding_size word_embed_proj_dim",
    24: "intermediate_size d_ff n_inner ffn_dim encoder_ffn_dim decoder_ffn_dim hidden_dim "
    "moe_intermediate_size shared_expert_intermediate_size",
    2: "num_hidden_layers num_decoder_layers decoder_layers num_attention_heads "
    "decoder_attention_heads num_key_value_heads num_experts_per_tok",
    8: "d_kv head_dim",
    4: "rotary_dim num_local_experts num_experts",
    64: "max_position_embeddings",
    VOCAB: "vocab_size decoder_vocab_size",
}
_MIXED = ["sliding_attention", "full_attention"]
_EXTRAS = {
    "cohere2": {"sliding_window": 6, "sliding_window_pattern": 2},
    "gemma2": {"final_logit_softcapping": 2.0, "sliding_window": 6, "attn_implementation": "eager"},
    "gemma3_text": {"sliding_window": 6},
    "gemma4_text": {
        "num_hidden_layers": 4,
        "layer_types": _MIXED * 2,
        "num_kv_shared_layers": 2,
        "sliding_window": 6,
        "global_head_dim": 8,
        # It does not scale its scores, so at the usual range its own float32 pass is 3e-5 off.
        "initializer_range": 0.02,
        "hidden_size_per_layer_input": 16,
        "vocab_size_per_layer_input": VOCAB,
        "final_logit_softcapping": 2.0,
    },
    "gpt_oss": {"sliding_window": 6, "attn_implementation": "eager"},
    "lfm2": {"full_attn_idxs": [1], "block_multiple_of": 8},
    "ministral": {"sliding_window": 6, "layer_types": _MIXED},
    "mistral": {"sliding_window": 6},
    "olmo3": {"sliding_window": 6, "layer_types": _MIXED},
    "qwen3_5_text": {
        "full_attention_interval": 2,
        **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim"], 8),
        **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads"], 2),
    },
    "smollm3": {"use_sliding_window": True, "sliding_window": 6, "no_rope_layer_interval": 2},
    "phi3": {"original_max_position_embeddings": 64},
}


def tiny_transformer(model_type, *, seed=0, auto_class=None, **overrides):
    # Not AutoConfig, to which llm-foundry's checkpointer gives an MPT of its own.
    config_class = getattr(transformers, CONFIG_MAPPING_NAMES[model_type])
    config = config_class()
    settings = {
        name: size
        for size, names in _SIZES.items()
        for name in names.split()
        if not isinstance(getattr(type(config), name, None), property)
        and (name in vars(config) or name in config.attribute_map)
    }
    settings |= {name: 0.0 for name in vars(config) if "drop" in name}
    settings |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1, "use_cache": False}
    settings |= {"initializer_range": 0.2, "init_std": 0.2, "decoder_start_token_id": 0}
    settings |= {**_EXTRAS.get(model_type, {}), **overrides}
    attention = settings.pop("attn_implementation", None)
    if transformers.__version__.startswith("4."):
        config.update(settings)
    else:  # A config now works out each layer's type when it is built.
        config = config_class(**settings)
    if auto_class is None:
        kind = (
            "Seq2Seq" if model_type in SEQ2SEQ else "Masked" if model_type in MASKED else "Causal"
        )
        auto_class = getattr(transformers, f"AutoModelFor{kind}LM")
    is_tiny = "vocab_size" in overrides or config.get_text_config().vocab_size < 2**16
    assert is_tiny, f"{model_type} needs sweep.tiny_decoder"
    torch.manual_seed(seed)
    return auto_class.from_config(config, attn_implementation=attention)


class Untested(transformers.PersimmonForCausalLM):
    """Like a model with code of its own: Transformers loads no such class for its type."""


class UntestedConfig(transformers.PersimmonConfig):
    model_type = "untested"


def untested():
    model = tiny_transformer("persimmon")
    model.__class__, model.config.__class__ = Untested, UntestedConfig
    return model


def another_router_loss(model):
    """Give a mixture of experts a balancing loss that is no sum over its tokens."""
    home = sys.modules[type(model).__module__]
    usual = home.load_balancing_loss_func
    return mock.patch.object(home, "load_balancing_loss_func", lambda *args: usual(*args) ** 2)


LORA_TARGETS = {"lora": ["q_proj", "v_proj"], "lora_head": ["q_proj", "lm_head"]}


def lora_config(targets):
    return peft.LoraConfig(
        r=2, target_modules=targets, init_lora_weights=False, task_type="CAUSAL_LM"
    )


@functools.cache
def _template(name):
    if name not in LORA_TARGETS:
        return tiny_transformer(name)
    return peft.get_peft_model(tiny_transformer("llama"), lora_config(LORA_TARGETS[name]))


def build_model(model):
    """A fresh model from a name, or a copy."""
    return copy.deepcopy(_template(model) if isinstance(model, str) else model)
