"""Where a run started, recorded so that a resumed run can rebuild its reference and verify it."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from composer.utils import dist, parse_uri, partial_format
from torch import nn

from composer_masking.loss.graph import local_part


@dataclass(frozen=True)
class Origin:
    """The reference is the model as built, with the weights of ``load_path`` if there is one."""

    #: Whether the policy gives it with its adapters off, so that there is nothing to rebuild.
    adapters_off: bool = False
    load_path: str | None = None
    ignore_keys: list[str] | None = None
    #: None where the release that saved the checkpoint kept none.
    checksum: int | None = None


@dataclass(frozen=True)
class Loading:
    """What the Trainer was asked to load, before ``autoresume`` may have chosen otherwise."""

    path: str | None
    ignore_keys: Any
    is_in_a_store: bool  # Whether a path names an object in ``load_object_store``.
    #: Loads a checkpoint's weights into a model, leaving out those keys. All ranks must call.
    load_weights: Callable[[nn.Module, str, Any], None]

    def resolve(self, path: str, run_name: str | None) -> str:
        """A link such as ``latest-rank0.pt`` moves on, and the working folder may change."""
        path = partial_format(str(path), run_name=run_name, rank=0, local_rank=0, node_rank=0)
        return path if self._is_remote(path) else str(Path(path).resolve())

    def finds(self, path: str) -> bool:
        """All ranks must call."""
        return all(dist.all_gather_object(self._is_remote(path) or Path(path).exists()))

    def _is_remote(self, path: str) -> bool:
        return self.is_in_a_store or bool(parse_uri(path)[0])


@torch.no_grad()
def checksum(model: nn.Module) -> int:
    """The same under any sharding, and in float32 or bfloat16. All ranks must call."""
    total = sum(
        int(local_part(parameter).to(torch.bfloat16).view(torch.int16).sum(dtype=torch.int64))
        for name, parameter in model.named_parameters()
        # LoRA draws its first matrix anew in each process, and it does nothing until B has learnt.
        if "lora_A" not in name
    )
    return sum(set(dist.all_gather_object(total)))  # Replicas have equal totals, and count once.
