"""Show the report of `inspect`."""

from rich.console import Console
from rich.text import Text

from composer_masking.audit.inspect.findings import KINDS, InspectReport, LoaderReport, RowReport
from composer_masking.audit.inspect.spans import span_table
from composer_masking.audit.yamls.reading import TRAIN_LOADER
from composer_masking.errors import counted
from composer_masking.terminal import make_table, print_list, printable


def print_row(report: RowReport, console: Console) -> None:
    fate = "held out" if report.is_held_out else f"read by {report.loader}"
    heading = f"{printable(report.where)} is {fate if report.samples else 'dropped'}."
    console.print(heading, soft_wrap=True)
    _print_samples(report, console)
    print_list(console, "Notes", report.notes)


def print_inspection(report: InspectReport, console: Console) -> None:
    _print_samples(report, console)
    for loader in (report, *report.eval_loaders):
        console.print(f"\n{loader.loader}", style="bold underline")
        _print_counts(loader, console)
        print_list(console, "Notes", loader.notes)
        _print_findings(loader, console)


def _print_samples(report: LoaderReport | RowReport, console: Console) -> None:
    for number, (spans, title) in enumerate(zip(report.samples, report.sample_titles, strict=True)):
        console.print(
            f"Example {number + 1}" + f" ({printable(title)})" * bool(title), style="bold"
        )
        console.print(span_table(spans))


def _print_counts(report: LoaderReport, console: Console) -> None:
    scope = "the whole epoch" if report.is_complete else "only the start of the epoch"
    console.print(
        f"{counted(report.data_rows or 0, 'row')} as {counted(report.rows, 'example')} in "
        f"{counted(report.batches, 'batch', 'batches')}: {scope}."
    )
    if slots := report.totals["slots"]:
        table = make_table("", "Total", "Of slots", "Min/example", "Median", "90%", "Max")
        names = {"slots": "Slots", "real_tokens": "Real tokens", "targets": "Targets"}
        for key, name in names.items():
            total, spread = report.totals[key], report.per_row[key].values()
            table.add_row(name, f"{total:,}", f"{total / slots:.1%}", *(f"{n:,}" for n in spread))
        console.print(table)
    if report.sources:
        table = make_table("Source", "Rows", "Targets", "Weight")
        keys = ("rows", "targets", "weight")
        totals = {key: sum(source[key] for source in report.sources.values()) or 1 for key in keys}
        for name, shares in report.sources.items():
            table.add_row(
                Text(printable(name)), *(f"{shares[key] / totals[key]:.1%}" for key in keys)
            )
        console.print(table)
    if report.whole_at:
        some, most, everything = report.whole_at.values()
        console.print(
            f"A max_seq_len of {some:,} keeps 95% of the answers whole, {most:,} keeps 99%, and "
            f"{everything:,} keeps all. It is {report.max_seq_len:,}."
        )
    positions = report.skipping
    if report.totals["targets"] and report.loader == TRAIN_LOADER:
        console.print(
            f"skip_masked_tokens would run {positions['body'] / slots:.1%} of the slots through "
            f"the body, and {positions['head'] / positions['stock_head']:.1%} through the LM head."
        )
        if positions["shared"] > 0:
            console.print(
                f"Shared prefixes alone save {positions['shared'] / slots:.1%} of the slots."
            )
        body, again, tokens = (
            round(total / report.batches)
            for total in (positions["body"], report.no_grad_positions, report.totals["real_tokens"])
        )
        console.print(
            f"For a step's {counted(tokens, 'token')}, a rank would run {body:,} positions with "
            f"gradients and {again:,} without."
        )


def _print_findings(report: LoaderReport, console: Console) -> None:
    if not report.findings:
        looked_for = ", ".join(KINDS[kind][0] for kind in report.looked_for)
        console.print("Nothing was found.", style="bold green")
        console.print(f"It looked for {looked_for}.", style="dim")
    for finding in report.findings:
        console.print(f"{finding.count:,} {finding.description}", style="yellow")
        if case := ": ".join(filter(None, [finding.where, finding.example])):
            console.print(f"  For example, {printable(case)}", soft_wrap=True)
        console.print(f"  Cure: {printable(finding.cure, keep=chr(10))}")
