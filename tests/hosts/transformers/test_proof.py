"""The check and the view of a Trainer in `composer_masking.testing`."""

import contextlib
from unittest import mock

import datasets
import pytest
import torch

from composer_masking import MaskingError, attach
from composer_masking.attention import cache
from composer_masking.engine.comparison import Gap
from composer_masking.engine.parity import ParityCheck
from composer_masking.engine.router import RouterLoss
from composer_masking.hosts.transformers.same_step import SameStep
from composer_masking.testing import assert_trainer_exact, show_trained_tokens
from tests.support import sweep, tiny, trainers
from tests.support.runs import TOLERANCE
from tests.support.trainers import KINDS, fit, make_trainer, needs_trl


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("model", ["llama", "lora"])
def test_an_exact_trainer_passes_attached_or_not(tmp_path, kind, model):
    trainer = make_trainer(kind, str(tmp_path), model, bf16=True, max_steps=1)
    checks = [assert_trainer_exact(trainer)]
    attach(trainer, max_positions=7)
    checks.append(assert_trainer_exact(trainer))
    trainer.train()
    checks.append(assert_trainer_exact(trainer))
    assert all(0 < check.gradient_error <= TOLERANCE for check in checks)


@needs_trl
def test_packed_rows_pass(tmp_path):
    trainer = make_trainer("sft", str(tmp_path), packing=True, max_length=48)
    assert assert_trainer_exact(trainer).gradient_error <= TOLERANCE


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("attached", [None, {}], ids=["stock", "attached"])
def test_neither_changes_the_run_that_follows(kind, attached):
    def look(trainer):
        if attached is not None:
            attach(trainer)
        assert_trainer_exact(trainer)
        show_trained_tokens(trainer)
        return contextlib.nullcontext()

    looked, plain = fit(kind, attached, prepare=look), fit(kind, attached)
    assert torch.equal(looked.update, plain.update) and looked.logs[:-1] == plain.logs[:-1]


def halved(owner, name):
    original = getattr(owner, name)
    return mock.patch.object(owner, name, lambda *args: original(*args) / 2)


def counting_the_last_microbatch_alone():
    count = RouterLoss.count

    def forget(self, *args):
        self._counted = 0.0
        return count(self, *args)

    return mock.patch.object(RouterLoss, "count", forget)


@needs_trl
@pytest.mark.parametrize("packing", [False, True])
@pytest.mark.parametrize(
    ("model_type", "fault"),
    [
        ("qwen3_5_text", lambda: halved(cache.KeyCache, "state")),
        ("nemotron_h", lambda: halved(cache.KeyCache, "state")),
        ("qwen3_moe", counting_the_last_microbatch_alone),
    ],
)
def test_a_fault_that_only_a_cut_inside_the_prefix_shows_fails(
    tmp_path, model_type, fault, packing
):
    model = sweep.tiny_decoder(model_type)
    trainer = make_trainer("sft", str(tmp_path), model, packing=packing, max_length=48)
    attach(trainer, max_positions=999)
    assert assert_trainer_exact(trainer).gradient_error <= TOLERANCE
    with (
        fault(),
        mock.patch.object(ParityCheck, "failure", return_value=None),
        mock.patch.object(SameStep, "_require_alike"),
        mock.patch.object(Gap, "is_small", True),
        mock.patch.object(cache.KeyCache, "failure", return_value=None),
        pytest.raises(AssertionError, match="its gradient is"),
    ):
        assert_trainer_exact(trainer)


@pytest.mark.parametrize("model_type", ["bloom", "opt"])
def test_a_deduplicated_model_passes(tmp_path, model_type):
    trainer = make_trainer("plain", str(tmp_path), tiny.tiny_transformer(model_type))
    trainer.args.gradient_accumulation_steps = 1  # Transformers 4 takes a mean of their means.
    attach(trainer)
    assert assert_trainer_exact(trainer).gradient_error <= TOLERANCE


def test_a_mean_of_means_fails(tmp_path):
    trainer = make_trainer("plain", str(tmp_path), "t5", "seq2seq", gradient_accumulation_steps=1)
    assert_trainer_exact(trainer)
    trainer.args.gradient_accumulation_steps, trainer.model_accepts_loss_kwargs = 3, False
    with pytest.raises(AssertionError, match="a mean of means"):
        assert_trainer_exact(trainer)


def test_labels_on_padding_fail(tmp_path):
    trainer = make_trainer("plain", str(tmp_path))
    trainer.data_collator.label_pad_token_id = 0
    with pytest.raises(AssertionError, match="labels on padding"):
        assert_trainer_exact(trainer)


def test_a_fault_in_the_engine_fails(tmp_path):
    trainer = make_trainer("plain", str(tmp_path))
    attach(trainer, max_positions=7)
    with (
        mock.patch.object(cache._Stack, "exchange", lambda _, gradient, past: gradient[past:]),
        mock.patch.object(ParityCheck, "failure", return_value=None),
        mock.patch.object(SameStep, "require"),
        pytest.raises(AssertionError, match="its gradient is"),
    ):
        assert_trainer_exact(trainer)


def test_a_step_without_targets_is_no_pass(tmp_path):
    empty = trainers.rows("tokens").map(lambda row: {"labels": [-100] * len(row["labels"])})
    trainer = make_trainer("plain", str(tmp_path), trainer_options={"train_dataset": empty})
    with pytest.raises(MaskingError, match="has no target"):
        assert_trainer_exact(trainer)


@needs_trl
def test_the_tokens_that_a_chat_trains_on(tmp_path, capsys):
    turns = [{"role": "user", "content": "w5 w6"}, {"role": "assistant", "content": "w7"}]
    data = {"train_dataset": datasets.Dataset.from_list([{"messages": turns}])}
    trainer = make_trainer(
        "sft", str(tmp_path), layout="chats", trainer_options=data, assistant_only_loss=True
    )
    (spans,) = show_trained_tokens(trainer)
    found = [(span.kind, span.text) for span in spans]
    assert found == [("prompt", "user w5 w6 <eos> assistant"), ("trained", "w7 <eos>")]
    assert ["trained", "2", "×1", "w7", "<eos>"] in map(
        str.split, capsys.readouterr().out.splitlines()
    )


def test_text_from_the_data_stays_text(tmp_path, capsys):
    trainer = make_trainer("plain", str(tmp_path))
    with mock.patch.object(trainer.processing_class, "decode", return_value="[red]\x1b[2J"):
        assert len(show_trained_tokens(trainer, samples=5)) == 5
    assert r"[red]\x1b[2J" in capsys.readouterr().out
