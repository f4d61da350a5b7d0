"""A tiny model of each decoder type, with windows that bite and states that last."""

import contextlib
import copy
import re
import warnings
from unittest import mock

import torch
import transformers
from transformers.models.auto import modeling_auto

from composer_masking import Engine, disable_dropout
from composer_masking.models import records
from tests.support import reference
from tests.support.engine import gradient_of
from tests.support.tiny import VOCAB
from tests.support.zoo import default_config

CAUSAL = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
MULTIMODAL = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
# The first pattern that a setting's name matches gives its size.
_SIZES = {
    "(.*_)?vocab_size(_per_layer_input)?": VOCAB,
    "max_position_embeddings|n_positions|max_seq_len": 256,
    r".*(window|window_size|attention_chunk_size|floor_scale|index_?(er_)?(topk|budget))": 6,
    "(mamba_)?chunk_size": 16,
    "mamba_(n|num)_heads|n_mamba_heads": 8,
    "mamba_d_head|mamba_head_?dim|.*state_size|mamba_d_state|.*_lora_rank|d_kv|kv_channels": 8,
    "qk_head_dim": 12,
    "qk_rope_head_dim|rotary_dim": 4,
    ".*head_(dim|size)|d_head": 8,
    ".*(key_value|kv|linear_num_key)_heads": 2,
    "num_experts_per_tok(en)?|moe_(top_?)?k|top_k_experts": 2,
    ".*_heads|n_head|.*num_(local_)?experts|n_routed_experts": 4,
    "(mamba_)?n_groups?|num_expert_group|topk_group": 1,
    "n_shared_experts|first_k_dense_replace|num_dense_layers": 1,
    "mamba_d_ssm": 64,
    "(out_|text_)?hidden_size|d_model|n_embd|(word_)?embed(ding)?_(proj_)?(dim|size)|lru_width": 32,
    ".*(intermediate|ffn_hidden)_size.*|.*ffn_dim|d_ff|dff|n_inner|hidden_size_per_layer_input": 24,
    "num_(hidden_|decoder_)?layers|n_layers?|decoder_layers|depth": 2,
}
# Some configs leave these at None.
_NEEDED = """
    sliding_window head_dim num_key_value_heads num_experts_per_tok n_routed_experts
    n_shared_experts
""".split()
_HYBRID = ["linear_attention", "full_attention"]
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
GEMMA_EXPERTS = {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 24}
#: What those patterns get wrong, for the language model of each type.
_SETTINGS = {
    "bailing_hybrid": {"initializer_range": 0.02},
    "bamba": {"attn_layer_indices": [1]},
    "cohere_compass_text": {
        "rope_parameters": dict.fromkeys(["full_attention", "sliding_attention"], _MROPE)
    },
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "gemma3n_text": {"num_kv_shared_layers": 0},
    # They do not scale their scores, so at the usual range their own float32 pass is 3e-5 off.
    **dict.fromkeys(
        ["gemma4_text", "gemma4_unified_text"],
        {
            **{"initializer_range": 0.02, "final_logit_softcapping": 2.0, "global_head_dim": 8},
            **{"num_hidden_layers": 4, "num_kv_shared_layers": 2},
            "layer_types": ["sliding_attention", "full_attention"] * 2,
        },
    ),
    "glm4v_moe_text": {"rope_parameters": _MROPE | {"mrope_section": [1, 1, 0]}},
    "granitemoehybrid": {"layer_types": _HYBRID, "num_hidden_layers": 2, "logits_scaling": 3.0},
    "jamba": {"attn_layer_offset": 1, "attn_layer_period": 2},
    **dict.fromkeys(
        ["lfm2", "lfm2_moe"],
        {"layer_types": ["conv", "full_attention"], "num_hidden_layers": 2, "block_multiple_of": 8},
    ),
    "longcat_flash": {"head_dim": 4, "zero_expert_num": 2},
    "mamba2": {"num_heads": 8},
    **dict.fromkeys(
        "qwen2_vl_text qwen2_5_vl_text glm4v_text glm_ocr_text paddleocr_vl_text".split(),
        {"rope_parameters": _MROPE},
    ),
    **dict.fromkeys(
        ["qwen4_text", "qwen4_moe_text"], {"indexer_kv_heads": 1, "indexer_compress_ratio": 2}
    ),
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
}


