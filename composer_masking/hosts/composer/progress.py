"""The progress bar of a fit, or a few lines in its place where there is no terminal."""

import math
import sys
import time
from datetime import timedelta

from composer import State, TimeUnit
from composer.utils import dist
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from composer_masking.terminal import is_logging, make_console, printable

_LINES = 10


class ProgressBar:
    """Shows the loss, the targets a second and the time left, as measured since it was made."""

    def __init__(self, done: float) -> None:
        self._console = make_console(stderr=True, soft_wrap=True)
        self._start, self._first, self._done, self._targets = time.monotonic(), done, done, 0
        # The bar passes what the run prints through its console, to keep it above the bar.
        self._bar = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=20),
            TaskProgressColumn(),
            console=self._console,
            redirect_stdout=sys.stdout.isatty(),
            redirect_stderr=not is_logging(),
            refresh_per_second=1,
        )
        self._task = self._bar.add_task("Training", total=1)
        self._bar.update(self._task, completed=done)
        if self._console.is_interactive:
            self._bar.start()

    def update(self, step: int, loss: float, targets: int, done: float) -> None:
        self._targets += targets
        seconds, parts = time.monotonic() - self._start, [f"Step {step:,}", f"loss {loss:.3f}"]
        if self._targets:
            parts.append(f"{self._targets / seconds:,.0f} targets/s")
        if done > self._first:
            left = seconds * (1 - done) / (done - self._first)
            parts.append(f"{timedelta(seconds=round(left))} left")
        self._bar.update(self._task, completed=done, description=", ".join(parts))
        is_due = math.floor(done * _LINES) > math.floor(self._done * _LINES)
        if (is_due or self._done == self._first < done) and not self._console.is_interactive:
            self._console.print(f"{', '.join(parts)} ({done:.0%})")
        self._done = done

    def close(self) -> None:
        if self._console.is_interactive:
            self._bar.stop()


def say(text: str, *, stderr: bool = True, style: str | None = None) -> None:
    """Print on the first rank, and past any log."""
    if dist.get_global_rank() == 0:
        make_console(stderr=stderr, soft_wrap=True).print(printable(text, keep="\n"), style=style)


def share_done(state: State) -> float:
    """Return how much of the fit is done. Composer's own figure moves only once an epoch."""
    duration, now = state.max_duration, state.timestamp
    if duration is not None and duration.unit == TimeUnit.EPOCH and state.dataloader_len:
        epochs = int(now.epoch) + int(now.batch_in_epoch) / int(state.dataloader_len)
        return min(epochs / int(duration), 1.0)
    return min(float(state.get_elapsed_duration() or 0), 1.0)
