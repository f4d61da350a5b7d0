"""Check a config against llm-foundry itself, and for settings that would ruin a run."""

import copy
import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Any

from composer import State
from composer.core import TimeUnit, ensure_time
from composer.devices import DeviceCPU
from llmfoundry import registry
from llmfoundry.command_utils.train import validate_config
from llmfoundry.data.finetuning import tasks
from llmfoundry.utils import builders, config_utils
from llmfoundry.utils.registry_utils import import_file
from omegaconf import OmegaConf

from composer_masking.audit.yamls.models import require_sound_models, use_the_login
from composer_masking.audit.yamls.precheck import Command, precheck_config, registered_in
from composer_masking.audit.yamls.reading import TRAIN_LOADER, loaders_in, remote_place
from composer_masking.config import IGNORE_INDEX
from composer_masking.data.finding import find_preprocessing, find_rows
from composer_masking.data.settings import MAX_LOST, Source
from composer_masking.errors import MaskingError, errors_from
from composer_masking.hosts.composer.foundry import loading

_SAMPLED_ROWS = 2000


def validate(config: dict[str, Any], command: Command) -> dict[str, Any]:
    """Import its ``code_paths``, and return it as the ``config_transforms`` leave it.

    For ``inspect``, what only training needs may be missing.
    """
    is_whole = command != "inspect"
    for code_path in config.get("code_paths") or []:
        with errors_from(f"code_paths: {code_path}"):
            import_file(code_path)
    typed, config = config, copy.deepcopy(config)
    if not is_whole:
        config.setdefault("device_train_microbatch_size", "auto")
    for key in ("global_train_batch_size", "device_train_microbatch_size"):
        if key not in config:
            raise MaskingError(f"the config has no {key}", "llm-foundry needs it")
    with errors_from("config_transforms"):
        config = config_utils.apply_transforms_to_config(config, "all")
    if config["device_train_microbatch_size"] == config["device_train_batch_size"]:
        # A transform caps it at this process's batch, which --rows or --world-size may change.
        config["device_train_microbatch_size"] = typed.get("device_train_microbatch_size", "auto")

    precheck_config(config, command, registered_in(registry))
    for loader in loaders_in(config).values():
        if loader["name"] == "finetuning":
            # llm-foundry would not find its module beside the config, unless it is imported.
            find_preprocessing(Source(None, loader["dataset"]))
    if is_whole:
        _validate_as_train(config)
    use_the_login(config)
    require_sound_models(config)
    return config


def as_omegaconf(config: dict[str, Any]) -> Any:
    """Return a config that has been resolved, in a form that resolves to the same again."""

    def escaped(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: escaped(inner) for key, inner in value.items()}
        if isinstance(value, list):
            return list(map(escaped, value))
        return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value

    return OmegaConf.create(escaped(config))


def validate_schedule(config: dict[str, Any], model: Any, loader: Any) -> None:
    # A scheduler compares its own durations with the run's only when it is first called.
    arguments = dict(config["scheduler"])
    with errors_from("max_duration"):
        state = State(model, 0, "check", DeviceCPU(), dataloader=loader, dataloader_label="train")
        state.max_duration = ensure_time(config["max_duration"], TimeUnit.EPOCH)
    with errors_from("scheduler"):
        builders.build_scheduler(arguments.pop("name"), arguments)(state)


def build_algorithms(config: dict[str, Any]) -> list[Any]:
    algorithms = []
    for name, arguments in copy.deepcopy(config.get("algorithms") or {}).items():
        with errors_from(f"algorithms.{name}"):
            algorithms.append(builders.build_algorithm(name, arguments))
    return algorithms


def _validate_as_train(config: dict[str, Any]) -> None:
    with errors_from("the config"):
        _, train_config = config_utils.make_dataclass_and_log_config(
            as_omegaconf(config), config_utils.TrainConfig, config_utils.TRAIN_CONFIG_KEYS
        )
        validate_config(train_config)
    for key in ("eval_interval", "save_interval", "console_log_interval"):
        with errors_from(key):
            ensure_time(config.get(key, 1), TimeUnit.EPOCH)


def require_few_lost(config: Mapping[str, Any]) -> None:
    """Hold llm-foundry's loader to ``max_lost`` too, by a sample of its rows."""
    loader = config[TRAIN_LOADER]
    options = loader.get("dataset") or {}
    if loader["name"] != "finetuning" or not options.get("hf_name") or remote_place(loader):
        return
    limit, most = options["max_seq_len"], options.get("max_lost", MAX_LOST)
    try:
        rows = list(_lengths_and_targets(options, loading.build_tokenizer(dict(config))))
    except Exception:
        return  # The loader itself says what is wrong with the data, or reads it another way.
    lost = sum(lost for *_, lost in rows)
    if lost > most * (targets := sum(targets for _, targets, _ in rows)):
        raise MaskingError(
            f"{TRAIN_LOADER} loses {lost:,} of {targets:,} targets ({lost / targets:.0%}) at "
            f"max_seq_len {limit}, and max_lost is {most:g}",
            f"set max_seq_len to {max(rows)[0]} to keep them all, or raise "
            f"{TRAIN_LOADER}.dataset.max_lost",
        )


def _lengths_and_targets(
    options: Mapping[str, Any], tokenizer: Any
) -> Iterator[tuple[int, int, int]]:
    """Yield, for some rows, the length that each needs, its targets, and how many it loses."""
    source, limit = loading.source_of(options), int(options["max_seq_len"])
    preprocess, stretches = find_preprocessing(source) or dict, find_rows(source)
    every = max(sum(each.stop - each.start for each in stretches) // _SAMPLED_ROWS, 1)
    for record in itertools.islice(itertools.chain.from_iterable(stretches), 0, None, every):
        row: Any = tasks.tokenize_formatted_example(preprocess(record.values), tokenizer)
        _, labels = loading.stitched(row["turns"], options, tokenizer.eos_token_id)
        is_target = [label != IGNORE_INDEX for label in labels]
        yield len(labels), sum(is_target), sum(is_target[limit:])
