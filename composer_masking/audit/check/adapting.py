"""Change a config so that it can be checked here, and say what was changed."""

from typing import Any

import torch

from composer_masking.audit.foundry.devices import replace_gpu_settings
from composer_masking.batches import Batch
from composer_masking.errors import MaskingError
from composer_masking.loss.vocabulary import compare_vocabularies

SHRUNK_VOCABULARY = 512
SHRUNK_SEQ_LEN = 1024
SHRUNK_ROWS = 8

_NOT_REPLAYED = {
    "fsdp_config": "the ranks use DDP",
    "tp_config": "the ranks use DDP",
    "compile_config": "the model runs eagerly",
    "load_path": "the model keeps its initial weights",
}
_SHRUNK_SIZES = {
    2: "num_hidden_layers num_decoder_layers decoder_layers decoder_attention_heads",
    64: "intermediate_size d_ff n_inner ffn_dim encoder_ffn_dim decoder_ffn_dim "
    "moe_intermediate_size shared_expert_intermediate_size",
    4: "num_local_experts num_experts n_routed_experts",
    1: "num_key_value_heads num_experts_per_tok",
}


def adapt(config: dict[str, Any], *, on_gpu: bool, shrink: bool) -> list[str]:
    """Change ``config`` in place, and return one line for each change."""
    changes = [
        f"{key}: left out, so {effect}"
        for key, effect in _NOT_REPLAYED.items()
        if config.pop(key, None) is not None
    ]
    precision = str(config.get("precision", "amp_bf16")).lower()
    # fp16 needs a loss scale that takes many steps to settle, and fp8 a history of its own.
    config["precision"] = precision if on_gpu and precision == "amp_bf16" else "fp32"
    if config["precision"] != precision:
        changes.append(f"precision: {precision} -> {config['precision']}")

    models = {"model": config["model"]}
    teacher = ((config.get("algorithms") or {}).get("distillation") or {}).get("teacher")
    if isinstance(teacher, dict):
        models["algorithms.distillation.teacher"] = teacher
    vocabularies = []
    for where, model in models.items():
        changes += [f"{where}.{change}" for change in replace_gpu_settings(model, on_gpu)]
        if shrink:
            vocabularies.append(_shrink(model))
            changes.append(
                f"{where}: 2 layers, 2 heads, {SHRUNK_VOCABULARY} tokens, random weights"
            )
    if len(vocabularies) == 2:
        compare_vocabularies(vocabularies, [], ("student", "teacher"))
    return changes


def shorten(config: dict[str, Any]) -> list[str]:
    """Cap the loader's width, as attention on a CPU grows with its square."""
    dataset = config["train_loader"].get("dataset") or {}
    width = dataset.get("max_seq_len") or 0
    if width <= SHRUNK_SEQ_LEN:
        return []
    dataset["max_seq_len"] = SHRUNK_SEQ_LEN
    config["tokenizer"]["kwargs"] = {
        **(config["tokenizer"].get("kwargs") or {}),
        "model_max_length": SHRUNK_SEQ_LEN,
    }
    return [f"max_seq_len: {width} -> {SHRUNK_SEQ_LEN}; give it as an override to choose another"]


def fold_tokens(batch: Batch) -> dict[str, Any]:
    """Map token ids into the shrunk vocabulary. The mask rule goes by position, so it is kept."""
    return {
        key: torch.where(value < 0, value, value % SHRUNK_VOCABULARY)
        if key in ("input_ids", "decoder_input_ids", "labels")
        else value
        for key, value in batch.items()
    }


def _shrink(model: dict[str, Any]) -> int:
    """Make the model tiny and random, and return the size of its real vocabulary."""
    if model.get("name") == "mpt_causal_lm":
        vocabulary = model.get("vocab_size", 50368)
        model.update(d_model=64, n_heads=2, n_layers=2, vocab_size=SHRUNK_VOCABULARY)
        model.pop("block_overrides", None)
        for section, key, size in [
            ("attn_config", "kv_n_heads", 1),
            ("ffn_config", "ffn_hidden_size", 64),
            ("ffn_config", "moe_world_size", 1),
        ]:
            if key in (model.get(section) or {}):
                model[section][key] = size
        return vocabulary
    if "pretrained_model_name_or_path" not in model:
        raise MaskingError(
            f"--shrink knows MPT and Hugging Face models, not {model.get('name')!r}; "
            "make the model small with overrides instead"
        )
    from transformers import AutoConfig

    real = AutoConfig.from_pretrained(
        model["pretrained_model_name_or_path"],
        trust_remote_code=model.get("trust_remote_code", True),
    ).get_text_config()
    overrides = dict(model.get("config_overrides") or {})
    vocabulary = overrides.get("vocab_size", real.vocab_size)
    # The head keeps its width, which rotary settings are tied to.
    head = getattr(real, "head_dim", None) or real.hidden_size // real.num_attention_heads
    sizes = {name: size for size, names in _SHRUNK_SIZES.items() for name in names.split()}
    sizes.update(hidden_size=2 * head, word_embed_proj_dim=2 * head, num_attention_heads=2)
    sizes.update(vocab_size=SHRUNK_VOCABULARY, decoder_vocab_size=SHRUNK_VOCABULARY)
    for name in ("pad_token_id", "decoder_start_token_id"):
        if isinstance(getattr(real, name, None), int):
            sizes[name] = getattr(real, name) % SHRUNK_VOCABULARY
    overrides.update({name: size for name, size in sizes.items() if hasattr(real, name)})
    model.update(pretrained=False, config_overrides=overrides)
    model.pop("pretrained_lora_id_or_path", None)
    return vocabulary
