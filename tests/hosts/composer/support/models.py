"""Tiny real models for Composer."""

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
from torch import nn

from tests.support.tiny import LORA_TARGETS, VOCAB, lora_config, tiny_transformer

# Composer's wrapper imports every causal model. Done here, ranks get that from their server.
transformers.MODEL_FOR_CAUSAL_LM_MAPPING.values()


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
    return wrap(tiny_transformer("llama"), peft_config=lora_config(targets))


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
    **{name: functools.partial(tiny_lora, targets) for name, targets in LORA_TARGETS.items()},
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
