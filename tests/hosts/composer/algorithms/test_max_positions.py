"""`max_positions` under Composer, where microbatches are smaller than prefixes and examples."""

import contextlib

import pytest
import torch
from composer import Callback

from composer_masking import Distillation, LossTokenWeighting, MaskingError, SkipMaskedTokens
from tests.engine.test_kept_keys import LONG_ROW, assert_each_position_runs_once
from tests.hosts.composer.support import models
from tests.hosts.composer.support.objectives import distillation_reference
from tests.hosts.composer.support.shims import RunsOutOfMemory
from tests.hosts.composer.support.training import evaluator, exact, train
from tests.hosts.composer.test_parallelism import SETUPS, train_under
from tests.models.test_families import TREE, expected
from tests.support import batches, tiny
from tests.support.marks import quick_only
from tests.support.memory import running_out_past, running_out_without_gradients
from tests.support.ranks import is_last_rank
from tests.support.reference import count_prefixes, list_targets
from tests.support.runs import TOLERANCE, assert_exact, assert_refused


def at_most(positions, **options):
    return [LossTokenWeighting(), SkipMaskedTokens(max_positions=positions, **options)]


@pytest.mark.parametrize("chunks", [True, False])
def test_the_logs_the_metrics_and_an_evaluation_are_those_of_whole_rows(chunks):
    whole, cut = (
        train("llama", TREE, algorithms, eval_dataloader=evaluator(TREE))
        for algorithms in (exact(), at_most(9, chunk_logits=chunks))
    )
    assert_exact([cut], expected("llama", TREE))
    assert_each_position_runs_once([cut], TREE, 9)
    assert cut.time == whole.time
    for key in whole.logs:
        if key.startswith("metrics/") or key.endswith(("/total", "step/loss_generating")):
            assert cut.logs[key] == pytest.approx(whole.logs[key], rel=TOLERANCE), key


def test_at_size_one_a_system_prompt_still_runs_once():
    batch = batches.causal([32] * 8)
    batch["input_ids"][:, :24], batch["labels"][:, :26] = batch["input_ids"][0, :24], -100
    kept, apart = (
        train("llama", batch, [SkipMaskedTokens(keep_keys=keeps)], microbatch_size=1)
        for keeps in (True, False)
    )
    assert_exact([kept, apart], expected("llama", batch))
    assert_each_position_runs_once([kept], batch, 32)
    assert kept.last("tokens/step/no_grad_positions") == 24
    assert apart.last("tokens/step/body_positions") == 8 * 31


@pytest.mark.parametrize(
    "setup",
    quick_only(
        [setup for setup in SETUPS if setup != "hsdp"],
        ["ddp_single", "fsdp1_checkpointing", "fsdp2"],
    ),
)
def test_a_row_of_four_microbatches_beside_a_short_one_on_another_rank(two_ranks, setup):
    batch = {key: value.repeat(2, 1) for key, value in LONG_ROW.items()}
    batch["labels"][1] = batch["input_ids"][1].where(torch.arange(33) < 6, -100)
    runs = two_ranks.run(train_under, setup, "llama", batch, at_most(8))
    assert_exact(runs, expected("llama", batch))
    assert_each_position_runs_once(runs, batch, 8)


@pytest.mark.parametrize("chunks", [True, False])
def test_a_teacher_runs_each_position_once(chunks):
    teacher, widths = tiny.tiny_transformer("gpt2"), []
    right = distillation_reference("llama", teacher, TREE, temperature=1.0, alpha=0.5)

    def note(module, args):
        widths.append(args[0].shape[1])

    class AfterTheStartUpCheck(Callback):
        def batch_start(self, state, logger):
            note.is_positionwise = True
            teacher.transformer.wte.register_forward_pre_hook(note)

    algorithms = [Distillation(teacher), *at_most(9, chunk_logits=chunks)]
    run = train("llama", TREE, algorithms, callbacks=[AfterTheStartUpCheck()])
    assert_exact([run], right)
    assert max(widths) <= 9 and sum(widths) == count_prefixes(TREE)


