"""remove_padding and share_prefixes, through the Trainer."""

from unittest import mock

import pytest
import torch
from composer import Callback
from transformers import modeling_flash_attention_utils

from composer_masking import Distillation, SkipMaskedTokens
from composer_masking.attention import TreeAttention
from tests.support import batches, kernels, models
from tests.support.objectives import distillation_reference
from tests.support.reference import count_prefixes, language_model_reference, relative_error
from tests.support.training import TOLERANCE, assert_exact, exact, train, train_with_flash
from tests.test_parallelism import train_in_half, train_under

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


def quirky(model_type, attention):
    """Two key heads for four query heads where the type has them, and each of its quirks."""
    options = {"num_attention_heads": 4, "attn_implementation": attention}
    options |= {"head_dim": 4} | QUIRKS.get(model_type, {})
    return models.wrap(models.tiny_transformer(model_type, **options))


def assert_flat(runs):
    for run in runs:
        assert {rows for rows, _ in run.shapes} == {1}
        assert run.last("tokens/step/shared_positions") > 0
        assert not run.warned("is off")


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("model_type", sorted(models.RUNS_FLAT))
def test_every_type_runs_each_prefix_once_and_is_exact(model_type, attention):
    model = quirky(model_type, attention)
    run = train(model, TREE, exact(skip=True), microbatch_size=8)
    assert_exact([run], language_model_reference(model, TREE))
    assert_flat([run])
    assert run.shapes == [(1, count_prefixes(TREE))]


SOME = ["llama", "mistral", "gemma2", "gpt2", "qwen2"]


@pytest.mark.parametrize(
    "model_type",
    [
        *SOME,
        *(
            pytest.param(each, marks=pytest.mark.slow)
            for each in sorted(models.RUNS_FLAT - {*SOME})
        ),
    ],
)
def test_flash_attention_gives_what_it_gives_without_skipping(model_type):
    model = quirky(model_type, "eager")
    own, flat = (train_with_flash(model, TREE, exact(skip)) for skip in (False, True))
    assert relative_error(flat.gradients[0], own.gradients[0]) <= TOLERANCE
    assert_flat([flat])


def test_flash_attention_is_called_once_in_each_layer():
    model, calls = kernels.choose_flash(models.build_model("llama")), []

    class Count(Callback):
        def before_forward(self, state, logger):
            kernel.reset_mock()

        def after_backward(self, state, logger):
            calls.append(kernel.call_count)

    with kernels.flash_attention():
        kernel = mock.Mock(wraps=modeling_flash_attention_utils.flash_attn_varlen_func)
        modeling_flash_attention_utils.flash_attn_varlen_func = kernel
        run = train(model, TREE, exact(skip=True), callbacks=[Count()], microbatch_size=8)
    assert_exact([run], language_model_reference(models.build_model("llama"), TREE))
    assert calls == [model.config.num_hidden_layers]


def test_a_path_longer_than_one_mask(monkeypatch):
    monkeypatch.setattr("composer_masking.attention._MASKED_QUERIES", 4)
    model = quirky("gemma2", "eager")
    assert_exact([train(model, TREE, exact(skip=True))], language_model_reference(model, TREE))


@pytest.mark.parametrize("model", ["llama", "gpt2", "mistral", "lora", "lora_head"])
def test_left_padding(alone_and_on_two_ranks, model):
    batch = batches.shared_prefixes(left_padding=True)
    runs = alone_and_on_two_ranks(train, model, batch, exact(skip=True))
    assert_exact(runs, language_model_reference(models.build_model(model), batch))
    assert_flat(runs[:1])


@pytest.mark.parametrize("reduction", ["sequence_mean", "sequence_sum"])
def test_reductions_with_a_teacher(alone_and_on_two_ranks, reduction):
    teacher = models.tiny_transformer("gemma2", seed=1)
    algorithms = [Distillation(teacher, temperature=2.0), *exact(True, reduction=reduction)]
    runs = alone_and_on_two_ranks(train, "llama", TREE, algorithms)
    options = {"temperature": 2.0, "alpha": 0.5, "reduction": reduction}
    assert_exact(runs, distillation_reference("llama", teacher, TREE, **options))
    assert_flat(runs[:1])


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_activation_checkpointing(use_reentrant):
    model = quirky("gemma2", "eager")
    expected = language_model_reference(model, TREE)
    model.model.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    run = train(model, TREE, exact(skip=True))
    assert_exact([run], expected)
    assert_flat([run])


@pytest.mark.parametrize("setup", ["fsdp1_checkpointing", "fsdp2_checkpointing"])
def test_sharded(two_ranks, setup):
    runs = two_ranks.run(train_under, setup, "mistral", TREE, microbatch_size=2)
    assert_exact(runs, language_model_reference(models.build_model("mistral"), TREE))
    assert_flat(runs)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision_is_no_worse_than_without_skipping(dtype):
    model = models.build_model("llama").to(dtype).float()
    expected = language_model_reference(model, TREE).gradient
    own, flat = (train_in_half(dtype, model, TREE, skip=skip) for skip in (False, True))
    own_error, flat_error = (relative_error(run.gradients[0], expected) for run in (own, flat))
    assert TOLERANCE < flat_error < own_error + torch.finfo(dtype).eps
    assert_flat([flat])


def test_without_sharing_only_the_padding_goes():
    batch = batches.shared_prefixes()
    run = train("llama", batch, [SkipMaskedTokens(share_prefixes=False)], microbatch_size=8)
    assert_exact([run], language_model_reference(models.build_model("llama"), batch))
    assert run.shapes == [(1, batch["attention_mask"].sum() - 8)]


def test_a_row_with_padding_in_its_middle_is_only_trimmed():
    batch = batches.shared_prefixes()
    batch["attention_mask"][0, 3:6] = 0
    run = train("mistral", batch, exact(skip=True))
    assert_exact([run], language_model_reference(models.build_model("mistral"), batch))
    assert run.last("tokens/step/shared_positions") == 0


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
def test_a_flat_path_that_fails_its_proof_is_not_used_on_any_rank(two_ranks, fault):
    runs = two_ranks.run(train_with_a_fault_on_the_last_rank, fault)
    assert_exact(runs, language_model_reference(models.build_model("llama"), TREE))
    assert [run.warned("remove_padding is off, because on a tiny input") for run in runs] == [1, 1]


def test_the_proof_leaves_the_random_state_alone():
    model = models.wrap(models.tiny_transformer("llama", attention_dropout=0.5))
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
def test_mpt_packs_its_rows_where_sequence_id_keeps_them_apart(alone_and_on_two_ranks, batch):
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
