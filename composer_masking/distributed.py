"""All that ranks say to each other. Every rank must make each call."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.tensor import DTensor

from composer_masking.errors import MaskingError

Result = TypeVar("Result")


@dataclass(frozen=True)
class Ranks:
    """The processes whose gradients are averaged. Without a ``group``, this process is alone."""

    device: torch.device
    group: Any = None

    @classmethod
    def world(cls, device: torch.device) -> "Ranks":
        """Return all processes, or this one alone if they have not met."""
        return cls(device, dist.group.WORLD if dist.is_available() else None)

    @property
    def size(self) -> int:
        return 1 if self.group is None else self.group.size()

    @property
    def rank(self) -> int:
        return 0 if self.group is None else self.group.rank()

    def gather(
        self, numbers: Sequence[float] = (), error: Exception | None = None
    ) -> list[list[float]]:
        """Return every rank's numbers, in one collective. If any has an error, all raise it."""
        ranks = [[float(error is not None), *numbers]]
        if self.size > 1:
            # float64 holds every count of one step exactly.
            ranks = self.gather_tensors(torch.tensor(ranks[0], dtype=torch.float64)).tolist()
        if not any(failed for failed, *_ in ranks):
            return [rank[1:] for rank in ranks]
        errors = self.gather_objects(error and MaskingError.of(error))
        raise error or _first_of(errors)

    def any(self, flag: bool) -> bool:
        """Return whether the flag is set on any rank."""
        return any(is_set for (is_set,) in self.gather([flag]))

    def first(self, reason: str | None) -> str | None:
        """Return the reason of the first rank that has one."""
        return next(filter(None, self.gather_objects(reason))) if self.any(bool(reason)) else None

    def together(
        self,
        work: Callable[[], Result],
        describe: Callable[[Result], Sequence[float]] = lambda result: (),
        num_numbers: int = 0,
    ) -> tuple[Result, list[list[float]]]:
        """Return this rank's result of ``work``, and the numbers that describe each rank's.

        An error on any rank is raised on all.
        """
        try:
            result = work()
            numbers = describe(result)
        except Exception as error:
            self.gather([0.0] * num_numbers, error)
            raise
        return result, self.gather(numbers)

    def gather_tensors(self, tensor: Tensor) -> Tensor:
        """Return every rank's tensor of this shape, stacked on the CPU."""
        tensors = [tensor.to(self.device)]
        if self.size > 1:
            mine, tensors = tensors[0], [torch.empty_like(tensors[0]) for _ in range(self.size)]
            dist.all_gather(tensors, mine, group=self.group)
        return torch.stack(tensors).cpu()

    def gather_objects(self, value: Any) -> list[Any]:
        values = [value] + [None] * (self.size - 1)
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.group)
        return values

    def sum(self, tensor: Tensor) -> Tensor:
        """Return the sum of every rank's tensor, on the CPU."""
        total = tensor.to(self.device, copy=True)
        if self.size > 1:
            dist.all_reduce(total, group=self.group)
        return total.cpu()

    def all_to_all(self, payloads: list[bytes] | None) -> list[bytes] | None:
        """Send one payload to each rank. If any rank has None, nothing is sent."""
        sent = [-1] * self.size if payloads is None else list(map(len, payloads))
        sizes = torch.zeros(self.size, dtype=torch.long, device=self.device)
        dist.all_to_all_single(sizes, torch.tensor(sent, device=self.device), group=self.group)
        expected = sizes.tolist()
        if payloads is None or min(expected) < 0:
            return None
        outgoing = torch.from_numpy(np.frombuffer(b"".join(payloads), dtype=np.uint8).copy())
        incoming = torch.zeros(sum(expected), dtype=torch.uint8, device=self.device)
        dist.all_to_all_single(incoming, outgoing.to(self.device), expected, sent, self.group)
        return [payload.numpy().tobytes() for payload in incoming.cpu().split(expected)]


def from_every_rank(work: Callable[[], Result]) -> list[Result]:
    """Return each process's result of ``work``, or raise one process's error on all."""
    ranks = Ranks.world(torch.device("cpu"))
    if ranks.size == 1:
        return [work()]
    result, error = None, None
    try:
        result = work()
    except Exception as raised:
        error = raised
    results, errors = zip(
        *ranks.gather_objects((result, error and MaskingError.of(error))), strict=True
    )
    if any(errors):
        raise _first_of(errors) from error
    return list(results)


def _first_of(errors: Sequence[MaskingError | None]) -> MaskingError:
    """Return the first rank's error, which names that rank unless all have the same one."""
    rank, error = next((rank, error) for rank, error in enumerate(errors) if error)
    return error if len(set(map(str, errors))) == 1 else error.at(f"on rank {rank}")


def on_rank_zero(work: Callable[[], Any]) -> Any:
    """Run ``work`` in the first process alone, and give every process its result or its error."""
    is_first = Ranks.world(torch.device("cpu")).rank == 0
    return from_every_rank(work if is_first else lambda: None)[0]


def is_under_fsdp(model: torch.nn.Module) -> bool:
    """Return whether FSDP1 or FSDP2 holds part of a model, whose passes are then collectives."""
    return any(isinstance(each, FSDPModule | FullyShardedDataParallel) for each in model.modules())


def local_part(tensor: Tensor) -> Tensor:
    """Return this rank's shard of a tensor that FSDP2 or tensor parallelism has split."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor
