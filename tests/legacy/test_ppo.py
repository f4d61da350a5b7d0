import copy

import pytest
import torch

from composer_masking import PPOModel, PPORollouts
from tests.support.objectives import COMPLETIONS, PROMPTS, pad_on_the_left, ppo_reference
from tests.support.runs import assert_exact, flatten, rank_rows
from tests.support.tiny import tiny_transformer
from tests.support.training import exact, make_trainer, train


def make_model(model_type):
    model = PPOModel(tiny_transformer(model_type))
    torch.nn.init.normal_(model.value_head.weight, std=0.1)
    return model


def make_rollouts(model, **options):
    frozen = tiny_transformer(model.language_model.config.model_type, seed=1)
    return PPORollouts(model, frozen, [PROMPTS], lambda _, tokens: tokens[-1] / 10, **options)


def stale_batch(model):
    """Samples from a slightly older policy, so that some ratios and values are clipped."""
    older = copy.deepcopy(model)
    for parameter in older.parameters():
        parameter.data *= 0.9
    return make_rollouts(older).build_batch(PROMPTS, COMPLETIONS)


@pytest.mark.parametrize(
    ("model_type", "side", "reduction", "skip"),
    [
        ("gpt2", "right", "token_mean", False),
        ("gpt2", "left", "sequence_mean", True),
        ("t5", "right", "sequence_mean", False),
        ("t5", "left", "token_mean", True),
    ],
)
def test_exact(alone_and_on_two_ranks, model_type, side, reduction, skip):
    model = make_model(model_type)
    batch = stale_batch(model)
    expected = ppo_reference(model, PROMPTS, COMPLETIONS, batch, reduction)
    batch = pad_on_the_left(batch) if side == "left" else batch
    algorithms = exact(skip, reduction=reduction)
    runs = alone_and_on_two_ranks(train, model, batch, algorithms)
    assert_exact(runs, expected)
    assert runs[0].last("metrics/train/score") == pytest.approx(batch["score"].mean().item())
    assert not runs[0].warned("trim_padding is off")


def build_this_ranks_batch(model, forward_batch_size):
    rows = rank_rows({"input_ids": PROMPTS, "completions": COMPLETIONS})
    batch = make_rollouts(model, forward_batch_size=forward_batch_size).build_batch(*rows.values())
    keys = ("old_logprobs", "old_values", "advantages", "returns")
    return torch.stack([batch[key][batch["labels"] != -100] for key in keys], dim=1)


@pytest.mark.parametrize("model_type", ["gpt2", "t5"])
def test_rollouts_depend_on_neither_the_forward_batch_nor_the_ranks(on_ranks, model_type):
    model = make_model(model_type)
    whole = build_this_ranks_batch(model, 8)
    for size in (1, 3):
        torch.testing.assert_close(torch.cat(on_ranks(build_this_ranks_batch, model, size)), whole)


@pytest.mark.parametrize("model_type", ["gpt2", "t5"])
def test_scores_do_not_depend_on_the_side_of_the_padding(model_type):
    model = make_model(model_type)
    right = stale_batch(model)
    left = pad_on_the_left(right)
    for key in ("logprobs", "values"):
        on_the_right, on_the_left = (
            model(each)[key][each["labels"] != -100] for each in (right, left)
        )
        torch.testing.assert_close(on_the_left, on_the_right)


def test_the_score_arrives_at_the_last_token():
    model = PPOModel(tiny_transformer("gpt2"))
    batch = make_rollouts(model, kl_weight=0.0, gamma=0.5, lam=1.0).build_batch([[3]], [[4, 5, 20]])
    assert batch["returns"].tolist() == [[0, 0.5, 1, 2]]


@pytest.mark.parametrize("model_type", ["gpt2", "t5"])
def test_a_completion_ends_with_its_first_eos(model_type):
    torch.manual_seed(0)
    completions = make_rollouts(make_model(model_type), max_new_tokens=30).sample(PROMPTS * 4)
    assert any(len(tokens) < 30 for tokens in completions)
    for tokens in completions:
        assert 1 not in tokens[:-1]
        assert tokens[-1] == 1 or len(tokens) == 30


def fit_on_rollouts(steps, **options):
    """An epoch is three rollouts of two steps. Returns the weights and the prompts sampled from."""
    model, sampled = PPOModel(tiny_transformer("gpt2")), []

    def score(prompt, completion):
        sampled.append(prompt[0])
        return completion[-1] / 10

    prompts = [[[token, 9]] for token in (3, 4, 5)]
    rollouts = PPORollouts(model, tiny_transformer("gpt2"), prompts, score, max_new_tokens=4)
    options.update(algorithms=exact(), lr=0.1, max_duration=f"{steps}ba")
    trainer = make_trainer(model, rollouts, **options)
    trainer.fit()
    trainer.close()
    return flatten(model), sampled


@pytest.mark.parametrize(("done", "to_come"), [(4, [5, 3, 4]), (7, [3, 4]), (8, [4])])
def test_resuming_samples_only_what_is_to_come(tmp_path, done, to_come):
    fit_on_rollouts(done, save_folder=str(tmp_path))
    resumed, sampled = fit_on_rollouts(10, load_path=str(tmp_path / "latest-rank0.pt"))
    assert sampled == to_come
    if done % 2 == 0:
        assert torch.equal(resumed, fit_on_rollouts(10)[0])


def test_a_trainer_that_discards_nothing_gets_every_rollout(tmp_path):
    fit_on_rollouts(4, save_folder=str(tmp_path))
    options = {"load_path": str(tmp_path / "latest-rank0.pt"), "spin_dataloaders": False}
    assert fit_on_rollouts(8, **options)[1] == [3, 4]
