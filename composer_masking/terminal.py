"""What the commands print. Nothing here reads markup, so text from data stays text."""

import contextlib
import io
import json
import logging
import math
import os
import sys
import unicodedata
import warnings
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any, TextIO

from rich import box
from rich.console import Console
from rich.table import Table

_ENVIRONMENT = {
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    # On MosaicML's platform, the Trainer would otherwise add a logger that reports to the run.
    "MOSAICML_PLATFORM": "false",
}
REPORT_VERSION = 1
# Where stdout and stderr led before `logging_to`, while that lasts.
_terminal: dict[str, TextIO] = {}


def make_console(
    *, stderr: bool = False, file: io.StringIO | None = None, soft_wrap: bool = False
) -> Console:
    stream = file or _terminal.get("stderr" if stderr else "stdout")
    return Console(
        stderr=stderr, file=stream, soft_wrap=soft_wrap, markup=False, emoji=False, highlight=False
    )


def say(text: str, *, stderr: bool = True, style: str | None = None) -> None:
    """Print on the first rank, and past any log."""
    if os.environ.get("RANK", "0") == "0":
        make_console(stderr=stderr, soft_wrap=True).print(printable(text, keep="\n"), style=style)


def printable(text: str, *, keep: str = "") -> str:
    r"""Spell out whatever a terminal would act on, such as escapes and direction overrides.

    >>> print(printable("a\x1b[2J\u202e\n"))
    a\x1b[2J\u202e\n
    """
    return "".join(
        character.encode("unicode_escape").decode()
        if unicodedata.category(character) in ("Cc", "Cf", "Cs", "Zl", "Zp")
        and character not in keep
        else character
        for character in text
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


@contextlib.contextmanager
def quietly() -> Iterator[list[warnings.WarningMessage]]:
    """Collect warnings, drop log lines, and keep standard output free for the report."""
    saved = {key: os.environ.get(key) for key in _ENVIRONMENT}
    os.environ.update(_ENVIRONMENT)
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(record=True) as caught, contextlib.redirect_stdout(sys.stderr):
            warnings.simplefilter("always", UserWarning)
            yield caught
    finally:
        logging.disable(logging.NOTSET)
        for key, value in saved.items():
            os.environ.pop(key) if value is None else os.environ.update({key: value})


@contextlib.contextmanager
def logging_to(path: Path) -> Iterator[None]:
    """Append all that this process prints to a file, except what goes through ``make_console``."""
    with contextlib.ExitStack() as stack:
        log = stack.enter_context(path.open("ab"))
        stack.callback(_terminal.clear)
        for number, name, redirect in [
            (1, "stdout", contextlib.redirect_stdout),
            (2, "stderr", contextlib.redirect_stderr),
        ]:
            stream = getattr(sys, name)
            stream.flush()
            # By its descriptor, as native code and worker processes print too.
            copy = stack.enter_context(_text_stream(os.dup(number), stream.encoding, closefd=True))
            _terminal[name] = copy if stream is getattr(sys, f"__{name}__") else stream
            stack.callback(os.dup2, copy.fileno(), number)
            os.dup2(log.fileno(), number)
            # Never closed, as logging's handlers keep it.
            logged = stack.enter_context(redirect(_text_stream(number, "utf-8", closefd=False)))
            stack.callback(logged.flush)
        yield


def is_logging() -> bool:
    return bool(_terminal)


def _text_stream(descriptor: int, encoding: str, *, closefd: bool) -> TextIO:
    return os.fdopen(descriptor, "w", 1, encoding, "backslashreplace", closefd=closefd)


def to_json(command: str, report: Any) -> str:
    fields = {"format_version": REPORT_VERSION, "command": command, **asdict(report)}
    return json.dumps(_without_nan(fields), indent=2, allow_nan=False)


def _without_nan(value: Any) -> Any:
    """Return the value with None for NaN and infinity, which JSON lacks."""
    if isinstance(value, dict):
        return {key: _without_nan(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [_without_nan(inner) for inner in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
