"""A user's own loss: unreduced, per row, or a scalar that hides its per-target values."""

import pytest
import torch
import torch.nn.functional as F
from composer.models import HuggingFaceModel

from composer_masking import MaskingError, build_loss_mask, masked_mean, reduce_loss
from composer_masking.testing import assert_microbatch_invariant
from tests.hosts.composer.support import models
from tests.hosts.composer.support.cases import expected_for, z_loss
from tests.hosts.composer.support.models import OwnModel, token_losses, unguarded_mean
from tests.hosts.composer.support.shims import fsdp_config, fsdp_on_cpu
from tests.hosts.composer.support.training import exact, train
from tests.support import batches, reference, tiny
from tests.support.cases import WEIGHTED
from tests.support.reference import cross_entropy, language_model_reference
from tests.support.runs import assert_exact, assert_refused

UNWEIGHTED_LOG = "is logged as its own unweighted mean"


def smoothed(model, logits, batch):
    return F.cross_entropy(logits[:, :-1].mT, batch["labels"][:, 1:], label_smoothing=0.1)


def focal(model, logits, batch):
    losses = token_losses(logits, batch)
    return unguarded_mean((1 - (-losses).exp()) ** 2 * losses, batch)


def nearly_cross_entropy(*args):
    return 0.92 * models.tensor_loss(*args)


PER_TARGET = {
    smoothed: lambda row, label: 0.9 * cross_entropy(row, label) - 0.1 * row.log_softmax(0).mean(),
    focal: lambda row, label: (1 - row.softmax(0)[label]) ** 2 * cross_entropy(row, label),
    nearly_cross_entropy: lambda row, label: 0.92 * cross_entropy(row, label),
    models.z_loss: z_loss,
}


def expected_of(loss, model=None, **options):
    options = {"entries": {"total": PER_TARGET[loss]}, "unweighted": ["total"], **options}
    return language_model_reference(model or OwnModel(loss), WEIGHTED, **options)


@pytest.mark.parametrize("loss", PER_TARGET)
def test_a_mean_of_any_function_of_the_logits_gets_the_weighted_gradient(
    alone_and_on_two_ranks, loss
):
    runs = alone_and_on_two_ranks(train, loss, [WEIGHTED] * 2, exact())
    assert_exact(runs, expected_of(loss))
    assert [run.warned(UNWEIGHTED_LOG) for run in runs] == [1, 1, 1]
    report = assert_microbatch_invariant(OwnModel(loss), WEIGHTED, algorithms=exact())
    assert "logged as the model's own mean" in report.notes[0]


@pytest.mark.parametrize("reduction", ["token_mean", "sequence_mean", "sequence_sum"])
@pytest.mark.parametrize("loss", [models.tensor_loss, models.unreduced_loss])
def test_the_plain_cross_entropy_and_an_unreduced_loss_are_logged_weighted(loss, reduction):
    run = train(loss, WEIGHTED, exact(reduction=reduction))
    assert_exact([run], language_model_reference(OwnModel(loss), WEIGHTED, reduction=reduction))
    assert not run.warned(UNWEIGHTED_LOG)


def nan_where_unscored(model, logits, batch):
    return models.unreduced_loss(model, logits, batch).where(batch["labels"] != -100, torch.nan)


def test_the_library_masks_an_unreduced_loss(on_ranks):
    batch = batches.labelled_padding()
    expected = language_model_reference(OwnModel(nan_where_unscored), batch)
    assert_exact(on_ranks(train, nan_where_unscored, batch, exact()), expected)


def per_row(model, logits, batch):
    return token_losses(logits, batch).sum(1)


def scalar_of_shape_one(*args):
    return models.tensor_loss(*args)[None]


def train_sharded(version, *args, **options):
    with fsdp_on_cpu(version):
        return train(*args, parallelism_config=fsdp_config(), **options)


@pytest.mark.parametrize(
    ("loss", "reduction"), [(per_row, "sequence_sum"), (scalar_of_shape_one, "token_mean")]
)
def test_one_loss_per_row_is_told_from_a_scalar_even_on_one_row(two_ranks, loss, reduction):
    batch = batches.without_targets([0, 5])
    runs = [train(loss, batch, exact(), microbatch_size=size) for size in (1, 3, 7)]
    # One rank has a single row and must measure; the other can see the shape, and must join in.
    runs += two_ranks.run(train, loss, batch, exact(), cut=7)
    runs += two_ranks.run(train_sharded, 1, loss, batch, exact(), microbatch_size=1)
    assert_exact(runs, language_model_reference(OwnModel(loss), batch, reduction=reduction))
    assert {run.time["batch"] for run in runs} == {1}
    assert assert_microbatch_invariant(OwnModel(loss), batch, algorithms=exact()).passed


def squeezed(*args):
    return per_row(*args).squeeze()


