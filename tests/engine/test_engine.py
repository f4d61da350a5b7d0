"""The Engine in a plain loop: its gradient, its arguments, and what it leaves as it found it."""

import contextlib
import copy
import functools

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from composer_masking import Engine, MaskingError, get_token_counts
from tests.models.test_families import NO_SKIPPING, TREE, expected
from tests.support import batches, reference
from tests.support.cases import CASES, WEIGHTED, expected_for
from tests.support.engine import bare, gradient_of, step
from tests.support.reference import language_model_reference, relative_error
from tests.support.runs import TOLERANCE, assert_exact


@pytest.mark.parametrize("name", CASES)
def test_every_case_is_exact_with_and_without_skipping(name):
    case = CASES[name]
    runs = [
        step(case.model, case.batch, **case.options, **options)
        for options in ({"max_positions": 64}, {"max_positions": 100, **NO_SKIPPING})
    ]
    assert_exact(runs, expected_for(name))
    assert not any(run.warned("is off") for run in runs)


def in_pieces(batch, bounds):
    """Each is padded to its own longest row."""
    pieces = [{key: value[a:b] for key, value in batch.items()} for a, b in bounds]
    widths = [int(piece["attention_mask"].sum(1).max()) for piece in pieces]
    return [
        {key: value[:, :width] if value.ndim == 2 else value for key, value in piece.items()}
        for piece, width in zip(pieces, widths, strict=True)
    ]


@pytest.mark.parametrize("model", ["llama", "opt"])
def test_a_list_is_one_step_and_its_largest_mapping_bounds_a_microbatch(model):
    batch = batches.shared_prefixes()
    pieces = in_pieces(batch, [(0, 2), (2, 3), (3, 8)])
    run = step(model, pieces, shard=False)
    assert_exact([run], expected(model, batch))
    assert max(rows * width for rows, width in run.shapes) <= 5 * 22
    for key in ("total", "loss_generating", "padding"):
        assert run.last(f"tokens/step/{key}") == sum(get_token_counts(p)[key] for p in pieces)
    assert run.last("tokens/step/shared_positions") > 12 + 12


def test_the_mappings_of_a_list_may_differ_in_their_masks_and_other_columns():
    batch = batches.with_loss_mask(batches.causal())
    batch["loss_mask"][:1], batch["loss_mask"][1:4] = 1, torch.tensor([[2.0], [0.0], [0.5]])
    plain, by_row, by_token = in_pieces(batch, [(0, 1), (1, 4), (4, 8)])
    del plain["loss_mask"], plain["attention_mask"]
    by_row |= {"loss_mask": [2, 0, 0.5], "attention_mask": by_row["attention_mask"].bool()}
    by_token |= {"id": list("abcd"), "num_items_in_batch": torch.tensor(3)}
    assert_exact([step("llama", [plain, by_row, by_token], shard=False)], expected("llama", batch))


def test_a_list_for_a_seq2seq_model():
    batch = batches.seq2seq(decoder_keys=False)
    pieces = [{key: value[rows] for key, value in batch.items()} for rows in ([0, 2], [1])]
    pieces[0] = {key: value[:, : 20 if key == "labels" else 9] for key, value in pieces[0].items()}
    pieces[1]["labels"] = pieces[1]["labels"][:, :2]
    whole = {key: value[:3] for key, value in batch.items()}
    assert_exact([step("t5", pieces, shard=False)], expected("t5", whole, "seq2seq"))


@functools.cache
def shared_engine(model):
    return Engine(bare(model))


