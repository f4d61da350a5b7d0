"""Show the report of `check`."""

import io
import math

from rich.console import Console
from rich.text import Text

from composer_masking.audit.check.report import CheckReport
from composer_masking.errors import counted
from composer_masking.terminal import make_console, make_table, print_list, printable


def print_check(report: CheckReport, console: Console) -> None:
    print_list(console, "Replaced for this check", report.replaced)
    table = make_table(
        "Step", "Size", "Parts", "Loss", "Reference", "Loss error", "Gradient error", ""
    )
    for each in report.comparisons:
        errors = each.loss_errors.values()
        table.add_row(
            str(each.step),
            str(each.microbatch_size) + "*" * (not each.skips),
            str(each.microbatches),
            f"{each.loss:.5f}",
            f"{each.reference_loss:.5f}",
            f"{math.nan if any(map(math.isnan, errors)) else max(errors):.1e}",
            f"{each.gradient_error:.1e}",
            Text("ok", "green") if each.passed else Text("FAIL", "bold red"),
        )
    console.print(table)
    if not all(each.skips for each in report.comparisons):
        console.print("* Without skip_masked_tokens, which gave every size the same cut.")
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
