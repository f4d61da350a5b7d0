"""Train on the user's own function of the targets' log-probabilities.

The function gets whole groups of examples, and is differentiated apart from the model. With
``w = ∂loss / ∂logprobs``, the model's gradient is that of ``Σ w · logprobs``, which adds up over
any cut. A group whose targets share a microbatch gets its ``w`` there. For any other group, the
log-probabilities are first computed without gradients.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from composer_masking.batches import Batch
from composer_masking.config import Unit
from composer_masking.engine.host import Host
from composer_masking.engine.slots import LabelSlots, slots_of
from composer_masking.errors import MaskingError
from composer_masking.loss import Term, nodes_behind, weighted_sum
from composer_masking.plan.examples import STAYS_WITH
from composer_masking.plan.layout import Microbatch
from composer_masking.plan.plan import Plan
from composer_masking.plan.rows import take_rows
from composer_masking.reductions import widest_float

#: From log-probabilities shaped like a batch's labels, and that batch, to unreduced losses.
LossFunction = Callable[[Tensor, Batch], Tensor]


class GroupLoss:
    """A loss function, applied to this rank's groups of one step."""

    def __init__(self, function: LossFunction, slots: LabelSlots, host: Host) -> None:
        if not callable(function):
            raise MaskingError(
                f"loss is a {type(function).__name__}", "give a function of (logprobs, batch)"
            )
        self._function, self.slots, self._host = function, slots, host
        #: For each mapping, each row's group. The groups of all mappings are numbered in one run.
        self._groups: list[Tensor] = []
        self.num_groups = 0
        for mapping in slots.mappings:
            self._groups.append(_groups_of(mapping) + self.num_groups)
            self.num_groups = int(self._groups[-1].max()) + 1
        pairs = zip(self._groups, slots.numbers, strict=True)
        self._group_of_slot = torch.cat([g.repeat_interleave(n.shape[1]) for g, n in pairs])
        #: This rank's part of the step's loss, so far.
        self.value = torch.zeros((), device=host.device)
        #: The function's first error. It waits for the step's end, where all ranks can hear of it.
        self.error: Exception | None = None

    def marked(self) -> list[dict[str, Any]]:
        """Return the mappings with the columns by which a plan keeps each group together."""
        pairs = zip(self.slots.numbered(), self._groups, strict=True)
        return [{**mapping, STAYS_WITH: groups} for mapping, groups in pairs]

    def read_plan(self, plan: Plan, num_groups: int) -> Tensor:
        """Return whether each slot is a target of a group that the plan has split.

        ``num_groups`` counts those of all ranks.
        """
        self._weights = torch.zeros(len(self.slots), dtype=torch.float64)
        num_microbatches = torch.zeros(self.num_groups, dtype=torch.long)
        for microbatch in plan.cut:
            slots = slots_of(microbatch)
            self._weights[slots] = microbatch.targets.weights
            num_microbatches[self._group_of_slot[slots].unique()] += 1
        self._weights /= plan.global_denominator(Unit.TARGETS) or 1
        self._num_groups_on_all_ranks, self._is_whole = num_groups, num_microbatches == 1
        return ~self._is_whole[self._group_of_slot] & (self._weights != 0)

    def start(self, slots: Tensor, logprobs: Tensor) -> None:
        """Differentiate the loss of the split groups, and of those without targets."""
        self._gradient = torch.zeros(len(self.slots), dtype=logprobs.dtype)
        groups = (~self._is_whole).nonzero()[:, 0]
        self._gradient[slots] = self._differentiate(groups, slots, logprobs).cpu()

    def term(self, logprobs: Tensor, microbatch: Microbatch) -> Term:
        """Return ``Σ w · logprobs`` over a microbatch's targets."""
        slots = slots_of(microbatch)
        groups = self._group_of_slot[slots]
        (whole,) = self._is_whole[groups].nonzero(as_tuple=True)
        on_device = whole.to(logprobs.device, non_blocking=True)
        gradient = self._gradient[slots].to(logprobs, non_blocking=True)
        gradient[on_device] = self._differentiate(
            groups[whole].unique(), slots[whole], logprobs.detach()[on_device]
        )
        return Term("loss", logprobs, gradient, Unit.STEP)

    def _differentiate(self, groups: Tensor, slots: Tensor, logprobs: Tensor) -> Tensor:
        """Add these groups' loss to ``value``. Return its gradient by their targets' logprobs."""
        leaf = logprobs.to(self._host.device).detach().requires_grad_()
        if self.error is None and len(groups):
            try:
                with torch.autocast(leaf.device.type, enabled=False):
                    loss = torch.stack(list(self._losses(groups, slots, leaf))).sum()
                    (gradient,) = torch.autograd.grad(loss, leaf)
                self.value = self.value + loss.detach()
                return gradient
            except Exception as error:
                self.error = error
        return torch.zeros_like(leaf)

    def _losses(self, groups: Tensor, slots: Tensor, leaf: Tensor) -> Iterator[Tensor]:
        """Yield, for each mapping that has some of these groups, their part of the step's loss."""
        for mapping, numbers, group_of_row in zip(
            self.slots.mappings, self.slots.numbers, self._groups, strict=True
        ):
            (rows,) = torch.isin(group_of_row, groups).nonzero(as_tuple=True)
            if not len(rows):
                continue
            batch = self._host.to_device(take_rows(mapping, rows.tolist(), len(numbers)))
            losses = self._function(_spread(leaf, slots, numbers[rows]), batch)
            num_groups = len(group_of_row[rows].unique())
            is_one_group = group_of_row.min() == group_of_row.max()
            _require_usable(losses, leaf, numbers[rows].shape, num_groups, bool(is_one_group))
            if losses.ndim == 2:
                yield weighted_sum(losses, self._weights[numbers[rows]])
            else:
                yield losses.sum(dtype=widest_float(losses)) / self._num_groups_on_all_ranks


