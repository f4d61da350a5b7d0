"""Attention over a prefix tree in each of its ways, against one dense mask in float64."""

from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from composer_masking.attention import blocks
from composer_masking.attention.kernels import KERNELS, CpuKernel, CudaKernel
from composer_masking.attention.sdpa import Rule, Sdpa
from composer_masking.attention.tree import Paths
from composer_masking.plan.layout import PrefixTree
from tests.models.test_families import TREE, quirky
from tests.support import kernels
from tests.support.engine import step
from tests.support.reference import language_model_reference
from tests.support.runs import assert_exact

CPU = torch.device("cpu")
BUSHY = PrefixTree(((40, 5), *[(43, 3)] * 30, (7, 2)), past=40)


@st.composite
def trees(draw):
    past = depth = draw(st.integers(0, 6))
    branches = []
    for _ in range(draw(st.integers(1, 6))):
        branches.append((draw(st.integers(0, depth)), draw(st.integers(1, 5))))
        depth = sum(branches[-1])
    return PrefixTree(tuple(branches), past)


def inputs_for(tree, **options):
    shapes = [(tree.size, 4, 8)] + [(tree.past + tree.size, 2, 8)] * 2
    return [torch.randn(shape, **options).requires_grad_() for shape in shapes]


def with_one_mask(tree, rule, query, key, value):
    path, own = list(range(tree.past)), iter(range(tree.past, len(key)))
    mask = torch.full((len(query), len(key)), -torch.inf)
    for prefix, added in tree.branches:
        del path[prefix:]
        for _ in range(added):
            path.append(next(own))
            mask[path[-1] - tree.past, path[-(rule.window or len(path)) :]] = 0
    key, value = (each.repeat_interleave(2, 1) for each in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query, key) * rule.scale
    scores = rule.cap * torch.tanh(scores / rule.cap) if rule.cap else scores
    exponentials = (scores + mask).exp()
    sinks = 0 if rule.sinks is None else rule.sinks.exp()[:, None, None]
    shares = exponentials / (exponentials.sum(-1, keepdim=True) + sinks)
    return torch.einsum("hqk,khd->qhd", shares, value)


def attention(way, tree, rule):
    paths = Paths(tree, CPU)
    if way == "sdpa":
        return partial(paths.with_copies, partial(Sdpa(), rule), rule.window)
    return partial(paths.with_kernel, KERNELS[way](rule.scale, rule.window), sinks=rule.sinks)


@pytest.mark.parametrize(
    ("way", "rule"),
    [
        *((way, Rule(0.7)) for way in ("cpu", "cuda", "sdpa")),
        *((way, Rule(0.7, window=3)) for way in ("cuda", "sdpa")),
        ("sdpa", Rule(0.7, window=3, cap=0.5)),
    ],
    ids=str,
)
@settings(max_examples=30)
@given(trees(), st.sampled_from([1, 8]), st.booleans())
def test_the_output_and_the_gradients(way, rule, tree, copies, has_sinks):
    torch.manual_seed(0)
    inputs, results = inputs_for(tree, dtype=torch.float64), []
    upstream = torch.randn_like(inputs[0])
    sinks = [torch.randn(4, dtype=torch.float64, requires_grad=True)] * has_sinks
    rule = replace(rule, sinks=sinks[0]) if has_sinks else rule
    with kernels.cuda_flash_kernel(), mock.patch.object(blocks, "_MAX_COPIES", copies):
        for attend in (attention(way, tree, rule), partial(with_one_mask, tree, rule)):
            output = attend(*inputs)
            results.append([output, *torch.autograd.grad(output, inputs + sinks, upstream)])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("way", ["cpu", "sdpa"])
def test_no_copy_of_a_prefix_is_saved_for_backward(way):
    inputs, saved = inputs_for(BUSHY), {}

    def note(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        output = attention(way, BUSHY, Rule(1.0))(*inputs)
    assert 0 < sum(saved.values()) <= 1.1 * sum(each.nbytes for each in (*inputs, output))


class Launches(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.names += [operation.__name__] * ("flash" in operation.__name__)
        return operation(*args, **(kwargs or {}))


@pytest.mark.parametrize(("window", "num_calls"), [(None, 2), (4, 1)])
def test_with_the_cuda_kernel_a_layer_takes_one_or_two_calls(window, num_calls):
    with FakeTensorMode(allow_non_fake_inputs=True), Launches() as launches:
        inputs = inputs_for(BUSHY, dtype=torch.bfloat16)
        output = attention("cuda", BUSHY, Rule(1.0, window=window))(*inputs)
        gradients = torch.autograd.grad(output, inputs, output)
    for found, like in zip([output, *gradients], [inputs[0], *inputs], strict=True):
        assert (found.shape, found.dtype) == (like.shape, torch.bfloat16)
    halves = ["forward"] * num_calls + ["backward"] * num_calls
    assert launches.names == [f"_flash_attention_{half}.default" for half in halves]


def test_the_shapes_of_that_kernel_on_cuda():
    """Without a driver, a fake CUDA tensor cannot be sliced, so this is one call on its own."""
    _, call = blocks.by_shared_keys(BUSHY, CPU)
    shapes = [(sum(call.query_lengths), 4, 8)] + [(sum(call.key_lengths), 2, 8)] * 2
    with FakeTensorMode():
        call.bounds = torch.empty(call.bounds.shape, dtype=torch.int32, device="cuda")
        inputs = [torch.empty(shape, dtype=torch.bfloat16, device="cuda") for shape in shapes]
        output, logsumexp = CudaKernel(1.0).forward(call, *inputs)
        gradients = CudaKernel(1.0).backward(call, output, *inputs, output, logsumexp)
    assert output.is_cuda and output.shape == shapes[0]
    assert (logsumexp.shape, logsumexp.dtype) == (shapes[0][:2], torch.float32)
    assert [each.shape for each in gradients] == shapes


@pytest.mark.parametrize("model_type", ["llama", "mistral"])
def test_a_step_through_a_stand_in_for_the_cuda_kernel(monkeypatch, model_type):
    monkeypatch.setitem(KERNELS, "cpu", CudaKernel)
    monkeypatch.setattr(CudaKernel, "takes", lambda *_: True)
    monkeypatch.setattr("composer_masking.attention.tree.Sdpa", lambda: missing)
    model = quirky(model_type, "sdpa")
    with kernels.cuda_flash_kernel() as kernel:
        run = step(model, TREE, max_positions=12)
    assert_exact([run], language_model_reference(model, TREE))
    assert not run.warned("skip_masked_tokens")
    assert kernel._flash_attention_backward.call_count > len(run.shapes)


def with_a_wrong_logsumexp(self, *args, forward=CpuKernel.forward):
    output, logsumexp = forward(self, *args)
    return output, 2 * logsumexp


def missing(*_):
    raise AttributeError("no such kernel")


@pytest.mark.parametrize(
    ("fault", "words"), [(with_a_wrong_logsumexp, "% off"), (missing, "no such")]
)
def test_a_kernel_that_fails_the_start_up_check_gives_way_to_sdpa(monkeypatch, fault, words):
    monkeypatch.setattr(CpuKernel, "forward", fault)
    model = quirky("llama", "sdpa")
    run = step(model, TREE, max_positions=12)
    assert_exact([run], language_model_reference(model, TREE))
    assert run.warned("attention uses SDPA") == run.warned(words) == 1 and not run.warned("is off")
