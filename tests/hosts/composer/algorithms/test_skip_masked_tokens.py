"""What skipping saves, what it leaves alone, and when it turns itself off."""

import copy
import math
from types import MethodType

import pytest
import torch
from composer import Algorithm, Callback, Event
from composer.core.data_spec import default_split_batch
from llmfoundry.callbacks import LossPerpVsContextLengthLogger
from torchmetrics import MeanMetric

from composer_masking import SkipMaskedTokens
from tests.hosts.composer.support import models
from tests.hosts.composer.support.cases import expected_for
from tests.hosts.composer.support.training import evaluator, exact, make_trainer, train
from tests.support import batches, tiny
from tests.support.batches import WIDTH, causal
from tests.support.reference import language_model_reference
from tests.support.runs import assert_exact


def test_the_mpt_of_transformers_shares_its_type_with_llm_foundrys():
    model = models.wrap(tiny.tiny_transformer("mpt"))
    run = train(model, causal(), exact(skip=True))
    assert_exact([run], language_model_reference(model, causal()))
    assert not run.warned("is off")


@pytest.mark.parametrize(
    ("is_flat", "shapes"), [(False, [(3, 32), (2, 16), (3, 8)]), (True, [(1, 40), (1, 61)])]
)
def test_the_monitor_logs_the_positions_that_the_model_really_ran(is_flat, shapes):
    model, seen = models.build_model("llama"), {"body": 0, "head": 0}

    def count(part):
        def hook(module, args, output):
            seen[part] += math.prod(output.shape[:2])

        return hook

    class Count(Callback):
        def batch_start(self, state, logger):
            state.model.model.model.norm.register_forward_hook(count("body"))
            state.model.model.lm_head.register_forward_hook(count("head"))

    algorithms = [SkipMaskedTokens(remove_padding=is_flat, chunk_logits=False)]
    run = train(model, causal(), algorithms, callbacks=[Count()])
    assert run.shapes == shapes
    assert seen == {"body": sum(map(math.prod, shapes)), "head": 62}
    assert seen == {part: run.last(f"tokens/step/{part}_positions") for part in seen}
    assert sum(map(math.prod, run.logit_shapes)) == 62 + len(shapes)


def test_rows_and_tails_that_nothing_needs_are_dropped():
    batch = batches.without_targets([0, 2, 3, 4, 5, 6, 7])
    batch["labels"][1, 7:] = -100
    assert train("llama", batch, exact(skip=True), microbatch_size=1).shapes == [(1, 6)]
    assert train("gptj", batch, exact(skip=True), microbatch_size=1).shapes == [(1, 8)]
    run = train("llama", batch, exact(skip=True, terms={"loss": "total"}), microbatch_size=8)
    assert run.shapes == [(8, 32)]


def test_dense_batches_run_as_in_stock():
    stock, ours = (train("mpt", batches.dense(), each) for each in ([], exact(skip=True)))
    assert (ours.shapes, ours.logit_shapes) == (stock.shapes, stock.logit_shapes)


def test_lists_and_unknown_keys_follow_their_rows():
    batch, seen = causal(), []
    batch["name"] = [f"row {row}" for row in range(8)]
    batch["row"] = torch.arange(8)
    batch["extra"] = {"per_token": batch["input_ids"] + 100, "task": "sft"}

    class Watch(Callback):
        def before_forward(self, state, logger):
            rows, tokens = state.batch["row"].tolist(), state.batch["input_ids"]
            seen.extend(rows)
            assert state.batch["name"] == [f"row {row}" for row in rows]
            assert torch.equal(tokens, batch["input_ids"][rows, : tokens.shape[1]])
            assert torch.equal(state.batch["extra"]["per_token"], tokens + 100)
            assert state.batch["extra"]["task"] == "sft"

    spec = {"get_num_samples_in_batch": lambda batch: len(batch["row"])}
    train("llama", batch, exact(skip=True), callbacks=[Watch()], shard=False, data_spec=spec)
    assert seen != sorted(seen) == list(range(8))


@pytest.mark.parametrize(
    "algorithms",
    [
        [SkipMaskedTokens()],
        exact(skip=True)[::-1],
        [SkipMaskedTokens(trim_padding=False)],
        [SkipMaskedTokens(sparse_logits=False)],
    ],
    ids=["alone", "listed_first", "head_only", "body_only"],
)
def test_it_is_exact_however_it_is_listed(algorithms):
    run = train("llama", batches.labelled_padding(), algorithms)
    assert_exact([run], expected_for("labelled_padding"))
    (skip,) = (each for each in algorithms if isinstance(each, SkipMaskedTokens))
    body, head = (run.last(f"tokens/step/{part}_positions") for part in ("body", "head"))
    is_sparse = head == run.last("tokens/step/loss_generating")
    assert (body < 8 * WIDTH, is_sparse) == (skip.trim_padding, skip.sparse_logits)


