import pytest
import torch

from composer_masking import KTOModel, KTOReference, MaskingError, collate_completions
from tests.support.objectives import COMPLETIONS, PROMPTS, kto_reference, pad_on_the_left
from tests.support.runs import assert_exact, assert_refused
from tests.support.tiny import tiny_transformer
from tests.support.training import exact, train

MIXES = {
    "one_kind_per_rank": [True] * 4 + [False] * 4,
    "unbalanced": [False] * 6 + [True, False],
    "none_desirable": [False] * 8,
}


def make_case(model_type, desirable):
    model = KTOModel(tiny_transformer(model_type), undesirable_weight=1.5)
    # A more peaked reference finds random text less likely, so the baseline is above 0.
    frozen = tiny_transformer(model_type, seed=1)
    frozen.get_output_embeddings().weight.data *= 2
    pairs = PROMPTS[: len(desirable)], COMPLETIONS[: len(desirable)]
    batch = collate_completions(*pairs, is_encoder_decoder=model_type == "t5")
    batch["desirable"] = torch.tensor(desirable)
    return model, frozen, batch, kto_reference(model, frozen, *pairs, desirable)


@pytest.mark.parametrize(
    ("model_type", "mix", "skip"),
    [
        ("gpt2", "one_kind_per_rank", True),
        ("gpt2", "unbalanced", False),
        ("gpt2", "none_desirable", True),
        ("t5", "unbalanced", True),
    ],
)
def test_exact(alone_and_on_two_ranks, model_type, mix, skip):
    model, frozen, batch, (expected, baseline, rewards) = make_case(model_type, MIXES[mix])
    batch = pad_on_the_left(batch) if mix == "none_desirable" else batch
    algorithms = [KTOReference(frozen), *exact(skip)]
    runs = alone_and_on_two_ranks(train, model, batch, algorithms)
    assert_exact(runs, expected)
    assert baseline > 0
    assert runs[0].last("kto/kl_baseline") == pytest.approx(baseline, rel=1e-5)
    for kind, name in [(True, "desirable"), (False, "undesirable")]:
        chosen = [reward for reward, each in zip(rewards, MIXES[mix], strict=True) if each == kind]
        logged = runs[0].logs.get(f"metrics/train/reward/{name}", [])[:1]
        assert logged == pytest.approx([sum(chosen) / len(chosen)] if chosen else [], rel=1e-4)


@pytest.mark.parametrize(("num_rows", "cut"), [(3, 1), (3, 2), (4, 2)])
def test_the_baseline_pairs_no_row_with_itself(on_ranks, num_rows, cut):
    model, frozen, batch, (expected, baseline, _) = make_case("gpt2", [True] * num_rows)
    runs = on_ranks(
        train, model, batch, [*exact(), KTOReference(frozen)], cut=cut, microbatch_size=2
    )
    assert_exact(runs, expected)
    assert runs[0].last("kto/kl_baseline") == pytest.approx(baseline, rel=1e-5)


def test_a_rank_without_targets_is_left_out_of_the_pairs(two_ranks):
    model, frozen, batch, _ = make_case("gpt2", MIXES["unbalanced"])
    batch["labels"][4:] = -100
    *_, (expected, _, _) = make_case("gpt2", MIXES["unbalanced"][:4])
    assert_exact(two_ranks.run(train, model, batch, [KTOReference(frozen), *exact(True)]), expected)


def test_a_lone_row_has_a_baseline_of_zero():
    model, frozen, batch, (expected, _, _) = make_case("gpt2", [True])
    assert_exact([train(model, batch, [KTOReference(frozen), *exact()])], expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"desirable": torch.tensor([1] * 7 + [-1])}, "give one boolean per row"),
        ({"sequence_id": torch.arange(26).repeat(8, 1) // 4}, "do not pack"),
    ],
)
def test_bad_rows_are_refused(on_ranks, change, message):
    model, frozen, batch, _ = make_case("gpt2", MIXES["unbalanced"])
    algorithms = [KTOReference(frozen), *exact()]
    assert_refused(on_ranks(train, model, batch | change, algorithms, catch=MaskingError), message)
