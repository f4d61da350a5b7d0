"""What `check` is asked and what it finds, and how that is printed."""

import io
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.text import Text

from composer_masking.errors import counted
from composer_masking.terminal import make_console, make_table, print_list, printable

#: The number of tokens that `--shrink` leaves a model.
SHRUNK_VOCABULARY = 512


@dataclass(frozen=True)
class CheckRequest:
    path: Path
    overrides: list[str]
    steps: int = 2
    rows: int | None = None
    microbatch_sizes: tuple[int, ...] = ()
    world_size: int = 1
    shrink: bool = False
    keeps_compile: bool = False
    shift_labels: bool | None = None
    read_remote: bool = False
    with_weights: bool = False


@dataclass
class Comparison:
    """One step at one microbatch size. Errors are relative to the reference."""

    step: int
    microbatch_size: int
    gradient_error: float
    loss: float
    reference_loss: float
    loss_errors: dict[str, float]
    passed: bool
    microbatches: int = 0  # The most on any rank.
    skips: bool = True  # False if skip_masked_tokens was left out, to get another cut.
    #: The budget that took the place of the size, to cut inside prefixes and examples.
    max_positions: int | None = None


@dataclass
class Cause:
    kind: str
    explanation: str
    cure: str
    yaml: str | None = None


@dataclass
class CheckReport:
    passed: bool
    world_size: int
    precision: str
    rounding_noise: float
    tolerance: float
    rows: list[int]
    targets: list[int]
    comparisons: list[Comparison]
    causes: list[Cause]
    cut_dependent: list[str]
    replaced: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    not_covered: list[str] = field(default_factory=list)
    #: The ways to skip work that the replays used.
    ran: list[str] = field(default_factory=list)
    #: After a failure: whether the cuts differ from each other, and not only from the reference.
    depends_on_the_cut: bool | None = None
    #: With `--plot`, each scored position's weight times the number of targets.
    weights: dict[str, Any] | None = None


def print_check(report: CheckReport, console: Console) -> None:
    print_list(console, "Replaced for this check", report.replaced)
    table = make_table(
        "Step", "Size", "Parts", "Loss", "Reference", "Loss error", "Gradient error", ""
    )
    for comparison in report.comparisons:
        errors = comparison.loss_errors.values()
        table.add_row(
            str(comparison.step),
            f"{comparison.max_positions}†"
            if comparison.max_positions
            else str(comparison.microbatch_size) + "*" * (not comparison.skips),
            str(comparison.microbatches),
            f"{comparison.loss:.5f}",
            f"{comparison.reference_loss:.5f}",
            f"{math.nan if any(map(math.isnan, errors)) else max(errors):.1e}",
            f"{comparison.gradient_error:.1e}",
            Text("ok", "green") if comparison.passed else Text("FAIL", "bold red"),
        )
    console.print(table)
    if not all(comparison.skips for comparison in report.comparisons):
        console.print("* Without skip_masked_tokens, which gave every size the same cut.")
    if any(comparison.max_positions for comparison in report.comparisons):
        console.print("† In positions, which cuts inside prefixes and examples.")
    counts = sum(report.rows), sum(report.targets), report.world_size
    console.print(
        f"{', '.join(map(counted, counts, ['example', 'target', 'rank']))}, {report.precision}. "
        f"Rounding noise {report.rounding_noise:.1e}, tolerance {report.tolerance:.1e}."
    )
    if report.ran:
        console.print(f"The replays used {', '.join(report.ran)}.")
    print_list(
        console, "Not checked, as it depends on the cut by construction", report.cut_dependent
    )
    print_list(console, "Notes", report.notes)
    console.print(f"Not covered: {printable('; '.join(report.not_covered))}.", style="dim")
    if report.passed:
        console.print(
            "PASS: every cut gives the whole batch's gradient and loss.", style="bold green"
        )
        return
    verdict = "depends on the cut" if report.depends_on_the_cut else "differs from the reference"
    console.print(f"FAIL: the gradient or the logged loss {verdict}.", style="bold red")
    for cause in report.causes:
        console.print(printable(cause.explanation))
    for cure, yaml in dict.fromkeys((cause.cure, cause.yaml) for cause in report.causes):
        console.print(cure + (f"\n\n{printable(yaml, keep=chr(10))}" if yaml else ""))


def check_as_text(report: CheckReport) -> str:
    text = io.StringIO()
    print_check(report, make_console(file=text))
    return "\n" + text.getvalue()
