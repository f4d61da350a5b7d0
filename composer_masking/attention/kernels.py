"""PyTorch's own flash kernels, which also return each query's log-sum-exp.

With that, the results of a query's blocks can be merged into those of one softmax over all their
keys. The kernels are private to PyTorch, so a run compares them with SDPA before it uses them.
Tensors are (positions, heads, size), and the keys may have fewer heads than the queries.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from composer_masking.attention.blocks import Call, take
from composer_masking.reductions import widest_float

aten = torch.ops.aten


@dataclass(frozen=True)
class Kernel(ABC):
    """Attention for the blocks of one Call, on tensors that have been gathered for it."""

    scale: float
    window: int | None = None
    #: Whether a causal block may have more keys than queries.
    takes_paths: ClassVar[bool] = False

    @staticmethod
    @abstractmethod
    def takes(dtype: torch.dtype, head_size: int, window: int | None) -> bool: ...

    @abstractmethod
    def forward(self, call: Call, query: Tensor, key: Tensor, value: Tensor) -> Sequence[Tensor]:
        """Return the output, and the log-sum-exp of shape (positions, heads)."""

    @abstractmethod
    def backward(self, call: Call, *tensors: Tensor) -> Sequence[Tensor]:
        """Return three gradients, from the output's, the inputs, the output and its log-sum-exp."""


class CudaKernel(Kernel):
    """One launch for all blocks, without the flash-attn package."""

    takes_paths = True

    @staticmethod
    def takes(dtype: torch.dtype, head_size: int, window: int | None) -> bool:
        return dtype.itemsize == 2 and head_size % 8 == 0 and head_size <= 256

    def forward(self, call: Call, query: Tensor, key: Tensor, value: Tensor) -> Sequence[Tensor]:
        inputs = (tensor.contiguous() for tensor in (query, key, value))
        output, logsumexp, *_ = aten._flash_attention_forward(
            *inputs, *self._arguments(call), False, **self._options
        )
        return output, logsumexp.T

    def backward(self, call: Call, *tensors: Tensor) -> Sequence[Tensor]:
        inputs = (tensor.contiguous() for tensor in (*tensors[:-1], tensors[-1].T))
        # Only dropout reads the random state.
        unused = [tensors[0].new_empty(shape, dtype=torch.uint64) for shape in (2, ())]
        return aten._flash_attention_backward(
            *inputs, *self._arguments(call), *unused, **self._options
        )

    def _arguments(self, call: Call) -> tuple[Any, ...]:
        dropout = 0.0
        return *call.bounds, max(call.query_lengths), max(call.key_lengths), dropout, call.is_causal

    @property
    def _options(self) -> dict[str, Any]:
        if self.window is None:
            return {"scale": self.scale}
        return {"scale": self.scale, "window_size_left": self.window - 1, "window_size_right": 0}


class CpuKernel(Kernel):
    """A block at a time. Its causal mask starts at the top left, so such blocks must be square."""

    @staticmethod
    def takes(dtype: torch.dtype, head_size: int, window: int | None) -> bool:
        return window is None

    def forward(self, call: Call, query: Tensor, key: Tensor, value: Tensor) -> Sequence[Tensor]:
        results = [
            aten._scaled_dot_product_flash_attention_for_cpu(
                *for_queries, *for_keys, 0.0, call.is_causal, scale=self.scale
            )
            for for_queries, for_keys in self._blocks(call, [query], [key, value])
        ]
        return [_joined(parts).flatten(1, 2) for parts in zip(*results, strict=True)]

    def backward(self, call: Call, *tensors: Tensor) -> Sequence[Tensor]:
        gradient, query, key, value, *results = tensors
        per_block = [
            aten._scaled_dot_product_flash_attention_for_cpu_backward(
                *for_queries[:2], *for_keys, *for_queries[2:], 0.0, call.is_causal, scale=self.scale
            )
            for for_queries, for_keys in self._blocks(
                call, [gradient, query, *results], [key, value]
            )
        ]
        of_query, of_key, of_value = map(_joined, zip(*per_block, strict=True))
        dtype = widest_float(key)
        return of_query.flatten(1, 2), of_key.sum(2, dtype=dtype), of_value.sum(2, dtype=dtype)

    def _blocks(
        self, call: Call, for_queries: list[Tensor], for_keys: list[Tensor]
    ) -> Iterator[tuple[Sequence[Tensor], Sequence[Tensor]]]:
        # This kernel has no grouped queries. Each key head is a batch entry, and is not copied.
        key_heads = for_keys[0].shape[1]
        group = for_queries[0].shape[1] // key_heads
        for_queries = [tensor.unflatten(1, (key_heads, group)) for tensor in for_queries]
        for_keys = [tensor[:, :, None].expand(-1, -1, group, -1) for tensor in for_keys]

        def split(tensors: list[Tensor], lengths: list[int]) -> Iterator[Sequence[Tensor]]:
            return zip(*(tensor.movedim(0, 2).split(lengths, 2) for tensor in tensors), strict=True)

        queries, keys = split(for_queries, call.query_lengths), split(for_keys, call.key_lengths)
        return zip(queries, keys, strict=True)


