"""A model's loss, whether a tensor, a tuple or a dict, as named scalar entries."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from composer_masking.errors import MaskingError
from composer_masking.step.exchange import Faults
from composer_masking.step.graph import is_plain_sum, zeroed


@dataclass(frozen=True)
class LossEntries:
    loss: Any
    entries: dict[str, Tensor]
    own_total: Tensor | None  # A dict's 'total', which Composer would train on alone.

    @classmethod
    def of(cls, loss: Any) -> "LossEntries":
        """Name the entries as Composer logs them; a lone tensor is called 'loss'."""
        if isinstance(loss, Mapping):
            entries = dict(loss)
        elif isinstance(loss, tuple | list):
            entries = {f"loss{position}": value for position, value in enumerate(loss)}
        else:
            entries = {"loss": loss}
        if not entries:
            raise MaskingError("the model's loss is empty; return at least one scalar tensor")
        for name, value in entries.items():
            if not isinstance(value, Tensor) or value.numel() != 1:
                found = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else repr(value)
                raise MaskingError(
                    f"the model's loss {name!r} has {found}, so what it averages over is unknown; "
                    "return a scalar tensor, for example from reduce_loss(losses, mask)"
                )
        own_total = entries.pop("total", None) if len(entries) > 1 else None
        return cls(loss, entries, own_total)

    @property
    def trained(self) -> list[str]:
        """The entries that make up the total. Beside a 'total', a detached one is only logged."""
        return [
            name
            for name, value in self.entries.items()
            if self.own_total is None or value.requires_grad
        ]

    def check_total(self, faults: Faults, *, has_empty_entries: bool) -> None:
        """Note a fault unless the model's own total is the sum of its entries."""
        parts = [self.entries[name] for name in self.trained]
        if self.own_total is None or is_plain_sum(self.own_total, parts):
            return
        total = self.own_total.detach().reshape(())
        values = torch.stack([total * 0, *(part.detach().reshape(()) for part in parts)])
        rounding = 8 * max(torch.finfo(each.dtype).eps for each in (self.own_total, *parts))
        gap, allowed = (total - values.sum()).abs(), rounding * values.abs().sum()
        faults.add(
            f"the loss's 'total' is not the plain sum of {self.trained}, so it cannot be rebuilt "
            "once each entry has its own denominator; leave 'total' out, put each coefficient "
            "inside its entry, and do not detach the entries",
            # NaN from an empty entry leaves the sum unproven. NaN from real targets is not ours.
            when=~(gap <= allowed) if has_empty_entries else gap > allowed,
        )

    def with_zeros(self, empty: set[str], faults: Faults) -> Any:
        """The loss in its own type, with 0 in place of each empty entry and a total to match."""
        entries = {
            name: zeroed(value) if name in empty else value for name, value in self.entries.items()
        }
        if isinstance(self.loss, tuple | list):
            return (list if isinstance(self.loss, list) else tuple)(entries.values())
        if not isinstance(self.loss, Mapping):
            return entries["loss"]
        if self.own_total is not None and empty == set(entries):
            entries["total"] = zeroed(self.own_total)
        elif self.own_total is not None:
            self.check_total(faults, has_empty_entries=True)
            parts = [entries[name] for name in self.trained] or [self.own_total]
            entries["total"] = sum(parts[1:], start=parts[0])
        return {name: entries[name] for name in self.loss}
