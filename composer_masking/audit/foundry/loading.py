"""Build a config's tokenizer and loaders, without touching a remote store or its cache."""

import copy
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import datasets
from composer import DataSpec
from llmfoundry.data.dataloader import build_dataloader
from llmfoundry.data.finetuning.tasks import tokenize_formatted_example
from llmfoundry.utils import builders

from composer_masking.audit.foundry.config import files_in, places_in
from composer_masking.audit.foundry.validation import errors_from
from composer_masking.data.finding import find_preprocessing, find_rows
from composer_masking.data.records import JsonFile, PastLimit, Record
from composer_masking.data.settings import Source, is_remote
from composer_masking.errors import MaskingError, describe_error, quote


def build_tokenizer(config: dict[str, Any]) -> Any:
    name = config["tokenizer"]["name"]
    with errors_from(f"cannot load {name!r}, which is tokenizer.name"):
        return builders.build_tokenizer(name, config["tokenizer"].get("kwargs") or {})


def remote_place(loader: Mapping[str, Any]) -> str | None:
    places = places_in(loader.get("dataset") or {})
    names = (
        name
        for place in places
        for name in (place.get("remote"), place.get("hf_name"), *files_in(place))
    )
    return next(filter(is_remote, names), None)


def build_loader(
    where: str, loader: Mapping[str, Any], tokenizer: Any, rows: int, scratch: Path
) -> DataSpec:
    """Build a loader without workers. Streamed shards are copied to ``scratch``."""
    datasets.disable_progress_bars()
    options = copy.deepcopy({key: value for key, value in loader.items() if key != "label"})
    if options["name"] in ("finetuning", "masked_finetuning", "text"):
        options.update(num_workers=0, prefetch_factor=None, persistent_workers=False)
        options.update(pin_memory=False)
    for number, place in enumerate(places_in(options.get("dataset") or {})):
        if place.get("remote"):
            place["local"] = str(scratch / f"{re.sub(r'[^a-z0-9]', '', where)}{number}")
    try:
        for _ in _json_records(loader):
            pass
    except PastLimit:
        raise
    except MaskingError:
        pass  # Arrow reads some files that we would not.
    try:
        with errors_from(where):
            return build_dataloader(options, tokenizer, rows)
    except MaskingError as error:
        # llm-foundry and Arrow say what is wrong with a line, but not which line it is.
        _name_the_bad_line(loader, tokenizer, saw_a_date="datetime" in str(error))
        raise


def source_of(dataset: Mapping[str, Any]) -> Source:
    """Return the files of a `finetuning` loader, which reads them as our version 1 does."""
    options = {key: value for key, value in dataset.items() if value is not None}
    return Source(None, {**options, "hf_kwargs": dataset.get("hf_kwargs") or {}}, reading_version=1)


def _json_records(loader: Mapping[str, Any]) -> Iterator[Record]:
    dataset = loader.get("dataset") or {}
    name = str(dataset.get("hf_name"))
    is_local = (name == "json" or Path(name).is_dir()) and not remote_place(loader)
    if loader["name"] == "finetuning" and is_local and dataset.get("split"):
        for stretch in find_rows(source_of(dataset)):
            yield from stretch if isinstance(stretch.file, JsonFile) else ()


def _name_the_bad_line(loader: Mapping[str, Any], tokenizer: Any, *, saw_a_date: bool) -> None:
    first_keys, ours = None, "or use the loader masked_finetuning"
    for where, values, *_ in _json_records(loader):
        dates = [key for key, value in values.items() if re.match(r"\d{4}-\d\d-\d\d", str(value))]
        if dates and saw_a_date:
            raise MaskingError(
                f"{where}: {quote(dates[0])} looks like a date, which finetuning's reader turns "
                "into a timestamp",
                "use the loader masked_finetuning",
            )
        preprocess = find_preprocessing(source_of(loader["dataset"]))
        try:
            tokenize_formatted_example(preprocess(values) if preprocess else values, tokenizer)
        except Exception as error:
            raise MaskingError(
                f"{where}: {describe_error(error)[:400]}\nMend it, {ours}"
            ) from error
        first_keys = first_keys or sorted(values)
        if sorted(values) != first_keys and not preprocess:
            raise MaskingError(
                f"{where} has the keys {sorted(values)} but the first line has {first_keys}",
                f"give every line the same keys, {ours}",
            )


def require_local(loader: Mapping[str, Any]) -> None:
    if place := remote_place(loader):
        raise MaskingError(
            f"the train loader reads {place}, and no remote store is touched unless you ask",
            "add --read-remote-data, or override the loader to read a local copy",
        )
