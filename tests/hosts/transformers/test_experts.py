"""Beneath a trainer, a router loss is the trainer's: one for each of its batches."""

import pytest
import torch

from tests.support import tiny, trainers
from tests.support.trainers import KINDS, assert_same_run, fit, needs_trl


def experts():
    return tiny.tiny_transformer("qwen3_moe", output_router_logits=True, router_aux_loss_coef=0.5)


def both(kind, attached, **options):
    options |= {"model": experts(), "num_train_epochs": 1}
    return fit(kind, attached, **options), fit(kind, None, **options)


@pytest.mark.parametrize("attached", [{}, {"max_positions": 7}, {"max_positions": 999}], ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_the_run_is_the_same_at_any_cut(on_ranks, kind, attached):
    for ours, stock in on_ranks(both, kind, attached, ddp_find_unused_parameters=True):
        assert_same_run(ours, stock)
        assert ours.total("shared_positions") > 0
        assert ("aux_loss" in ours.logs[0]) == (kind == "sft")


@needs_trl
@pytest.mark.parametrize(
    "options",
    [
        {"loss_type": "nll"},
        {"router_aux_loss_coef": 0.0},
        {"router_aux_loss_coef": 0.1},
        {"padding_free": True, "max_length": None},
    ],
    ids=str,
)
def test_trls_settings(options):
    assert_same_run(*both("sft", {}, **options))


def test_short_prompts_need_no_pass_to_count():
    data = {"train_dataset": trainers.rows("tokens", common=0)}
    ours, stock = both("plain", {}, trainer_options=data)
    assert_same_run(ours, stock)
    assert ours.total("no_grad_positions") == 0


def test_a_router_loss_of_another_kind_is_left_to_the_trainer():
    with tiny.another_router_loss(experts()):
        ours, stock = both("plain", {})
    assert torch.equal(ours.update, stock.update) and "its router loss is of a kind" in ours.printed
