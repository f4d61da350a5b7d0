"""A decoder that does not run flat keeps its rows, and its linear layers run each position once."""

import peft
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from composer_masking import Engine
from tests.support import sweep, tiny
from tests.support.engine import assert_as_stock, step
from tests.support.reference import count_prefixes
from tests.support.runs import assert_exact

TREE = sweep.tree(common=40)


def products(model, **options):
    engine = Engine(model.train(), **options)
    engine.plan(TREE)
    with FlopCounterMode(display=False) as counter:
        engine.forward_backward(TREE)
    counts = counter.get_flop_counts()["Global"]
    return counts[torch.ops.aten.mm] + counts.get(torch.ops.aten.addmm, 0)


@pytest.mark.parametrize("model_type", ["bloom", "mpt", "opt"])
def test_the_count_of_positions_is_that_of_the_work(model_type):
    model = tiny.tiny_transformer(model_type)
    run, trimmed = (step(model, TREE, remove_padding=is_on) for is_on in (True, False))
    assert_exact([run], sweep.whole_batch_reference(model, TREE))
    distinct, whole = (each.last("tokens/step/body_positions") for each in (run, trimmed))
    assert count_prefixes(TREE) <= distinct < whole / 2
    assert products(model) < products(model, remove_padding=False) / 2


def with_checkpointing(model, setup):
    model.gradient_checkpointing_enable({"use_reentrant": False})
    return step(model, TREE, setup=setup)


@pytest.mark.parametrize("setup", ["ddp", "fsdp2"])
def test_lora_with_checkpointing_on_two_ranks(two_ranks, setup):
    model = peft.get_peft_model(tiny.tiny_transformer("opt"), tiny.lora_config(["q_proj", "fc1"]))
    runs = two_ranks.run(with_checkpointing, model, setup)
    assert_exact(runs, sweep.whole_batch_reference(model, TREE))
    assert runs[0].last("tokens/step/shared_positions") > 40


def test_dropout_between_the_layers_makes_copies_differ_so_the_rows_are_only_trimmed():
    result = Engine(tiny.tiny_transformer("opt", dropout=0.1).train()).forward_backward(TREE)
    assert result.stages == ("trim_padding", "sparse_logits", "chunk_logits")


@pytest.mark.skipif(tiny.HAS_COMPOSER, reason="Transformers 4.51 fails on these chunks")
def test_llama_4_with_chunks_and_a_temperature_that_begin_past_the_checks_rows():
    model = sweep.tiny_decoder("llama4_text", attention_chunk_size=32, floor_scale=32)
    with sweep.as_if_flat(model):
        result, said = assert_as_stock(model, TREE)
    assert "asks for a mask of its own" in said and result.counts["shared_positions"] > 100


@pytest.mark.parametrize("kind", ["dynamic", "longrope"])
def test_rope_that_stretches_past_a_limit_runs_flat_within_it(kind):
    rope = {"rope_type": "dynamic", "factor": 4.0}
    settings = {"max_position_embeddings": 40}
    if kind == "longrope":
        rope = {"type": kind, "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
        settings = {"max_position_embeddings": 160, "original_max_position_embeddings": 40}
    model_type = "llama" if kind == "dynamic" else "phi3"
    model = tiny.tiny_transformer(model_type, rope_scaling=rope, **settings)
    for batch, is_within in [(sweep.tree(), True), (TREE, False), (sweep.tree(), True)]:
        model.zero_grad()
        result, _ = assert_as_stock(model, batch)
        assert ("keep_keys" in result.stages) == is_within
