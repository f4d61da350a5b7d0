"""The ``dataset`` section of the loader's config. Reading it imports nothing heavy."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import Annotated, Any

from composer_masking.config import Count, Switch, between, checked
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
    warn,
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
_TOO_LONG = ("truncate", "drop", "split", "error")
_INTEGER_TYPES = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]


def _require_length(name: str, length: Any) -> int:
    return require_count(
        name, int(length) if isinstance(length, float) and length.is_integer() else length
    )


def _require_prompt_rule(name: str, rule: Any) -> str:
    if not re.fullmatch(r"all|none|length>=[1-9][0-9]*", rule := str(rule).strip().lower()):
        raise MaskingError(f"{name} is {rule!r}", "use 'none', 'all' or 'length>=N'")
    return rule


def _require_names(name: str, names: Any) -> tuple[str, ...]:
    names = [names] if isinstance(names, str) else names
    if not (isinstance(names, list | tuple) and all(isinstance(each, str) for each in names)):
        raise MaskingError(f"{name} is {names!r}", "give a list of names")
    return tuple(names)


def _require_fraction(name: str, fraction: Any) -> float:
    if require_number(name, fraction, 0, 1) == 1:
        raise MaskingError(f"{name} is 1, which leaves no row", "use a share such as 0.1")
    return float(fraction)


def _require_ratio(name: str, ratio: Any) -> float | None:
    return None if ratio == "auto" else require_number(name, ratio, 1, 1e4)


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

    max_seq_len: Annotated[int, _require_length]
    decoder_only_format: Switch = True
    target_responses: Annotated[str, partial(choose, allowed=("all", "last"))] = "all"
    target_prompts: Annotated[str, _require_prompt_rule] = "none"
    too_long: Annotated[str, partial(choose, allowed=_TOO_LONG)] = "truncate"
    prompts_only: Switch = False
    as_chat: Switch = False
    ignore_columns: Annotated[tuple[str, ...], _require_names] = ()
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    token_encoding_type: Annotated[str, partial(choose, allowed=_INTEGER_TYPES)] = "int64"
    validation_fraction: Annotated[float, _require_fraction] = 0.0
    #: The ``shuffle_seed``, where it decides which rows are held out.
    validation_seed: int = 0
    #: A run that was started on version 1 has to go on with the same rows, in the same order.
    reading_version: Annotated[int, between(1, READING_VERSION)] = READING_VERSION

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
    streaming: Mapping[str, Any]
    shuffle: Switch = True
    group_by_prefix: Switch = False
    shuffle_seed: Annotated[int | None, partial(require_count, low=0)] = None
    packing_ratio: Annotated[float | None, _require_ratio] = 1  # None is `auto`.
    pad_to_multiple_of: Count = 1
    replication: Count = 1
    check_rows: Annotated[bool | None, require_bool] = None
    #: Whether this loader reads the rows that ``validation_fraction`` holds out.
    holdout: Switch = False
    max_lost: Annotated[float, between(0, 1)] = MAX_LOST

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
    keys = _mapping(where, dataset)
    for key in sorted(keys.keys() - DATASET_KEYS, key=str):
        # `finetuning` passes over unknown keys, and its configs have to work here.
        is_near = nearest(key, DATASET_KEYS, cutoff=0.7) or synonym(key, DATASET_KEYS)
        if is_near or key in ("weight", "repeat", "choose"):
            require_known(where, [key], DATASET_KEYS)
        warn(f"masked_finetuning ignores {where}.{printable(str(key))}", key="masked_finetuning")
    if keys.get("seq_parallel_replication", 1) != 1:
        raise MaskingError("llm-foundry has no sequence parallelism", "use replication")
    sources, reading = _read_sources(keys, where), _read_reading(keys, where)
    options = checked(Settings, keys, f"{where}.")
    options["holdout"] |= holdout
    if reading.reading_version == 1 and "max_lost" not in keys:
        options["max_lost"] = 1
    settings = Settings(
        tuple(replace(each, reading_version=reading.reading_version) for each in sources),
        reading,
        streaming={key: keys[key] for key in _STREAMING_KEYS if key in keys},
        **options,
    )
    if settings.holdout and not settings.reading.validation_fraction:
        raise MaskingError(
            f"holdout is true, but {where} has no validation_fraction, so no row is held out",
            "give it the dataset of the train loader, with a validation_fraction such as 0.1",
        )
    if settings.group_by_prefix and (settings.is_streamed or not settings.shuffle):
        why = "streaming shuffles MDS shards itself" if settings.is_streamed else "shuffle is false"
        raise MaskingError(f"{where}.group_by_prefix shuffles the rows, but {why}", "leave it out")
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
    options = checked(Reading, given, f"{where}.")
    arguments = _mapping(f"{where}.chat_template_kwargs", given.get("chat_template_kwargs"))
    if "chat_template" in given:
        arguments["chat_template"] = read_template(f"{where}.chat_template", given["chat_template"])
    seed = given.get("shuffle_seed", 0) if options["validation_fraction"] else 0
    reading = Reading(**options, chat_template_kwargs=arguments, validation_seed=seed)
    key_of_prompts, prompts = f"{where}.target_prompts", reading.target_prompts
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
