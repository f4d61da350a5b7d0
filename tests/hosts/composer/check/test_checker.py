"""Planted faults are caught and named, and right set-ups pass."""

import pytest
import torch
import yaml
from composer import Algorithm, DataSpec, Event
from composer.algorithms import GradientClipping
from llmfoundry.data.utils import get_tokens_per_batch_func

from composer_masking import (
    Distillation,
    LossTokenWeighting,
    MaskingError,
    get_num_tokens_in_batch,
    get_token_counts,
)
from composer_masking.testing import assert_microbatch_invariant
from tests.hosts.composer.algorithms.test_terms import TERMS, ManyTerms, terms_batch
from tests.hosts.composer.support import models
from tests.hosts.composer.support.cases import CASES, expected_for
from tests.hosts.composer.support.training import exact
from tests.support import batches, tiny
from tests.support.marks import quick_only, slow_on_two_ranks
from tests.support.reference import logits_of
from tests.support.runs import rank_rows


def check(model, batch, algorithms=(), *, foundry=False, **options):
    if foundry:
        options["data_spec"] = DataSpec([], get_num_tokens_in_batch=get_tokens_per_batch_func())
    return assert_microbatch_invariant(
        models.build_model(model),
        rank_rows(batch),
        algorithms=algorithms,
        accumulate_train_batch_on_tokens=foundry,
        **options,
    )


def failure(*args, **kwargs):
    with pytest.raises(AssertionError, match="FAIL") as caught:
        check(*args, **kwargs)
    return " ".join(str(caught.value).split())


@pytest.mark.parametrize(
    "name",
    quick_only(
        [
            name
            for name in CASES
            if name not in ("no_targets", "only_padding_labelled", "own_no_targets")
        ],
        "empty_rank left_padding per_row_weights packed lora_head t5_no_decoder_keys masked_lm "
        "own_tuple own_guard own_weighted_folded own_unreduced sequence_mean_own".split(),
    ),
)
def test_right_set_ups_pass(name):
    case = CASES[name]
    report = check(case.model, case.batch, exact(skip=True, **case.options), microbatch_sizes=[3])
    assert report.comparisons[0].reference_loss == pytest.approx(
        expected_for(name).losses["total"], 1e-5
    )
    assert report.tolerance < 1e-4


def objective(name):
    if name == "terms":
        return ManyTerms("sum"), terms_batch([1, 2]), exact(True, terms=TERMS)
    teacher = Distillation(tiny.tiny_transformer("gpt2"), temperature=2.0, alpha=0.3)
    return "llama", batches.causal(), [teacher, GradientClipping("norm", 1e-3), *exact(True)]


@slow_on_two_ranks
@pytest.mark.parametrize("name", ["terms", "distillation"])
def test_every_objective_passes(on_ranks, name):
    assert all(report.passed for report in on_ranks(check, *objective(name)))


def test_a_pass_and_a_failure_on_two_ranks(two_ranks):
    assert all(report.passed for report in two_ranks.run(check, *objective("terms")))
    for message in two_ranks.run(failure, "llama", batches.labelled_padding(), foundry=True):
        assert "Padding trained" in message


def test_stock_passes_where_it_is_right():
    report = check("llama", batches.causal(), foundry=True)
    assert report.passed
    assert [each.microbatch_size for each in report.comparisons] == [1, 3, 8]


class Scales(Algorithm):
    def __init__(self, factor):
        self.factor = factor

    def match(self, event, state):
        return event == Event.AFTER_LOSS

    def apply(self, event, state, logger):
        state.loss = self.factor * state.loss


FAULTS = {
    "Weighted by rows": ("llama", batches.causal(), [], False),
    "Wrong shift": ("t5", batches.seq2seq(), [], True),
    "Padding trained": ("llama", batches.labelled_padding(), [], True),
    "Stale counts": ("llama", batches.with_foundry_counts(batches.causal()), [], True),
    "loss_mask ignored": ("llama", batches.with_loss_mask(batches.causal()), [], True),
    "A constant factor": ("llama", batches.causal(), [*exact(), Scales(2)], False),
    "NaN: a microbatch": ("llama", batches.without_targets([2]), [], True),
    "Wrong denominator": (
        ManyTerms(),
        terms_batch(list(range(8))) | batches.causal(),
        exact(),
        False,
    ),
}
FAULTS["Stale counts"][1]["labels"][1, 6:] = -100


