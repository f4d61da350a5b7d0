import math
from types import MappingProxyType

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from composer_masking import (
    MaskingError,
    build_loss_mask,
    get_num_tokens_in_batch,
    get_token_counts,
)
from tests.support import strategies
from tests.support.reference import list_targets

X = -100


def batch_of(**rows):
    return {key: torch.tensor(value) for key, value in rows.items()}


@pytest.mark.parametrize(
    ("batch", "options", "expected"),
    [
        (batch_of(labels=[[1, 2, 3, 4, 5]]), {}, [[0, 1, 1, 1, 1]]),
        (batch_of(labels=[[1] * 4] * 2), {"shift_labels": False}, [[1] * 4] * 2),
        (
            batch_of(labels=[[5, 6, 7] + [0] * 5], attention_mask=[[1] * 3 + [0] * 5]),
            {},
            [[0, 1, 1, 0, 0, 0, 0, 0]],
        ),
        (batch_of(labels=[[X, X, 0]], attention_mask=[[1, 1, 0]]), {}, [[0, 0, 0]]),
        (
            batch_of(labels=[[5, 6, 1, 1, 1]], attention_mask=[[1, 1, 1, 0, 0]]),
            {},
            [[0, 1, 1, 0, 0]],
        ),
        (batch_of(labels=[[0, 5, 6, 7]], attention_mask=[[0, 1, 1, 1]]), {}, [[0, 0, 1, 1]]),
        (
            batch_of(labels=[[1] * 5], sequence_id=[[0, 0, 0, 1, 1]]),
            {"mask_document_boundaries": True},
            [[0, 1, 1, 0, 1]],
        ),
        (
            batch_of(labels=[[1] * 5] * 2, position_ids=[[0, 1, 2, 0, 1]]),
            {"mask_document_boundaries": True},
            [[0, 1, 1, 0, 1]] * 2,
        ),
        (batch_of(labels=[[1] * 5], sequence_id=[[0, 0, 0, 1, 1]]), {}, [[0, 1, 1, 1, 1]]),
        (
            batch_of(
                labels=[[1] * 3], attention_mask=[[1, 0, 0]], decoder_attention_mask=[[1, 1, 0]]
            ),
            {},
            [[1, 1, 0]],
        ),
        (
            batch_of(labels=[[1] * 3], attention_mask=[[1, 0, 0]]),
            {"is_encoder_decoder": True},
            [[1, 1, 1]],
        ),
        (batch_of(labels=[[1, 0, 2]]), {"ignore_index": 0}, [[0, 0, 1]]),
        (batch_of(labels=[[1, 1], [1, 1]], loss_mask=[0.5, 2.0]), {}, [[0, 0.5], [0, 2]]),
    ],
    ids="causal seq2seq padding only_padding pad_is_eos left packed positions packed_unmasked "
    "decoder_mask encoder_mask ignore_index per_row".split(),
)
def test_worked_cases(batch, options, expected):
    assert build_loss_mask(MappingProxyType(batch), **options).tolist() == expected


def test_counts_ignore_what_the_batch_has_cached():
    real = torch.arange(8) < torch.tensor([[3], [5]])
    labels = torch.where(real & ~real.roll(-2, 1), 1, X)
    batch = {"attention_mask": real, "labels": labels, "total_tokens": [9, 9]}
    batch["loss_generating_tokens"] = [9, 9]
    for token_type, count in {"total": 8, "Padding": 8, "loss_generating": 4}.items():
        assert get_num_tokens_in_batch(batch, token_type) == count


@pytest.mark.parametrize(
    ("batch", "total", "padding"),
    [
        (batch_of(input_ids=[[1, 2, 3]]), 3, 0),
        (batch_of(input_ids=[[1, 2]], attention_mask=[[1, 0]], labels=[[4, X, 5, X]]), 4, 2),
    ],
    ids=["no_labels", "decoder_padded_by_its_labels"],
)
def test_totals(batch, total, padding):
    counts = [
        get_num_tokens_in_batch(batch, kind, shift_labels=False) for kind in ("total", "padding")
    ]
    assert counts == [total, padding]


