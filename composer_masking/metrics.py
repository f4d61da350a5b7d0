"""Metrics that keep sums and counts, and divide once."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torchmetrics import Metric

from composer_masking.batches import Batch
from composer_masking.config import IGNORE_INDEX
from composer_masking.errors import MaskingError
from composer_masking.reductions import apply_mask

# With sparse logits, the batch key that says which row each position of the logits came from.
LOGIT_ROWS = "logit_rows"


class GroupedMean(Metric):
    """The weighted mean of each group, over all updates and ranks.

    ``groups`` is a list of names, or a number of groups that are named by their ids.
    ``compute()`` returns ``{name: mean}`` and leaves out the groups that saw no value.

    >>> metric = GroupedMean(["code", "chat", "maths"])
    >>> metric.update(torch.tensor([1.0, 2.0, 4.0]), torch.tensor([0, 1, 1]))
    >>> metric.compute()
    {'code': tensor(1.), 'chat': tensor(3.)}
    """

    full_state_update = False
    sums: Tensor
    counts: Tensor

    def __init__(self, groups: Sequence[str] | int, **kwargs: Any) -> None:
        # A sharded checkpoint would store a cached result by its groups, and then not load.
        super().__init__(**{"compute_with_cache": False, **kwargs})
        self.groups = [str(name) for name in (range(groups) if isinstance(groups, int) else groups)]
        if isinstance(groups, str) or not self.groups or len(set(self.groups)) < len(self.groups):
            raise MaskingError(f"groups is {groups!r}", "give a list of distinct names, or a count")
        # Fixed shapes let every rank join every collective. The last slot collects unknown ids,
        # so that all ranks raise together in compute() and update() never waits for the device.
        for name in ("sums", "counts"):
            self.add_state(name, torch.zeros(len(self.groups) + 1).double(), dist_reduce_fx="sum")

    def update(self, values: Tensor, group_ids: Tensor, mask: Tensor | None = None) -> None:
        """Add ``values``. ``group_ids`` and ``mask`` have their shape, or one entry per row."""
        if mask is None:
            mask = torch.ones_like(values, dtype=torch.bool)
        weights, values = apply_mask(mask.detach(), values=values.detach().double())
        ids = torch.as_tensor(group_ids, device=values.device)
        if ids.is_floating_point() or ids.shape != values.shape[: ids.ndim]:
            raise MaskingError(
                f"group_ids is {ids.dtype} of shape {tuple(ids.shape)} but values has shape "
                f"{tuple(values.shape)}",
                "give one integer id per value or per row",
            )
        ids = ids.long().reshape((*ids.shape, *[1] * (values.ndim - ids.ndim))).expand_as(values)
        ids = torch.where((ids >= 0) & (ids < len(self.groups)), ids, len(self.groups)).flatten()
        ids = ids.to(self.sums.device)
        self.sums = self.sums.index_add(0, ids, (weights * values).flatten().to(self.sums))
        self.counts = self.counts.index_add(0, ids, weights.flatten().to(self.counts))

    def compute(self) -> Any:
        *counts, unknown = self.counts.tolist()
        if unknown:
            raise MaskingError(
                f"{type(self).__name__} got group ids outside 0 to {len(self.groups) - 1}",
                "give it more groups, or mask those values",
            )
        means = (self.sums / self.counts).float()
        return {name: means[index] for index, name in enumerate(self.groups) if counts[index]}


class MaskedMean(GroupedMean):
    """The weighted mean over all updates and ranks.

    ``compute()`` returns a scalar, or an empty dict if nothing was seen: there is no mean to log.

    >>> metric = MaskedMean()
    >>> metric.update(torch.tensor([1.0, 9.0]), torch.tensor([1, 0]))
    >>> metric.update(torch.tensor([2.0, 2.0, 2.0]))
    >>> metric.compute()
    tensor(1.7500)
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(["mean"], **kwargs)

    def update(self, values: Tensor, mask: Tensor | None = None) -> None:  # type: ignore[override]
        super().update(values, torch.zeros_like(values, dtype=torch.long), mask)

    def compute(self) -> Any:
        return super().compute().get("mean", {})


class LossPerSource(GroupedMean):
    """Cross-entropy per data source, for a ``HuggingFaceModel`` with ``use_logits=True``.

    Each batch holds one integer per row under ``key``. ``sources`` is as ``GroupedMean``'s groups.
    """

    needs_batch = True  # HuggingFaceModel then passes the batch, and labels that it has shifted.

    def __init__(
        self, sources: Sequence[str] | int = 256, *, key: str = "source_id", **kwargs: Any
    ) -> None:
        super().__init__(sources, **kwargs)
        self.key = key

    def update(self, batch: Batch, outputs: Tensor, labels: Tensor) -> None:  # type: ignore[override]
        if self.key not in batch:
            raise MaskingError(
                f"the batch has no {self.key!r}, only {list(batch)}",
                "use the loader masked_finetuning, or have the collator add one source id per row",
            )
        sources = torch.as_tensor(batch[self.key], device=labels.device)
        if LOGIT_ROWS in batch:
            sources = sources[batch[LOGIT_ROWS]]
        losses = F.cross_entropy(outputs.flatten(0, 1).float(), labels.flatten(), reduction="none")
        super().update(losses.view_as(labels), sources, labels != IGNORE_INDEX)
