"""The host of a plain PyTorch loop: one process, DDP or FSDP2, under the caller's autocast."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from composer_masking.distributed import Ranks
from composer_masking.engine.host import Host
from composer_masking.errors import MaskingError


class PyTorchHost(Host):
    """Finds a model's ranks and device from its wrappers, and calls backward and syncs for it."""

    def __init__(self, model: nn.Module, scaler: Any) -> None:
        super().__init__(model, Ranks(torch.device("cpu")))
        self._scaler, modules = scaler, list(model.modules())
        for module in modules:
            if isinstance(module, nn.DataParallel | FullyShardedDataParallel):
                raise MaskingError(
                    f"the model is inside {type(module).__name__}, which the engine does not "
                    "support",
                    "use DistributedDataParallel, or FSDP2's fully_shard",
                )
        self._ddp = next((m for m in modules if isinstance(m, DistributedDataParallel)), None)
        self._sharded = [module for module in modules if isinstance(module, FSDPModule)]
        self.is_sharded = bool(self._sharded)
        #: The model inside DDP and torch.compile.
        self.module = model
        while (
            isinstance(self.module, DistributedDataParallel) or "_orig_mod" in self.module._modules
        ):
            (self.module,) = self.module.children()
        self.reshard()
        self.ranks = self._find_ranks()

    @property
    def scaler(self) -> Any:
        return self._scaler if self._scaler is not None and self._scaler.is_enabled() else None

    def gradient_sync(self, *, is_last: bool) -> AbstractContextManager[Any]:
        # DDP averages once, and FSDP2 after each microbatch.
        return nullcontext() if is_last or self._ddp is None else self._ddp.no_sync()

    def after_inference(self) -> None:
        self.reshard()

    @contextmanager
    def root_gathered(self, model: nn.Module) -> Iterator[None]:
        if isinstance(model, FSDPModule):  # PEFT's `generate` goes round the root's forward.
            model._get_fsdp_state()._lazy_init()
            model.unshard()
        yield

    def reshard(self) -> None:
        """Free the weights that FSDP2 keeps gathered after a forward pass. They would go stale."""
        for module in self._sharded:
            module.reshard()

    def _find_ranks(self) -> Ranks:
        parameters = dict(self.module.named_parameters())
        split = [value for value in parameters.values() if isinstance(value, DTensor)]
        meshes = {value.device_mesh for value in split}
        # FSDP2 shards along its mesh's last axis, and replicates along any other.
        is_fsdp2 = isinstance(self.module, FSDPModule) and self._ddp is None
        is_fsdp2 &= len(meshes) == 1 and all(
            [placement.is_shard() for placement in value.placements] in ([True], [False, True])
            for value in split
        )
        if (split or self._sharded) and not is_fsdp2:
            raise MaskingError(
                "the model is split in a way that the engine does not support",
                "call fully_shard on its layers and then on the whole model, with one mesh and no "
                "tensor parallelism",
            )
        if is_fsdp2:
            (mesh,) = meshes
            world = Ranks.world(torch.empty(0, device=mesh.device_type).device)
            if mesh.ndim > 1 and mesh.size() != world.size:
                raise MaskingError("the model's HSDP mesh leaves out some ranks", "let it hold all")
            return world if mesh.ndim > 1 else Ranks(world.device, mesh.get_group())

        device = next(iter(parameters.values())).device
        if self._ddp is None:
            if Ranks.world(device).size > 1:
                self.warn(
                    "the model is under neither DDP nor FSDP2, so this rank's gradient is that of "
                    "its own rows",
                    "to train the ranks together, give Engine the wrapped model",
                )
            return Ranks(device)
        if self._ddp.static_graph:
            raise MaskingError(
                "DDP has static_graph=True, which cannot add up microbatches", "leave it out"
            )
        return Ranks(device, self._ddp.process_group)
