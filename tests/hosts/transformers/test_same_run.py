"""An attached trainer's run is the one that it makes alone: weights, logs and events."""

import contextlib
import re
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers

from composer_masking import attach
from tests.support import tiny, trainers
from tests.support.marks import quick_only
from tests.support.reference import relative_error
from tests.support.runs import TOLERANCE
from tests.support.trainers import KINDS, assert_same_run, fit, make_trainer, needs_trl

each_kind = pytest.mark.parametrize("kind", KINDS)
EVERY_STAGE = (
    "on: trim_padding, sparse_logits, remove_padding, share_prefixes, keep_keys, chunk_logits"
)
REENTRANT = {
    "gradient_checkpointing": True,
    "gradient_checkpointing_kwargs": {"use_reentrant": True},
}


def both(kind, attached=None, **options):
    return fit(kind, attached or {}, **options), fit(kind, **options)


@each_kind
@pytest.mark.parametrize("max_positions", [None, 7])
def test_two_epochs_with_a_short_step_and_evaluations(kind, max_positions):
    options = {"logging_steps": 2, "eval_strategy": "epoch"}
    ours, stock = both(kind, {"max_positions": max_positions}, **options)
    assert_same_run(ours, stock)
    assert ours.total("body_positions") < 0.7 * ours.total("total")
    assert any("eval_loss" in line for line in ours.logs)
    start, end = re.findall("composer-masking: (.*)", ours.printed)
    assert start.startswith(EVERY_STAGE) and "steps the model ran" in end


@each_kind
@pytest.mark.parametrize(
    "options",
    [
        {"model": "lora", "gradient_checkpointing": True},
        {"gradient_checkpointing": False, "gradient_accumulation_steps": 1},
        REENTRANT,
    ],
    ids=["lora", "no_accumulation", "reentrant"],
)
def test_lora_and_checkpointing(kind, options):
    def prepare(trainer):
        trainer.model.enable_input_require_grads()
        return contextlib.nullcontext()

    ours, stock = both(kind, {"max_positions": 7}, prepare=prepare, **options)
    assert_same_run(ours, stock)
    assert EVERY_STAGE in ours.printed and ours.total("no_grad_positions")


@needs_trl
@pytest.mark.parametrize(
    "options",
    [
        {"layout": "text"},
        {"layout": "chats", "assistant_only_loss": True},
        {"completion_only_loss": False, "loss_type": "nll"},
        {"padding_free": True, "max_length": None},
        {"packing": True, "max_length": 48, "gradient_accumulation_steps": 2},
        {"packing": True, "packing_strategy": "wrapped", "max_length": 24, "layout": "text"},
        {"trainer_options": {"peft_config": tiny.lora_config(["q_proj", "down_proj"])}},
        {"model": "gemma2"},
        {"model": "gpt_oss", "router_aux_loss_coef": 0.0},
    ],
    ids=lambda options: "-".join(options),
)
def test_trls_own_options(options):
    ours, stock = both("sft", **options)
    assert_same_run(ours, stock)
    assert EVERY_STAGE in ours.printed


@needs_trl
def test_trls_metrics_from_a_head_that_is_not_chunked():
    assert_same_run(*both("sft", {"chunk_logits": False, "max_positions": 16}))


@pytest.mark.parametrize(
    ("model", "layout"),
    [("t5", "seq2seq"), ("llama", "all_labelled"), ("opt", "tokens"), ("persimmon", "tokens")],
)
def test_the_trainers_own_arithmetic_is_kept_where_it_is_not_the_exact_mean(model, layout):
    def as_a_mean_of_means(trainer):
        return mock.patch.object(trainer, "model_accepts_loss_kwargs", False)

    for prepare in (None, as_a_mean_of_means):
        assert_same_run(*both("plain", model=model, layout=layout, prepare=prepare))


@each_kind
def test_neftune_draws_the_same_noise(kind):
    ours, stock = both(kind, neftune_noise_alpha=5.0)
    assert_same_run(ours, stock)
    assert "on: sparse_logits, chunk_logits." in ours.printed
    assert (stock.update - fit(kind).update).norm() > 0.01 * stock.update.norm()


@contextlib.contextmanager
def in_float16(trainer):
    """Accelerate does this only on a GPU."""
    scaler = torch.amp.GradScaler("cpu", init_scale=1024)
    trainer.accelerator.scaler, trainer.accelerator.native_amp = scaler, True
    with (
        mock.patch.object(trainer.args, "fp16", True),
        mock.patch.object(type(trainer.accelerator), "mixed_precision", "fp16"),
        mock.patch(
            "accelerate.accelerator.get_mixed_precision_context_manager",
            lambda *_: torch.autocast("cpu", torch.float16),
        ),
    ):
        yield
    assert scaler.state_dict()["_growth_tracker"] == trainer.state.global_step


