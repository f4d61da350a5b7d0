"""How far apart two right results may be, and how to run a model of any type in float32."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from composer_masking.patching import inherits, patched

#: Two right ways to run a model in float32 differ by less than this.
FLOAT32_TOLERANCE = 1e-3
# In a narrower type, a few layers' results differ by about this many steps of it, or less.
_ROUNDING_STEPS = 8
_HALF_TYPES = (torch.float16, torch.bfloat16)
# From PyTorch 2.9 on, `allow_tf32` raises once its successor has been set.
_HAS_FP32_PRECISION = hasattr(torch.backends, "fp32_precision")


def rounding_tolerance(dtypes: Iterable[torch.dtype], device: torch.device) -> float:
    """Return how far apart, relatively, two right results that use these types may be."""
    if device.type == "cuda" and _uses_tf32():
        dtypes = [*dtypes, torch.float16]  # TF32 has its digits.
    return max(FLOAT32_TOLERANCE, *(_ROUNDING_STEPS * torch.finfo(dtype).eps for dtype in dtypes))


def narrowest(dtypes: Iterable[torch.dtype]) -> torch.dtype:
    floats = [dtype for dtype in dtypes if dtype.is_floating_point]
    return max([torch.float32, *floats], key=lambda dtype: torch.finfo(dtype).eps)


def sharded_types(model: nn.Module) -> Iterator[torch.dtype]:
    """Yield the types to which FSDP casts the model's weights."""
    for module in model.modules():
        policy = vars(module).get("mixed_precision")
        if isinstance(module, FSDPModule):
            policy = module._get_fsdp_state()._mp_policy
        yield getattr(policy, "param_dtype", None) or torch.float32


def _uses_tf32() -> bool:
    matmul = torch.backends.cuda.matmul
    return matmul.fp32_precision == "tf32" if _HAS_FP32_PRECISION else matmul.allow_tf32


@contextmanager
def without_tf32() -> Iterator[None]:
    """Have CUDA multiply float32 with all its digits. TF32 has only those of float16."""
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    with ExitStack() as stack:
        backends: list[Any] = [matmul, cudnn.conv if _HAS_FP32_PRECISION else cudnn]  # type: ignore[attr-defined]
        for backend in backends:
            if not _HAS_FP32_PRECISION:
                stack.callback(setattr, backend, "allow_tf32", backend.allow_tf32)
                backend.allow_tf32 = False
            elif backend.fp32_precision == "tf32":
                stack.callback(setattr, backend, "fp32_precision", "tf32")
                backend.fp32_precision = "ieee"
        yield


@contextmanager
def in_float32(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Have a model compute in float32, forward and backward, whatever its weights are stored in.

    A weight is widened each time that it is read, and again in backward, so only a layer's copies
    exist at a time.
    """
    with ExitStack() as stack:
        stack.enter_context(torch.autocast(device.type, enabled=False))
        stack.enter_context(without_tf32())
        stack.enter_context(torch.autograd.graph.saved_tensors_hooks(_pack, _unpack))
        for module in model.modules():
            for name in ("_parameters", "_buffers"):
                stack.enter_context(_widened(module, name))
            if inherits(module, "bitsandbytes.nn.modules.Linear4bit"):
                wide = {"compute_dtype": torch.float32, "compute_type_is_set": True}
                stack.enter_context(patched(module, **wide))
            if isinstance(module, FSDPModule):
                state = module._get_fsdp_state()
                policy = replace(state._mp_policy, cast_forward_inputs=False, output_dtype=None)
                stack.enter_context(patched(state, _mp_policy=policy))
        yield


class _Widening(dict[str, Any]):
    """A module's parameters or buffers. Its attributes are then float32 copies of them.

    ``parameters()`` and optimizers go through ``items``, and get the real ones.
    """

    def __getitem__(self, name: str) -> Any:
        stored = super().__getitem__(name)
        # Quantized and sharded weights are of other classes.
        if type(stored) not in (Tensor, nn.Parameter) or stored.dtype not in _HALF_TYPES:
            return stored
        wide = stored.float()
        wide.widened_from = stored
        return wide


@contextmanager
def _widened(module: nn.Module, name: str) -> Iterator[None]:
    tensors = vars(module)[name]
    widening = vars(module)[name] = _Widening(tensors.items())
    try:
        yield
    finally:
        vars(module)[name] = tensors
        tensors.clear()  # FSDP swaps a module's parameters as it runs.
        tensors.update(widening.items())


def _pack(tensor: Tensor) -> Any:
    stored = getattr(tensor if tensor._base is None else tensor._base, "widened_from", None)
    if stored is None:
        return tensor.detach()
    return stored, tensor.shape, tensor.stride(), tensor.storage_offset()


def _unpack(packed: Any) -> Tensor:
    return packed if isinstance(packed, Tensor) else packed[0].float().as_strided(*packed[1:])
