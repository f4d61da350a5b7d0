"""`check` does not pass what it has not tested."""

import random

import pytest
import torch
import torch.nn.functional as F
from composer.models import HuggingFaceModel

from composer_masking import MaskingError
from composer_masking.audit.check import revealing_rows
from composer_masking.masks import MaskRule
from tests.data.support import write_jsonl
from tests.hosts.composer.check.test_checker import check, failure
from tests.hosts.composer.support import models
from tests.hosts.composer.support.training import exact
from tests.support import batches, tiny
from tests.support.commands import report, run

BY_ROWS = ["algorithms=null", "accumulate_train_batch_on_tokens=false"]


class SummedZLossInTraining(HuggingFaceModel):
    def loss(self, outputs, batch):
        z_loss = 0.01 * outputs.logits.logsumexp(-1).square().sum()
        return outputs.loss + z_loss if self.training else outputs.loss


@pytest.mark.parametrize("model_type", ["llama", "opt"])
def test_a_loss_that_only_training_has_is_checked(model_type):
    """OPT draws a number for each layer, even where it can drop none."""
    model = SummedZLossInTraining(tiny.tiny_transformer(model_type))
    assert "FAIL" in failure(model, batches.causal(), exact())


def test_a_right_model_that_draws_numbers_passes(on_ranks):
    assert all(each.passed for each in on_ranks(check, "opt", batches.causal(), exact(True)))


NOISES = {
    "dropout": lambda values: F.dropout(values, 0.3),
    "fused dropout": lambda values: torch.native_dropout(values, 0.3, True)[0],
    "uniform": lambda values: values + torch.empty_like(values).uniform_(-1, 2) * values,
    "normal": lambda values: values * torch.randn_like(values),
    "normal with means": lambda values: values * torch.normal(torch.ones(values.shape), 2.0),
    "a mask": lambda values: values * torch.bernoulli(torch.full_like(values, 0.4)),
    "integers": lambda values: values * torch.randint(1, 4, values.shape),
    "gumbel": lambda values: values + F.gumbel_softmax(values),
    "python": lambda values: values * random.random(),
    "one permutation": lambda values: values[..., torch.randperm(values.shape[-1])],
}


class Noisy(models.OwnModel):
    def __init__(self, noise, has_a_sum=False):
        super().__init__(models.tensor_loss)
        self.noise, self.has_a_sum = noise, has_a_sum

    def forward(self, batch):
        logits = super().forward(batch)
        return self.noise(logits) if self.training else logits

    def loss(self, outputs, batch):
        is_added = self.has_a_sum and self.training
        return super().loss(outputs, batch) + is_added * 1e-2 * outputs.square().sum()


@pytest.mark.parametrize("name", NOISES)
def test_randomness_is_held_fixed_in_training_mode(name):
    found = check(Noisy(NOISES[name]), batches.causal(), exact())
    assert found.passed and "each draw was held at one value" in found.notes[0]
    with pytest.raises((AssertionError, MaskingError), match="FAIL|no verdict"):
        check(Noisy(NOISES[name], has_a_sum=True), batches.causal(), exact())


def test_randomness_that_cannot_be_held_fixed_gives_no_verdict():
    model = Noisy(lambda values: values + values[torch.randperm(len(values))])
    with pytest.raises(MaskingError, match="no verdict.*randperm"):
        check(model, batches.causal(), exact())


class Normalises(Noisy):
    def __init__(self, has_a_sum):
        super().__init__(self.normalise, has_a_sum)
        self.norm = torch.nn.BatchNorm1d(batches.WIDTH)

    def normalise(self, values):
        return self.norm(values)


def test_only_the_layers_of_batch_normalisation_leave_training_mode():
    assert (
        "batch normalisation"
        in check(Normalises(False), batches.causal(), exact()).cut_dependent[0]
    )
    assert "FAIL" in failure(Normalises(True), batches.causal(), exact())


def with_answers(folder, answers):
    rows = [{"prompt": f"Row {row}?", "response": answer} for row, answer in enumerate(answers)]
    path = write_jsonl(folder / "rows.jsonl", rows)
    return [f"variables.data={path}", "train_loader.dataset.shuffle=false"]


def test_rows_that_can_show_a_fault_are_looked_for(tiny_hub, tmp_path):
    data = with_answers(tmp_path, ["a"] * 42 + ["a long answer"] + ["a"] * 21)
    found = report("check", tiny_hub, "quickstart", *data, *BY_ROWS, status=1)
    assert [each["step"] for each in found["comparisons"] if not each["passed"]][0] == 3
    assert [cause["kind"] for cause in found["causes"]] == ["weighted_by_rows"]
    found = report("check", tiny_hub, "quickstart", *data)
    assert "step 3 is the first batch of rows with unequal numbers of targets" in found["notes"]


@pytest.mark.parametrize(
    ("batch", "trait"),
    [
        (batches.without_targets([2]), "no targets"),
        (batches.with_loss_mask(batches.causal()), "unequal weights"),
        (batches.labelled_padding(), "labels that are no targets"),
        (batches.left_padded(), "padding on the left"),
        (batches.packed(), "several documents"),
    ],
)
def test_the_search_stops_once_at_each_kind_of_row(batch, trait):
    plain = batches.causal()
    seen = revealing_rows.traits_of(plain, MaskRule(), None)
    ((found, traits),) = revealing_rows.search([plain, batch, batch], seen, MaskRule(), None)
    assert found is batch and trait in traits


@pytest.mark.slow
def test_rows_that_are_all_alike_pass_only_what_does_not_rely_on_that(tiny_hub, tmp_path):
    data = with_answers(tmp_path, ["abc"] * 32)
    result = run("check", tiny_hub, "quickstart", *data, *BY_ROWS)
    assert result.exit_code == 2 and "no verdict" in result.output and "PASS" not in result.output
    for counting_targets in ([], ["algorithms=null"]):
        found = report("check", tiny_hub, "quickstart", *data, *counting_targets)
        assert "step 3 is step 1 with some of its targets hidden" in found["notes"]


def no_verdict(*arguments):
    with pytest.raises(MaskingError, match="no verdict"):
        check(*arguments)
    return True


def test_a_batch_of_equal_rows_does_not_pass_a_weighting_by_rows(on_ranks):
    assert all(on_ranks(no_verdict, "llama", batches.dense()))
    assert all(each.passed for each in on_ranks(check, "llama", batches.dense(), exact(True)))


def test_sizes_whose_microbatches_happen_to_be_alike_are_not_enough():
    batch = batches.dense()
    batch["labels"][::2, 8:] = -100
    assert "Weighted by rows" in failure("llama", batch, microbatch_sizes=[2, 4])


def test_rope_that_depends_on_the_width_is_named():
    rope = {"rope_scaling": {"rope_type": "dynamic", "factor": 4.0}, "max_position_embeddings": 8}
    found = check(models.wrap(tiny.tiny_transformer("llama", **rope)), batches.causal(), exact())
    assert "RoPE of type 'dynamic'" in found.cut_dependent[0]