@pytest.mark.parametrize("model", ["opt", "mpt_packed"])
def test_another_layout_keeps_to_it_or_refuses_on_every_rank(two_ranks, model):
    batch = batches.causal()
    batch["sequence_id"] = batch["attention_mask"] - 1
    run = train(model, batch, at_most(40))
    assert_exact([run], expected(models.build_model(model), batch))
    assert max(rows * width for rows, width in run.shapes) <= 40
    runs = two_ranks.run(train, model, batch, at_most(28), catch=MaskingError)
    assert_refused(runs, "but max_positions is 28", "only the flat layout")


def test_it_may_also_be_more_than_the_microbatch_size_allows():
    assert train("llama", TREE, at_most(200), microbatch_size=1).shapes == [
        (1, count_prefixes(TREE))
    ]


class FailsWithKeysKept(RunsOutOfMemory):
    """The first try ends between a prefix's two passes."""

    def __init__(self):
        super().__init__(10**9)
        self.forward_passes = 0

    def after_forward(self, state, logger):
        self.forward_passes += 1
        if self.forward_passes == 2 and self.fails_here():
            raise RuntimeError("CUDA out of memory")

    def fails_here(self):
        return is_last_rank()


def train_until_it_fits():
    return train("llama", TREE, at_most(9), callbacks=[FailsWithKeysKept()], microbatch_size=4)


def test_a_step_that_runs_out_of_memory_starts_afresh(on_ranks):
    runs = on_ranks(train_until_it_fits)
    assert_exact(runs, expected("llama", TREE))
    for run in runs:
        assert run.last("trainer/device_train_microbatch_size") == 2
        assert run.last("tokens/step/loss_generating") == len(list_targets(TREE))
        assert max(width for _, width in run.shapes) <= 9


def train_on_a_small_card(moment):
    with running_out_past(20, moment) as sizes:
        run = train("llama", [TREE, TREE], at_most("auto"), eval_dataloader=evaluator(TREE))
    assert sizes[0] > 20
    return run


@pytest.mark.parametrize("moment", ["forward", "backward"])
def test_auto_repeats_a_step_that_runs_out_of_memory(on_ranks, moment):
    runs = on_ranks(train_on_a_small_card, moment)
    assert_exact(runs, expected("llama", TREE))
    assert all(run.last("tokens/step/loss_generating") == len(list_targets(TREE)) for run in runs)


def held_out_loss(is_on_a_small_card):
    with running_out_without_gradients(20) if is_on_a_small_card else contextlib.nullcontext():
        run = train("llama", TREE, at_most("auto"), eval_dataloader=evaluator(TREE))
    return run.last("metrics/eval/LanguageCrossEntropy")


def test_auto_repeats_an_evaluations_batch_too(on_ranks):
    assert on_ranks(held_out_loss, True) == pytest.approx(on_ranks(held_out_loss, False), 1e-5)


def test_a_resumed_run_with_dropout_goes_on_as_if_it_had_not_stopped(tmp_path):
    def run(**options):
        model = models.wrap(tiny.tiny_transformer("gpt2", resid_pdrop=0.3))
        return train(model, [TREE] * 2, at_most(16), lr=0.1, **options)

    whole = run(save_folder=str(tmp_path), save_interval="1ba", save_filename="{batch}.pt")
    resumed = run(load_path=str(tmp_path / "1.pt"))
    assert whole.last("tokens/step/no_grad_positions")
    assert len(resumed.gradients) == 1 and torch.equal(resumed.gradients[0], whole.gradients[1])


@pytest.mark.parametrize("value", [0, -1, 1.5, "512", True])
def test_a_bad_value_is_refused(value):
    with pytest.raises(MaskingError, match="max_positions is .*; use a positive whole number"):
        SkipMaskedTokens(max_positions=value)
