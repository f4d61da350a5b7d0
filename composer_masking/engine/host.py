"""What the engine needs from a trainer."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from composer_masking.config import Stage
from composer_masking.distributed import Ranks
from composer_masking.errors import WarnOnce
from composer_masking.models.driver import ModelDriver


class Host:
    """A trainer's device, ranks and precision, and whatever in it rules a stage of skipping out.

    This class itself runs a model that nothing wraps, under the caller's autocast.
    """

    #: Whether every forward pass is a collective, as under FSDP.
    is_sharded = False
    #: Whether the trainer has cut each batch into microbatches that must stay as they are.
    cuts_batches = False
    #: What the number of positions in a microbatch must be a multiple of.
    positions_multiple = 1
    #: What this host's users give the switches of skipping to.
    name = "Engine"
    #: What they call the most completions that are sampled at once.
    sampling_option = "max_positions"

    def __init__(self, model: nn.Module, ranks: Ranks) -> None:
        #: The model with its wrappers, such as DDP.
        self.model = model
        self.ranks, self.warn = ranks, WarnOnce()
        #: The results of start-up checks, which serve each precision that a model runs in.
        self.parity_results: dict[Any, dict[str, str | None]] = {}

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

    def obstacles(self, stage: Stage, driver: ModelDriver) -> Iterator[str]:
        """Yield whatever in this trainer would make a stage of skipping inexact."""
        yield from ()

    def batch_checksum(self) -> int:
        """Return a number that is equal on ranks with the same rows, where that has to be known."""
        return 0

    def after_inference(self) -> None:
        """Do what the trainer needs between passes without gradients and the next collective."""

    def root_gathered(self, model: nn.Module) -> AbstractContextManager[None]:
        """Return the context in which ``generate`` finds a sharded model's root weights."""
        return nullcontext()

    @contextmanager
    def dry_run(self, model: nn.Module) -> Iterator[None]:
        """Run a model without gradients or compilation, then restore its buffers and the RNG."""
        buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
        random_state = torch.random.fork_rng([self.device] if self.device.type == "cuda" else [])
        with torch.no_grad(), random_state, torch.compiler.set_stance("force_eager"):
            try:
                # fp8 would keep a history of what it sees, and refuses many shapes.
                with self.autocast(allows_fp8=False):
                    yield
            finally:
                for buffer, saved in buffers:
                    if buffer.shape == saved.shape and not torch.equal(buffer, saved.to(buffer)):
                        buffer.copy_(saved)
