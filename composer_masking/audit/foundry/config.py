"""Read an llm-foundry YAML as `llmfoundry train` would."""

from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from composer_masking.data.settings import names_in
from composer_masking.errors import MaskingError

TRAIN_LOADER = "train_loader"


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
    """Each loader's config, by where it is. The train loader comes first."""
    loaders = {TRAIN_LOADER: config.get(TRAIN_LOADER)}
    for key in ("eval_loader", "eval_loaders"):
        given = config.get(key)
        if isinstance(given, list):
            loaders.update({f"{key}[{at}]": each for at, each in enumerate(given)})
        elif given is not None:
            loaders[key] = given
    return loaders


def section(where: str, value: Any) -> Mapping[str, Any]:
    if not isinstance(value or {}, Mapping):
        raise MaskingError(f"{where} is {value!r}; write `name: value` lines under it")
    return value or {}


def places_in(dataset: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The dataset's own mapping, and each of its streams' or sources'. Each may name data."""
    listed = [*(dataset.get("streams") or {}).values(), *(dataset.get("sources") or {}).values()]
    return [each if isinstance(each, dict) else {"data_files": each} for each in (dataset, *listed)]


def files_in(place: Mapping[str, Any]) -> list[str]:
    given = [place.get("data_files"), (place.get("hf_kwargs") or {}).get("data_files")]
    return list(names_in(given))
