"""Exactness on a real GPU, for `make test-gpu`. The same tests run on a CPU in `make test-slow`."""

from functools import partialmethod

import pytest
import torch
from composer.devices import DeviceGPU

from composer_masking import Distillation, Engine, SkipMaskedTokens
from composer_masking.engine.kernel_check import kernel_error
from tests.hosts.composer.support import models
from tests.hosts.composer.support.cases import CASES, expected_for
from tests.hosts.composer.support.objectives import distillation_reference
from tests.hosts.composer.support.shims import half_precision_on_cpu
from tests.hosts.composer.support.training import evaluator, exact, train
from tests.models.test_families import QUIRKS, TREE, assert_flat
from tests.support import kernels, tiny
from tests.support.engine import bare, gradient_of
from tests.support.reference import language_model_reference, relative_error
from tests.support.runs import TOLERANCE, assert_exact

pytestmark = pytest.mark.parametrize(
    "device",
    [pytest.param("gpu", marks=pytest.mark.gpu), pytest.param("cpu", marks=pytest.mark.slow)],
)
each_type = pytest.mark.parametrize("model_type", sorted(tiny.RUNS_FLAT))


@pytest.fixture(autouse=True)
def in_full_float32(monkeypatch):
    """Composer's GPU device turns TF32 on, which has only the digits of float16."""
    build = DeviceGPU.__init__
    monkeypatch.setattr(DeviceGPU, "__init__", partialmethod(build, allow_tf32=False))


def with_fusable_heads(model_type, attention="sdpa"):
    """The fused kernels of attention take no smaller head."""
    sizes = {"hidden_size": 64, "num_attention_heads": 4, "head_dim": 16, "initializer_range": 0.05}
    options = {**sizes, "attn_implementation": attention, **QUIRKS.get(model_type, {})}
    return models.wrap(tiny.tiny_transformer(model_type, **options))


def train_in_bf16(device, *args):
    if device == "gpu":
        return train(*args, device=device, precision="amp_bf16")
    with half_precision_on_cpu(torch.bfloat16) as prepare:
        return train(*args, device=device, prepare=prepare)


@pytest.mark.parametrize("skip", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_every_case_in_float32(device, name, skip):
    case = CASES[name]
    algorithms = exact(skip, **case.options)
    run = train(case.model, case.batch, algorithms, device=device, precision="fp32")
    assert_exact([run], expected_for(name))


@each_type
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_shared_prefixes_in_float32(device, model_type, attention):
    model = with_fusable_heads(model_type, attention)
    run = train(model, TREE, exact(skip=True), device=device, precision="fp32")
    assert_exact([run], language_model_reference(model, TREE))
    assert_flat([run])


@each_type
@pytest.mark.parametrize("attention", ["sdpa", "flash_attention_2"])
def test_shared_prefixes_in_bf16(device, model_type, attention):
    model = with_fusable_heads(model_type, "sdpa" if attention == "sdpa" else "eager")
    expected = language_model_reference(model, TREE).gradient
    if attention != "sdpa":
        pytest.importorskip("flash_attn")
        if device == "cpu":
            pytest.skip("flash-attn has no CPU kernel")
        kernels.choose_flash(model)
    own, flat = (train_in_bf16(device, model, TREE, exact(skip)) for skip in (False, True))
    own_error, flat_error = (relative_error(run.gradients[0], expected) for run in (own, flat))
    assert TOLERANCE < flat_error < own_error + torch.finfo(torch.bfloat16).eps
    assert_flat([flat])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("shape", [(4, 4, 16), (9, 3, 64), (8, 1, 256)], ids=str)
def test_the_flash_kernel_against_sdpa(device, dtype, shape):
    error = kernel_error(torch.device("cuda" if device == "gpu" else "cpu"), dtype, *shape)
    assert 0 < error <= 2 * torch.finfo(dtype).eps


@each_type
def test_kept_keys_in_float32_and_bf16(device, model_type):
    model = with_fusable_heads(model_type)
    expected = language_model_reference(model, TREE)
    cut = [SkipMaskedTokens(max_positions=9)]
    assert_exact([train(model, TREE, cut, device=device, precision="fp32")], expected)
    own, kept = (train_in_bf16(device, model, TREE, each) for each in (exact(), cut))
    own_error, error = (relative_error(run.gradients[0], expected.gradient) for run in (own, kept))
    assert TOLERANCE < error < own_error + torch.finfo(torch.bfloat16).eps
    assert kept.last("tokens/step/no_grad_positions") and not kept.warned("skip_masked_tokens")


def test_distillation_and_evaluation(device):
    teacher = tiny.tiny_transformer("gpt2")
    expected = distillation_reference("llama", teacher, TREE, temperature=1.0, alpha=0.5)
    options = {"device": device, "precision": "fp32", "eval_dataloader": evaluator(TREE)}
    own, flat = (
        train("llama", TREE, [Distillation(teacher), *exact(skip)], **options)
        for skip in (False, True)
    )
    assert_exact([own, flat], expected)
    key = "metrics/eval/LanguageCrossEntropy"
    assert flat.last(key) == pytest.approx(own.last(key), rel=TOLERANCE)


@pytest.mark.parametrize("name", ["fractional", "lora_head", "t5"])
def test_the_engine_in_float32_and_under_a_scaler(device, name):
    device, case = "cuda" if device == "gpu" else "cpu", CASES[name]
    for is_half, tolerance in [(False, TOLERANCE), (True, 8 * torch.finfo(torch.float16).eps)]:
        model = bare(case.model).to(device)
        scaler = torch.amp.GradScaler(device, init_scale=1024, enabled=is_half)
        with torch.autocast(device, torch.float16, enabled=is_half):
            Engine(model, max_positions=64, scaler=scaler).forward_backward(case.batch)
        gradient = gradient_of(model) / scaler.get_scale()
        assert relative_error(gradient, expected_for(name).gradient) <= tolerance
