"""Whether two answers agree, by a tolerance that is measured on the model under check."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from composer_masking.audit.check.reference import world
from composer_masking.audit.check.reference.gradient import Measurement
from composer_masking.audit.report import Comparison
from composer_masking.models.driver import ModelDriver

# The tolerance is this many times the measured noise, kept between a floor and a ceiling that
# depend on the precision. The ceiling stops an ill-conditioned model from passing everything.
NOISE_MARGIN = 10
TOLERANCE_RANGE = {"float32": (1e-5, 5e-3), "half": (1e-2, 1e-1)}


def compare(
    step: int, size: int, measured: Measurement, expected: Measurement, tolerance: float
) -> Comparison:
    # An entry that averages to about 0, as an auxiliary one may, is judged beside the whole loss.
    scale = max(abs(value) for value in expected.losses.values())
    loss_errors = {}

    def size_of(name: str) -> float:
        return max(abs(expected.losses[name]), expected.magnitudes.get(name, 0), 0.01 * scale)

    for name, value in expected.losses.items():
        if name in measured.losses:
            gap = abs(measured.losses[name] - value)
            loss_errors[name] = gap / (size_of(name) or 1.0)
    gradient_error = relative_error(measured.gradient, expected.gradient)
    passed = all(error <= tolerance for error in (gradient_error, *loss_errors.values()))
    return Comparison(
        step=step,
        microbatch_size=size,
        gradient_error=gradient_error,
        loss=measured.losses["total"],
        reference_loss=expected.losses["total"],
        loss_errors=loss_errors,
        # Ranks must agree, or only some would go on to the diagnosis.
        passed=all(world.gather(passed)),
    )


def rounding_noise(
    reference: Any, expected: Measurement, driver: ModelDriver, *, is_half: bool
) -> float:
    """Return how far the reference moves under changes that only rounding can tell apart."""
    subject = reference.subject
    # Only the tolerance rests on this, and only below its ceiling.
    unsupported_reasons = driver.obstacles("trim_padding", shifts=bool(reference.shift))
    ignores_padding = (
        subject.is_plain and reference.teacher is None and not any(unsupported_reasons)
    )
    ceiling = TOLERANCE_RANGE["half" if is_half else "float32"][1]
    with _nudged(subject.model, 2.0**-8 if is_half else 2.0**-23):
        for unpadded in (True, False) if ignores_padding else (False,):
            moved = reference.measure(unpadded=unpadded)
            noise = relative_error(moved.gradient, expected.gradient)
            if noise <= ceiling:
                break
    return noise


def tolerance_for(model: nn.Module, noise: float, *, is_half: bool) -> float:
    floor, ceiling = TOLERANCE_RANGE["half" if is_half else "float32"]
    # A sum over the vocabulary rounds alike under any nudge, but differently in the kernel
    # that a handful of rows gets. Its error grows with the root of its length.
    longest_sum = max(max(parameter.shape, default=1) for parameter in model.parameters())
    summing = 2 * torch.finfo(torch.float32).eps * math.sqrt(longest_sum)
    return min(max(floor, NOISE_MARGIN * max(noise, summing)), ceiling)


def dot(first: Tensor, second: Tensor) -> Tensor:
    """Return a dot product in float64, as a float32 sum over a whole model loses digits."""
    pieces = zip(first.split(2**22), second.split(2**22), strict=True)
    return torch.stack([a.double() @ b.double() for a, b in pieces]).sum()


def relative_error(actual: Tensor, expected: Tensor) -> float:
    gap = actual - expected
    squared = dot(gap, gap)
    return 0.0 if squared == 0 else float((squared / dot(expected, expected)).sqrt())


@contextmanager
def _nudged(model: nn.Module, size: float) -> Iterator[None]:
    generator = torch.Generator().manual_seed(0)
    parameters = [parameter for parameter in model.parameters() if parameter.is_floating_point()]
    saved = [parameter.detach().to("cpu", copy=True) for parameter in parameters]
    try:
        for parameter, original in zip(parameters, saved, strict=True):
            noise = torch.rand(original.shape, generator=generator) * 2 - 1
            parameter.data.copy_(original.float() + original * noise * size)
        yield
    finally:
        for parameter, original in zip(parameters, saved, strict=True):
            parameter.data.copy_(original)
