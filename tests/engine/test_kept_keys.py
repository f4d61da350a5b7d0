"""Steps whose microbatches are smaller than their prefixes and rows."""

import copy
import weakref

import pytest
import torch

from composer_masking import Engine, MaskingError
from composer_masking.attention import cache
from composer_masking.heads.products import PendingLogits
from tests.models.test_families import NO_SKIPPING, TREE, expected, quirky
from tests.plan.test_flat import batch_of
from tests.support import batches, kernels, tiny
from tests.support.cases import CASES, expected_for
from tests.support.engine import bare, gradient_of, step
from tests.support.marks import quick_only
from tests.support.reference import count_prefixes, language_model_reference, relative_error
from tests.support.runs import TOLERANCE, assert_exact

# Four times the budget of 8, and all of its first microbatches are without targets.
LONG_ROW = batch_of([[2 + 7 * n % 31 for n in range(33)]])
LONG_ROW["labels"][:, :20] = -100


def assert_each_position_runs_once(runs, batch, most):
    for run in runs:
        assert all(rows * width <= most for rows, width in run.shapes)
        assert 0 < run.last("tokens/step/no_grad_positions") < count_prefixes(batch)
        assert not run.warned("is off")
    if len(runs) == 1:
        assert run.last("tokens/step/body_positions") == count_prefixes(batch)


@pytest.mark.parametrize(
    "options",
    [{}, {"chunk_logits": False}, {"share_prefixes": False}, {"max_positions": 1}],
    ids=str,
)
def test_a_row_of_four_microbatches(options):
    options = {"max_positions": 8, **options}
    run = step("llama", LONG_ROW, **options)
    assert_exact([run], expected("llama", LONG_ROW))
    assert_each_position_runs_once([run], LONG_ROW, options["max_positions"])


@pytest.mark.parametrize("chunks", [True, False])
@pytest.mark.parametrize(
    "name", ["per_row_weights", "left_padding", "lora_head", "sequence_mean", "sequence_sum"]
)
def test_weights_reductions_and_lora(name, chunks):
    case = CASES[name]
    run = step(case.model, case.batch, max_positions=11, chunk_logits=chunks, **case.options)
    assert_exact([run], expected_for(name))
    assert run.last("tokens/step/no_grad_positions") and not run.warned("is off")


@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.parametrize("name", ["gemma2", "lora"])
def test_gradient_checkpointing(name, use_reentrant):
    model = bare(name)
    model.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    model.enable_input_require_grads()
    result = Engine(model, max_positions=9).forward_backward(TREE)
    assert relative_error(gradient_of(model), expected(name, TREE).gradient) <= TOLERANCE
    assert result.counts["no_grad_positions"]


def with_dropout():
    rates = {"hidden_dropout": 0.3, "attention_dropout": 0.3}
    return tiny.tiny_transformer("gpt_neox", **rates).double().train()


@pytest.mark.parametrize("use_reentrant", [None, False, True])
def test_with_dropout_the_gradient_is_that_of_the_loss_that_was_drawn(use_reentrant):
    model = with_dropout()
    if use_reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    engine, start = Engine(model, max_positions=12), copy.deepcopy(model.state_dict())
    direction = torch.randn(gradient_of(model).shape, dtype=torch.float64)

    def loss_at(distance, seed=0):
        model.load_state_dict(start)
        model.zero_grad()
        weights = torch.nn.utils.parameters_to_vector(model.parameters())
        torch.nn.utils.vector_to_parameters(weights + distance * direction, model.parameters())
        torch.manual_seed(seed)
        result = engine.forward_backward(TREE)
        assert result.counts["no_grad_positions"]
        return result.loss

    slope = (loss_at(1e-6) - loss_at(-1e-6)) / 2e-6
    assert loss_at(0, seed=1) != loss_at(0)
    assert float(gradient_of(model) @ direction) == pytest.approx(slope, rel=TOLERANCE)


def test_no_two_microbatches_draw_the_same_dropout():
    model, masks = with_dropout(), {True: [], False: []}

    def note(module, args, output):
        masks[torch.is_grad_enabled()].append(tuple((output == 0).flatten().tolist()))

    note.is_positionwise = True
    engine = Engine(model, max_positions=8)
    engine.plan(LONG_ROW)
    model.gpt_neox.emb_dropout.register_forward_hook(note)
    for _ in range(2):
        engine.forward_backward(LONG_ROW)
    assert len(set(masks[True])) == 8 and len(masks[False]) == 6
    assert set(masks[False]) < set(masks[True])


def test_noise_that_cannot_be_drawn_again_turns_the_stage_off():
    model, generator = bare("llama"), torch.Generator().manual_seed(0)

    def noise(module, args, output):
        return output + torch.randn(output.shape, generator=generator)

    noise.is_positionwise = True
    engine = Engine(model, max_positions=32)
    assert engine.plan(TREE).kept_positions
    model.model.embed_tokens.register_forward_hook(noise)
    with pytest.warns(UserWarning, match="keep_keys is off, because positions that ran twice"):
        assert not engine.forward_backward(TREE).counts["no_grad_positions"]
    engine.max_positions = 8
    with pytest.raises(MaskingError, match="max_positions is 8; .* only with keep_keys"):
        engine.forward_backward(TREE)


