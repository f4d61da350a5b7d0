"""A term of the loss, and its part of the whole batch's."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from composer_masking.config import MeanOver
from composer_masking.plan.columns import tensors_in
from composer_masking.plan.plan import Plan
from composer_masking.reductions import widest_float

Node = Any
Edge = tuple[Node, int]  # A node, and which of its forward outputs.

TOTAL = "total"
CROSS_ENTROPY = "cross_entropy"
DISTILLATION = "distillation"
ROUTER = "router"


@dataclass(frozen=True)
class Term:
    """One part of the loss: ``Σ(weights · values) / global denominator``, logged under its name."""

    name: str
    #: One value per weight; or a mean over the microbatch, whose weight is its local denominator.
    values: Tensor
    weights: Tensor | float
    over: MeanOver
    #: What it is multiplied by in the total. With None, it is only logged.
    coefficient: float | None = 1.0

    @property
    def is_trained(self) -> bool:
        return self.coefficient is not None

    @property
    def is_empty(self) -> bool:
        return self.weights.numel() == 0 if isinstance(self.weights, Tensor) else not self.weights

    def part(self, plan: Plan, scale: float) -> Tensor:
        """Return this microbatch's part of the global batch's mean, times ``scale``."""
        scale /= plan.global_denominator(self.over)
        if isinstance(self.weights, Tensor):
            return weighted_sum(self.values, self.weights * scale)
        return self.values.reshape(()).to(widest_float(self.values)) * (self.weights * scale)


def weighted_sum(values: Tensor, weights: Tensor) -> Tensor:
    """Return ``Σ(weights · values)`` in float32 or wider. A value of weight 0 may be NaN."""
    weights = weights.to(widest_float(values)).to(values.device, non_blocking=True)
    return (torch.where(weights != 0, values, 0) * weights).sum()


def equals_cross_entropy(value: Tensor, losses: Tensor, label_logits: Tensor) -> Tensor:
    """Return whether a scalar is the mean of these cross-entropies, as a flag on the device.

    A NaN counts as equal. It is then the model's own, and shows in the log.
    """
    value, mean = value.detach().reshape(()), losses.detach().mean()
    return ~(
        (value - mean).abs() > rounding_error(value, mean + label_logits.detach().abs().mean())
    )


def rounding_error(value: Tensor, magnitude: Tensor) -> Tensor:
    """Return the rounding error of ``value``'s type, plus that of float32 sums of this size."""
    of_type = 2 * torch.finfo(value.dtype).eps * value.abs() if value.is_floating_point() else 0
    return of_type + 16 * torch.finfo(torch.float32).eps * magnitude


def add_up(
    terms: Sequence[Term], plan: Plan, outputs: Any, *, scale: float, live: Iterable[Tensor]
) -> dict[str, Tensor]:
    """Return each name's part of the batch's loss, and their total, which is a fresh tensor.

    ``scale`` is the number of parts that will be averaged, where they should be summed. The graph
    behind ``live`` gets a gradient from elsewhere, even if no term needs it.
    """
    zero = terms[0].values.new_zeros((), dtype=torch.float32)
    logged = dict.fromkeys((term.name for term in terms), zero)
    trained = []
    for term in terms:
        if not term.is_empty:
            part = term.part(plan, scale)
            logged[term.name] = logged[term.name] + part.detach()
            trained += [] if term.coefficient is None else [term.coefficient * part]

    total = sum(trained, start=zero.clone())
    # DDP and FSDP wait for every gradient, so what adds nothing must still run backward.
    idle = [term.values for term in terms if term.is_empty]
    if not all(values.requires_grad for values in idle):
        idle += tensors_in(outputs)  # A model's own guard has returned a constant.
    total = total + silent_zero(idle, live=[*trained, *live])
    logged.pop(TOTAL, None)  # Last, whichever terms it came from: ranks compare the order.
    return {**logged, TOTAL: total}


def silent_zero(dead: Iterable[Tensor], live: Iterable[Tensor]) -> Tensor | float:
    """Return a 0 whose backward pass runs through all of ``dead``'s graph and adds nothing.

    DDP and FSDP wait for every gradient, so the graph has to run. Multiplying by 0 is not enough,
    as an empty ``sum / count`` turns that into NaN. Each node that no ``live`` tensor needs is
    therefore made to pass on zeros, which is its true gradient. NaN in a live tensor still flows.
    """
    anchors = [tensor.reshape(-1)[:1].sum().float() for tensor in dead if tensor.requires_grad]
    if not anchors:
        return 0.0
    zero = zeroed(torch.stack(anchors).sum())
    needed = nodes_behind(live)
    for node in nodes_behind([zero], lambda edge: edge[0] in needed):
        if node.next_functions:
            node.register_hook(_pass_on_zeros)
    return zero


def zeroed(value: Tensor) -> Tensor:
    """Return zeros that are still on ``value``'s graph, even if it is NaN."""
    return torch.where(torch.zeros_like(value, dtype=torch.bool), value, 0)


def _pass_on_zeros(gradients: tuple[Tensor | None, ...], _: Any) -> tuple[Tensor | None, ...]:
    return tuple(None if gradient is None else torch.zeros_like(gradient) for gradient in gradients)


def edge_of(tensor: Tensor) -> Edge:
    return tensor.grad_fn, tensor.output_nr


def nodes_behind(
    tensors: Iterable[Tensor], stops_at: Callable[[Edge], bool] = lambda edge: False
) -> set[Node]:
    """Return every node that the tensors depend on, without following an edge that ``stops_at``."""
    return nodes_from(map(edge_of, tensors), stops_at)


def nodes_from(edges: Iterable[Edge], stops_at: Callable[[Edge], bool]) -> set[Node]:
    seen: set[Node] = set()
    pending = list(edges)
    while pending:
        edge = pending.pop()
        if edge[0] is not None and edge[0] not in seen and not stops_at(edge):
            seen.add(edge[0])
            pending.extend(edge[0].next_functions)
    return seen
