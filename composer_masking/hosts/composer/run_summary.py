"""The logger ``run_summary``, which shows a progress bar and the numbers that matter."""

import math
import re
import sys
from collections.abc import Mapping
from typing import Any

from composer import Logger, State
from composer.loggers import ConsoleLogger, LoggerDestination, ProgressBarLogger
from composer.utils import dist
from rich.progress import Progress, TimeElapsedColumn
from rich.table import Table

from composer_masking.config import SummaryOptions
from composer_masking.errors import counted
from composer_masking.terminal import make_console

_SHOWN = re.compile(
    r"loss/train/total|preference/(margin|accuracy)|policy/(reward|kl)|metrics/(?!train/).*"
    r"(LanguageCrossEntropy|LossPerSource/.*|preference/(loss|margin|accuracy)|policy/reward)"
)
_SUMMED = ("total", "loss_generating", "padding", "body_positions")


class RunSummary(SummaryOptions, LoggerDestination):
    """Show a progress bar, and then the first and last values of the few numbers that matter."""

    def __post_init__(self) -> None:
        self._values: dict[str, tuple[float, float]] = {}
        self._tokens = dict.fromkeys(_SUMMED, 0)
        self._bar: Progress | None = None

    def fit_start(self, state: State, logger: Logger) -> None:
        prints = any(
            isinstance(callback, ConsoleLogger | ProgressBarLogger) for callback in state.callbacks
        )
        if dist.get_global_rank() == 0 and not prints and self._bar is None:
            columns = *Progress.get_default_columns()[:-1], TimeElapsedColumn()
            # The bar passes what the run prints through its console, to keep it above the bar.
            self._bar = Progress(
                *columns,
                console=make_console(stderr=True, soft_wrap=True),
                redirect_stdout=sys.stdout.isatty(),
                refresh_per_second=1,
            )
            self._bar.add_task("Training", total=1)
            self._bar.start()

    def batch_end(self, state: State, logger: Logger) -> None:
        if self._bar is not None:
            _, loss = self._values.get("loss/train/total", (0, math.nan))
            self._bar.update(
                self._bar.task_ids[0],
                completed=float(state.get_elapsed_duration() or 0),
                description=f"Step {int(state.timestamp.batch):,}, loss {loss:.3f}",
            )

    def fit_end(self, state: State, logger: Logger) -> None:
        if self._bar is not None:
            self._bar.update(self._bar.task_ids[0], completed=1)
            self._stop_the_bar()

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        for key, value in metrics.items():
            if _SHOWN.fullmatch(key) and not isinstance(value, Mapping):
                self._values[key] = self._values.get(key, (float(value),))[0], float(value)
            elif (name := key.removeprefix("tokens/step/")) in self._tokens:
                self._tokens[name] += value

    def close(self, state: State, logger: Logger) -> None:
        self._stop_the_bar()
        values, self._values = self._values, {}
        if not values or dist.get_global_rank() != 0:
            return
        console = make_console(soft_wrap=True)
        table = Table("", "First", "Last", box=None, pad_edge=False)
        for key in sorted(values):
            # A terminal may lack a character of a source's name.
            name = key.encode(console.encoding, "backslashreplace").decode(console.encoding)
            table.add_row(name, *(f"{value:.3f}" for value in values[key]))
        console.print(table)
        tokens, targets, padding, positions = self._tokens.values()
        if tokens:
            console.print(
                f"{counted(int(state.timestamp.batch), 'step')}, {counted(targets, 'target')}, "
                f"{counted(tokens, 'token')}. The model ran {positions:,} of the batches' "
                f"{counted(tokens + padding, 'position')}."
            )

    def _stop_the_bar(self) -> None:
        bar, self._bar = self._bar, None
        if bar is not None:
            bar.stop()
