"""A model's loss, whether a tensor, a tuple or a dict, as named entries."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from composer_masking.batches import like
from composer_masking.errors import MaskingError
from composer_masking.loss.findings import Findings
from composer_masking.loss.graph import is_plain_sum, zeroed
from composer_masking.loss.terms import TOTAL

LONE_ENTRY = "loss"


def name_entries(loss: Any) -> dict[str, Tensor]:
    """Name the entries as Composer logs them."""
    if isinstance(loss, Mapping):
        entries = dict(loss)
    elif isinstance(loss, tuple | list):
        entries = {f"loss{position}": value for position, value in enumerate(loss)}
    else:
        entries = {LONE_ENTRY: loss}
    if not entries:
        raise MaskingError("the model's loss is empty; return at least one tensor")
    for name, value in entries.items():
        if not isinstance(value, Tensor):
            raise MaskingError(f"the model's loss {name!r} is {value!r}; return a tensor")
    return entries


def in_form_of(loss: Any, entries: dict[str, Tensor]) -> Any:
    """Undo :func:`name_entries`."""
    if isinstance(loss, tuple | list):
        return like(loss, list(entries.values()))
    return {name: entries[name] for name in loss} if isinstance(loss, Mapping) else entries["loss"]


@dataclass(frozen=True)
class ScalarEntries:
    entries: dict[str, Tensor]
    own_total: Tensor | None  # A dict's 'total', which Composer would train on alone.

    @classmethod
    def of(cls, named: Mapping[str, Tensor]) -> "ScalarEntries":
        for name, value in named.items():
            if value.numel() != 1:
                raise MaskingError(
                    f"the loss {name!r} was given the shape {tuple(value.shape)} after loss() had "
                    "returned; keep it a scalar in callbacks and algorithms"
                )
        entries = dict(named)
        return cls(entries, entries.pop(TOTAL, None) if len(entries) > 1 else None)

    @property
    def trained(self) -> list[str]:
        """The entries that make up the total. Beside a 'total', a detached one is only logged."""
        return [
            name
            for name, value in self.entries.items()
            if self.own_total is None or value.requires_grad
        ]

    @property
    def total_is_their_sum(self) -> bool:
        parts = [self.entries[name] for name in self.trained]
        return self.own_total is None or is_plain_sum(self.own_total, parts)

    def require_total_is_their_sum(self, findings: Findings, *, has_empty_entries: bool) -> None:
        """Where the graph does not show it, the values must."""
        if self.own_total is None or self.total_is_their_sum:
            return
        parts = [self.entries[name] for name in self.trained]
        total = self.own_total.detach().reshape(())
        values = torch.stack([total * 0, *(part.detach().reshape(()) for part in parts)])
        rounding = 8 * max(torch.finfo(each.dtype).eps for each in (self.own_total, *parts))
        gap, allowed = (total - values.sum()).abs(), rounding * values.abs().sum()
        findings.refuse(
            f"the loss's 'total' is not the plain sum of {self.trained}, so it cannot be rebuilt "
            "once each entry has its own denominator; leave 'total' out, put each coefficient "
            "inside its entry, and do not detach the entries",
            # NaN from an empty entry leaves the sum unproven. NaN from real targets is not ours.
            when=~(gap <= allowed) if has_empty_entries else gap > allowed,
        )

    def with_zeros(self, empty: set[str], findings: Findings) -> dict[str, Tensor]:
        """All entries, with 0 in place of each empty one and a total to match."""
        entries = {
            name: zeroed(value) if name in empty else value for name, value in self.entries.items()
        }
        if self.own_total is not None and empty >= set(entries):
            entries[TOTAL] = zeroed(self.own_total)
        elif self.own_total is not None:
            self.require_total_is_their_sum(findings, has_empty_entries=True)
            parts = [entries[name] for name in self.trained] or [self.own_total]
            entries[TOTAL] = sum(parts[1:], start=parts[0])
        return entries
