"""Build a config's tokenizer and loaders, without touching a remote store or its cache."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import datasets
from composer import DataSpec
from llmfoundry.data.dataloader import build_dataloader
from llmfoundry.data.finetuning import collator, tasks
from llmfoundry.utils import builders

from composer_masking.audit.yamls.reading import for_one_reading, remote_place
from composer_masking.config import LoaderOptions
from composer_masking.data.finding import find_preprocessing, find_rows
from composer_masking.data.records import JsonFile, PastLimit, Record
from composer_masking.data.settings import Source
from composer_masking.errors import MaskingError, describe_error, errors_from, quote
from composer_masking.hosts.composer.loader import build_spec


def build_tokenizer(config: dict[str, Any]) -> Any:
    name = config["tokenizer"]["name"]
    with errors_from(f"cannot load {name!r}, which is tokenizer.name"):
        return builders.build_tokenizer(name, config["tokenizer"].get("kwargs") or {})


def build_loader(
    where: str, loader: Mapping[str, Any], tokenizer: Any, rows: int, scratch: Path, seed: int
) -> DataSpec:
    """Build a loader without workers. Streamed shards are copied to ``scratch``."""
    datasets.disable_progress_bars()
    options = for_one_reading(where, loader, scratch)
    if options["name"] == "masked_finetuning":
        del options["name"]
        with errors_from(where):
            return build_spec(tokenizer, rows, LoaderOptions(**options), seed)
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


def target_rules(dataset: Mapping[str, Any]) -> tuple[str, str]:
    """Return which prompts and which responses a `finetuning` loader trains on."""
    return (
        str(dataset.get("target_prompts") or tasks.DEFAULT_TARGET_PROMPTS).lower(),
        str(dataset.get("target_responses") or tasks.DEFAULT_TARGET_RESPONSES).lower(),
    )


def stitched(turns: Any, dataset: Mapping[str, Any], eos: int) -> tuple[list[int], list[int]]:
    """Return the inputs and the labels that a `finetuning` loader makes of a row, uncut."""
    if dataset["decoder_only_format"]:
        return collator.stitch_turns_decoder_only(turns, *target_rules(dataset), eos)
    return collator.stitch_turns_encoder_decoder(turns, eos)


def _json_records(loader: Mapping[str, Any]) -> Iterator[Record]:
    dataset = loader.get("dataset") or {}
    name = str(dataset.get("hf_name"))
    is_local = (name == "json" or Path(name).is_dir()) and not remote_place(loader)
    if loader["name"] == "finetuning" and is_local and dataset.get("split"):
        for stretch in find_rows(source_of(dataset)):
            yield from stretch if isinstance(stretch.file, JsonFile) else ()


def _name_the_bad_line(loader: Mapping[str, Any], tokenizer: Any, *, saw_a_date: bool) -> None:
    first_keys, or_switch = None, "or use the loader masked_finetuning"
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
            tasks.tokenize_formatted_example(
                preprocess(values) if preprocess else values, tokenizer
            )
        except Exception as error:
            raise MaskingError(
                f"{where}: {describe_error(error)[:400]}", f"mend it, {or_switch}"
            ) from error
        first_keys = first_keys or sorted(values)
        if sorted(values) != first_keys and not preprocess:
            raise MaskingError(
                f"{where} has the keys {sorted(values)} but the first line has {first_keys}",
                f"give every line the same keys, {or_switch}",
            )
