"""Every case, however it is cut, against the float64 reference; and stock as the control."""

import pytest

from tests.hosts.composer.support.cases import CASES, expected_for
from tests.hosts.composer.support.training import exact, train
from tests.support.marks import quick_only
from tests.support.reference import list_targets, relative_error
from tests.support.runs import TOLERANCE, assert_exact, nan_keys


def train_case(name, skip, **options):
    case = CASES[name]
    return train(case.model, case.batch, exact(skip, **case.options), **options)


def train_stock(name, **options):
    case = CASES[name]
    return train(case.model, case.batch, microbatch_size=1, **options)


# The Engine runs every case of a Hugging Face model, so these are the host's own kinds.
ON_THE_TRAINER = [name for name, case in CASES.items() if not isinstance(case.model, str)]
ON_THE_TRAINER += "empty_rank no_targets fractional packed t5_no_decoder_keys masked_lm".split()
ON_THE_TRAINER += ["sequence_mean_packed"]


@pytest.mark.parametrize("name", quick_only(CASES, ON_THE_TRAINER))
def test_exact_with_and_without_skipping(alone_and_on_two_ranks, name):
    plain, skipping = (alone_and_on_two_ranks(train_case, name, skip) for skip in (False, True))
    assert_exact(plain + skipping, expected_for(name))

    case = CASES[name]
    boundaries = case.options.get("mask_document_boundaries", False)
    num_targets = len(list_targets(case.batch, case.kind, boundaries))
    for without, run in zip(plain, skipping, strict=True):
        assert run.last("tokens/step/loss_generating") == num_targets
        assert run.time == without.time
        assert run.logs.keys() == without.logs.keys()
        for key in run.logs:
            if not any(word in key for word in ("tokens/microbatch", "_positions", "bytes")):
                assert run.logs[key] == pytest.approx(without.logs[key], rel=TOLERANCE), key
        assert run.warned("is off") == (0 if isinstance(case.model, str) else 2)


@pytest.mark.parametrize("name", ["stale_counts", "empty_rank", "t5", "fractional", "own_total"])
def test_exact_uncut_and_whatever_composer_counts(on_ranks, name):
    on_tokens = {"accumulate_train_batch_on_tokens": True, "foundry_counts": True}
    runs = on_ranks(train_case, name, False, microbatch_size=8)
    runs += on_ranks(train_case, name, True, microbatch_size=2, **on_tokens)
    assert_exact(runs, expected_for(name))


@pytest.mark.parametrize("skip", [False, True])
@pytest.mark.parametrize("name", ["prompts_masked", "t5", "fractional", "own_dict"])
def test_ranks_with_different_numbers_of_rows(two_ranks, name, skip):
    options = {"cut": 1, "microbatch_size": 2, "ddp_sync_strategy": "multi_auto_sync"}
    assert_exact(two_ranks.run(train_case, name, skip, **options), expected_for(name))


WRONG_WITH_FOUNDRY_COUNTS = [
    "labelled_padding",
    "loss_mask",
    "left_padding",
    "stale_counts",
    "t5",
    "masked_lm",
]


@pytest.mark.parametrize("on_tokens", [False, True])
@pytest.mark.parametrize("name", ["prompts_masked", "one_empty_row", *WRONG_WITH_FOUNDRY_COUNTS])
def test_control_stock_composer_is_wrong(name, on_tokens):
    run = train_stock(name, accumulate_train_batch_on_tokens=on_tokens)
    assert relative_error(run.gradients[0], expected_for(name).gradient) > 0.01


@pytest.mark.parametrize("name", WRONG_WITH_FOUNDRY_COUNTS)
def test_control_foundry_counts_are_wrong(on_ranks, name):
    run, *_ = on_ranks(
        train_stock, name, foundry_counts=True, accumulate_train_batch_on_tokens=True
    )
    assert relative_error(run.gradients[0], expected_for(name).gradient) > 0.01


@pytest.mark.parametrize("foundry_counts", [False, True])
@pytest.mark.parametrize("name", ["one_empty_row", "no_targets"])
def test_control_stock_logs_nan(name, foundry_counts):
    run = train_stock(
        name, foundry_counts=foundry_counts, accumulate_train_batch_on_tokens=foundry_counts
    )
    assert "loss/train/total" in nan_keys(run)


@pytest.mark.parametrize("name", ["prompts_masked", "lora", "dense"])
def test_a_run_that_was_right_is_unchanged(on_ranks, name):
    options = {"foundry_counts": True, "accumulate_train_batch_on_tokens": True}
    stock, *_ = on_ranks(train_stock, name, **options)
    ours, *_ = on_ranks(train_case, name, False, microbatch_size=1, **options)
    assert_exact([stock], expected_for(name))
    assert relative_error(ours.gradients[0], stock.gradients[0]) < 1e-6
    assert (ours.time, ours.shapes, ours.logs.keys()) == (
        stock.time,
        stock.shapes,
        stock.logs.keys(),
    )
    for key, values in stock.logs.items():
        assert ours.logs[key] == pytest.approx(values, rel=1e-6), key
