"""Terms on their own: the parts of any cut add up to the whole batch's loss and gradient."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from composer_masking.config import REDUCTIONS, WeightingOptions
from composer_masking.heads.base import DenseHead
from composer_masking.hosts.composer.guards import DeferredErrors
from composer_masking.hosts.composer.inference import ForwardPass, LossInference
from composer_masking.hosts.composer.model_loss import ModelLoss
from composer_masking.loss import add_up
from composer_masking.models.driver import ModelDriver
from tests.support import reference
from tests.support.planning import layouts, plans_for, ragged_batches, sizes


def smoothed(scores, label):
    return F.cross_entropy(scores, label, label_smoothing=0.2)


def per_label(logits, batch, shift):
    labels = batch["labels"]
    losses = F.cross_entropy(
        logits.roll(shift, 1).mT, labels, label_smoothing=0.2, reduction="none"
    )
    return losses.masked_fill(labels == -100, torch.nan)


def scalar(logits, batch, shift):
    return per_label(logits, batch, shift).nansum() / (batch["labels"] != -100).sum()


@pytest.mark.parametrize("loss", [per_label, scalar])
@settings(max_examples=50)
@given(ragged_batches(), layouts, sizes, st.integers(1, 3), st.sampled_from(REDUCTIONS))
def test_the_parts_add_up_to_the_whole(loss, case, layout, size, world_size, reduction):
    batch, kind = case
    table = torch.nn.Embedding.from_pretrained(
        torch.arange(504.0).view(72, 7).sin().double(), False
    )

    def logits_for(rows):
        return table(rows.get("decoder_input_ids", rows["input_ids"]))

    plans, total = plans_for(batch, kind, layout, size, world_size, reduction=reduction), 0
    deferred, inference = DeferredErrors(), LossInference(WeightingOptions(reduction))
    for plan in plans:
        for microbatch in plan.microbatches:
            logits = logits_for(microbatch.batch)
            forward = ForwardPass(
                plan, microbatch, ModelDriver(table), DenseHead(), logits, None, deferred
            )
            model_loss = ModelLoss(forward, inference)
            own = model_loss.reduce(loss(logits, microbatch.batch, int(kind == "causal")))
            part = add_up(model_loss.terms(own, []), plan, logits, scale=1, live=[])["total"]
            part.backward()
            total += float(part)
    assert not deferred.read()[0]

    gradient, targets = table.weight.grad.flatten(), reference.list_targets(batch, kind)
    scores = reference.predictions(logits_for(batch), targets, kind)
    values = [
        smoothed(row, batch["labels"][at[:2]]) for row, at in zip(scores, targets, strict=True)
    ]
    whole = reference.weighted_sum(reference.target_shares(targets, reduction), values)
    expected = reference.differentiate(table, {"total": whole})
    assert reference.relative_error(gradient, expected.gradient) <= 1e-12
    if loss is per_label or plans[0].has_equal_weights:
        assert total == pytest.approx(expected.losses["total"], rel=1e-12)
