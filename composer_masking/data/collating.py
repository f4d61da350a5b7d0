"""Make a batch of stored rows, padded on the right to its longest example."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from composer_masking.config import IGNORE_INDEX
from composer_masking.plan.columns import pad_examples
from composer_masking.plan.dataset_info import NUM_SAMPLES, WHERE, DatasetInfo, RowKind


@dataclass(frozen=True)
class Collator:
    """Makes a batch of stored rows."""

    dataset_info: DatasetInfo
    #: Every source that a row can have, in the order of their ids.
    source_weights: Mapping[str, float]

    def __call__(self, rows: Sequence[Mapping[str, Any] | None]) -> dict[str, Any]:
        dataset_info = self.dataset_info
        ids = {name: at for at, name in enumerate(self.source_weights)}
        present = [row for row in rows if row is not None]
        entries = [(row, at) for row in present for at in range(len(row["examples"]))]
        entries = entries or [(self._nothing(), 0)]
        weights = [row["weight"] * self.source_weights[row["source"]] for row, _ in entries]
        batch: dict[str, Any] = pad_examples(
            [row["examples"][at] for row, at in entries],
            weights,
            pad_token=dataset_info.pad_token,
            has_decoder=dataset_info.has_decoder,
            multiple=dataset_info.pad_to_multiple_of,
        )
        batch["source_id"] = torch.tensor([ids[row["source"]] for row, _ in entries])
        batch[NUM_SAMPLES] = torch.tensor([int(at == 0) for _, at in entries])
        batch[NUM_SAMPLES][0] += len(present) - batch[NUM_SAMPLES].sum()  # Rows without examples.
        batch[WHERE] = [row["where"] for row, _ in entries]
        if RowKind.ANSWERS in dataset_info.kinds:
            return batch
        batch["group"] = torch.tensor([at == 0 for _, at in entries]).cumsum(0) - 1
        batch["row_weight"] = torch.tensor(weights)
        if RowKind.PROMPTS in dataset_info.kinds:
            texts = {key: [row[key] for row, _ in entries] for key in ("prompt", "columns")}
            return {**batch, **texts}
        batch["desirable"] = torch.tensor([row["desirable"][at] for row, at in entries])
        return batch

    def _nothing(self) -> dict[str, Any]:
        """Return a row without targets, for a rank whose last batch is empty."""
        example = {
            "input_ids": [self.dataset_info.pad_token],
            "labels": [IGNORE_INDEX],
            "weights": [0],
        }
        return {
            "examples": [example],
            "weight": 0.0,
            "source": next(iter(self.source_weights)),
            "desirable": [True],
            "prompt": "",
            "columns": "{}",
            "where": "",
        }