@pytest.mark.parametrize("model", ["llama", "gptj", "t5"])
@settings(max_examples=20)
@given(st.lists(st.integers(1, 32), min_size=8, max_size=8), st.integers(1, 200))
def test_max_positions_bounds_each_microbatch_or_the_error_names_one_that_does(
    model, lengths, most
):
    batch = batches.causal(lengths)
    batch |= {"labels": batches.seq2seq()["labels"]} if model == "t5" else {}
    engine = shared_engine(model)
    engine.max_positions = most
    try:
        plan = engine.plan(batch)
    except MaskingError as error:
        assert model != "llama" and f"but max_positions is {most};" in str(error)
        engine.max_positions = int(str(error).split()[3])
        assert most < engine.max_positions <= batches.WIDTH * (1 + (model == "t5"))
        plan = engine.plan(batch)
    assert all(microbatch.body_positions <= engine.max_positions for microbatch in plan.cut)
    targets = reference.list_targets(batch, "seq2seq" if model == "t5" else "causal")
    assert sum(len(microbatch.targets) for microbatch in plan.cut) == len(targets)


def test_the_plan_is_what_runs_and_planning_gives_no_gradient():
    model = bare("llama")
    plan = Engine(model, max_positions=48).plan(TREE)
    assert all(parameter.grad is None for parameter in model.parameters())
    run = step("llama", TREE, max_positions=48)
    turns = zip(plan.key_passes, plan.microbatches, strict=True)
    passes = [each for before, microbatch in turns for each in (*before, microbatch)]
    assert run.shapes == [(1, microbatch.body_positions) for microbatch in passes]
    assert len(run.shapes) > 1
    assert plan.token_counts == {key: run.last(f"tokens/step/{key}") for key in plan.token_counts}


def test_it_adds_to_the_gradient_that_is_there():
    model = bare("llama")
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    engine = Engine(model, max_positions=64)
    for batch in (WEIGHTED, TREE):
        engine.forward_backward(batch)
    right = expected("llama", WEIGHTED).gradient + expected("llama", TREE).gradient
    assert relative_error(gradient_of(model) - 1, right) <= TOLERANCE


@pytest.mark.parametrize("name", ["fractional", "t5", "sequence_mean", "no_targets"])
def test_evaluation_has_no_dropout_and_leaves_the_mode_and_the_gradient_alone(name):
    case = CASES[name]
    model = bare(case.model)
    for module in model.modules():
        vars(module).update(dict.fromkeys(vars(module).keys() & {"p", "attention_dropout"}, 0.5))
    with torch.inference_mode():
        result = Engine(model, max_positions=64, **case.options).evaluate(case.batch)
    assert result.loss == pytest.approx(expected_for(name).losses["total"], rel=TOLERANCE)
    assert result.counts["loss_generating"] == len(reference.list_targets(case.batch, case.kind))
    assert all(module.training for module in model.modules())
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", ["llama", "lora_head"])
def test_autocast_and_a_scaler(name, dtype):
    model = bare(name).to(dtype).float()
    right = language_model_reference(model, TREE)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024, enabled=dtype == torch.float16)
    run = step(model, TREE, dtype=dtype, scaler=scaler, max_positions=64)
    run.gradients[0] /= scaler.get_scale()
    assert_exact([run], right, tolerance=4 * torch.finfo(dtype).eps)
    assert relative_error(run.gradients[0], right.gradient) > TOLERANCE  # It was half.
    assert not run.warned("is off")


def test_one_autocast_around_a_whole_loop_keeps_no_stale_weights():
    def losses(around_the_loop, around_a_step):
        model, found = bare("llama"), []
        engine = Engine(model, max_positions=64)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
        with around_the_loop("cpu"):
            for batch in (TREE, batches.without_targets(range(8)), TREE, TREE):
                with around_a_step("cpu"):
                    engine.evaluate(batch)
                    found.append(engine.forward_backward(batch).loss)
                optimizer.step()
                optimizer.zero_grad()
        return found

    right = losses(contextlib.nullcontext, torch.autocast)
    assert losses(torch.autocast, contextlib.nullcontext) == right
    assert right[3] < right[2] < right[0]


