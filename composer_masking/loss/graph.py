"""Walks over, and changes to, the autograd graph behind a loss."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

Node = Any
Edge = tuple[Node, int]  # A node, and which of its forward outputs.


def edge_of(tensor: Tensor) -> Edge:
    return tensor.grad_fn, tensor.output_nr


def nodes_behind(
    tensors: Iterable[Tensor], stops_at: Callable[[Edge], bool] = lambda edge: False
) -> set[Node]:
    """Every node that the tensors depend on, without following an edge that ``stops_at``."""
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


def nodes_between(tensor: Tensor, source: Edge) -> set[Node]:
    """The nodes through which ``tensor`` depends on ``source``."""
    users, pending = defaultdict(list), []
    for node in nodes_behind([tensor], source.__eq__):
        for edge in node.next_functions:
            users[edge[0]].append(node)
            pending += [node] if edge == source else []
    between: set[Node] = set()
    while pending:
        node = pending.pop()
        if node not in between:
            between.add(node)
            pending += users[node]
    return between


def silent_zero(dead: Iterable[Tensor], live: Iterable[Tensor]) -> Tensor | float:
    """Return a 0 whose backward pass runs through all of ``dead``'s graph and adds nothing.

    DDP and FSDP wait for every gradient, so the graph has to run. Multiplying by 0 is not enough,
    as an empty ``sum / count`` turns that into NaN. Each node that no ``live`` tensor needs is
    therefore made to pass on zeros, which is its true gradient. NaN in a live tensor still flows.
    """
    anchors = [each.reshape(-1)[:1].sum().float() for each in dead if each.requires_grad]
    if not anchors:
        return 0.0
    zero = zeroed(torch.stack(anchors).sum())
    needed = nodes_behind(live)
    for node in nodes_behind([zero], lambda edge: edge[0] in needed):
        if node.next_functions:
            node.register_hook(_pass_on_zeros)
    return zero


def zeroed(value: Tensor) -> Tensor:
    """Zeros that are still on ``value``'s graph, even if it is NaN."""
    return torch.where(torch.zeros_like(value, dtype=torch.bool), value, 0)


def is_plain_sum(total: Tensor, parts: Iterable[Tensor]) -> bool:
    """Whether ``total`` was made by adding up exactly these tensors, each once."""
    unused = [part.grad_fn for part in parts]
    pending: list[Any] = [total.grad_fn]
    while pending:
        node = pending.pop()
        if node is None:
            continue
        if node in unused:
            unused.remove(node)
        elif node.name() == "AddBackward0" and node._saved_alpha == 1:
            pending.extend(parent for parent, _ in node.next_functions)
        else:
            return False
    return not unused


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for inner in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(inner)
    elif hasattr(value, "__dataclass_fields__"):
        yield from tensors_in(vars(value))


def _pass_on_zeros(gradients: tuple[Tensor | None, ...], _: Any) -> tuple[Tensor | None, ...]:
    return tuple(None if each is None else torch.zeros_like(each) for each in gradients)


def local_part(tensor: Tensor) -> Tensor:
    """This rank's shard of a tensor that FSDP2 or tensor parallelism has split."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor
