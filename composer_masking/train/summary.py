"""A run's progress bar, and the few numbers that matter at its end."""

import json
import math
import re
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from datetime import timedelta
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn
from rich.table import Table

from composer_masking.audit.plots import plot_losses
from composer_masking.config import SummaryOptions
from composer_masking.errors import counted, require_format
from composer_masking.plan.dataset_info import DatasetInfo, RowKind
from composer_masking.terminal import is_logging, make_console, printable, say
from composer_masking.train.export import SCORES, Exporter

FORMAT_VERSION = 1
TRAIN_LOSS = "loss/train/total"

# Each of these gets a panel beside the losses.
_HEALTH = (
    *("preference/margin", "preference/accuracy"),
    *("loss/train/distillation", "loss/train/cross_entropy"),
    *(f"policy/{name}" for name in ("reward", "kl", "entropy", "completion_length")),
    *(f"policy/{name}_fraction" for name in ("truncated", "equal_rewards")),
)
_SHOWN = re.compile(
    rf"{TRAIN_LOSS}|{'|'.join(_HEALTH)}|policy/reward/.*|metrics/(?!train/).*"
    r"(LanguageCrossEntropy|LossPerSource/.*|preference/(loss|margin|accuracy)|policy/reward)"
)
_SUMMED = ("total", "loss_generating", "padding", "body_positions", "no_grad_positions")
# A longer run's curves are thinned, as every checkpoint holds them.
_MOST_POINTS = 4096
_LINES = 10


@dataclass
class History:
    """What a run has logged, through all its resumptions."""

    #: For each log key, pairs of the number of steps before it and a value.
    curves: dict[str, list[tuple[int, float]]] = field(default_factory=dict)
    tokens: dict[str, int] = field(default_factory=lambda: dict.fromkeys(_SUMMED, 0))
    #: How many steps ``tokens`` covers. A checkpoint may be from a run without this logger.
    counted_steps: int = 0

    def add(self, key: str, step: int, value: float) -> None:
        curve = self.curves.setdefault(key, [])
        if len(curve) >= _MOST_POINTS:
            curve[:] = curve[::2]
        curve.append((step, value))

    def held_out(self) -> Iterator[tuple[str, list[tuple[int, float]]]]:
        """Yield a name and a curve for the loss or the reward of each evaluation loader."""
        scores: dict[str, str] = {}
        for score in SCORES:
            for key in self.curves:
                if key.startswith("metrics/") and key.endswith(f"/{score}"):
                    scores.setdefault(key.removeprefix("metrics/").removesuffix(f"/{score}"), key)
        for label, key in scores.items():
            name = "Held-out reward" if key.endswith("reward") else "Held-out loss"
            yield name if label == "eval" else f"{name} of {label}", self.curves[key]


