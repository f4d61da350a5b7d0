"""Give unequal weights to a scalar that weighs every target the same.

A scalar hides its per-target values, but not its gradient. Multiplying the gradient on each
target's logits by its weight over the mean weight gives the weighted gradient of any per-target
function of the logits. The value can follow only for the plain cross-entropy.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from composer_masking.errors import MaskingError
from composer_masking.heads.base import Predictions
from composer_masking.hosts.composer.inference import ForwardPass, LossInference, is_opaque
from composer_masking.loss import (
    Edge,
    Node,
    Term,
    edge_of,
    equals_cross_entropy,
    nodes_behind,
    nodes_from,
)
from composer_masking.plan.columns import tensors_in

UNREDUCED_CURE = (
    "return it unreduced, shaped like labels, or compute it as "
    "masked_mean(losses, build_loss_mask(batch))"
)


def reweight(
    even: Sequence[Term],
    others: Sequence[Term],
    forward: ForwardPass,
    inference: LossInference,
    *,
    another_takes_weights: bool,
) -> list[Term]:
    """Weigh the ``even`` terms, and return the terms that have to be added for that."""
    trained = [term for term in even if term.is_trained and term.values.requires_grad]
    needs_a_taker = bool(trained) and not another_takes_weights
    predictions = forward.predictions() if needs_a_taker else forward.predictions_if_any()
    routes: dict[str, set[Node]] = {}
    if predictions is not None:
        logits = edge_of(predictions.logits)
        routes = {term.name: nodes_between(term.values, logits) for term in trained}
    routed = [term for term in trained if routes.get(term.name)]
    unrouted = [term for term in trained if not routes.get(term.name)]

    added, left_even = [], [term.name for term in unrouted]
    if predictions is not None:
        added += _scale_gradients(routed, routes, [*others, *unrouted], predictions, forward)
        corrections, weighed = _correct_cross_entropies(
            even, routed, unrouted, predictions, forward, inference
        )
        added += corrections
        left_even = [name for name in left_even if name not in weighed]
    if needs_a_taker and len(left_even) == len(trained):
        raise MaskingError(
            f"the targets have unequal weights, but no entry of the model's loss ({left_even}) "
            "applies them or is computed from the logits that forward() returns",
            UNREDUCED_CURE,
        )
    for name in left_even:
        _warn_of_equal_weights(repr(name), forward)
    return added


def _correct_cross_entropies(
    even: Sequence[Term],
    routed: Sequence[Term],
    unrouted: Sequence[Term],
    predictions: Predictions,
    forward: ForwardPass,
    inference: LossInference,
) -> tuple[list[Term], set[str]]:
    """Add ``Σ(w - mean w) · cross-entropy`` to each term that is the plain cross-entropy.

    That mends a logged value. It also mends the gradient of a term that has no route through the
    logits, as when compiled code returns both. Returns the additions, and the names so mended.
    """
    with torch.set_grad_enabled(bool(unrouted)):
        results = predictions.cross_entropies()
    if results is not None and not forward.driver.is_cross_entropy:
        matches = {term.name: equals_cross_entropy(term.values, *results) for term in even}
    else:
        flag = torch.tensor(results is not None).to(predictions.logits.device, non_blocking=True)
        matches = dict.fromkeys((term.name for term in even), flag)

    mended = set()
    for term in unrouted:
        refusal = MaskingError(
            f"the targets have unequal weights, and the model's loss {term.name!r} is not the "
            "plain cross-entropy of its logits, while torch.compile or a copy of the logits hides "
            "how it depends on them",
            f"compute it in loss() from the logits, or {UNREDUCED_CURE}",
        )
        if inference.is_cross_entropy(term.name, matches[term.name]):
            mended.add(term.name)
            forward.deferred.refuse(refusal, when=~matches[term.name])
        elif is_opaque(predictions.logits.grad_fn) and (
            predictions.logits.grad_fn in nodes_behind([term.values])
        ):
            raise refusal
    for term in routed:
        forward.deferred.warn(
            f"the model's loss {term.name!r} gets the exactly weighted gradient, but is logged as "
            "its own unweighted mean, as it is not the plain cross-entropy of the logits",
            f"to log the weighted value, {UNREDUCED_CURE}",
            when=~matches[term.name],
        )
    if results is None:
        return [], mended
    losses, excess = results[0], predictions.targets.weights - forward.plan.mean_weight
    left_even = {term.name for term in unrouted} - mended
    corrections = [
        replace(
            term,
            values=losses if term.name in mended else losses.detach().where(matches[term.name], 0),
            weights=excess,
        )
        for term in even
        if term.name not in left_even
    ]
    return corrections, mended


def _scale_gradients(
    routed: Sequence[Term],
    routes: dict[str, set[Node]],
    others: Sequence[Term],
    predictions: Predictions,
    forward: ForwardPass,
) -> list[Term]:
    """Scale what these terms send back to the logits, and leave alone what the others send."""
    if not routed:
        return []
    logits = edge_of(predictions.logits)
    for term in routed:
        _require_logits_alone(term.name, routes[term.name], predictions, forward)
    names, route = [term.name for term in routed], set().union(*routes.values())
    scale = _gradient_scaler(names, predictions, forward)
    trained_others = [term.values for term in others if term.is_trained]
    if not route & nodes_behind(trained_others, logits.__eq__):
        for node in route:
            slots = [slot for slot, edge in enumerate(node.next_functions) if edge == logits]
            if slots:
                node.register_hook(partial(_scale_slots, scale, slots))
        return []

    # The two kinds of gradient meet before they reach the logits, so ours is taken on its own.
    # FSDP hooks whatever a module returns, and would take that for the real backward pass.
    made_in_forward = nodes_behind(tensors_in(forward.outputs), logits.__eq__)
    if route & made_in_forward or any(map(is_opaque, route)):
        raise MaskingError(
            f"the targets have unequal weights, and the model's loss {names[0]!r} shares tensors "
            "with an entry that is a mean over something else",
            UNREDUCED_CURE,
        )
    # Per target and not per mean, so that half precision does not underflow.
    count = len(predictions.targets)
    total = torch.stack([term.values.float().sum() for term in routed]).sum()
    gradient = _gradient_apart(count * total, predictions.logits)
    extra = _AddGradient.apply(predictions.logits, scale(gradient) - gradient)
    return [replace(routed[0], values=extra / count)]


def _gradient_scaler(
    names: list[str], predictions: Predictions, forward: ForwardPass
) -> Callable[[Tensor], Tensor]:
    # The function holds no tensor of the graph, which would then outlive a failed pass.
    weights = predictions.targets.weights
    factors = predictions.spread(weights / forward.plan.mean_weight, elsewhere=0.0)
    is_unscored = predictions.spread(torch.zeros_like(weights), elsewhere=1.0).bool()
    deferred, is_known = forward.deferred, forward.driver.is_cross_entropy

    def scale(gradient: Tensor) -> Tensor:
        if not is_known:
            refusal = MaskingError(
                f"the targets have unequal weights, and the model's loss ({names}) also scores "
                "positions that predict no target, so it is not a mean over the targets",
                "check shift_labels, or return that part as an entry of its own and name it in "
                "terms",
            )
            deferred.refuse(refusal, when=((gradient.abs() > 0) & is_unscored).any())
        return (gradient * factors).to(gradient.dtype)

    return scale


def _scale_slots(
    scale: Callable[[Tensor], Tensor], slots: list[int], gradients: tuple[Any, ...], _: Any
) -> tuple[Any, ...]:
    return tuple(
        scale(gradient) if slot in slots and gradient is not None else gradient
        for slot, gradient in enumerate(gradients)
    )


def _require_logits_alone(
    name: str, route: set[Node], predictions: Predictions, forward: ForwardPass
) -> None:
    # Anything else that the term trains keeps equal weights, which suits only an added penalty.
    logits = edge_of(predictions.logits)
    branches: list[Edge] = []
    is_added = True
    for node in route:
        for edge in node.next_functions:
            if edge[0] is not None and edge != logits and edge[0] not in route:
                branches.append(edge)
                is_sum = node.name() in ("AddBackward0", "SubBackward0")
                is_added &= is_sum and torch.Size(node._input_metadata[0].shape).numel() == 1
    if not branches or (is_added and not forward.driver.has_own_loss):
        return
    if is_added and not forward.driver.has_router_loss:
        shared = nodes_from(branches, logits.__eq__) & nodes_behind([predictions.logits])
        is_added = not any(node.next_functions for node in shared)
    if not is_added:
        raise MaskingError(
            f"the targets have unequal weights, and the model's loss {name!r} depends on more than "
            "the logits that forward() returns",
            UNREDUCED_CURE,
        )
    _warn_of_equal_weights(f"{name!r}, in the part that is added to it,", forward)


def _warn_of_equal_weights(what: str, forward: ForwardPass) -> None:
    forward.deferred.warn(
        f"the model's loss {what} is not computed from the logits, so it gives every target the "
        "same weight",
        f"if it is a mean over the targets, {UNREDUCED_CURE}",
    )


def _gradient_apart(loss: Tensor, logits: Tensor) -> Tensor:
    """Return the gradient on the logits, without running the hooks on them."""
    hooks = logits._backward_hooks if logits._backward_hooks is not None else {}
    saved = dict(hooks)
    hooks.clear()
    try:
        return torch.autograd.grad(loss, logits, retain_graph=True)[0]
    finally:
        hooks.update(saved)


class _AddGradient(torch.autograd.Function):
    """A 0 whose gradient is given. Multiplying the two would give NaN for a logit of -inf."""

    @staticmethod
    def forward(context: Any, logits: Tensor, gradient: Tensor) -> Tensor:
        context.save_for_backward(gradient)
        return logits.new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(context: Any, scale: Tensor) -> tuple[Tensor, None]:
        return context.saved_tensors[0] * scale, None


def nodes_between(tensor: Tensor, source: Edge) -> set[Node]:
    """Return the nodes through which ``tensor`` depends on ``source``."""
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
