"""Find rows that can show a fault.

Where all rows have equally many targets, any weighting gives the right gradient. Where no padding
has a label, a loss that trains on padding does too.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from composer_masking.audit.check.reference import world
from composer_masking.batches import TargetKey, by_name, with_values
from composer_masking.masks import MaskRule, has_row_labels, real_positions
from composer_masking.plan.documents import has_packed_rows

ROWS_SEARCHED = 4096
# Counts that are closer than this could hide a wrong weighting within the tolerance.
_UNEVEN_RATIO = 1.2


def traits_of(batch: Any, rule: MaskRule, target_key: TargetKey) -> set[str]:
    """Return the traits of all ranks' rows together. Each completes "rows with"."""
    named = by_name(batch, target_key)
    labels = named["labels"]
    weights = rule.weights(named).reshape(len(labels), -1)
    counts = weights.count_nonzero(1)
    traits = {
        "unequal numbers of targets": is_uneven(counts, 1),
        "no targets": not counts.all(),
        "unequal weights": len(weights[weights != 0].unique()) > 1,
    }
    if not has_row_labels(named):
        labelled = labels != rule.ignore_index
        key = "decoder_attention_mask" if rule.has_decoder(named) else "attention_mask"
        real = real_positions(named, key, labelled)
        traits["labels that are no targets"] = bool((labelled & (weights == 0))[:, 1:].any())
        traits["padding on the left"] = bool((real.any(1) & ~real[:, 0]).any())
        traits["several documents"] = not rule.has_decoder(named) and has_packed_rows(named)
    return set().union(*world.gather({name for name in traits if traits[name]}))


def is_uneven(targets_per_row: Tensor, microbatch_size: int) -> bool:
    """Return whether microbatches of that size, on any rank, differ in their targets per row."""
    means = {float(counts.double().mean()) for counts in targets_per_row.split(microbatch_size)}
    means = set().union(*world.gather(means))
    return max(means) > _UNEVEN_RATIO * min(means)


def search(
    batches: Iterable[Any], seen: set[str], rule: MaskRule, target_key: TargetKey
) -> Iterator[tuple[Any, set[str]]]:
    """Yield each batch with traits not yet ``seen``, and those. All ranks must read in step."""
    remaining, num_rows = iter(batches), 0
    while num_rows < ROWS_SEARCHED:
        batch = next(remaining, None)
        sizes = world.gather(0 if batch is None else len(by_name(batch, target_key)["labels"]))
        if not all(sizes):
            return
        num_rows += sum(sizes)
        if new := traits_of(batch, rule, target_key) - seen:
            seen = seen | new
            yield batch, new


def with_uneven_targets(batch: Any, rule: MaskRule, target_key: TargetKey) -> Any:
    """Return the batch with the later half of the first rank's first row's targets hidden."""
    if world.rank():
        return batch
    named = by_name(batch, target_key)
    columns = rule.weights(named)[0].nonzero()[:, 0]
    hidden, labels = columns[len(columns) // 2 :], named["labels"].clone()
    labels[0, hidden] = rule.ignore_index
    values: dict[str, Any] = {"labels": labels}
    if (cached := named.get("loss_generating_tokens")) is not None:  # llm-foundry's count per row.
        fewer = [cached[0] - len(hidden), *cached[1:]]
        values["loss_generating_tokens"] = torch.stack(fewer) if torch.is_tensor(cached) else fewer
    return with_values(batch, values, target_key)
