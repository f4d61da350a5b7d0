"""What the engine does not know it hands on, or refuses. It runs on both stacks."""

import copy
import warnings

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from transformers.modeling_outputs import CausalLMOutput

from composer_masking import Engine, MaskingError
from composer_masking.distributed import Ranks
from composer_masking.models.records import masks_follow_positions
from tests.support import batches, loaded, tiny
from tests.support.engine import assert_as_stock, bare, gradient_of, step, stock_gradient
from tests.support.reference import relative_error
from tests.support.runs import TOLERANCE, assert_refused

TREE = batches.shared_prefixes()
on_transformers_5 = pytest.mark.skipif(not masks_follow_positions(), reason="Transformers 4")


def with_a_tail():
    batch = batches.causal()
    batch["labels"][:, 9:] = -100
    return batch


def flattened(**options):
    rows = [
        {"input_ids": row[:length].tolist()} for length, row in enumerate(TREE["input_ids"][:4], 6)
    ]
    return dict(transformers.DataCollatorWithFlattening(**options)(rows))


@pytest.mark.skipif(not hasattr(peft.LoraConfig(), "alora_invocation_tokens"), reason="an old PEFT")
def test_an_activated_lora():
    invocation = TREE["input_ids"][0, 3:5].tolist()
    model = loaded.with_lora(tiny.build_model("llama"), alora_invocation_tokens=invocation)
    assert "LoRA's alora_invocation_tokens is not among" in assert_as_stock(model, TREE)[1]


def test_an_option_of_lora_that_no_test_has_seen():
    model = tiny.build_model("lora")
    model.peft_config["default"].megatron_core = "another"
    result, said = assert_as_stock(model, TREE)
    assert not result.stages and "LoRA's megatron_core is not among" in said


def weighing(token, by):
    def loss_function(logits, labels, **_):
        labels = labels[:, 1:].flatten()
        losses = F.cross_entropy(logits[:, :-1].flatten(0, 1), labels, reduction="none")
        weights = (labels != -100) * torch.where(labels == token, by, 1)
        return (weights * losses).sum() / weights.sum()

    return loss_function


@pytest.mark.parametrize("place", ["loss_function", "forward"])
def test_a_loss_that_weighs_one_token_is_refused_in_the_step_that_has_it(place):
    model, loss = tiny.build_model("llama").train(), weighing(1, 10)
    if place == "loss_function":
        model.loss_function = loss
    else:

        def forward(input_ids, attention_mask=None, labels=None, use_cache=False):
            logits = type(model).forward(model, input_ids, attention_mask).logits
            return CausalLMOutput(None if labels is None else loss(logits, labels), logits)

        model.forward = forward
    engine = Engine(model)
    engine.forward_backward(TREE)
    assert relative_error(gradient_of(model), stock_gradient(model, TREE)) <= TOLERANCE
    ending = {**TREE, "labels": TREE["labels"].index_put((torch.tensor(1),) * 2, torch.tensor(1))}
    with pytest.raises(MaskingError, match="is not the plain cross-entropy"):
        engine.forward_backward(ending)
    assert all(parameter.grad is None for parameter in model.parameters())


@on_transformers_5
@pytest.mark.parametrize(
    ("model_type", "options"),
    [("llama", {"is_causal": False}), ("gemma3_text", {"use_bidirectional_attention": True})],
)
def test_a_decoder_that_attends_both_ways(model_type, options):
    model = tiny.tiny_transformer(model_type, **options)
    assert "attends in both directions" in assert_as_stock(model, with_a_tail())[1]


class LooksAhead(nn.Module):
    is_positionwise = True

    def forward(self, hidden):
        return hidden + F.pad(hidden, (0, 0, -3, 3))


def test_tokens_after_the_last_target_that_matter_fail_the_start_up_check():
    model = tiny.build_model("llama")
    model.model.norm = nn.Sequential(model.model.norm, LooksAhead())
    assert (
        "trim_padding is off, because on a tiny input" in assert_as_stock(model, with_a_tail())[1]
    )


