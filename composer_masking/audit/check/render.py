"""Show the report of `check`."""

import io
import math

from rich.console import Console
from rich.text import Text

from composer_masking.audit.check.report import CheckReport
from composer_masking.audit.terminal import make_console, make_table, print_list, printable


def print_check(report: CheckReport, console: Console) -> None:
    print_list(console, "Replaced for this check", report.replaced)
    table = make_table(
        "Step", "Microbatch", "Loss", "Reference", "Loss error", "Gradient error", ""
    )
    for each in report.comparisons:
        errors = each.loss_errors.values()
        table.add_row(
            str(each.step),
            str(each.microbatch_size),
            f"{each.loss:.5f}",
            f"{each.reference_loss:.5f}",
            f"{math.nan if any(map(math.isnan, errors)) else max(errors):.1e}",
            f"{each.gradient_error:.1e}",
            Text("ok", "green") if each.passed else Text("FAIL", "bold red"),
        )
    console.print(table)
    ranks = "1 rank" if report.world_size == 1 else f"{report.world_size} ranks"
    console.print(
        f"{sum(report.rows):,} rows, {sum(report.targets):,} targets, {ranks}, {report.precision}. "
        f"Rounding noise {report.rounding_noise:.1e}, tolerance {report.tolerance:.1e}."
    )
    print_list(
        console, "Not checked, as it depends on the cut by construction", report.cut_dependent
    )
    print_list(console, "Notes", report.notes)
    if report.passed:
        console.print(
            "PASS: every cut gives the whole batch's gradient and loss.", style="bold green"
        )
        return
    console.print(
        "FAIL: the gradient or the logged loss is not the whole batch's.", style="bold red"
    )
    for cause in report.causes:
        console.print(printable(cause.explanation))
    for cure, yaml in dict.fromkeys((cause.cure, cause.yaml) for cause in report.causes):
        console.print(cure + (f"\n\n{printable(yaml, keep=chr(10))}" if yaml else ""))


def check_as_text(report: CheckReport) -> str:
    text = io.StringIO()
    print_check(report, make_console(file=text))
    return "\n" + text.getvalue()
