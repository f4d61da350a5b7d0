"""`max_positions="auto"` measures the model, keeps to the memory, and survives running out."""

import resource
from unittest import mock

import psutil
import pytest
import torch

from composer_masking import Engine, MaskingError
from composer_masking.engine import memory
from composer_masking.engine.memory import Footprint, free_bytes, room_for_a_pass
from tests.models.test_families import TREE, expected
from tests.support import batches, sweep, tiny
from tests.support.engine import assert_as_stock, bare, gradient_of, parallel, step, stock_gradient
from tests.support.memory import running_out_past, running_out_without_gradients, with_room_for
from tests.support.ranks import Ranks
from tests.support.reference import relative_error
from tests.support.runs import TOLERANCE, assert_exact, rank_rows

CPU = torch.device("cpu")


def rows(count, width):
    tokens = torch.randint(4, tiny.VOCAB, (count, width), generator=torch.manual_seed(0))
    return {"input_ids": tokens, "labels": tokens}


def footprint_of(model):
    engine = Engine(model)
    return Footprint.measure(engine.host, engine.driver)


@pytest.mark.parametrize("name", ["llama", "gpt2", "lora", "mixtral"])
def test_the_gradient_is_exact_and_the_choice_is_said(name, capsys):
    assert_exact([step(name, TREE, max_positions="auto")], expected(name, TREE))
    assert capsys.readouterr().err.count("max_positions is 2,048. A position takes about") == 1


def test_a_seq2seq_model():
    model, batch = bare("t5"), batches.seq2seq()
    Engine(model, max_positions="auto").forward_backward(batch)
    assert relative_error(gradient_of(model), step("t5", batch).gradients[0]) <= TOLERANCE


def test_the_estimate_covers_what_a_pass_allocates():
    sizes = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 6}
    model, peaks = tiny.tiny_transformer("llama", **sizes), []
    engine = Engine(model.train())
    engine.forward_backward(rows(2, 50))
    for count in (4, 12):
        with torch.profiler.profile(profile_memory=True) as profile:
            engine.forward_backward(rows(count, 51))
        events = profile.profiler.kineto_results.events()
        changes = sorted((each.start_ns(), each.nbytes()) for each in events if each.nbytes())
        peaks.append(int(torch.tensor(changes)[:, 1].cumsum(0).max()))
    assert 1 < footprint_of(model).position / ((peaks[1] - peaks[0]) / 400) < 1.7


def test_frozen_weights_save_less_and_only_eager_attention_holds_scores():
    whole, eager = (
        tiny.tiny_transformer("llama", attn_implementation=x) for x in ("sdpa", "eager")
    )
    assert footprint_of(bare("lora")).position < footprint_of(whole).position
    assert footprint_of(eager).score >= 4 > 10 * footprint_of(whole).score


@pytest.mark.parametrize(
    ("optimizer", "has_stepped", "copies"),
    [(None, False, 3), ("AdamW", False, 3), ("AdamW", True, 1), ("SGD", False, 1)],
)
def test_the_gradient_and_the_optimizers_state_are_counted(optimizer, has_stepped, copies):
    model = bare("llama")
    optimizer = optimizer and getattr(torch.optim, optimizer)(model.parameters())
    if has_stepped:
        model(**rows(1, 4)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    with mock.patch.object(memory, "free_bytes", lambda device: 0):
        room = room_for_a_pass(Engine(model, optimizer=optimizer).host, model)
    assert room == -0.5 * copies * 4 * model.num_parameters()


def test_a_cpu_keeps_to_its_container_and_its_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    monkeypatch.setattr(memory, "_MEMBERSHIPS", tmp_path / "cgroup")
    files = {"cgroup": "0::/job/step", "job/step/memory.max": "max", "job/memory.max": "9000\n"}
    files |= {"job/memory.current": "4000\n", "job/memory.stat": "anon 5\ninactive_file 1000\n"}
    (tmp_path / "job/step").mkdir(parents=True)
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert free_bytes(CPU) == 3000
    (tmp_path / "cgroup").unlink()
    limit = psutil.Process().memory_info().vms + 2**27
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (limit, limit))
    assert free_bytes(CPU) == pytest.approx(2**27, rel=0.1)


@pytest.mark.parametrize(
    ("room", "options", "checkpoints"),
    [(5000, {}, False), (700, {}, False), (150, {"keep_keys": False}, True)],
    ids=["it_all_fits", "a_cut_is_cheaper", "a_row_cannot_be_cut"],
)
def test_checkpointing_is_left_out_where_a_cut_costs_less(room, options, checkpoints, capsys):
    model = tiny.tiny_transformer("llama", num_hidden_layers=12, max_position_embeddings=512)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    engine, batch, calls = Engine(model.train(), max_positions="auto", **options), rows(4, 300), []
    with with_room_for(room):
        plan = engine.plan(batch)
    with model.model.layers[0].mlp.register_forward_pre_hook(lambda *_: calls.append(1)):
        engine.forward_backward(batch)
    assert len(calls) == plan.num_microbatches * (1 + checkpoints)
    assert (plan.num_microbatches > 1) == (room < 1200) and model.is_gradient_checkpointing
    assert f"with{'out' * (not checkpoints)} activation checkpointing" in capsys.readouterr().err
    assert relative_error(gradient_of(model), stock_gradient(model, batch)) <= TOLERANCE


def test_the_kept_keys_of_a_long_row_are_counted():
    model = tiny.tiny_transformer("llama", max_position_embeddings=4096)
    engine = Engine(model.train(), max_positions="auto")
    with with_room_for(1100):
        short, long = (engine.plan(rows(*shape)).outlines for shape in [(100, 30), (1, 3000)])
    assert max(x.body_positions for x in long) < 0.8 * max(x.body_positions for x in short)


def step_that_runs_out(name, moment, **options):
    with running_out_past(20, moment) as sizes:
        run = step(name, TREE, max_positions="auto", **options)
    assert sizes[0] > 20 >= sizes[-2]
    return run


@pytest.mark.parametrize("moment", ["forward", "backward"])
def test_a_step_that_runs_out_of_memory_repeats_on_all_ranks(on_ranks, moment):
    assert_exact(on_ranks(step_that_runs_out, "llama", moment), expected("llama", TREE))


def score_on_a_small_card(is_frozen):
    model, batch = bare("llama"), rank_rows(TREE)
    with parallel(model, "ddp" if torch.distributed.is_initialized() else None) as whole:
        whole.requires_grad_(not is_frozen)
        right = Engine(whole).logprobs(batch), Engine(whole).evaluate(batch).loss
        with running_out_without_gradients(20):
            logprobs = Engine(whole, max_positions="auto").logprobs(batch)
        with running_out_without_gradients(20):
            loss = Engine(whole, max_positions="auto").evaluate(batch).loss
    return max(relative_error(logprobs, right[0]), abs(loss / right[1] - 1))


@pytest.mark.parametrize("is_frozen", [False, True])
def test_scoring_and_evaluation_repeat_too(on_ranks, is_frozen):
    assert max(on_ranks(score_on_a_small_card, is_frozen)) <= TOLERANCE


def test_a_row_that_can_never_be_scored_is_refused():
    engine = Engine(bare("llama"), max_positions="auto", keep_keys=False)
    with (
        pytest.raises(MaskingError, match="cannot be made smaller"),
        running_out_without_gradients(20),
    ):
        engine.logprobs(rows(4, 40))


def experts_that_run_out():
    model = sweep.tiny_decoder("mixtral") if not tiny.HAS_COMPOSER else bare("mixtral")
    model.config.output_router_logits = True
    right = step(model, TREE).gradients[0]
    return relative_error(step_that_runs_out(model, "forward").gradients[0], right)


def test_also_while_the_ranks_count_their_experts(two_ranks):
    assert max(two_ranks.run(experts_that_run_out)) <= TOLERANCE


def test_a_cpus_allocator_is_understood():
    with pytest.raises(RuntimeError) as raised:
        torch.empty(2**60, dtype=torch.uint8)
    assert memory.is_out_of_memory(raised.value) and not memory.is_out_of_memory(RuntimeError())


@pytest.mark.parametrize(("fits", "options"), [(1, {}), (20, {"keep_keys": False})])
def test_what_can_never_fit_is_refused(fits, options):
    with running_out_past(fits), pytest.raises(MaskingError, match="cannot be made smaller"):
        Engine(bare("llama"), max_positions="auto", **options).forward_backward(rows(4, 40))


def test_a_part_of_a_step_is_never_left_in_an_earlier_gradient():
    engine = Engine(model := bare("llama"), max_positions="auto")
    engine.forward_backward(TREE)
    with running_out_past(20), pytest.raises(MaskingError, match="memory ran out in mid-step"):
        engine.forward_backward(TREE)
    assert_as_stock(bare(model.zero_grad() or model), rows(2, 9), max_positions="auto")


def test_fsdp2(two_ranks):
    runs = two_ranks.run(step, "llama", TREE, setup="fsdp2", max_positions="auto")
    assert_exact(runs, expected("llama", TREE))


@pytest.mark.slow
def test_a_sharded_rank_that_runs_out_says_what_to_set():
    with Ranks(2) as ranks, pytest.raises(AssertionError, match="set max_positions to"):
        ranks.run(step_that_runs_out, "llama", "backward", setup="fsdp2")


@pytest.mark.parametrize("value", ["Auto", "512", 0])
def test_any_other_word_is_refused(value):
    with pytest.raises(MaskingError, match="max_positions is"):
        Engine(bare("llama"), max_positions=value)
