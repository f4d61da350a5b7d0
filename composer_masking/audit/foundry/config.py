"""Read an llm-foundry YAML as `llmfoundry train` would, and name its mistakes early."""

import copy
import difflib
import inspect
from collections.abc import Iterable, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from composer_masking.errors import MaskingError

_OTHER_DATASET_KEYS = (
    "hf_name packing_ratio allow_pad_trimming pad_to_longest max_leftover_bins_to_keep "
    "seq_parallel_replication auto_packing_replication mlm_probability eos_token_id bos_token_id "
    "override_eos_token_id_mismatch_error override_bos_token_id_mismatch_error"
).split()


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


def validate(config: dict[str, Any]) -> None:
    """Import the config's ``code_paths``, then check every name and argument that can be."""
    from llmfoundry import registry
    from llmfoundry.utils.config_utils import TRAIN_CONFIG_KEYS
    from llmfoundry.utils.registry_utils import import_file

    for key in config:
        if key not in TRAIN_CONFIG_KEYS:
            raise MaskingError(
                f"the config has an unknown key {key!r}{_hint(key, TRAIN_CONFIG_KEYS)}"
            )
    required = ("model", "tokenizer", "train_loader", "global_train_batch_size", "max_seq_len")
    if missing := [key for key in required if config.get(key) is None]:
        raise MaskingError(f"the config has no {', '.join(missing)}; llm-foundry needs each")
    _require_count("global_train_batch_size", config["global_train_batch_size"])
    if config.get("device_train_microbatch_size", "auto") != "auto":
        _require_count("device_train_microbatch_size", config["device_train_microbatch_size"])
    for code_path in config.get("code_paths") or []:
        import_file(code_path)

    sections = {
        "algorithms": registry.algorithms.get_all(),
        "callbacks": {**registry.callbacks.get_all(), **registry.callbacks_with_config.get_all()},
    }
    for section, known in sections.items():
        for name, arguments in _mapping(config, section).items():
            home = next((other for other in sections if name in sections[other]), None)
            if home not in (None, section):
                raise MaskingError(f"{name} is under {section}:, but it belongs under {home}:")
            _require_known(f"{section}.{name}", name, arguments, known)
    for section, known in (("model", registry.models), ("train_loader", registry.dataloaders)):
        arguments = dict(_mapping(config, section))
        arguments.pop("master_weights_dtype", None)
        _require_known(section, arguments.pop("name", None), arguments, known.get_all())
    if config["train_loader"]["name"] in ("finetuning", "text"):
        _refuse_misspelt_dataset_keys(_mapping(config["train_loader"], "dataset"))
    if "name" not in _mapping(config, "tokenizer"):
        raise MaskingError("tokenizer has no name; give a hub name or a folder")


def build_algorithms(config: dict[str, Any]) -> list[Any]:
    from llmfoundry.utils.builders import build_algorithm

    listed = copy.deepcopy(config.get("algorithms") or {})
    return [build_algorithm(name, arguments) for name, arguments in listed.items()]


def _refuse_misspelt_dataset_keys(dataset: Mapping[str, Any]) -> None:
    """llm-foundry passes over unknown keys here, so only a near miss is taken for a mistake."""
    from llmfoundry.data import StreamingFinetuningDataset, StreamingTextDataset
    from llmfoundry.data.finetuning.tasks import dataset_constructor

    readers = (StreamingFinetuningDataset, StreamingTextDataset, dataset_constructor.build_from_hf)
    known = {name for reader in readers for name in inspect.signature(reader).parameters}
    known.update(_OTHER_DATASET_KEYS)
    for key in dataset.keys() - known:
        if difflib.get_close_matches(str(key).lower(), known, cutoff=0.85):
            raise MaskingError(f"train_loader.dataset has no key {key!r}{_hint(key, known)}")


def _mapping(config: dict[str, Any], key: str) -> Mapping[str, Any]:
    value = config.get(key) or {}
    if not isinstance(value, Mapping):
        raise MaskingError(f"{key} is {value!r}; write `name: value` lines under it")
    return value


def _require_count(key: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise MaskingError(f"{key} is {value!r}; use a positive whole number")


def _require_known(where: str, name: Any, arguments: Any, known: Mapping[str, Any]) -> None:
    if name not in known:
        raise MaskingError(f"{where}: the name {name!r} is not registered{_hint(name, known)}")
    if not isinstance(arguments, Mapping | None):
        raise MaskingError(f"{where} is {arguments!r}; give its arguments, or {{}} for none")
    parameters = inspect.signature(known[name]).parameters
    if any(each.kind == each.VAR_KEYWORD for each in parameters.values()):
        return
    for argument in arguments or {}:
        if argument not in parameters:
            raise MaskingError(f"{where} has no argument {argument!r}{_hint(argument, parameters)}")


def _hint(word: object, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(str(word).lower(), list(known), n=1)
    return f"; did you mean {close[0]!r}?" if close else f"; use one of {', '.join(sorted(known))}"
