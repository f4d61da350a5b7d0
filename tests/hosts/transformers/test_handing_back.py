"""A step that `attach` cannot make cheaper is run by the trainer's own code."""

import contextlib
import re

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers

from composer_masking import MaskingError, attach
from tests.engine.test_unknowns import weighing
from tests.hosts.transformers.test_refusals import refusal_in_training
from tests.hosts.transformers.test_same_run import EVERY_STAGE, both
from tests.support import loaded, tiny, trainers
from tests.support.trainers import KINDS, assert_same_run, fit, make_trainer, needs_trl


def said_by(run):
    return re.findall("composer-masking: (.*)", run.printed)


def assert_handed_back(ours, stock, because):
    assert torch.equal(ours.update, stock.update)
    assert_same_run(ours, stock)
    first, last = said_by(ours)
    assert first.startswith("the trainer's own code runs this step") and because in first
    assert last.endswith(f"own code ran {stock.logs[-1]['step']} steps.") and "(100%)" in last


@pytest.mark.parametrize("kind", KINDS)
def test_a_model_with_no_stage_on(kind):
    assert_handed_back(*both(kind, model=tiny.untested()), "'untested' is not among those tested")


def test_a_loss_that_weighs_some_tokens():
    def prepare(trainer):
        trainer.model.loss_function = weighing(7, 10)
        return contextlib.nullcontext()

    assert_handed_back(*both("plain", prepare=prepare), "a loss_function of its own")


@needs_trl
def test_an_activated_lora_with_checkpointing():
    model = loaded.with_lora(tiny.build_model("llama"), alora_invocation_tokens=[11, 12])
    runs = both("sft", model=model, gradient_checkpointing=True)
    assert_handed_back(*runs, "alora_invocation_tokens")


@needs_trl
def test_trls_chunked_loss_is_not_traded_for_whole_logits():
    def prepare(trainer):
        return trainer.model.lm_head.register_forward_hook(lambda *_: None)

    assert_handed_back(*both("sft", prepare=prepare), "may read its logits")


def with_shifted_labels_now_and_then(attached):
    def prepare(trainer):
        collate, is_last = trainer.data_collator, trainer.args.process_index + 1
        calls = iter(range(99))

        def collator(rows):
            batch = dict(collate(rows))
            if next(calls) == 1 and is_last == trainer.args.world_size:
                shifted = F.pad(batch["labels"][:, 2:], (0, 2), value=-100)
                batch["shift_labels"] = shifted
            return batch

        trainer.data_collator = collator
        return contextlib.nullcontext()

    return fit("plain", attached, prepare=prepare)


def test_all_ranks_hand_back_the_step_in_which_one_has_an_unknown_key(on_ranks):
    ours, stock = (on_ranks(with_shifted_labels_now_and_then, each) for each in ({}, None))
    for pair in zip(ours, stock, strict=True):
        assert_same_run(*pair)
    handing_back, stages, closing = said_by(ours[0])
    assert "is passed 'shift_labels'" in handing_back and stages.startswith(EVERY_STAGE)
    assert closing.endswith("The trainer's own code ran 1 step.")


def refusal_of_a_bound(folder):
    trainer = make_trainer("plain", folder, model=tiny.untested())
    attach(trainer, max_positions=16)
    with pytest.raises(MaskingError) as refusal:
        trainer.train()
    return str(refusal.value)


def test_a_bound_that_the_trainer_would_break_is_an_error(on_ranks, tmp_path):
    for message in on_ranks(refusal_of_a_bound, str(tmp_path)):
        assert "max_positions is 16, but the trainer's own code has to run a batch of" in message


def test_a_bound_that_the_trainer_keeps_is_none():
    assert_handed_back(*both("plain", {"max_positions": 64}, model=tiny.untested()), "untested")


@needs_trl
def test_two_images_in_one_row():
    text = tiny.tiny_transformer("gemma3_text").config
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    vision |= {"num_hidden_layers": 1, "image_size": 4, "patch_size": 2}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=1, image_token_index=2
    )
    torch.manual_seed(0)
    model = transformers.Gemma3ForConditionalGeneration(config)

    def collator(rows):
        batch = dict(transformers.DataCollatorForSeq2Seq(trainers.tokenizer())(rows))
        batch["input_ids"][0, 1:3] = 2
        images = torch.linspace(-1, 1, 96).view(2, 3, 4, 4)
        return {**batch, "token_type_ids": (batch["input_ids"] == 2).long(), "pixel_values": images}

    runs = both("plain", model=model, trainer_options={"data_collator": collator})
    assert_handed_back(*runs, "is passed 'pixel_values'")


@needs_trl
@pytest.mark.parametrize("bf16", [False, True])
def test_a_fused_loss_that_leaves_out_the_models_scale_is_refused(tmp_path, bf16):
    model = tiny.tiny_transformer("granite", logits_scaling=8.0, initializer_range=0.02)
    trainer = make_trainer("sft", str(tmp_path), model=model, bf16=bf16)
    scaled = trainer.model.forward(**trainers.rows("tokens").with_format("torch")[:1])
    if scaled.loss.isclose(model(**trainers.rows("tokens").with_format("torch")[:1]).loss, 1e-5):
        pytest.skip("this TRL applies the scale")
    assert "attach cannot reproduce this run" in refusal_in_training(trainer)


@pytest.mark.parametrize("kind", KINDS)
def test_float16_weights_under_bf16(kind):
    model = peft.get_peft_model(tiny.build_model("llama").half(), tiny.lora_config(["q_proj"]))
    ours, stock = both(kind, model=model, bf16=True)
    assert_same_run(ours, stock, 0.1)
    assert said_by(ours)[0].startswith(EVERY_STAGE)


@needs_trl
@pytest.mark.parametrize("is_fused", [False, True])
def test_use_liger_kernel(is_fused):
    options = {
        "use_liger_kernel": True,
        "liger_kernel_config": {"fused_linear_cross_entropy": is_fused},
    }
    with loaded.ligers_kernels():
        ours, stock = both("plain", **options)
    assert_same_run(ours, stock)
    assert said_by(ours)[0].startswith(EVERY_STAGE)


@needs_trl
def test_qlora():
    # At the usual rate this run diverges, and each step multiplies any rounding error.
    ours, stock = (
        fit("plain", each, model=loaded.qlora(), learning_rate=0.02) for each in ({}, None)
    )
    assert_same_run(ours, stock, 1e-4)
    assert said_by(ours)[0].startswith(EVERY_STAGE)
    # TRL keeps these adapters in bf16, where a step's rounding is a large part of it.
    ours, stock = (fit("sft", each, model=loaded.qlora(), max_steps=2) for each in ({}, None))
    assert ours.logs[-1]["train_loss"] == pytest.approx(stock.logs[-1]["train_loss"], rel=1e-3)
    assert said_by(ours)[0].startswith(EVERY_STAGE)


@pytest.mark.parametrize("model", ["llama", "persimmon"], ids=["our_step", "handed_back"])
def test_a_step_that_is_not_finite_stops_the_trainer(tmp_path, model):
    class Spoils(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            model.lm_head.weight.data[0] = torch.inf
            self.weights = model.get_input_embeddings().weight.clone()

    trainer = make_trainer("plain", str(tmp_path), model=model)
    trainer.add_callback(spoils := Spoils())
    attach(trainer)
    with pytest.raises(MaskingError, match="step 2 has NaN or infinity in its loss"):
        trainer.train()
    assert trainer.model.get_input_embeddings().weight.equal(spoils.weights)
