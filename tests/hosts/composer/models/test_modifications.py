"""A model that someone has changed gets the gradient that it would get without skipping."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import transformers
from composer import Callback
from composer.utils import dist
from torch import nn
from transformers.loss import loss_utils
from transformers.trainer_utils import neftune_post_forward_hook

from composer_masking.attention.tree import TreeAttention
from tests.engine.test_refusals import smoothed_cross_entropy
from tests.hosts.composer.support import models
from tests.hosts.composer.support.training import exact, train
from tests.support import batches, tiny
from tests.support.reference import language_model_reference, relative_error
from tests.support.runs import TOLERANCE, assert_exact

BATCH = batches.shared_prefixes()


def assert_as_without_skipping(model, *, callbacks=list):
    """Over three steps, as what starts at zero shows only once it has learnt. Returns the run."""
    plain, skipping = (
        train(model, [BATCH] * 3, exact(skip), lr=0.1, callbacks=callbacks(), reads_logits=False)
        for skip in (False, True)
    )
    for ours, right in zip(skipping.gradients, plain.gradients, strict=True):
        assert relative_error(ours, right) <= TOLERANCE
    return skipping


class LearntTemperature(nn.Module):
    def __init__(self, linear):
        super().__init__()
        self.linear, self.scale = linear, nn.Parameter(torch.ones(()))

    def forward(self, hidden):
        return self.linear(hidden) * self.scale


def test_a_head_with_a_learnt_scale():
    model = models.build_model("llama")
    model.model.lm_head = LearntTemperature(model.model.lm_head)
    run = assert_as_without_skipping(model)
    assert run.warned("sparse_logits is off, because lm_head is a LearntTemperature") == 1


class MixesNeighbours(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = nn.Parameter(torch.zeros(16))

    def forward(self, hidden):
        return hidden + self.gate * F.pad(hidden, (0, 0, 1, -1))


class ScalesEachPosition(MixesNeighbours):
    is_positionwise = True

    def forward(self, hidden):
        return hidden + self.gate * hidden


def with_module(module):
    model = models.build_model("llama")
    layer = model.model.model.layers[0]
    layer.mlp = nn.Sequential(layer.mlp, module)
    return model


def test_a_module_that_starts_at_zero_is_named():
    run = assert_as_without_skipping(with_module(MixesNeighbours()))
    assert run.warned("trim_padding is off, because model.layers.0.mlp.1 is a MixesNeighbours") == 1
    assert run.warned("is off") == 1


def test_one_of_pytorchs_own_modules_that_mixes_positions_is_named():
    model = models.build_model("llama")
    model.model.model.layers[0].unused_so_far = nn.Conv1d(16, 16, 2).requires_grad_(False)
    assert train(model, BATCH, exact(True)).warned("unused_so_far is a Conv1d") == 1


def test_a_module_may_declare_that_it_treats_each_position_alone():
    run = assert_as_without_skipping(with_module(ScalesEachPosition()))
    assert not run.warned("is off") and run.last("tokens/step/shared_positions") > 0


def test_a_false_declaration_fails_the_start_up_check():
    module = MixesNeighbours()
    module.is_positionwise, module.gate.data = True, torch.ones(16)
    run = assert_as_without_skipping(with_module(module))
    assert run.warned("outside the linear layers, because on a tiny input its gradient was") == 1


def doubles_the_gradient(module, gradients):
    return (2 * gradients[0],)


def adds_the_column(module, args, output):
    return output + 0.1 * torch.arange(output.shape[1])[:, None]


def adds_the_column_in_place(module, args, output):
    output += 0.1 * torch.arange(output.shape[1])[:, None]


def reverses_the_gradient(module, args, output):
    if output.requires_grad:
        output.register_hook(lambda gradient: gradient.flip(1))


class AddsAHook(Callback):
    def __init__(self, hook, step):
        self.hook, self.step = hook, step

    def batch_start(self, state, logger):
        if state.timestamp.batch == self.step:
            state.model.model.model.layers[0].mlp.register_forward_hook(self.hook)


def test_a_backward_hook_on_the_head():
    model = models.build_model("llama")
    model.model.lm_head.register_full_backward_pre_hook(doubles_the_gradient)
    assert assert_as_without_skipping(model).warned("the hook doubles_the_gradient on model.lm")


@pytest.mark.parametrize("step", [0, 2])
@pytest.mark.parametrize("hook", [adds_the_column, adds_the_column_in_place, reverses_the_gradient])
def test_a_hook_that_acts_is_named_whenever_it_comes(hook, step):
    run = assert_as_without_skipping("llama", callbacks=lambda: [AddsAHook(hook, step)])
    assert run.warned(f"trim_padding is off, because the hook {hook.__name__} on") == 1


def test_a_hook_that_only_looks_may_stay_and_is_left_as_it_was():
    def looks(module, args, output):
        seen.append(module)

    seen = []
    run = assert_as_without_skipping("llama", callbacks=lambda: [AddsAHook(looks, 0)])
    assert not run.warned("is off")
    assert list(seen[-1]._forward_hooks.values()) == [looks]


class TrainsOnAnActivation(Callback):
    def fit_start(self, state, logger):
        state.model.model.model.norm.register_forward_hook(self.keep)

    def keep(self, module, args, output):
        self.kept = output

    def after_loss(self, state, logger):
        state.loss = state.loss + self.kept.square().mean()


def test_a_hook_that_feeds_the_loss():
    run = assert_as_without_skipping("llama", callbacks=lambda: [TrainsOnAnActivation()])
    assert run.warned("TrainsOnAnActivation.keep on model.model.norm may have kept")


class RescalesLoRA(Callback):
    def batch_end(self, state, logger):
        state.model.model.get_output_embeddings().scaling["default"] *= 3


def test_a_lora_scale_on_the_head_that_changes_in_mid_run():
    with mock.patch("composer_masking.heads.products.CHUNK_BYTES", 256):
        run = assert_as_without_skipping("lora_head", callbacks=lambda: [RescalesLoRA()])
    assert not run.warned("is off")


def test_a_patched_cross_entropy():
    with mock.patch.object(loss_utils, "fixed_cross_entropy", smoothed_cross_entropy):
        run = assert_as_without_skipping("llama")
    assert run.warned("fixed_cross_entropy has been patched")


def test_a_patched_function_of_the_family():
    llama = transformers.models.llama.modeling_llama
    with mock.patch.object(llama, "rotate_half", lambda values: values.roll(1, 2)):
        run = assert_as_without_skipping("llama")
    assert run.warned("modeling_llama.rotate_half has been patched")


@pytest.mark.parametrize("size", [1, 8])
def test_neftunes_noise_has_one_size_at_any_cut(size):
    model, noises = models.build_model("llama"), []
    embedding = model.model.get_input_embeddings()
    embedding.neftune_noise_alpha = 5
    embedding.register_forward_hook(neftune_post_forward_hook)

    class Measure(Callback):
        def batch_start(self, state, logger):
            state.model.model.get_input_embeddings().register_forward_hook(self.note)

        def note(self, module, args, output):
            noises.append(float((output - module.weight[args[0]]).abs().max()))

    run = train(model, BATCH, exact(skip=True), callbacks=[Measure()], microbatch_size=size)
    assert run.warned("the hook neftune_post_forward_hook")
    assert noises == pytest.approx([5 / (batches.WIDTH * 16) ** 0.5] * (8 // size), rel=0.02)


def test_a_window_that_the_flat_layout_misreads_fails_the_start_up_check():
    """The real window is far wider than the check's rows."""
    window = {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 0}
    model = models.wrap(tiny.tiny_transformer("qwen3", **window))
    rule = TreeAttention._rule
    with mock.patch.object(TreeAttention, "_rule", lambda *a: replace(rule(*a), window=None)):
        run = train(model, BATCH, exact(skip=True))
    assert_exact([run], language_model_reference(model, BATCH))
    assert run.warned("outside the linear layers, because on a tiny input its gradient was") == 1


def test_a_transformers_newer_than_the_tests_is_not_refused_for_its_number():
    with mock.patch("transformers.__version__", "9.0.0"):
        run = train("llama", BATCH, exact(skip=True))
    assert_exact([run], language_model_reference(models.build_model("llama"), BATCH))
    assert run.last("tokens/step/shared_positions") > run.warned("is off") == 0


def train_long_rope(widths):
    rope = {"type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    options = {"rope_scaling": rope, "original_max_position_embeddings": 24}
    model = models.wrap(tiny.tiny_transformer("phi3", **options))
    batch = {key: value[:, : widths[dist.get_global_rank()]] for key, value in BATCH.items()}
    return train(model, batch, exact(skip=True))


@pytest.mark.parametrize(("widths", "is_named"), [((32, 18), True), ((24, 18), False)])
def test_long_rope_past_its_original_maximum_depends_on_the_cut(two_ranks, widths, is_named):
    for run in two_ranks.run(train_long_rope, widths):
        assert run.warned("the gradient depends on the cut") == is_named
