"""Attention on whole paths through PyTorch's public SDPA, for any device, type and option."""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.utils.checkpoint import checkpoint

from composer_masking.attention.blocks import Call
from composer_masking.reductions import widest_float

# Where a mask is needed, it covers this many queries at a time.
_MASKED_QUERIES = 1024
# Where the scores themselves are needed, about this many exist at a time. A GPU needs more to be
# kept busy.
_SCORES_ON_A_CPU, _SCORES_ON_A_GPU = 2**18, 2**25


@dataclass(frozen=True)
class Rule:
    """How one layer turns scores into weights."""

    scale: float
    dropout: float = 0.0
    window: int | None = None
    cap: float | None = None
    #: For each head, the score of one more key, whose value is 0.
    sinks: Tensor | None = None


class Sdpa:
    """Attends to one path at a time. All layers of a microbatch share its masks."""

    def __init__(self) -> None:
        self._masks: dict[tuple[Any, ...], Tensor] = {}

    def __call__(self, rule: Rule, call: Call, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Attend, with (positions, heads, size) tensors that have been gathered for the call."""
        return self.on_paths(rule, (call.query_lengths, call.key_lengths), query, key, value)

    def on_paths(
        self, rule: Rule, lengths: Any, query: Tensor, key: Tensor, value: Tensor
    ) -> Tensor:
        """Attend, where ``lengths`` has each path's number of queries, and then of keys."""
        # Each key head is a batch entry, so that its query heads need no copies of it.
        queries = query.unflatten(1, (key.shape[1], -1)).movedim(0, 2).split(lengths[0], 2)
        keys, values = (t[:, :, None].movedim(0, 2).split(lengths[1], 2) for t in (key, value))
        results = [self._on_path(rule, *path) for path in zip(queries, keys, values, strict=True)]
        return torch.cat([result.movedim(2, 0) for result in results]).flatten(1, 2)

    def _on_path(self, rule: Rule, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        # The queries are those of the path's last positions.
        key, value = (tensor.expand(-1, query.shape[1], -1, -1) for tensor in (key, value))
        added, length = query.shape[2], key.shape[2]
        prefix, window = length - added, rule.window if (rule.window or length) < length else None
        options: dict[str, Any] = {"scale": rule.scale, "dropout_p": rule.dropout}
        # On a CPU, SDPA with dropout would keep every score until backward.
        needs_scores = rule.cap is not None or rule.sinks is not None
        needs_scores |= bool(rule.dropout) and query.is_cpu
        if window is None and not needs_scores:
            if prefix and query.is_cuda:
                if (added, length) not in self._masks:
                    self._masks[added, length] = causal_lower_right(added, length)
                corner = self._masks[added, length]
                return F.scaled_dot_product_attention(query, key, value, corner, **options)
            if prefix < added:
                # A CPU has no kernel for that corner, and idle queries cost less than a mask.
                query = F.pad(query, (0, 0, prefix, 0)) if prefix else query
                result = F.scaled_dot_product_attention(
                    query, key, value, is_causal=True, **options
                )
                return result[:, :, prefix:] if prefix else result

        results, end, size = [], prefix, _MASKED_QUERIES
        if needs_scores:
            most = _SCORES_ON_A_CPU if query.is_cpu else _SCORES_ON_A_GPU
            # So many queries have no more scores than their keys have numbers.
            size = max(most // key.shape[:3].numel(), key.shape[3])
        for queries in query.split(size, dim=2):
            start, end = max(end - (window or length) + 1, 0), end + queries.shape[2]
            inputs = queries, key[:, :, start:end], value[:, :, start:end]
            if not needs_scores:
                mask = self._shared_mask(queries, end - start, window)
                results += [F.scaled_dot_product_attention(*inputs, mask, **options)]
            elif torch.is_grad_enabled():
                results += [checkpoint(_from_scores, rule, window, *inputs, use_reentrant=False)]
            else:
                results += [_from_scores(rule, window, *inputs)]
        return torch.cat(results, dim=2) if len(results) > 1 else results[0]

    def _shared_mask(self, queries: Tensor, num_keys: int, window: int | None) -> Tensor:
        name = queries.shape[2], num_keys, window, queries.dtype
        if name not in self._masks:
            self._masks[name] = _mask(queries, num_keys, window)
        return self._masks[name]


def _mask(queries: Tensor, num_keys: int, window: int | None) -> Tensor:
    columns = torch.arange(num_keys, device=queries.device)
    own_columns = columns[-queries.shape[2] :, None]
    is_hidden = (columns > own_columns) | (columns <= own_columns - (window or num_keys))
    return queries.new_zeros(is_hidden.shape).masked_fill_(is_hidden, -math.inf)


def _from_scores(
    rule: Rule, window: int | None, query: Tensor, key: Tensor, value: Tensor
) -> Tensor:
    """Attend with a soft-cap or sinks, which SDPA does not take, or with dropout."""
    scores = query @ key.mT * rule.scale
    scores = scores if rule.cap is None else rule.cap * torch.tanh(scores / rule.cap)
    scores = scores + _mask(query, key.shape[2], window)
    if rule.sinks is not None:
        sinks = rule.sinks.view(*query.shape[:2], 1, 1).expand(-1, -1, query.shape[2], -1)
        scores = torch.cat([scores, sinks], dim=-1)
    shares = scores.softmax(-1, dtype=widest_float(scores))[..., : key.shape[2]]
    return F.dropout(shares.to(value.dtype), rule.dropout) @ value
