"""Divergences, padded vocabularies and a sharded teacher, from a YAML."""

import pytest
import torch

from composer_masking import MaskingError, distillation_loss
from composer_masking.models.vocabulary import compare_vocabularies
from tests.hosts.composer.support import models
from tests.hosts.composer.support.foundry import NO_SKIPPING
from tests.hosts.composer.support.objectives import distillation_reference
from tests.hosts.composer.tuning.support import run
from tests.hosts.composer.tuning.test_exact import EVERY, MAX_POSITIONS
from tests.support import tiny
from tests.support.commands import example
from tests.support.reference import relative_error
from tests.support.runs import TOLERANCE
from tests.support.templates import byte_tokenizer

SLOW = pytest.mark.slow


@pytest.mark.parametrize(
    ("kind", "divergence", "sizes", "fsdp", "skips"),
    [
        ("llama", "reverse_kl", (258, 320), 1, True),
        ("llama", "jensen_shannon", (320, 264), None, False),
        pytest.param("llama", "jensen_shannon", (320, 258), 2, True, marks=SLOW),
        pytest.param("llama", "forward_kl", (258, 320), 1, False, marks=SLOW),
        pytest.param("t5", "reverse_kl", (320, 258), None, True, marks=SLOW),
        pytest.param("t5", "jensen_shannon", (258, 320), 1, True, marks=SLOW),
    ],
)
def test_exact(tiny_hub, tmp_path, two_ranks, kind, divergence, sizes, fsdp, skips):
    assert_exact(tiny_hub, tmp_path, two_ranks, kind, divergence, sizes, fsdp, skips)


@pytest.mark.parametrize("fsdp", [1, pytest.param(2, marks=SLOW)])
def test_a_sharded_teacher_keeps_its_own_keys(tiny_hub, tmp_path, two_ranks, fsdp):
    setting = f"{MAX_POSITIONS}=40"
    assert_exact(
        tiny_hub, tmp_path, two_ranks, "llama", "forward_kl", (258, 258), fsdp, True, setting
    )


@SLOW
@pytest.mark.parametrize(("kind", "ranks", "fsdp", "size", "skips"), EVERY)
@pytest.mark.parametrize("divergence", ["forward_kl", "reverse_kl", "jensen_shannon"])
def test_every_cut(tiny_hub, tmp_path, two_ranks, kind, divergence, ranks, fsdp, size, skips):
    where = two_ranks if ranks == 2 else None
    setting = f"device_train_microbatch_size={size}"
    assert_exact(tiny_hub, tmp_path, where, kind, divergence, (258, 320), fsdp, skips, setting)


def assert_exact(tiny_hub, tmp_path, ranks, kind, divergence, sizes, fsdp, skips, *more):
    student, teacher = (
        tiny.tiny_transformer(kind, vocab_size=size, seed=seed) for seed, size in enumerate(sizes)
    )
    for name, model in {"model": student, "teacher": teacher}.items():
        model.save_pretrained(tmp_path / name)
        byte_tokenizer("<|endoftext|>").save_pretrained(tmp_path / name)
    key, name = "algorithms.distillation", "hf_t5" if kind == "t5" else "hf_causal_lm"
    settings = [f"variables.{each}={tmp_path / each}" for each in ("model", "teacher")]
    settings += [
        f"model.name={name}",
        f"{key}.teacher.name={name}",
        f"{key}.divergence={divergence}",
    ]
    settings += [f"train_loader.dataset.decoder_only_format={kind != 't5'}"]
    settings += ["optimizer.lr=0.0", "max_duration=1ba", *([] if skips else [NO_SKIPPING])]
    arguments = example(tiny_hub, "distillation", *settings, *more)
    result = ranks.run(run, *arguments, fsdp=fsdp)[0] if ranks else run(*arguments)
    keys = {"input_ids", "attention_mask", "labels", "decoder_input_ids"} & {*result.batches[0][0]}
    batch = {key: torch.cat([each[key] for each in result.batches[0]]) for key in keys}
    options = {"temperature": 2, "alpha": 0.5, "divergence": divergence, "num_tokens": 258}
    expected = distillation_reference(models.wrap(student), teacher, batch, **options)
    assert relative_error(result.gradients[0], expected.gradient) <= TOLERANCE
    for name, value in expected.losses.items():
        assert result.logs[f"loss/train/{name}"] == [pytest.approx(value, rel=TOLERANCE)]
    assert result.is_frozen_sharded == bool(fsdp)


def test_only_padding_may_differ():
    tokenizer, larger = byte_tokenizer(None), byte_tokenizer(None)
    larger.add_tokens(["one more"])
    with pytest.raises(MaskingError, match="258 entries but the teacher's has 320"):
        compare_vocabularies([258, 320], [tokenizer, larger], "teacher")
    with pytest.warns(UserWarning, match="tokens were not compared"):
        assert compare_vocabularies([258, 320], [tokenizer, None], "teacher") == 258
    with pytest.raises(MaskingError, match="no tokenizer shows the rest to be padding"):
        compare_vocabularies([258, 50257], [tokenizer, None], "teacher")


@pytest.mark.parametrize("divergence", ["forward_kl", "reverse_kl", "jensen_shannon"])
def test_a_token_that_both_rule_out_changes_nothing(divergence):
    student = torch.tensor([[0.0, 1.0, -torch.inf]], requires_grad=True)
    teacher = torch.tensor([[2.0, 0.0, -torch.inf]])
    loss = distillation_loss(student, teacher, divergence=divergence)
    assert loss == distillation_loss(student[:, :2], teacher[:, :2], divergence=divergence) > 0
    assert torch.autograd.grad(loss, student)[0].isfinite().all()
