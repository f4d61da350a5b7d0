"""Read an llm-foundry YAML, and name the mistakes that show in it before any slow import.

The tables here repeat what only those imports could tell. A test holds each to its source.
"""

import glob
import re
from collections.abc import Mapping, Sequence
from dataclasses import fields
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from composer_masking.config import OPTIONS, LoaderOptions, Options
from composer_masking.data.settings import is_remote, names_in, read_settings
from composer_masking.errors import (
    MaskingError,
    choose,
    hint,
    nearest,
    require_count,
    require_known,
)

TRAIN_LOADER = "train_loader"
PRECISIONS = ("fp32", "amp_fp16", "amp_bf16", "amp_fp8")
TIME_UNITS = ("iter", "ep", "ba", "sp", "tok", "dur", "sec")
TRAIN_KEYS = """
    accumulate_train_batch_on_tokens algorithms autoresume callbacks code_paths compile_config
    console_log_interval cuda_load_lazy device_eval_batch_size device_train_batch_size
    device_train_grad_accum device_train_microbatch_size dist_timeout eval_first eval_gauntlet
    eval_gauntlet_str eval_interval eval_loader eval_loaders eval_subset_num_batches
    expandable_segments flatten_metadata fsdp_config global_train_batch_size icl_seq_len
    icl_subset_num_batches icl_tasks icl_tasks_str load_ignore_keys load_path
    load_strict_model_weights load_weights_only log_config log_to_console loggers max_duration
    max_seq_len max_split_size_mb metadata model n_gpus only_composer_checkpoint
    only_hf_checkpoint optimizer precision profiler progress_bar python_log_level run_name
    save_filename save_folder save_ignore_keys save_interval save_latest_filename
    save_num_checkpoints_to_keep save_overwrite save_weights_only scheduler seed spin_dataloaders
    tokenizer tp_config train_loader train_subset_num_batches variables
""".split()
_REQUIRED = ("model", "tokenizer", "train_loader", "global_train_batch_size", "max_seq_len")
_DURATIONS = ("max_duration", "eval_interval", "save_interval", "console_log_interval")


def read_config(path: Path, overrides: Sequence[str]) -> dict[str, Any]:
    """Return the YAML with its overrides and interpolations applied. This imports little."""
    if find_spec("llmfoundry") is None or find_spec("omegaconf") is None:
        raise MaskingError(
            "this command reads llm-foundry configs, and llm-foundry is not installed; "
            "install the 'foundry' extra: pip install '.[foundry]' in a checkout"
        )
    import yaml
    from omegaconf import DictConfig, OmegaConf

    for override in overrides:
        if "=" not in override:
            raise MaskingError(f"the override {override!r} has no value; write key=value")
    try:
        with path.open(encoding="utf-8-sig") as file:
            config = OmegaConf.load(file)
    except UnicodeDecodeError as error:
        raise MaskingError(f"{path} is not UTF-8 text; save it as UTF-8") from error
    except yaml.YAMLError as error:
        raise MaskingError(f"{path} is not valid YAML: {error}") from error
    except OSError as error:
        raise MaskingError(f"cannot read {path} as a config: {error.strerror or error}") from error
    if not isinstance(config, DictConfig):
        raise MaskingError(f"{path} holds a list; a train config maps keys to values")
    merged = OmegaConf.merge(config, OmegaConf.from_cli(list(overrides)))
    resolved: Any = OmegaConf.to_container(merged, resolve=True, throw_on_missing=True)
    return resolved


