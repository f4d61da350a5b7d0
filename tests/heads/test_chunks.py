"""How many targets a chunk of the head takes on a GPU. The meta device stands in for one."""

import pytest
import torch

from composer_masking.heads.products import PendingLogits, Product, chunks
from composer_masking.models.records import LogitTransform


@pytest.mark.parametrize(("is_trained", "size"), [(True, 512), (False, 256)])
def test_a_frozen_head_takes_smaller_chunks(is_trained, size):
    weight = torch.empty(2**18, 4096, device="meta", requires_grad=is_trained)
    pending = PendingLogits([Product(weight[:2048], weight, None)], LogitTransform())
    assert chunks(pending, 2048) == [slice(at, at + size) for at in range(0, 2048, size)]
