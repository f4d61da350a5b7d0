"""What `attach` cannot reproduce it refuses with the cause, and before any weight moves."""

import types
from unittest import mock

import peft
import pytest
import torch
import transformers

from composer_masking import MaskingError, attach
from tests.support import tiny, trainers
from tests.support.runs import flatten
from tests.support.trainers import KINDS, make_trainer, needs_trl


def overriding(name):
    def method(self, *args, **kwargs):
        return getattr(transformers.Trainer, name)(self, *args, **kwargs)

    return {"trainer_options": {"build": type("Mine", (transformers.Trainer,), {name: method})}}


def prompt_tuned():
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    return peft.get_peft_model(tiny.build_model("llama"), config)


AS_BUILT = {
    "has a training_step of its own": lambda: overriding("training_step"),
    "virtual tokens": lambda: {"model": prompt_tuned()},
    "has no LM head": lambda: {
        "model": tiny.tiny_transformer(
            "llama", auto_class=transformers.AutoModelForSequenceClassification
        )
    },
}
# These need packages or devices to build, so a built trainer is given what they would set.
AS_SET = {
    "DeepSpeed": ("is_deepspeed_enabled", True),
    "FSDP1": ("is_fsdp_enabled", True),
    "several GPUs": ("is_model_parallel", True),
    "tensor parallelism": ("args.tp_size", 2),
    "steps in every backward pass": ("args.optim", transformers.training_args.OptimizerNames.LOMO),
    "Accelerate accumulates": ("accelerator.gradient_accumulation_steps", 2),
}


@pytest.mark.parametrize("words", AS_BUILT)
def test_a_trainer_that_it_cannot_reproduce(tmp_path, words):
    trainer = make_trainer("plain", str(tmp_path), **AS_BUILT[words]())
    with pytest.raises(MaskingError, match=words):
        attach(trainer)
    assert "training_step" not in vars(trainer)


@pytest.mark.parametrize("words", AS_SET)
def test_a_setting_is_refused_also_if_it_changes_after_attaching(tmp_path, words):
    trainer, (path, value) = make_trainer("plain", str(tmp_path)), AS_SET[words]
    attach(trainer)
    *owner, name = path.split(".")
    setattr(getattr(trainer, *owner) if owner else trainer, name, value)
    for call in (lambda: attach(trainer), trainer.train):
        with pytest.raises(MaskingError, match=words):
            call()


def test_context_parallelism(tmp_path):
    trainer, split = make_trainer("plain", str(tmp_path)), types.SimpleNamespace(cp_size=2)
    with (
        mock.patch.object(type(trainer.accelerator), "parallelism_config", split, create=True),
        pytest.raises(MaskingError, match="context parallelism"),
    ):
        attach(trainer)


@needs_trl
def test_trls_other_trainers(tmp_path):
    trainer = make_trainer("sft", str(tmp_path))
    trainer.__class__ = trainers.trl.RewardTrainer
    with pytest.raises(MaskingError, match="it does not know RewardTrainer"):
        attach(trainer)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [({"max_positions": 0}, "positive whole number"), ({"share_prefix": False}, "share_prefixes")],
)
def test_a_bad_argument(tmp_path, arguments, words):
    with pytest.raises(MaskingError, match=words):
        attach(make_trainer("plain", str(tmp_path)), **arguments)


def test_something_that_is_no_trainer():
    with pytest.raises(MaskingError, match="attach got a LlamaForCausalLM"):
        attach(tiny.build_model("llama"))


def refusal_in_training(trainer):
    before = flatten(trainer.model)
    attach(trainer)
    with pytest.raises(MaskingError) as refusal:
        trainer.train()
    assert torch.equal(flatten(trainer.model), before)
    return str(refusal.value)


def with_a_bad_collator(folder, change):
    trainer = make_trainer("plain", folder)
    if trainer.args.process_index == trainer.args.world_size - 1:
        trainer.data_collator = lambda rows, own=trainer.data_collator: BAD[change](dict(own(rows)))
    return refusal_in_training(trainer)


BAD = {
    "set the labels of padding to -100": lambda batch: {**batch, "labels": batch["input_ids"]},
    "input_ids holds 40": lambda batch: {**batch, "input_ids": batch["input_ids"].clamp(min=40)},
}


@pytest.mark.parametrize("words", BAD)
def test_a_bad_batch_on_one_rank_stops_all(on_ranks, tmp_path, words):
    assert all(words in each for each in on_ranks(with_a_bad_collator, str(tmp_path), words))


def halved(own):
    return lambda *args, **kwargs: own(*args, **kwargs) / 2


@pytest.mark.parametrize("kind", KINDS)
def test_a_release_that_scales_its_loss_otherwise(tmp_path, kind):
    trainer = make_trainer(kind, str(tmp_path))
    with mock.patch("composer_masking.hosts.transformers.refusals.is_known_code", lambda _: True):
        trainer.training_step = halved(trainer.training_step)
        assert "on a tiny step the trainer's loss is" in refusal_in_training(trainer)


def test_a_release_whose_loop_hands_over_other_batches(tmp_path):
    trainer = make_trainer("plain", str(tmp_path))
    attach(trainer)
    ours = trainer.get_batch_samples
    trainer.get_batch_samples = lambda *args: ([dict(each) for each in ours(*args)[0]], None)
    assert "trains in a way that attach does not know" in refusal_in_training(trainer)


def test_a_release_without_the_seam(tmp_path, monkeypatch):
    trainer = make_trainer("plain", str(tmp_path))
    monkeypatch.delattr(transformers.Trainer, "get_batch_samples")
    with pytest.raises(MaskingError, match="the trainer has no get_batch_samples"):
        attach(trainer)


@pytest.mark.skipif(tiny.HAS_COMPOSER, reason="Composer is installed")
def test_a_name_of_composers_says_what_to_install():
    import composer_masking

    with pytest.raises(ImportError, match="SkipMaskedTokens needs composer, .* install composer-m"):
        composer_masking.SkipMaskedTokens()
    with pytest.raises(ImportError, match="needs composer"):
        composer_masking.testing.assert_microbatch_invariant(None, None)
