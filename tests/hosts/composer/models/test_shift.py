"""A Hugging Face model's shift is pinned by a test, or measured in the run."""

import copy

import pytest
import torch
import transformers
from composer.models import HuggingFaceModel

from composer_masking import MaskingError
from composer_masking.hosts.composer.drivers import driver_for
from composer_masking.testing import assert_microbatch_invariant
from tests.hosts.composer.support import models
from tests.hosts.composer.support.shims import fsdp_config, fsdp_on_cpu
from tests.hosts.composer.support.training import evaluator, exact, train
from tests.support import batches, reference, tiny, zoo
from tests.support.runs import assert_exact, assert_refused


def test_the_pinned_classes_have_the_loss_that_their_records_say():
    compared = map(models.build_model, tiny.TYPES)
    drivers = [*map(driver_for, compared), driver_for(tiny.tiny_transformer("mpt"))]
    row = {key: value[:1] for key, value in batches.dense().items()}
    for driver in drivers:
        assert driver.is_cross_entropy
        if driver.name != "MPTForCausalLM":  # Its wrapper computes the loss.
            assert driver.measure(row).shift == driver.family.shifts


class LooksLikeAForCausalLM(transformers.BertForMaskedLM):
    pass


class Nameless(transformers.LlamaForCausalLM):
    pass


def renamed(cls, model_type):
    transformer = tiny.tiny_transformer(model_type)
    transformer.__class__ = cls
    return HuggingFaceModel(transformer)


@pytest.mark.parametrize(
    ("cls", "model_type", "kind"),
    [(LooksLikeAForCausalLM, "bert", "masked"), (Nameless, "llama", "causal")],
)
def test_a_class_name_decides_nothing(on_ranks, cls, model_type, kind):
    model, batch = renamed(cls, model_type), batches.with_loss_mask(batches.labelled_padding())
    expected = reference.language_model_reference(model, batch, kind)
    assert_exact(on_ranks(train, model, batch, exact(skip=True)), expected)
    counted = train(model, batch).last("tokens/step/loss_generating")
    assert counted == len(reference.list_targets(batch, kind))
    wrong = exact(shift_labels=kind == "masked")
    assert_refused([train(model, batch, wrong, catch=MaskingError)], "leave shift_labels out")


def train_sharded(version, model, batch):
    with fsdp_on_cpu(version):
        options = {"eval_dataloader": evaluator(batch), "parallelism_config": fsdp_config()}
        return train(model, batch, exact(), **options)


@pytest.mark.parametrize("version", [1, 2])
def test_a_sharded_model_is_measured_too(two_ranks, version):
    batch = batches.labelled_padding()
    expected = reference.language_model_reference(models.build_model("persimmon"), batch)
    assert_exact(two_ranks.run(train_sharded, version, "persimmon", batch), expected)


def test_measuring_leaves_the_random_state_alone():
    pinned = HuggingFaceModel(tiny.tiny_transformer("llama", attention_dropout=0.5))
    measured = copy.deepcopy(pinned)
    measured.model.__class__ = Nameless
    runs = [train(model, batches.causal(), exact()) for model in (pinned, measured)]
    assert torch.equal(runs[0].gradients[0], runs[1].gradients[0])


@pytest.mark.parametrize("skip", [False, True])
def test_a_token_classifier_on_t5s_encoder(skip):
    model = HuggingFaceModel(zoo.tiny_model("TokenClassification", "t5"))
    batch = batches.labelled_padding()
    expected = reference.language_model_reference(model, batch, "masked")
    assert_exact([train(model, batch, exact(skip))], expected)
    report = assert_microbatch_invariant(model, batch, algorithms=exact(skip), microbatch_sizes=[3])
    assert report.targets == [111]


@pytest.mark.parametrize("shift_labels", [None, True])
def test_a_loss_that_shifts_twice_is_refused(on_ranks, shift_labels):
    model = HuggingFaceModel(zoo.tiny_model("CausalLM", "moshi"))
    algorithms = exact(shift_labels=shift_labels)
    runs = on_ranks(train, model, batches.causal(), algorithms, catch=MaskingError)
    assert_refused(runs, "MoshiForCausalLM shifts its labels further")


class KeepsItsRouterLossApart(transformers.MixtralForCausalLM):
    def forward(self, input_ids, attention_mask=None, labels=None):
        outputs = super().forward(input_ids, attention_mask)
        return {**outputs, "loss": self.loss_function(outputs.logits, labels, tiny.VOCAB)}


def test_a_router_loss_is_taken_out_only_if_it_was_added():
    transformer = models.build_model("mixtral_router").model
    transformer.__class__ = KeepsItsRouterLossApart
    model, batch = HuggingFaceModel(transformer), batches.causal()
    run = train(model, batch, exact())
    assert_exact([run], reference.language_model_reference(model, batch))
    assert "loss/train/router" not in run.logs
    olmoe = HuggingFaceModel(zoo.tiny_model("CausalLM", "olmoe", output_router_logits=True))
    run = train(olmoe, batch, exact())
    right = reference.language_model_reference(olmoe, batch).losses["total"]
    assert run.last("loss/train/cross_entropy") == pytest.approx(right, rel=1e-5)


# These cannot be built or run tiny from a default config, or their loss is not the cross-entropy
# of their logits, so that there is no reference. BART, mBART and MVP are covered as seq2seq models.
NOT_COMPARED = {
    "CausalLM": "emu3 gemma3 git jetmoe llama4 mllama moshi musicgen musicgen_melody "
    "phi4_multimodal prophetnet qdqbert recurrent_gemma reformer speech_to_text_2 transfo-xl "
    "xlm-prophetnet zamba zamba2",
    "Seq2SeqLM": "encoder-decoder gptsan-japanese prophetnet qwen2_audio switch_transformers "
    "xlm-prophetnet",
    "MaskedLM": "bart mbart mra mvp perceiver qdqbert reformer wav2vec2",
    "TokenClassification": "bros layoutlmv2 layoutlmv3 lilt mra qdqbert",
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "model_type"),
    [
        (kind, model_type)
        for kind, names in zoo.KINDS.items()
        for model_type in names
        if model_type not in NOT_COMPARED[kind].split()
    ],
)
def test_every_class_is_exact(kind, model_type):
    model = HuggingFaceModel(zoo.tiny_model(kind, model_type))
    scoring = zoo.scoring_of(model, kind)
    assert scoring is not None
    for batch in zoo.batches_for(kind):
        expected = reference.language_model_reference(model, batch, scoring)
        assert_exact([train(model, batch, exact(skip=True))], expected)
