"""Number a batch's labels, so that each result finds its way back from whatever cut ran it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from composer_masking.batches import Batch
from composer_masking.masks import get_token_labels
from composer_masking.plan.layout import Microbatch

#: The column that holds each label's number. Every layout carries it as it does the labels.
SLOT = "label_slot"


class LabelSlots:
    """The labels of some mappings, numbered row by row, and one mapping after another."""

    def __init__(self, mappings: Sequence[Batch]) -> None:
        self.mappings = mappings
        shapes = [get_token_labels(mapping).shape for mapping in mappings]
        self._sizes = [shape.numel() for shape in shapes]
        parts = torch.arange(len(self)).split(self._sizes)
        #: For each mapping, the numbers in the shape of its labels.
        self.numbers = [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]

    def __len__(self) -> int:
        return sum(self._sizes)

    def numbered(self, only: Tensor | None = None) -> list[dict[str, Any]]:
        """Return the mappings with the column ``SLOT``. ``only`` selects slots as the targets."""
        return [
            {**mapping, SLOT: numbers} | ({} if only is None else {"loss_mask": only[numbers]})
            for mapping, numbers in zip(self.mappings, self.numbers, strict=True)
        ]

    def like_the_labels(self, values: Tensor) -> list[Tensor]:
        """Return one value for each slot as one tensor for each mapping."""
        return [values[numbers] for numbers in self.numbers]


def slots_of(microbatch: Microbatch) -> Tensor:
    """Return the slot of each of a microbatch's targets, in the targets' order."""
    return microbatch.batch[SLOT][microbatch.weights != 0]