def _tiny_settings(config, is_text):
    values = {key: value for key, value in vars(config).items() if key[0] != "_"}
    values |= {key: getattr(config, key) for key in config.attribute_map.values() if key in values}
    depth = getattr(config, "num_hidden_layers", None)
    settings = {}
    for name, value in values.items():
        size = next((size for each, size in _SIZES.items() if re.fullmatch(each, name)), None)
        if isinstance(value, transformers.PretrainedConfig):
            is_inner_text = name == "text_config"
            settings[name] = type(value)(**_tiny_settings(value, is_inner_text))
        elif size and (type(value) is int and value > 0 or value is None and name in _NEEDED):
            settings[name] = size
        elif re.search("(pad|bos|eos)_token_id", name) and value is not None:
            settings[name] = int("pad" not in name)
    # One layer of each kind.
    lists = {
        key: each for key, each in values.items() if isinstance(each, list) and len(each) == depth
    }
    if lists and depth > 2:
        kinds = {repr(kind): at for at, kind in reversed([*enumerate(zip(*lists.values()))])}  # noqa: B905
        layers = sorted({*sorted(kinds.values())[:6], 0, 1})
        settings |= {key: [each[at] for at in layers] for key, each in lists.items()}
        settings |= {
            key: len(layers) for key in settings.keys() & {"num_hidden_layers", "num_layers"}
        }
    if "kv_lora_rank" in values:
        settings["num_key_value_heads"] = 4
        settings.pop("head_dim", None)
    if is_text:
        settings["initializer_range"] = 0.1
        settings |= {"use_sliding_window": True} if "use_sliding_window" in values else {}
        if "router_aux_loss_coef" in values and "output_router_logits" in values:
            settings |= {"output_router_logits": True, "router_aux_loss_coef": 0.5}
    return settings | _SETTINGS.get(config.model_type, {})


def tiny_decoder(model_type, **overrides):
    """The class that TRL loads for this type. ``overrides`` are for its language model."""
    config = default_config(model_type)
    settings = _tiny_settings(config, records.text_config_of(config) is config)
    if "text_config" in settings:
        text = config.text_config
        settings["text_config"] = type(text)(**_tiny_settings(text, True) | overrides)
    else:
        settings |= overrides
    build = getattr(transformers, {**CAUSAL, **MULTIMODAL}[model_type])._from_config
    with torch.device("meta"):
        assert build(type(config)(**copy.deepcopy(settings))).num_parameters() < 40_000_000
    torch.manual_seed(0)
    model = build(type(config)(**settings))
    disable_dropout(model)
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):  # As it is made, a state dies within a few tokens.
            torch.nn.init.uniform_(parameter, -5, -1)
        elif re.search(r"conv\w*\.weight", name):
            torch.nn.init.normal_(parameter, std=0.4)
        elif parameter.ndim > 1 and not 1e-4 < parameter.std() < 10:  # Zeros, or never set.
            torch.nn.init.normal_(parameter, std=0.1)
    return model.train()


def tree(common=20, *, left_padding=False):
    """Six rows behind one prompt: with forks, a row within another, and one without targets."""
    generator = torch.Generator().manual_seed(0)
    prompt, a, b, c, d, e = (
        torch.randint(2, VOCAB, (size,), generator=generator).tolist()
        for size in (common, 3, 9, 2, 7, 11)
    )
    rows = [prompt + a + b, prompt + a + c, prompt + d, prompt + d[:4], prompt[:5] + e, prompt + c]
    tokens = torch.nn.utils.rnn.pad_sequence(
        list(map(torch.tensor, rows)), True, padding_side="left" if left_padding else "right"
    )
    answers = torch.tensor([9, 4, 12, 3, 8, 0])
    is_answer = (tokens != 0).flip(1).cumsum(1).flip(1) <= answers[:, None]
    labels = tokens.masked_fill(~is_answer | (tokens == 0), -100)
    return {"input_ids": tokens, "attention_mask": (tokens != 0).long(), "labels": labels}


def whole_batch_reference(model, batch, dtype=torch.float64):
    """The cross-entropy and any router loss, from one pass of the model's own code."""
    model = reference.in_float64(model).to(dtype)
    inputs = {key: value for key, value in batch.items() if key != "labels"}
    outputs = reference.forward(model, {**inputs, "use_cache": False})
    targets = reference.list_targets(batch)
    scores = reference.predictions(outputs["logits"], targets, "causal")
    loss = sum(reference.cross_entropies(scores, targets, batch)) / len(targets)
    if torch.is_tensor(outputs.get("aux_loss")):
        loss += records.text_config_of(model.config).router_aux_loss_coef * outputs["aux_loss"]
    return reference.differentiate(model, {"total": loss})


@contextlib.contextmanager
def as_if_flat(model):
    kinds = {model.config.model_type, records.text_config_of(model.config).model_type}
    with mock.patch.object(records, "FLAT_TYPES", records.FLAT_TYPES | kinds):
        yield


def errors_and_stages(model, cases):
    """Return the errors of each case's gradient and loss, and the stages that all had on."""
    errors, stages = [], []
    with warnings.catch_warnings(action="ignore"):
        engine = Engine(model)
        for batch, engine.max_positions, expected in cases:
            model.zero_grad()
            result = engine.forward_backward(batch)
            errors.append(reference.relative_error(gradient_of(model), expected.gradient))
            errors.append(abs(result.loss / expected.losses["total"] - 1))
            stages.append(set(result.stages))
    return errors, set.intersection(*stages)
