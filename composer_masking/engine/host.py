"""What the engine needs from a trainer."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from composer_masking.distributed import Ranks
from composer_masking.families.adapter import Adapter


class WarnOnce:
    """Gives each warning once. With a ``topic``, only the first message on it is given."""

    def __init__(self, *, is_quiet: bool = False) -> None:
        self._is_quiet = is_quiet
        self._told: set[str] = set()

    def __call__(self, message: str, *, topic: str | None = None) -> None:
        if not self._is_quiet and (topic or message) not in self._told:
            self._told.add(topic or message)
            warnings.warn(message, stacklevel=2)


class Host(ABC):
    """A trainer's device, ranks and precision, and whatever in it rules a stage of skipping out."""

    #: The model with its wrappers, such as DDP.
    model: nn.Module
    ranks: Ranks
    warn: WarnOnce
    #: Whether every forward pass is a collective, as under FSDP.
    is_sharded = False
    #: Whether the trainer has cut each batch into microbatches that must stay as they are.
    cuts_batches = False
    #: What the number of positions in a microbatch must be a multiple of.
    positions_multiple = 1
    #: What this host's users call the most completions that are sampled at once.
    sampling_option = "sampling_batch_size"
    #: The results of start-up checks, which serve each precision that a model runs in.
    parity_results: dict[Any, dict[str, str | None]]

    @property
    def device(self) -> torch.device:
        return self.ranks.device

    @property
    @abstractmethod
    def autocast_dtype(self) -> torch.dtype | None: ...

    @abstractmethod
    def autocast(self, *, allows_fp8: bool = True) -> AbstractContextManager[Any]:
        """Return the context of a forward pass."""

    @abstractmethod
    def to_device(self, batch: Any) -> Any: ...

    @property
    def scaler(self) -> Any:
        """The GradScaler, if the loss is being scaled."""
        return None

    @property
    def max_seq_len(self) -> int:
        """The width that memory allows, if the loader says so and pads to less; otherwise 0."""
        return 0

    def unsupported_reasons(self, stage: str, adapter: Adapter) -> Iterator[str]:
        """Yield whatever in this trainer would make a stage of skipping inexact."""
        yield from ()

    def batch_checksum(self) -> int:
        """Return a number that is equal on ranks with the same rows, where that has to be known."""
        return 0

    def sync_out_of_memory(self) -> None:  # noqa: B027
        """Meet any rank that has run out of memory, if the trainer retries such a step."""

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
