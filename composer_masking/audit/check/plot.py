"""Draw the weight that each target really got."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

from composer_masking.errors import MaskingError


def require_plottable(path: Path) -> None:
    """Refuse before the check runs, and not after."""
    if find_spec("matplotlib") is None:
        raise MaskingError("--plot needs matplotlib; install the 'plot' extra")
    if path.suffix.lower() not in (".png", ".svg", ".pdf") or not path.parent.is_dir():
        raise MaskingError(
            f"cannot plot to {path}; give a .png, .svg or .pdf in a folder that exists"
        )


def plot_weights(weights: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.2), layout="constrained")
    panels = figure.subplots(1, 2, sharex=True, sharey=True)
    titles = [f"Stock, as measured at microbatch size {weights['microbatch_size']}", "Exact"]
    for axes, key, title, colour in zip(
        panels, ("stock", "exact"), titles, ("#c8553d", "#1b6ca8"), strict=True
    ):
        axes.stairs(weights[key], fill=True, color=colour)
        axes.axhline(1, color="black", linewidth=0.8, linestyle="--")
        axes.set(title=title, xlabel="Targets of the first step, row by row")
    panels[0].set_ylabel("Weight (1 is an equal share)")
    figure.savefig(path, dpi=110)