def test_a_gradient_that_is_not_carried_fails_the_start_up_check(monkeypatch):
    monkeypatch.setattr(cache._Stack, "exchange", lambda _, gradient, past: gradient[past:])
    run = step("llama", TREE, max_positions=32)
    assert_exact([run], expected("llama", TREE))
    assert run.warned("is off") == run.warned("keep_keys is off, because on a tiny input") == 1
    assert run.last("tokens/step/shared_positions")


def test_a_gradient_that_is_left_waiting_is_noticed():
    engine = Engine(model := bare("llama"), max_positions=32)
    engine.plan(TREE)
    backward, calls = engine.host.backward, iter(range(len(engine.plan(TREE).cut) - 1, -99, -1))
    engine.host.backward = lambda loss: backward(loss) if next(calls) else None
    with pytest.warns(UserWarning, match="a backward pass did not reach the kept keys"):
        engine.forward_backward(TREE)
    assert relative_error(gradient_of(model), expected("llama", TREE).gradient) <= TOLERANCE


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision_is_no_worse_than_without_skipping(dtype):
    model = bare("llama").to(dtype).float()
    right = language_model_reference(model, TREE).gradient
    scaler = torch.amp.GradScaler("cpu", init_scale=1024, enabled=dtype == torch.float16)
    own, cut = (
        step(model, TREE, dtype=dtype, scaler=scaler, **options)
        for options in (NO_SKIPPING, {"max_positions": 9})
    )
    own_error, cut_error = (
        relative_error(run.gradients[0] / scaler.get_scale(), right) for run in (own, cut)
    )
    assert TOLERANCE < cut_error < own_error + torch.finfo(dtype).eps
    assert_each_position_runs_once([cut], TREE, 9)


@pytest.mark.parametrize("model_type", ["llama", "mistral", "gemma2"])
def test_flash_attention_gives_what_it_gives_without_skipping(model_type):
    model = kernels.choose_flash(bare(quirky(model_type, "eager")))
    model.config._pre_quantization_dtype = torch.float32  # Or it looks for a type to cast to.
    with kernels.flash_attention():
        own, cut = step(model, TREE, **NO_SKIPPING), step(model, TREE, max_positions=9)
    assert relative_error(cut.gradients[0], own.gradients[0]) <= TOLERANCE
    assert_each_position_runs_once([cut], TREE, 9)


def test_evaluation_runs_each_position_once_and_no_more():
    model, widths = bare("mistral"), []
    engine = Engine(model, max_positions=9)
    engine.evaluate(TREE)

    def note(module, args):
        widths.append(args[0].shape[1])

    note.is_positionwise = True
    model.model.embed_tokens.register_forward_pre_hook(note)
    with torch.inference_mode():
        result = engine.evaluate(TREE)
    assert result.loss == pytest.approx(expected("mistral", TREE).losses["total"], rel=TOLERANCE)
    assert max(widths) <= 9 and sum(widths) == count_prefixes(TREE)
    assert result.counts["no_grad_positions"] == 0


def test_the_keys_of_one_row_are_held_at_a_time_and_none_after_the_step(monkeypatch):
    stacks, init = [], cache._Stack.__init__

    def noting(self, *args):
        init(self, *args)
        stacks.append((weakref.ref(self), len(self.values)))

    engine = Engine(bare("llama"), max_positions=8)
    engine.plan(LONG_ROW)
    monkeypatch.setattr(cache._Stack, "__init__", noting)
    engine.forward_backward(batches.dense())
    assert [size for _, size in stacks] == [31] * 4
    assert all(stack() is None for stack, _ in stacks)


def test_a_target_that_many_examples_share_is_scored_once(monkeypatch):
    batch, scored, raw = batch_of([[*range(2, 22), n, n] for n in range(8)]), [], PendingLogits.raw
    engine = Engine(model := bare("llama"), max_positions=20)
    engine.plan(batch)
    monkeypatch.setattr(PendingLogits, "raw", lambda *a: scored.append(raw(*a)) or scored[-1])
    engine.forward_backward(batch)
    assert sum(map(len, scored)) == 19 + 8 + 8
    assert relative_error(gradient_of(model), expected("llama", batch).gradient) <= TOLERANCE


@pytest.mark.parametrize("setup", ["ddp", "fsdp2"])
@pytest.mark.parametrize("balances", quick_only([False, True], [False]))
def test_ranks_with_unlike_numbers_of_passes(two_ranks, setup, balances):
    options = {"setup": setup, "cut": 7, "max_positions": 8, "balance_ranks": balances}
    runs = two_ranks.run(step, "llama", TREE, **options)
    assert_exact(runs, expected("llama", TREE))
    assert_each_position_runs_once(runs, TREE, 8)
    assert (len(runs[0].shapes) == len(runs[1].shapes)) == (setup == "fsdp2") or balances


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("name", ["llama", "dropout"])
def test_a_compiled_model(name):
    torch._dynamo.reset()
    model = bare(name) if name == "llama" else with_dropout()
    engine = Engine(torch.compile(model, backend="aot_eager"), max_positions=16)
    assert engine.forward_backward(TREE).counts["no_grad_positions"]
    if name == "llama":
        assert relative_error(gradient_of(model), expected(name, TREE).gradient) <= TOLERANCE
