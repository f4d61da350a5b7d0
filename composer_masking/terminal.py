"""Print to a terminal. Nothing here reads markup, so text from data stays text."""

import io
import unicodedata

from rich import box
from rich.console import Console
from rich.table import Table


def make_console(
    *, stderr: bool = False, file: io.StringIO | None = None, soft_wrap: bool = False
) -> Console:
    return Console(
        stderr=stderr, file=file, soft_wrap=soft_wrap, markup=False, emoji=False, highlight=False
    )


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


def make_table(*headers: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for header in headers:
        table.add_column(header, justify="right" if header else "left")
    return table


def print_list(console: Console, title: str, items: list[str]) -> None:
    if items:
        console.print(f"{title}:", style="bold")
        for item in items:
            console.print(f"  - {printable(item)}")
