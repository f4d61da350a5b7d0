"""Put prompts together with other rows' answers, from which KTO takes its baseline."""

from torch import Tensor

from composer_masking.batches import Batch
from composer_masking.errors import MaskingError
from composer_masking.masks import IGNORE_INDEX, MaskRule, document_starts, real_positions
from composer_masking.plan.padding import pad_rows

Part = dict[str, list[int]]  # A stretch of one row, by batch key.
#: For a rank that has to run the model, and has nothing to score.
SPARE = ({"input_ids": [0], "attention_mask": [1]}, {"labels": [IGNORE_INDEX]})
_PAD_VALUES = {"input_ids": 0, "attention_mask": 0, "labels": IGNORE_INDEX}


def split_rows(batch: Batch, rule: MaskRule) -> list[tuple[Part, Part]]:
    """The unpadded prompt and completion of each row that has a target."""
    scored = rule.weights(batch) != 0
    real = real_positions(batch, "attention_mask", batch["input_ids"], "input_ids")
    if rule.shift_labels and (document_starts(batch) & real & real.roll(1, 1)).any():
        raise MaskingError("a row holds several documents, but KTO marks whole rows; do not pack")

    rows = []
    for row in scored.any(1).nonzero()[:, 0].tolist():
        tokens, labels = batch["input_ids"][row], batch["labels"][row]
        if rule.shift_labels:
            in_completion = scored[row].cumsum(0) > 0
            columns = {
                "input_ids": tokens,
                "attention_mask": real[row].long(),
                "labels": labels.masked_fill(~scored[row], IGNORE_INDEX),
            }
            prompt, completion = (
                {key: values[real[row] & side].tolist() for key, values in columns.items()}
                for side in (~in_completion, in_completion)
            )
        else:
            prompt = {"input_ids": tokens[real[row]].tolist()}
            prompt["attention_mask"] = [1] * len(prompt["input_ids"])
            completion = {"labels": labels[scored[row]].tolist()}
        rows.append((prompt, completion))
    return rows


def join_parts(pairs: list[tuple[Part, Part]], limit: int | None) -> dict[str, Tensor]:
    """A prompt and another row's answer can be longer than any real row, and are cut to fit."""
    return {
        key: pad_rows([(a.get(key, []) + b.get(key, []))[:limit] for a, b in pairs], pad)
        for key, pad in _PAD_VALUES.items()
    }