@on_transformers_5
def test_is_causal_in_the_batch():
    batch = {**with_a_tail(), "is_causal": False}
    assert "the model is passed 'is_causal'" in assert_as_stock(tiny.build_model("llama"), batch)[1]


@on_transformers_5
def test_marks_that_only_repeat_the_positions_cost_a_flat_type_nothing():
    batch = flattened(return_seq_idx=True, return_flash_attn_kwargs=True)
    assert "share_prefixes" in assert_as_stock(tiny.build_model("llama"), batch)[0].stages
    batch["cu_seq_lens_q"] = batch["cu_seq_lens_q"][[0, 2, 4]]
    assert "is passed 'cu_seq_lens_k'" in assert_as_stock(tiny.build_model("llama"), batch)[1]


@pytest.mark.skipif(tiny.HAS_COMPOSER, reason="Transformers 4.51 attends across documents")
def test_marks_that_count_through_several_rows_and_end_with_empty_documents():
    batch = {key: TREE[key][:2, :8].clone() for key in ("input_ids", "labels")}
    batch["position_ids"] = torch.tensor([[0, 1, 2, 0, 1, 2, 3, 4], [*range(8)]])
    batch["labels"] = batch["input_ids"].masked_fill(batch["position_ids"] == 0, -100)
    batch |= dict.fromkeys(["cu_seq_lens_q", "cu_seq_lens_k"], torch.tensor([0, 3, 8, 16, 16]))
    assert "share_prefixes" in assert_as_stock(tiny.build_model("llama"), batch)[0].stages


def test_a_key_that_only_a_hook_reads():
    def scale_the_embeddings(module, args, inputs):
        if "gain" not in inputs:
            return None
        embedded = module.get_input_embeddings()(inputs.pop("input_ids"))
        inputs["inputs_embeds"] = embedded * inputs.pop("gain")[:, None, None]
        return args, inputs

    model = tiny.build_model("llama")
    model.register_forward_pre_hook(scale_the_embeddings, with_kwargs=True)
    assert_as_stock(model, {**TREE, "gain": torch.linspace(1, 3, 8)})


def test_a_key_in_a_later_mapping():
    embedded = {**TREE, "token_type_ids": 0 * TREE["input_ids"], "use_cache": False}
    assert not assert_as_stock(tiny.build_model("gpt2"), TREE, embedded)[0].stages


def test_shift_labels_are_refused_unless_they_are_the_labels():
    shifted = F.pad(TREE["labels"][:, 1:], (0, 1), value=-100)
    assert not step("llama", {**TREE, "shift_labels": shifted}).warned("is off")
    run = step("llama", {**TREE, "shift_labels": TREE["labels"]}, catch=MaskingError)
    assert_refused([run], "shift_labels that are not its labels")


@pytest.mark.parametrize(
    ("asked", "words"),
    [
        ({"chunk_size": 4096}, "the option chunk_size"),
        ({"is_causal": False}, "attention in both directions"),
        ({"attention_mask": torch.zeros(1, 1, 2, 2)}, "a mask of its own"),
    ],
)
def test_a_layer_that_asks_attention_for_more(asked, words):
    def ask(module, args, inputs):
        is_flat = module.config._attn_implementation not in ("eager", "sdpa")
        return args, {**inputs, **(asked if is_flat else {})}

    model, ask.is_positionwise = tiny.build_model("llama"), True
    model.model.layers[1].self_attn.register_forward_pre_hook(ask, with_kwargs=True)
    result, said = assert_as_stock(model, TREE)
    assert "keep_keys" not in result.stages and f"asks for {words}" in said


