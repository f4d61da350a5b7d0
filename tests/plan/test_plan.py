"""Plans and layouts on their own, without a Trainer or a model."""

import dataclasses
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from composer_masking.config import CustomMask
from composer_masking.plan.plan import RankStats
from tests.support import batches
from tests.support.planning import layouts, plans_for, ragged_batches, sizes
from tests.support.reference import list_targets, target_shares


def predicting_tokens(microbatch):
    """Every input is unique, so the token at a prediction's position says where that came from."""
    inputs = microbatch.batch.get("decoder_input_ids", microbatch.batch["input_ids"])
    return inputs.flatten()[microbatch.targets.positions].tolist()


@given(ragged_batches(), layouts, sizes, st.sampled_from(["token_mean", "sequence_mean"]))
def test_each_target_is_laid_out_once_with_its_label_weight_and_prediction(
    case, layout, size, reduction
):
    batch, kind = case
    (plan,) = plans_for(batch, kind, layout, size, reduction=reduction)
    found = sorted(
        target
        for each in plan.microbatches
        for target in zip(
            predicting_tokens(each),
            each.targets.labels.tolist(),
            (each.targets.weights / (plan.global_counts.weight or 1)).tolist(),
            strict=True,
        )
    )
    targets, inputs = list_targets(batch, kind), batch.get("decoder_input_ids", batch["input_ids"])
    expected = sorted(
        (int(inputs[row, column - (kind == "causal")]), int(batch["labels"][row, column]), share)
        for (row, column, *_), share in zip(targets, target_shares(targets, reduction), strict=True)
    )
    assert [each[:2] for each in found] == [each[:2] for each in expected]
    assert [each[2] for each in found] == pytest.approx([each[2] for each in expected])
    num_labelled = sum(int((each.batch["labels"] != -100).sum()) for each in plan.microbatches)
    assert num_labelled == len(targets)


@given(ragged_batches(), layouts, sizes)
def test_a_target_keeps_its_context_and_its_position(case, layout, size):
    batch, kind = case
    (plan,) = plans_for(batch, kind, layout, size)
    for microbatch in plan.cut:
        laid_out, width = microbatch.batch, microbatch.weights.shape[1]
        for row, position in zip(
            microbatch.targets.rows.tolist(), microbatch.targets.positions.tolist(), strict=True
        ):
            source, column = int(laid_out["row"][row]), position % width
            seen = laid_out["input_ids"][row][laid_out["attention_mask"][row] == 1]
            needed = batch["input_ids"][source][batch["attention_mask"][source] == 1]
            if kind == "causal":
                token = laid_out["input_ids"][row, column]
                seen, needed = seen[seen <= token], needed[needed <= token]
                number = (
                    laid_out["position_ids"][row, column] if "position_ids" in laid_out else column
                )
                assert batch["input_ids"][source, number] == token
            assert seen.tolist() == needed.tolist()


@given(ragged_batches(), layouts, sizes)
def test_no_more_and_no_larger_microbatches_than_stock(case, layout, size):
    batch, kind = case
    before = {key: value.clone() for key, value in batch.items()}
    (plan,) = plans_for(batch, kind, layout, size)
    sides = ["input_ids", "labels"] if kind == "seq2seq" else ["input_ids"]
    assert len(plan.microbatches) <= math.ceil(len(batch["labels"]) / size)
    for microbatch in plan.microbatches:
        assert microbatch.body_positions == sum(microbatch.batch[key].numel() for key in sides)
        assert microbatch.body_positions <= size * sum(batch[key].shape[1] for key in sides)
    assert all(torch.equal(batch[key], value) for key, value in before.items())


@given(ragged_batches(), layouts, sizes, st.integers(2, 3))
def test_ranks_take_equally_many_turns_and_count_the_whole_batch(case, layout, size, world_size):
    batch, kind = case
    plans, targets = plans_for(batch, kind, layout, size, world_size), list_targets(batch, kind)
    assert len({len(plan.microbatches) for plan in plans}) == 1
    microbatches = [each for plan in plans for each in plan.microbatches]
    for plan in plans:
        counts = plan.global_counts
        assert (counts.targets, counts.rows) == (len(targets), len({each.row for each in targets}))
        assert counts.weight == pytest.approx(sum(each.weight for each in targets))
        assert plan.has_equal_weights == (len({each.weight for each in targets}) <= 1)
        assert plan.body_positions == sum(each.body_positions for each in microbatches)
        assert plan.head_positions == sum(each.head_positions for each in microbatches)
        assert plan.empty_microbatches == sum(not each.targets for each in microbatches)
    assert all((each.batch["labels"] == -100).all() for each in microbatches if each.is_filler)


def test_a_tally_survives_being_sent_as_numbers():
    terms = {"odd": lambda batch: batch["input_ids"] % 2}
    (plan,) = plans_for(batches.causal(), "causal", None, 3, terms=terms)
    (stats,), masks = plan.ranks, [CustomMask("odd")]
    assert stats.counts.of(masks[0]) == (batches.causal()["input_ids"] % 2).sum()
    assert RankStats.from_numbers(stats.as_numbers(masks), masks) == stats
    assert len(RankStats().as_numbers(masks)) == len(stats.as_numbers(masks))
    with pytest.raises(dataclasses.FrozenInstanceError):
        plan.cut = ()
