"""The made-up rows on which a model is tried before any real ones are at hand."""

from typing import Any

import torch
from torch import Tensor

from composer_masking.config import IGNORE_INDEX

# A long prefix in common, a short one, and none. The last two rows together are as long as one.
_ROWS = [
    [11, 5, 17, 8, 14, 6, 19, 9, 22, 13, 24, 4],
    [11, 5, 17, 8, 14, 6, 21, 7, 12, 25],
    [11, 13, 4, 18, 10, 23, 26],
    [16, 20, 15, 3, 27],
]
# These follow the first row's last target, and must change nothing.
_TAIL = [7, 18, 10]
#: The width of the batch, in which every row has padding.
WIDTH = 16
#: A sliding window is narrowed to this, as rows past a real one would take thousands of tokens.
WINDOW = 4


def probe_rows(config: Any) -> list[list[int]]:
    """Return the four rows, as token ids that a model of this config has."""
    return [_in_vocabulary(row, config) for row in _ROWS]


def probe_batch(config: Any, *, has_decoder: bool) -> dict[str, Tensor]:
    """Return the rows as a padded batch, in which every token but a short tail is a label."""
    first, *others = probe_rows(config)
    rows = [first + _in_vocabulary(_TAIL, config), *others]
    tokens = torch.tensor([row + [0] * (WIDTH - len(row)) for row in rows])
    real = torch.arange(WIDTH) < torch.tensor([len(row) for row in rows])[:, None]
    labels = tokens.masked_fill(~real, IGNORE_INDEX)
    labels[0, len(first) :] = IGNORE_INDEX
    return {
        "input_ids": tokens,
        "attention_mask": real.long(),
        "sequence_id": real.long() - 1,
        "labels": labels,
        **({"decoder_input_ids": tokens} if has_decoder else {}),
    }


def _in_vocabulary(tokens: list[int], config: Any) -> list[int]:
    return [token % getattr(config, "vocab_size", token + 1) for token in tokens]
