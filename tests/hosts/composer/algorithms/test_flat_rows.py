"""remove_padding and share_prefixes through the Trainer. Each model type runs on the Engine."""

from unittest import mock

import pytest
import torch
from composer import Callback
from transformers import modeling_flash_attention_utils

from composer_masking import Distillation, SkipMaskedTokens
from composer_masking.attention.tree import TreeAttention
from tests.hosts.composer.support import models
from tests.hosts.composer.support.objectives import distillation_reference
from tests.hosts.composer.support.training import exact, train
from tests.hosts.composer.test_parallelism import train_under
from tests.models.test_families import TREE, assert_flat
from tests.support import batches, kernels, tiny
from tests.support.reference import language_model_reference
from tests.support.runs import assert_exact


def test_left_padding(alone_and_on_two_ranks):
    batch = batches.shared_prefixes(left_padding=True)
    runs = alone_and_on_two_ranks(train, "gpt2", batch, exact(skip=True))
    assert_exact(runs, language_model_reference(models.build_model("gpt2"), batch))
    assert_flat(runs[:1])


def test_flash_attention_is_called_once_in_each_layer_with_a_soft_cap():
    eager = models.wrap(tiny.tiny_transformer("gemma2", sliding_window=64))
    model, calls = kernels.choose_flash(models.build_model(eager)), []

    class Count(Callback):
        def before_forward(self, state, logger):
            kernel.reset_mock()

        def after_backward(self, state, logger):
            calls.append(kernel.call_count)

    with kernels.flash_attention():
        kernel = mock.Mock(wraps=modeling_flash_attention_utils.flash_attn_varlen_func)
        modeling_flash_attention_utils.flash_attn_varlen_func = kernel
        run = train(model, TREE, exact(skip=True), callbacks=[Count()], microbatch_size=8)
    assert_exact([run], language_model_reference(eager, TREE))
    assert calls == [model.config.num_hidden_layers]


@pytest.mark.parametrize("reduction", ["sequence_mean", "sequence_sum"])
def test_reductions_with_a_teacher(alone_and_on_two_ranks, reduction):
    teacher = tiny.tiny_transformer("gemma2", seed=1)
    algorithms = [Distillation(teacher, temperature=2.0), *exact(True, reduction=reduction)]
    runs = alone_and_on_two_ranks(train, "llama", TREE, algorithms)
    options = {"temperature": 2.0, "alpha": 0.5, "reduction": reduction}
    assert_exact(runs, distillation_reference("llama", teacher, TREE, **options))
    assert_flat(runs[:1])


@pytest.mark.parametrize("setup", ["fsdp1_checkpointing", "fsdp2_checkpointing"])
def test_sharded(two_ranks, setup):
    runs = two_ranks.run(train_under, setup, "mistral", TREE, microbatch_size=2)
    assert_exact(runs, language_model_reference(models.build_model("mistral"), TREE))
    assert_flat(runs)


def train_with_a_fault_on_the_last_rank(fault):
    attend = TreeAttention.__call__

    def faulty(*args, **options):
        result = attend(*args, **options)
        if torch.distributed.get_rank() == 0:
            return result
        if fault == "raises":
            raise RuntimeError("no such kernel")
        return result.flip(1) if fault == "wrong" else result * torch.nan

    with mock.patch.object(TreeAttention, "__call__", faulty):
        return train("llama", TREE, exact(skip=True))


@pytest.mark.parametrize("fault", ["wrong", "nan", "raises"])
def test_a_flat_layout_that_fails_the_start_up_check_is_not_used_on_any_rank(two_ranks, fault):
    runs = two_ranks.run(train_with_a_fault_on_the_last_rank, fault)
    assert_exact(runs, language_model_reference(models.build_model("llama"), TREE))
    assert [run.warned("linear layers, because on a tiny input") for run in runs] == [1, 1]


def test_the_start_up_check_leaves_the_random_state_alone():
    model = models.wrap(tiny.tiny_transformer("llama", attention_dropout=0.5))
    model.model.model.norm.register_forward_hook(lambda *call: draws.append(torch.rand(1)))
    states, draws = [], []

    class Watch(Callback):
        def batch_start(self, state, logger):
            states.append(torch.get_rng_state())

    for skip in (False, True):
        run = train(model, TREE, exact(skip), callbacks=[Watch()])
    assert_flat([run])
    assert torch.equal(*states)


def test_inputs_that_a_callback_changes_are_trained_as_changed():
    class Shift(Callback):
        def before_forward(self, state, logger):
            state.batch["input_ids"] = state.batch["input_ids"] // 2

    run = train("llama", [TREE] * 2, exact(skip=True), callbacks=[Shift()])
    changed = {**TREE, "input_ids": TREE["input_ids"] // 2}
    assert_exact([run], language_model_reference(models.build_model("llama"), changed))
    assert run.warned("remove_padding is off, because a callback changes") == 1


@pytest.mark.parametrize("batch", [batches.packed(), batches.with_loss_mask(batches.packed())])
def test_mpt_runs_its_packed_rows_deduplicated(alone_and_on_two_ranks, batch):
    runs = alone_and_on_two_ranks(train, "mpt_packed", batch, exact(skip=True))
    assert_exact(runs, language_model_reference(models.build_model("mpt_packed"), batch))
    trimmed = train("mpt_packed", batch, [SkipMaskedTokens(remove_padding=False)])
    assert runs[0].last("tokens/step/body_positions") < trimmed.last("tokens/step/body_positions")


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_ever_new_shapes_stop_making_new_graphs():
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    lengths = torch.randint(2, 33, (30, 8), generator=torch.Generator().manual_seed(0)).tolist()
    loader, graphs = [batches.causal(each) for each in lengths] + [TREE], []

    class Count(Callback):
        def batch_end(self, state, logger):
            graphs.append(torch._dynamo.utils.counters["stats"]["unique_graphs"])

    options = {"compile_config": {"backend": "aot_eager"}, "callbacks": [Count()]}
    run = train("llama", loader, exact(skip=True), **options)
    assert_exact([run], language_model_reference(models.build_model("llama"), TREE))
    assert len(set(run.shapes)) <= 10
    assert 0 < graphs[10] == graphs[-1]
