"""A tiny model of every language-model class that the installed Transformers has."""

import contextlib
import copy
import math

import torch
import transformers
from transformers.models.auto import modeling_auto
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

from composer_masking import disable_dropout
from tests.support import batches, reference
from tests.support.tiny import VOCAB

KINDS = {
    "CausalLM": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "Seq2SeqLM": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "MaskedLM": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "TokenClassification": modeling_auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES,
}
_SIZES = {
    32: "hidden_size d_model n_embd dim emb_dim embedding_size word_embed_proj_dim d_embed "
    "lru_width attention_hidden_size true_hidden_size intra_bottleneck_size pooler_hidden_size "
    "input_embedding_size output_embedding_size entity_emb_size embed_dim d_latents",
    24: "intermediate_size d_ff n_inner ffn_dim encoder_ffn_dim decoder_ffn_dim hidden_dim dff "
    "moe_intermediate_size shared_expert_intermediate_size ffn_hidden_size d_inner dim_ff "
    "intermediate_size_mlp feed_forward_size",
    2: "num_hidden_layers num_decoder_layers decoder_layers encoder_layers num_encoder_layers "
    "num_layers n_layers num_experts_per_tok",
    4: "num_attention_heads num_key_value_heads decoder_attention_heads encoder_attention_heads "
    "num_encoder_attention_heads num_decoder_attention_heads num_heads n_heads kv_n_heads "
    "rotary_dim num_local_experts num_experts n_routed_experts",
    8: "d_kv head_dim d_head dim_head kv_channels",
    128: "max_position_embeddings",
    VOCAB: "vocab_size decoder_vocab_size src_vocab_size tgt_vocab_size entity_vocab_size",
}
_MAMBA = {"mamba_d_state": 4, "use_mamba_kernels": False, "mamba_chunk_size": 8}
_OVERRIDES = {
    "bamba": {**_MAMBA, "mamba_n_heads": 4, "mamba_d_head": 16, "attn_layer_indices": [1]},
    "deepseek_v3": {"head_dim": 64, "first_k_dense_replace": 2, "q_lora_rank": 8},
    "esm": {"vocab_size": VOCAB},
    "jamba": {**_MAMBA, "attn_layer_offset": 1, "attn_layer_period": 2},
    "jetmoe": {"num_attention_heads": 8},
    "mamba2": {"num_heads": 8, "n_groups": 1, "state_size": 4, "chunk_size": 8},
    "nemotron": {"num_key_value_heads": 4},
    "roc_bert": {"shape_vocab_size": 8, "pronunciation_vocab_size": 8},
    "xmod": {"default_language": "en_XX"},
}
_MOST_PARAMETERS = 5_000_000


def _shrink(config):
    for size, names in _SIZES.items():
        for name in names.split():
            if isinstance(getattr(config, name, None), int):
                with contextlib.suppress(AttributeError, NotImplementedError):
                    setattr(config, name, size)
    for name, value in vars(config).items():
        if isinstance(value, transformers.PretrainedConfig):
            _shrink(value)
        elif isinstance(value, float) and ("drop" in name or "jitter" in name):
            setattr(config, name, 0.0)
    config.update({"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1, "use_cache": False})
    config.update({"initializer_range": 0.1, "init_std": 0.1, "decoder_start_token_id": 0})


def default_config(model_type):
    # Not AutoConfig, to which llm-foundry's checkpointer gives an MPT of its own.
    return getattr(transformers, CONFIG_MAPPING_NAMES[model_type])()


def tiny_model(kind, model_type, **overrides):
    config = default_config(model_type)
    _shrink(config)
    config.update({**_OVERRIDES.get(model_type, {}), **overrides})
    if kind == "TokenClassification":
        config.num_labels = VOCAB
    auto_class = getattr(transformers, f"AutoModelFor{kind}")
    with torch.device("meta"):
        size = sum(each.numel() for each in auto_class.from_config(config).parameters())
    assert size < _MOST_PARAMETERS
    torch.manual_seed(0)
    model = auto_class.from_config(config)
    disable_dropout(model)
    for name, parameter in model.named_parameters():
        if "experts" in name:  # Llama 4 leaves these uninitialised.
            torch.nn.init.normal_(parameter, std=0.1)
    return model


def batches_for(kind):
    """Labels on padding show a wrong shift, and fractional weights a wrong position."""
    batch = batches.labelled_padding()
    if kind == "Seq2SeqLM":
        batch = batches.seq2seq_with_labelled_padding()
    return batch, batches.with_loss_mask(batch)


def scoring_of(model, kind):
    """The reference's kind under which it equals the model's own loss; None if there is none."""
    batch = batches.seq2seq() if kind == "Seq2SeqLM" else batches.causal()
    with torch.no_grad():
        outputs = copy.deepcopy(model)(batch)
    for scoring in ["seq2seq"] if kind == "Seq2SeqLM" else ["causal", "masked"]:
        targets = reference.list_targets(batch, scoring)
        scores = reference.predictions(outputs["logits"], targets, scoring)
        mean = sum(reference.cross_entropies(scores, targets, batch)) / len(targets)
        if math.isclose(mean, outputs["loss"], rel_tol=1e-5):
            return scoring
    return None
