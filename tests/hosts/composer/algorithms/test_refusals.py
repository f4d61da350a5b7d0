"""Bad input stops every rank with one clear error, before any weight changes."""

import pytest
import torch
from composer import Callback
from composer.utils import dist

from composer_masking import Distillation, LossTokenWeighting, MaskingError, SkipMaskedTokens
from composer_masking import get_num_tokens_in_batch as count
from tests.engine.test_refusals import BAD_BATCHES
from tests.hosts.composer.support import models
from tests.hosts.composer.support.cases import expected_for
from tests.hosts.composer.support.training import evaluator, exact, train
from tests.support.batches import causal, seq2seq, with_loss_mask
from tests.support.ranks import is_last_rank
from tests.support.runs import assert_exact, assert_refused, rank_rows

REFUSED = {"catch": MaskingError}


def train_with_one_bad_rank(message, skip):
    batch = rank_rows(causal())
    batch = BAD_BATCHES[message](batch) if is_last_rank() else batch
    spec = {"get_num_tokens_in_batch": lambda b: dict.fromkeys(["total"], count(b))}
    return train("llama", [batch], exact(skip), shard=False, data_spec=spec, **REFUSED)


@pytest.mark.parametrize("skip", [False, True])
@pytest.mark.parametrize("message", BAD_BATCHES)
def test_a_bad_batch_on_one_rank(on_ranks, message, skip):
    assert_refused(on_ranks(train_with_one_bad_rank, message, skip), message)


def edit_in_place(batch):
    batch["labels"][:, 5] = 7
    return batch


TRANSFORMS = {
    "in_place": edit_in_place,
    "masks": lambda batch: {**batch, "labels": batch["labels"].where(batch["labels"] < 20, -100)},
    "crops": lambda batch: {key: value[:, :4] for key, value in batch.items()},
    "adds_weights": lambda batch: {**batch, "loss_mask": batch["labels"] > 20},
    "pads": lambda batch: {**batch, "attention_mask": batch["attention_mask"].fill_(1)},
}


def train_with_transform(name, skip):
    spec = {"microbatch_transforms": TRANSFORMS[name]} if is_last_rank() else {}
    return train("llama", causal(), exact(skip), data_spec=spec, **REFUSED)


@pytest.mark.parametrize("skip", [False, True])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_microbatch_transform_that_changes_targets(on_ranks, name, skip):
    runs = on_ranks(train_with_transform, name, skip)
    assert_refused(runs, "microbatch_transforms changed", "batch_transforms")


@pytest.mark.parametrize("skip", [False, True])
def test_a_harmless_transform_is_run(skip):
    calls = []

    def copy_batch(batch):
        calls.append(1)
        return {key: value.clone() for key, value in batch.items()}

    run = train("llama", causal(), exact(skip), data_spec={"microbatch_transforms": copy_batch})
    assert_exact([run], expected_for("prompts_masked"))
    assert len(calls) == 3


class EditsLabels(Callback):
    def before_forward(self, state, logger):
        edit_in_place(state.batch)


def test_a_callback_that_changes_targets(on_ranks):
    runs = on_ranks(train, "llama", causal(), exact(), callbacks=[EditsLabels()], **REFUSED)
    assert_refused(runs, "a callback or the model changed labels")


def per_token_loss(model, logits, batch):
    return models.token_losses(logits, batch)


def keys_that_differ_by_rank(*args):
    return {f"rank{dist.get_global_rank()}": models.tensor_loss(*args)}


def without_shift_labels():
    model = models.OwnModel(models.tensor_loss)
    model.shift_labels = None
    return model


@pytest.mark.parametrize(
    ("model", "batch", "options", "message"),
    [
        (without_shift_labels(), causal(), {}, "set shift_labels in loss_token_weighting"),
        ("llama", causal(), {"shift_labels": False}, "the loss of LlamaForCausalLM shifts"),
        ("t5", seq2seq(), {"shift_labels": True}, "does not shift"),
        (per_token_loss, causal(), {}, "F.pad(losses, (1, 0))"),
        (models.unreduced_loss, causal(), {"terms": {"loss": "sequences"}}, "no weight per label"),
        ("llama", {**causal(), "y": causal()["labels"]}, {"target_key": "y"}, "reads 'labels'"),
        (models.tensor_loss, causal(), {"target_key": "y"}, "no labels are at 'y'"),
        (models.dict_loss, causal(), {"terms": {"kl": "total"}}, "terms names ['kl']"),
        (models.dict_loss, causal(), {"terms": {"z": "is_bad"}}, "the mask 'is_bad'"),
        (
            models.tensor_loss,
            with_loss_mask(seq2seq(24, decoder_keys=False)),
            {"shift_labels": False},
            "no decoder_input_ids",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_model_that_cannot_be_weighted(on_ranks, model, batch, options, message):
    assert_refused(on_ranks(train, model, batch, exact(**options), **REFUSED), message)


def test_loss_keys_that_differ_between_ranks(two_ranks):
    runs = two_ranks.run(train, keys_that_differ_by_rank, causal(), exact(), **REFUSED)
    assert_refused(runs, "differ between ranks")


def evaluate_with_one_bad_rank():
    batch = BAD_BATCHES["loss_mask holds nan"](causal()) if is_last_rank() else causal()
    options = {"eval_dataloader": evaluator(batch), "prepare": evaluate_before_fitting}
    return train("llama", causal(), exact(), **options, **REFUSED)


def evaluate_before_fitting(trainer):
    trainer.fit = trainer.eval


def test_a_bad_evaluation_batch_on_one_rank(two_ranks):
    assert_refused(two_ranks.run(evaluate_with_one_bad_rank), "loss_mask holds nan")


def test_an_algorithm_listed_twice():
    with pytest.raises(MaskingError, match="listed twice"):
        train("llama", causal(), exact() + exact())


TEACHER = torch.nn.Identity()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: LossTokenWeighting("mean"), "reduction is 'mean'; use one of"),
        (lambda: LossTokenWeighting(shift_labels="false"), "use true or false, without quotes"),
        (lambda: LossTokenWeighting(ignore_index="x"), "ignore_index is 'x'"),
        (lambda: LossTokenWeighting(terms=["z"]), "map each entry of the loss"),
        (lambda: LossTokenWeighting(target_key=1.5), "target_key is 1.5"),
        (lambda: SkipMaskedTokens(trim_padding="no"), "trim_padding is 'no'"),
        (lambda: Distillation(TEACHER, temperature=-1.0), "temperature is -1.0; use a positive"),
        (lambda: Distillation(TEACHER, alpha=1.5), "alpha is 1.5; use a number from 0 to 1"),
        (lambda: Distillation("gpt2"), "give a model, or a model config"),
    ],
)
def test_bad_arguments(build, message):
    with pytest.raises(MaskingError, match=message):
        build()
