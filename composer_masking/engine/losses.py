"""Train on a function of the targets' log-probabilities: the user's own, or an objective's.

The function gets whole groups of examples, and is differentiated apart from the model. With
``w = ∂loss / ∂logprobs``, the model's gradient is that of ``Σ w · logprobs``, which adds up over
any cut. A group whose targets share a microbatch gets its ``w`` there. For any other group, the
log-probabilities are first computed without gradients.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from composer_masking.batches import Batch
from composer_masking.config import Unit
from composer_masking.engine.inputs import mappings_in
from composer_masking.engine.model_pass import Scores
from composer_masking.engine.planner import Planner
from composer_masking.engine.slots import SLOT, count_slots, numbered, slots_of
from composer_masking.engine.verbs import score
from composer_masking.errors import MaskingError
from composer_masking.heads.base import LossSpec
from composer_masking.loss import Term, nodes_behind, weighted_sum
from composer_masking.plan.columns import take_rows
from composer_masking.plan.examples import STAYS_WITH
from composer_masking.plan.layout import Microbatch
from composer_masking.plan.plan import Plan
from composer_masking.reductions import widest_float

#: From log-probabilities shaped like a batch's labels, and that batch, to unreduced losses.
LossFunction = Callable[[Tensor, Batch], Tensor]


class Loss(ABC):
    """A loss with named parts, which is trained on one mapping. Objectives are of this kind.

    It reads nothing but its arguments, so its rows may run on another rank. It must be 0 for rows
    without targets.
    """

    #: Each part's name in the log, and what the part is multiplied by in the total.
    coefficients: Mapping[str, float]
    #: Whether a target's loss depends on other targets of its group.
    reads_groups: bool
    #: What the head is to compute: the temperature, and any entropies or values.
    spec: LossSpec

    @abstractmethod
    def start_pass(self, loss_scale: float) -> None:
        """Forget any earlier pass over this step. A retry or SAM makes several."""

    @abstractmethod
    def losses(self, logprobs: Tensor, batch: Batch) -> Mapping[str, Tensor]:
        """Return each part for some rows, whose ``logprobs`` are shaped like their labels.

        With ``reads_groups`` the rows are whole groups, and a part is a scalar: their share of the
        whole step's loss. Otherwise they may be any stretches of rows, with the further columns
        ``entropies`` and ``values``, and a part has one loss for each label.
        """


class StepLoss:
    """Applies a loss to one step: first :meth:`plan`, then each microbatch's :meth:`terms`.

    All ranks must build it together.
    """

    def __init__(
        self, loss: Loss | LossFunction, batch: Any, spec: LossSpec, planner: Planner
    ) -> None:
        self._loss, self.spec, self._planner, self._host = loss, spec, planner, planner.host
        self._coefficients = loss.coefficients if isinstance(loss, Loss) else {"loss": 1.0}
        self._reads_groups = not isinstance(loss, Loss) or loss.reads_groups
        #: The function's first error. It waits for the step's end, where all ranks can hear of it.
        self.error: Exception | None = None
        #: The value of each part, for the groups whose loss no term has yet reported.
        self._values: dict[str, Any] = defaultdict(float)
        self._marked: Sequence[Batch] = [batch]
        if self._reads_groups:
            ranks = self._host.ranks
            self._marked, counts = ranks.together(
                lambda: _with_groups_marked(mappings_in(batch), ranks.rank),
                lambda marked: [sum(len(each[STAYS_WITH].unique()) for each in marked)],
                1,
            )
            self._num_groups = sum(count for (count,) in counts)

    def plan(self, make_plan: Callable[[Sequence[Batch], bool], Plan]) -> Plan:
        """Plan the step, and differentiate the loss of the groups that the plan splits.

        ``make_plan`` gets the mappings, and whether their rows may move to other ranks.
        """
        host, may_move = self._host, isinstance(self._loss, Loss)
        if isinstance(self._loss, Loss):
            self._loss.start_pass(1.0 if host.scaler is None else host.scaler.get_scale())
        if self.spec.value_head is not None:
            self._planner.runners[0].keep_hidden_states()
        plan = make_plan(self._marked, may_move)
        if not self._reads_groups:
            return plan
        self._mappings = [plan.sources[0].unmasked] if plan.has_arrivals else self._marked
        is_split = self._read_plan(plan)
        table: Tensor | None = torch.zeros(3, len(is_split))
        if host.ranks.any(bool(is_split.any())):
            only_split = [
                {**_without(mapping, STAYS_WITH), "loss_mask": is_split[mapping[SLOT]]}
                for mapping in self._mappings
            ]
            scoring = make_plan(only_split, False)
            table = score(self._planner, scoring, len(is_split), self.spec)
            plan = replace(plan, scored_positions=scoring.body_positions)
        if table is None:
            return self.plan(make_plan)
        slots = is_split.nonzero()[:, 0]
        # The user's loss of a group without targets need not be 0.
        groups = self._group_of_slot[slots].unique() if may_move else (~self._is_whole).nonzero()
        self._gradient = torch.zeros_like(table[0])
        self._gradient[slots] = self._differentiate(groups.flatten(), slots, table[0, slots]).cpu()
        return plan

    def terms(self, scores: Scores, microbatch: Microbatch, batch: Batch) -> list[Term]:
        """Return a microbatch's terms, from its targets' scores and its rows on the device."""
        if not self._reads_groups:
            return self._terms_per_label(scores, microbatch, batch)
        logprobs, slots = scores.logprobs, slots_of(microbatch)
        groups = self._group_of_slot[slots]
        (whole,) = self._is_whole[groups].nonzero(as_tuple=True)
        on_device = whole.to(logprobs.device, non_blocking=True)
        gradient = self._gradient[slots].to(logprobs, non_blocking=True)
        gradient[on_device] = self._differentiate(
            groups[whole].unique(), slots[whole], logprobs.detach()[on_device]
        )
        # This is 0, and has the gradient of the whole loss. The parts give only their values.
        carrier = weighted_sum(logprobs - logprobs.detach(), gradient)
        carrier = carrier / sum(self._coefficients.values())
        values, self._values = self._values, defaultdict(float)
        weight = float(bool(values) or len(slots) > 0)
        return [
            Term(name, carrier + torch.as_tensor(values[name]).to(carrier), weight, Unit.STEP, each)
            for name, each in self._coefficients.items()
        ]

    def _terms_per_label(self, scores: Scores, microbatch: Microbatch, batch: Batch) -> list[Term]:
        assert isinstance(self._loss, Loss)
        weights = microbatch.weights
        places = weights.flatten().nonzero()[:, 0].to(self._host.device, non_blocking=True)
        logprobs, entropies, values = (
            each.new_zeros(weights.numel()).index_put((places,), each).view_as(weights)
            for each in scores
        )
        losses = self._loss.losses(logprobs, {**batch, "entropies": entropies, "values": values})
        return [
            Term(name, losses[name], weights if microbatch.targets else 0.0, Unit.TARGETS, each)
            for name, each in self._coefficients.items()
        ]

    def _read_plan(self, plan: Plan) -> Tensor:
        """Note each slot's group and weight. Return whether it is a target of a split group."""
        mappings, size = self._mappings, count_slots(self._mappings)
        marks, groups = torch.cat([each[STAYS_WITH] for each in mappings]).unique(True, True)
        #: For each mapping, each row's group. The groups of all mappings are numbered in one run.
        self._groups = groups.split([len(each[SLOT]) for each in mappings])
        self._group_of_slot = torch.zeros(size, dtype=torch.long)
        for mapping, group_of_row in zip(mappings, self._groups, strict=True):
            self._group_of_slot[mapping[SLOT]] = group_of_row[:, None]
        self._weights = torch.zeros(size, dtype=torch.float64)
        num_microbatches = torch.zeros_like(marks)
        for microbatch in plan.cut:
            slots = slots_of(microbatch)
            self._weights[slots] = microbatch.targets.weights
            num_microbatches[self._group_of_slot[slots].unique()] += 1
        self._weights /= plan.global_denominator(Unit.TARGETS) or 1
        self._is_whole = num_microbatches == 1
        self._values.clear()
        return ~self._is_whole[self._group_of_slot] & (self._weights != 0)

    def _differentiate(self, groups: Tensor, slots: Tensor, logprobs: Tensor) -> Tensor:
        """Note these groups' loss, and return its gradient by their targets' logprobs."""
        leaf, total = logprobs.to(self._host.device).detach().requires_grad_(), 0.0
        if self.error is not None or not len(groups):
            return torch.zeros_like(leaf)
        try:
            with torch.autocast(leaf.device.type, enabled=False), torch.enable_grad():
                for mapping, group_of_row in zip(self._mappings, self._groups, strict=True):
                    is_given = torch.isin(group_of_row, groups)
                    parts = self._parts(mapping, is_given, slots, leaf) if is_given.any() else {}
                    for name, part in parts.items():
                        total = total + self._coefficients[name] * part  # type: ignore[assignment]
                        self._values[name] = self._values[name] + part.detach()
                return torch.autograd.grad(torch.as_tensor(total), leaf)[0]
        except Exception as error:
            self.error = error
            return torch.zeros_like(leaf)

    def _parts(
        self, mapping: Batch, is_given: Tensor, slots: Tensor, leaf: Tensor
    ) -> Mapping[str, Tensor]:
        """Call the loss on some rows of a mapping. Return their share of each part of the loss."""
        rows = take_rows(mapping, is_given.nonzero()[:, 0].tolist(), len(is_given))
        logprobs = _spread(leaf, slots, rows[SLOT])
        batch = self._host.to_device(_without(rows, SLOT, STAYS_WITH))
        if isinstance(self._loss, Loss):  # Rows that come from two ranks may have one number.
            groups = self._host.to_device(rows[STAYS_WITH])
            return self._loss.losses(logprobs, {**batch, "group": groups})
        losses = self._loss(logprobs, batch)
        is_one_group = len(mapping[STAYS_WITH].unique()) == 1
        _require_usable(losses, leaf, logprobs.shape, len(rows[STAYS_WITH].unique()), is_one_group)
        if losses.ndim == 2:
            return {"loss": weighted_sum(losses, self._weights[rows[SLOT]])}
        return {"loss": losses.sum(dtype=widest_float(losses)) / self._num_groups}


