"""What a run did, whichever host ran it, and what is asserted of that."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor

from composer_masking.distributed import Ranks
from tests.support.reference import relative_error

TOLERANCE = 1e-5


def flatten(model, what=lambda parameter: parameter):
    """All trainable parameters, or their gradients, unsharded and in one vector."""

    def whole(parameter):
        value = what(parameter)
        value = torch.zeros_like(parameter) if value is None else value
        return (value.full_tensor() if isinstance(value, DTensor) else value).detach().flatten()

    with FullyShardedDataParallel.summon_full_params(model, with_grads=True, writeback=False):
        return torch.cat([whole(each) for each in model.parameters() if each.requires_grad]).cpu()


@dataclass
class Run:
    gradients: list
    logs: dict
    shapes: list
    logit_shapes: list
    weights_moved: bool
    time: dict
    warnings: list = field(default_factory=list)
    error: Exception | None = None

    def last(self, key):
        return self.logs[key][-1]

    def warned(self, text):
        return sum(text in message for message in self.warnings)


def rank_rows(batch, replicas=1, cut=None):
    """This rank's rows: equal shares in order, or split in two at ``cut``."""
    world = Ranks.world(torch.device("cpu"))
    num_shards, shard = world.size // replicas, world.rank // replicas
    size = len(batch["input_ids"] if isinstance(batch, Mapping) else batch[0]) // num_shards
    rows = slice(shard * size, (shard + 1) * size)
    if cut is not None and num_shards == 2:
        rows = slice(cut, None) if shard else slice(cut)
    if isinstance(batch, tuple):
        return tuple(value[rows] for value in batch)
    return {key: value[rows] for key, value in batch.items()}


def assert_exact(runs, expected, tolerance=TOLERANCE):
    """Every rank has the reference's gradient and logged losses, and no NaN in any log."""
    assert runs
    for run in runs:
        assert relative_error(run.gradients[-1], expected.gradient) <= tolerance
        for name, value in expected.losses.items():
            assert relative_error(run.last(f"loss/train/{name}"), value) <= tolerance, name
        assert not nan_keys(run)


def nan_keys(run):
    return [key for key, values in run.logs.items() if not all(map(math.isfinite, values))]


def assert_refused(runs, *words):
    """Every rank stopped with an error that has these words, and no weight moved."""
    assert runs
    for run in runs:
        assert run.error is not None
        assert all(word in str(run.error) for word in words), str(run.error)
        assert not run.weights_moved
