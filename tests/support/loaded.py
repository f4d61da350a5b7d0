"""Models as people load them on a GPU: with the Hub's kernels, Liger's layers or 4-bit weights.

The packages do their own patching. Only what needs a GPU or a download is plain PyTorch here.
"""

import contextlib
import importlib.util
import tempfile
from unittest import mock

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from transformers.models.llama import modeling_llama

from tests.support import tiny

needs_the_new_stack = pytest.mark.skipif(
    importlib.util.find_spec("liger_kernel") is None, reason="it is in the second environment"
)


def from_pretrained(model, **options):
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


def _rms_norm(hidden, weight, eps, *_):
    return weight * hidden * torch.rsqrt(hidden.square().mean(-1, keepdim=True) + eps)


class HubNorm(nn.Module):
    def forward(self, hidden_states):
        return _rms_norm(hidden_states, self.weight, self.variance_epsilon)


class HubSilu(nn.Module):
    def forward(self, input):
        return F.silu(input)


class HubSiluForInference(nn.Module):
    has_backward = False

    def forward(self, input):
        return F.silu(input.detach())


def with_hub_kernels(model):
    """Have Transformers choose kernels for this model, as it does by default on CUDA."""
    import kernels

    def repository(layer):
        made = kernels.LayerRepository(repo_id="tests/tiny", layer_name=layer.__name__, version=1)
        made.load = lambda: layer
        return made

    training, inference = kernels.Mode.TRAINING, kernels.Mode.INFERENCE
    modes = {
        "RMSNorm": dict.fromkeys([training, inference], repository(HubNorm)),
        "SiLU": {training: repository(HubSilu), inference: repository(HubSiluForInference)},
    }
    model.kernel_config = mock.Mock(
        kernel_mapping={name: {"cpu": layers} for name, layers in modes.items()},
        use_local_kernel=False,
        inherit_mapping=False,
    )
    model.set_use_kernels(True)
    return model


@contextlib.contextmanager
def ligers_kernels():
    """Let Liger patch a Llama, and take back what it sets in that model's file."""
    from liger_kernel.transformers import functional, rms_norm, rope, swiglu

    def rotated(name, query, key, cos, sin, *_):
        return rotate(query, key, cos, sin)

    def fused(hidden, weight, labels, reduction, **_):
        return F.cross_entropy(hidden @ weight.T, labels, reduction=reduction)

    rotate = modeling_llama.apply_rotary_pos_emb
    with (
        mock.patch.dict(vars(modeling_llama)),
        mock.patch.object(rms_norm.LigerRMSNormFunction, "apply", _rms_norm),
        mock.patch.object(rope, "dispatch", rotated),
        mock.patch.object(swiglu, "_swiglu_dispatch", lambda gate, up: F.silu(gate) * up),
        mock.patch.object(functional, "liger_fused_linear_cross_entropy", fused),
    ):
        yield


def qlora(compute_dtype=torch.float32):
    quantization = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=compute_dtype
    )
    model = tiny.tiny_transformer("llama", hidden_size=64, intermediate_size=64, head_dim=32)
    model = from_pretrained(model, quantization_config=quantization, device_map="cpu")
    torch.manual_seed(0)
    return peft.get_peft_model(model, tiny.lora_config("all-linear"))


def with_lora(model, **options):
    torch.manual_seed(0)
    config = tiny.lora_config(["q_proj", "v_proj"])
    vars(config).update(options)
    return peft.get_peft_model(model, config)
