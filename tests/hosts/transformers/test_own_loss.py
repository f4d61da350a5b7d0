"""A loss other than the cross-entropy beneath Trainer and SFTTrainer, and their evaluation."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
import transformers

from composer_masking import attach
from composer_masking.testing import assert_trainer_exact
from tests.hosts.transformers.test_post_training import BOUNDS, compare
from tests.support.trainers import KINDS, assert_same_run, fit, make_trainer, needs_trl


def with_loss(loss):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        self.calls = [*getattr(self, "calls", []), len(inputs["labels"])]
        return (loss(self, model, inputs), {}) if return_outputs else loss(self, model, inputs)

    build = type("Mine", (transformers.Trainer,), {"compute_loss": compute_loss})
    return {"trainer_options": {"build": build}, "max_steps": 3}


def with_a_z_loss(trainer, model, inputs, mask=None):
    outputs = model(**inputs)
    sizes = outputs.logits.logsumexp(-1).square()
    return (
        outputs.loss + 0.1 * (sizes * (inputs["attention_mask"] if mask is None else mask)).mean()
    )


def reading_padding_later(trainer, model, inputs):
    return with_a_z_loss(trainer, model, inputs, 1 if trainer.state.global_step else None)


def with_other_rows(trainer, model, inputs):
    tokens = inputs["input_ids"][:, :4].flip(1)
    with torch.no_grad():
        before = model(**inputs).loss
    return model(**inputs).loss / before + model(tokens, labels=tokens).loss


def of_a_middle_layer(trainer, model, inputs):
    outputs = model(**inputs, output_hidden_states=True)
    return outputs.loss + outputs.hidden_states[1][:, 0].square().mean()


def focal(outputs, labels, num_items_in_batch=None):
    losses = F.cross_entropy(
        outputs.logits[:, :-1].transpose(1, 2), labels[:, 1:], reduction="none"
    )
    return ((1 - (-losses).exp()) * losses).sum() / num_items_in_batch


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("plain", {"label_smoothing_factor": 0.1}),
        ("plain", {"trainer_options": {"compute_loss_func": focal}}),
        ("plain", with_loss(with_a_z_loss)),
        ("plain", with_loss(with_other_rows)),
        pytest.param("sft", {"loss_type": "dft", "learning_rate": 3}, marks=needs_trl),
        pytest.param(
            "sft",
            {"loss_type": "dft", "learning_rate": 3, "padding_free": True, "max_length": None},
            marks=[needs_trl, pytest.mark.slow],
        ),
        pytest.param(
            "sft",
            {"loss_type": "nll", "label_smoothing_factor": 0.1, "layout": "chats"},
            marks=[needs_trl, pytest.mark.slow],
        ),
    ],
)
def test_the_run_is_the_same(kind, options):
    compare(kind, **{"max_steps": 3, **options})


def test_on_two_ranks(two_ranks):
    two_ranks.run(compare, "plain", BOUNDS[1:], label_smoothing_factor=0.1, max_steps=3)


@pytest.mark.parametrize(
    ("options", "reason", "steps"),
    [
        (with_loss(of_a_middle_layer), "needs more of the model", 3),
        (with_loss(partial(with_a_z_loss, mask=1)), "reads positions that are padding", 3),
        (with_loss(reading_padding_later), "reads positions that are padding", 2),
        (
            {"model": "t5", "layout": "seq2seq", **with_loss(lambda _, f, rows: f(**rows).loss)},
            "is no causal decoder",
            3,
        ),
    ],
)
def test_a_loss_that_reads_more_is_left_to_the_trainer(options, reason, steps):
    ours = fit("plain", {}, **options)
    assert reason in ours.printed and f"own code ran {steps} steps" in ours.printed
    assert_same_run(ours, fit("plain", **options))


def test_the_start_up_check_leaves_no_trace_in_the_users_trainer(tmp_path):
    trainer = make_trainer("plain", str(tmp_path), **with_loss(with_a_z_loss))
    attach(trainer)
    assert assert_trainer_exact(trainer).is_own_loss
    trainer.train()
    assert trainer.calls == [2] * 7


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("reads_logits", [False, True])
def test_evaluation_runs_less_unless_a_metric_reads_the_logits(kind, reads_logits, tmp_path):
    def evaluate(is_attached):
        metrics = {"compute_metrics": lambda seen: {"sum": seen.predictions.sum()}}
        options = {"trainer_options": metrics if reads_logits else {}}
        options |= {"loss_type": "nll"} if kind == "sft" else {}
        trainer, sizes = make_trainer(kind, str(tmp_path), **options), []
        if is_attached:
            attach(trainer)
        trainer.evaluate()
        embedding = trainer.model.get_input_embeddings()
        embedding.register_forward_pre_hook(lambda _, args: sizes.append(args[0].numel()))
        logs = trainer.evaluate()
        return {key: logs[key] for key in logs if not key.endswith(("time", "second"))}, sum(sizes)

    (ours, ran), (stock, whole) = evaluate(True), evaluate(False)
    assert ours == pytest.approx(stock, rel=1e-5)
    assert ran == whole if reads_logits else ran < 0.6 * whole
