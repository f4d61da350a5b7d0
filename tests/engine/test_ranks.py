"""The Engine under DDP and FSDP2, on real ranks."""

import itertools

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from composer_masking import Engine
from tests.models.test_families import NO_SKIPPING, TREE, expected
from tests.support import batches
from tests.support.cases import CASES, expected_for
from tests.support.engine import bare, gradient_of, parallel, step
from tests.support.marks import quick_only
from tests.support.reference import relative_error
from tests.support.runs import TOLERANCE, assert_exact, rank_rows

each_setup = pytest.mark.parametrize("setup", ["ddp", "fsdp2"])


@pytest.mark.parametrize(
    ("name", "setup"),
    quick_only(
        list(
            itertools.product(
                ["empty_rank", "no_targets", "lora_head", "sequence_sum_t5"], ["ddp", "fsdp2"]
            )
        ),
        [
            ("empty_rank", "ddp"),
            ("no_targets", "fsdp2"),
            ("lora_head", "fsdp2"),
            ("sequence_sum_t5", "ddp"),
        ],
    ),
)
def test_exact_with_unequal_numbers_of_rows(two_ranks, name, setup):
    case = CASES[name]
    for options in ({}, NO_SKIPPING):
        options = {"setup": setup, "cut": 3, "max_positions": 64, **case.options, **options}
        runs = two_ranks.run(step, case.model, case.batch, **options)
        assert_exact(runs, expected_for(name))
        assert runs[0].logs == runs[1].logs
        assert not runs[0].warned("is off")


@each_setup
def test_rows_move_to_even_out_the_work_and_the_model_is_measured_together(two_ranks, setup):
    batch = batches.causal([32, 31, 25, 30, 8, 12, 23, 4])
    busiest = []
    for balances in (True, False):
        runs = two_ranks.run(step, "llama", batch, setup=setup, cut=1, balance_ranks=balances)
        assert_exact(runs, expected("llama", batch))
        busiest.append(max(sum(width for _, width in run.shapes) for run in runs))
    assert busiest[0] < busiest[1]
    runs = two_ranks.run(step, "persimmon", TREE, setup=setup, cut=1)
    assert_exact(runs, expected("persimmon", TREE))


def test_ddp_that_looks_for_unused_parameters(two_ranks):
    runs = two_ranks.run(step, "lora_head", TREE, find_unused_parameters=True, max_positions=32)
    assert_exact(runs, expected("lora_head", TREE))


def count_all_reduces():
    def counting(calls, bucket):
        calls.append(bucket.index())
        return allreduce_hook(None, bucket)

    with parallel(bare("llama"), "ddp") as model:
        model.register_comm_hook(calls := [], counting)
        engine, batch = Engine(model, max_positions=32), rank_rows(TREE)
        engine.forward_backward(batch)
        return calls, len(engine.plan(batch).microbatches)


def test_ddp_averages_once_in_a_step(two_ranks):
    for calls, num_microbatches in two_ranks.run(count_all_reduces):
        assert calls == [0] and num_microbatches > 1


def loop(setup):
    """Two batches to a step, with checkpointing, and an evaluation just before each update."""
    model, found = bare("gemma2"), []
    model.gradient_checkpointing_enable({"use_reentrant": False})
    with parallel(model, setup) as whole:
        engine, optimizer = (
            Engine(whole, max_positions=48),
            torch.optim.SGD(whole.parameters(), 0.5),
        )
        for seed in range(3):
            optimizer.zero_grad()
            for batch in (TREE, batches.causal(seed=seed)):
                found.append(engine.forward_backward(rank_rows(batch)).loss)
            found.append(engine.evaluate(rank_rows(batches.without_targets(range(4)))).loss)
            optimizer.step()
        return found, gradient_of(model)


@each_setup
def test_a_loop_that_accumulates_and_evaluates_matches_one_process(two_ranks, setup):
    losses, gradient = loop(None)
    for their_losses, their_gradient in two_ranks.run(loop, setup):
        assert their_losses == pytest.approx(losses, rel=TOLERANCE)
        assert relative_error(their_gradient, gradient) <= TOLERANCE


@each_setup
def test_autocast(two_ranks, setup):
    runs = two_ranks.run(step, "llama", TREE, setup=setup, dtype=torch.bfloat16, max_positions=48)
    assert_exact(runs, expected("llama", TREE), tolerance=4 * torch.finfo(torch.bfloat16).eps)
    assert not runs[0].warned("is off")


def test_fsdp2_that_computes_in_bf16_and_has_its_head_apart(two_ranks):
    policy = torch.distributed.fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    options = {"setup": "fsdp2", "mp_policy": policy, "head_apart": True, "max_positions": 48}
    runs = two_ranks.run(step, "llama", TREE, **options)
    assert_exact(runs, expected("llama", TREE), tolerance=4 * torch.finfo(torch.bfloat16).eps)
    assert not runs[0].warned("is off")


def step_without_a_wrapper():
    with pytest.warns(UserWarning, match="neither DDP nor FSDP2"):
        engine = Engine(model := bare("llama"))
    engine.forward_backward(rank_rows(TREE))
    return gradient_of(model), expected("llama", rank_rows(TREE)).gradient


def test_a_model_without_a_wrapper_trains_alone_and_says_so(two_ranks):
    assert all(relative_error(*pair) <= TOLERANCE for pair in two_ranks.run(step_without_a_wrapper))


@pytest.mark.slow
def test_hsdp(four_ranks):
    runs = four_ranks.run(step, "llama", TREE, setup="fsdp2", mesh_shape=(2, 2), max_positions=32)
    assert_exact(runs, expected("llama", TREE))


def step_in_pairs():
    """Ranks 0 and 2 train one model, and ranks 1 and 3 another on other rows."""
    rank = dist.get_rank()
    group, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
    batch, model = batches.causal(seed=rank % 2), bare("llama")
    with parallel(model, "ddp", process_group=group) as whole:
        Engine(whole).forward_backward(
            {k: v.tensor_split([2])[rank // 2] for k, v in batch.items()}
        )
    return gradient_of(model), expected("llama", batch).gradient


@pytest.mark.slow
def test_ddp_over_some_of_the_ranks(four_ranks):
    assert all(relative_error(*pair) <= TOLERANCE for pair in four_ranks.run(step_in_pairs))