@slow_on_two_ranks
@pytest.mark.parametrize("name", FAULTS)
def test_each_fault_is_named_and_no_other(on_ranks, name):
    *arguments, foundry = FAULTS[name]
    for message in on_ranks(failure, *arguments, foundry=foundry):
        assert [fault for fault in FAULTS if fault in message] == [name]
        assert ("loss_token_weighting: {}" in message) == (not arguments[2])


@pytest.mark.parametrize(
    ("model", "batch"), [("gpt2", batches.left_padded()), ("bert", batches.masked_lm())]
)
def test_the_rest_of_what_foundry_gets_wrong(model, batch):
    assert ("Padding trained" if model == "gpt2" else "Wrong shift") in failure(
        model, batch, foundry=True
    )


def printed_cure(*args, says, **kwargs):
    """The settings of loss_token_weighting that a failed check prints."""
    with pytest.raises(AssertionError, match="FAIL") as caught:
        check(*args, **kwargs)
    message = str(caught.value)
    for words in says:
        assert words in message
    printed = message[message.index("algorithms:") :]
    return yaml.safe_load(printed)["algorithms"]["loss_token_weighting"]


def test_a_wrongly_declared_shift_is_named_with_its_cure():
    case = models.tensor_loss, batches.labelled_padding()
    cure = printed_cure(
        *case, exact(shift_labels=False), says=["Wrong shift", "shift_labels: true"]
    )
    assert check(*case, [LossTokenWeighting(**cure)]).passed


def test_the_cure_for_nan_works():
    case = "llama", batches.without_targets([2])
    cure = printed_cure(*case, foundry=True, says=["NaN: a microbatch"])
    assert check(*case, [LossTokenWeighting(**cure)], foundry=True).passed


def test_a_term_that_depends_on_the_cut_is_named():
    model = models.build_model("mixtral_router")
    assert not check(model, batches.causal(), exact(skip=True)).cut_dependent
    with tiny.another_router_loss(model.model):
        report = check(model, batches.causal(), exact(skip=True))
    assert "MoE router loss" in report.cut_dependent[0]


class DrawsNoise(models.OwnModel):
    def forward(self, batch):
        return torch.nn.functional.dropout(super().forward(batch), 0.5, self.training)


@pytest.mark.parametrize(
    "model",
    [
        DrawsNoise(models.tensor_loss),
        models.wrap(tiny.tiny_transformer("llama", attention_dropout=0.5)),
    ],
    ids=["functional", "attribute"],
)
def test_dropout_is_off_and_the_users_model_is_not_changed(model):
    batch = batches.causal()
    assert assert_microbatch_invariant(model.eval(), batch, algorithms=exact()).passed
    assert not model.training
    first, second = (logits_of(model.train()(batch)) for _ in range(2))
    assert not torch.equal(first, second)


@pytest.mark.parametrize(
    "batch", [batches.without_targets(range(8)), {k: v[:1] for k, v in batches.causal().items()}]
)
def test_a_batch_that_proves_nothing_does_not_pass(batch):
    with pytest.raises(MaskingError, match="proves? nothing"):
        check("llama", batch, exact())


def test_the_tolerance_allows_for_a_large_vocabulary_and_still_sees_a_thousandth():
    model = models.wrap(tiny.tiny_transformer("llama", vocab_size=49152))
    batch = {key: value[2:4] for key, value in batches.causal().items()}
    assert check(model, batch, exact(skip=True), microbatch_sizes=[1]).passed
    message = failure(model, batch, [*exact(), Scales(1.001)], microbatch_sizes=[1])
    assert "1.001 times as long" in message


def test_the_wrong_counting_function_is_named_with_the_right_one():
    options = {"accumulate_train_batch_on_tokens": True}
    model, batch = models.build_model("llama"), batches.causal()
    wrong = DataSpec([], get_num_tokens_in_batch=get_num_tokens_in_batch)
    with pytest.raises(AssertionError, match="(?s)Weighted by input tokens.*get_token_counts"):
        assert_microbatch_invariant(model, batch, data_spec=wrong, **options)
    right = DataSpec([], get_num_tokens_in_batch=get_token_counts)
    assert assert_microbatch_invariant(model, batch, data_spec=right, **options).passed


def mean_over_rows(model, logits, batch):
    scored = batch["labels"][:, 1:] != -100
    return (models.token_losses(logits, batch).sum(1) / scored.sum(1)).mean()


def test_an_undeclared_mean_over_rows_is_not_taken_for_one_over_targets():
    batch = batches.causal()
    assert check(mean_over_rows, batch).passed
    assert check(mean_over_rows, batch, exact(terms={"loss": "sequences"})).passed
    assert "FAIL" in failure(mean_over_rows, batch, exact())
