"""What it takes to run Composer's GPU-only paths on a CPU."""

import contextlib
import types
from unittest import mock

import torch
import torch.distributed
from composer import Callback
from composer.core import Precision
from composer.distributed.shared_utils import add_fsdp_oom_hooks
from composer.utils import dist
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp._flat_param import FlatParamHandle

from tests.support.sharding import fsdp2_on_cpu


@contextlib.contextmanager
def fsdp_on_cpu(version=1):
    with (
        fsdp2_on_cpu(),
        mock.patch.dict("os.environ", FSDP_VERSION=str(version)),
        # Automatic microbatching patches this for the whole process.
        mock.patch.object(FlatParamHandle, "unshard", FlatParamHandle.unshard),
        # A full checkpoint gathers each optimizer state into one buffer, and expects cpu() to copy.
        mock.patch.object(torch.Tensor, "cpu", lambda tensor: tensor.clone()),
        # sync_module_states expects a GPU, though gloo can broadcast.
        mock.patch(
            "torch.distributed.fsdp._init_utils._check_module_states_for_sync_module_states"
        ),
        # Offloading a full checkpoint frees the device's copy, which on a CPU is the only one.
        mock.patch(
            "torch.distributed.fsdp._flat_param.FlatParamHandle.to_cpu",
            staticmethod(contextlib.nullcontext),
        ),
    ):
        yield


def fsdp_config(**options):
    return {"fsdp": {"mixed_precision": "FULL", **options}}


@contextlib.contextmanager
def precision_context(replacement):
    """For Composer's passes, and for the start-up check's."""
    with (
        mock.patch("composer.trainer.trainer.get_precision_context", replacement),
        mock.patch("composer_masking.hosts.composer.host.get_precision_context", replacement),
    ):
        yield


@contextlib.contextmanager
def half_precision_on_cpu(dtype):
    """Yields the function that turns a built Trainer to that precision."""

    def prepare(trainer):
        is_fp16 = dtype == torch.float16
        trainer.state.precision = Precision.AMP_FP16 if is_fp16 else Precision.AMP_BF16
        trainer.state.scaler = torch.amp.GradScaler("cpu", init_scale=1024, enabled=is_fp16)

    def autocast(*args, **kwargs):
        return torch.autocast("cpu", dtype=dtype)

    with precision_context(autocast):
        yield prepare


class Automatic(Callback):
    """What `device_train_microbatch_size: auto` sets up, which Composer allows only on a GPU."""

    def fit_start(self, state, logger):
        state.auto_microbatching = True
        for module in state.model.children():
            if isinstance(module, FullyShardedDataParallel):
                state.automicrobatch_fsdp_hook_handles += add_fsdp_oom_hooks(module, state.device)
                state.fsdp_modules.update(module.named_modules())


class RunsOutOfMemory(Automatic):
    """On the last rank, whenever a microbatch has more positions than ``limit``."""

    def __init__(self, limit):
        self.limit = limit

    def after_forward(self, state, logger):
        is_last_rank = dist.get_global_rank() == dist.get_world_size() - 1
        if is_last_rank and state.batch["input_ids"].numel() > self.limit:
            raise RuntimeError("CUDA out of memory")


@contextlib.contextmanager
def fp8():
    """Yields the function that makes a built Trainer's layers as strict as Transformer Engine's."""

    now = types.SimpleNamespace(is_on=True)

    def require_multiple(module, inputs):
        shape = inputs[0].shape
        assert not now.is_on or shape[:-1].numel() % 16 == 0, f"fp8 cannot run {shape}"

    def prepare(trainer):
        trainer.state.precision = Precision.AMP_FP8
        for module in trainer.state.model.modules():
            if isinstance(module, torch.nn.Linear):
                module.register_forward_hook(lambda *call: require_multiple(*call[:2]))

    def switch(precision, config=None, fp8_autocast_enabled=True):
        return mock.patch.object(now, "is_on", fp8_autocast_enabled)

    with precision_context(switch):
        yield prepare
