"""Models that mix tokens by convolutions and recurrent scans too, with states that last."""

from unittest import mock

import peft
import pytest
import torch
import transformers

from composer_masking import Engine, MaskingError
from composer_masking.attention import states
from tests.models.test_families import end_to_end
from tests.support import sweep, tiny
from tests.support.engine import step
from tests.support.marks import quick_only
from tests.support.reference import count_prefixes, forward, in_float64
from tests.support.runs import TOLERANCE, assert_exact

pytestmark = pytest.mark.skipif(tiny.HAS_COMPOSER, reason="they run flat from Transformers 5 on")
# Gated DeltaNet, Mamba 2, and short convolutions.
KINDS = ["qwen3_5_text", "nemotron_h", "lfm2"]
TREE = sweep.tree()


def hybrid(model_type):
    return sweep.tiny_decoder(model_type)


def assert_flat_and_exact(runs, model, batch=TREE):
    assert_exact(runs, sweep.whole_batch_reference(model, batch))
    assert not runs[0].warned("is off") and {rows for rows, _ in runs[0].shapes} == {1}


@pytest.mark.parametrize("shortest_run", [1, 4, 64])
@pytest.mark.parametrize("max_positions", [None, 3, 16])
@pytest.mark.parametrize("model_type", KINDS)
def test_each_prefix_runs_once_at_any_cut(monkeypatch, model_type, max_positions, shortest_run):
    monkeypatch.setattr(states, "SHORTEST_RUN", shortest_run)
    model = hybrid(model_type)
    run = step(model, TREE, max_positions=max_positions)
    assert_flat_and_exact([run], model)
    assert run.last("tokens/step/body_positions") == count_prefixes(TREE)
    assert max(width for _, width in run.shapes) <= (max_positions or 64)


@pytest.mark.parametrize("is_reentrant", [False, True])
@pytest.mark.parametrize("model_type", KINDS)
def test_lora_with_checkpointing_behind_a_long_prompt(model_type, is_reentrant):
    model, batch = hybrid(model_type), sweep.tree(common=150)
    model = peft.get_peft_model(model, tiny.lora_config(r".*\.(q_proj|in_proj|in_proj_qkv)"))
    expected = sweep.whole_batch_reference(model, batch)
    model.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    runs = [step(model, batch, max_positions=most) for most in (None, 70)]
    assert_exact(runs, expected)
    assert not any(run.warned("is off") for run in runs)


@pytest.mark.parametrize(
    ("model_type", "setup"),
    quick_only(
        [(kind, setup) for kind in KINDS for setup in ("ddp", "fsdp2")],
        [("qwen3_5_text", "fsdp2"), ("lfm2", "ddp")],
    ),
)
def test_on_two_ranks(two_ranks, model_type, setup):
    model = hybrid(model_type)
    runs = two_ranks.run(step, model, TREE, setup=setup, max_positions=9)
    assert_flat_and_exact(runs, model)


@pytest.mark.parametrize("options", [{}, {"max_positions": 9}, {"remove_padding": False}], ids=str)
@pytest.mark.parametrize("model_type", KINDS)
def test_packed_documents_are_kept_apart(model_type, options):
    model = hybrid(model_type)
    mappings = [end_to_end(TREE, rows) for rows in ([0, 1, 2], [3, 4, 5])]
    run = step(model, mappings, shard=False, **options)
    assert_exact([run], sweep.whole_batch_reference(model, TREE))
    assert not run.warned("attends across")


def test_the_marks_of_a_flattening_collator_need_no_kernel():
    model, real = hybrid("lfm2"), TREE["attention_mask"].bool()
    rows = [
        {key: TREE[key][row, real[row]].tolist() for key in ("input_ids", "labels")}
        for row in range(6)
    ]
    collate = transformers.DataCollatorWithFlattening(
        return_seq_idx=True, return_flash_attn_kwargs=True
    )
    assert_flat_and_exact([step(model, collate(rows), shard=False)], model)


@pytest.mark.parametrize("model_type", KINDS)
def test_a_state_that_is_lost_fails_the_start_up_check(model_type):
    model, kept = hybrid(model_type), states.KeyCache.state
    with mock.patch.object(states.KeyCache, "state", lambda *args: 0 * kept(*args)):
        run = step(model, TREE)
    assert_exact([run], sweep.whole_batch_reference(model, TREE))
    assert run.warned("keep_keys is off, because on a tiny input its gradient was")


def test_a_fused_path_that_goes_round_ours_is_noticed_at_the_start_or_later():
    model = hybrid("qwen3_5_text")
    engine = Engine(model)
    engine.plan(TREE)
    with mock.patch.object(states, "_wrapper", lambda name, own: own):
        run = step(hybrid("qwen3_5_text"), TREE)
        with pytest.raises(MaskingError, match="did not use the convolutions and scans"):
            engine.forward_backward(TREE)
    assert_exact([run], sweep.whole_batch_reference(model, TREE))
    assert run.warned("did not use the convolutions and scans")


@pytest.mark.parametrize("model_type", KINDS)
def test_the_sampler_draws_the_models_own_tokens(model_type):
    model, prompts = hybrid(model_type), [[5, 6, 7, 8, 9], [5, 6, 11], [12]]
    batch = Engine(model).sample(prompts, n=2, max_new_tokens=6, temperature=1e-4, seed=0)
    inputs = {key: batch[key] for key in ("input_ids", "attention_mask")}
    logits = forward(in_float64(model), inputs).logits[:, :-1]
    is_drawn = batch["labels"][:, 1:] != -100
    assert is_drawn.sum() > 12
    assert logits.argmax(2)[is_drawn].equal(batch["labels"][:, 1:][is_drawn])


@pytest.mark.parametrize("model_type", KINDS)
def test_logprobs_of_rows_longer_than_a_microbatch(model_type):
    model, is_target = hybrid(model_type), TREE["labels"][:, 1:] != -100
    scores = forward(in_float64(model), TREE).logits[:, :-1].log_softmax(2)
    expected = scores.gather(2, TREE["input_ids"][:, 1:, None])[..., 0][is_target]
    found = Engine(model, max_positions=5).logprobs(TREE)[:, 1:][is_target]
    torch.testing.assert_close(found.double(), expected.detach().double(), rtol=TOLERANCE, atol=0)
