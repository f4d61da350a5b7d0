"""Small cases whose right value can be worked out on paper."""

import math

import pytest
import torch
from composer import Callback, ComposerModel, Evaluator
from composer.core.data_spec import default_split_batch
from composer.metrics import LanguageCrossEntropy, LanguagePerplexity

from composer_masking import MaskingError
from tests.hosts.composer.support import models
from tests.hosts.composer.support.cases import CASES, expected_for
from tests.hosts.composer.support.training import evaluator, exact, make_trainer, train
from tests.support import batches, reference, tiny
from tests.support.runs import assert_exact, assert_refused, nan_keys

X = -100
# One target of loss 4, and three of loss 2.
M = {
    "input_ids": torch.tensor([[4, 0, 0], [2, 2, 2]]),
    "labels": torch.tensor([[0, X, X], [0, 0, 0]]),
}


class InputIsLoss(ComposerModel):
    """A position's loss is its input id. Each id has a parameter whose gradient is its weight."""

    shift_labels = False

    def __init__(self):
        super().__init__()
        self.losses = torch.nn.Parameter(torch.arange(5.0))

    def forward(self, batch):
        return self.losses[batch["input_ids"]]

    def loss(self, outputs, batch):
        scored = batch["labels"] != X
        return (outputs * scored).sum() / scored.sum()

    def eval_forward(self, batch, outputs=None):
        right = torch.exp(-self(batch))
        return torch.stack([right, 1 - right + 1e-12], -1).log()

    def get_metrics(self, is_train=False):
        return {} if is_train else {"loss": LanguageCrossEntropy(), "ppl": LanguagePerplexity()}

    def update_metric(self, batch, outputs, metric):
        metric.update(outputs, batch["labels"])


def test_a_mean_of_means_is_not_the_mean(on_ranks):
    for run in on_ranks(train, InputIsLoss(), M, exact(), microbatch_size=1):
        assert run.last("loss/train/total") == 2.5
        assert run.gradients[0].tolist() == pytest.approx([0, 0, 0.75, 0, 0.25])
        assert run.last("tokens/step/effective") == 4
    for run in on_ranks(train, InputIsLoss(), M, microbatch_size=1):
        assert run.last("loss/train/total") == 3.0
        assert run.last("tokens/step/effective") == pytest.approx(3)


@pytest.mark.parametrize(
    ("labels", "loss", "gradient"),
    [
        ([[0, 0, X], [0, 0, X]], 2.0, [0.25, 0, 0.5, 0, 0.25]),
        ([[X, X, X], [0, 0, 0]], 2.0, [0, 0, 1, 0, 0]),
        ([[X, X, X], [X, X, X]], 0.0, [0, 0, 0, 0, 0]),
    ],
    ids=["no_stray_factor", "empty_rank", "empty_batch"],
)
def test_ranks_add_no_factor(on_ranks, labels, loss, gradient):
    batch = {**M, "labels": torch.tensor(labels)}
    for run in on_ranks(train, InputIsLoss(), batch, exact(), microbatch_size=1):
        assert run.last("loss/train/total") == loss
        assert run.gradients[0].tolist() == pytest.approx(gradient)


def test_empty_steps_warn_once_and_then_with_a_count():
    steps = [batches.causal(), *[batches.without_targets(range(8))] * 3]
    run = train("llama", steps, exact())
    assert run.warned("step 2 has no targets on any rank") == run.warned("has no targets") == 1
    assert run.warned("3 steps had no targets") == 1
    assert len(run.logs["metrics/train/LanguageCrossEntropy"]) == 1
    assert not nan_keys(run)


@pytest.mark.parametrize("skip", [False, True])
def test_nan_from_real_targets_is_not_hidden(skip):
    model = models.build_model("llama")
    model.model.lm_head.register_forward_hook(lambda *args: args[2] * math.nan)
    batch = batches.without_targets([0, 1, 2])
    assert_refused([train(model, batch, exact(skip), catch=MaskingError)], "step 1 has NaN")


@pytest.mark.parametrize("batch_size", [1, 2])
def test_evaluation_masks_padding_at_any_batch_size(batch_size):
    padded = {
        **M,
        "labels": torch.zeros(2, 3, dtype=torch.long),
        "attention_mask": M["labels"] != X,
    }
    padding = Evaluator(label="eval", dataloader=[padded], device_eval_microbatch_size=batch_size)
    trainer = make_trainer(InputIsLoss(), [M], algorithms=exact(), eval_dataloader=padding)
    trainer.eval()
    assert trainer.state.eval_metric_values["loss"] == pytest.approx(2.5)
    assert trainer.state.eval_metric_values["ppl"] == pytest.approx(12.18, abs=0.005)


@pytest.mark.parametrize("name", ["left_padding", "loss_mask", "packed", "bart", "masked_lm"])
def test_metrics_and_evaluation_score_the_targets_of_the_loss(name):
    case = CASES[name]
    options = {"eval_dataloader": evaluator(case.batch), "eval_interval": "1ba"}
    run = train(case.model, case.batch, exact(skip=True, **case.options), **options)
    for split in ("train", "eval"):
        logged = run.last(f"metrics/{split}/LanguageCrossEntropy")
        assert logged == pytest.approx(expected_for(name).losses["total"], rel=1e-5)


@pytest.mark.parametrize("mode", ["chat", ["icl_task"] * 8], ids=["text", "column"])
def test_a_key_called_mode_does_not_change_the_evaluation(mode):
    spec = evaluator(
        {**CASES["loss_mask"].batch, "mode": mode}, get_num_samples_in_batch=lambda _: 8
    )
    run = train("llama", batches.causal(), exact(), eval_dataloader=spec)
    logged = run.last("metrics/eval/LanguageCrossEntropy")
    assert logged == pytest.approx(expected_for("loss_mask").losses["total"], rel=1e-5)


