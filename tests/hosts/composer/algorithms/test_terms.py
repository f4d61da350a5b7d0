"""Each entry of a dict loss gets its own global denominator."""

import pytest
import torch

from composer_masking import MaskingError, build_loss_mask, masked_mean, reduce_loss
from tests.hosts.composer.support import models
from tests.hosts.composer.support.training import exact, train
from tests.support import reference, tiny
from tests.support.batches import causal, dense, with_loss_mask, without_targets
from tests.support.reference import relative_error
from tests.support.runs import assert_exact, assert_refused


class ManyTerms(models.OwnModel):
    """Every mean is an unguarded sum / count, and only one entry uses ``judge``."""

    supports_trimming = True

    def __init__(self, total=None):
        super().__init__(None)
        self.judge = torch.nn.Linear(tiny.VOCAB, 1)
        self.total = total

    def loss(self, logits, batch):
        def mean(values, mask):
            return (values * mask).sum() / mask.sum()

        real, has_targets = batch["attention_mask"], (batch["labels"] != -100).any(1)
        entries = {
            "ce": models.tensor_loss(self, logits, batch),
            "z": 0.01 * mean(logits.logsumexp(-1) ** 2, real),
            "rejected": mean(self.judge(logits[:, 0])[:, 0] ** 2, batch["is_rejected"]),
            "per_row": mean(logits[:, 1].square().mean(-1), has_targets),
            "odd": mean(logits[..., 0].square(), odd_tokens(batch)),
        }
        if self.total == "sum":
            entries["total"] = sum(entries.values())
        elif self.total == "weighted":
            entries["total"] = entries["ce"] + 0.5 * entries["z"]
        return entries


def odd_tokens(batch):
    return batch["input_ids"] % 2


TERMS = {"z": "Total", "rejected": "is_rejected", "per_row": "sequences", "odd": odd_tokens}


def terms_batch(rejected_rows):
    is_rejected = torch.zeros(8, dtype=torch.bool)
    is_rejected[rejected_rows] = True
    return {**without_targets([2, 6]), "is_rejected": is_rejected}


def whole_batch(batch):
    model = reference.in_float64(ManyTerms())
    entries = model.loss(model(batch), batch)
    if not batch["is_rejected"].any():
        entries["rejected"] = torch.zeros(())
    return reference.differentiate(model, entries)


@pytest.mark.parametrize("skip", [False, True])
@pytest.mark.parametrize("total", [None, "sum"])
@pytest.mark.parametrize("rejected", [[0, 2, 7], [1], []], ids=["mixed", "one_rank", "nowhere"])
def test_each_entry_is_exact(alone_and_on_two_ranks, rejected, total, skip):
    batch, algorithms = terms_batch(rejected), exact(skip, terms=TERMS)
    runs = alone_and_on_two_ranks(train, ManyTerms(total), batch, algorithms)
    assert_exact(runs, whole_batch(batch))
    assert not runs[0].warned("trim_padding is off")


def test_control_one_denominator_for_all_is_wrong():
    batch = {**causal(), "is_rejected": torch.ones(8)}
    run = train(ManyTerms(), batch, exact(), microbatch_size=1)
    assert relative_error(run.gradients[0], whole_batch(batch).gradient) > 0.01


@pytest.mark.parametrize("rejected", [list(range(8)), []])
def test_a_total_that_cannot_be_rebuilt_is_refused(on_ranks, rejected):
    options = {"catch": MaskingError, "lr": 1.0, "microbatch_size": 4}
    runs = on_ranks(
        train, ManyTerms("weighted"), terms_batch(rejected), exact(terms=TERMS), **options
    )
    assert_refused(runs, "'total' is not the plain sum", "leave 'total' out")


def any_total(*args):
    entries = models.dict_loss(*args)
    return {"total": entries["ce"] + 3 * entries["z"], "z": entries["z"].detach()}


def test_with_one_denominator_any_total_is_kept(on_ranks):
    model, batch = reference.in_float64(models.OwnModel(any_total)), without_targets([0])
    expected = reference.differentiate(model, model.loss(model(batch), batch))
    assert_exact(on_ranks(train, any_total, batch, exact(), microbatch_size=1), expected)


def own_token_mean(model, logits, batch):
    return masked_mean(models.token_losses(logits, batch), build_loss_mask(batch)[:, 1:])


def own_sequence_sum(model, logits, batch):
    losses = models.token_losses(logits, batch)
    return 1.0 * reduce_loss(losses, build_loss_mask(batch)[:, 1:], "sequence_sum")


@pytest.mark.parametrize(
    "batch", [without_targets([2]), with_loss_mask(causal())], ids=["01", "weights"]
)
@pytest.mark.parametrize(
    ("loss", "in_yaml", "result"),
    [
        (own_token_mean, "token_mean", "token_mean"),
        (own_token_mean, "sequence_mean", "sequence_mean"),
        (own_token_mean, "sequence_sum", "sequence_sum"),
        (own_sequence_sum, "token_mean", "sequence_sum"),
        (own_sequence_sum, "sequence_sum", "sequence_sum"),
    ],
)
def test_the_reduction_may_be_set_in_the_model_or_the_algorithm(loss, in_yaml, result, batch):
    expected = reference.language_model_reference(models.OwnModel(loss), batch, reduction=result)
    assert_exact([train(loss, batch, exact(reduction=in_yaml))], expected)


def test_two_different_reductions_are_refused():
    run = train(own_sequence_sum, causal(), exact(reduction="sequence_mean"), catch=MaskingError)
    assert_refused([run], "set the reduction in one place")


@pytest.mark.parametrize("skip", [False, True])
@pytest.mark.parametrize("microbatch_size", [1, 4])
def test_the_router_loss_is_the_whole_batchs(on_ranks, microbatch_size, skip):
    batch, model = without_targets([1]), reference.in_float64(models.build_model("mixtral_router"))
    targets, outputs = reference.list_targets(batch), reference.forward(model, batch)
    scores = reference.predictions(outputs.logits, targets, "causal")
    losses, router = reference.cross_entropies(scores, targets, batch), 0.01 * outputs.aux_loss
    expected = reference.differentiate(
        model, {"cross_entropy": sum(losses) / len(losses), "router": router}
    )
    runs = on_ranks(train, "mixtral_router", batch, exact(skip), microbatch_size=microbatch_size)
    assert_exact(runs, expected)
    assert runs[0].last("loss/train/router") == pytest.approx(0.01 * 2, rel=0.3)
    assert not runs[0].warned("is off")


@pytest.mark.parametrize("terms", [None, {"loss": "loss_mask"}, {"loss": build_loss_mask}])
def test_sequence_mean_cancels_a_weight_per_row_even_in_rows_of_one_length(terms):
    batch = {**dense(), "loss_mask": torch.arange(1.0, 9.0)}
    expected = reference.language_model_reference(models.OwnModel(own_token_mean), dense())
    run = train(own_token_mean, batch, exact(reduction="sequence_mean", terms=terms))
    assert_exact([run], expected)
