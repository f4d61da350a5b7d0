"""The checker finds what each entry of a user's loss is a mean over, and its cure is applied."""

import pytest
import torch

from composer_masking import LossTokenWeighting
from tests.hosts.composer.check.test_checker import Scales, check, failure, printed_cure
from tests.hosts.composer.support import models
from tests.hosts.composer.support.training import exact
from tests.support import batches
from tests.support.marks import slow_on_two_ranks


def preference(model, logits, batch):
    """As DPO's: a mean over rows of a function of each row's sum."""
    return -torch.nn.functional.logsigmoid(-0.1 * models.token_losses(logits, batch).sum(1)).mean()


def over_real_tokens(model, logits, batch):
    real = batch["attention_mask"]
    return (logits.logsumexp(-1).square() * real).sum() / real.sum()


def three_means(model, logits, batch):
    means = {"words": models.tensor_loss, "z": over_real_tokens, "rows": preference}
    return {name: mean(model, logits, batch) for name, mean in means.items()}


def summed(model, logits, batch):
    return models.token_losses(logits, batch).sum()


def squared(model, logits, batch):
    return models.tensor_loss(model, logits, batch) ** 2


def worst(model, logits, batch):
    return models.token_losses(logits, batch).max()


def cure_for(loss, algorithms):
    says = ["depends on the cut", "With this, the check passes"]
    return printed_cure(loss, batches.causal(), algorithms, says=says)


def test_a_mean_over_rows_needs_no_algorithm():
    assert check(preference, batches.causal()).passed


@pytest.mark.parametrize(
    ("loss", "algorithms", "terms"),
    [
        (preference, exact(), {"loss": "sequences"}),
        (over_real_tokens, exact(), {"loss": "total"}),
        (over_real_tokens, [], {"loss": "total"}),
        (three_means, exact(), {"z": "total", "rows": "sequences"}),
        (models.tensor_loss, exact(terms={"loss": "total"}), {"loss": "loss_generating"}),
    ],
)
@slow_on_two_ranks
def test_the_printed_terms_make_it_pass(on_ranks, loss, algorithms, terms):
    assert on_ranks(cure_for, loss, algorithms)[0] == {"terms": terms}
    assert on_ranks(check, loss, batches.causal(), [LossTokenWeighting(terms=terms)])[0].passed


@pytest.mark.parametrize("algorithms", [[], exact()], ids=["stock", "weighted"])
@pytest.mark.parametrize(
    ("loss", "cause"), [(summed, "The loss is a sum"), (worst, "The loss is no mean")]
)
def test_what_no_terms_can_mend(loss, cause, algorithms):
    message = failure(loss, batches.causal(), algorithms)
    assert (cause in message, "terms:" in message) == (True, False)
    assert "Return it unreduced" in message
    assert check(models.unreduced_loss, batches.causal(), exact()).passed


def test_the_algorithm_is_not_offered_where_it_does_not_help():
    message = failure(squared, batches.causal())
    assert "Adding loss_token_weighting is not enough" in message
    assert "FAIL" in failure(squared, batches.causal(), exact())


def test_a_result_that_every_cut_shares_differs_from_the_reference():
    assert "differs from the reference" in failure("llama", batches.causal(), [*exact(), Scales(2)])


class NeedsLabels(models.OwnModel):
    def forward(self, batch):
        return self.scores(**batch)

    def scores(self, input_ids, attention_mask, labels):
        return super().forward({"input_ids": input_ids, "attention_mask": attention_mask})


def test_a_forward_that_requires_labels():
    assert check(NeedsLabels(models.tensor_loss), batches.causal(), exact()).passed