def test_a_loss_that_changes_its_form_is_refused():
    run = train(squeezed, batches.causal(), exact(), microbatch_size=7, catch=MaskingError)
    assert_refused([run], "do not squeeze()")


def every_form(model, logits, batch):
    """All entries start from one tensor, so their gradients meet before they reach the logits."""
    scores = logits.log_softmax(-1) + logits.logsumexp(-1, keepdim=True)
    return {
        "scalar": smoothed(model, scores, batch),
        "per_label": models.unreduced_loss(model, scores, batch),
        "per_token": 0.01 * scores.logsumexp(-1) ** 2,
        "per_row": scores[:, 1].square().mean(-1),
    }


def test_each_form_keeps_its_own_weights_beside_the_others(two_ranks):
    model, terms = reference.in_float64(OwnModel(every_form)), {"per_token": "total"}
    entries, targets = model.loss(model(WEIGHTED), WEIGHTED), reference.list_targets(WEIGHTED)
    rest = {
        "per_token": entries["per_token"][WEIGHTED["attention_mask"] == 1].mean(),
        "per_row": entries["per_row"][sorted({each.row for each in targets})].mean(),
    }
    over_targets = {"scalar": PER_TARGET[smoothed], "per_label": cross_entropy}
    parts = (
        reference.differentiate(model, rest),
        language_model_reference(model, WEIGHTED, entries=over_targets, unweighted=["scalar"]),
    )
    losses = {
        **parts[0].losses,
        **parts[1].losses,
        "total": sum(each.losses["total"] for each in parts),
    }
    runs = [train(every_form, WEIGHTED, exact(terms=terms))]
    for version in (1, 2):
        runs += two_ranks.run(train_sharded, version, every_form, WEIGHTED, exact(terms=terms))
    assert_exact(runs, reference.Expected(parts[0].gradient + parts[1].gradient, losses))
    report = assert_microbatch_invariant(
        OwnModel(every_form), WEIGHTED, algorithms=exact(terms=terms)
    )
    assert report.passed


@pytest.mark.parametrize("version", [1, 2])
def test_measuring_a_sharded_model_leaves_no_stale_weights(two_ranks, version):
    arguments, options = (smoothed, [WEIGHTED] * 2, exact()), {"lr": 1.0}
    whole = train(*arguments, **options)
    for run in two_ranks.run(train_sharded, version, *arguments, **options):
        for found, expected in zip(run.gradients, whole.gradients, strict=True):
            assert reference.relative_error(found, expected) <= 1e-5


class AddsAnEntry(HuggingFaceModel):
    def loss(self, outputs, batch):
        z = 0.01 * masked_mean(outputs.logits.logsumexp(-1) ** 2, batch["attention_mask"])
        return {"ce": outputs.loss, "z": z}


def test_a_loss_made_inside_a_sharded_model_is_weighted_apart_from_another_entry(two_ranks):
    model = AddsAnEntry(tiny.tiny_transformer("llama"))
    precise = reference.in_float64(model)
    z = reference.differentiate(
        precise, {"z": precise.loss(reference.forward(precise, WEIGHTED), WEIGHTED)["z"]}
    )
    ce = expected_for("fractional")
    losses = {"z": z.losses["z"], "ce": ce.losses["total"]}
    runs = two_ranks.run(train_sharded, 1, model, WEIGHTED, exact(terms={"z": "total"}))
    assert_exact(runs, reference.Expected(z.gradient + ce.gradient, losses))


def detached_weights(model, logits, batch):
    with torch.no_grad():
        weights = build_loss_mask(batch)[:, 1:]
    return masked_mean(0.92 * token_losses(logits, batch), weights)


def test_weights_applied_off_the_graph_are_refused_until_declared(on_ranks):
    runs = on_ranks(train, detached_weights, WEIGHTED, exact(), catch=MaskingError)
    assert_refused(runs, "terms: {loss: loss_mask}")
    runs = on_ranks(train, detached_weights, WEIGHTED, exact(terms={"loss": "loss_mask"}))
    assert_exact(runs, expected_of(nearly_cross_entropy, unweighted=[]))


def logs_a_detached_copy(*args):
    loss = models.self_weighted_loss(*args)
    return {"total": loss, "copy": loss.detach()}


def test_a_detached_copy_of_a_weighted_loss_is_logged_weighted(on_ranks):
    right = expected_for("own_self_weighted")
    right = right._replace(losses=dict.fromkeys(["total", "copy"], right.losses["total"]))
    assert_exact(on_ranks(train, logs_a_detached_copy, WEIGHTED, exact()), right)


class ReturnsHiddenStates(OwnModel):
    def forward(self, batch):
        return self.embedding(batch["input_ids"]).cumsum(1).tanh()

    def loss(self, hidden, batch):
        return models.tensor_loss(self, self.head(hidden), batch)


