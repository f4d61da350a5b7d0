"""Attention for a flat row, in which each branch sees its own path and nothing else.

It computes what the model's own implementation would on that path alone, quirks included, as
skipping must not change a gradient.
"""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from composer_masking.attention.blocks import Call, by_paths, by_shared_keys, take
from composer_masking.attention.cache import KeyCache
from composer_masking.attention.kernels import Kernel, MergedAttention
from composer_masking.attention.sdpa import Rule, Sdpa
from composer_masking.errors import MaskingError
from composer_masking.models.facts import ModelFacts
from composer_masking.models.records import masks_follow_positions
from composer_masking.patching import patched
from composer_masking.plan.layout import PrefixTree

_NAME = "composer_masking_tree"
# Not a context variable, as a GPU's backward pass runs on another thread.
_in_use: list["Attention"] = []
# A layer's options that a Rule holds, and those that it hands on without their mattering.
_KNOWN_OPTIONS = frozenset(
    """
    scaling dropout sliding_window softcap s_aux is_causal
    position_ids cache_position use_cache return_dict output_router_logits logits_to_keep labels
    """.split()
)


class LayerMask:
    """What a model gets in place of a mask: the window of a causal one, if it has any."""

    def __init__(self, window: int | None) -> None:
        self.window = window

    def __getitem__(self, index: tuple[Any, ...]) -> "LayerMask":
        """Gemma 4 slices out the queries that it needs, which in our passes are all."""
        if any(part not in (slice(None), slice(0, None)) for part in index):
            raise TypeError("a layer takes a part of its mask, which flat attention does not know")
        return self


