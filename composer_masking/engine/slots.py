"""Number a batch's labels, so that each result finds its label again, whatever cut has run it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from composer_masking.batches import Batch
from composer_masking.masks import get_token_labels
from composer_masking.plan.layout import Microbatch

#: The column that holds each label's number. Every layout carries it as it does the labels.
SLOT = "label_slot"


def numbered(mappings: Sequence[Batch]) -> list[dict[str, Any]]:
    """Return the mappings with the column ``SLOT``. It counts from 1, as padding fills in 0."""
    shapes = [get_token_labels(mapping).shape for mapping in mappings]
    sizes = [shape.numel() for shape in shapes]
    parts = zip(mappings, shapes, torch.arange(1, sum(sizes) + 1).split(sizes), strict=True)
    return [{**mapping, SLOT: slots.view(shape)} for mapping, shape, slots in parts]


def count_slots(mappings: Sequence[Batch]) -> int:
    """Return the length of a tensor that the slots of these numbered mappings can index."""
    return 1 + max(int(mapping[SLOT].max()) for mapping in mappings)


def slots_of(microbatch: Microbatch) -> Tensor:
    """Return the slot of each of a microbatch's targets, in the targets' order."""
    return microbatch.batch[SLOT][microbatch.weights != 0]