@pytest.mark.parametrize("microbatch_size", [1, 3])
def test_the_logged_loss_equals_the_metric_on_padded_microbatches(on_ranks, microbatch_size):
    def gap(run):
        return abs(run.last("loss/train/total") - run.last("metrics/train/LanguageCrossEntropy"))

    batch, options = batches.causal(), {"microbatch_size": microbatch_size}
    assert max(map(gap, on_ranks(train, "gpt2", batch, exact(skip=True), **options))) < 1e-5
    assert min(map(gap, on_ranks(train, "gpt2", batch, **options))) > 1e-2


def test_a_float_microbatch_size_is_met_as_in_stock():
    for algorithms in ([], exact()):
        run = train("llama", batches.causal(), algorithms, microbatch_size=2.0, catch=ValueError)
        assert "does not support floating point" in str(run.error)
    own_split = {"split_batch": lambda batch, size: default_split_batch(batch, int(size))}
    runs = [
        train("llama", batches.causal(), exact(), microbatch_size=2.0, data_spec=own_split),
        train("llama", batches.causal(), exact(skip=True), microbatch_size=2.0),
    ]
    assert_exact(runs, expected_for("prompts_masked"))


def test_in_context_learning_batches_are_left_alone():
    seen = []

    class Watch(Callback):
        def eval_before_forward(self, state, logger):
            seen.append(state.batch["labels"].clone())

    batch = batches.labelled_padding()
    spec = evaluator({**batch, "mode": "icl_task"}, get_num_samples_in_batch=lambda batch: 8)
    train("llama", batch, exact(), callbacks=[Watch()], eval_dataloader=spec, microbatch_size=8)
    assert torch.equal(torch.cat(seen), batches.labelled_padding()["labels"])


@pytest.mark.parametrize(
    "loss", [models.tensor_loss, models.tuple_loss, models.dict_loss_with_total]
)
def test_callbacks_see_the_models_own_loss_before_and_after_backward(loss):
    seen = []

    class Watch(Callback):
        def after_loss(self, state, logger):
            seen.append((state.loss, repr(state.loss)))

        after_backward = after_loss

    train(loss, batches.causal(), exact(), callbacks=[Watch()])
    assert len(seen) == 6
    for (before, text_before), (after, text_after) in zip(seen[::2], seen[1::2], strict=True):
        assert after is before
        assert text_after == text_before


@pytest.mark.parametrize("skip", [False, True])
def test_the_device_batch_is_never_changed(skip):
    batch = batches.with_loss_mask(batches.labelled_padding())
    before = {key: value.clone() for key, value in batch.items()}
    train("llama", batch, exact(skip), shard=False)
    assert batch.keys() == before.keys()
    assert all(torch.equal(batch[key], before[key]) for key in batch)


@pytest.mark.parametrize("skip", [False, True])
def test_another_ignore_index_reaches_a_model_that_knows_only_its_own(skip):
    batch = batches.causal()
    batch["labels"] = batch["labels"].clamp(min=0)
    assert_exact(
        [train("llama", batch, exact(skip, ignore_index=0))], expected_for("prompts_masked")
    )


def test_a_decoder_whose_loss_does_not_shift():
    import transformers

    decoder = tiny.tiny_transformer("bart", auto_class=transformers.AutoModelForCausalLM)
    model, batch = models.wrap(decoder), batches.labelled_padding()
    expected = reference.language_model_reference(model, batch, "masked")
    assert_exact([train(model, batch, exact(skip)) for skip in (False, True)], expected)


@pytest.mark.parametrize("reduction", ["token_mean", "sequence_mean", "sequence_sum"])
def test_a_packed_row_trains_as_its_documents_do(reduction):
    tokens = batches.dense()["labels"][:2, :12]
    documents = (torch.arange(12) >= 3).long().repeat(2, 1)
    packed = {"input_ids": tokens, "labels": tokens, "sequence_id": documents}
    rows = [part for row in tokens for part in (row[:3], row[3:])]
    labels = torch.nn.utils.rnn.pad_sequence(rows, True, X)
    unpacked = {"input_ids": labels.clamp(min=0), "labels": labels, "sequence_id": 0 * labels}
    expected = reference.language_model_reference(
        models.build_model("mpt_packed"), unpacked, reduction=reduction
    )
    algorithms = exact(skip=True, reduction=reduction, mask_document_boundaries=True)
    assert_exact([train("mpt_packed", packed, algorithms, microbatch_size=1)], expected)


@pytest.mark.parametrize("skip", [False, True])
@pytest.mark.parametrize("form", ["read_only", "strided", "one_row", "one_column", "float16_masks"])
def test_batches_as_people_bring_them(form, skip):
    from types import MappingProxyType

    batch = batches.with_loss_mask(batches.causal(), "binary")
    batch = {
        "read_only": MappingProxyType(batch),
        "strided": {key: value.T.contiguous().T for key, value in batch.items()},
        "one_row": {key: value[1:2] for key, value in batch.items()},
        "one_column": {key: value[:, 4:5] for key, value in batch.items()},
        "float16_masks": {k: v.half() if k.endswith("mask") else v for k, v in batch.items()},
    }[form]
    expected = reference.language_model_reference(models.build_model("llama"), batch)
    assert_exact([train("llama", batch, exact(skip), shard=False)], expected)


def test_boundaries_that_the_batch_does_not_mark_warn_once():
    run = train("llama", [batches.causal()] * 2, exact(mask_document_boundaries=True))
    assert run.warned("mask_document_boundaries does nothing") == 1
