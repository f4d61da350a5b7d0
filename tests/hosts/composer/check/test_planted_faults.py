"""The checker is a second opinion: a fault in any part of the trainer makes it fail."""

from dataclasses import replace

import pytest
import torch
from typer.testing import CliRunner

from composer_masking import Distillation, SkipMaskedTokens, loss, reductions
from composer_masking.attention import cache
from composer_masking.attention.tree import TreeAttention
from composer_masking.cli import app
from composer_masking.config import OBJECTIVES
from composer_masking.engine import distillation
from composer_masking.engine.model_pass import ModelPass
from composer_masking.engine.parity import ParityCheck
from composer_masking.engine.planner import Planner
from composer_masking.engine.router import RouterLoss
from composer_masking.heads import products
from composer_masking.heads.base import Predictions
from composer_masking.heads.sparse import SparseHead
from composer_masking.hosts.composer import inference, model_loss, reweighting
from composer_masking.hosts.composer.fit import Fit
from composer_masking.loss import Term
from composer_masking.models import facts, positionwise
from composer_masking.models.measured_loss import MeasuredLoss
from composer_masking.objectives.dpo import DPO
from composer_masking.objectives.grpo import GRPO
from composer_masking.objectives.kto import KTO
from composer_masking.objectives.ppo import PPO
from composer_masking.plan import examples, flat, layout, trimmed
from composer_masking.plan.deduplicated import Deduplicated
from composer_masking.plan.examples import LabelMasker
from composer_masking.plan.plan import Plan, RankStats
from composer_masking.testing import assert_microbatch_invariant
from tests.hosts.composer.algorithms.test_own_loss import over_sequences, per_row, smoothed
from tests.hosts.composer.support import models
from tests.hosts.composer.support.training import exact, train
from tests.hosts.composer.tuning.support import config
from tests.support import batches, tiny
from tests.support.cases import WEIGHTED
from tests.support.commands import example, report
from tests.support.marks import quick_only
from tests.support.reference import language_model_reference
from tests.support.runs import assert_exact


def changing(owner, name, change):
    """Pass what a function returns through ``change``."""
    original = getattr(owner, name)
    return owner, name, lambda *args, **kwargs: change(original(*args, **kwargs))


def without_the_last(groups):
    return [*groups[:-1], groups[-1][:-1]]


def reversed_labels(batch):
    return {**batch, "labels": batch["labels"].flip(1).roll(1, 1)}


def one_token_short(spans):
    return [(range(span.start, max(span.stop - 8, 1)),) for (span,) in spans]


def one_target_late(logits_of):
    return lambda span: logits_of(span).roll(1, 0)


def with_teacher():
    return [Distillation(tiny.tiny_transformer("gpt2"), temperature=2.0), *exact(True)]


PADDED, SEQUENCE_MEAN = batches.labelled_padding(), exact(reduction="sequence_mean")
TRIMS = [SkipMaskedTokens(remove_padding=False, chunk_logits=False)]
# The model, the batch, the algorithms, and then the owner, the name and the faulty replacement.
FAULTS = {
    "driver: a pinned shift": (
        *("llama", PADDED, exact()),
        (facts.ModelFacts, "pinned_shift", False),
    ),
    "driver: a measured shift": (
        *("persimmon", PADDED, exact()),
        (Planner, "_measure", lambda *_: MeasuredLoss(shift=0)),
    ),
    "driver: the decoder's inputs": (
        *("t5", batches.seq2seq(decoder_keys=False), exact()),
        changing(facts.ModelFacts, "decoder_inputs", lambda inputs: inputs.flip(1)),
    ),
    "labelling: the mask is not written": (
        *("llama", PADDED, exact()),
        (LabelMasker, "_hide", lambda self, labels, *_: labels),
    ),
    "example: its span": (
        *("llama", WEIGHTED, TRIMS),
        changing(examples, "_needed_spans", one_token_short),
    ),
    "example: a reduction's weights": (
        *("llama", WEIGHTED, SEQUENCE_MEAN),
        (examples, "safe_divide", lambda weights, _: weights),
    ),
    "layout: a row is lost": (
        *("llama", WEIGHTED, TRIMS),
        changing(trimmed.Trimmed, "cut", without_the_last),
    ),
    "flat layout: a row is lost": (
        *("llama", WEIGHTED, exact(True)),
        changing(flat.Flat, "paths", lambda paths: paths[:-1]),
    ),
    "flat layout: a prefix is shared too far": (
        *("llama", batches.shared_prefixes(), exact(True)),
        changing(layout, "_common_length", lambda length: length + (length == 12)),
    ),
    "attention: its window": (
        *("llama", batches.shared_prefixes(), exact(True)),
        changing(TreeAttention, "_rule", lambda rule: replace(rule, window=12)),
    ),
    "kept keys: their gradient is lost": (
        *("llama", batches.causal(), exact(True)),
        (cache._Stack, "exchange", lambda self, gradient, past: gradient[past:]),
    ),
    "kept keys: a prefix without targets is silenced": (
        *("llama", batches.causal(), exact(True)),
        (loss, "silent_zero", lambda dead, live, real=loss.silent_zero: real(dead, live[:-1])),
        (cache.KeyCache, "failure", lambda _: None),
    ),
    "documents: they are not isolated": (
        *("llama", batches.packed(), exact(isolate_documents=True)),
        (examples, "unpack", lambda batch, *_: batch),
    ),
    "layout: positions restart": (
        *("gpt2", batches.left_padded(), TRIMS),
        changing(
            trimmed,
            "rows_of",
            lambda rows: ({**rows[0], "position_ids": 0 * rows[0]["labels"]}, rows[1]),
        ),
    ),
    "plan: a denominator": (
        *("llama", WEIGHTED, exact()),
        (Plan, "global_denominator", lambda plan, _: plan.global_counts.targets),
    ),
    "plan: weights taken for equal": (
        *("llama", WEIGHTED, exact()),
        changing(RankStats, "of", lambda stats: replace(stats, heaviest_weight=0)),
    ),
    "chunked head: its gradient": (
        *("llama", WEIGHTED, exact(True)),
        changing(products.Gradients, "pairs", lambda pairs: pairs[:1]),
    ),
    "head: its labels": (
        *("llama", batches.causal(), TRIMS),
        changing(SparseHead, "with_labels", reversed_labels),
    ),
    "head: where the weights go": (
        *("llama", WEIGHTED, TRIMS),
        changing(Predictions, "spread", lambda values: values.roll(1, 1)),
    ),
    "router: the experts' counts": (
        *("mixtral_router", batches.causal(), exact(skip=True)),
        changing(RouterLoss, "_over_ranks", lambda counts: counts.roll(1, 1)),
    ),
    "layout: a copy of another position": (
        *("opt", batches.shared_prefixes(), exact(skip=True)),
        changing(Deduplicated, "copies", lambda each: each._replace(firsts=each.firsts.roll(1))),
        (positionwise, "_SAME", 9.0),
    ),
    "term: its scale": (
        *(models.unreduced_loss, WEIGHTED, exact()),
        changing(Term, "part", lambda part: 1.01 * part),
    ),
    "term: an unreduced loss": (
        *(models.unreduced_loss, WEIGHTED, exact()),
        (model_loss, "weighted_sum", lambda values, weights: values[weights != 0].mean()),
    ),
    "term: only the logged value": (
        *(models.tensor_loss, WEIGHTED, exact()),
        (reweighting, "equals_cross_entropy", lambda *_: torch.tensor(False)),
    ),
    "inference: a resemblance is taken for the cross-entropy": (
        *(smoothed, WEIGHTED, exact()),
        (reweighting, "nodes_between", lambda *_: set()),
        (reweighting, "equals_cross_entropy", lambda *_: torch.tensor(True)),
    ),
    "inference: weights are applied twice": (
        *(models.self_weighted_loss, WEIGHTED, exact()),
        (inference.LossInference, "mean_of", lambda *_: inference.EVEN_MEAN),
        (reweighting, "_require_logits_alone", lambda *_: None),
    ),
    "inference: a mean over sequences is missed": (
        *(over_sequences, batches.causal(), exact()),
        (reductions.SequenceMark, "leave_on", lambda *_: None),
    ),
    "inference: a row's loss is taken for a scalar": (
        *(per_row, batches.causal(), exact()),
        (inference.LossInference, "is_per_row", lambda self, name, value, _: len(value) > 1),
    ),
    "objective: its arithmetic": (
        *("llama", WEIGHTED, with_teacher()),
        changing(distillation, "distillation_loss", lambda losses: losses / 4),
    ),
    "frozen model: its positions": (
        *("llama", WEIGHTED, with_teacher()),
        changing(ModelPass, "scored_logits", one_target_late),
    ),
    "trainer: Composer's own factor": (
        *("llama", batches.causal(), exact()),
        (
            Fit,
            "_count_tokens",
            lambda fit, batch, token_type="total": int(batch["input_ids"].sum()),
        ),
    ),
}
PASSED = set()


@pytest.mark.parametrize("name", FAULTS)
def test_the_checker_passes_without_the_fault_and_fails_with_it(monkeypatch, name):
    model, batch, algorithms, *patches = FAULTS[name]
    options = {"algorithms": algorithms, "microbatch_sizes": [1 if model is per_row else 3]}
    if (case := repr((model, id(batch), algorithms))) not in PASSED:  # Many faults share one.
        assert assert_microbatch_invariant(models.build_model(model), batch, **options).passed
        PASSED.add(case)
    for patch in (*patches, (ParityCheck, "failure", lambda *_, **__: None)):
        monkeypatch.setattr(*patch)
    with pytest.raises(AssertionError, match="FAIL"):
        assert_microbatch_invariant(models.build_model(model), batch, **options)


def test_only_the_replay_that_cuts_inside_examples_shows_a_lost_gradient(tiny_hub, monkeypatch):
    monkeypatch.setattr(*FAULTS["kept keys: their gradient is lost"][3])
    monkeypatch.setattr(ParityCheck, "failure", lambda *_, **__: None)
    monkeypatch.setattr(cache.KeyCache, "failure", lambda _: None)
    found = report("check", tiny_hub, "quickstart", "--steps", 1, "max_seq_len=512", status=1)
    verdicts = {(each["max_positions"] is None, each["passed"]) for each in found["comparisons"]}
    assert verdicts == {(True, True), (False, False)}
    assert [cause["kind"] for cause in found["causes"]] == ["kept_keys"]


@pytest.mark.parametrize(
    "name", ["layout: positions restart", "chunked head: its gradient", "head: its labels"]
)
def test_the_start_up_check_turns_a_faulty_stage_off(monkeypatch, name):
    model, batch, algorithms, patch = FAULTS[name]
    monkeypatch.setattr(*patch)
    run = train(model, batch, algorithms)
    assert_exact([run], language_model_reference(models.build_model(model), batch))
    assert run.warned("is off, because on a tiny input its gradient was")


TUNING_FAULTS = {
    "dpo": changing(DPO, "example_losses", lambda losses: 1.01 * losses),
    "kto": changing(KTO, "baseline", lambda baseline: baseline + 0.5),
    "grpo": changing(GRPO, "assess", lambda found: {"advantages": found["advantages"].flip(0)}),
    "ppo": changing(PPO, "assess", lambda found: {**found, "returns": 1.1 * found["returns"]}),
}


@pytest.mark.parametrize("name", quick_only(TUNING_FAULTS, ["dpo"]))
def test_a_fault_in_an_objective_from_yaml(tiny_hub, tmp_path, monkeypatch, name):
    _, *settings = config(tiny_hub, tmp_path, name)
    assert report("check", tiny_hub, name, *settings)["passed"]
    monkeypatch.setattr(*TUNING_FAULTS[name])
    assert not report("check", tiny_hub, name, *settings, status=1)["passed"]


def test_an_objective_without_a_second_opinion_gets_no_verdict(tiny_hub, tmp_path, monkeypatch):
    key = "algorithms.preference_tuning"
    monkeypatch.setitem(OBJECTIVES, "new", OBJECTIVES["dpo"])
    _, *settings = config(tiny_hub, tmp_path, "dpo")
    arguments = example(
        tiny_hub, "dpo", *settings, f"{key}.objective=new", f"{key}.label_smoothing=null"
    )
    monkeypatch.setattr(DPO, "example_losses", lambda self, answers, batch: answers.log_ratios)
    result = CliRunner().invoke(app, ["check", *arguments])
    assert result.exit_code == 2 and "no second opinion on the objective 'new'" in result.output
