"""Every stage stays on for a model as people load it. It runs on both stacks."""

import peft
import pytest
import torch

from composer_masking import Engine
from tests.support import batches, loaded, tiny
from tests.support.engine import assert_as_stock, gradient_of, stock_gradient
from tests.support.loaded import needs_the_new_stack
from tests.support.reference import relative_error
from tests.support.runs import TOLERANCE

TREE = batches.shared_prefixes()
EVERY_STAGE = tuple(
    "trim_padding sparse_logits remove_padding share_prefixes keep_keys chunk_logits".split()
)


def assert_every_stage(model, **options):
    result, warnings = assert_as_stock(model, TREE, max_positions=12, **options)
    assert result.stages == EVERY_STAGE and "is off" not in warnings
    assert result.counts["no_grad_positions"] > 0


@needs_the_new_stack
def test_the_hubs_kernels():
    model = loaded.with_hub_kernels(tiny.build_model("llama").train())
    assert model.model.norm.forward.__func__ is loaded.HubNorm.forward
    assert_every_stage(model)


@needs_the_new_stack
def test_a_patch_on_top_of_a_hub_kernel_is_still_a_patch():
    model = loaded.with_hub_kernels(tiny.build_model("llama").train())
    kernel = model.model.norm.forward
    model.model.norm.forward = lambda hidden: kernel(hidden + hidden.roll(1, 1))
    assert "model.norm.forward has been patched" in assert_as_stock(model, TREE)[1]


@needs_the_new_stack
def test_the_kernels_for_training_are_back_after_an_evaluation():
    model = loaded.with_hub_kernels(tiny.build_model("llama").train())
    engine = Engine(model)
    engine.evaluate(TREE)
    engine.forward_backward(TREE)
    expected = stock_gradient(tiny.build_model("llama"), TREE)
    assert relative_error(gradient_of(model), expected) <= TOLERANCE


@needs_the_new_stack
@pytest.mark.parametrize("is_built_first", [True, False])
def test_ligers_layers(is_built_first):
    from liger_kernel.transformers import apply_liger_kernel_to_llama

    with loaded.ligers_kernels():
        model = tiny.tiny_transformer("llama") if is_built_first else None
        apply_liger_kernel_to_llama(model=model, fused_linear_cross_entropy=False)
        model = model or tiny.tiny_transformer("llama")
        assert "Liger" in repr(model.model.norm)
        assert_every_stage(model)


@needs_the_new_stack
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.05)])
def test_qlora(dtype, tolerance):
    model = loaded.qlora(dtype)
    layer = model.base_model.model.model.layers[0].mlp.up_proj.base_layer
    assert type(layer).__name__ == "Linear4bit"
    Engine(model).evaluate(TREE)
    assert_every_stage(model, tolerance=tolerance)
    assert layer.compute_dtype == dtype


@pytest.mark.parametrize("is_tied", [True, False])
def test_trainable_tokens(is_tied):
    model = tiny.tiny_transformer("llama", tie_word_embeddings=is_tied)
    assert_every_stage(loaded.with_lora(model, trainable_token_indices=[3, 5, 7, 11]))


@pytest.mark.skipif(not hasattr(peft.LoraConfig(), "ensure_weight_tying"), reason="an old PEFT")
def test_a_saved_embedding_that_stays_tied():
    model = tiny.tiny_transformer("llama", tie_word_embeddings=True)
    options = {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}
    assert_every_stage(loaded.with_lora(model, **options))
