"""Each model type in each layout that its record allows, against the float64 reference.

It runs on the oldest and on the newest Transformers, so it imports nothing of Composer's.
"""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from composer_masking import Engine
from composer_masking.models.records import RIGHT, family_of, masks_follow_positions
from tests.support import batches, kernels, tiny
from tests.support.batches import WIDTH, causal
from tests.support.engine import bare, build_model, step
from tests.support.marks import quick_only
from tests.support.reference import (
    count_prefixes,
    cross_entropies,
    differentiate,
    forward,
    in_float64,
    language_model_reference,
    list_targets,
    predictions,
    relative_error,
)
from tests.support.runs import TOLERANCE, assert_exact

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
# SDPA takes no sinks, and Transformers 5 does not let it drop a soft-cap.
ONLY_EAGER = {"gpt_oss", *["gemma2"] * masks_follow_positions()}
FLAT_CASES = [
    (name, kind)
    for name in sorted(tiny.RUNS_FLAT)
    for kind in ("eager", "sdpa")
    if kind == "eager" or name not in ONLY_EAGER
]


def quirky(model_type, attention):
    """Two key heads for four query heads where the type has them, and each of its quirks."""
    options = {"num_attention_heads": 4, "attn_implementation": attention}
    options |= {"head_dim": 4, "max_position_embeddings": 128} | QUIRKS.get(model_type, {})
    return tiny.tiny_transformer(model_type, **options)


def assert_flat(runs):
    for run in runs:
        assert {rows for rows, _ in run.shapes} == {1}
        assert run.last("tokens/step/shared_positions") > 0
        assert not run.warned("is off")


def expected(model, batch, kind="causal"):
    return language_model_reference(build_model(model), batch, kind)


@pytest.mark.parametrize("model_type", tiny.TYPES)
def test_every_type_is_exact_and_cheaper(model_type):
    if model_type in tiny.SEQ2SEQ:
        kind, cases = "seq2seq", [batches.seq2seq(24, decoder_keys=False)]
    elif model_type in tiny.MASKED:
        kind, cases = "masked", [batches.masked_lm()]
    else:
        kind, cases = "causal", [causal(), *[batches.left_padded()] * (model_type != "mpt")]
    for batch in cases:
        run = step(model_type, batch, max_positions=3 * WIDTH * (1 + (kind == "seq2seq")))
        assert_exact([run], expected(model_type, batch, kind))
        assert not run.warned("is off")
        assert run.last("tokens/step/head_positions") == len(list_targets(batch, kind))
        if batch is cases[0] or family_of(bare(model_type).config).trimming != RIGHT:
            assert sum(map(math.prod, run.shapes)) < 0.75 * 8 * WIDTH


@pytest.mark.parametrize(("model_type", "attention"), FLAT_CASES)
def test_every_flat_type_runs_each_prefix_once_and_is_exact(model_type, attention):
    model = quirky(model_type, attention)
    run = step(model, TREE)
    assert_exact([run], language_model_reference(model, TREE))
    assert_flat([run])
    assert run.shapes == [(1, count_prefixes(TREE))]


@pytest.mark.parametrize(
    ("model_type", "attention"),
    [
        pytest.param(name, kind, marks=[pytest.mark.slow] * is_slow)
        for name, kind in FLAT_CASES
        for is_slow in [(kind == "eager") != (name in ("gemma2", "gpt2", "gpt_oss"))]
    ],
)
def test_every_flat_type_is_exact_across_cuts(model_type, attention):
    model = quirky(model_type, attention)
    run = step(model, TREE, max_positions=9)
    assert_exact([run], language_model_reference(model, TREE))
    assert not run.warned("is off") and all(rows * width <= 9 for rows, width in run.shapes)
    once, again = (run.last(f"tokens/step/{kind}_positions") for kind in ("body", "no_grad"))
    assert 0 < again < once == count_prefixes(TREE)
    assert sum(width for _, width in run.shapes) == once + again


