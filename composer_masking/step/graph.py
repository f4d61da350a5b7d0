"""Questions about, and one change to, the autograd graph behind a loss."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor


def nodes_behind(tensors: Iterable[Tensor], exclude: set[Any] | None = None) -> set[Any]:
    """Every autograd node that the tensors depend on, without passing through ``exclude``."""
    seen: set[Any] = set()
    pending = [tensor.grad_fn for tensor in tensors]
    while pending:
        node = pending.pop()
        if node is None or node in seen or (exclude and node in exclude):
            continue
        seen.add(node)
        pending.extend(parent for parent, _ in node.next_functions)
    return seen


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
    for node in nodes_behind([zero], exclude=nodes_behind(live)):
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
