"""Log-probabilities in chunks: their gradient, and how much is computed twice for it."""

from types import SimpleNamespace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from composer_masking.heads import products
from composer_masking.heads.base import LossSpec
from composer_masking.heads.products import logprobs_in_chunks
from composer_masking.models.records import LogitTransform

TARGETS, FEATURES, VOCABULARY = 10, 4, 7


@pytest.mark.parametrize(
    "transform", [LogitTransform(), LogitTransform(scale=0.5, cap=2.0)], ids=["plain", "capped"]
)
@pytest.mark.parametrize(("room", "computed_twice"), [(10, 0), (7, 4), (3, 7)])
def test_logits_that_fit_are_computed_once(monkeypatch, transform, room, computed_twice):
    monkeypatch.setattr(products, "CHUNK_BYTES", room * 8 * VOCABULARY)
    monkeypatch.setattr(products, "_CPU_CHUNK_BYTES", 0)
    monkeypatch.setattr(products, "_CPU_CHUNK_TARGETS", 3)
    torch.manual_seed(0)
    shapes = (TARGETS, FEATURES), (VOCABULARY, FEATURES), (VOCABULARY,)
    tensors = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    labels, upstream = torch.randint(VOCABULARY, (TARGETS,)), torch.randn(TARGETS).double()
    whole = (transform(torch.nn.functional.linear(*tensors)) / 0.7).log_softmax(1)
    expected = torch.autograd.grad(whole[range(TARGETS), labels], tensors, upstream)

    pending = products.PendingLogits([products.Product(*tensors)], transform)
    spec = LossSpec(own_coefficient=None, temperature=0.7)
    found = logprobs_in_chunks(pending, SimpleNamespace(labels=labels), spec)
    flops = []
    for _ in range(2):
        with FlopCounterMode(display=False) as counter:
            gradients = torch.autograd.grad(found.logprobs, tensors, upstream, retain_graph=True)
        torch.testing.assert_close(gradients, expected)
        flops.append(counter.get_total_flops())
    # The first pass lets go of what was kept, so the second computes every logit again.
    assert flops[1] - flops[0] == (TARGETS - computed_twice) * 2 * FEATURES * VOCABULARY