def _joined(parts: Sequence[Tensor]) -> Tensor:
    return torch.cat([part.movedim(2, 0) for part in parts])


KERNELS: dict[str, type[Kernel]] = {"cuda": CudaKernel, "cpu": CpuKernel}


class MergedAttention(torch.autograd.Function):
    """Attention in several calls. The causal ones come first, and hold each query once, in order.

    Autograd through the merge would be wrong, as a kernel's log-sum-exp has no gradient. Instead,
    each block's backward pass gets the merged output and log-sum-exp, which gives its exact part.
    Nothing that was gathered is saved. ``sinks`` are as in a ``Rule``, and merge as one more block.
    """

    @staticmethod
    def forward(
        context: Any, kernel: Kernel, calls: Sequence[Call], sinks: Tensor | None, *inputs: Tensor
    ) -> Tensor:
        def run(call: Call) -> Sequence[Tensor]:
            return kernel.forward(call, *_gathered(call, *inputs))

        causal = zip(*(run(call) for call in calls if call.is_causal), strict=True)
        output, logsumexp = (parts[0] if len(parts) == 1 else torch.cat(parts) for parts in causal)
        for call in (call for call in calls if not call.is_causal):
            output, logsumexp = _merged(output, logsumexp, call.queries, *run(call))
        if sinks is not None:
            without, logsumexp = logsumexp, logsumexp.logaddexp(sinks)
            output = output * (without - logsumexp).exp()[..., None]
        output = output.to(inputs[0].dtype)
        context.save_for_backward(sinks, *inputs, output, logsumexp)
        context.kernel, context.calls = kernel, calls
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        sinks, *inputs, output, logsumexp = context.saved_tensors
        totals: list[Any] = [None] * len(inputs)
        for call in context.calls:
            upstream, *results = (take(t, call.queries) for t in (gradient, output, logsumexp))
            parts = context.kernel.backward(call, upstream, *_gathered(call, *inputs), *results)
            for at, (whole, index) in enumerate(zip(inputs, _indices(call), strict=True)):
                if len(context.calls) == 1 and _is_all(index, whole):
                    totals[at] = parts[at]
                    continue
                if totals[at] is None:
                    totals[at] = whole.new_zeros(whole.shape, dtype=widest_float(whole))
                _add(totals[at], index, parts[at])
        of_sinks = None
        if sinks is not None:
            along_output = (gradient * output).sum(-1, dtype=logsumexp.dtype)
            of_sinks = -((sinks - logsumexp).exp() * along_output).sum(0)
        return None, None, of_sinks, *totals


def _indices(call: Call) -> tuple[Tensor | slice, ...]:
    return call.queries, call.keys, call.keys


def _is_all(index: Tensor | slice, tensor: Tensor) -> bool:
    return isinstance(index, slice) and index == slice(0, len(tensor))


def _gathered(call: Call, *inputs: Tensor) -> Iterator[Tensor]:
    return map(take, inputs, _indices(call))


def _add(total: Tensor, index: Tensor | slice, part: Tensor) -> Tensor:
    if isinstance(index, slice):
        total[index] += part
        return total
    return total.index_add_(0, index, part.to(total.dtype))


def _merged(
    output: Tensor, logsumexp: Tensor, index: Tensor | slice, part: Tensor, part_logsumexp: Tensor
) -> tuple[Tensor, Tensor]:
    """Merge results for the queries at ``index``, which may repeat. It widens half precision."""
    rows = take(torch.arange(len(output), device=output.device), index)
    rows = rows[:, None].expand_as(part_logsumexp)
    largest = logsumexp.scatter_reduce(0, rows, part_logsumexp, "amax")
    total = _add((logsumexp - largest).exp(), index, (part_logsumexp - take(largest, index)).exp())
    merged = largest + total.log()
    shares = (part_logsumexp - take(merged, index)).exp()[..., None]
    return _add(output * (logsumexp - merged).exp()[..., None], index, part * shares), merged
