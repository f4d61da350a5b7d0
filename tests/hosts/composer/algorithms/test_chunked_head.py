"""chunk_logits: how large the logits get, how often they are computed, and who can read them."""

import pytest
import torch
from composer import Callback
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from composer_masking import Distillation, SkipMaskedTokens
from composer_masking.heads import products
from tests.hosts.composer.support import models
from tests.hosts.composer.support.objectives import distillation_reference
from tests.hosts.composer.support.training import evaluator, exact, train
from tests.support import batches, tiny
from tests.support.reference import language_model_reference, list_targets, relative_error
from tests.support.runs import TOLERANCE, assert_exact
from tests.support.tiny import VOCAB

BATCH = batches.with_loss_mask(batches.shared_prefixes())


class WatchLogits(TorchDispatchMode, Callback):
    """From the first batch on, sees each tensor that ends in the vocabulary and is no weight."""

    def __init__(self, vocabulary, features):
        super().__init__()
        self.vocabulary, self.features = vocabulary, features
        self.most_bytes = self.products = 0

    def batch_start(self, state, logger):
        self.__enter__()

    def fit_end(self, state, logger):
        self.__exit__(None, None, None)

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        for each in filter(torch.is_tensor, tree_leaves(result)):
            is_weight = each.shape[:-1] == (self.features,) and not each.is_contiguous()
            if each.shape[-1:] == (self.vocabulary,) and not is_weight:
                self.most_bytes = max(self.most_bytes, each.nbytes)
                self.products += len(each) * (operator._opname in ("mm", "addmm"))
        return result


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(products, "CHUNK_BYTES", 6 * 4 * VOCAB)
    return products.CHUNK_BYTES


@pytest.mark.parametrize(
    ("name", "batch", "kind"),
    [
        *((name, BATCH, "causal") for name in ("llama", "gemma2", "phi", "opt", "mpt_untied")),
        ("llama", batches.dense(), "causal"),
        ("bart", batches.seq2seq(), "seq2seq"),
        ("t5", batches.seq2seq(), "seq2seq"),
        ("bert", batches.masked_lm(), "masked"),
    ],
)
def test_each_logit_is_computed_once_and_in_a_small_tensor(small_chunks, name, batch, kind):
    watch = WatchLogits(VOCAB, 16)
    run = train(name, batch, exact(skip=True), callbacks=[watch], reads_logits=False)
    assert_exact([run], language_model_reference(models.build_model(name), batch, kind))
    assert 0 < watch.most_bytes <= small_chunks
    targets = list_targets(batch, kind)
    if name in tiny.RUNS_FLAT and batch is BATCH:  # Examples share the targets of a prefix.
        targets = {tuple(batch["input_ids"][row, : end + 1].tolist()) for row, end, *_ in targets}
    assert watch.products == len(targets)


def test_distillation_is_chunked_too(small_chunks):
    watch, teacher = WatchLogits(VOCAB, 16), tiny.tiny_transformer("gpt2")
    algorithms = [Distillation(teacher), *exact(skip=True)]
    run = train("llama", BATCH, algorithms, callbacks=[watch], reads_logits=False)
    assert_exact([run], distillation_reference("llama", teacher, BATCH, temperature=1, alpha=0.5))
    assert 0 < watch.most_bytes <= small_chunks


def test_evaluation_is_chunked_too(small_chunks):
    watch, options = WatchLogits(VOCAB, 16), {"eval_dataloader": evaluator(batches.dense())}
    run = train("llama", BATCH, exact(skip=True), callbacks=[watch], reads_logits=False, **options)
    expected = language_model_reference(models.build_model("llama"), batches.dense()).losses[
        "total"
    ]
    assert run.last("metrics/eval/LanguageCrossEntropy") == pytest.approx(expected, rel=TOLERANCE)
    assert 0 < watch.most_bytes <= small_chunks


@pytest.mark.slow
def test_no_logits_exceed_256_mib_with_a_large_vocabulary():
    model = models.wrap(tiny.tiny_transformer("llama", vocab_size=400_000))
    watches = [WatchLogits(400_000, 16) for _ in range(2)]
    for watch, skip in zip(watches, (True, False), strict=True):
        options = {"callbacks": [watch], "reads_logits": False, "microbatch_size": 8}
        train(model, batches.dense(), exact(skip), **options)
    assert 0 < watches[0].most_bytes <= 256 * 2**20 < watches[1].most_bytes


def test_a_head_with_lora_over_many_chunks(small_chunks):
    run = train("lora_head", BATCH, exact(skip=True))
    assert_exact([run], language_model_reference(models.build_model("lora_head"), BATCH))
    assert not run.warned("is off")


class KeepsLogits(Callback):
    def __init__(self):
        self.logits = []

    def after_loss(self, state, logger):
        self.keys = list(state.outputs)
        assert (
            state.outputs["logits"]
            is state.outputs.logits
            is state.outputs[self.keys.index("logits")]
        )

    def batch_end(self, state, logger):
        self.logits.append(state.outputs.logits.detach())


@pytest.mark.parametrize("batch", [BATCH, batches.dense()], ids=["ragged", "dense"])
@pytest.mark.parametrize("name", ["gemma2", "mpt_untied"])
def test_a_callback_gets_the_logits_that_it_gets_without_chunks(small_chunks, name, batch):
    chunked, whole = KeepsLogits(), KeepsLogits()
    for reader in (chunked, whole):
        algorithms = [SkipMaskedTokens(chunk_logits=reader is chunked)]
        run = train(name, batch, algorithms, callbacks=[reader], lr=1.0)
        assert not run.warned("is off")
    assert chunked.keys == whole.keys
    assert chunked.logits[0].shape == whole.logits[0].shape
    assert relative_error(chunked.logits[0], whole.logits[0]) <= TOLERANCE


class Replaces(Callback):
    def after_forward(self, state, logger):
        state.outputs.logits = 2 * state.outputs.logits


class AddsATerm(Callback):
    def after_loss(self, state, logger):
        state.loss = state.loss + state.outputs.logits[0, :-1].square().mean()


class HooksTheHead(Callback):
    def batch_start(self, state, logger):
        state.model.model.lm_head.register_forward_hook(lambda *call: 2 * call[2])


@pytest.mark.parametrize("callback", [Replaces, AddsATerm, HooksTheHead])
def test_a_callback_that_trains_through_the_logits_turns_chunks_off(small_chunks, callback):
    chunked, whole = (
        train("mpt_untied", batches.causal(), [each], callbacks=[callback()])
        for each in (SkipMaskedTokens(), SkipMaskedTokens(chunk_logits=False))
    )
    plain = language_model_reference(models.build_model("mpt_untied"), batches.causal())
    assert relative_error(chunked.gradients[-1], whole.gradients[-1]) <= TOLERANCE
    assert relative_error(chunked.gradients[-1], plain.gradient) > 0.01
    assert chunked.warned("chunk_logits is off") == 1