@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.parametrize("name", ["gemma2", "lora", "t5"])
def test_gradient_checkpointing(name, use_reentrant):
    batch, kind = (batches.seq2seq(), "seq2seq") if name == "t5" else (TREE, "causal")
    model = bare(name)
    model.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    model.enable_input_require_grads()
    engine = Engine(model, max_positions=64)
    result = engine.forward_backward(batch)
    assert relative_error(gradient_of(model), expected(name, batch, kind).gradient) <= TOLERANCE
    assert (result.counts["shared_positions"] > 0) == (name != "t5")


class PassesKeywordsOn(transformers.GPT2LMHeadModel):
    def forward(self, input_ids, **others):
        return super().forward(input_ids, **others)


def test_a_forward_that_takes_keywords_still_gets_the_attention_mask():
    model, batch = bare("gpt2"), batches.left_padded()
    model.__class__ = PassesKeywordsOn
    run = step(model, batch)
    assert_exact([run], expected("gpt2", batch))
    assert run.warned("forward is not the one that was tested") == 2


def adds_the_column(module, args, output):
    return output + 0.1 * torch.arange(output.shape[1])[:, None]


def test_a_hook_that_starts_to_act_makes_the_step_run_again_or_be_refused():
    model = bare("llama")
    engines = [Engine(model) for _ in range(2)]
    for engine in engines:
        engine.plan(TREE)
    model.model.layers[0].mlp.register_forward_hook(adds_the_column)
    right = language_model_reference(copy.deepcopy(model), TREE).gradient
    with pytest.warns(UserWarning, match="trim_padding is off, because the hook adds_the_column"):
        engines[0].forward_backward(TREE)
    assert relative_error(gradient_of(model), right) <= TOLERANCE
    with pytest.raises(MaskingError, match=r"added to an earlier one; call zero_grad\(\)"):
        engines[1].forward_backward(TREE)
    model.zero_grad()
    engines[1].forward_backward(TREE)
    assert relative_error(gradient_of(model), right) <= TOLERANCE
    assert list(model.model.layers[0].mlp._forward_hooks.values()) == [adds_the_column]


def test_between_steps_the_model_the_batch_and_the_random_state_are_untouched():
    model, batch = bare("gpt2"), copy.deepcopy(TREE)
    pristine, state = copy.deepcopy(model), torch.get_rng_state()
    Engine(model).forward_backward(batch)
    assert torch.equal(state, torch.get_rng_state())
    assert all(torch.equal(batch[key], TREE[key]) for key in TREE)
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())
    assert torch.equal(*(each(batch["input_ids"]).logits for each in (model, pristine)))


def test_a_step_that_is_not_finite_is_an_error_and_leaves_no_gradient():
    model = bare("llama")
    engine = Engine(model)
    engine.forward_backward(TREE)
    model.model.norm.weight.data[0] = torch.nan
    with pytest.raises(MaskingError, match="step 2 has NaN or infinity .* in every row"):
        engine.forward_backward(TREE)
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize("max_positions", [None, 4])
def test_the_row_that_is_not_finite_is_named(max_positions):
    model = bare("llama")
    model.get_input_embeddings().weight.data[39] = torch.nan
    rows = [[5, 6, 7, 8], [5, 6, 9, 10], [11, 39, 12, 13], [14, 15, 16, 17]]
    tokens = torch.tensor(rows)
    with pytest.raises(MaskingError, match="from example 2. It has not changed the weights; mend"):
        Engine(model, max_positions=max_positions).forward_backward(
            {"input_ids": tokens, "labels": tokens}
        )


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_compiled_model():
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    model = bare("llama")
    engine = Engine(torch.compile(model, backend="aot_eager"), max_positions=50)
    assert max(microbatch.body_positions for microbatch in engine.plan(TREE).microbatches) <= 50
    assert engine.forward_backward(TREE).counts["shared_positions"] > 0
    assert relative_error(gradient_of(model), expected("llama", TREE).gradient) <= TOLERANCE
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"]
