"""Judge, on all ranks together, whether a faster way to run a model gives the model's result."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from composer_masking.distributed import Ranks, is_under_fsdp, local_part
from composer_masking.errors import describe_error
from composer_masking.models.facts import ModelFacts
from composer_masking.models.switches import without_dropout
from composer_masking.precision import FLOAT32_TOLERANCE, in_float32, narrowest, sharded_types

# A gradient that is stored in half precision is this many rounding steps off, or less.
_STORAGE_STEPS = 2
# A result may be this many times further off than rounding alone has moved the model's own, up to
# so many rounding steps.
_NOISE_MULTIPLE, _MOST_STEPS = 3, 32
# A gradient is folded into this many sums. It is a prime, so no layer's width lines up with it.
_FOLD = 1021
# LoRA's matrices are no wider than this on their narrow side.
_HIGHEST_RANK = 256


class Gap(NamedTuple):
    """How far a result is from the model's own, and how far it may be. Both are relative."""

    error: float
    tolerance: float

    @property
    def is_small(self) -> bool:
        return self.error <= self.tolerance


class RunFailed(Exception):
    """The model has raised an error on some rank."""


class Comparer:
    """Compares a candidate's result with that of ``reference``. All ranks must make each call.

    In bf16, rounding alone moves a real model's gradient by several percent, and would hide a fault
    of that size. So all runs are in float32, unless the model's kernels refuse that type.
    """

    def __init__(
        self,
        model: nn.Module,
        ranks: Ranks,
        autocast_dtype: torch.dtype | None,
        reference: Callable[[], Tensor],
    ) -> None:
        facts = ModelFacts.inside(model)
        assert facts is not None
        self._model, self._ranks, self._reference = model, ranks, reference
        self._embedding = facts.module.get_input_embeddings
        self.is_in_float32 = not facts.uses_flash_attention
        weights = [*model.parameters()]
        gradient_types = [each.dtype for each in weights if each.requires_grad]
        self._gradient_type = narrowest([*gradient_types, *sharded_types(model)])
        #: The narrowest type that the run itself computes in.
        self.run_type = narrowest(
            [
                *(each.dtype for each in weights),
                self._gradient_type,
                autocast_dtype or torch.float32,
            ]
        )
        self._expected: Tensor | None = None
        self._noise: float | None = None

    def gap(self, candidate: Callable[[], Tensor]) -> Gap:
        """Run ``candidate``. This raises RunFailed on all ranks if it raises on any."""
        error = self._distance(candidate)
        dtype = self._gradient_type if self.is_in_float32 else self.run_type
        least = max(FLOAT32_TOLERANCE, _STORAGE_STEPS * torch.finfo(dtype).eps)
        most = _MOST_STEPS * torch.finfo(self.run_type).eps
        if not least < error <= most:
            return Gap(error, least)
        if self._noise is None:
            with self._jittered():
                self._noise = self._distance(self._reference)
        return Gap(error, min(max(least, _NOISE_MULTIPLE * self._noise), most))

    def _distance(self, candidate: Callable[[], Tensor]) -> float:
        if self._expected is None:
            self._expected = self._run_reference()
        result, expected = self._run(candidate), self._expected
        norms = self._ranks.gather([float((result - expected).norm()), float(expected.norm())])
        # Under FSDP, one rank's part of the gradient may be next to nothing.
        distance, size = torch.tensor(norms).amax(0).tolist()
        return distance / max(size, 1e-30)

    def _run_reference(self) -> Tensor:
        try:
            return self._run(self._reference)
        except RunFailed:
            if not self.is_in_float32 or self.run_type == torch.float32:
                raise
        self.is_in_float32 = False
        return self._run(self._reference)

    def _run(self, function: Callable[[], Tensor]) -> Tensor:
        result, reason = torch.zeros(()), None
        try:
            wide = in_float32(self._model, self._ranks.device)
            with without_dropout(self._model), wide if self.is_in_float32 else nullcontext():
                result = function()
        except Exception as raised:
            reason = f"it failed with: {describe_error(raised)}"
        if self._ranks.any(reason is not None):
            raise RunFailed(reason or "it failed on another rank")
        return result

    @contextmanager
    def _jittered(self) -> Iterator[None]:
        """Move the embeddings by a rounding step, after which every later rounding is another."""
        step = torch.finfo(torch.float32 if self.is_in_float32 else self.run_type).eps

        def jitter(module: nn.Module, args: Any, output: Any) -> Any:
            if args and args[0].is_floating_point():  # A tied MPT's head is the same module.
                return None
            signs = torch.randint(-1, 2, output.shape, generator=torch.Generator().manual_seed(0))
            return (output * (1 + step * signs.to(output.device))).to(output.dtype)

        with self._embedding().register_forward_hook(jitter):
            yield


def folded_gradient(model: nn.Module, device: torch.device) -> Tensor:
    """Return sums of the gradient's entries. They show a difference, where a copy might not fit."""

    def fold(gradient: Tensor | None) -> Tensor:
        if gradient is None:
            return torch.zeros(_FOLD, device=device)
        values = local_part(gradient.to_dense() if gradient.is_sparse else gradient).flatten()
        whole, rest = values.tensor_split([len(values) - len(values) % _FOLD])
        sums = whole.view(-1, _FOLD).sum(0, dtype=torch.float32)
        return (sums + F.pad(rest, (0, _FOLD - len(rest)))).to(device)

    return torch.cat([fold(each.grad) for each in model.parameters() if each.requires_grad])


@contextmanager
def with_fewer_gradients(model: nn.Module) -> Iterator[None]:
    """Set ``.grad`` aside, and freeze the body's large matrices, whose gradients cost the most.

    Norms, adapters, the head and the first trained parameter still show a fault in any layer.
    """
    facts = ModelFacts.inside(model)
    assert facts is not None
    head = facts.module.get_output_embeddings()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    in_towers = {parameter for tower in facts.towers for parameter in tower.parameters()}
    trained = sorted(trained, key=in_towers.__contains__)
    kept = {*trained[:1], *(() if head is None else head.parameters())}
    with ExitStack() as stack:
        for parameter in model.parameters():
            stack.callback(setattr, parameter, "grad", parameter.grad)
            parameter.grad = None
        # FSDP has noted which parameters it reduces.
        for parameter in () if is_under_fsdp(model) else trained:
            is_large = parameter.ndim > 1 and min(parameter.shape[-2:]) > _HIGHEST_RANK
            if is_large and parameter not in kept:
                stack.callback(parameter.requires_grad_)
                parameter.requires_grad_(False)
        yield
