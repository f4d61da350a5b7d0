"""Find what a source names: its files, its split and its ``preprocessing_fn``."""

import glob
import hashlib
import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from inspect import signature
from pathlib import Path
from typing import Any

import datasets
from datasets.fingerprint import Hasher
from datasets.packaged_modules.csv.csv import Csv
from datasets.packaged_modules.json.json import Json

from composer_masking.data.records import SAME_CELLS, CsvFile, JsonFile, Stretch, Table
from composer_masking.data.settings import FILE_TYPES, Source, is_remote, names_in
from composer_masking.distributed import from_every_rank
from composer_masking.errors import (
    MaskingError,
    NeedsSetting,
    describe_error,
    hint,
    naming_what_to_install,
    quote,
)
from composer_masking.lookup import import_function
from composer_masking.terminal import printable

# pandas would read NA as no value, and 007 as 7. It takes converters only by column.
_CELLS_AS_TEXT = dict.fromkeys(range(4096), str)
_ONLY_FOR_LOADING = ("num_proc", "keep_in_memory", "verification_mode", "save_infos")
_FOR_FINDING = ("data_files", "data_dir", "cache_dir", "trust_remote_code")
_MAY_BE_EMPTY = ("input", "system", "history", "tools", "weight", "source")


def find_rows(source: Source) -> list[Stretch]:
    """Return the rows of a source that is not streamed. All ranks must call, and get the same."""
    options, split = dict(source.options["hf_kwargs"]), str(source.options.get("split", "train"))
    files = list(names_in(options.get("data_files")))
    name = str(source.options.get("hf_name") or _builder_for(files))
    shown, addresses = printable(", ".join(files) or name), {}
    if options.pop("streaming", False):
        raise MaskingError(f"{shown} is read from disk as it is needed", "leave streaming out")
    if files:
        options["data_files"] = _escaped(options["data_files"])
    if is_remote(name):
        with naming_what_to_install("a source in a remote store"):
            from composer_masking.hosts.composer.extras import download

        path, address = download(name, split, cache_folder(source))
        addresses[path], name, split = address, _builder_for([path]), split.replace("-", "_")
        options["data_files"] = {split: glob.escape(path)}
    stretches: list[Stretch] = []

    def find() -> list[tuple[str, int, int]]:
        try:
            stretches.extend(_open(source, name, split, options, shown, addresses))
        except MaskingError:
            raise
        except Exception as error:
            cause = printable(describe_error(error), keep="\n")
            raise MaskingError(f"cannot read the split {split!r} of {shown}: {cause}") from error
        return [(stretch.file.version, stretch.start, stretch.stop) for stretch in stretches]

    first, *others = from_every_rank(find)
    if any(other != first for other in others):
        raise MaskingError(
            f"the ranks found different versions of {shown}, as when one falls back on an older "
            "copy",
            "give every node the same files, or pin hf_kwargs.revision",
        )
    if not any(stretch.start < stretch.stop for stretch in stretches):
        also = f", and {SAME_CELLS}" if name == "csv" else ""
        raise MaskingError(f"{shown} is empty", f"put one row on each line{also}")
    return stretches


def cache_folder(source: Source) -> Path:
    cache = source.options["hf_kwargs"].get("cache_dir") or datasets.config.HF_DATASETS_CACHE
    return Path(cache).expanduser() / "composer_masking"


def _open(
    source: Source,
    name: str,
    split: str,
    options: dict[str, Any],
    shown: str,
    addresses: Mapping[str, str],
) -> list[Stretch]:
    if is_safe := source.options.get("safe_load"):
        if "trust_remote_code" in signature(datasets.load_dataset_builder).parameters:
            options = {**options, "trust_remote_code": False}  # From 4.0 on, it runs no code.
        _require_safe(shown, filter(Path.is_file, Path(name).rglob("*")))
    builder = datasets.load_dataset_builder(
        name, **{key: options[key] for key in options.keys() - _ONLY_FOR_LOADING}
    )
    paths = [str(path) for paths in (builder.config.data_files or {}).values() for path in paths]
    if is_safe:
        _require_safe(shown, map(Path, paths))
    is_local = bool(paths) and all(Path(path).is_file() for path in paths)
    config, is_csv = builder.config, isinstance(builder, Csv)

    def open_json(path: str) -> JsonFile:
        encoding = "utf-8-sig" if config.encoding == "utf-8" else config.encoding
        version = Hasher.hash([_digest(path), config.field, encoding])
        return JsonFile(printable(addresses.get(path, path)), path, config.field, encoding, version)

    def open_csv(path: str) -> CsvFile:
        return CsvFile(printable(addresses.get(path, path)), path, _digest(path))

    has_options = options.keys() - {*_ONLY_FOR_LOADING, *_FOR_FINDING}
    if is_local and isinstance(builder, Json):
        return _stretches(config.data_files, split, open_json)
    if is_local and is_csv and not has_options and source.reading_version > 1:
        return _stretches(config.data_files, split, open_csv)

    version = None
    if is_local:
        # `datasets` knows a file by its path and its time, which need not change when it does.
        settings = {key: options[key] for key in sorted(options.keys() - {"data_files"})}
        version = Hasher.hash([list(map(_digest, paths)), repr(settings), split])
        options = {**options, "cache_dir": str(cache_folder(source) / "tables" / version)}
    if is_csv and not options.keys() & {"converters", "features"}:
        options = {**options, "converters": _CELLS_AS_TEXT}
    dataset = datasets.load_dataset(name, split=split, **options)
    if is_csv and (separator := re.search("[;\t]", dataset.column_names[0])):
        raise MaskingError(
            f"{shown} has {separator[0]!r} between its columns",
            f"save it with commas, or set hf_kwargs: {{sep: {json.dumps(separator[0])}}}",
        )
    if is_csv and "__index_level_0__" in dataset.column_names and "index_col" not in options:
        raise MaskingError(
            f"{shown} has a row with more cells than its header, which would shift the columns",
            "put quotes around a text that holds a comma",
        )
    table = Table(shown, dataset, version or dataset._fingerprint, is_csv)
    return [Stretch(table, 0, len(table))]


