"""The rows on which a model is tried: four made-up ones, and short stretches of a real batch."""

from collections.abc import Collection
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from composer_masking.config import IGNORE_INDEX
from composer_masking.plan.columns import is_per_position, side_of, take_windows
from composer_masking.plan.examples import Example, ExampleBatch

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
_MOST_POSITIONS, _COLUMNS = 192, 64
# So many tokens after a row's last target are taken too. A causal model's loss ignores them.
_TAIL_LENGTH = 4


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


def excerpt_of(
    source: ExampleBatch, keys: Collection[str], max_positions: int | None = None
) -> dict[str, Any] | None:
    """Return these keys of some rows, with their labels; or None if no row has a target.

    The rows are spread over the batch. By turns, each gives the end of its targets and its start.
    """
    examples = [example for example in source.examples if example.counts.targets]
    if not examples or source.has_row_labels:
        return None
    positions = min(_MOST_POSITIONS, max_positions or _MOST_POSITIONS)
    columns_each = max(_COLUMNS, positions // (len(examples) * len(source.widths)))
    widths = [min(width, columns_each) for width in source.widths]
    count = min(max(positions // sum(widths), 2), len(examples))
    examples = [examples[number * len(examples) // count] for number in range(count)]

    def first_column(number: int, example: Example) -> int:
        if len(widths) > 1:
            return 0
        targets = source.weights[example.row].nonzero()
        start = int(targets[-1]) + 1 + _TAIL_LENGTH - widths[0]
        if number % 2:
            start = example.spans[0].start if source.shifts else int(targets[0])
        return min(max(start, 0), source.widths[0] - widths[0])

    starts = torch.tensor([first_column(*pair) for pair in enumerate(examples)])[:, None]
    rows, excerpt = [example.row for example in examples], {}
    for key in {*keys, "labels"} & source.batch.keys():
        side = side_of(key)
        shape, columns = source.real[side].shape, starts + torch.arange(widths[side])
        value = take_windows({key: source.batch[key]}, rows, columns, shape)[key]
        excerpt[key] = value.cpu() if isinstance(value, Tensor) else value
    if is_per_position(excerpt.get("position_ids"), widths[0]):
        numbers = excerpt["position_ids"]
        # Kernels find a packed row's documents by their zeros, which the first may have lost.
        is_first = F.pad(numbers.diff() < 1, (1, 0)).cumsum(1) == 0
        is_packed = ~is_first.all(1, keepdim=True)
        excerpt["position_ids"] = numbers - numbers[:, :1] * (is_first & is_packed)
    labels = excerpt["labels"].long()
    if source.shifts and is_per_position(excerpt.get("input_ids"), widths[0]):
        # A prompt has no target, and would show nothing.
        is_real = source.real[0][torch.tensor(rows)[:, None], starts + torch.arange(widths[0])]
        follows_a_token = is_real & is_real.roll(1, 1)
        is_prompt = (labels[:, 1:] == IGNORE_INDEX).all(1, keepdim=True)
        labels = labels.where(~(is_prompt & follows_a_token), excerpt["input_ids"].long())
    return {**excerpt, "labels": labels} if (labels != IGNORE_INDEX).any() else None
