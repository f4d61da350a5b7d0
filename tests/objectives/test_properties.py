"""What holds for every function that takes a mask."""

import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import composer_masking as cm
from tests.support.strategies import masks_and_generators


def advantages(a, b, c, mask):
    return torch.stack(cm.estimate_advantages(a[..., 0], b[..., 0], mask, gamma=0.9, lam=0.8), -1)


def logprobs(a, b, c, mask):
    return cm.token_logprobs(a, torch.ones(mask.shape, dtype=torch.long), mask, shift_labels=False)


# Each takes three tensors of (rows, positions, 3) and a mask.
FUNCTIONS = {
    "masked_mean": lambda a, b, c, mask: cm.masked_mean(a[..., 0], mask),
    "masked_var": lambda a, b, c, mask: cm.masked_var(a[..., 0], mask),
    "masked_whiten": lambda a, b, c, mask: cm.masked_whiten(a[..., 0], mask),
    "token_mean": lambda a, b, c, mask: cm.reduce_loss(a[..., 0], mask),
    "sequence_mean": lambda a, b, c, mask: cm.reduce_loss(a[..., 0], mask, "sequence_mean"),
    "sequence_sum": lambda a, b, c, mask: cm.reduce_loss(a[..., 0], mask, "sequence_sum"),
    "token_logprobs": logprobs,
    "distillation": lambda a, b, c, mask: cm.distillation_loss(a, b, mask, temperature=2.0),
    "advantages": advantages,
    "policy": lambda a, b, c, mask: cm.ppo_policy_loss(a[..., 0], b[..., 0], c[..., 0], mask),
    "kl": lambda a, b, c, mask: cm.kl_penalty(a[..., 0], b[..., 0], mask),
    "value": lambda a, b, c, mask: cm.ppo_value_loss(a[..., 0], b[..., 0], c[..., 0], mask),
}


def inputs_for(mask, generator):
    return torch.randn(3, *mask.shape, 3, generator=generator, dtype=torch.float64)


def value_and_gradient(name, inputs, mask):
    inputs = inputs.clone().requires_grad_()
    value = FUNCTIONS[name](*inputs, mask)
    if name != "advantages":  # Alone in being made without a gradient.
        (value * torch.arange(1, value.numel() + 1).view(value.shape)).sum().backward()
    return value.detach(), torch.zeros_like(inputs) if inputs.grad is None else inputs.grad


@pytest.mark.parametrize("name", FUNCTIONS)
@settings(max_examples=30)
@given(masks_and_generators())
def test_masking_equals_deleting(name, drawn):
    mask, generator = drawn
    mask = mask[:1]
    inputs, keep = inputs_for(mask, generator), mask[0] != 0
    masked = FUNCTIONS[name](*inputs, mask)
    if not keep.any():
        assert not masked.any()
        return
    deleted = FUNCTIONS[name](*inputs[:, :, keep], mask[:, keep])
    if masked.ndim:
        assert not masked[:, ~keep].any()
        masked = masked[:, keep]
    torch.testing.assert_close(masked, deleted)


@pytest.mark.parametrize("name", FUNCTIONS)
@settings(max_examples=30)
@given(masks_and_generators(), st.sampled_from([math.nan, math.inf, -math.inf]))
def test_a_masked_slot_reaches_no_value_and_no_gradient(name, drawn, poison):
    mask, generator = drawn
    inputs = inputs_for(mask, generator)
    poisoned = inputs.masked_fill((mask == 0)[..., None], poison)
    value, gradient = value_and_gradient(name, poisoned, mask)
    assert value.isfinite().all()
    assert not gradient[:, mask == 0].any()
    assert all(map(torch.equal, (value, gradient), value_and_gradient(name, inputs, mask)))


# Each takes the policy's log-probabilities, another model's, and a sign.
OF_LOGPROBS = {
    "kl": lambda ours, theirs, sign: cm.kl_penalty(ours, theirs, torch.ones(1, 1)),
    "policy": lambda ours, theirs, sign: cm.ppo_policy_loss(ours, theirs, sign, torch.ones(1, 1)),
    "dpo": lambda ours, theirs, sign: cm.dpo_loss(ours, theirs, beta=1.0, label_smoothing=0.1),
    "kto": lambda ours, theirs, sign: cm.kto_loss(ours, theirs, sign > 0, kl_baseline=0, beta=1.0),
}


@pytest.mark.parametrize("name", OF_LOGPROBS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_finite_log_probabilities_give_a_finite_loss_and_gradient(name, dtype):
    values = (0.0, -100.0, -1e4)
    for ours, theirs, sign in itertools.product(values, values, (-1.0, 0.0, 1.0)):
        ours, theirs, sign = (torch.tensor([[x]], dtype=dtype) for x in (ours, theirs, sign))
        loss = OF_LOGPROBS[name](ours.requires_grad_(), theirs, sign)
        loss.sum().backward()
        assert loss.isfinite().all() and ours.grad.isfinite().all(), (ours, theirs, sign)


def test_a_policy_that_is_far_from_its_reference_is_still_pulled_back():
    ours = torch.tensor([[-100.0]], requires_grad=True)
    penalty = cm.kl_penalty(ours, torch.zeros(1, 1), torch.ones(1, 1))
    penalty.backward()
    assert penalty.item() == pytest.approx(math.exp(20) - 21)
    assert ours.grad.item() == pytest.approx(1 - math.exp(20))
