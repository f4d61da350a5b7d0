"""Tiny real models with fixed random weights and no dropout."""

import copy
import functools

import torch
import torch.nn.functional as F
import transformers
from composer import ComposerModel
from composer.metrics import LanguageCrossEntropy
from composer.models import HuggingFaceModel
from llmfoundry.metrics import TokenAccuracy
from llmfoundry.models.mpt import ComposerMPTCausalLM
from peft import LoraConfig
from torch import nn

from composer_masking.families.records import FAMILIES, FLAT

# Composer's wrapper imports every causal model. Done here, ranks get that from their server.
transformers.MODEL_FOR_CAUSAL_LM_MAPPING.values()

VOCAB = 40
SEQ2SEQ = {"t5", "mt5", "bart", "mbart", "marian", "pegasus", "m2m_100"}
MASKED = {"bert", "roberta", "xlm-roberta", "distilbert", "electra", "albert"}

RUNS_FLAT = {name for name, family in FAMILIES.items() if family.trimming == FLAT}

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
_EXTRAS = {
    "cohere2": {"sliding_window": 6, "sliding_window_pattern": 2},
    "gemma2": {"final_logit_softcapping": 2.0, "sliding_window": 6, "attn_implementation": "eager"},
    "gemma3_text": {"sliding_window": 6},
    "mistral": {"sliding_window": 6},
    "phi3": {"original_max_position_embeddings": 64},
}


def tiny_transformer(model_type, *, seed=0, auto_class=None, **overrides):
    config = transformers.AutoConfig.for_model(model_type)
    for size, names in _SIZES.items():
        for name in names.split():
            is_derived = isinstance(getattr(type(config), name, None), property)
            if hasattr(config, name) and not is_derived:
                setattr(config, name, size)
    config.update({name: 0.0 for name in vars(config) if "drop" in name})
    config.update({"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1, "use_cache": False})
    config.update({"initializer_range": 0.2, "init_std": 0.2, "decoder_start_token_id": 0})
    extras = {**_EXTRAS.get(model_type, {}), **overrides}
    attention = extras.pop("attn_implementation", None)
    config.update(extras)
    if auto_class is None:
        kind = (
            "Seq2Seq" if model_type in SEQ2SEQ else "Masked" if model_type in MASKED else "Causal"
        )
        auto_class = getattr(transformers, f"AutoModelFor{kind}LM")
    torch.manual_seed(seed)
    return auto_class.from_config(config, attn_implementation=attention)


def wrap(transformer, **options):
    metrics = [LanguageCrossEntropy(), TokenAccuracy()]
    return HuggingFaceModel(transformer, use_logits=True, metrics=metrics, **options)


def tiny_mpt(**overrides):
    torch.manual_seed(0)
    attention = {"attn_impl": "torch", **overrides.pop("attn_config", {})}
    sizes = {"d_model": 16, "n_heads": 2, "n_layers": 2, "expansion_ratio": 2, "max_seq_len": 64}
    return ComposerMPTCausalLM(
        vocab_size=VOCAB, attn_config=attention, loss_fn="torch_crossentropy", **sizes, **overrides
    )


def tiny_lora(targets):
    config = LoraConfig(r=2, target_modules=targets, init_lora_weights=False, task_type="CAUSAL_LM")
    return wrap(tiny_transformer("llama"), peft_config=config)


class OwnModel(ComposerModel):
    """A user's causal model. ``compute_loss(model, logits, batch)`` is its loss."""

    shift_labels = True

    def __init__(self, compute_loss):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(VOCAB, 8)
        self.head = nn.Linear(8, VOCAB)
        self.compute_loss = compute_loss

    def forward(self, batch):
        return self.head(self.embedding(batch["input_ids"]).cumsum(1).tanh())

    def loss(self, outputs, batch):
        return self.compute_loss(self, outputs, batch)


def token_losses(logits, batch):
    targets = batch["labels"][:, 1:]
    return F.cross_entropy(logits[:, :-1].transpose(1, 2), targets, reduction="none")


def unreduced_loss(model, logits, batch):
    return F.pad(token_losses(logits, batch), (1, 0))


def unguarded_mean(values, batch):
    scored = batch["labels"][:, 1:] != -100
    return (values * scored).sum() / scored.sum()


def tensor_loss(model, logits, batch):
    return unguarded_mean(token_losses(logits, batch), batch)


def z_loss(model, logits, batch):
    return 0.01 * unguarded_mean(logits[:, :-1].logsumexp(-1) ** 2, batch)


def tuple_loss(*args):
    return tensor_loss(*args), z_loss(*args)


def dict_loss(*args):
    return {"ce": tensor_loss(*args), "z": z_loss(*args)}


def dict_loss_with_total(*args):
    entries = dict_loss(*args)
    return {"total": entries["ce"] + entries["z"], **entries}


def folded_loss(*args):
    return sum(tuple_loss(*args))


def constant_when_empty(model, logits, batch):
    if (batch["labels"][:, 1:] == -100).all():
        return torch.tensor(0.0)
    return tensor_loss(model, logits, batch)


def self_weighted_loss(model, logits, batch):
    weights = batch["loss_mask"][:, 1:] * (batch["labels"][:, 1:] != -100)
    return (token_losses(logits, batch) * weights).sum() / weights.sum()


_BUILDERS = {
    "mpt": tiny_mpt,
    "mpt_untied": lambda: tiny_mpt(tie_word_embeddings=False, logit_scale=0.5),
    "mpt_packed": lambda: tiny_mpt(attn_config={"attn_uses_sequence_id": True, "alibi": True}),
    "lora": lambda: tiny_lora(["q_proj", "v_proj"]),
    "lora_head": lambda: tiny_lora(["q_proj", "lm_head"]),
    "mixtral_router": lambda: wrap(
        tiny_transformer("mixtral", output_router_logits=True, router_aux_loss_coef=0.01)
    ),
}


@functools.cache
def _template(name):
    return _BUILDERS[name]() if name in _BUILDERS else wrap(tiny_transformer(name))


def build_model(model):
    """A fresh model from a name, or from a loss function for an ``OwnModel``, or a copy."""
    if isinstance(model, str):
        return copy.deepcopy(_template(model))
    return copy.deepcopy(model) if isinstance(model, nn.Module) else OwnModel(model)
