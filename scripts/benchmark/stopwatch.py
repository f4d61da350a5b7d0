"""Measure optimizer steps. It needs only PyTorch, so that TRL's environment can run it too."""

import ctypes
import gc
import re
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest.mock import patch

import torch


@dataclass
class Step:
    seconds: float = 0.0
    peak_bytes: int = 0
    gradient_error: float | None = None


class Stopwatch:
    """``reference`` is a file with the right gradient of each of the model's parameters."""

    def __init__(self, model: torch.nn.Module, reference: str | None) -> None:
        self.model, self.reference, self.step = model, reference, Step()

    def start(self) -> None:
        gc.collect()
        if torch.cuda.is_available():
            torch.cuda.reset_peak_memory_stats()
        else:
            restart_peak_resident_size()
        self.step.seconds -= _now()

    def stop(self) -> None:
        self.step.seconds += _now()
        on_gpu = torch.cuda.is_available()
        peak = torch.cuda.max_memory_allocated() if on_gpu else peak_resident_size()
        self.step.peak_bytes = max(self.step.peak_bytes, peak)

    @contextmanager
    def paused(self) -> Iterator[None]:
        self.stop()
        yield
        self.start()

    @contextmanager
    def leaving_out(self, *methods: tuple[type, str]) -> Iterator[None]:
        """Pause in these methods, such as the checks that a run makes only in its first step."""
        with ExitStack() as stack:
            for owner, name in methods:
                stack.enter_context(patch.object(owner, name, self.paused()(getattr(owner, name))))
            yield

    def save_gradient(self) -> None:
        if self.reference is not None:
            with self.paused():
                parameters = self.model.named_parameters()
                torch.save({name: each.grad.cpu() for name, each in parameters}, self.reference)

    def compare_gradient(self) -> None:
        if self.reference is not None:
            with self.paused():
                self.step.gradient_error = _relative_error(self.model, torch.load(self.reference))


def race(
    contenders: dict[str, Any], batches: list[Any], reference: str | None
) -> dict[str, list[Step]]:
    """Alternate the contenders, in reverse every other round, so that drift favours none."""
    steps: dict[str, list[Step]] = {name: [] for name in contenders}
    for turn, batch in enumerate(batches):
        for name in list(contenders)[:: -1 if turn % 2 else 1]:
            steps[name].append(contenders[name](batch, None if turn else reference))
            print(f"round {turn + 1}, {name}: {steps[name][-1]}", file=sys.stderr, flush=True)
    return steps


def print_gains(steps: dict[str, list[Step]]) -> None:
    """Print each contender's steps beside those of the first."""
    first = next(iter(steps.values()))
    for name, taken in steps.items():
        ratios = [step.seconds / other.seconds for step, other in zip(taken, first, strict=True)]
        print(
            f"{name}: {fmean(step.seconds for step in taken):.1f} s, "
            f"{min(ratios):.2f}-{max(ratios):.2f} times the first, "
            f"{max(step.peak_bytes for step in taken) / 2**30:.1f} GiB"
        )


def restart_peak_resident_size() -> None:
    """Hand back what earlier work freed, then restart Linux's high-water mark."""
    ctypes.CDLL("libc.so.6").malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")


def peak_resident_size() -> int:
    status = Path("/proc/self/status").read_text()
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", status)[0])


def _relative_error(model: torch.nn.Module, reference: dict[str, torch.Tensor]) -> float:
    pairs = [(each.grad.cpu(), reference[name]) for name, each in model.named_parameters()]
    distance = sum(torch.dist(found, exact) ** 2 for found, exact in pairs)
    return float((distance / sum(exact.norm() ** 2 for _, exact in pairs)) ** 0.5)


def _now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()
