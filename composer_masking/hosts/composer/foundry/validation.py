"""Check a config's names and arguments against llm-foundry itself, as `train` would meet them."""

import copy
import re
from typing import Any

from composer import State
from composer.core import TimeUnit, ensure_time
from composer.devices import DeviceCPU
from llmfoundry import registry
from llmfoundry.command_utils.train import validate_config
from llmfoundry.utils import builders, config_utils
from llmfoundry.utils.registry_utils import import_file
from omegaconf import OmegaConf

from composer_masking.audit.yamls.models import require_sound_models, use_the_login
from composer_masking.audit.yamls.precheck import Command, precheck_config, registered_in
from composer_masking.audit.yamls.reading import loaders_in
from composer_masking.data.finding import find_preprocessing
from composer_masking.data.settings import Source
from composer_masking.errors import MaskingError, errors_from


def validate(config: dict[str, Any], command: Command) -> dict[str, Any]:
    """Import its ``code_paths``, and return it as the ``config_transforms`` leave it.

    For ``inspect``, what only training needs may be missing.
    """
    is_whole = command != "inspect"
    for code_path in config.get("code_paths") or []:
        with errors_from(f"code_paths: {code_path}"):
            import_file(code_path)
    given, config = config, copy.deepcopy(config)
    if not is_whole:
        config.setdefault("device_train_microbatch_size", "auto")
    for key in ("global_train_batch_size", "device_train_microbatch_size"):
        if key not in config:
            raise MaskingError(f"the config has no {key}", "llm-foundry needs it")
    with errors_from("config_transforms"):
        config = config_utils.apply_transforms_to_config(config, "all")
    if config["device_train_microbatch_size"] == config["device_train_batch_size"]:
        # A transform caps it at this process's batch, which --rows or --world-size may change.
        config["device_train_microbatch_size"] = given.get("device_train_microbatch_size", "auto")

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
