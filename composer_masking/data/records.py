"""A source's rows as they are stored, each with the place that an error should name.

``datasets`` finds the files and the split, and reads all but local JSON. Arrow's JSON reader would
turn date-like text into timestamps, refuse ``1`` beside ``"a"``, and blame no line.
"""

import codecs
import glob
import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import datasets
import fsspec
import ijson
from datasets.packaged_modules.json.json import Json

from composer_masking.data.settings import Source, is_remote, names_in
from composer_masking.errors import MaskingError, describe_error, quote

# About a million tokens.
MAX_ROW_CHARACTERS = 4 * 2**20
MAX_NESTING = 64

_DISK = fsspec.filesystem("file")
_TOO_LARGE = f"is over the limit of {MAX_ROW_CHARACTERS:,} characters; split it, or remove it"
_TOO_DEEP = f"is nested deeper than the limit of {MAX_NESTING} levels; flatten it, or remove it"


class PastLimit(MaskingError):
    """A row that other readers would take long over, or crash on."""


class Record(NamedTuple):
    where: str
    values: dict[str, Any]
    is_from_mds: bool = False


@dataclass(frozen=True)
class JsonFile:
    """One object to a line, or one array of them."""

    path: str
    field: str | None
    encoding: str
    #: Its size and the time of its last change.
    version: tuple[int, int]

    def __len__(self) -> int:
        return sum(1 for _ in self._entries())

    def records(self, start: int, stop: int) -> Iterator[Record]:
        for where, entry, is_parsed in itertools.islice(self._entries(), start, stop):
            yield Record(where, require_sound(where, entry if is_parsed else _parse(where, entry)))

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
                    raise PastLimit(f"{self.path}, line {number} {_TOO_LARGE}")
                yield f"{self.path}, line {number}", line, False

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
                    yield f"{self.path}, item {number}", item, True
            except RecursionError:
                raise PastLimit(f"{self.path}, item {number + 1} {_TOO_DEEP}") from None
            except (ijson.JSONError, ValueError) as error:
                raise MaskingError(
                    f"{self.path}, item {number + 1} is not valid JSON in {self.encoding} "
                    f"({quote(str(error))}); save one array of objects, or one object to a line"
                ) from None


@dataclass(frozen=True)
class Table:
    """What ``datasets`` has loaded: Parquet, CSV, or anything from the hub."""

    name: str
    dataset: Any

    @property
    def version(self) -> str:
        return self.dataset._fingerprint

    def __len__(self) -> int:
        return len(self.dataset)

    def records(self, start: int, stop: int) -> Iterator[Record]:
        rows = self.dataset.select(range(start, stop)) if start < stop else ()
        for number, values in enumerate(rows, start=start + 1):
            where = f"{self.name}, row {number}"
            yield Record(where, require_sound(where, _without_nulls(values)))


@dataclass(frozen=True)
class Stretch:
    """Some neighbouring rows of one file."""

    file: JsonFile | Table
    start: int
    stop: int

    def __iter__(self) -> Iterator[Record]:
        return self.file.records(self.start, self.stop)

    def split(self, size: int) -> list["Stretch"]:
        starts = range(self.start, self.stop, size)
        return [Stretch(self.file, start, min(start + size, self.stop)) for start in starts]


def find_rows(source: Source) -> list[Stretch]:
    """For a source that is not streamed. With a remote ``hf_name``, all ranks must call."""
    options, split = dict(source.options["hf_kwargs"]), str(source.options.get("split", "train"))
    files = list(names_in(options.get("data_files")))
    name = str(source.options.get("hf_name") or _builder_for(files))
    shown = ", ".join(files) or name
    if is_remote(name):
        from llmfoundry.data.finetuning.dataloader import _download_remote_hf_dataset

        name, split = _download_remote_hf_dataset(name, split), split.replace("-", "_")
    if options.pop("streaming", False):
        raise MaskingError(f"{shown} is read from disk as it is needed; leave streaming out")
    if source.options.get("safe_load"):
        options["trust_remote_code"] = False
    if files:
        options["data_files"] = _escaped(options["data_files"])
    try:
        only_for_loading = ("num_proc", "keep_in_memory", "verification_mode", "save_infos")
        builder = datasets.load_dataset_builder(
            name, **{key: options[key] for key in options.keys() - only_for_loading}
        )
        paths = [path for each in (builder.config.data_files or {}).values() for path in each]
        if isinstance(builder, Json) and all(Path(path).is_file() for path in paths):
            stretches = _json_stretches(builder.config, split)
        else:
            table = Table(shown, datasets.load_dataset(name, split=split, **options))
            stretches = [Stretch(table, 0, len(table))]
    except MaskingError:
        raise
    except Exception as error:
        raise MaskingError(
            f"cannot read the split {split!r} of {shown}: {describe_error(error)}"
        ) from error
    if not any(each.start < each.stop for each in stretches):
        raise MaskingError(f"{shown} is empty; put one row on each line")
    return stretches


