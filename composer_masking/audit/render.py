"""Show reports in a terminal. Nothing here reads markup, so text from data stays text."""

import io
import math
import unicodedata

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from composer_masking.audit.report import CheckReport, InspectReport, Span

_SPAN_STYLES = {"input": "cyan", "prompt": "cyan", "trained": "bold green", "padding": "dim"}
_LONGEST_SPAN = 600


def make_console(*, stderr: bool = False, file: io.StringIO | None = None) -> Console:
    return Console(stderr=stderr, file=file, markup=False, emoji=False, highlight=False)


def printable(text: str, *, keep: str = "") -> str:
    r"""Spell out whatever a terminal would act on, such as escapes and direction overrides.

    >>> print(printable("a\x1b[2J\u202e\n"))
    a\x1b[2J\u202e\n
    """
    return "".join(
        each.encode("unicode_escape").decode()
        if unicodedata.category(each) in ("Cc", "Cf", "Cs", "Zl", "Zp") and each not in keep
        else each
        for each in text
    )


def print_check(report: CheckReport, console: Console) -> None:
    _print_list(console, "Replaced for this check", report.replaced)
    table = _table("Step", "Microbatch", "Loss", "Reference", "Loss error", "Gradient error", "")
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
    _print_list(
        console, "Not checked, as it depends on the cut by construction", report.cut_dependent
    )
    _print_list(console, "Notes", report.notes)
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


def print_inspection(report: InspectReport, console: Console) -> None:
    for number, spans in enumerate(report.samples, start=1):
        console.print(f"Row {number}", style="bold")
        grid = Table.grid(padding=(0, 2))
        grid.add_column(no_wrap=True)
        grid.add_column(justify="right", no_wrap=True)
        grid.add_column(overflow="fold")
        for span in spans:
            style = _SPAN_STYLES[span.kind]
            grid.add_row(Text(f"  {span.kind}", style), str(span.tokens), Text(_shown(span), style))
        console.print(grid)

    slots = report.totals["slots"]
    table = _table("", "Total", "Of slots", "Min/row", "Median", "90%", "Max")
    for key, name in {"slots": "Slots", "real_tokens": "Real tokens", "targets": "Targets"}.items():
        total, spread = report.totals[key], report.per_row[key].values()
        table.add_row(name, f"{total:,}", f"{total / slots:.1%}", *(f"{each:,}" for each in spread))
    console.print(table)
    scope = "the whole epoch" if report.is_complete else "only the start of the epoch"
    console.print(f"{report.rows:,} rows in {report.batches:,} batches: {scope}.")
    positions = report.skipping
    console.print(
        f"skip_masked_tokens would run {positions['body'] / slots:.1%} of the slots through the "
        f"body, and {positions['head'] / positions['stock_head']:.1%} through the LM head."
    )
    _print_list(console, "Notes", report.notes)
    console.print(
        "\nLost without a word" if report.findings else "\nNothing is lost.", style="bold"
    )
    for finding in report.findings:
        console.print(f"{finding.count:,} {finding.description}", style="yellow")
        console.print(f"  Cure: {finding.cure}")


def _shown(span: Span) -> str:
    text, half = span.text, _LONGEST_SPAN // 2
    if len(text) > _LONGEST_SPAN:
        text = f"{text[:half]} [{len(text) - 2 * half:,} characters left out] {text[-half:]}"
    return printable(text)


def _table(*headers: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for header in headers:
        table.add_column(header, justify="right" if header else "left")
    return table


def _print_list(console: Console, title: str, items: list[str]) -> None:
    if items:
        console.print(f"{title}:", style="bold")
        for item in items:
            console.print(f"  - {printable(item)}")
