"""Attention for a flat row, in which each branch sees its own path and nothing else.

It computes what the model's own implementation would on that path alone, quirks included, as
skipping must not change a gradient.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.bias import causal_lower_right

from composer_masking.families.transformer import Transformer
from composer_masking.patching import patched
from composer_masking.plan.layout import PrefixTree

_NAME = "composer_masking_tree"
# Where a mask is needed, it covers this many queries at a time.
_MASKED_QUERIES = 1024
# Not a context variable, as a GPU's backward pass runs on another thread.
_in_use: list["TreeAttention"] = []


class TreeAttention:
    """Attention over a flat row's prefix tree, for one model on one microbatch."""

    def __init__(self, tree: PrefixTree, transformer: Transformer, device: torch.device) -> None:
        config, self._family = transformer.config, transformer.family
        self._num_calls = 0
        self._config, self._own = config, config._attn_implementation
        self._queries = [added for _, added in tree.branches]
        self._keys = [prefix + added for prefix, added in tree.branches]
        self._index = None if tree.keys is None else tree.keys.to(device, non_blocking=True)
        bounds = [[0, *accumulate(lengths)] for lengths in (self._queries, self._keys)]
        self._bounds = torch.tensor(bounds, dtype=torch.int32).to(device, non_blocking=True)
        self._masks: dict[tuple[Any, ...], Tensor] = {}  # All layers share them.

    @property
    def ran_in_every_layer(self) -> bool:
        # Some models silently ignore the attention function that their config names.
        return self._num_calls >= self._config.num_hidden_layers

    @contextmanager
    def in_use(self) -> Iterator[None]:
        _attention_functions().register(_NAME, _attend)
        _in_use.append(self)
        try:
            with patched(self._config, _attn_implementation_internal=_NAME):
                yield
        finally:
            _in_use.pop()

    def __call__(
        self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, **options: Any
    ) -> Tensor:
        """Attend. Inputs are (1, heads, positions, size), and the result swaps axes 1 and 2."""
        self._num_calls += 1
        device = query.device.type
        if torch.is_autocast_enabled(device):
            dtype = torch.get_autocast_dtype(device)
            query, key, value = (tensor.to(dtype) for tensor in (query, key, value))
        if self._index is not None:
            key, value = (tensor.index_select(2, self._index) for tensor in (key, value))
        if self._own == "flash_attention_2":
            return self._in_one_call(module, query, key, value, options)

        # Each key head is a batch entry, so that its query heads need no copies of it.
        queries = query[0].unflatten(0, (key.shape[1], -1)).split(self._queries, dim=2)
        keys, values = (tensor[0, :, None].split(self._keys, dim=2) for tensor in (key, value))
        rule = self._rule(module, query.shape[-1], options)
        results = [self._on_path(*path, **rule) for path in zip(queries, keys, values, strict=True)]
        return torch.cat([result.permute(2, 0, 1, 3) for result in results]).flatten(1, 2)[None]

    def _in_one_call(
        self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]
    ) -> Tensor:
        lengths = {
            # Transformers reads the lengths only if it is given positions, which it then ignores.
            "position_ids": self._bounds,
            "cu_seq_lens_q": self._bounds[0],
            "cu_seq_lens_k": self._bounds[1],
            "max_length_q": max(self._queries),
            "max_length_k": max(self._keys),
        }
        flash = _attention_functions()[self._own]
        return flash(module, query, key, value, None, **{**options, **lengths})[0]

    def _rule(self, module: Any, head_size: int, options: dict[str, Any]) -> dict[str, Any]:
        config, is_eager = self._config, self._own == "eager"
        scale = options.get("scaling") or head_size**-0.5
        has_one_window = self._family.has_one_window
        return {
            "scale": self._family.eager_scale(module, scale) if is_eager else scale,
            "dropout": options.get("dropout", 0.0),
            "window": config.sliding_window if has_one_window else options.get("sliding_window"),
            # Transformers' SDPA leaves the soft-cap out.
            "cap": options.get("softcap") if is_eager else None,
        }

    def _on_path(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        *,
        scale: float,
        dropout: float,
        window: int | None,
        cap: float | None,
    ) -> Tensor:
        # The queries are those of the path's last positions.
        key, value = (tensor.expand(-1, query.shape[1], -1, -1) for tensor in (key, value))
        added, length = query.shape[2], key.shape[2]
        prefix, window = length - added, window if window and window < length else None
        options: dict[str, Any] = {"scale": scale, "dropout_p": dropout}
        if window is None and cap is None:
            if prefix and query.is_cuda:
                corner = causal_lower_right(added, length)
                return F.scaled_dot_product_attention(query, key, value, corner, **options)
            if prefix < added:
                # A CPU has no kernel for that corner, and idle queries cost less than a mask.
                query = F.pad(query, (0, 0, prefix, 0)) if prefix else query
                result = F.scaled_dot_product_attention(
                    query, key, value, is_causal=True, **options
                )
                return result[:, :, prefix:] if prefix else result

        results, end = [], prefix
        for queries in query.split(_MASKED_QUERIES, dim=2):
            start, end = max(end - (window or length) + 1, 0), end + queries.shape[2]
            keys, values = key[:, :, start:end], value[:, :, start:end]
            mask = self._mask(queries, end - start, window)
            if cap is None:
                results += [F.scaled_dot_product_attention(queries, keys, values, mask, **options)]
                continue
            scores = cap * torch.tanh(queries @ keys.mT * (scale / cap)) + mask
            shares = scores.softmax(-1, dtype=torch.promote_types(scores.dtype, torch.float32))
            results += [F.dropout(shares.to(values.dtype), dropout) @ values]
        return torch.cat(results, dim=2) if len(results) > 1 else results[0]

    def _mask(self, queries: Tensor, num_keys: int, window: int | None) -> Tensor:
        name = queries.shape[2], num_keys, window, queries.dtype
        if name not in self._masks:
            columns = torch.arange(num_keys, device=queries.device)
            distance = columns[-queries.shape[2] :, None] - columns
            is_hidden = (distance < 0) | (distance >= (window or num_keys))
            self._masks[name] = queries.new_zeros(distance.shape).masked_fill(is_hidden, -math.inf)
        return self._masks[name]


# The branches differ in every microbatch, so a compiler would only compile this again and again.
@torch.compiler.disable
def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any
) -> tuple[Tensor, None]:
    return _in_use[-1](module, query, key, value, **options), None


def _attention_functions() -> Any:
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    return ALL_ATTENTION_FUNCTIONS
