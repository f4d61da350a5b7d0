"""Keep track of which of the Transformers Trainer's checkpoints are whole, ours, and good."""

import shutil
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from composer_masking.distributed import Ranks, local_part
from composer_masking.errors import MaskingError, require_format
from composer_masking.train.folder import OUR_STATE, START_ANOTHER

FORMAT_VERSION = 1


class Checkpoints:
    """The checkpoints in a folder, of which a link names the one to go on from.

    A step can ruin the weights and be finite itself. So none is removed until a later one has
    trained. Only the first rank may call the methods that write.
    """

    def __init__(self, folder: Path, num_to_keep: int) -> None:
        self.folder, self._num_to_keep, self._link = folder, num_to_keep, folder / "latest"
        self._proven = self.latest

    @property
    def latest(self) -> Path | None:
        return self.folder / self._link.readlink() if self._link.is_symlink() else None

    def require_free(self, *, may_overwrite: bool) -> None:
        """Refuse to start a run that would replace another's checkpoints."""
        foreign = [path for path in self._all() if not (path / OUR_STATE).exists()]
        if theirs := [path for path in foreign if any(path.iterdir())]:
            raise MaskingError(f"{str(theirs[0])!r} is not from this command", START_ANOTHER)
        if self.latest is not None and not may_overwrite:
            raise MaskingError(
                f"{str(self.folder)!r} holds an earlier run's checkpoints",
                f"set autoresume or save_overwrite to true, or {START_ANOTHER}",
            )
        self._proven = None
        self._link.unlink(missing_ok=True)

    def begin(self, checkpoint: Path, state: dict[str, Any]) -> None:
        """Write our part of a checkpoint, before the Trainer writes its own."""
        checkpoint.mkdir(parents=True, exist_ok=True)
        torch.save({"format_version": FORMAT_VERSION, **state}, checkpoint / OUR_STATE)

    def read(self, checkpoint: Path) -> dict[str, Any]:
        state = torch.load(checkpoint / OUR_STATE)
        require_format(repr(str(checkpoint)), state["format_version"], FORMAT_VERSION)
        return state

    def point_to(self, checkpoint: Path | None) -> None:
        """Have a resume start from this checkpoint, which is whole, or else from the start."""
        if checkpoint is None:
            self._link.unlink(missing_ok=True)
            return
        (new := self.folder / ".latest").unlink(missing_ok=True)
        new.symlink_to(checkpoint.name)
        new.replace(self._link)

    def accept_the_latest(self) -> None:
        if (latest := self.latest) is None or latest == self._proven:
            return
        self._proven, ours = latest, [path for path in self._all() if (path / OUR_STATE).exists()]
        for path in ours[: ours.index(latest) + 1][: -max(self._num_to_keep, 1)]:
            if self._num_to_keep >= 0:
                shutil.rmtree(path)

    def go_back(self) -> None:
        """Have a resume start from the last checkpoint whose weights gave a finite step."""
        self.point_to(self._proven)

    def _all(self) -> list[Path]:
        paths = (path for path in self.folder.glob("checkpoint-*") if path.name[11:].isdigit())
        return sorted(paths, key=lambda path: int(path.name[11:]))


@torch.no_grad()
def checksum(model: nn.Module, ranks: Ranks) -> int:
    """Return a checksum of the weights that train, alike under any sharding. All must call."""
    sums = torch.zeros(2, dtype=torch.long)
    for parameter in (each for each in model.parameters() if each.requires_grad):
        bits = local_part(parameter).contiguous().view(-1).view(torch.int16)
        sums[int(isinstance(parameter, DTensor))] += int(bits.sum(dtype=torch.long))
    return int(sums[0] + ranks.sum(sums)[1])
