"""Composer and a plain loop give the same results, and the Engine takes llm-foundry's MPT."""

import pytest
import torch

from composer_masking import Engine, MaskingError, SkipMaskedTokens
from tests.engine import test_bounded_memory, test_loops
from tests.hosts.composer.support import models
from tests.hosts.composer.support.cases import CASES, expected_for
from tests.hosts.composer.support.foundry import train_yaml
from tests.hosts.composer.support.training import exact, train
from tests.models.test_families import NO_SKIPPING, expected
from tests.support import batches
from tests.support.cases import WEIGHTED
from tests.support.commands import ROOT
from tests.support.engine import bare, step
from tests.support.reference import relative_error
from tests.support.runs import TOLERANCE, assert_exact


@pytest.mark.parametrize("name", [name for name in CASES if str(CASES[name].model)[:3] == "mpt"])
def test_mpt_is_exact_on_the_engine(name):
    case = CASES[name]
    runs = [
        step(models.build_model(case.model), case.batch, **case.options, **options)
        for options in ({"max_positions": 64}, {"max_positions": 100, **NO_SKIPPING})
    ]
    assert_exact(runs, expected_for(name))
    assert not any(run.warned("is off") for run in runs)


def test_the_engine_refuses_a_composer_model():
    with pytest.raises(MaskingError, match="is a HuggingFaceModel; give a Hugging Face"):
        Engine(models.build_model("llama"))


def test_a_loop_has_the_losses_that_composer_has():
    loader = [batches.with_loss_mask(batches.causal(seed=seed)) for seed in range(4)]
    model, losses = bare("llama"), []
    engine, optimizer = Engine(model), torch.optim.SGD(model.parameters(), lr=0.5)
    for batch in loader:
        losses.append(engine.forward_backward(batch).loss)
        optimizer.step()
        optimizer.zero_grad()
    run = train("llama", loader, exact(skip=True), lr=0.5)
    assert losses == pytest.approx(run.logs["loss/train/total"], rel=TOLERANCE)
    assert losses[1] != pytest.approx(expected("llama", loader[1]).losses["total"], rel=1e-3)


def test_a_router_loss_is_trained_as_under_composer():
    ours = step(models.build_model("mixtral_router"), WEIGHTED, max_positions=2 * batches.WIDTH)
    composers = train("mixtral_router", WEIGHTED, exact(skip=True), microbatch_size=2)
    assert relative_error(ours.gradients[0], composers.gradients[0]) <= TOLERANCE
    assert ours.last("loss/train/total") == pytest.approx(composers.last("loss/train/total"))
    assert ours.last("loss/train/total") > composers.last("loss/train/cross_entropy") + 0.01


def test_the_dpo_loop_has_the_losses_of_preference_tuning(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    losses = test_loops.run(test_loops.DPO, test_loops.PAIRS[:32])
    settings = ["variables.model=HuggingFaceTB/SmolLM2-135M", "max_duration=1ep"]
    settings += ["train_loader.dataset={data_files: rows.jsonl, shuffle: false}"]
    settings += ["optimizer={name: adamw, lr: 0.01, betas: [0.9, 0.999]}", "eval_first=false"]
    settings += ["scheduler={t_warmup: 0ba}", "eval_loader=null"]
    _, logs, _ = train_yaml(str(ROOT / "yamls/dpo.yaml"), *settings)
    assert losses == pytest.approx(logs["loss/train/total"], rel=1e-4)


def under_composer(model, batch, **options):
    return train(models.wrap(model), batch, [SkipMaskedTokens(**options)], reads_logits=False)


def test_a_trained_prefix_needs_one_row_of_logits_for_each_position():
    test_bounded_memory.assert_one_row_of_logits_for_each_position(under_composer)


def test_many_microbatches_in_bf16_are_as_accurate_as_one():
    test_bounded_memory.assert_as_accurate_in_bf16_as_one_microbatch(under_composer)
