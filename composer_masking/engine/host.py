"""What the engine needs from a trainer, and how a plain loop under DDP or FSDP2 provides it."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import get_total_norm
from torch.utils._pytree import tree_map_only

from composer_masking.config import Stage
from composer_masking.distributed import Ranks
from composer_masking.errors import MaskingError, WarnOnce
from composer_masking.models.driver import ModelDriver
from composer_masking.models.switches import keeping_random_state
from composer_masking.patching import patched
from composer_masking.plan.costs import Budget
from composer_masking.plan.plan import Plan

Result = TypeVar("Result")


class Bound:
    """Keeps a step within memory. This class is for a fixed bound, and AutoBound for ``auto``."""

    def limit(self, budget: Budget) -> Budget:
        """Return a budget with any number of positions that has been chosen from the memory."""
        return budget

    def attempt(self, plan: Plan, passes: Callable[[], Result]) -> Result | None:
        """Run passes without gradients. Return None if all ranks are to plan smaller ones."""
        return passes()

    def recovering(self) -> AbstractContextManager[None]:
        """Hold this around a step. It raises RepeatStep if a watched pass has run out of memory."""
        return nullcontext()

    def watch(self, plan: Plan, *, can_meet: bool) -> Plan:
        """Watch a step's passes for running out of memory, and return the plan to run.

        ``can_meet`` promises a call of :meth:`meet` before each collective of the step.
        """
        return plan

    def checkpointing(self) -> AbstractContextManager[None]:
        """Return the context of a step's passes, which may turn activation checkpointing off."""
        return nullcontext()

    def meet(self, *, is_last: bool = False) -> None:
        """Leave the step if another rank has run out of memory. None can after the last call."""


@dataclass
class StartUpResults:
    """What the start-up check has found of one model. It holds for every precision."""

    #: With and without gradients: why each part of the check has failed, or None if it has passed.
    failures: dict[bool, dict[str, str | None]] = field(default_factory=dict)
    has_failed_flat: bool = False
    #: The modules that treat each position alone.
    positionwise: Collection[nn.Module] = ()


