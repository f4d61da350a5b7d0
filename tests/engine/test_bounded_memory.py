"""`max_positions` bounds what a step holds, however it is cut."""

from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from composer_masking import Engine
from composer_masking.plan.flat import Flat
from tests.support import tiny
from tests.support.engine import assert_as_stock, step, stock_gradient
from tests.support.reference import language_model_reference, relative_error
from tests.support.runs import assert_exact


def behind_a_prefix(num_rows, prefix, tail=8):
    draw = torch.Generator().manual_seed(0)
    common = torch.randint(2, tiny.VOCAB, (1, prefix), generator=draw).expand(num_rows, -1)
    tokens = torch.cat([common, torch.randint(2, tiny.VOCAB, (num_rows, tail), generator=draw)], 1)
    return {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "labels": tokens}


def long_llama(model_type="llama", **options):
    return tiny.tiny_transformer(model_type, max_position_embeddings=4096, **options).train()


def test_planning_makes_no_microbatch_and_each_copies_only_its_own_columns():
    engine, batch = Engine(long_llama(), max_positions=32), behind_a_prefix(10, 1000)
    engine.plan(batch)
    with mock.patch.object(Flat, "lay_out", autospec=True, side_effect=Flat.lay_out) as lay_out:
        plan = engine.plan(batch)
    assert not lay_out.called
    assert sum(each.batch["labels"].numel() for each in plan.microbatches) < 1.1 * 10 * 1008


def assert_one_row_of_logits_for_each_position(train):
    model, batch = long_llama(), behind_a_prefix(16, 100)
    options, sizes = {"max_positions": 32, "chunk_logits": False}, []
    expected = language_model_reference(model, batch)

    def note(module, args, logits):
        sizes.append(logits.shape[1])

    note.__module__ = "torch.utils.hooks"  # Or the head would keep every logit for it.
    model.lm_head.register_forward_hook(note)
    run = train(model, batch, **options)
    assert_exact([run], expected)
    assert run.last("tokens/step/head_positions") == run.last("tokens/step/body_positions") < 220
    assert max(sizes[-8:]) <= 32 and len(run.shapes) <= 12


def test_a_trained_prefix_needs_one_row_of_logits_for_each_position():
    assert_one_row_of_logits_for_each_position(step)


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        tensors = (each for each in tree_leaves(result) if torch.is_tensor(each))
        self.size = max([self.size, *(each.untyped_storage().nbytes() for each in tensors)])
        return result


def bytes_for_backward(model, batch, **options):
    """The most that one microbatch saves, and the largest tensor that the step makes."""
    engine, saved, totals = Engine(model, **options), {}, []
    engine.plan(batch)

    def pack(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    def start_a_microbatch(*_):
        totals.append(sum(saved.values()))
        saved.clear()

    model.model.embed_tokens.register_forward_pre_hook(start_a_microbatch)
    with (
        torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor),
        LargestTensor() as most,
    ):
        engine.forward_backward(batch)
    return max(*totals, sum(saved.values())), most.size


@pytest.mark.parametrize(
    ("model_type", "options"),
    [("gemma2", {"sliding_window": 4096}), ("llama", {"attention_dropout": 0.1})],
)
def test_a_soft_cap_and_attention_dropout_keep_no_scores(model_type, options):
    batch = behind_a_prefix(1, 1016)
    with mock.patch("composer_masking.attention.sdpa._SCORES_ON_A_CPU", 2**16):
        saved, largest = bytes_for_backward(
            long_llama(model_type, **options), batch, max_positions=256
        )
    scores_of_one_layer = 2 * 256 * 1024 * 4
    assert saved < scores_of_one_layer and largest <= scores_of_one_layer / 4


def test_full_rows_under_eager_attention_keep_no_scores():
    model, batch = long_llama(attn_implementation="eager"), behind_a_prefix(2, 0, tail=512)
    assert bytes_for_backward(model, batch)[1] < 512 * 512
    model.zero_grad()
    assert "remove_padding" in assert_as_stock(model, batch)[0].stages


def assert_as_accurate_in_bf16_as_one_microbatch(train):
    model, batch = long_llama().bfloat16(), behind_a_prefix(1, 249)
    expected = stock_gradient(long_llama().bfloat16().float(), batch)
    error = relative_error(train(model, batch, max_positions=2).gradients[0], expected)
    assert error < 1.2 * relative_error(stock_gradient(model, batch), expected)


def test_many_microbatches_in_bf16_are_as_accurate_as_one():
    assert_as_accurate_in_bf16_as_one_microbatch(step)


def test_their_sum_is_whole_when_ddp_averages_it(two_ranks):
    model, batch = long_llama().bfloat16(), behind_a_prefix(2, 0, tail=100)
    expected = stock_gradient(long_llama().bfloat16().float(), batch)
    stocks_error = relative_error(stock_gradient(model, batch), expected)
    first, second = (run.gradients[0] for run in two_ranks.run(step, model, batch, max_positions=4))
    assert first.equal(second) and relative_error(first, expected) < 1.2 * stocks_error
