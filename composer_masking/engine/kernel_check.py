"""The start-up check of PyTorch's flash kernel: it must agree with SDPA on random tensors."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from composer_masking.attention.kernels import KERNELS, Kernel
from composer_masking.attention.sdpa import Rule, Sdpa
from composer_masking.attention.tree import Paths
from composer_masking.engine.host import Host
from composer_masking.errors import describe_error
from composer_masking.models.facts import ModelFacts
from composer_masking.models.probe import WINDOW
from composer_masking.plan.layout import PrefixTree
from composer_masking.precision import FLOAT32_TOLERANCE, without_tf32

# Branches below kept keys, below each other, and on their own.
_TREE = PrefixTree(((150, 70), (180, 9), (20, 140), (0, 33)), past=160)
# The kernel's results may be this many rounding steps off.
_STEPS = 4


def trusted_kernel(host: Host, facts: ModelFacts, dtype: torch.dtype) -> type[Kernel] | None:
    """Return the device's attention kernel, if it takes the model's shapes and is right on them."""
    kernel = KERNELS.get(host.device.type)
    if kernel is None or not facts.num_attention_layers:
        return None
    heads, key_heads, size = facts.attention_shape
    if not kernel.takes(dtype, size, None):
        return None
    try:
        error = kernel_error(host.device, dtype, heads, key_heads, size)
        if error <= max(FLOAT32_TOLERANCE, _STEPS * torch.finfo(dtype).eps):
            return kernel
        failure = f"was {error:.1%} off"
    except Exception as raised:
        failure = f"failed with: {describe_error(raised)}"
    host.warn_of_speed(
        f"attention uses SDPA and not PyTorch's flash kernel, because on a tiny input it {failure}"
    )
    return None


@torch.inference_mode(False)
@torch.enable_grad()
def kernel_error(
    device: torch.device, dtype: torch.dtype, heads: int, key_heads: int, size: int
) -> float:
    """Return the largest relative gap between the device's kernel and SDPA in float32."""
    generator, total = torch.Generator().manual_seed(0), _TREE.past + _TREE.size
    shapes = [(_TREE.size, heads, size)] * 2 + [(total, key_heads, size)] * 2
    upstream, *inputs = (
        torch.randn(shape, generator=generator).to(device, dtype).float() for shape in shapes
    )

    def results(attend: Callable[..., Tensor], dtype: torch.dtype) -> list[Tensor]:
        leaves = [tensor.to(dtype, copy=True).requires_grad_() for tensor in inputs]
        output = attend(*leaves).float()
        return [output.detach(), *torch.autograd.grad(output, leaves, upstream)]

    kernel, paths, errors = KERNELS[device.type], Paths(_TREE, device), []
    for rule in (Rule(size**-0.5, window=window) for window in (None, WINDOW)):
        if kernel.takes(dtype, size, rule.window):
            with torch.autocast(device.type, enabled=False), without_tf32():
                sdpa = partial(paths.with_copies, partial(Sdpa(), rule), rule.window)
                right, chosen = results(sdpa, torch.float32), kernel(rule.scale, rule.window)
                for merges in {False, rule.window is None}:
                    fast = results(partial(paths.with_kernel, chosen, merges=merges), dtype)
                    errors += [(a - b).norm() / b.norm() for a, b in zip(fast, right, strict=True)]
    return float(torch.stack(errors).max())
