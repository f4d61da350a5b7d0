"""Hold a model's random numbers fixed, so that every cut of a batch runs the same training loss.

A seed is not enough: what a row draws would depend on the rows beside it. So each draw gives one
value, whatever its shape.
"""

import pickle
import random
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np
import torch
from composer.utils import dist, reproducibility
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from composer_masking.audit.report import CheckReport
from composer_masking.errors import MaskingError

# Where in its range a uniform draw falls. It is off the middle, so that noise is not 0, and high,
# so that `draw < rate` drops nothing at the usual rates.
_UNIFORM = 0.75
_NORMAL = 0.5  # In standard deviations.


class FixedDraws(TorchDispatchMode):
    """Gives every random draw one value. A call with a generator of its own is left alone."""

    def __init__(self) -> None:
        super().__init__()
        #: The operations that were only seeded, as no one value can stand for a permutation.
        self.seeded: set[str] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded not in func.tags or kwargs.get("generator"):
            return func(*args, **kwargs)
        name = func.overloadpacket.__name__
        arguments = {argument.name: argument.default_value for argument in func._schema.arguments}
        arguments |= dict(zip(arguments, args, strict=False)) | kwargs
        if name == "native_dropout":
            kept = 1 - arguments["p"] * (arguments["train"] is not False)
            return args[0] / kept, torch.ones_like(args[0], dtype=torch.bool)
        result = func(*args, **kwargs)
        value = _fixed_value(name.removesuffix("_").removesuffix("_like"), arguments)
        if value is not None:
            return result.copy_(value) if isinstance(value, Tensor) else result.fill_(value)
        if arguments.get("dropout_p") != 0:  # Attention kernels are tagged even without dropout.
            self.seeded.add(name)
        return result


def _fixed_value(name: str, arguments: dict[str, Any]) -> Tensor | float | None:
    if name in ("rand", "uniform"):
        low, high = arguments.get("from", 0), arguments.get("to", 1)
        return low + _UNIFORM * (high - low)
    if name == "randint":
        low = arguments.get("low", 0)
        return low + int(_UNIFORM * (arguments["high"] - low))
    if name in ("randn", "normal"):
        return arguments.get("mean", 0) + _NORMAL * arguments.get("std", 1)
    if name == "bernoulli":
        chance = arguments.get("p", arguments["self"])
        return chance > 0
    return 1 / arguments["lambd"] if name == "exponential" else None


@contextmanager
def fixed_randomness(models: Iterable[nn.Module], report: CheckReport) -> Iterator[None]:
    """Fix the models' draws on all ranks, and refuse a failure that randomness may have caused."""
    report.notes.append("the model draws random numbers, and each draw was held at one value")
    with ExitStack() as stack:
        for model in models:
            stack.enter_context(model.register_forward_pre_hook(_reseed))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        draws = stack.enter_context(FixedDraws())
        yield
    seeded = sorted(set().union(*dist.all_gather_object(draws.seeded)))
    if seeded and not report.passed:
        raise MaskingError(
            f"no verdict: the cuts differ, but so may the results of {seeded[0]}, which cannot be "
            "held fixed",
            "turn that randomness off for the check",
        )


def draws_numbers(model: Any, batch: Any) -> bool:
    """Return whether the forward pass or the loss draws a random number, on any rank."""
    before = _random_state()
    # The model may need what an algorithm adds. The replay shows any real error.
    with torch.no_grad(), suppress(Exception):
        model.loss(model(batch), batch)
    return any(dist.all_gather_object(_random_state() != before))


def _reseed(*_: Any) -> None:
    reproducibility.seed_all(0)


def _random_state() -> bytes:
    states = [random.getstate(), np.random.get_state(), torch.get_rng_state().tolist()]
    if torch.cuda.is_initialized():
        states.append(torch.cuda.get_rng_state().tolist())
    return pickle.dumps(states)
