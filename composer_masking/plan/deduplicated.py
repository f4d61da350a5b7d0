"""The deduplicated layout: trimmed rows, whose linear layers run each distinct position once.

The model still mixes the tokens of its own padded rows, so nothing has to be known of how it does.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch

from composer_masking.plan.costs import Budget
from composer_masking.plan.examples import Example, ExampleBatch
from composer_masking.plan.layout import (
    Contents,
    Copies,
    Examples,
    Outline,
    TokenPath,
    in_prefix_order,
)
from composer_masking.plan.trimmed import Trimmed

# Gathering and scattering around each layer costs about this part of a microbatch's work.
_LEAST_SAVING = 0.05


@dataclass(frozen=True)
class Deduplicated(Trimmed):
    """The deduplicated layout, for a causal model and rows that are padded on the right."""

    shares_prefixes: bool = True

    def cut(self, source: ExampleBatch, budget: Budget) -> list[Examples]:
        # Each microbatch runs the common prefix again.
        needed = [example for example in source.examples if example.is_needed]
        common = min(self._in_order(source, needed)[1][1:], default=0)
        costs = replace(self.costs, microbatch=self.costs.microbatch + common)
        return Trimmed(False, self.rounding, costs).cut(source, budget)

    def outline(self, source: ExampleBatch, group: Examples) -> Outline:
        outline, (paths, shared) = super().outline(source, group), self._in_order(source, group)
        copied = outline.body_positions - sum(path.length for path in paths) + sum(shared)
        if copied < _LEAST_SAVING * outline.body_positions:
            return outline

        def lay_out() -> Contents:
            return replace(outline.lay_out(), copies=self.copies(source, group))

        return replace(
            outline, lay_out=lay_out, shared_positions=sum(shared), copied_positions=copied
        )

    def copies(self, source: ExampleBatch, group: Examples) -> Copies:
        """Return which positions of these rows, once trimmed, repeat an earlier one."""
        (width,) = self.widths(source, group)
        slots = np.arange(len(group) * width).reshape(-1, width)
        number_of = {example.row: number for number, example in enumerate(group)}
        before = slots[0, :0]
        for path, num_shared in zip(*self._in_order(source, group), strict=True):
            row = slots[number_of[path.example.row]]
            row[:num_shared] = before[:num_shared]
            row[path.length :] = row[path.length - 1]  # No target depends on these.
            before = row
        firsts, places = np.unique(slots, return_inverse=True)
        return Copies(torch.from_numpy(firsts), torch.from_numpy(places.reshape(slots.shape)))

    def _in_order(self, source: ExampleBatch, group: Examples) -> tuple[list[TokenPath], list[int]]:
        paths = [self._path(source, example) for example in group]
        return in_prefix_order(paths) if paths else ([], [])

    def _path(self, source: ExampleBatch, example: Example) -> TokenPath:
        if not self.shares_prefixes:
            return TokenPath(example, example.length)
        tokens, codes = source.batch["input_ids"], np.zeros(example.length, dtype=np.int64)
        for key, shift in (("input_ids", 0), ("position_ids", 30), ("sequence_id", 52)):
            if (column := source.batch.get(key)) is not None:
                values = column.expand_as(tokens)[example.row, : example.length]
                codes += values.cpu().numpy().astype(np.int64) << shift
        return TokenPath(example, example.length, codes)