def _require_safe(shown: str, files: Iterable[Path]) -> None:
    allowed = (*FILE_TYPES, ".lock", ".metadata")  # The hub's client leaves the last two.
    for file in files:
        if file.suffix not in allowed and file.name != ".gitignore":
            raise MaskingError(
                f"{shown} holds {file.name!r}, and safe_load allows only {', '.join(FILE_TYPES)}",
                "remove the file, or set safe_load: false",
            )


def _digest(path: str) -> str:
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _stretches(
    data_files: Mapping[Any, Sequence[str]],
    split: str,
    open_file: Callable[[str], JsonFile | CsvFile],
) -> list[Stretch]:
    def with_length(path: str) -> tuple[JsonFile | CsvFile, int]:
        file = open_file(path)
        return file, len(file)

    # A split may be a sum of slices, such as "train[:10%]+test".
    wanted = [name for name in map(str, data_files) if name in split or split == "all"]
    files = {name: list(map(with_length, data_files[name])) for name in wanted}
    lengths = dict.fromkeys(map(str, data_files), 0)
    lengths.update({name: sum(length for _, length in paths) for name, paths in files.items()})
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
    suffixes |= {".csv"} if ".tsv" in suffixes else set()
    return next((name for name in ("parquet", "csv", "arrow") if f".{name}" in suffixes), "json")


def _escaped(files: Any) -> Any:
    # ``datasets`` takes every name for a pattern, and would not find "rows [1].jsonl".
    if isinstance(files, Mapping):
        return {split: _escaped(paths) for split, paths in files.items()}
    if isinstance(files, list | tuple):
        return [_escaped(file) for file in files]
    return glob.escape(str(files)) if Path(str(files)).is_file() else str(files)


def find_preprocessing(source: Source) -> Callable[[dict[str, Any]], Any] | None:
    setting = source.options.get("preprocessing_fn")
    if isinstance(setting, dict):
        return Renaming(setting, keeps_the_rest=source.reading_version > 1)
    if setting is None and "hf_name" not in source.options:
        return None
    if find_spec("llmfoundry") is not None:
        from composer_masking.hosts.composer.extras import registered_preprocessor

        if registered := registered_preprocessor(str(setting or source.options.get("hf_name"))):
            return registered
    return None if setting is None else import_function("preprocessing_fn", setting)


@dataclass(frozen=True)
class Renaming:
    """Renames columns. llm-foundry's own function drops the rest, and cannot go to a worker."""

    columns: dict[str, str]
    keeps_the_rest: bool

    def __call__(self, values: dict[str, Any]) -> dict[str, Any]:
        if not self.keeps_the_rest:
            return {new: values[old] for new, old in self.columns.items()}
        # A table's header may have spaces around a name.
        named = {**{key.strip(): key for key in values}, **{key: key for key in values}}
        for new, old in self.columns.items():
            if old not in named and new not in _MAY_BE_EMPTY:
                raise NeedsSetting(
                    f"it has no {quote(old)}, which preprocessing_fn maps to {new}",
                    f"fill it in, or mend the mapping: {hint(old, named)}",
                )
        taken = {new: named[old] for new, old in self.columns.items() if old in named}
        rest = {
            f"{key} (not mapped)" if key in self.columns else key: value
            for key, value in values.items()
            if key not in taken.values()
        }
        return {**rest, **{new: values[old] for new, old in taken.items()}}
