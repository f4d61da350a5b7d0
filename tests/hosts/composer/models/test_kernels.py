"""Flash attention, Liger, MegaBlocks and fp8, each with stand-in kernels."""

import pytest
import torch
from composer.models import HuggingFaceModel

from composer_masking import Distillation, MaskingError, SkipMaskedTokens
from composer_masking.testing import assert_microbatch_invariant
from tests.hosts.composer.support import models, shims
from tests.hosts.composer.support.cases import expected_for
from tests.hosts.composer.support.training import exact, train, train_with_flash
from tests.support import batches, kernels, reference, tiny
from tests.support.cases import WEIGHTED
from tests.support.marks import quick_only
from tests.support.reference import language_model_reference, relative_error
from tests.support.runs import assert_exact, assert_refused

PACKED = batches.packed("position_ids")
BOUNDARIES = {"mask_document_boundaries": True}


@pytest.mark.parametrize("skip", quick_only([False, True], [True]))
def test_flash_attention_keeps_documents_apart_in_every_cut(alone_and_on_two_ranks, skip):
    expected = language_model_reference(models.build_model("llama"), batches.unpacked())
    runs = alone_and_on_two_ranks(train_with_flash, "llama", PACKED, exact(skip, **BOUNDARIES))
    assert_exact(runs, expected)
    assert runs[0].last("tokens/step/total") == sum(batches.LENGTHS)
    with kernels.flash_attention():
        model, algorithms = (
            kernels.choose_flash(models.build_model("llama")),
            exact(skip, **BOUNDARIES),
        )
        assert assert_microbatch_invariant(model, PACKED, algorithms=algorithms).passed


def test_control_flash_attention_depends_on_the_cut_in_stock():
    batch = {**PACKED, "labels": PACKED["labels"].where(PACKED["attention_mask"] == 1, -100)}
    options = {"foundry_counts": True, "accumulate_train_batch_on_tokens": True}
    by_row, whole = (
        train_with_flash("llama", batch, microbatch_size=size, **options) for size in (1, 8)
    )
    assert relative_error(by_row.gradients[0], whole.gradients[0]) > 0.1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"attention_mask": PACKED["attention_mask"].flip(1)}, "not padded on the right"),
        ({"position_ids": PACKED["position_ids"] + 1}, "does not start at 0"),
        ({"position_ids": (torch.arange(32) - 1).clamp(min=0).repeat(8, 1)}, "never fall"),
    ],
)
def test_packing_that_flash_attention_would_read_by_the_cut_is_refused(change, message):
    assert_refused(
        [train_with_flash("llama", PACKED | change, exact(), catch=MaskingError)], message
    )


def test_rows_that_are_not_packed_reach_flash_attention_as_they_are():
    batch = batches.left_padded()
    expected = language_model_reference(models.build_model("llama"), batch)
    assert_exact(
        [train_with_flash("llama", batch, exact(skip)) for skip in (False, True)], expected
    )


@pytest.mark.parametrize("skip", [False, True])
def test_a_cross_entropy_that_overwrites_the_logits_gets_the_right_weights(skip):
    expected = expected_for("fractional")
    model = HuggingFaceModel(tiny.tiny_transformer("llama"))
    with kernels.ligers_cross_entropy():
        run = train(model, WEIGHTED, exact(skip))
        teacher = Distillation(tiny.tiny_transformer("gpt2"))
        distilled = train(model, WEIGHTED, [teacher, *exact(skip)], catch=MaskingError)
    assert_exact([run], expected._replace(losses={}))
    assert run.warned("is logged as its own unweighted mean") == 1
    assert_refused([distilled], "may have been overwritten")


def test_a_fused_head_is_exact_with_equal_weights_and_refused_with_others():
    model = HuggingFaceModel(kernels.with_ligers_fused_head(tiny.tiny_transformer("llama")))
    run = train(model, batches.labelled_padding(), exact(skip=True))
    assert_exact([run], expected_for("labelled_padding"))
    assert_refused(
        [train(model, WEIGHTED, exact(), catch=MaskingError)], "turn off any fused kernel"
    )


def train_with_megablocks(batch, **options):
    model = models.build_model("mpt")
    with kernels.megablocks(model):
        return train(model, batch, exact(skip=True), **options)


@pytest.mark.parametrize(
    "batch", [batches.without_targets(range(4)), WEIGHTED], ids=["empty", "weights"]
)
def test_megablocks_loss_survives_a_microbatch_without_targets(on_ranks, batch):
    model, real = reference.in_float64(models.build_model("mpt")), batch["attention_mask"].sum(1)
    cross_entropy, lbl = language_model_reference(model, batch), 0
    with kernels.megablocks(model):
        for row in range(8):
            rows = {key: value[row : row + 1] for key, value in batch.items()}
            share = real[row].double() / real.sum()
            lbl = lbl + share * model.loss(reference.forward(model, rows), rows)["lbl"]
    balance = reference.differentiate(model, {"lbl": lbl})
    losses = {"loss": cross_entropy.losses["total"], "lbl": balance.losses["lbl"]}
    expected = reference.Expected(cross_entropy.gradient + balance.gradient, losses)
    assert_exact(on_ranks(train_with_megablocks, batch, microbatch_size=1), expected)


def train_in_fp8(batch, is_flat=True, **options):
    algorithms = [SkipMaskedTokens(remove_padding=is_flat)]
    with shims.fp8() as prepare:
        return train("llama", batch, algorithms, prepare=prepare, **options)


@pytest.mark.parametrize("is_flat", [False, True])
def test_every_microbatch_suits_fp8(alone_and_on_two_ranks, is_flat):
    runs = alone_and_on_two_ranks(train_in_fp8, batches.without_targets(range(4)), is_flat)
    assert_exact(runs, expected_for("empty_rank"))
    assert {width % 16 for run in runs for _, width in run.shapes} == {0}
    assert not any(run.warned("padding is off") for run in runs)


def test_a_width_that_suits_fp8_only_in_stocks_rows_is_not_trimmed(two_ranks):
    batch = {key: value[:6, :24] for key, value in batches.causal().items()}
    runs = two_ranks.run(train_in_fp8, batch, microbatch_size=2, cut=2)
    assert_exact(runs, language_model_reference(models.build_model("llama"), batch))
    assert [run.shapes for run in runs] == [[(2, 24)] * 2] * 2
    assert runs[0].warned("fp8 needs the loader's width to be a multiple of 16") == 1
