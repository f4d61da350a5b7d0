"""Check a config's names and arguments against llm-foundry itself, as `train` would meet them."""

import copy
import dataclasses
import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from composer import State
from composer.core import TimeUnit, ensure_time
from composer.devices import DeviceCPU
from composer.utils import FSDPConfig
from llmfoundry import registry
from llmfoundry.command_utils.train import validate_config
from llmfoundry.data import StreamingFinetuningDataset, StreamingTextDataset
from llmfoundry.data.finetuning.tasks import dataset_constructor
from llmfoundry.utils import builders, config_utils
from llmfoundry.utils.registry_utils import import_file
from omegaconf import OmegaConf

from composer_masking.audit.foundry.config import loaders_in, precheck_config, section
from composer_masking.errors import MaskingError, describe_error, hint, nearest, require_known

_OTHER_DATASET_KEYS = (
    "hf_name packing_ratio allow_pad_trimming pad_to_longest max_leftover_bins_to_keep "
    "seq_parallel_replication auto_packing_replication mlm_probability eos_token_id bos_token_id "
    "override_eos_token_id_mismatch_error override_bos_token_id_mismatch_error"
).split()
# llm-foundry takes these out before it calls the registered function.
_TAKEN_OUT = {"name", "label", "master_weights_dtype", "disable_grad", "param_groups"}


@contextmanager
def errors_from(where: str) -> Iterator[None]:
    """Say which part of the config another library's error is about."""
    try:
        yield
    except MaskingError:
        raise
    except Exception as error:
        raise MaskingError(f"{where}: {describe_error(error)}") from error


def validate(config: dict[str, Any], *, is_whole: bool) -> dict[str, Any]:
    """Import its ``code_paths``, and return it as the ``config_transforms`` leave it.

    Unless it ``is_whole``, what only training needs may be missing.
    """
    for code_path in config.get("code_paths") or []:
        with errors_from(f"code_paths: {code_path}"):
            import_file(code_path)
    given, config = config, copy.deepcopy(config)
    if not is_whole:
        config.setdefault("device_train_microbatch_size", "auto")
    for key in ("global_train_batch_size", "device_train_microbatch_size"):
        if key not in config:
            raise MaskingError(f"the config has no {key}; llm-foundry needs it")
    with errors_from("config_transforms"):
        config = config_utils.apply_transforms_to_config(config, "all")
    if config["device_train_microbatch_size"] == config["device_train_batch_size"]:
        # A transform caps it at this process's batch, which --rows or --world-size may change.
        config["device_train_microbatch_size"] = given.get("device_train_microbatch_size", "auto")

    sections = {
        "algorithms": registry.algorithms.get_all(),
        "callbacks": {**registry.callbacks.get_all(), **registry.callbacks_with_config.get_all()},
        "loggers": registry.loggers.get_all(),
    }
    precheck_config(config, sections)
    for home, known in sections.items():
        for name, arguments in section(home, config.get(home)).items():
            other = next((other for other in sections if name in sections[other]), home)
            if name not in known and other != home:
                raise MaskingError(f"{name} is under {home}:, but it belongs under {other}:")
            _require_buildable(f"{home}.{name}", name, arguments, known)
    named = {"model": (config["model"], registry.models)}
    named |= {where: (loader, registry.dataloaders) for where, loader in loaders_in(config).items()}
    if is_whole:
        if missing := [
            key for key in ("optimizer", "scheduler", "max_duration") if key not in config
        ]:
            raise MaskingError(f"the config has no {', '.join(missing)}; llm-foundry needs each")
        named["optimizer"] = config["optimizer"], registry.optimizers
        named["scheduler"] = config["scheduler"], registry.schedulers
    for where, (given_there, known_there) in named.items():
        arguments = section(where, given_there)
        passed = {key: value for key, value in arguments.items() if key not in _TAKEN_OUT}
        _require_buildable(where, arguments.get("name"), passed, known_there.get_all())
        if arguments["name"] in ("finetuning", "text"):
            _refuse_misspelt_dataset_keys(where, arguments["dataset"])
    if is_whole:
        _validate_as_train(config)
    return config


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
    sharding = {field.name for field in dataclasses.fields(FSDPConfig)}
    require_known("fsdp_config", section("fsdp_config", config.get("fsdp_config")), sharding)
    with errors_from("the config"):
        _, train_config = config_utils.make_dataclass_and_log_config(
            OmegaConf.create(config), config_utils.TrainConfig, config_utils.TRAIN_CONFIG_KEYS
        )
        validate_config(train_config)
    for key in ("eval_interval", "save_interval", "console_log_interval"):
        with errors_from(key):
            ensure_time(config.get(key, 1), TimeUnit.EPOCH)


def _refuse_misspelt_dataset_keys(where: str, dataset: Mapping[str, Any]) -> None:
    # llm-foundry passes over unknown keys here, so only a near miss is taken for a mistake.
    readers = (StreamingFinetuningDataset, StreamingTextDataset, dataset_constructor.build_from_hf)
    known = {name for reader in readers for name in inspect.signature(reader).parameters}
    known.update(_OTHER_DATASET_KEYS)
    for key in dataset.keys() - known:
        if nearest(key, known, cutoff=0.85):
            raise MaskingError(f"{where}.dataset has no key {key!r}; {hint(key, known)}")


def _require_buildable(where: str, name: Any, arguments: Any, known: Mapping[str, Any]) -> None:
    if name not in known:
        raise MaskingError(f"{where}: the name {name!r} is not registered; {hint(name, known)}")
    if not isinstance(arguments, Mapping | None):
        raise MaskingError(f"{where} is {arguments!r}; give its arguments, or {{}} for none")
    parameters = inspect.signature(known[name]).parameters
    if not any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values()):
        require_known(where, arguments or {}, parameters)