@pytest.mark.parametrize(
    "model_type",
    quick_only(sorted(tiny.RUNS_FLAT), ["llama", "mistral", "gemma2", "gpt2", "qwen2"]),
)
def test_flash_attention_gives_what_it_gives_without_skipping(model_type):
    model = kernels.choose_flash(bare(quirky(model_type, "eager")))
    # Or Transformers 4 and 5 look for a type to cast to.
    model.config.update({"_pre_quantization_dtype": torch.float32, "_is_quantized": True})
    model.config.dtype = torch.float32
    with kernels.flash_attention():
        own, flat = step(model, TREE, **NO_SKIPPING), step(model, TREE)
    assert relative_error(flat.gradients[0], own.gradients[0]) <= TOLERANCE
    assert_flat([flat])


def test_flash_attention_keeps_packed_documents_apart_at_any_cut():
    model, batch = bare("llama"), batches.shared_prefixes()
    right = language_model_reference(model, batch)
    mappings = [end_to_end(batch, rows) for rows in ([0, 1, 2], [3], [4, 5, 6, 7])]
    with kernels.flash_attention():
        for options in ({}, {"max_positions": 9}, NO_SKIPPING):
            run = step(kernels.choose_flash(model), mappings, shard=False, **options)
            assert_exact([run], right)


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
    model = build_model("llama").to(dtype).float()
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


def end_to_end(batch, rows, *, labels_the_starts=False):
    """These rows in one, as TRL packs them: with restarting positions, and no mask."""
    real = batch["attention_mask"][rows].bool()
    packed = {key: batch[key][rows][real][None] for key in ("input_ids", "labels")}
    packed["position_ids"] = (real.cumsum(1) - 1)[real][None]
    is_a_start = packed["position_ids"] == 0
    packed["labels"][is_a_start] = packed["input_ids"][is_a_start] if labels_the_starts else -100
    return packed


def own_gradient(model, mappings):
    """From each mapping as it is, whatever the model makes of its positions."""
    model, losses = in_float64(model), []
    for mapping in mappings:
        targets = list_targets(mapping)
        scores = predictions(forward(model, mapping).logits, targets, "causal")
        losses += cross_entropies(scores, targets, mapping)
    return differentiate(model, {"total": sum(losses) / len(losses)})


@pytest.mark.parametrize("model_type", sorted(tiny.RUNS_FLAT))
def test_packed_rows_without_a_mask_keep_what_the_model_makes_of_them(model_type):
    model, batch = bare(quirky(model_type, "eager")), batches.shared_prefixes()
    mappings = [end_to_end(batch, rows) for rows in ([0, 1, 2], [3], [4, 5, 6, 7])]
    run = step(model, mappings, shard=False)
    assert_exact([run], own_gradient(model, mappings))
    if masks_follow_positions():
        assert_exact([run], language_model_reference(model, batch))
        assert run.last("tokens/step/body_positions") == count_prefixes(batch)
    assert run.last("tokens/step/padding") == 0


@pytest.mark.parametrize("oddity", ["labelled starts", "a jump ahead", "a mask of ones"])
def test_packed_rows_that_cannot_be_taken_apart(oddity):
    batch, has_labels = batches.shared_prefixes(), oddity == "labelled starts"
    mappings = [end_to_end(batch, rows, labels_the_starts=has_labels) for rows in ([3], [0, 1, 2])]
    mappings[1]["position_ids"][:, 5:9] += 3 * (oddity == "a jump ahead")
    for mapping in mappings if oddity == "a mask of ones" else ():
        mapping["attention_mask"] = torch.ones_like(mapping["labels"])
    model = tiny.tiny_transformer("llama", attn_implementation="eager")
    assert_exact([step(model, mappings, shard=False)], own_gradient(model, mappings))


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


@pytest.mark.parametrize("chunks", [True, False])
def test_each_mappings_metrics_with_many_large_logits(chunks):
    model = tiny.tiny_transformer("phi", vocab_size=50_000, initializer_range=1.0)
    torch.nn.init.constant_(model.lm_head.bias, 20.0)
    mappings = [causal(seed=seed) for seed in (0, 1)]
    result = Engine(model, chunk_logits=chunks).forward_backward(mappings, with_metrics=True)
    for mapping, found in zip(mappings, result.metrics, strict=True):
        targets, logits = list_targets(mapping), forward(in_float64(model), mapping).logits
        entropies = torch.special.entr(
            torch.stack(predictions(logits, targets, "causal")).softmax(1)
        )
        assert found["targets"] == len(targets)
        assert found["entropy"] == pytest.approx(entropies.sum(1).mean().item(), rel=TOLERANCE)
