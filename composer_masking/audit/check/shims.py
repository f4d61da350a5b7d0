"""What it takes to run FSDP on a CPU. Training never uses this."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed

from composer_masking.patching import patched


@contextmanager
def fsdp_on_cpu() -> Iterator[None]:
    reduce_scatter = torch.distributed.reduce_scatter_tensor

    def with_average(output: Any, input: Any, op: Any = None, group: Any = None, **_: Any) -> None:
        # gloo accepts AVG here, and sums.
        reduce_scatter(output, input, group=group)
        if op == torch.distributed.ReduceOp.AVG:
            output /= torch.distributed.get_world_size(group)

    with (
        patched(torch.cuda, current_device=lambda: torch.device("cpu")),
        patched(torch.distributed, reduce_scatter_tensor=with_average),
    ):
        yield
