"""Bad input stops the Engine on every rank with one clear error, and before any gradient."""

import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from transformers.loss import loss_utils

from composer_masking import Engine, MaskingError
from tests.support import tiny, zoo
from tests.support.batches import causal
from tests.support.engine import bare, step
from tests.support.ranks import is_last_rank
from tests.support.runs import assert_refused, rank_rows
from tests.support.sharding import fsdp2_on_cpu

BAD_BATCHES = {
    "no 'labels'": lambda batch: {"input_ids": batch["input_ids"]},
    "loss_mask has shape": lambda batch: {**batch, "loss_mask": batch["labels"][:, 1:] > 0},
    "attention_mask is a tensor": lambda b: {**b, "attention_mask": b["attention_mask"][1:]},
    "loss_mask holds -100": lambda batch: {**batch, "loss_mask": batch["labels"]},
    "loss_mask holds nan": lambda batch: {**batch, "loss_mask": batch["labels"] * math.nan},
    "labels holds -1 but": lambda batch: {**batch, "labels": batch["labels"].clamp(min=-1)},
    "source has 1 entries": lambda batch: {**batch, "source": ["web"]},
    "is a tuple": lambda batch: (batch["input_ids"], batch["labels"]),
    "decoder_only_format: true": lambda batch: {**batch, "decoder_input_ids": batch["input_ids"]},
}
ONLY_HERE = {
    "the batch is a list, and no mapping": lambda batch: [],
    "no tensor 'input_ids'": lambda batch: {"labels": batch["labels"]},
    "input_ids holds 40, but": lambda b: {**b, "input_ids": torch.full_like(b["input_ids"], 40)},
    "labels holds 40, but": lambda b: {**b, "labels": torch.full_like(b["labels"], 40)},
    "is a float tensor": lambda batch: {**batch, "labels": batch["labels"].float()},
    "give (rows, positions)": lambda batch: {**batch, "labels": batch["input_ids"][:, 0]},
    "labels is a list": lambda batch: {**batch, "labels": batch["labels"].tolist()},
    "loss_mask requires a gradient": lambda batch: {
        **batch,
        "loss_mask": torch.ones(len(batch["labels"]), requires_grad=True),
    },
    "mapping 1 of the batch has": lambda b: [b, {**b, "position_ids": torch.arange(32)[None]}],
}


def step_with_one_bad_rank(message, model, setup=None):
    batch = rank_rows(causal())
    batch = (BAD_BATCHES | ONLY_HERE)[message](batch) if is_last_rank() else batch
    return step(model, batch, shard=False, setup=setup, max_positions=40, catch=MaskingError)


@pytest.mark.parametrize("message", BAD_BATCHES | ONLY_HERE)
def test_a_bad_batch_on_one_rank(on_ranks, message):
    assert_refused(on_ranks(step_with_one_bad_rank, message, "llama"), message)


def step_with_one_long_example(model):
    width = 64 if is_last_rank() else 32
    batch = dict.fromkeys(["input_ids", "labels"], torch.arange(width).clamp(max=9)[None])
    return step(model, batch, shard=False, max_positions=40, catch=MaskingError)


def test_an_example_that_cannot_be_cut_to_fit(on_ranks):
    runs = on_ranks(step_with_one_long_example, "opt")
    assert_refused(runs, "an example needs 64 positions, but max_positions is 40")


@pytest.mark.parametrize("message", ["no 'labels'", "is a tuple", "loss_mask holds nan"])
def test_a_bad_batch_for_a_sharded_model_that_has_yet_to_be_measured(two_ranks, message):
    assert_refused(two_ranks.run(step_with_one_bad_rank, message, "persimmon", "fsdp2"), message)


def smoothed_cross_entropy(source, target, num_items_in_batch=None, ignore_index=-100, **_):
    return F.cross_entropy(source, target, ignore_index=ignore_index, label_smoothing=0.2)


def test_a_loss_that_is_not_the_cross_entropy():
    model, words = bare("llama"), "is not the plain cross-entropy of its logits"
    with mock.patch.object(loss_utils, "fixed_cross_entropy", smoothed_cross_entropy):
        assert_refused([step(model, causal(), catch=MaskingError)], words)
    untested_type = zoo.tiny_model("CausalLM", "bamba")
    untested_type.loss_function = doubled_loss
    assert_refused([step(untested_type, causal(), catch=MaskingError)], words)


def doubled_loss(**arguments):
    return 2 * loss_utils.ForCausalLMLoss(**arguments)


def with_tuples():
    return tiny.tiny_transformer("mixtral", output_router_logits=True, return_dict=False)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (lambda: torch.nn.Linear(1, 1), {}, "is a Linear; give a Hugging Face model"),
        (lambda: "gpt2", {}, "is a str; give a Hugging Face model"),
        (
            lambda: tiny.tiny_transformer("llama", auto_class=transformers.AutoModel),
            {},
            "LM head",
        ),
        (lambda: torch.nn.DataParallel(bare("llama")), {}, "inside DataParallel"),
        (lambda: bare("llama").requires_grad_(False), {}, "no parameter of the model requires"),
        (with_tuples, {}, "cannot find the router loss"),
        (lambda: bare("llama"), {"max_positions": 0}, "max_positions is 0; use a positive"),
        (lambda: bare("llama"), {"max_position": 9}, "did you mean 'max_positions'"),
        (lambda: bare("llama"), {"terms": {}}, "Engine has no argument 'terms'"),
        (lambda: bare("llama"), {"reduction": "mean"}, "reduction is 'mean'; use one of"),
        (lambda: bare("llama"), {"shift_labels": False}, "the loss of LlamaForCausalLM shifts"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments(model, options, message):
    with pytest.raises(MaskingError, match=message):
        Engine(model(), **options).forward_backward(causal())


def refuse_wrappers():
    with fsdp2_on_cpu():
        partly = bare("llama")
        fully_shard(partly.model.layers[0], mesh=torch.distributed.init_device_mesh("cpu", (2,)))
        with pytest.raises(MaskingError, match="and then on the whole model"):
            Engine(partly)
        with pytest.raises(MaskingError, match="inside FullyShardedDataParallel"):
            Engine(FullyShardedDataParallel(bare("llama"), device_id=torch.device("cpu")))
    return step("llama", causal(), static_graph=True, catch=MaskingError)


def test_wrappers_whose_gradient_would_not_be_the_whole_batchs(two_ranks):
    assert_refused(two_ranks.run(refuse_wrappers), "static_graph")
