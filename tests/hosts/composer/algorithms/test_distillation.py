import copy
import itertools

import peft
import pytest
import torch
from composer import Callback

from composer_masking import Distillation, MaskingError, SkipMaskedTokens
from tests.hosts.composer.support import models
from tests.hosts.composer.support.objectives import distillation_reference
from tests.hosts.composer.support.training import exact, make_trainer, train
from tests.support import batches, reference, tiny, zoo
from tests.support.marks import quick_only
from tests.support.runs import TOLERANCE, assert_exact, assert_refused
from tests.support.templates import byte_tokenizer

SETTINGS = {"temperature": 2.0, "alpha": 0.3}
PAIRS = {
    "causal": ("llama", "gpt2", batches.without_targets([0, 1, 2, 3, 6]), "token_mean"),
    "left_padded": ("gpt2", "llama", batches.left_padded(), "sequence_mean"),
    "weighted": ("mpt", "llama", batches.with_loss_mask(batches.causal()), "token_mean"),
    "seq2seq": ("t5", "bart", batches.seq2seq(24), "token_mean"),
    "unlisted_teacher": ("llama", "persimmon", batches.causal(), "token_mean"),
    "own_student": (models.tensor_loss, "llama", batches.causal(), "token_mean"),
}


@pytest.mark.parametrize(
    ("name", "skip"),
    quick_only(
        list(itertools.product(PAIRS, [False, True])),
        [("causal", False), *((name, True) for name in PAIRS)],
    ),
)
def test_exact(alone_and_on_two_ranks, name, skip):
    student, teacher_type, batch, reduction = PAIRS[name]
    teacher = tiny.tiny_transformer(teacher_type, seed=1)
    expected = distillation_reference(student, teacher, batch, reduction=reduction, **SETTINGS)
    algorithms = [Distillation(teacher, **SETTINGS), *exact(skip, reduction=reduction)]
    assert_exact(alone_and_on_two_ranks(train, student, batch, algorithms), expected)


def test_the_positions_that_predict_the_answer_are_scored():
    gradients = []

    class Watch(Callback):
        def after_forward(self, state, logger):
            state.outputs.logits.register_hook(gradients.append)

    batch = {
        "input_ids": torch.tensor([[5, 6, 7, 8]]),
        "labels": torch.tensor([[-100, -100, 7, 8]]),
    }
    teacher = tiny.tiny_transformer("llama", seed=1)
    train("llama", batch, [Distillation(teacher, alpha=1.0)], callbacks=[Watch()])
    assert gradients[0][0].any(-1).tolist() == [False, True, True, False]


def test_with_skipping_the_teachers_head_is_sparse_too():
    teacher, widths = models.build_model("gpt2"), []

    class WatchesTheTeacher(Callback):
        def batch_start(self, state, logger):
            teacher.model.lm_head.register_forward_hook(
                lambda _, args, out: widths.append(out.shape[:2].numel())
            )

    algorithms = [Distillation(teacher), SkipMaskedTokens(chunk_logits=False)]
    run = train("llama", batches.causal(), algorithms, callbacks=[WatchesTheTeacher()])
    assert sum(widths) == run.last("tokens/step/loss_generating")


def test_a_prefix_tuned_teacher_is_not_trimmed():
    config = peft.PrefixTuningConfig(num_virtual_tokens=3, task_type="CAUSAL_LM")
    teacher = models.wrap(peft.get_peft_model(tiny.tiny_transformer("llama", seed=1), config))
    whole, skipped = (
        train("llama", batches.left_padded(), [Distillation(teacher), *exact(skip)])
        for skip in (False, True)
    )
    assert reference.relative_error(skipped.gradients[0], whole.gradients[0]) <= TOLERANCE
    assert skipped.warned("trim_padding is off, because in the teacher the adapter is not LoRA")


def test_the_teacher_is_frozen_and_not_saved(tmp_path):
    student, teacher = models.build_model("llama"), tiny.tiny_transformer("gpt2", resid_pdrop=0.5)
    before, keys = copy.deepcopy(teacher.state_dict()), set(student.state_dict())
    trainer = make_trainer(
        student,
        [batches.causal()],
        algorithms=[Distillation(teacher)],
        lr=1.0,
        save_folder=str(tmp_path),
    )
    trainer.fit()
    trainer.close()
    assert not teacher.training
    assert all(each.grad is None for each in teacher.parameters())
    assert all(torch.equal(value, before[key]) for key, value in teacher.state_dict().items())
    saved = torch.load(trainer.saved_checkpoints[-1], weights_only=False)["state"]
    assert set(saved["model"]) == keys
    assert len(saved["optimizers"]["SGD"]["param_groups"][0]["params"]) == len(keys)
    text = "Distillation(teacher='GPT2LMHeadModel', temperature=1.0, alpha=0.5)"
    assert saved["algorithms"] == [("Distillation", {"repr": text})]


@pytest.mark.parametrize(
    ("teacher", "message"),
    [
        (
            lambda: tiny.tiny_transformer("llama", vocab_size=41),
            "40 entries but the teacher's has 41",
        ),
        (lambda: tiny.tiny_transformer("t5"), "both must be causal, or both seq2seq"),
        (lambda: zoo.tiny_model("MaskedLM", "deberta"), "both must be causal, or both seq2seq"),
    ],
)
def test_a_teacher_that_does_not_fit_is_refused(teacher, message):
    run = train("llama", batches.causal(), [Distillation(teacher())], catch=MaskingError, lr=1.0)
    assert_refused([run], message)


def test_vocabularies_of_one_size_that_differ_are_refused():
    class Reversed(type(byte_tokenizer(None))):
        def get_vocab(self):
            return {token: 259 - index for token, index in super().get_vocab().items()}

    student, teacher = models.build_model("llama"), models.build_model("gpt2")
    student.tokenizer, teacher.tokenizer = byte_tokenizer(None), byte_tokenizer(None)
    teacher.tokenizer.__class__ = Reversed
    run = train(student, batches.causal(), [Distillation(teacher)], catch=MaskingError)
    assert_refused([run], "the vocabularies differ: id 2")


def test_the_student_cannot_be_its_own_teacher():
    student = models.build_model("llama")
    trainer = make_trainer(student, [batches.causal()], algorithms=[Distillation(student.model)])
    with pytest.raises(MaskingError, match="pass a copy"):
        trainer.fit()
    assert all(each.requires_grad for each in student.parameters())


def test_alpha_zero_is_plain_training():
    batch, teacher = batches.causal(), tiny.tiny_transformer("gpt2")
    expected = reference.language_model_reference(models.build_model("llama"), batch)
    assert_exact([train("llama", batch, [Distillation(teacher, alpha=0)])], expected)
