"""Make a batch of stored rows, padded on the right to its longest example."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from composer_masking.masks import IGNORE_INDEX
from composer_masking.plan.contents import NUM_SAMPLES, Contents, Kind
from composer_masking.plan.padding import pad_examples


@dataclass(frozen=True)
class Collator:
    contents: Contents
    #: Every source that a row can have, in the order of their ids.
    source_weights: Mapping[str, float]

    def __call__(self, rows: Sequence[Mapping[str, Any] | None]) -> dict[str, Any]:
        contents, ids = self.contents, {name: at for at, name in enumerate(self.source_weights)}
        present = [row for row in rows if row is not None]
        entries = [(row, at) for row in present for at in range(len(row["examples"]))]
        entries = entries or [(self._nothing(), 0)]
        weights = [row["weight"] * self.source_weights[row["source"]] for row, _ in entries]
        batch: dict[str, Any] = pad_examples(
            [row["examples"][at] for row, at in entries],
            weights,
            pad_token=contents.pad_token,
            has_decoder=contents.has_decoder,
            multiple=contents.pad_to_multiple_of,
        )
        batch["source_id"] = torch.tensor([ids[row["source"]] for row, _ in entries])
        batch[NUM_SAMPLES] = torch.tensor([int(at == 0) for _, at in entries])
        batch[NUM_SAMPLES][0] += len(present) - batch[NUM_SAMPLES].sum()  # Rows without examples.
        if Kind.ANSWERS in contents.kinds:
            return batch
        batch["row_weight"] = torch.tensor(weights)
        if Kind.PROMPTS in contents.kinds:
            texts = {
                key: [row[key] for row, _ in entries] for key in ("prompt", "columns", "where")
            }
            return {**batch, **texts}
        batch["desirable"] = torch.tensor([row["desirable"][at] for row, at in entries])
        return batch

    def _nothing(self) -> dict[str, Any]:
        """For a rank whose last batch is empty, as it still has to run the model."""
        example = {"input_ids": [self.contents.pad_token], "labels": [IGNORE_INDEX], "weights": [0]}
        return {
            "examples": [example],
            "weight": 0.0,
            "source": next(iter(self.source_weights)),
            "desirable": [True],
            "prompt": "",
            "columns": "{}",
            "where": "",
        }