class ReturnsBoth(OwnModel):
    def forward(self, batch):
        hidden = ReturnsHiddenStates.forward(self, batch)
        return {"logits": self.head(hidden), "hidden": hidden}


def on_hidden_states(model, outputs, batch):
    return unguarded_mean(outputs["hidden"][:, :-1].square().mean(-1), batch)


def with_hidden_states_folded_in(model, outputs, batch):
    return models.tensor_loss(model, outputs["logits"], batch) + on_hidden_states(
        model, outputs, batch
    )


def with_every_position(model, logits, batch):
    return models.tensor_loss(model, logits, batch) + 1e-3 * logits.square().mean()


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (ReturnsHiddenStates(None), "depends on more than the logits"),
        (ReturnsBoth(with_hidden_states_folded_in), "depends on more than the logits"),
        (ReturnsBoth(on_hidden_states), "no entry of the model's loss"),
        (OwnModel(with_every_position), "scores positions that predict no target"),
    ],
    ids=["head_in_the_loss", "folded_in", "no_logits_in_it", "every_position"],
)
def test_a_scalar_that_the_logits_cannot_weigh_is_refused(on_ranks, model, message):
    assert_refused(on_ranks(train, model, WEIGHTED, exact(), catch=MaskingError), message)


def with_a_penalty(model, logits, batch):
    return smoothed(model, logits, batch) + 0.1 * model.head.weight.square().sum()


def test_a_penalty_on_the_parameters_needs_no_weights():
    model, right = reference.in_float64(OwnModel(None)), expected_of(smoothed)
    penalty = reference.differentiate(model, {"total": 0.1 * model.head.weight.square().sum()})
    total = {"total": right.losses["total"] + penalty.losses["total"]}
    run = train(with_a_penalty, WEIGHTED, exact())
    assert_exact([run], reference.Expected(right.gradient + penalty.gradient, total))


def hidden_states_as_an_entry(model, outputs, batch):
    ce = models.tensor_loss(model, outputs["logits"], batch)
    return {"ce": ce, "aux": on_hidden_states(model, outputs, batch)}


def test_an_entry_that_does_not_come_from_the_logits_keeps_equal_weights_and_says_so():
    model = ReturnsBoth(hidden_states_as_an_entry)
    precise, scored = reference.in_float64(model), build_loss_mask(WEIGHTED) != 0
    masked = {**WEIGHTED, "labels": WEIGHTED["labels"].where(scored, -100)}
    aux = reference.differentiate(precise, {"aux": on_hidden_states(None, precise(masked), masked)})
    gradient = aux.gradient + language_model_reference(model, WEIGHTED).gradient
    run = train(model, [WEIGHTED] * 2, exact())
    assert_exact([run], reference.Expected(gradient, {"aux": aux.losses["aux"]}))
    assert run.warned("'aux' is not computed from the logits") == 1
    with pytest.raises(AssertionError, match="FAIL"):
        assert_microbatch_invariant(model, WEIGHTED, algorithms=exact())


class LossInForward(OwnModel):
    def forward(self, batch):
        logits = super().forward(batch)
        return {"logits": logits, "loss": self.compute_loss(self, logits, batch)}

    def loss(self, outputs, batch):
        return outputs["loss"]


def over_sequences(model, logits, batch):
    scored = batch["labels"][:, 1:] != -100
    return 1.0 * reduce_loss(token_losses(logits, batch), scored, "sequence_mean")


def train_compiled(model, batch, **options):
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    config = {"backend": "aot_eager", "fullgraph": True}
    run = train(model, [batch] * 2, exact(), compile_config=config, microbatch_size=4, **options)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"]
    return run


@pytest.mark.parametrize(
    ("loss", "batch", "reduction"),
    [
        (over_sequences, batches.causal(), "sequence_mean"),
        pytest.param(models.self_weighted_loss, WEIGHTED, "token_mean", marks=pytest.mark.slow),
        pytest.param(models.tensor_loss, WEIGHTED, "token_mean", marks=pytest.mark.slow),
        pytest.param(models.unreduced_loss, WEIGHTED, "token_mean", marks=pytest.mark.slow),
    ],
    ids=["sequence_mean", "self_weighted", "cross_entropy", "unreduced"],
)
def test_a_loss_inside_a_compiled_forward(loss, batch, reduction):
    run = train_compiled(LossInForward(loss), batch)
    expected = language_model_reference(OwnModel(loss), batch, reduction=reduction)
    assert_exact([run], expected)
    assert reference.relative_error(run.gradients[0], expected.gradient) <= 1e-5


@pytest.mark.slow
def test_another_function_of_the_logits_must_be_outside_the_compiled_forward():
    assert_exact([train_compiled(OwnModel(smoothed), WEIGHTED)], expected_of(smoothed))
    run = train_compiled(LossInForward(nearly_cross_entropy), WEIGHTED, catch=MaskingError)
    assert_refused([run], "compute it in loss() from the logits")
