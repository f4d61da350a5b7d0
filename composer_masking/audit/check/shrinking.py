"""`--shrink`: a tiny random model of the config's architecture."""

import copy
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
import transformers

from composer_masking.audit.report import SHRUNK_VOCABULARY
from composer_masking.audit.yamls.models import auto_class_for, override
from composer_masking.audit.yamls.reading import the_trainer
from composer_masking.batches import Batch
from composer_masking.errors import MaskingError, describe_error, errors_from
from composer_masking.models.facts import ModelFacts

MOST_PARAMETERS = 20_000_000

_HIDDEN = (
    "hidden_size d_model n_embd dim emb_dim embedding_size word_embed_proj_dim d_embed embed_dim "
    "lru_width"
)
_HEADS = (
    "num_attention_heads n_heads n_head num_heads attention_heads decoder_attention_heads "
    "encoder_attention_heads num_encoder_attention_heads num_decoder_attention_heads"
)
_LAYERS = (
    "num_hidden_layers n_layers n_layer num_layers num_decoder_layers decoder_layers "
    "encoder_layers num_encoder_layers depth"
)
# Each is lowered to this, and never raised.
_CAPS = {
    2: f"{_HEADS} {_LAYERS} num_experts_per_tok moe_top_k num_shared_experts n_shared_experts",
    1: "first_k_dense_replace n_group topk_group",
    4: "num_local_experts num_experts n_routed_experts moe_num_experts",
    8: "mamba_d_state mamba_chunk_size mamba_dt_rank",
    64: "intermediate_size d_ff n_inner ffn_dim encoder_ffn_dim decoder_ffn_dim ffn_hidden_size "
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "intermediate_size_mlp "
    "d_inner dff dim_ff hidden_dim feed_forward_size q_lora_rank kv_lora_rank expert_capacity",
    SHRUNK_VOCABULARY: "vocab_size decoder_vocab_size src_vocab_size tgt_vocab_size "
    "vocab_size_per_layer_input",
}
_KEY_HEADS = ("num_key_value_heads", "kv_n_heads", "num_kv_heads")


def shrink(model: dict[str, Any], where: str) -> tuple[str, int]:
    """Change a model's config in place. Returns its type, and the size of its real vocabulary."""
    if model.get("name") == "mpt_causal_lm":
        return "mpt", _shrink_mpt(model)
    if "pretrained_model_name_or_path" not in model:
        raise MaskingError(
            f"--shrink knows MPT and Hugging Face models, not {model.get('name')!r}",
            "make the model small with overrides instead",
        )
    name, trusts = model["pretrained_model_name_or_path"], model.get("trust_remote_code", True)
    with errors_from(f"cannot load {name!r}, which is {where}.pretrained_model_name_or_path"):
        real = transformers.AutoConfig.from_pretrained(name, trust_remote_code=trusts)
    overrides, is_seq2seq = model.get("config_overrides") or {}, model["name"] == "hf_t5"
    model_type = real.model_type
    auto: Any = auto_class_for(real)
    if the_trainer() == "composer" and not is_seq2seq:  # As llm-foundry does.
        real, auto = getattr(real, "text_config", real), transformers.AutoModelForCausalLM
    try:
        override(real, overrides)
        vocabulary, tiny = real.get_text_config().vocab_size, copy.deepcopy(real)
        sizes = _shrink(tiny)
        with torch.device("meta"):
            built = auto.from_config(copy.deepcopy(tiny), trust_remote_code=trusts)
    except Exception as error:
        raise cannot_shrink(model_type, error) from error
    # Of a tower, which never runs, only the depth and the width are sure to be small.
    modules = ModelFacts(built).text_modules().values()
    size = sum(each.numel() for module in modules for each in module.parameters(recurse=False))
    if size > MOST_PARAMETERS:
        raise cannot_shrink(model_type, f"it keeps {size:,} parameters")
    for key in sizes:
        # hf_t5 replaces a nested config, where hf_causal_lm goes into it by one level.
        if isinstance(inner := getattr(tiny, key), transformers.PretrainedConfig):
            nested = {name: getattr(inner, name) for name in {*overrides.get(key, ()), *sizes[key]}}
            sizes[key] = inner if is_seq2seq else nested
    model.update(pretrained=False, config_overrides={**overrides, **sizes})
    for key in ("pretrained_lora_id_or_path", "load_in_4bit"):
        model.pop(key, None)
    return model_type, vocabulary


