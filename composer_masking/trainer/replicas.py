"""Which ranks hold the same rows."""

import zlib

import torch
from composer import State
from composer.utils import dist

from composer_masking.loss.graph import tensors_in
from composer_masking.plan.plan import Plan


def count_replicas(state: State, plan: Plan) -> int:
    """How many ranks held each row in this step."""
    # llm-foundry gives tensor-parallel ranks different rows unless the loader replicates them.
    in_group = tensor_parallel_degree(state) if tensor_parallel_rows_agree(state, plan) else 1
    return max(declared_replicas(state), in_group)


def declared_replicas(state: State) -> int:
    """What the loader says. Asked anew each time, as a callback may swap it."""
    loader, world_size = state.dataloader, dist.get_world_size()
    streamed = getattr(getattr(loader, "dataset", None), "replication", None) or 1
    num_shards = getattr(getattr(loader, "sampler", None), "num_replicas", world_size)
    return max(streamed, world_size // num_shards)


def tensor_parallel_degree(state: State) -> int:
    return getattr(state.tp_config, "tensor_parallel_degree", 1)


def tensor_parallel_rows_agree(state: State, plan: Plan) -> bool:
    degree, prints = tensor_parallel_degree(state), [rank.fingerprint for rank in plan.ranks]
    # Composer makes tensor parallelism the last axis of its mesh: a group's ranks are neighbours.
    return all(value == prints[rank - rank % degree] for rank, value in enumerate(prints))


def fingerprint(state: State, batch: object) -> int:
    """A checksum of the batch's tensors, taken only under tensor parallelism."""
    checksum = 0
    for value in tensors_in(batch) if tensor_parallel_degree(state) > 1 else ():
        raw = value.detach().cpu().flatten().contiguous().view(torch.uint8)
        checksum = zlib.crc32(raw.numpy().tobytes(), checksum)
    return checksum