@each_kind
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision_is_as_close_to_float32_as_the_trainers_own(kind, dtype):
    options = {"bf16": True} if dtype == torch.bfloat16 else {"prepare": in_float16}
    ours, stock = both(kind, {"max_positions": 7}, max_steps=1, **options)
    wide, eps = fit(kind, max_steps=1).update, torch.finfo(dtype).eps
    error, own_error = ((run.update - wide).norm() / wide.norm() for run in (ours, stock))
    assert eps / 10 < error < own_error + eps
    assert_same_run(ours, stock, tolerance=8 * eps)
    assert EVERY_STAGE in ours.printed


@each_kind
def test_resuming_in_mid_epoch_from_a_checkpoint_that_either_has_saved(kind, tmp_path):
    saving = {"save_strategy": "steps", "save_steps": 1}
    whole = fit(kind, {}, folder=tmp_path / "ours", **saving)
    assert_same_run(whole, fit(kind, folder=tmp_path / "stock", **saving))
    ours, stock = (tmp_path / name / "checkpoint-1" for name in ("ours", "stock"))
    assert {path.name for path in ours.iterdir()} == {path.name for path in stock.iterdir()}
    resumed = fit(kind, {}, resume=str(stock))
    assert_same_run(resumed, fit(kind, resume=str(ours)))
    # Transformers 4.51 itself takes other steps after resuming, if an epoch has a short one.
    assert tiny.HAS_COMPOSER or relative_error(resumed.update, whole.update) <= TOLERANCE


@each_kind
@pytest.mark.parametrize(
    "options",
    quick_only([{}, {"average_tokens_across_devices": False}, {"model": "lora"}], [{}]),
    ids=["global", "local", "lora"],
)
def test_ddp(two_ranks, kind, options):
    options = {"average_tokens_across_devices": True, "per_device_train_batch_size": 1, **options}
    ours, stock = (
        two_ranks.run(fit, kind, each, **options) for each in ({"max_positions": 9}, None)
    )
    for pair in zip(ours, stock, strict=True):
        assert_same_run(*pair)
    assert "balance_ranks" in ours[0].printed and "composer-masking" not in ours[1].printed


@needs_trl
@pytest.mark.parametrize("model", ["llama", "lora"])
def test_fsdp2(two_ranks, model):
    options = {"model": model, "per_device_train_batch_size": 1}
    ours, stock = (
        two_ranks.run(trainers.fit_sharded, each, **options)
        for each in ({"max_positions": 9}, None)
    )
    for pair in zip(ours, stock, strict=True):
        assert_same_run(*pair)
    assert EVERY_STAGE in ours[0].printed


@each_kind
def test_only_the_instance_changes_and_attaching_twice_is_harmless(kind, tmp_path):
    def attach_too(trainer):
        classes = [dict(vars(each)) for each in type(trainer).__mro__]
        attach(trainer, max_positions=3)
        assert classes == [dict(vars(each)) for each in type(trainer).__mro__]
        return contextlib.nullcontext()

    twice, once = fit(kind, {}, prepare=attach_too), fit(kind, {})
    assert torch.equal(twice.update, once.update) and twice.printed == once.printed
    trainer = make_trainer(kind, str(tmp_path), bf16=True, max_steps=1)
    attach(trainer)
    trainer.train()
    forward = trainer.model.forward
    trainer.train()
    assert trainer.state.log_history[0]["tokens/step/body_positions"]
    assert trainer.model.config._attn_implementation == "sdpa" and forward.__self__ is trainer.model


@needs_trl
@pytest.mark.parametrize("page", ["README.md", "docs/attach.md"])
def test_the_examples(page):
    text = (Path(__file__).parents[3] / page).read_text()
    code = "".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL))
    with tempfile.TemporaryDirectory() as folder:
        given = make_trainer("sft", folder)
        given.save_model()
        model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        names = {"model": model, "args": given.args, "rows": trainers.rows("chats")}
        names["batches"] = [next(iter(given.get_train_dataloader()))]
        names["optimizer"] = torch.optim.SGD(model.parameters())
        exec(code, names)
    assert names["trainer"].state.log_history[0]["tokens/step/shared_positions"] > 0
