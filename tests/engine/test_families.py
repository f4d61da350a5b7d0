"""Each model type in each layout that its record allows, against the float64 reference."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from composer_masking.families.records import FAMILIES, RIGHT
from tests.support import batches, kernels, models
from tests.support.batches import WIDTH, causal
from tests.support.engine import bare, step
from tests.support.marks import quick_only
from tests.support.reference import (
    count_prefixes,
    language_model_reference,
    list_targets,
    relative_error,
)
from tests.support.training import TOLERANCE, assert_exact

NO_SKIPPING = {"trim_padding": False, "sparse_logits": False}
TREE = batches.with_loss_mask(batches.shared_prefixes())
WINDOW = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
QUIRKS = {
    "cohere": {"logit_scale": 0.5},
    "gemma2": {"attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 2},
    "gemma3_text": {"sliding_window_pattern": 2, "final_logit_softcapping": 2.0},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "granite": {"logits_scaling": 3.0, "attention_multiplier": 0.7},
    **dict.fromkeys(["mixtral", "phi3", "starcoder2"], {"sliding_window": 5}),
    **dict.fromkeys(["qwen2", "qwen3", "qwen3_moe"], WINDOW),
}


def quirky(model_type, attention):
    """Two key heads for four query heads where the type has them, and each of its quirks."""
    options = {"num_attention_heads": 4, "attn_implementation": attention}
    options |= {"head_dim": 4} | QUIRKS.get(model_type, {})
    return models.wrap(models.tiny_transformer(model_type, **options))


def assert_flat(runs):
    for run in runs:
        assert {rows for rows, _ in run.shapes} == {1}
        assert run.last("tokens/step/shared_positions") > 0
        assert not run.warned("is off")


def expected(model, batch, kind="causal"):
    return language_model_reference(models.build_model(model), batch, kind)


@pytest.mark.parametrize("model_type", FAMILIES)
def test_every_type_is_exact_and_cheaper(model_type):
    if model_type in models.SEQ2SEQ:
        kind, cases = "seq2seq", [batches.seq2seq(24, decoder_keys=False)]
    elif model_type in models.MASKED:
        kind, cases = "masked", [batches.masked_lm()]
    else:
        kind, cases = "causal", [causal(), *[batches.left_padded()] * (model_type != "mpt")]
    for batch in cases:
        run = step(model_type, batch, max_positions=3 * WIDTH * (1 + (kind == "seq2seq")))
        assert_exact([run], expected(model_type, batch, kind))
        assert not run.warned("is off")
        assert run.last("tokens/step/head_positions") == len(list_targets(batch, kind))
        if batch is cases[0] or FAMILIES[model_type].trimming != RIGHT:
            assert sum(map(math.prod, run.shapes)) < 0.75 * 8 * WIDTH


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("model_type", sorted(models.RUNS_FLAT))
def test_every_flat_type_runs_each_prefix_once_and_is_exact(model_type, attention):
    model = quirky(model_type, attention)
    run = step(model, TREE)
    assert_exact([run], language_model_reference(model, TREE))
    assert_flat([run])
    assert run.shapes == [(1, count_prefixes(TREE))]


@pytest.mark.parametrize(
    "model_type",
    quick_only(sorted(models.RUNS_FLAT), ["llama", "mistral", "gemma2", "gpt2", "qwen2"]),
)
def test_flash_attention_gives_what_it_gives_without_skipping(model_type):
    model = kernels.choose_flash(bare(quirky(model_type, "eager")))
    model.config._pre_quantization_dtype = torch.float32  # Or it looks for a type to cast to.
    with kernels.flash_attention():
        own, flat = step(model, TREE, **NO_SKIPPING), step(model, TREE)
    assert relative_error(flat.gradients[0], own.gradients[0]) <= TOLERANCE
    assert_flat([flat])


def test_a_path_longer_than_one_mask(monkeypatch):
    monkeypatch.setattr("composer_masking.attention.sdpa._MASKED_QUERIES", 4)
    model = quirky("gemma2", "eager")
    assert_exact([step(model, TREE)], language_model_reference(model, TREE))


@pytest.mark.parametrize("model", ["llama", "gpt2", "mistral", "lora", "lora_head"])
def test_left_padding(model):
    batch = batches.shared_prefixes(left_padding=True)
    run = step(model, batch, max_positions=3 * WIDTH)
    assert_exact([run], expected(model, batch))
    assert_flat([run])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision_is_no_worse_than_without_skipping(dtype):
    model = models.build_model("llama").to(dtype).float()
    right = language_model_reference(model, TREE).gradient
    own, flat = step(model, TREE, dtype=dtype, **NO_SKIPPING), step(model, TREE, dtype=dtype)
    own_error, flat_error = (relative_error(run.gradients[0], right) for run in (own, flat))
    assert TOLERANCE < flat_error < own_error + torch.finfo(dtype).eps
    assert_flat([flat])


def test_without_sharing_only_the_padding_goes():
    batch = batches.shared_prefixes()
    run = step("llama", batch, share_prefixes=False)
    assert_exact([run], expected("llama", batch))
    assert run.shapes == [(1, batch["attention_mask"].sum() - 8)]


def test_a_row_with_padding_in_its_middle_is_only_trimmed():
    batch = batches.shared_prefixes()
    batch["attention_mask"][0, 3:6] = 0
    run = step("mistral", batch)
    assert_exact([run], expected("mistral", batch))
    assert run.last("tokens/step/shared_positions") == 0


@settings(max_examples=5)
@given(st.lists(st.integers(1, WIDTH), min_size=8, max_size=8), st.integers(1, 8))
def test_random_rows_are_exact_and_trimmed_to_widths_that_suit_tensor_cores(lengths, size):
    batch = causal(lengths)
    flat, trimmed = (
        step("llama", batch, remove_padding=is_flat, max_positions=size * WIDTH)
        for is_flat in (True, False)
    )
    assert_exact([flat, trimmed], expected("llama", batch))
    assert {width % 8 for _, width in trimmed.shapes} == {0}
