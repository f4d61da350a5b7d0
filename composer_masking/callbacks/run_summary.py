"""YAML ``run_summary``, under ``loggers``."""

import re
from collections.abc import Mapping
from typing import Any

from composer import Logger, State
from composer.loggers import LoggerDestination
from composer.utils import dist
from rich.console import Console
from rich.table import Table

from composer_masking.errors import counted, yaml_key

_SHOWN = re.compile(
    r"loss/train/total|preference/(margin|accuracy)|policy/(reward|kl)|metrics/(?!train/).*"
    r"(LanguageCrossEntropy|LossPerSource/.*|preference/(loss|margin|accuracy)|policy/reward)"
)
_SUMMED = ("total", "loss_generating", "padding", "body_positions")


class RunSummary(LoggerDestination):
    """Print the first and last values of the few numbers that matter, when the run ends."""

    @yaml_key("run_summary")
    def __init__(self) -> None:
        self._values: dict[str, tuple[float, float]] = {}
        self._tokens = dict.fromkeys(_SUMMED, 0)

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        for key, value in metrics.items():
            if _SHOWN.fullmatch(key) and not isinstance(value, Mapping):
                self._values[key] = self._values.get(key, (float(value),))[0], float(value)
            elif (name := key.removeprefix("tokens/step/")) in self._tokens:
                self._tokens[name] += value

    def close(self, state: State, logger: Logger) -> None:
        values, self._values = self._values, {}
        if not values or dist.get_global_rank() != 0:
            return
        console = Console(markup=False, emoji=False, highlight=False)
        table = Table("", "First", "Last", box=None, pad_edge=False)
        for key in sorted(values):
            table.add_row(key, *(f"{value:.3f}" for value in values[key]))
        console.print(table)
        tokens, targets, padding, positions = self._tokens.values()
        if tokens:
            console.print(
                f"{counted(int(state.timestamp.batch), 'step')}, {counted(targets, 'target')}, "
                f"{counted(tokens, 'token')}. The model ran {positions:,} of the batches' "
                f"{counted(tokens + padding, 'position')}."
            )