@settings(max_examples=300)
@given(strategies.batches(), st.booleans())
def test_the_rule_equals_the_reference_for_any_mix_of_masks(drawn, boundaries):
    batch, kind = drawn
    options = {"shift_labels": kind == "causal", "mask_document_boundaries": boundaries}
    before = {key: value.clone() for key, value in batch.items()}
    mask = build_loss_mask(batch, **options)

    targets = list_targets(batch, kind, boundaries)
    expected = torch.zeros(batch["labels"].shape, dtype=mask.dtype)
    for target in targets:
        expected[target.row, target.column] = target.weight
    assert mask.is_floating_point()
    assert torch.equal(mask, expected)
    assert all(torch.equal(batch[key], before[key]) for key in batch)

    written = {**batch, "labels": batch["labels"].masked_fill(mask == 0, X), "loss_mask": mask}
    assert torch.equal(build_loss_mask(written, **options), mask)

    total, scored, padding = (
        get_num_tokens_in_batch(batch, token_type, **options)
        for token_type in ("total", "loss_generating", "padding")
    )
    assert {type(total), type(scored), type(padding)} == {int}
    assert scored == len(targets)
    real = int(batch.get("attention_mask", batch["input_ids"]).double().sum())
    slots = batch["input_ids"].numel()
    if kind == "seq2seq":
        slots += mask.numel()
        for row, labels in enumerate(batch["labels"].tolist()):
            if "decoder_attention_mask" in batch:
                real += int(batch["decoder_attention_mask"][row].double().sum())
            else:
                real += max((at + 1 for at, label in enumerate(labels) if label != X), default=0)
    assert (total, padding) == (real, slots - real)


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        (batch_of(input_ids=[[1]]), "no 'labels', only .'input_ids'.; have the collator"),
        (torch.ones(1), "is a Tensor; have the collator return a mapping"),
        ((torch.ones(1),), "no labels are at 1, as the batch is a tuple of length 1"),
        (batch_of(labels=[[[1, 2]]]), r"labels is a tensor of shape \(1, 1, 2\)"),
        (batch_of(labels=[[1, 2]], loss_mask=[[1, 1, 1]]), r"loss_mask has shape \(1, 3\) but"),
        (batch_of(labels=[[1, 2]], attention_mask=[[1]]), "attention_mask is a tensor of shape"),
        (batch_of(labels=[[1, 2]], input_ids=[[1]]), "input_ids is a tensor of shape"),
        (batch_of(labels=[[1, 2]], loss_mask=[[1, -1]]), r"loss_mask holds -1 at \(0, 1\)"),
        (batch_of(labels=[[1, 2]], loss_mask=[[math.nan, 1]]), "loss_mask holds nan"),
        (batch_of(labels=[[1, 2]], loss_mask=[math.inf]), "loss_mask holds inf"),
        (batch_of(labels=[[1, 2]], attention_mask=[[0, -math.inf]]), "attention_mask holds -inf"),
        ({"labels": torch.ones(1, 2), "loss_mask": "all"}, "loss_mask is a str"),
    ],
)
def test_bad_batches_are_refused(batch, message):
    with pytest.raises(MaskingError, match=message):
        build_loss_mask(batch)


def get_inner(batch):
    return batch["inner"]["y"]


@pytest.mark.parametrize(
    ("wrap", "target_key"),
    [
        (lambda labels: ("inputs", labels), None),
        (lambda labels: [labels, "inputs"], 0),
        (lambda labels: {"y": labels, "labels": "something else"}, "y"),
        (lambda labels: {"inner": {"y": labels}}, (get_inner, lambda batch, labels: batch)),
    ],
)
def test_target_key_says_where_the_labels_are(wrap, target_key):
    batch = wrap(torch.tensor([[5, X, 7]]))
    assert build_loss_mask(batch, target_key=target_key).tolist() == [[0, 0, 1]]
    counts = {"total": 3, "loss_generating": 1, "padding": 0}
    assert get_token_counts(batch, target_key=target_key) == counts


def test_one_label_per_row_never_shifts():
    batch = batch_of(labels=[1, X, 0], loss_mask=[0.5, 1, 2], attention_mask=[[1, 0]] * 3)
    assert build_loss_mask(batch).tolist() == [0.5, 0, 2]
    assert get_token_counts(batch) == {"total": 3, "loss_generating": 2, "padding": 3}


def test_an_unknown_token_type_is_refused():
    with pytest.raises(MaskingError, match="token_type is 'real'; use one of 'total'"):
        get_num_tokens_in_batch(batch_of(labels=[[1]]), "real")