def _groups_of(mapping: Batch) -> Tensor:
    """Return each row's group, numbered from 0 without gaps."""
    num_rows = len(mapping["labels"])
    if (given := mapping.get("group")) is None:
        return torch.arange(num_rows)
    is_a_list = isinstance(given, list | tuple) and all(isinstance(each, int) for each in given)
    groups = torch.tensor(given) if is_a_list else given
    if not isinstance(groups, Tensor) or groups.is_floating_point() or groups.shape != (num_rows,):
        raise MaskingError(
            f"group is not one integer for each of the {num_rows} rows",
            "give a tensor such as [0, 0, 1, 1], whose equal numbers mark the rows of one group",
        )
    return groups.unique(return_inverse=True)[1]


def _spread(logprobs: Tensor, slots: Tensor, numbers: Tensor) -> Tensor:
    """Return the log-probability of each slot in ``numbers``, or 0 if ``slots`` lacks it."""
    (listed,) = torch.isin(slots, numbers).nonzero(as_tuple=True)
    places = torch.searchsorted(numbers.flatten(), slots[listed])
    listed, places = (each.to(logprobs.device, non_blocking=True) for each in (listed, places))
    return (
        logprobs.new_zeros(numbers.numel()).index_put((places,), logprobs[listed]).view_as(numbers)
    )


def _require_usable(
    losses: Any, leaf: Tensor, labels: torch.Size, num_groups: int, is_one_group: bool
) -> None:
    # A mean over several groups would change with the cut, so only a lone group may get a scalar.
    shapes = [labels, (num_groups,), *[()] * is_one_group]
    if not isinstance(losses, Tensor) or losses.shape not in shapes:
        what = (
            f"shape {tuple(losses.shape)}" if isinstance(losses, Tensor) else type(losses).__name__
        )
        raise MaskingError(
            f"the loss function has returned {what}",
            f"return one loss for each label, of shape {tuple(labels)}, or one for each group, of "
            f"shape ({num_groups},), and take no mean",
        )
    sources = [node.variable for node in nodes_behind([losses]) if hasattr(node, "variable")]
    if not any(source is leaf for source in sources):
        raise MaskingError(
            "the loss function's result has no gradient by logprobs",
            "compute it from them with PyTorch, without detach(), item() or no_grad()",
        )
    if len(sources) > 1:
        raise MaskingError(
            "the loss function's result depends on another tensor that requires a gradient, and "
            "the engine trains only through logprobs",
            "detach that tensor",
        )