def _with_groups_marked(mappings: Sequence[Batch], rank: int) -> list[dict[str, Any]]:
    """Return the mappings numbered, with a mark for each group that no other has on any rank."""
    marked, first = numbered(mappings), rank << 32
    for mapping in marked:
        mapping[STAYS_WITH] = first + _groups_of(mapping)
        first += len(mapping[STAYS_WITH])
    return marked


def _groups_of(mapping: Batch) -> Tensor:
    """Return each row's group, numbered from 0 without gaps."""
    num_rows = len(mapping["labels"])
    if (column := mapping.get("group")) is None:
        return torch.arange(num_rows)
    is_a_list = isinstance(column, list | tuple) and all(isinstance(each, int) for each in column)
    groups = torch.tensor(column) if is_a_list else column
    if not isinstance(groups, Tensor) or groups.is_floating_point() or groups.shape != (num_rows,):
        raise MaskingError(
            f"group is not one integer for each of the {num_rows} rows",
            "give a tensor such as [0, 0, 1, 1], whose equal numbers mark the rows of one group",
        )
    return groups.unique(return_inverse=True)[1]


def _without(mapping: Batch, *keys: str) -> dict[str, Any]:
    return {key: value for key, value in mapping.items() if key not in keys}


def _spread(logprobs: Tensor, slots: Tensor, wanted: Tensor) -> Tensor:
    """Return the log-probability of each ``wanted`` slot, or 0 if ``slots`` lacks it."""
    (listed,) = torch.isin(slots, wanted).nonzero(as_tuple=True)
    ordered, order = wanted.flatten().sort()
    places = order[torch.searchsorted(ordered, slots[listed])]
    listed, places = (each.to(logprobs.device, non_blocking=True) for each in (listed, places))
    return logprobs.new_zeros(wanted.numel()).index_put((places,), logprobs[listed]).view_as(wanted)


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
