"""One label per row, and batches that are tuples."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from composer import ComposerModel
from composer.models import ComposerClassifier, HuggingFaceModel

from composer_masking import MaskingError, TokenCountMonitor
from composer_masking.testing import assert_microbatch_invariant
from tests.hosts.composer.support import models
from tests.hosts.composer.support.training import exact, train
from tests.support import batches, reference, tiny
from tests.support.runs import assert_exact, assert_refused

LABELS = torch.tensor([2, -100, 0, 1, -100, -100, -100, 1])
WEIGHTS = torch.tensor([1.0, 1.0, 0.25, 3.0, 1.0, 1.0, 1.0, 0.0])
FEATURES = torch.randn(8, 5, generator=torch.Generator().manual_seed(0))


def whole_batch(model, inputs, labels, weights=None, per_row=F.cross_entropy):
    model = reference.in_float64(model)
    outputs = reference.logits_of(reference.forward(lambda _: model(inputs), {}))
    weights = (labels != -100) * (1 if weights is None else weights.double())
    losses = [weights[row] * per_row(outputs[row], labels[row]) for row in weights.nonzero()[:, 0]]
    return reference.differentiate(model, {"total": sum(losses) / weights.sum()})


def sequence_classifier(model_type, num_labels=3):
    auto_class = transformers.AutoModelForSequenceClassification
    return HuggingFaceModel(
        tiny.tiny_transformer(model_type, auto_class=auto_class, num_labels=num_labels)
    )


@pytest.mark.parametrize(("model_type", "weights"), [("bert", None), ("llama", WEIGHTS)])
def test_a_sequence_classifier(alone_and_on_two_ranks, model_type, weights):
    model, inputs = sequence_classifier(model_type), batches.causal()
    del inputs["labels"]
    batch = {**inputs, "labels": LABELS, **({} if weights is None else {"loss_mask": weights})}
    runs = alone_and_on_two_ranks(train, model, batch, exact(skip=True))
    assert_exact(runs, whole_batch(model, inputs, LABELS, weights))
    assert runs[0].last("tokens/step/loss_generating") == (4 if weights is None else 3)
    assert runs[0].last("tokens/step/total") == inputs["attention_mask"].sum()
    assert assert_microbatch_invariant(model, batch, algorithms=exact()).passed
    with pytest.raises(AssertionError, match="FAIL"):
        assert_microbatch_invariant(model, batch)


def test_a_regression_never_trains_on_an_ignored_label(on_ranks):
    model, inputs = sequence_classifier("bert", num_labels=1), batches.causal()
    del inputs["labels"]
    values, weights = FEATURES[:, 0], torch.tensor([1, 0, 1, 1, 0, 0, 0, 0])
    batch = {**inputs, "labels": values, "loss_mask": weights}
    expected = whole_batch(model, inputs, values, weights, lambda out, y: (out[0] - y) ** 2)
    assert_exact(on_ranks(train, model, batch, exact()), expected)
    runs = on_ranks(train, model, batch, exact(terms={"loss": "total"}), catch=MaskingError)
    assert_refused(runs, "no value marks a float label as ignored")


def composer_classifier():
    torch.manual_seed(0)
    return ComposerClassifier(torch.nn.Linear(5, 3), num_classes=3)


def test_a_tuple_batch_with_ignored_rows(alone_and_on_two_ranks):
    model, batch = composer_classifier(), (FEATURES, LABELS)
    runs = alone_and_on_two_ranks(train, model, batch, exact(skip=True))
    assert_exact(runs, whole_batch(model, (FEATURES.double(), None), LABELS))
    is_right = (model(batch).argmax(1) == LABELS)[LABELS != -100]
    for run in runs:
        assert run.last("metrics/train/MulticlassAccuracy") == is_right.float().mean()
    assert assert_microbatch_invariant(model, batch, algorithms=exact()).passed


def test_the_monitor_alone_counts_a_classifiers_rows():
    run = train(composer_classifier(), (FEATURES, LABELS.clamp(min=0)))
    assert run.last("tokens/step/loss_generating") == 8
    assert not run.warned("token_count_monitor")


class FindsItsOwnLabels(ComposerModel):
    shift_labels = True

    def __init__(self, inputs_key, target_key):
        super().__init__()
        self.body, self.keys = models.OwnModel(models.tensor_loss), (inputs_key, target_key)

    def forward(self, batch):
        return self.body({"input_ids": batch[self.keys[0]]})

    def loss(self, logits, batch):
        return self.body.loss(logits, {"labels": batch[self.keys[1]]})


def set_y(batch, labels):
    batch["y"] = labels
    return batch


@pytest.mark.parametrize(
    ("keys", "target_key"),
    [
        ((0, 1), None),
        ((1, 0), 0),
        (("input_ids", "y"), "y"),
        (("input_ids", "y"), (lambda batch: batch["y"], set_y)),
    ],
    ids=["tuple", "index", "key", "functions"],
)
def test_target_key_says_where_a_language_models_labels_are(keys, target_key):
    model, named = FindsItsOwnLabels(*keys), batches.without_targets([2])
    values = dict(zip(keys, (named["input_ids"], named["labels"]), strict=True))
    batch = values if "y" in keys else (values[0], values[1])
    algorithms = exact(reduction="sequence_mean", target_key=target_key)
    expected = reference.language_model_reference(model.body, named, reduction="sequence_mean")
    assert_exact([train(model, batch, algorithms)], expected)
    assert assert_microbatch_invariant(model, batch, algorithms=algorithms).passed
    monitor = TokenCountMonitor(target_key=target_key)
    watched = train(model, batch, monitor=False, callbacks=[monitor])
    assert watched.last("tokens/step/loss_generating") == 61
