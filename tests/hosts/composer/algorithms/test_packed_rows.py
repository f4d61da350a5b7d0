"""Documents that the loader has packed into one row, with and without isolate_documents."""

import pytest

from composer_masking import MaskingError
from tests.hosts.composer.support import models
from tests.hosts.composer.support.training import evaluator, exact, train
from tests.support import batches
from tests.support.marks import quick_only
from tests.support.reference import language_model_reference
from tests.support.runs import assert_exact, assert_refused, rank_rows

ATTENDS = "attends across the documents"
each_marker = pytest.mark.parametrize("marker", ["sequence_id", "position_ids"])


@each_marker
@pytest.mark.parametrize("skip", [False, True])
def test_by_default_documents_attend_to_each_other_with_one_warning(marker, skip):
    batch = batches.packed(marker)
    run = train("llama", [batch] * 2, exact(skip))
    assert_exact([run], language_model_reference(models.build_model("llama"), batch))
    assert run.warned(ATTENDS) == 1


def train_and_evaluate(model, batch, algorithms, **options):
    return train(model, batch, algorithms, eval_dataloader=evaluator(rank_rows(batch)), **options)


@pytest.mark.parametrize("marker", quick_only(["sequence_id", "position_ids"], ["sequence_id"]))
@pytest.mark.parametrize(
    ("model", "skip", "reduction"),
    [
        ("llama", True, "token_mean"),
        ("gpt2", False, "sequence_mean"),
        ("opt", True, "token_mean"),
        ("mpt", True, "sequence_sum"),
    ],
)
def test_isolated_documents_give_the_unpacked_gradient(
    alone_and_on_two_ranks, marker, model, skip, reduction
):
    batch, algorithms = (
        batches.packed(marker),
        exact(skip, isolate_documents=True, reduction=reduction),
    )
    runs = alone_and_on_two_ranks(train_and_evaluate, model, batch, algorithms)
    model, unpacked = models.build_model(model), batches.unpacked()
    assert_exact(runs, language_model_reference(model, unpacked, reduction=reduction))
    token_mean = language_model_reference(model, unpacked).losses["total"]
    for run in runs:
        assert run.last("metrics/eval/LanguageCrossEntropy") == pytest.approx(token_mean, rel=1e-5)
        assert (run.time["sample"], run.last("tokens/step/total")) == (8, sum(batches.LENGTHS))
        assert not run.warned(ATTENDS)


def test_isolating_rows_that_mark_no_documents_says_so():
    run = train("llama", batches.causal(), exact(isolate_documents=True))
    assert run.warned("isolate_documents does nothing") == 1


def test_what_cannot_be_unpacked_is_refused():
    batch = {**batches.seq2seq(), "sequence_id": batches.packed()["sequence_id"]}
    run = train("t5", batch, exact(isolate_documents=True), catch=MaskingError)
    assert_refused([run], "isolate_documents needs one label for each input position")
