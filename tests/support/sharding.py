"""What it takes to run FSDP2 on gloo ranks."""

import contextlib
from unittest import mock

import torch
import torch.distributed
from torch.distributed import ReduceOp


def _all_reduce(tensor, op=ReduceOp.SUM, group=None, own=torch.distributed.all_reduce, **options):
    if op != ReduceOp.AVG:
        return own(tensor, op, group, **options)
    tensor /= torch.distributed.get_world_size(group)
    return own(tensor, ReduceOp.SUM, group, **options)


def _reduce_scatter(
    output, input, op=ReduceOp.SUM, group=None, own=torch.distributed.reduce_scatter_tensor, **_
):
    own(output, input, group=group)
    if op == ReduceOp.AVG:  # gloo accepts it, and sums.
        output /= torch.distributed.get_world_size(group)


@contextlib.contextmanager
def fsdp2_on_cpu():
    with (
        # FSDP2 averages over replicas with an operation that gloo lacks.
        mock.patch("torch.distributed.all_reduce", _all_reduce),
        mock.patch("torch.distributed.reduce_scatter_tensor", _reduce_scatter),
        # It then expects an event, which a CPU's stream does not give.
        mock.patch.object(torch.cpu.Stream, "record_event", lambda _: torch.cpu.Event()),
        mock.patch.object(torch.accelerator, "current_stream", torch.cpu.current_stream),
        mock.patch.object(torch.cuda, "current_device", lambda: torch.device("cpu")),
    ):
        yield