class Host:
    """A trainer's device, ranks and precision, and whatever in it rules a stage of skipping out.

    This class itself runs a model that nothing wraps, under the caller's autocast.
    """

    #: Whether every forward pass is a collective, as under FSDP.
    is_sharded = False
    #: Whether the trainer has cut each batch into microbatches that must stay as they are.
    cuts_batches = False
    #: Whether a microbatch's logits may still be read once the optimizer has run.
    reads_logits_late = False
    #: What the number of positions in a microbatch must be a multiple of.
    positions_multiple = 1
    #: What this host's users give the switches of skipping to.
    name = "Engine"
    #: What they call the most completions that are sampled at once.
    sampling_option = "max_positions"

    def __init__(self, model: nn.Module, ranks: Ranks) -> None:
        #: The model with its wrappers, such as DDP.
        self.model = model
        self.ranks, self.warn, self.bound = ranks, WarnOnce(), Bound()
        #: Those that will step the model, where they are known.
        self.optimizers: Sequence[Any] = ()
        self.start_up_results: dict[nn.Module, StartUpResults] = {}

    @property
    def device(self) -> torch.device:
        return self.ranks.device

    @property
    def autocast_dtype(self) -> torch.dtype | None:
        kind = self.device.type
        return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None

    def autocast(self, *, allows_fp8: bool = True) -> AbstractContextManager[Any]:
        """Return the context of a forward pass."""
        # The caller's autocast keeps each weight's cast until it ends. One from another pass would
        # be stale, or cut off from the graph.
        torch.clear_autocast_cache()
        stack = ExitStack()
        stack.callback(torch.clear_autocast_cache)
        return stack

    def to_device(self, batch: Any) -> Any:
        return tree_map_only(Tensor, lambda value: value.to(self.device, non_blocking=True), batch)

    def transform(self, batch: Any) -> Any:
        """Return what the trainer makes of a microbatch on the device, before the model gets it."""
        return batch

    def gradient_sync(self, *, is_last: bool) -> AbstractContextManager[Any]:
        """Return the context of one microbatch, which says whether the ranks average in it."""
        return nullcontext()

    def backward(self, loss: Tensor) -> None:
        with torch.autocast(self.device.type, enabled=False):
            (loss if self.scaler is None else self.scaler.scale(loss)).backward()

    @property
    def scaler(self) -> Any:
        """The GradScaler, if the loss is being scaled."""
        return None

    @property
    def max_seq_len(self) -> int:
        """The width that memory allows, if the loader says so and pads to less; otherwise 0."""
        return 0

    def warn_of_speed(self, problem: str, topic: str = "") -> None:
        """Say once that something runs in a slower way, with the same result."""
        self.warn(f"{self.name}: {problem}. That costs only speed.", key=self.name, topic=topic)

    def warn_of_no_targets(self, step: int) -> None:
        self.warn(
            f"step {step} has no targets on any rank: every label is ignored, masked or on "
            "padding, as when truncation removes the answers. Its loss and gradient are 0, but "
            "momentum and weight decay still move weights.",
            topic="empty step",
        )

    def obstacles(self, stage: Stage, driver: ModelDriver) -> Iterator[str]:
        """Yield whatever in this trainer would make a stage of skipping inexact."""
        yield from ()

    def batch_checksum(self) -> int:
        """Return a number that is equal on ranks with the same rows, where that has to be known."""
        return 0

    def before_collective(self) -> None:
        """Do what the trainer needs between a forward pass and a collective of ours."""
        self.bound.meet()

    def before_watched_passes(self) -> None:
        """Get over with any collective that a step's first forward pass would make."""
        if (ddp := _ddp_in(self.model)) is not None:
            with ddp.no_sync():
                _through(ddp, torch.zeros(0))

    def after_inference(self) -> None:
        """Do what the trainer needs once passes without gradients are over."""
        self.before_collective()

    @contextmanager
    def dry_run(self, model: nn.Module) -> Iterator[None]:
        """Run a model without gradients or compilation, then restore its buffers and the RNG."""
        buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
        with (
            torch.no_grad(),
            keeping_random_state(self.device),
            torch.compiler.set_stance("force_eager"),
        ):
            try:
                # fp8 would keep a history of what it sees, and refuses many shapes.
                with self.autocast(allows_fp8=False):
                    yield
            finally:
                for buffer, saved in buffers:
                    if buffer.shape == saved.shape and not torch.equal(buffer, saved.to(buffer)):
                        buffer.copy_(saved)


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
        self._ddp = _ddp_in(model)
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
    def reaching(
        self, idle: Sequence[nn.Module], trained_apart: Sequence[nn.Module] = ()
    ) -> Iterator[Callable[[Tensor], Tensor]]:
        """Yield what makes a loss reach these modules too, as DDP waits for every gradient."""
        ddp = self._ddp

        def awaited(modules: Sequence[nn.Module]) -> list[Any]:
            parts = modules if ddp is not None and not ddp.find_unused_parameters else ()
            return [each for part in parts for each in part.parameters() if each.requires_grad]

        unused, others = awaited(idle), awaited(trained_apart)
        yield lambda loss: sum((0 * each.flatten()[0] for each in unused + others), start=loss)
        if unused and not get_total_norm([parameter.grad for parameter in unused]):
            for parameter in unused:
                parameter.grad = None  # Or an optimizer would decay it.

    def call_inside_wrappers(self, function: Callable[..., Any], *args: Any, **named: Any) -> Any:
        """Call a function in place of the model's ``forward``, so that DDP and FSDP2 see it."""
        with patched(self.module, forward=partial(function)):
            return self.model(*args, **named)

    def ready_to_sync(self, loss: Tensor) -> Tensor:
        """Have DDP average in this loss's backward pass, after forward passes under ``no_sync``."""
        return loss if self._ddp is None else _through(self._ddp, loss)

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
            is_trained = any(value.requires_grad for value in parameters.values())
            if is_trained and Ranks.world(device).size > 1:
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


def _ddp_in(model: nn.Module) -> DistributedDataParallel | None:
    return next((m for m in model.modules() if isinstance(m, DistributedDataParallel)), None)


def _through(ddp: DistributedDataParallel, value: Tensor) -> Tensor:
    """Have DDP do all that it does around a forward pass. The model's hooks see nothing."""
    with patched(ddp.module, _call_impl=torch.clone, _compiled_call_impl=None):
        return ddp.forward(value)
