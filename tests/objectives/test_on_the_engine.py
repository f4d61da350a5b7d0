"""Each objective runs on a plain Engine, and has the gradient of its formula at any cut."""

import copy

import pytest
import torch
import torch.nn.functional as F

from composer_masking import Engine, collate_completions
from composer_masking.config import PolicyOptions, PreferenceOptions
from composer_masking.objectives.base import Context, build_objective
from tests.support.engine import gradient_of, parallel
from tests.support.ranks import place
from tests.support.reference import relative_error
from tests.support.runs import TOLERANCE
from tests.support.templates import byte_tokenizer
from tests.support.tiny import tiny_transformer

# One pair's answers are far longer than the others', so that balancing moves a pair.
PROMPTS = [[5, 6, 7], [8, 9], [5, 6, 10], [11]]
ANSWERS = [[range(20, 34), range(40, 52)], [[3], [4, 5]], [range(9), range(12)], [[6, 7], [8]]]
# With 8 positions, no microbatch has both answers of the long pairs.
each_cut = pytest.mark.parametrize("max_positions", [None, 8])


def models():
    return [tiny_transformer("llama", vocab_size=258, seed=seed).train() for seed in (0, 1)]


def pairs(rows):
    prompts = [PROMPTS[row] for row in rows for _ in range(2)]
    batch = collate_completions(prompts, [list(each) for row in rows for each in ANSWERS[row]])
    index = torch.arange(len(prompts))
    return {**batch, "group": index // 2, "desirable": index % 2 == 0}


def prompts(rows):
    return collate_completions([PROMPTS[row] for row in rows], [[]] * len(rows))


def reward(completion_ids):
    return [sum(ids) % 7 for ids in completion_ids]


def one_step(options, make_rows, max_positions):
    """Returns the gradient, the result, the logs, and the batch that the objective has made."""
    (model, frozen), (rank, size) = models(), place()
    objective = build_objective(options)
    with parallel(model, "ddp" if size > 1 else None) as whole:
        policy = Engine(whole, max_positions=max_positions)
        reference = Engine(frozen, max_positions=max_positions)
        objective.start(policy.driver)
        objective.begin(Context(policy, reference, byte_tokenizer("<|im_end|>")))
        batch = objective.annotate(objective.roll_out(make_rows(range(rank, 4, size))))
        result = policy.forward_backward(batch, loss=objective)
    return gradient_of(model), result, objective.end_step(), batch


def logprobs_alone(model, batch):
    """For each example, its targets' log-probabilities, from a pass of its own."""
    for tokens, labels in zip(batch["input_ids"], batch["labels"], strict=True):
        (columns,) = (labels != -100).nonzero(as_tuple=True)
        logits = model(tokens[None, : columns[-1]]).logits[0, columns - 1]
        yield logits.log_softmax(1).gather(1, labels[columns, None])[:, 0]


def right_answer(formula, batch):
    model, frozen = (copy.deepcopy(each).double() for each in models())
    with torch.no_grad():
        reference = list(logprobs_alone(frozen, batch))
    loss = formula(list(logprobs_alone(model, batch)), reference)
    loss.backward()
    return gradient_of(model), loss.item()


def log_ratios(policy, reference):
    return torch.stack([(a - b).sum() for a, b in zip(policy, reference, strict=True)])


def dpo(policy, reference):
    ratios = log_ratios(policy, reference)
    return -F.logsigmoid(0.1 * (ratios[0::2] - ratios[1::2])).mean() - 0.5 * (
        torch.cat(policy[0::2]).mean()
    )


@each_cut
def test_dpo(on_ranks, max_positions):
    gradient, loss = right_answer(dpo, pairs(range(4)))
    options = PreferenceOptions("dpo", chosen_weight=0.5)
    for found, result, logs, _ in on_ranks(one_step, options, pairs, max_positions):
        assert relative_error(found, gradient) <= TOLERANCE
        assert [result.loss, logs["preference/loss"]] == pytest.approx([loss, loss], TOLERANCE)
        assert (result.counts["no_grad_positions"] > 0) == (max_positions is not None)


@each_cut
def test_kto(on_ranks, max_positions):
    model, frozen = (each.double() for each in models())
    answers = [list(each) for row in ANSWERS[1:] + ANSWERS[:1] for each in row]
    mismatched = collate_completions([each for each in PROMPTS for _ in range(2)], answers)
    with torch.no_grad():
        ratios = log_ratios(*(logprobs_alone(each, mismatched) for each in (model, frozen)))
    baseline = max(float(ratios.mean()), 0)

    def kto(policy, reference):
        signs = torch.tensor([-1, 1] * 4)
        return torch.sigmoid(0.1 * signs * (log_ratios(policy, reference) - baseline)).mean()

    gradient, loss = right_answer(kto, pairs(range(4)))
    for found, result, logs, _ in on_ranks(
        one_step, PreferenceOptions("kto"), pairs, max_positions
    ):
        assert relative_error(found, gradient) <= TOLERANCE
        assert result.loss == pytest.approx(loss, TOLERANCE)
        assert logs["preference/kl_baseline"] == pytest.approx(baseline, abs=1e-5)


@each_cut
@pytest.mark.parametrize("name", ["grpo", "ppo"])
def test_on_policy_objectives(on_ranks, name, max_positions):
    # Without a discount, and while the value head is 0, a token's return is its rewards to come.
    settings = {"lam": 1.0, "normalize_rewards": False} if name == "ppo" else {}
    options = PolicyOptions(name, reward, max_new_tokens=6, samples_per_prompt=3, **settings)
    *_, batch = one_step(options, prompts, None)
    completions = [labels[labels != -100].tolist() for labels in batch["labels"]]
    rewards = torch.tensor(reward(completions), dtype=torch.float64)

    def surrogate(policy, reference):
        logprobs, gaps = torch.cat(policy), torch.cat(reference) - torch.cat(policy)
        lengths = list(map(len, policy))
        if name == "grpo":
            groups = rewards.view(4, 3)
            centred = (groups - groups.mean(1, keepdim=True)) / (groups.std(1, keepdim=True) + 1e-4)
            advantages = centred.flatten().repeat_interleave(torch.tensor(lengths))
            rest = 0.05 * (gaps.exp() - gaps - 1).mean()
        else:
            to_come = [each.flip(0).cumsum(0).flip(0) for each in gaps.detach().split(lengths)]
            returns = torch.cat([r + 0.05 * kl for r, kl in zip(rewards, to_come, strict=True)])
            advantages = (returns - returns.mean()) / (returns.var() + 1e-8).sqrt()
            rest = 0.1 * (returns**2 / 2).mean()
        return -(advantages * (logprobs - logprobs.detach()).exp()).mean() + rest

    gradient, loss = right_answer(surrogate, batch)
    for found, result, logs, _ in on_ranks(one_step, options, prompts, max_positions):
        assert relative_error(found, gradient) <= TOLERANCE
        assert result.loss == pytest.approx(loss, TOLERANCE)
        assert logs["policy/reward"] == pytest.approx(float(rewards.mean()))