def require_sound(where: str, values: Any) -> dict[str, Any]:
    """Refuse what is not an object, is past a limit, or holds text that no tokenizer takes."""
    size, pending = 0, [("", values, 0)]
    while pending:
        field, value, depth = pending.pop()
        if depth > MAX_NESTING:
            raise PastLimit(f"{where} {_TOO_DEEP}")
        if isinstance(value, str):
            size += len(value)
            if not value.isascii():
                _require_text(where, field, value)
        elif isinstance(value, dict):
            pending += [(field or key, each, depth + 1) for key, each in value.items()]
            pending += [(field, key, depth) for key in value]
        elif isinstance(value, list):
            size += len(value)
            pending += [(field, each, depth + 1) for each in value if type(each) is not int]
    if size > MAX_ROW_CHARACTERS:
        raise PastLimit(f"{where} {_TOO_LARGE}")
    if not isinstance(values, dict):
        raise MaskingError(f"{where} is not a JSON object; put one object on each line")
    return values


def _require_text(where: str, field: str, text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        character = text[error.start]
        if "\udc80" <= character <= "\udcff":
            raise MaskingError(f"{where} is not UTF-8 text; save the file as UTF-8") from None
        raise MaskingError(
            f"{where}: {quote(field)} holds {character!r}, which is half of a character; "
            "complete it, or remove it"
        ) from None


def _parse(where: str, line: str) -> Any:
    try:
        # Files that were joined end to end keep the byte-order mark of each.
        return json.loads(line.removeprefix("\ufeff"), object_pairs_hook=_with_distinct_keys)
    except RecursionError:
        raise PastLimit(f"{where} {_TOO_DEEP}") from None
    except json.JSONDecodeError as error:
        _require_text(where, "", line)
        raise MaskingError(
            f"{where}, column {error.pos + 1} is not valid JSON ({error.msg}); "
            "put one complete object on each line"
        ) from None
    except ValueError as error:
        raise MaskingError(f"{where}: {error}") from None


def _with_distinct_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    if len(values) < len(pairs):
        keys = sorted(key for key, _ in pairs)
        twice = next(a for a, b in itertools.pairwise(keys) if a == b)
        raise MaskingError(f"the key {quote(twice)} is there twice; keep one")
    return values


def _within_nesting(events: Iterator[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    """ijson names each event by its whole path, which takes the square of the depth."""
    depth = 0
    for event in events:
        depth += event[0].startswith("start_") - event[0].startswith("end_")
        if depth > 2 * MAX_NESTING:
            raise RecursionError
        yield event


def _json_stretches(config: Any, split: str) -> list[Stretch]:
    def with_length(path: str) -> tuple[JsonFile, int]:
        status = Path(path).stat()
        encoding = "utf-8-sig" if config.encoding == "utf-8" else config.encoding
        file = JsonFile(path, config.field, encoding, (status.st_size, status.st_mtime_ns))
        return file, len(file)

    # A split may be a sum of slices, such as "train[:10%]+test".
    wanted = [name for name in map(str, config.data_files) if name in split or split == "all"]
    files = {name: list(map(with_length, config.data_files[name])) for name in wanted}
    lengths = dict.fromkeys(map(str, config.data_files), 0)
    lengths.update({name: sum(length for _, length in each) for name, each in files.items()})
    instruction = datasets.ReadInstruction.from_spec("+".join(files) if split == "all" else split)
    stretches = []
    for part in instruction.to_absolute(lengths):
        first = 0
        for file, length in files[part.splitname]:
            start, stop = max(part.from_ - first, 0), min(part.to - first, length)
            stretches += [Stretch(file, start, stop)] if start < stop else []
            first += length
    return stretches


def _builder_for(files: Sequence[str]) -> str:
    suffixes = {suffix.lower() for file in files for suffix in Path(file).suffixes}
    return next((name for name in ("parquet", "csv", "arrow") if f".{name}" in suffixes), "json")


def _escaped(files: Any) -> Any:
    """``datasets`` takes every name for a pattern, and would not find "rows [1].jsonl"."""
    if isinstance(files, Mapping):
        return {split: _escaped(each) for split, each in files.items()}
    if isinstance(files, list | tuple):
        return [_escaped(each) for each in files]
    return glob.escape(str(files)) if Path(str(files)).is_file() else str(files)


def _without_nulls(value: Any) -> Any:
    """A table gives each row every key that any row has."""
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return [_without_nulls(each) for each in value] if isinstance(value, list) else value