@pytest.mark.parametrize("model_type", ["llama", "bloom", "mpt", "opt"])
def test_documents_that_mix_are_warned_of(model_type):
    model, batch = tiny.tiny_transformer(model_type), flattened()
    starts = (batch["position_ids"][0] == 0).nonzero()[1:, 0]
    with torch.no_grad():
        alone = model(input_ids=batch["input_ids"][:, starts[-1] :]).logits
        taken = {
            key: batch[key]
            for key in ("input_ids", "position_ids")[: 2 - (model_type in ("bloom", "mpt"))]
        }
        mixes = relative_error(model(**taken).logits[:, starts[-1] :], alone) > 1e-3
    assert step(model, batch).warned("attends across the documents") == mixes
    assert mixes or model_type in ("llama", "opt")


def test_padding_inside_a_sequence_does_not_make_it_two():
    mask = torch.tensor([[1, 1, 1, 0, 1, 1, 1], [1] * 7])
    tokens = TREE["input_ids"][[0, 7], :7]
    batch = {"input_ids": tokens, "attention_mask": mask, "position_ids": mask.cumsum(1) - 1}
    model = bare("llama")
    logs = model(**batch).logits.log_softmax(2)[:, :-1].gather(2, tokens[:, 1:, None])[..., 0]
    scored = mask[:, 1:] * mask[:, :-1]
    (-(logs * scored).sum(1) / scored.sum(1)).mean().backward()
    run = step("llama", {**batch, "labels": tokens}, reduction="sequence_mean")
    assert relative_error(run.gradients[0], gradient_of(model)) <= TOLERANCE


def resize(model):
    model.resize_token_embeddings(tiny.VOCAB + 24, mean_resizing=False)


def add_a_module_with_a_hook(model):
    added = nn.Dropout(0.0)
    added.register_forward_hook(lambda module, args, output: output + output.roll(1, 1))
    model.model.norm = nn.Sequential(model.model.norm, added)


def look_both_ways(model):
    model.config.is_causal = False


def replace_the_head(model):
    model.lm_head = nn.Linear(16, tiny.VOCAB)


@pytest.mark.parametrize("chunk_logits", [True, False])
@pytest.mark.parametrize(
    "change", [resize, add_a_module_with_a_hook, look_both_ways, replace_the_head]
)
def test_a_model_that_changes_between_steps(change, chunk_logits):
    model, batch = tiny.build_model("llama").train(), with_a_tail()
    engine = Engine(model, chunk_logits=chunk_logits)
    engine.forward_backward(batch)
    change(model)
    model.zero_grad()
    engine.forward_backward(batch)
    assert relative_error(gradient_of(model), stock_gradient(model, batch)) <= TOLERANCE


def two_steps_with_a_change_on_one_rank():
    model = bare("llama")
    expected = stock_gradient(copy.deepcopy(model), TREE)
    engine = Engine(nn.parallel.DistributedDataParallel(model))
    engine.forward_backward(TREE)
    if Ranks.world(torch.device("cpu")).rank:
        model.model.watcher = nn.Identity()
    model.zero_grad()
    with warnings.catch_warnings(action="error"):
        engine.forward_backward(TREE)
    return relative_error(gradient_of(model), expected)


def test_a_change_on_one_rank_has_all_check_again(two_ranks):
    assert max(two_ranks.run(two_steps_with_a_change_on_one_rank)) <= TOLERANCE


def step_with_one_row_past_the_end(model_type, width, **options):
    width = width if Ranks.world(torch.device("cpu")).rank else 20
    batch = dict.fromkeys(["input_ids", "labels"], torch.arange(width).clamp(2, 9)[None])
    model = tiny.tiny_transformer(model_type)
    return step(model, batch, shard=False, catch=MaskingError, **options)


@pytest.mark.parametrize(
    ("model_type", "options"),
    [("gpt2", {}), ("gpt2", {"trim_padding": False}), ("opt", {}), ("bart", {})],
)
def test_a_row_past_the_models_positions_is_one_error_on_all_ranks(two_ranks, model_type, options):
    runs = two_ranks.run(step_with_one_row_past_the_end, model_type, 70, **options)
    assert_refused(runs, "has only 64; shorten the rows")
    runs = two_ranks.run(step_with_one_row_past_the_end, model_type, 64, **options)
    assert [run.error for run in runs] == [None, None]