class Summarizer(SummaryOptions):
    """Collects what a run logs, through all its resumptions, and shows it on the first rank."""

    def __post_init__(self) -> None:
        self.history = History()
        self._cumulative: dict[str, int] = {}
        self._step_targets, self._is_reported = 0, True
        self._bar: ProgressBar | None = None

    def state_dict(self) -> dict[str, Any]:
        # As text, since a sharded checkpoint loads only into a state of its own shape.
        return {"format_version": FORMAT_VERSION, "history": json.dumps(asdict(self.history))}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        require_format(
            "the checkpoint's run_summary", state.get("format_version", 1), FORMAT_VERSION
        )
        self.history = History(**json.loads(state.get("history", "{}")))

    def open_the_bar(self, done: float) -> None:
        self._bar = self._bar or ProgressBar(done)

    def show_step(self, step: int, done: float) -> None:
        if self._bar is not None:
            _, loss = self.history.curves.get(TRAIN_LOSS, [(0, math.nan)])[-1]
            self._bar.update(step, loss, self._step_targets, done)

    def finish(self) -> None:
        self._is_reported = False
        self._close_the_bar()

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        for key, value in metrics.items():
            if _SHOWN.fullmatch(key) and not isinstance(value, Mapping):
                self.history.add(key, step or 0, float(value))
                self._is_reported = False
            elif (name := key.removeprefix("tokens/step/")) in _SUMMED:
                self.history.tokens[name] += value
                if name == "loss_generating":
                    self._step_targets = value
                    self.history.counted_steps += 1
            elif key.startswith("tokens/cumulative/"):
                self._cumulative[key.removeprefix("tokens/cumulative/")] = value

    def abandon(self) -> None:
        """End without a summary, as after an error."""
        self._is_reported = True
        self._close_the_bar()

    def report(
        self, steps: int, dataset_info: DatasetInfo | None, exports: Sequence[Exporter]
    ) -> None:
        """Print the summary of a run that has trained so many steps, unless that has been done."""
        self._close_the_bar()
        was_reported, self._is_reported = self._is_reported, True
        if was_reported:
            return
        console = make_console(soft_wrap=True)

        def shown(text: str) -> str:
            # A terminal may lack a character of a source's name.
            encoded = printable(text).encode(console.encoding, "backslashreplace")
            return encoded.decode(console.encoding)

        table = Table("", "First", "Last", box=None, pad_edge=False)
        for key, curve in sorted(self.history.curves.items()):
            table.add_row(shown(key), *(f"{curve[at][1]:.3f}" for at in (0, -1)))
        console.print(table)
        for line in self._lines(steps, dataset_info, exports):
            console.print(shown(line))

    def draw(self, path: Path) -> None:
        """Plot the losses and the numbers that tell the run's health, if matplotlib is there."""
        if find_spec("matplotlib") and (curves := self.history.curves):
            health = {key: curves[key] for key in _HEALTH if key in curves}
            plot_losses(curves.get(TRAIN_LOSS, []), dict(self.history.held_out()), health, path)
            say(f"The losses are drawn in {path}", stderr=False)

    def _lines(
        self, steps: int, dataset_info: DatasetInfo | None, exports: Sequence[Exporter]
    ) -> Iterator[str]:
        if self.history.counted_steps:
            yield self._describe_work(steps)
            yield from _describe_lost_targets(dataset_info)
        saved_steps = [export.saved.get("step") for export in exports]
        for export in exports:
            yield from export.compare_answers()
        is_worse = False
        for name, curve in self.history.held_out():
            shown = {curve[0][0], curve[-1][0], *saved_steps}
            words = {steps: "after", 0: "before"}
            values = [
                f"{value:.3f} {words.get(step, f'at step {step:,}')}"
                for step, value in dict(curve).items()
                if step in shown
            ]
            yield f"{name}: {', '.join(values)}."
            scores = dict(curve)
            kept = next((scores[step] for step in saved_steps if step in scores), curve[-1][1])
            sign = -1 if name.startswith("Held-out reward") else 1
            if 0 in scores and not sign * kept <= sign * scores[0]:
                is_worse = True
                yield (
                    f"The model got worse: its h{name[1:]} went from {scores[0]:.3f} to "
                    f"{kept:.3f}. Try a lower learning rate, or fewer epochs."
                )
        for export in exports:
            yield from export.describe(steps, is_worse=is_worse)

    def _describe_work(self, steps: int) -> str:
        tokens, targets, padding, positions, again = (self.history.tokens[key] for key in _SUMMED)
        whole = tokens + padding
        work = f"model ran {positions:,} of the batches' {counted(whole, 'position')}"
        work += f" ({positions / whole:.0%})" if whole else ""
        work += f", and {again:,} of those once more without gradients" if again else ""
        counts = f"{counted(targets, 'target')}, {counted(tokens, 'token')}"
        if self.history.counted_steps >= steps:
            return f"{counted(steps, 'step')}, {counts}. The {work}."
        lately = f"In the last {counted(self.history.counted_steps, 'step')}"
        if self._cumulative.get("total", 0) <= tokens:
            return f"{counted(steps, 'step')}. {lately}: {counts}, and the {work}."
        # The monitor has counted the earlier steps.
        tokens, targets = self._cumulative["total"], self._cumulative["loss_generating"]
        counts = f"{counted(targets, 'target')}, {counted(tokens, 'token')}"
        return f"{counted(steps, 'step')}, {counts}. {lately}, the {work}."

    def _close_the_bar(self) -> None:
        bar, self._bar = self._bar, None
        if bar is not None:
            bar.close()


def _describe_lost_targets(dataset_info: DatasetInfo | None) -> Iterator[str]:
    if dataset_info is None:
        yield "This loader does not count the targets that it loses; `inspect` shows the rows."
    elif RowKind.PROMPTS not in dataset_info.kinds:
        kept, lost = (
            sum(getattr(s, key) for s in dataset_info.targets) for key in ("kept", "lost")
        )
        needed = max((source.needed_length for source in dataset_info.targets), default=0)
        cure = f"; max_seq_len {needed} would keep them" * bool(lost)
        yield f"Lost to max_seq_len: {lost:,} of the data's {counted(kept + lost, 'target')}{cure}."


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
