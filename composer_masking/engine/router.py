"""A mixture of experts' load-balancing loss, exact however its tokens are cut into microbatches.

For ``E`` experts it is ``E · Σ f · P``. ``f`` is how often a token chooses each expert, and ``P``
is each expert's mean probability, both over all tokens and layers. ``f`` has no gradient, so once
it is known the loss is a sum over tokens, and each microbatch can add its part.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from composer_masking.engine.host import Host
from composer_masking.models.facts import ModelFacts
from composer_masking.patching import patched
from composer_masking.plan.layout import Microbatch
from composer_masking.plan.plan import Plan
from composer_masking.reductions import safe_divide, widest_float

#: The column that numbers the groups of rows, if each is to have a router loss of its own.
ROUTER_GROUP = "router_group"
#: From each layer's router logits, and the number of experts that a token chooses, to a loss.
Balance = Callable[[Sequence[Tensor], int], Tensor]
_in_use: list[Balance] = []


class RouterLoss:
    """One step's router loss: the sum of that of each of the plan's ``router_groups``."""

    def __init__(self, host: Host, plan: Plan) -> None:
        self._host, self._plan = host, plan
        #: For each group and expert, how many choices fall on it. None until they are counted.
        self._counts: Tensor | None = None
        self._counted: Tensor | float = 0.0
        #: This rank's part of each group's loss, so far.
        self.losses: Tensor | float = 0.0

    def count(self, microbatch: Microbatch, logits: Sequence[Tensor], top_k: int) -> Tensor:
        """Count a microbatch's choices, in a pass before the step's first gradient."""
        self._counted += self._sums(microbatch, logits, top_k)[0]
        return no_loss(logits, top_k)

    def finish_counting(self) -> None:
        if isinstance(self._counted, Tensor):  # Or the model has returned no router logits.
            self._counts = self._over_ranks(self._counted)

    def mean(self, microbatch: Microbatch, logits: Sequence[Tensor], top_k: int) -> Tensor:
        """Return the loss as a mean over the microbatch's tokens, as the model's own one is."""
        chosen, probabilities = self._sums(microbatch, logits, top_k)
        counts = self._counts
        if counts is None:  # No other microbatch of this rank has tokens of these groups.
            counts = chosen if self._plan.keeps_groups_whole else self._over_ranks(chosen)
        num_routed = counts.sum(1) / top_k
        parts = safe_divide(counts.shape[1] * (counts * probabilities).sum(1), num_routed**2)
        self.losses = self.losses + parts.detach()
        return parts.sum() * (self._plan.global_counts.tokens / (microbatch.counts.tokens or 1))

    def _sums(self, microbatch: Microbatch, logits: Sequence[Tensor], top_k: int) -> list[Tensor]:
        """Return each group's choices and probabilities, summed over its tokens and the layers."""
        rows, positions = microbatch.routed_tokens()
        groups = torch.zeros_like(rows)
        if self._plan.router_groups > 1:
            groups = microbatch.batch[ROUTER_GROUP][rows]
        # A position counts once for each row that passes through it.
        weights = torch.zeros(self._plan.router_groups, microbatch.body_positions)
        weights.index_put_((groups, positions), torch.ones(len(rows)), accumulate=True)
        dtype, device = widest_float(logits[0]), self._host.device
        chosen = probabilities = torch.zeros((), dtype=dtype, device=device)
        for layer in logits:
            shares = layer.flatten(0, -2).softmax(1)
            is_chosen = torch.zeros_like(shares).scatter_(1, shares.topk(top_k).indices, 1)
            chosen, probabilities = chosen + is_chosen.to(dtype), probabilities + shares.to(dtype)
        weights = weights.to(device, dtype, non_blocking=True)
        with torch.autocast(device.type, enabled=False):
            return [weights @ chosen, weights @ probabilities]

    def _over_ranks(self, counts: Tensor) -> Tensor:
        if self._host.ranks.size == 1:
            return counts
        self._host.before_collective()
        return self._host.ranks.sum(counts).to(counts.device)


def no_loss(logits: Sequence[Tensor], top_k: int) -> Tensor:
    return logits[0].new_zeros((), dtype=torch.float32)


@contextmanager
def balancing_with(facts: ModelFacts, balance: Balance) -> Iterator[None]:
    """Have a model with ``has_the_usual_router_loss`` call ``balance`` for that loss."""
    _in_use.append(balance)
    try:
        with patched(facts.home, load_balancing_loss_func=_balance):
            yield
    finally:
        _in_use.pop()


@torch.compiler.disable
def _balance(gate_logits: Any, num_experts: int, top_k: int, attention_mask: Any = None) -> Tensor:
    return _in_use[-1](gate_logits, top_k)
