"""The ``dataset`` section of the loader's config. Reading it imports nothing heavy."""

import math
import re
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

from composer_masking.errors import (
    MaskingError,
    choose,
    nearest,
    quote,
    require_bool,
    require_count,
    require_known,
    require_number,
    synonym,
)
from composer_masking.lookup import read_template
from composer_masking.terminal import printable

MAX_SOURCES = 256
MAX_WEIGHT = 1e9
MAX_LOST = 0.2
READING_VERSION = 2
#: What `safe_load` allows, and a remote split may be.
FILE_TYPES = (".csv", ".json", ".jsonl", ".parquet")

_FILE_KEYS = ("data_files", "hf_name", "hf_kwargs", "split", "preprocessing_fn", "safe_load")
_DOWNLOAD_KEYS = ("download_retry", "download_timeout", "validate_hash", "keep_zip")
_STREAM_KEYS = ("remote", "local", "split", "proportion", "repeat", "choose", *_DOWNLOAD_KEYS)
_STREAMING_KEYS = (
    *_DOWNLOAD_KEYS,
    *"epoch_size predownload cache_limit partition_algo num_canonical_nodes shuffle_algo "
    "shuffle_block_size sampling_method sampling_granularity batching_method allow_unsafe_types "
    "stream_name stream_config".split(),
)
# These tune `finetuning`'s padding and packing, of which there is none here.
_IDLE_KEYS = (
    "allow_pad_trimming pad_to_longest max_leftover_bins_to_keep auto_packing_replication "
    "seq_parallel_replication eos_token_id bos_token_id override_eos_token_id_mismatch_error "
    "override_bos_token_id_mismatch_error"
).split()


@dataclass(frozen=True)
class Source:
    """One source of rows. Without a ``name``, each row's ``source`` gives one."""

    name: str | None
    options: Mapping[str, Any]
    weight: float = 1.0
    reading_version: int = READING_VERSION

    @property
    def is_streamed(self) -> bool:
        return any(self.options.get(key) is not None for key in ("remote", "local"))

    @property
    def is_switched_off(self) -> bool:
        """Whether the config itself asks for nothing of it to be trained."""
        amounts = (self.options.get(key, 1) for key in ("repeat", "choose", "proportion"))
        return not (self.weight and all(amounts))

    @property
    def label(self) -> str:
        """What an error calls it."""
        if self.name is not None:
            return f"the source {self.name!r}"
        places = (self.options.get(key) for key in ("remote", "local", "hf_name"))
        files = ", ".join(names_in(self.options["hf_kwargs"].get("data_files")))
        return printable(files or str(next(filter(None, places))))

    @property
    def stream_options(self) -> dict[str, Any]:
        return {key: self.options[key] for key in _STREAM_KEYS if key in self.options}


@dataclass(frozen=True)
class Reading:
    """The settings that decide which tokens and weights a row gives."""

    max_seq_len: int
    decoder_only_format: bool = True
    target_responses: str = "all"
    target_prompts: str = "none"
    too_long: str = "truncate"
    prompts_only: bool = False
    as_chat: bool = False
    ignore_columns: tuple[str, ...] = ()
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    token_encoding_type: str = "int64"
    validation_fraction: float = 0.0
    #: The ``shuffle_seed``, where it decides which rows are held out.
    validation_seed: int = 0
    #: A run that was started on version 1 has to go on with the same rows, in the same order.
    reading_version: int = READING_VERSION

    @property
    def shortest_trained_prompt(self) -> float:
        if self.target_prompts in ("all", "none"):
            return 0 if self.target_prompts == "all" else math.inf
        return int(self.target_prompts.removeprefix("length>="))


@dataclass(frozen=True)
class Settings:
    """The ``dataset`` section of the loader's config, checked."""

    sources: tuple[Source, ...]
    reading: Reading
    shuffle: bool
    shuffle_seed: int | None
    packing_ratio: float | None  # None is `auto`.
    pad_to_multiple_of: int
    replication: int
    check_rows: bool | None
    streaming: Mapping[str, Any]
    #: Whether this loader reads the rows that ``validation_fraction`` holds out.
    holdout: bool
    max_lost: float

    @property
    def is_streamed(self) -> bool:
        return self.sources[0].is_streamed


#: Every key under ``dataset``.
DATASET_KEYS = {
    *(option.name for option in (*fields(Settings), *fields(Reading))),
    *(*_FILE_KEYS, *_STREAMING_KEYS, *_IDLE_KEYS, "streams", "remote", "local", "chat_template"),
} - {"reading", "streaming", "validation_seed"}


def read_settings(dataset: Any, where: str = "dataset", *, holdout: bool = False) -> Settings:
    """Check a ``dataset`` section. ``holdout`` is the loader's own, which may stand beside it."""
    given = _mapping(where, dataset)
    for key in sorted(given.keys() - DATASET_KEYS, key=str):
        # `finetuning` passes over unknown keys, and its configs have to work here.
        is_near = nearest(key, DATASET_KEYS, cutoff=0.7) or synonym(key, DATASET_KEYS)
        if is_near or key in ("weight", "repeat", "choose"):
            require_known(where, [key], DATASET_KEYS)
        warnings.warn(f"masked_finetuning ignores {where}.{printable(str(key))}", stacklevel=2)
    if given.get("seq_parallel_replication", 1) != 1:
        raise MaskingError("llm-foundry has no sequence parallelism", "use replication")
    ratio, seed = given.get("packing_ratio", 1), given.get("shuffle_seed")
    seed = None if seed is None else require_count(f"{where}.shuffle_seed", seed, 0)
    checks, sources = given.get("check_rows"), _read_sources(given, where)
    reading = _read_reading(given, where)
    max_lost = given.get("max_lost", MAX_LOST if reading.reading_version > 1 else 1)
    settings = Settings(
        sources=tuple(replace(each, reading_version=reading.reading_version) for each in sources),
        reading=reading,
        shuffle=require_bool(f"{where}.shuffle", given.get("shuffle", True)),
        shuffle_seed=seed,
        packing_ratio=(
            None if ratio == "auto" else require_number(f"{where}.packing_ratio", ratio, 1, 1e4)
        ),
        pad_to_multiple_of=require_count(
            f"{where}.pad_to_multiple_of", given.get("pad_to_multiple_of", 1)
        ),
        replication=require_count(f"{where}.replication", given.get("replication", 1)),
        check_rows=None if checks is None else require_bool(f"{where}.check_rows", checks),
        streaming={key: given[key] for key in _STREAMING_KEYS if key in given},
        holdout=require_bool(f"{where}.holdout", given.get("holdout", False)) or holdout,
        max_lost=require_number(f"{where}.max_lost", max_lost, 0, 1),
    )
    if settings.holdout and not settings.reading.validation_fraction:
        raise MaskingError(
            f"holdout is true, but {where} has no validation_fraction, so no row is held out",
            "give it the dataset of the train loader, with a validation_fraction such as 0.1",
        )
    if settings.is_streamed and settings.reading.validation_fraction:
        raise MaskingError(
            f"{where}.validation_fraction cannot hold out rows of MDS shards",
            "write those rows as a split of their own, for the eval_loader",
        )
    return settings


def is_remote(place: Any) -> bool:
    return "://" in str(place) or str(place).startswith("dbfs:")


def names_in(data_files: Any) -> Iterator[str]:
    """Yield each name in ``data_files``: one name, a list, or a mapping from splits to either."""
    if isinstance(data_files, Mapping | list | tuple):
        for inner in data_files.values() if isinstance(data_files, Mapping) else data_files:
            yield from names_in(inner)
    elif data_files is not None:
        yield str(data_files)


def require_source_name(what: str, name: Any) -> str:
    """Refuse a source's name that cannot be part of a log key, which loggers print."""
    is_text = isinstance(name, str | int) and not isinstance(name, bool)
    if not (is_text and 0 < len(str(name)) <= 200 and str(name).isprintable()):
        raise MaskingError(
            f"{what} is {quote(name)}", "name a source with up to 200 printable characters"
        )
    return str(name)


def _read_reading(given: dict[str, Any], where: str) -> Reading:
    def option(name: str) -> tuple[str, Any]:
        return f"{where}.{name}", given.get(name, getattr(Reading, name, None))

    key, length = option("max_seq_len")
    is_whole = isinstance(length, float) and length.is_integer()
    key_of_prompts, prompts = option("target_prompts")
    if not re.fullmatch(r"all|none|length>=[1-9][0-9]*", prompts := str(prompts).strip().lower()):
        raise MaskingError(f"{key_of_prompts} is {prompts!r}", "use 'none', 'all' or 'length>=N'")
    key_of_ignored, ignored = option("ignore_columns")
    ignored = [ignored] if isinstance(ignored, str) else ignored
    if not (isinstance(ignored, list | tuple) and all(isinstance(name, str) for name in ignored)):
        raise MaskingError(f"{key_of_ignored} is {ignored!r}", "give a list of names")
    key_of_fraction, fraction = option("validation_fraction")
    if require_number(key_of_fraction, fraction, 0, 1) == 1:
        raise MaskingError(
            f"{key_of_fraction} is 1, which leaves no row", "use a share such as 0.1"
        )
    arguments = _mapping(*option("chat_template_kwargs"))
    if "chat_template" in given:
        arguments["chat_template"] = read_template(*option("chat_template"))
    reading = Reading(
        max_seq_len=require_count(key, int(length) if is_whole else length),
        decoder_only_format=require_bool(*option("decoder_only_format")),
        target_responses=choose(*option("target_responses"), ("all", "last")),
        target_prompts=prompts,
        too_long=choose(*option("too_long"), ("truncate", "drop", "split", "error")),
        prompts_only=require_bool(*option("prompts_only")),
        as_chat=require_bool(*option("as_chat")),
        ignore_columns=tuple(ignored),
        chat_template_kwargs=arguments,
        token_encoding_type=choose(
            *option("token_encoding_type"),
            [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)],
        ),
        validation_fraction=float(fraction),
        validation_seed=given.get("shuffle_seed", 0) if fraction else 0,
        reading_version=int(require_number(*option("reading_version"), 1, READING_VERSION)),
    )
    if prompts != "none" and reading.too_long == "split":
        raise MaskingError(
            f"{key_of_prompts} is {prompts!r}, but too_long: split repeats a chat's prompts, which "
            "would then be trained several times",
            "leave one of them out",
        )
    if prompts != "none" and not reading.decoder_only_format:
        raise MaskingError(f"{key_of_prompts} is {prompts!r}, but an encoder has no targets")
    return reading


def _read_sources(given: dict[str, Any], where: str) -> tuple[Source, ...]:
    single = {key: given[key] for key in (*_FILE_KEYS, "remote", "local") if key in given}
    lists = [key for key in ("sources", "streams") if key in given]
    places = [key for key in ("data_files", "hf_name", "remote", "local") if key in given]
    if not lists:
        return (_read_source(None, single, where),)
    if len(lists) > 1 or places:
        raise MaskingError(f"{where} has both {lists[0]} and {[*lists, *places][1]}", "keep one")
    where = f"{where}.{lists[0]}"
    sources = []
    for name, options in _mapping(where, given[lists[0]]).items():
        options = {"data_files": options} if isinstance(options, str | list) else options
        options = {**single, **_mapping(f"{where}.{name}", options)}
        name = require_source_name(f"a key of {where}", name)
        sources.append(_read_source(name, options, f"{where}.{name}"))
    if not 0 < len(sources) <= MAX_SOURCES:
        raise MaskingError(f"{where} names {len(sources)} sources", f"give 1 to {MAX_SOURCES}")
    if len({source.is_streamed for source in sources}) > 1:
        raise MaskingError(f"{where} mixes MDS streams with other data", "use one kind")
    return tuple(sources)


def _read_source(name: str | None, options: dict[str, Any], where: str) -> Source:
    require_known(where, options, {*_FILE_KEYS, *_STREAM_KEYS, "weight"})
    weight = require_number(f"{where}.weight", options.pop("weight", 1), 0, MAX_WEIGHT)
    options["hf_kwargs"] = _mapping(f"{where}.hf_kwargs", options.get("hf_kwargs"))
    if "data_files" in options:
        options["hf_kwargs"]["data_files"] = options.pop("data_files")
    source = Source(name, options, weight)
    if source.is_streamed == ("hf_name" in options or "data_files" in options["hf_kwargs"]):
        raise MaskingError(
            f"{where} must say where its rows are, in one way: data_files or hf_name for files "
            "and hub data, or local and remote for MDS shards"
        )
    amounts = [key for key in ("repeat", "choose", "proportion") if key in options]
    if len(amounts) > 1 or ("proportion" in options and not source.is_streamed):
        raise MaskingError(f"{where} has {' and '.join(amounts)}", "give either repeat or choose")
    require_number(f"{where}.repeat", options.get("repeat", 1), 0, 1e4)
    require_count(f"{where}.choose", options.get("choose", 0), 0)
    require_bool(f"{where}.safe_load", options.get("safe_load", False))
    return source


def _mapping(where: str, value: Any) -> dict[str, Any]:
    # A key that is set to null counts as left out.
    if not isinstance(value, Mapping | None):
        raise MaskingError(f"{where} is {value!r}", "write `name: value` lines under it")
    return {key: inner for key, inner in (value or {}).items() if inner is not None}