class ReadsTheLoss(Algorithm):
    def match(self, event, state):
        return event == Event.AFTER_LOSS

    def apply(self, event, state, logger):
        pass


class MeanLogit(MeanMetric):
    def update(self, logits, labels):
        super().update(logits)


class LossByPosition(LossPerpVsContextLengthLogger):
    def run_event(self, event, state, logger):
        """The original refuses to run without an MLflow logger."""


def with_metric():
    model = models.build_model("llama")
    model.train_metrics = {"MeanLogit": MeanLogit()}
    return model


def dynamic_rope():
    rope = {"rope_type": "dynamic", "factor": 4.0}
    return models.wrap(
        tiny.tiny_transformer("llama", rope_scaling=rope, max_position_embeddings=20)
    )


def patched_forward():
    model = models.build_model("llama")
    model.model.__class__ = type("LlamaForCausalLM", (type(model.model),), {})
    original = type(model.model).forward
    type(model.model).forward = lambda self, **inputs: original(self, **inputs)
    return model


def patched_wrapper():
    model = models.build_model("llama")
    model.forward = MethodType(lambda self, batch: type(self).forward(self, batch), model)
    return model


OBSTACLES = {
    "dynamic RoPE": ({"model": dynamic_rope}, 1),
    "split_batch of its own": (
        {"data_spec": {"split_batch": lambda *a: default_split_batch(*a)}},
        1,
    ),
    "is not among those tested": ({"model": lambda: models.wrap(tiny.untested())}, 2),
    "forward is not the one that was tested": ({"model": patched_forward}, 2),
    "has a forward or loss of its own": ({"model": patched_wrapper}, 2),
    "MeanLogit may read unscored": ({"model": with_metric}, 2),
    "ReadsTheLoss may change": ({"algorithms": [ReadsTheLoss()]}, 2),
    "the model is passed 'logits_to_keep'": ({"batch": {"logits_to_keep": 0}}, 2),
    "reads every position": (
        {"model": models.tiny_mpt, "callbacks": [LossByPosition(1, 1)]},
        2,
    ),
}


@pytest.mark.parametrize("reason", OBSTACLES)
def test_a_stage_that_cannot_be_exact_says_why_once(reason):
    options, num_stages_off = OBSTACLES[reason]
    options = dict(options)
    model = options.pop("model", lambda: models.build_model("llama"))()
    batch = {**causal(), **options.pop("batch", {})}
    algorithms = [*exact(skip=True), *options.pop("algorithms", [])]
    options.setdefault("data_spec", {"get_num_samples_in_batch": lambda each: len(each["labels"])})
    run = train(model, [batch, batch], algorithms, shard=False, **options)
    assert_exact([run], language_model_reference(model, batch))
    assert run.warned(reason) == run.warned("is off") == num_stages_off
    assert {width for _, width in run.shapes} == {WIDTH}


@pytest.mark.parametrize("name", ["llama", "mpt"])
@pytest.mark.parametrize("crashes", [False, True])
def test_everything_outside_the_training_pass_sees_an_untouched_model(name, crashes):
    model, batch = models.build_model(name), causal()
    pristine, head = copy.deepcopy(model), model.model.get_output_embeddings()

    def assert_untouched():
        assert not head._forward_pre_hooks
        assert not head._forward_hooks
        assert model.state_dict().keys() == pristine.state_dict().keys()
        options = {"max_new_tokens": 3, "pad_token_id": 0, "use_cache": False}
        prompt = {"input_ids": batch["input_ids"][1:2], "attention_mask": torch.ones(1, WIDTH)}
        assert torch.equal(*(each.generate(**prompt, **options) for each in (model, pristine)))

    class Watch(Callback):
        def before_forward(self, state, logger):
            if crashes:
                raise KeyError("in mid-step")

        def eval_after_forward(self, state, logger):
            assert state.outputs.shape[:2] == state.batch["input_ids"].shape

        def batch_checkpoint(self, state, logger):
            assert_untouched()

    trainer = make_trainer(
        model,
        [batch],
        algorithms=exact(skip=True),
        callbacks=Watch(),
        eval_dataloader=evaluator(batch),
    )
    if crashes:
        with pytest.raises(KeyError):
            trainer.fit()
    else:
        trainer.fit()
    assert_untouched()
