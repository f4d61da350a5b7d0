"""balance_ranks on real ranks."""

import pytest
import torch
from composer import Callback
from composer.utils import dist

from composer_masking import MaskingError, SkipMaskedTokens
from tests.hosts.composer.support import models
from tests.hosts.composer.support.training import exact, train
from tests.hosts.composer.test_parallelism import train_under
from tests.support import batches
from tests.support.reference import language_model_reference
from tests.support.runs import TOLERANCE, assert_exact, assert_refused, rank_rows

LOPSIDED = batches.with_loss_mask(batches.causal([32, 31, 25, 30, 8, 12, 23, 4]))
LENGTHS = torch.randint(4, 33, (32,), generator=torch.Generator().manual_seed(0)).sort().values


def sorted_by_length():
    parts = [batches.causal(each.tolist(), seed) for seed, each in enumerate(LENGTHS.split(8))]
    return {key: torch.cat([each[key] for each in parts]) for key in parts[0]}


def busiest(run, world_size):
    return (
        run.last("tokens/rank/body_positions_max")
        * world_size
        / run.last("tokens/step/body_positions")
    )


def assert_balanced_and_otherwise_unchanged(ranks, setup):
    batch = sorted_by_length()
    moved, kept = (
        ranks.run(train_under, setup, "llama", batch, [SkipMaskedTokens(balance_ranks=each)])
        for each in (True, False)
    )
    assert_exact(moved + kept, language_model_reference(models.build_model("llama"), batch))
    assert busiest(moved[0], ranks.size) <= 1.05 < busiest(kept[0], ranks.size)
    assert moved[0].last("tokens/step/bytes_exchanged") > kept[0].last(
        "tokens/step/bytes_exchanged"
    )
    for ours, theirs in zip(moved, kept, strict=True):
        assert ours.time == theirs.time
        for key, values in theirs.logs.items():
            if not any(word in key for word in ("tokens/microbatch", "_positions", "bytes")):
                assert ours.logs[key] == pytest.approx(values, rel=TOLERANCE), key


@pytest.mark.parametrize("setup", ["ddp_single", "fsdp1"])
def test_ranks_finish_together_and_nothing_else_changes(two_ranks, setup):
    assert_balanced_and_otherwise_unchanged(two_ranks, setup)


@pytest.mark.slow
def test_four_ranks(four_ranks):
    assert_balanced_and_otherwise_unchanged(four_ranks, "ddp_single")


def test_under_fsdp_each_microbatch_meets_one_of_its_size(two_ranks):
    runs = two_ranks.run(train_under, "fsdp2", "llama", sorted_by_length(), microbatch_size=4)
    sizes = torch.tensor([[width for _, width in run.shapes] for run in runs]).float()
    assert sizes.shape[1] > 2
    assert sizes.max(0).values.sum() <= 1.05 * sizes.mean(0).sum()


def test_rows_with_a_common_prefix_meet_on_one_rank(two_ranks):
    batch = batches.causal([32] * 8)
    batch["input_ids"][:, :24] = batch["input_ids"][:2, :24].repeat(4, 1)
    runs = two_ranks.run(train, "llama", batch, exact(skip=True), microbatch_size=4)
    assert_exact(runs, language_model_reference(models.build_model("llama"), batch))
    assert [run.shapes for run in runs] == [[(1, 24 + 4 * 7)]] * 2


class SeesRows(Callback):
    def __init__(self):
        self.rows = []

    def before_forward(self, state, logger):
        for name, tokens in zip(state.batch["name"], state.batch["input_ids"], strict=True):
            assert tokens[:2].tolist() == LOPSIDED["input_ids"][int(name), :2].tolist()
            self.rows.append(int(name))


def train_with_columns(model):
    """The second rank's loader pads to its own longest row."""
    batch = rank_rows({**LOPSIDED, "row": torch.arange(8)})
    width = int(batch["attention_mask"].sum(1).max())
    rows = batch.pop("row").tolist()
    batch = {key: value[:, :width] for key, value in batch.items()}
    batch["name"] = [str(row) for row in rows]
    seen = SeesRows()
    run = train(model, batch, exact(skip=True), shard=False, callbacks=[seen], microbatch_size=2)
    return run, sorted(set(seen.rows))


@pytest.mark.parametrize("model", ["llama", "opt"])
def test_every_column_moves_with_its_row_between_loaders_of_different_widths(two_ranks, model):
    runs, rows = zip(*two_ranks.run(train_with_columns, model), strict=True)
    assert_exact(runs, language_model_reference(models.build_model(model), LOPSIDED))
    assert rows[0] != [0, 1, 2, 3]
    assert sorted(rows[0] + rows[1]) == list(range(8))


def train_with_a_fault_on_one_rank():
    batch = {key: value.clone() for key, value in rank_rows(LOPSIDED).items()}
    batch["loss_mask"][0, 5] = -dist.get_global_rank()
    return train("llama", batch, exact(skip=True), shard=False, catch=MaskingError)


def test_a_fault_on_one_rank_stops_all(two_ranks):
    assert_refused(two_ranks.run(train_with_a_fault_on_one_rank, timeout=30), "loss_mask")


def train_with_rows_that_cannot_travel():
    batch = rank_rows(LOPSIDED) | {"hook": [lambda: None] * 4}
    return train("llama", batch, exact(skip=True), shard=False)


def test_rows_that_cannot_be_pickled_stay_where_they_are(two_ranks):
    runs = two_ranks.run(train_with_rows_that_cannot_travel, timeout=30)
    assert_exact(runs, language_model_reference(models.build_model("llama"), LOPSIDED))
    assert busiest(runs[0], 2) > 1.2


def train_with_a_column_on_one_rank():
    batch = rank_rows(LOPSIDED) | ({"extra": torch.zeros(4)} if dist.get_global_rank() else {})
    return train("llama", batch, exact(skip=True), shard=False)


def test_batches_of_different_forms_stay_where_they_are(two_ranks):
    runs = two_ranks.run(train_with_a_column_on_one_rank, timeout=30)
    assert_exact(runs, language_model_reference(models.build_model("llama"), LOPSIDED))
    assert runs[0].last("tokens/step/bytes_exchanged") == 0


def train_sharded_with_a_column_on_one_rank():
    batch = rank_rows(LOPSIDED) | ({"extra": torch.zeros(4)} if dist.get_global_rank() else {})
    return train_under("fsdp2", "llama", batch, shard=False, microbatch_size=2)


def test_under_fsdp_a_light_rank_spreads_its_rows_over_every_turn(two_ranks):
    runs = two_ranks.run(train_sharded_with_a_column_on_one_rank)
    assert_exact(runs, language_model_reference(models.build_model("llama"), LOPSIDED))
    (_, first), (_, second) = runs[1].shapes[:2]
    assert first + second <= 2 * batches.WIDTH  # One microbatch would have held them.
    assert first >= second > first / 2
