"""The reference's own collectives, over all processes."""

from typing import Any

import torch.distributed as dist
from torch import Tensor


def size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def gather(value: Any) -> list[Any]:
    values = [value] * size()
    if size() > 1:
        dist.all_gather_object(values, value)
    return values


def add_up(tensor: Tensor) -> Tensor:
    if size() > 1:
        dist.all_reduce(tensor)
    return tensor.cpu()