class Paths:
    """Attention over one prefix tree, on tensors of (positions, heads, size)."""

    def __init__(self, tree: PrefixTree, device: torch.device) -> None:
        self._by_shared_keys = cache(partial(by_shared_keys, tree, device))
        self._by_paths = cache(partial(by_paths, tree, device))

    def with_kernel(
        self, kernel: Kernel, *inputs: Tensor, sinks: Tensor | None = None, merges: bool = False
    ) -> Tensor:
        """Attend by whole paths, or by shared keys if ``merges`` or if paths would be too large."""
        # Copying a few keys takes far fewer launches than merging does.
        merges = merges or not kernel.takes_paths or len(self._by_paths(kernel.window)) > 1
        # A window is a distance, which the queries of a shared block do not have in common.
        shares = merges and not kernel.window
        calls = self._by_shared_keys() if shares else self._by_paths(kernel.window)
        return MergedAttention.apply(kernel, calls, sinks, *inputs)

    def with_copies(
        self, attend: Callable[..., Tensor], window: int | None, *inputs: Tensor
    ) -> Tensor:
        """Attend through a function that takes a Call and whole paths."""

        def run(call: Call, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            paths = (take(tensor, call.keys) for tensor in (key, value))
            return attend(call, take(query, call.queries), *paths)

        results = []
        for call in self._by_paths(window):
            # Large copies are made again in backward, so that only one layer's are ever held.
            copies = 0 if isinstance(call.keys, slice) else len(call.keys)
            if copies > 2 * sum(call.query_lengths) and torch.is_grad_enabled():
                results.append(checkpoint(run, call, *inputs, use_reentrant=False))
            else:
                results.append(run(call, *inputs))
        return results[0] if len(results) == 1 else torch.cat(results)


class Attention(ABC):
    """An attention function of ours, which a model uses in place of its own for a while."""

    def __init__(self, facts: ModelFacts) -> None:
        self._config, self._family = facts.config, facts.family
        self._own = self._config._attn_implementation
        self._is_flash = facts.uses_flash_attention
        self._num_layers, self._num_calls = facts.num_attention_layers, 0

    @property
    def ran_in_every_layer(self) -> bool:
        # Some models silently ignore the attention function that their config names.
        return self._num_calls >= self._num_layers

    @contextmanager
    def in_use(self) -> Iterator[None]:
        _attention_functions().register(_NAME, _attend)
        if masks_follow_positions():
            sys.modules["transformers.masking_utils"].AttentionMaskInterface.register(
                _NAME, _read_mask
            )
        _in_use.append(self)
        settings: dict[str, Any] = {"_attn_implementation_internal": _NAME}
        if getattr(self._config, "use_bidirectional_attention", None) == "vision":
            # Text has no such tokens, but Gemma 4 may still lay an empty overlay on its mask.
            settings["use_bidirectional_attention"] = None
        try:
            with patched(self._config, **settings):
                yield
        finally:
            _in_use.pop()

    def require_known(
        self, module: nn.Module, query: Tensor, mask: Any, options: dict[str, Any]
    ) -> None:
        """Refuse a layer that asks for more than a Rule can say. The start-up check sees that."""
        unknown = [
            f"the option {name}"
            for name, value in options.items()
            if name not in _KNOWN_OPTIONS and value is not None and value is not False
        ]
        is_causal = options.get("is_causal")
        is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        if not is_causal and query.shape[2] > 1:  # For one query, GPT-2 does not bother to say so.
            unknown.append("attention in both directions")
        is_blank = mask is None or (isinstance(mask, Tensor) and mask.numel() <= 1)
        if not (is_blank or isinstance(mask, LayerMask)):
            unknown.append("a mask of its own")
        if unknown:
            raise MaskingError(
                f"{type(module).__name__} asks for {unknown[0]}, which flat attention does not "
                "know",
                "turn remove_padding off",
            )

    def __call__(self, module: nn.Module, mask: Any, *inputs: Tensor, **options: Any) -> Tensor:
        """Attend. Inputs are (1, heads, positions, size), and the result swaps axes 1 and 2."""
        self._num_calls += 1
        device = inputs[0].device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
        query, key, value = (t.squeeze(0).transpose(0, 1).to(dtype) for t in inputs)
        rule = self._rule(module, mask, query.shape[-1], options)
        if (size := value.shape[-1]) == query.shape[-1]:
            return self._attend(module, rule, query, key, value, options)[None]
        # Kernels take one head size, and zeros change neither a score nor a value.
        most = max(size, query.shape[-1])
        query, key, value = (F.pad(t, (0, most - t.shape[-1])) for t in (query, key, value))
        result = self._attend(module, rule, query, key, value, options | {"scaling": rule.scale})
        return result[None, ..., :size].contiguous()

    @abstractmethod
    def _attend(
        self, module: nn.Module, rule: Rule, query: Tensor, key: Tensor, value: Tensor, options: Any
    ) -> Tensor:
        """Attend, on tensors of (positions, heads, size)."""

    def _rule(self, module: Any, mask: Any, head_size: int, options: dict[str, Any]) -> Rule:
        scale = options.get("scaling") or head_size**-0.5
        if self._own == "eager" and not options.get("scaling"):  # GPT-2 scales in it.
            scale = scale if getattr(module, "scale_attn_weights", True) else 1.0
            if getattr(module, "scale_attn_by_inverse_layer_idx", False):
                scale /= module.layer_idx + 1
        window = options.get("sliding_window")
        if not self._is_flash and isinstance(mask, LayerMask):  # Only flash attention reads that.
            window = mask.window
        elif not self._is_flash and self._family.has_one_window:
            window = self._config.sliding_window
        return Rule(
            scale=scale,
            dropout=options.get("dropout", 0.0),
            window=window or None,
            # Transformers' SDPA leaves the soft-cap out, or refuses it.
            cap=None if self._own == "sdpa" else options.get("softcap"),
            sinks=options.get("s_aux"),
        )


class TreeAttention(Attention):
    """One model's attention function for one microbatch. Without a ``kernel``, it uses SDPA."""

    def __init__(
        self,
        tree: PrefixTree,
        facts: ModelFacts,
        key_cache: KeyCache,
        kernel: type[Kernel] | None,
    ) -> None:
        super().__init__(facts)
        self._tree, self._cache, self._kernel = tree, key_cache, kernel
        self._paths, self._sdpa = Paths(tree, key_cache.device), Sdpa()
        self._longest = tree.longest_path

    def _attend(
        self, module: nn.Module, rule: Rule, query: Tensor, key: Tensor, value: Tensor, options: Any
    ) -> Tensor:
        if self._tree.uses_cache:
            key, value = self._cache.extend(module, self._tree, key, value)

        if rule.window and rule.window >= self._longest:
            rule = replace(rule, window=None)
        inputs = query, key, value
        # Transformers 4.51 gives flash attention a window that is one position wider.
        is_plain = not (rule.dropout or rule.cap or (self._is_flash and rule.window))
        kernel = self._kernel if is_plain else None
        if kernel is not None and kernel.takes(query.dtype, query.shape[-1], rule.window):
            chosen = kernel(rule.scale, rule.window)
            return self._paths.with_kernel(chosen, *inputs, sinks=rule.sinks)
        attend = partial(self._sdpa, rule)
        if self._is_flash:
            attend = partial(self._flash, module, options)
        return self._paths.with_copies(attend, rule.window, *inputs)

    def _flash(self, module: Any, options: dict[str, Any], call: Call, *inputs: Tensor) -> Tensor:
        """Attend through Transformers' own function for the model's flash kernel."""
        lengths = {
            # Transformers reads the lengths only if it is given positions, which it then ignores.
            "position_ids": call.bounds,
            "cu_seq_lens_q": call.bounds[0],
            "cu_seq_lens_k": call.bounds[1],
            "max_length_q": max(call.query_lengths),
            "max_length_k": max(call.key_lengths),
        }
        flash, rows = _attention_functions()[self._own], (t.transpose(0, 1)[None] for t in inputs)
        # It finds its kernel by the name in the config.
        with patched(self._config, _attn_implementation_internal=self._own):
            return flash(module, *rows, None, **{**options, **lengths})[0].squeeze(0)


# The branches differ in every microbatch, so a compiler would only compile this again and again.
@torch.compiler.disable
def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    **options: Any,
) -> tuple[Tensor, None]:
    _in_use[-1].require_known(module, query, attention_mask, options)
    return _in_use[-1](module, attention_mask, query, key, value, **options), None


@torch.compiler.disable
def _read_mask(mask_function: Callable[..., Tensor], **options: Any) -> Any:
    """Return a LayerMask for a causal or a sliding mask. A layer refuses any other result."""
    window = options.get("local_size")
    edge = window or 2**20
    # Around each edge of the window, near the start of a row and far along it.
    queries = torch.tensor([1, edge - 1, edge, edge + 1, 7 * edge + 3], device="cpu")[:, None]
    gaps = torch.tensor([-1, 0, 1, 2, edge - 1, edge, edge + 1], device="cpu")
    keys, first = (queries - gaps).clamp(min=0), torch.zeros((), dtype=torch.long, device="cpu")
    expected = (keys <= queries) & (queries - keys < (window or 2**62))
    try:
        # An overlay may look its positions up in the row, and so cannot be read off a few of them.
        is_plain = not options.get("use_vmap")
        is_plain = is_plain and mask_function(first, first, queries, keys).equal(expected)
    except (IndexError, RuntimeError):
        is_plain = False
    return LayerMask(window) if is_plain else mask_function


def _attention_functions() -> Any:
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    return ALL_ATTENTION_FUNCTIONS