@torch.no_grad()
def prepare(model: Any, forward: Callable[[Batch], Any]) -> None:
    """Run the tiny model once, so that a size which does not fit shows its own error."""
    for name, parameter in model.named_parameters():
        if "experts" in name and parameter.ndim > 1:  # Some types leave them uninitialised.
            parameter.normal_(std=0.02)
    tokens = torch.arange(8)[None]
    inputs = dict.fromkeys(["input_ids", "decoder_input_ids", "labels"], tokens)
    forward({**inputs, "sequence_id": 0 * tokens})


def cannot_shrink(model_type: str, cause: Exception | str) -> MaskingError:
    if isinstance(cause, MaskingError):
        return cause.at(f"with a tiny model of type {model_type!r}")
    reason = cause if isinstance(cause, str) else describe_error(cause)
    if "Unable to FSDP-wrap" in reason or "Unable to find hidden layer" in reason:
        return MaskingError(
            f"llm-foundry cannot train a model of type {model_type!r}, as it does not find its "
            "layers",
            "check it under plain Composer, with assert_microbatch_invariant",
        )
    return MaskingError(
        f"--shrink cannot check a model of type {model_type!r} ({' '.join(reason.split())[:300]})",
        "leave it out, and make the model small with overrides",
    )


def fold_tokens(batch: Batch) -> dict[str, Any]:
    """Map token ids into the shrunk vocabulary. The mask rule goes by position, so it is kept."""
    return {
        key: torch.where(value < 0, value, value % SHRUNK_VOCABULARY)
        if key in ("input_ids", "decoder_input_ids", "labels")
        else value
        for key, value in batch.items()
    }


def _shrink(config: Any) -> dict[str, Any]:
    """Change it in place, and return the changes, with a nested config's under its name."""

    def size(name: str) -> int | None:
        value = vars(config).get(config.attribute_map.get(name, name))
        return value if type(value) is int and value > 0 else None

    def first(names: str) -> int | None:
        return next(filter(None, map(size, names.split())), None)

    sizes: dict[str, Any] = {
        name: cap
        for cap, names in _CAPS.items()
        for name in names.split()
        if (size(name) or 0) > cap
    }
    sizes.update(
        {name: SHRUNK_VOCABULARY for name in _CAPS[SHRUNK_VOCABULARY].split() if size(name)}
    )
    hidden, heads, layers = first(_HIDDEN), first(_HEADS), first(_LAYERS)
    if hidden:
        # A head keeps its width, which rotary settings are tied to.
        width = min(heads, 2) * (hidden // heads) if heads else 64
        width = -(-width // 8) * 8 if size("head_dim") else width  # Grouped experts need that.
        sizes.update({name: min(width, hidden) for name in _HIDDEN.split() if size(name)})
    for name in filter(size, _KEY_HEADS):
        sizes[name] = min(size(name), 2) if size(name) == heads else 1  # type: ignore[type-var]
    for name in ("mamba_n_heads", "attention_hidden_size"):
        if hidden and (whole := size(name)):
            sizes[name] = whole * sizes["hidden_size"] // hidden
    for name, value in vars(config).items():
        if isinstance(value, transformers.PretrainedConfig):
            sizes[name] = _shrink(value)
        elif name == "use_mamba_kernels":
            sizes[name] = False
        elif name.endswith(("_token_id", "_token_index")) and type(value) is int and value > 0:
            sizes[name] = value % SHRUNK_VOCABULARY
        elif isinstance(value, list) and len(value) == layers and "layer" in name:
            sizes[name] = [value[0], next((each for each in value if each != value[0]), value[0])]
    for name, value in list(sizes.items()):
        if not isinstance(value, dict):
            del sizes[name]
            with suppress(AttributeError, NotImplementedError):  # It is derived from the others.
                setattr(config, name, value)
                sizes[name] = value
    return sizes


def _shrink_mpt(model: dict[str, Any]) -> int:
    vocabulary = model.get("vocab_size", 50368)
    model.update(d_model=64, n_heads=2, n_layers=2, vocab_size=SHRUNK_VOCABULARY)
    model.pop("block_overrides", None)
    model.pop("head_dim", None)
    for section, key, cap in [
        ("attn_config", "kv_n_heads", 1),
        ("ffn_config", "ffn_hidden_size", 64),
        ("ffn_config", "moe_num_experts", 4),
        ("ffn_config", "moe_top_k", 2),
    ]:
        if (model.get(section) or {}).get(key):
            model[section][key] = min(model[section][key], cap)
    return vocabulary
