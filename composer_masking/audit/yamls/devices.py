"""Replace the settings of a model config that need another device."""

from collections.abc import Iterator
from typing import Any

# Where in a model config, the test for a GPU-only value, and its stand-in.
_CPU_STAND_INS: list[tuple[str, Any, Any]] = [
    ("use_flash_attention_2", bool, False),
    ("attn_implementation", lambda value: value not in (None, "eager", "sdpa"), "sdpa"),
    ("load_in_8bit", bool, False),
    ("master_weights_dtype", bool, None),
]
_MPT_CPU_STAND_INS: list[tuple[str, Any, Any]] = [
    ("attn_config.attn_impl", lambda value: value != "torch", "torch"),
    ("loss_fn", lambda value: value != "torch_crossentropy", "torch_crossentropy"),
    ("norm_type", lambda value: value == "triton_rmsnorm", "rmsnorm"),
    ("fc_type", lambda value: value not in (None, "torch", {"name": "torch"}), "torch"),
    ("ffn_config.ffn_type", lambda value: value == "te_ln_mlp", "mptmlp"),
]
# All that the plain mixture of experts takes, with MegaBlocks' defaults.
_PLAIN_EXPERTS = {
    "ffn_type": "torch_dmoe",
    "moe_num_experts": 1,
    "moe_top_k": 1,
    "mlp_type": "mlp",
    "moe_jitter_eps": None,
    "moe_normalize_expert_weights": None,
    "uniform_expert_assignment": False,
}


def uses_megablocks(model: dict[str, Any]) -> bool:
    return (model.get("ffn_config") or {}).get("ffn_type") in ("mb_moe", "mb_dmoe")


def replace_gpu_settings(model: dict[str, Any], on_gpu: bool) -> Iterator[str]:
    """Change ``model`` in place, and yield one line for each change."""
    stand_ins = [("init_device", lambda value: value not in (None, "cpu"), "cpu")]
    is_mpt = model.get("name") == "mpt_causal_lm"
    if not on_gpu:
        stand_ins += _CPU_STAND_INS + (_MPT_CPU_STAND_INS if is_mpt else [])
        if is_mpt and (model.get("attn_config") or {}).get("rope"):
            stand_ins.append(("attn_config.rope_impl", lambda value: value != "hf", "hf"))
    if uses_megablocks(model) and not on_gpu:
        experts = model["ffn_config"]
        kept = experts.keys() & {*_PLAIN_EXPERTS, "ffn_hidden_size", "ffn_act_fn"} - {"ffn_type"}
        model["ffn_config"] = {**_PLAIN_EXPERTS, **{key: experts[key] for key in kept}}
        model["no_bias"] = True  # Its experts have none.
        yield f"ffn_config.ffn_type: {experts['ffn_type']} -> torch_dmoe"
    for path, needs_gpu, stand_in in stand_ins:
        parent, _, key = path.rpartition(".")
        value = ((model.get(parent) or {}) if parent else model).get(key)
        if needs_gpu(value):
            if parent:
                model[parent] = {**(model.get(parent) or {}), key: stand_in}
            else:
                model[key] = stand_in
            yield f"{path}: {'the default' if value is None else value} -> {stand_in}"