def loaders_in(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return each loader's config, by where it is. The train loader comes first."""
    loaders = {TRAIN_LOADER: config.get(TRAIN_LOADER)}
    for key in ("eval_loader", "eval_loaders"):
        given = config.get(key)
        if isinstance(given, list):
            loaders.update({f"{key}[{at}]": loader for at, loader in enumerate(given)})
        elif given is not None:
            loaders[key] = given
    return loaders


def section(where: str, value: Any) -> Mapping[str, Any]:
    if not isinstance(value or {}, Mapping):
        raise MaskingError(f"{where} is {value!r}; write `name: value` lines under it")
    return value or {}


def places_in(dataset: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return each mapping that may name data: the dataset's own, and its streams' or sources'."""
    listed = [*(dataset.get("streams") or {}).values(), *(dataset.get("sources") or {}).values()]
    return [
        place if isinstance(place, dict) else {"data_files": place} for place in (dataset, *listed)
    ]


def files_in(place: Mapping[str, Any]) -> list[str]:
    given = [place.get("data_files"), (place.get("hf_kwargs") or {}).get("data_files")]
    return list(names_in(given))


def precheck_before_imports(config: Mapping[str, Any]) -> None:
    """Check the config now, unless the user's own code may add names or rewrite it."""
    for path in config.get("code_paths") or []:
        _require_exists("code_paths", path)
    if not (config.get("code_paths") or entry_points(group="llmfoundry_config_transforms")):
        precheck_config(config, registered=None)


def precheck_config(config: Mapping[str, Any], registered: Mapping[str, Any] | None) -> None:
    """Refuse a config's plain mistakes. ``registered`` has llm-foundry's names, if known yet."""
    for key in config:
        if key not in TRAIN_KEYS:
            raise MaskingError(f"the config has an unknown key {key!r}; {hint(key, TRAIN_KEYS)}")
    if missing := [key for key in _REQUIRED if config.get(key) is None]:
        raise MaskingError(f"the config has no {', '.join(missing)}; llm-foundry needs each")
    require_count("global_train_batch_size", config["global_train_batch_size"])
    if config.get("device_train_microbatch_size", "auto") != "auto":
        require_count("device_train_microbatch_size", config["device_train_microbatch_size"])
    choose("precision", config.get("precision", "fp32"), PRECISIONS)
    for key in _DURATIONS:
        _require_duration(key, config.get(key))
    if "name" not in section("tokenizer", config["tokenizer"]):
        raise MaskingError("tokenizer has no name; give a hub name or a folder")
    for home in ("algorithms", "callbacks", "loggers"):
        for name, arguments in section(home, config.get(home)).items():
            _precheck_key(home, name, arguments, registered)
    for where, loader in loaders_in(config).items():
        _precheck_loader(where, section(where, loader))


def _precheck_key(home: str, name: str, arguments: Any, registered: Any) -> None:
    ours = {key: options.section for key, options in OPTIONS.items()}
    if name not in ours:
        is_known = name in entry_points(group=f"llmfoundry_{home}").names or registered is not None
        if not is_known and (close := nearest(name, ours, cutoff=0.85)):
            raise MaskingError(
                f"{home}: the name {name!r} is not registered; did you mean {close!r}?"
            )
        return
    if ours[name] != home:
        raise MaskingError(f"{name} is under {home}:, but it belongs under {ours[name]}:")
    if not isinstance(arguments, Mapping | None):
        raise MaskingError(f"{home}.{name} is {arguments!r}; give its arguments, or {{}} for none")
    require_known(f"{home}.{name}", arguments or {}, _names_in(OPTIONS[name]))
    OPTIONS[name](**(arguments or {}))


def _names_in(options: type[Options]) -> list[str]:
    return [option.name for option in fields(options)]


def _precheck_loader(where: str, loader: Mapping[str, Any]) -> None:
    name = loader.get("name")
    if name != "finetuning" and nearest(name, ["masked_finetuning"], 0.85) not in (None, name):
        raise MaskingError(f"{where}.name is {name!r}; did you mean 'masked_finetuning'?")
    if name not in ("finetuning", "masked_finetuning", "text"):
        return
    dataset = section(f"{where}.dataset", loader.get("dataset"))
    if name == "masked_finetuning":
        require_known(where, loader.keys() - {"name", "label"}, _names_in(LoaderOptions))
        read_settings(dataset, f"{where}.dataset")
    elif not isinstance(length := dataset.get("max_seq_len"), float):
        require_count(f"{where}.dataset.max_seq_len", length)
    if name == "finetuning" and not any(map(dataset.get, ("hf_name", "remote", "streams"))):
        raise MaskingError(
            f"{where}.dataset names no data; give hf_name, or for MDS shards remote and local"
        )
    for place in places_in(dataset):
        source = str(place.get("hf_name", "json"))
        if source in ("json", "parquet", "csv") and not (place.get("hf_kwargs") or {}).get(
            "data_dir"
        ):
            for file in files_in(place):
                _require_exists(f"{where}.dataset", file)
        shards = place.get("remote") or place.get("local")
        if shards and (
            place.get("remote") or not (dataset.get("remote") or dataset.get("hf_name"))
        ):
            _require_exists(f"{where}.dataset", shards)


def _require_exists(where: str, name: Any) -> None:
    path = Path(str(name)).expanduser()
    if not (is_remote(name) or path.exists() or any(glob.iglob(str(path), recursive=True))):  # noqa: PTH207
        raise MaskingError(f"{where} names {name}, which does not exist; mend the path")


def _require_duration(key: str, value: Any) -> None:
    # Composer also reads clock times, such as 1h30m.
    pattern = rf"[0-9_.e+]+({'|'.join(TIME_UNITS)})|([0-9]+(\.[0-9]*)?[dhms])+"
    if isinstance(value, str) and not re.fullmatch(pattern, value, re.IGNORECASE):
        raise MaskingError(
            f"{key} is {value!r}; give a number and one of the units {', '.join(TIME_UNITS)}, "
            "as in 2ep or 100ba"
        )
