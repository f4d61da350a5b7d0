"""Show the report of `inspect`."""

from rich.console import Console
from rich.table import Table
from rich.text import Text

from composer_masking.audit.inspect.report import InspectReport, Span
from composer_masking.audit.terminal import make_table, print_list, printable

_SPAN_STYLES = {"input": "cyan", "prompt": "cyan", "trained": "bold green", "padding": "dim"}
_LONGEST_SPAN = 600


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
    table = make_table("", "Total", "Of slots", "Min/row", "Median", "90%", "Max")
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
    if positions.get("shared"):
        console.print(f"Shared prefixes alone save {positions['shared'] / slots:.1%} of the slots.")
    print_list(console, "Notes", report.notes)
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
