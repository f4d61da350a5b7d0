"""A source's rows as they are stored, each with the place that an error should name.

``datasets`` reads all but local JSON and CSV. Arrow's JSON reader would turn date-like text into
timestamps, refuse ``1`` beside ``"a"``, and blame no line. pandas knows only one kind of CSV.
"""

import codecs
import glob
import itertools
import json
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from tempfile import NamedTemporaryFile
from typing import Any, NamedTuple

import duckdb
import fsspec
import ijson

from composer_masking.errors import MaskingError, quote

# About a million tokens.
MAX_ROW_CHARACTERS = 4 * 2**20
MAX_NESTING = 64

SAME_CELLS = (
    "give every row of a CSV file as many cells as its header, with quotes around a text that "
    "holds the separator"
)
# DuckDB finds the separator, and passes over lines that do not have the table's shape.
_READ_CSV = """
    select * from read_csv(
        ?, header = false, all_varchar = true, sample_size = -1, quote = '"', escape = '"',
        comment = '', max_line_size = 33554432
    )
"""
_MOST_TITLE_LINES = 16
_DISK = fsspec.filesystem("file")


#: Tells by a row's place whether to read it.
Wanted = Callable[[str], bool]


class PastLimit(MaskingError):
    """The error for a row that other readers would take long over, or crash on."""


class Record(NamedTuple):
    """One row as it is stored, and the place that an error should name."""

    where: str
    values: dict[str, Any]
    is_from_mds: bool = False
    is_from_csv: bool = False

    def as_value(self, cell: Any) -> Any:
        """Return a column as a number or a truth value, which a CSV file can only spell."""
        if self.is_from_csv and isinstance(cell, str):
            with suppress(ValueError):
                # Where cells are parted by semicolons, a half is written 0,5.
                text = re.sub(r"^(\d+),(\d\d?)$", r"\1.\2", cell.strip().lower())
                return text == "true" if text in ("true", "false") else float(text)
        return cell

    @contextmanager
    def named_in_errors(self) -> Iterator[None]:
        try:
            yield
        except MaskingError as error:
            raise error.at(self.where) from error.__cause__


@dataclass(frozen=True)
class JsonFile:
    """A file with one JSON object to a line, or with one array of them."""

    name: str  # Its path, or the address that it was downloaded from.
    path: str
    field: str | None
    encoding: str
    version: str  # It changes when the rows do.

    def __len__(self) -> int:
        return sum(1 for _ in self._entries())

    def records(self, start: int, stop: int, wanted: Wanted = bool) -> Iterator[Record]:
        for where, entry, is_parsed in itertools.islice(self._entries(), start, stop):
            if wanted(where):
                values = entry if is_parsed else _parse(where, entry)
                yield Record(where, require_sound(where, values))

    def _entries(self) -> Iterator[tuple[str, Any, bool]]:
        # A byte that is not of the encoding becomes a lone surrogate, which is refused by line.
        text = {"encoding": self.encoding, "errors": "surrogateescape", "compression": "infer"}
        with _DISK.open(self.path, "rt", **text) as file:
            lines = iter(lambda: file.readline(MAX_ROW_CHARACTERS + 2), "")
            filled = ((at, line) for at, line in enumerate(lines, start=1) if not line.isspace())
            for count, (number, line) in enumerate(filled):
                if self.field or (count == 0 and line.lstrip().startswith("[")):
                    yield from self._items()
                    return
                if len(line.rstrip("\n")) > MAX_ROW_CHARACTERS:
                    raise _too_large(f"{self.name}, line {number}")
                yield f"{self.name}, line {number}", line, False

    def _items(self) -> Iterator[tuple[str, Any, bool]]:
        number, prefix = 0, f"{self.field}.item" if self.field else "item"
        with _DISK.open(self.path, "rb", compression="infer") as file:
            # The C backend would replace a lone surrogate without a word.
            parser = ijson.get_backend("python")
            events = parser.basic_parse(
                codecs.EncodedFile(file, "utf-8", self.encoding), use_float=True
            )
            try:
                items = parser.items(parser.parse(_within_nesting(events)), prefix)
                for number, item in enumerate(items, start=1):
                    yield f"{self.name}, item {number}", item, True
            except RecursionError:
                raise _too_deep(f"{self.name}, item {number + 1}") from None
            except (ijson.JSONError, ValueError) as error:
                raise MaskingError(
                    f"{self.name}, item {number + 1} is not valid JSON in {self.encoding} "
                    f"({quote(str(error))})",
                    "save one array of objects, or one object to a line",
                ) from None


@dataclass(frozen=True)
class CsvFile:
    """A table as a spreadsheet saves it. Its cells are text, and an empty one is no key."""

    name: str
    path: str
    version: str

    def __len__(self) -> int:
        return sum(1 for _ in self._rows())

    def records(self, start: int, stop: int, wanted: Wanted = bool) -> Iterator[Record]:
        for number, values in enumerate(itertools.islice(self._rows(), start, stop), start + 1):
            if wanted(where := f"{self.name}, row {number}") and values:
                yield Record(where, require_sound(where, values), is_from_csv=True)

    def _rows(self) -> Iterator[dict[str, str]]:
        lines = self._cells()
        top = list(itertools.islice(lines, _MOST_TITLE_LINES))
        # A title has one cell, which a spreadsheet pads to the table's width.
        start = next((at for at, cells in enumerate(top) if sum(map(bool, cells)) > 1), 0)
        header, *top = top[start:] or [()]
        names = [name or f"column {at + 1}" for at, name in enumerate(header)]
        if len(set(names)) < len(names):
            twice = next(name for name in names if names.count(name) > 1)
            raise MaskingError(f"{self.name} has the column {quote(twice)} twice", "keep one")
        for cells in itertools.chain(top, lines):
            # Who types a space after the header's commas does so in the rows too.
            yield {
                name: cell.removeprefix(" ") if name.startswith(" ") else cell
                for name, cell in zip(names, cells, strict=True)
                if cell
            }

    def _cells(self) -> Iterator[tuple[str | None, ...]]:
        with (
            _DISK.open(self.path, "r", encoding="utf-8-sig", compression="infer") as text,
            NamedTemporaryFile("w", encoding="utf-8") as copy,
            duckdb.connect(config={"autoinstall_known_extensions": False}) as database,
        ):
            try:
                shutil.copyfileobj(text, copy)  # DuckDB takes only one kind of line end.
                copy.flush()
                rows = database.execute(_READ_CSV, [glob.escape(copy.name)])
                yield from itertools.chain.from_iterable(iter(lambda: rows.fetchmany(512), []))
            except UnicodeDecodeError:
                raise MaskingError(f"{self.name} is not UTF-8", "save it as CSV in UTF-8") from None
            except duckdb.Error:
                raise MaskingError(
                    f"{self.name} is no table of one width", f"close every quote, and {SAME_CELLS}"
                ) from None


@dataclass(frozen=True)
class Table:
    """What ``datasets`` has loaded: Parquet, CSV with options of pandas, or data from the hub."""

    name: str
    dataset: Any
    version: str  # It changes when the rows do.
    is_csv: bool

    def __len__(self) -> int:
        return len(self.dataset)

    def records(self, start: int, stop: int, wanted: Wanted = bool) -> Iterator[Record]:
        rows = self.dataset.select(range(start, stop)) if start < stop else ()
        for number, values in enumerate(rows, start=start + 1):
            where = f"{self.name}, row {number}"
            if self.is_csv:  # It has no other way to leave a key out.
                values = {key: cell for key, cell in values.items() if cell != ""}
            if wanted(where) and (values or not self.is_csv):  # A spreadsheet has blank lines.
                values = require_sound(where, _without_nulls(values))
                yield Record(where, values, is_from_csv=self.is_csv)


@dataclass(frozen=True)
class Stretch:
    """Some neighbouring rows of one file."""

    file: JsonFile | CsvFile | Table
    start: int
    stop: int

    def __iter__(self) -> Iterator[Record]:
        return self.file.records(self.start, self.stop)

    def find(self, number: int) -> Record | None:
        """Return the record at this line, item or row. No other has to be sound."""
        matching = self.file.records(self.start, self.stop, lambda at: at.endswith(f" {number}"))
        return next(matching, None)

    def split(self, size: int) -> list["Stretch"]:
        starts = range(self.start, self.stop, size)
        return [Stretch(self.file, start, min(start + size, self.stop)) for start in starts]


def require_sound(where: str, values: Any) -> dict[str, Any]:
    """Refuse what is not an object, is past a limit, or holds text that no tokenizer takes."""
    size, pending = 0, [("", values, 0)]
    while pending:
        field, value, depth = pending.pop()
        if depth > MAX_NESTING:
            raise _too_deep(where)
        if isinstance(value, str):
            size += len(value)
            if not value.isascii():
                _require_text(where, field, value)
        elif isinstance(value, dict):
            pending += [(field or key, inner, depth + 1) for key, inner in value.items()]
            pending += [(field, key, depth) for key in value]
        elif isinstance(value, list):
            size += len(value)
            pending += [(field, inner, depth + 1) for inner in value if type(inner) is not int]
    if size > MAX_ROW_CHARACTERS:
        raise _too_large(where)
    if not isinstance(values, dict):
        raise MaskingError(f"{where} is not a JSON object", "put one object on each line")
    return values


def _too_large(where: str) -> PastLimit:
    limit = f"{MAX_ROW_CHARACTERS:,} characters"
    return PastLimit(f"{where} is over the limit of {limit}", "split it, or remove it")


def _too_deep(where: str) -> PastLimit:
    problem = f"{where} is nested deeper than the limit of {MAX_NESTING} levels"
    return PastLimit(problem, "flatten it, or remove it")


def _require_text(where: str, field: str, text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        character = text[error.start]
        if "\udc80" <= character <= "\udcff":
            raise MaskingError(f"{where} is not UTF-8 text", "save the file as UTF-8") from None
        raise MaskingError(
            f"{where}: {quote(field)} holds {character!r}, which is half of a character",
            "complete it, or remove it",
        ) from None


def _parse(where: str, line: str) -> Any:
    try:
        # Files that were joined end to end keep the byte-order mark of each.
        return json.loads(line.removeprefix("\ufeff"), object_pairs_hook=_with_distinct_keys)
    except RecursionError:
        raise _too_deep(where) from None
    except json.JSONDecodeError as error:
        _require_text(where, "", line)
        raise MaskingError(
            f"{where}, column {error.pos + 1} is not valid JSON ({error.msg})",
            "put one complete object on each line",
        ) from None
    except ValueError as error:
        raise MaskingError(f"{where}: {error}") from None


def _with_distinct_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    if len(values) < len(pairs):
        keys = sorted(key for key, _ in pairs)
        twice = next(a for a, b in itertools.pairwise(keys) if a == b)
        raise MaskingError(f"the key {quote(twice)} is there twice", "keep one")
    return values


def _within_nesting(events: Iterator[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    # ijson names each event by its whole path, which takes the square of the depth.
    depth = 0
    for event in events:
        depth += event[0].startswith("start_") - event[0].startswith("end_")
        if depth > 2 * MAX_NESTING:
            raise RecursionError
        yield event


def _without_nulls(value: Any) -> Any:
    # A table gives each row every key that any row has.
    if isinstance(value, dict):
        return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None}
    return [_without_nulls(inner) for inner in value] if isinstance(value, list) else value
