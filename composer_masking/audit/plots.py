"""The pictures of `--plot`, and of a run's losses."""

import math
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from composer_masking.audit.inspect.findings import LoaderReport
from composer_masking.errors import MaskingError

Curve = Sequence[tuple[int, float]]

_BLUE, _RED, _GREY = "#1b6ca8", "#c8553d", "#b5b5b5"


def require_plottable(path: Path) -> None:
    """Refuse before the check runs, and not after."""
    if find_spec("matplotlib") is None:
        raise MaskingError("--plot needs matplotlib", "install the 'plot' extra")
    if path.suffix.lower() not in (".png", ".svg", ".pdf") or not path.parent.is_dir():
        raise MaskingError(
            f"cannot plot to {path}", "give a .png, .svg or .pdf in a folder that exists"
        )


def plot_weights(weights: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.2), layout="constrained")
    panels = figure.subplots(1, 2, sharex=True, sharey=True)
    titles = [f"Stock, as measured at microbatch size {weights['microbatch_size']}", "Exact"]
    for axes, key, title, colour in zip(
        panels, ("stock", "exact"), titles, (_RED, _BLUE), strict=True
    ):
        axes.stairs(weights[key], fill=True, color=colour)
        axes.axhline(1, color="black", linewidth=0.8, linestyle="--")
        axes.set(title=title, xlabel="Targets of the first step, row by row")
    panels[0].set_ylabel("Weight (1 is an equal share)")
    figure.savefig(path, dpi=110)


def plot_tokens(report: LoaderReport, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.2), layout="constrained")
    lengths, slots = figure.subplots(1, 2)
    values, counts = zip(*report.lengths or [[0, 0]], strict=True)
    lengths.hist(values, bins=min(40, len(values)), weights=counts, color=_BLUE)
    if report.max_seq_len:
        lengths.axvline(report.max_seq_len, color=_RED, linestyle="--", label="max_seq_len")
        lengths.legend()
    lengths.set(title="Lengths", xlabel="Tokens that a row needs", ylabel="Rows")
    totals = report.totals
    parts = {
        "Padding": totals["slots"] - totals["real_tokens"],
        "Not trained": totals["real_tokens"] - totals["targets"],
        "Targets": totals["targets"],
    }
    bars = slots.barh(list(parts), list(parts.values()), color=[_GREY, _GREY, _BLUE])
    slots.bar_label(
        bars, [f"{count / (totals['slots'] or 1):.0%}" for count in parts.values()], padding=3
    )
    slots.margins(x=0.12)
    slots.set(title="Where the slots go", xlabel="Slots in an epoch")
    figure.savefig(path, dpi=110)


def plot_losses(
    trained: Curve, held_out: Mapping[str, Curve], health: Mapping[str, Curve], path: Path
) -> None:
    """Draw the losses, and below them a small panel for each number of ``health``."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    columns = min(len(health), 3) or 1
    rows = math.ceil(len(health) / columns)
    figure = Figure(figsize=(7, 3.6 + 1.8 * rows), layout="constrained")
    grid = figure.add_gridspec(2 + rows, columns)
    axes = figure.add_subplot(grid[:2, :])
    axes.plot(*zip(*trained, strict=True), color=_GREY, label="Training loss")
    for name, curve in held_out.items():
        axes.plot(*zip(*curve, strict=True), marker="o", label=name)
    axes.set(xlabel="Steps")
    for text in axes.legend().get_texts():
        text.set_parse_math(False)  # A loader's label is the user's text.
    for number, (key, curve) in enumerate(health.items(), 2 * columns):
        panel = figure.add_subplot(grid[number])
        panel.plot(*zip(*curve, strict=True), color=_BLUE)
        panel.set_title(key.rpartition("/")[2].replace("_", " "), size="medium")
    for each in figure.axes:
        each.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
    figure.savefig(path, dpi=110)
