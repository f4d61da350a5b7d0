"""Each objective against other libraries' numbers and worked cases."""

import math

import pytest
import torch

from composer_masking import (
    MaskingError,
    distillation_loss,
    estimate_advantages,
    estimate_kl_baseline,
    kto_loss,
    masked_mean,
    masked_whiten,
    ppo_policy_loss,
    ppo_value_loss,
    token_logprobs,
)
from tests.support.peer_values import DISTILLATION, KTO, MASK, PPO
from tests.test_reductions import assert_close

STUDENT, TEACHER = DISTILLATION["student_logits"], DISTILLATION["teacher_logits"]


def test_distillation_equals_the_peer():
    assert_close(
        distillation_loss(STUDENT, TEACHER, MASK, temperature=2.0), DISTILLATION["per_token"]
    )


def test_distillation_without_a_mask_counts_every_position():
    losses = distillation_loss(STUDENT, TEACHER, temperature=2.0)
    assert (losses > 0).all()
    assert_close(losses * MASK, DISTILLATION["per_token"])


def test_distillation_widens_half_precision():
    student, teacher = STUDENT.bfloat16(), TEACHER.bfloat16()
    assert torch.equal(
        distillation_loss(student, teacher), distillation_loss(student.float(), teacher.float())
    )


def test_a_token_that_the_teacher_rules_out_is_no_nan():
    student = torch.zeros(1, 2, requires_grad=True)
    distillation_loss(student, torch.tensor([[0.0, -math.inf]])).backward()
    assert student.grad.tolist() == [[-0.5, 0.5]]


def test_ppo_equals_the_peer():
    advantages, returns = estimate_advantages(
        PPO["rewards"], PPO["old_values"], MASK, gamma=PPO["gamma"], lam=PPO["lam"]
    )
    advantages = masked_whiten(advantages, MASK)
    assert_close(returns, PPO["returns"])
    assert_close(advantages, PPO["whitened_advantages"])
    policy = ppo_policy_loss(PPO["logprobs"], PPO["old_logprobs"], advantages, MASK)
    assert_close(masked_mean(policy, MASK), PPO["policy_loss"])
    value = ppo_value_loss(PPO["values"], PPO["old_values"], returns, MASK)
    assert_close(masked_mean(value, MASK), PPO["value_loss"])


def test_kto_equals_the_peer():
    baseline = estimate_kl_baseline(
        KTO["mismatched_policy_logprobs"], KTO["mismatched_reference_logprobs"]
    )
    assert_close(baseline, KTO["kl_baseline"])
    losses = kto_loss(
        KTO["policy_logprobs"],
        KTO["reference_logprobs"],
        KTO["desirable"],
        kl_baseline=baseline,
        undesirable_weight=KTO["undesirable_weight"],
    )
    assert_close(losses, KTO["per_example"])


def test_the_kl_baseline_is_never_negative():
    assert estimate_kl_baseline(torch.tensor([-5.0]), torch.tensor([-1.0])) == 0


@pytest.mark.parametrize(("shift", "positions"), [(True, [1, 2]), (False, [2, 3])])
def test_logprobs_come_from_the_positions_that_predict_the_answer(shift, positions):
    logits = STUDENT[:1].clone().requires_grad_()
    logprobs = token_logprobs(logits, torch.tensor([[-100, -100, 4, 0]]), shift_labels=shift)
    assert_close(logprobs[0, 2:], STUDENT[0, positions].log_softmax(-1)[[0, 1], [4, 0]])
    logprobs.sum().backward()
    assert logits.grad[0].any(-1).nonzero()[:, 0].tolist() == positions


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: distillation_loss(STUDENT, TEACHER, temperature=0), "temperature is 0; use a pos"),
        (lambda: distillation_loss(STUDENT, TEACHER[..., :4]), "5 entries but the teacher's has 4"),
        (lambda: token_logprobs(STUDENT[:, 1:], MASK), "give unshifted logits"),
        (lambda: ppo_value_loss(MASK, MASK[:1], MASK, MASK), "old_values has shape"),
        (lambda: estimate_advantages(MASK, MASK, MASK, gamma=2, lam=1), "gamma is 2"),
        (lambda: kto_loss(MASK[0], MASK[0], -MASK[0], kl_baseline=0), "other than 0 and 1"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises(MaskingError, match=message):
        call()
