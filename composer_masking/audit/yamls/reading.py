"""Read an llm-foundry YAML with its overrides, and find its loaders. This imports little."""

import copy
import re
from collections.abc import Iterator, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from composer_masking.config import OPTIONS
from composer_masking.data.settings import is_remote, names_in
from composer_masking.errors import MaskingError, hint, nearest, quote

TRAIN_LOADER = "train_loader"


def the_trainer() -> str:
    """Return which trainer runs a config here: ``composer``, or else ``transformers``."""
    return "transformers" if find_spec("llmfoundry") is None else "composer"


def require_a_trainer() -> None:
    needed = ("omegaconf", "peft", "datasets") if the_trainer() == "transformers" else ()
    if needed and (find_spec("composer") or not all(map(find_spec, needed))):
        cure = "the 'train' extra: pip install './core[train]' in a checkout"
        if find_spec("composer"):
            cure = "the 'foundry' extra: pip install '.[foundry]' in a checkout"
        raise MaskingError("this command needs a trainer, and none is installed", f"install {cure}")


def read_config(
    path: Path, overrides: Sequence[str], *, is_training: bool = False
) -> dict[str, Any]:
    """Return the YAML with its overrides and interpolations applied."""
    merged = merge_config(path, overrides)
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    written: Any = OmegaConf.to_container(merged)
    _require_variables_used(written, read_overrides(overrides), is_training)
    try:
        resolved: Any = OmegaConf.to_container(merged, resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        missing = re.match(r"Interpolation key '(.*)' not found", str(error))
        cure = hint(missing[1], _keys_in(written)) if missing else ""
        raise MaskingError(_in_one_line(error), cure) from error
    in_longer_texts = re.sub(r"'\$\{[\w.]+\}'", "", str(written))
    for key in re.findall(r"\$\{([\w.]+)\}", in_longer_texts) if is_training else ():
        # It would read "None" there, and unrelated runs would share that folder.
        if OmegaConf.select(merged, key, default="") is None:
            raise MaskingError(f"{key} is empty, but a path or a name holds ${{{key}}}", "set it")
    return resolved


def merge_config(path: Path, overrides: Sequence[str]) -> Any:
    """Return the YAML with its overrides. Its interpolations, which may give secrets, stay."""
    require_a_trainer()
    import yaml
    from omegaconf import DictConfig, OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    try:
        with path.open(encoding="utf-8-sig") as file:
            config = OmegaConf.load(file)
    except UnicodeDecodeError as error:
        raise MaskingError(f"{path} is not UTF-8 text", "save it as UTF-8") from error
    except (yaml.YAMLError, OmegaConfBaseException) as error:
        raise MaskingError(f"{path} is not valid YAML: {_in_one_line(error)}") from error
    except OSError as error:
        raise MaskingError(f"cannot read {path} as a config: {error.strerror or error}") from error
    if not isinstance(config, DictConfig):
        raise MaskingError(f"{path} holds a list", "a train config maps keys to values")
    try:
        return OmegaConf.merge(config, read_overrides(overrides))
    except (OmegaConfBaseException, TypeError) as error:
        raise MaskingError(f"cannot apply the overrides: {_in_one_line(error)}") from error


def read_overrides(overrides: Sequence[str]) -> dict[str, Any]:
    """Return ``key=value`` arguments as a nested mapping."""
    import yaml
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    changes = OmegaConf.create()
    for override in overrides:
        if "=" not in override:
            raise MaskingError(f"the override {override!r} has no value", "write key=value")
        try:
            changes.merge_with_dotlist([override])
        except (yaml.YAMLError, OmegaConfBaseException, TypeError, ValueError) as error:
            cause = _in_one_line(error)
            raise MaskingError(f"cannot apply the override {override!r}: {cause}") from error
    nested: Any = OmegaConf.to_container(changes)
    return nested


def _in_one_line(error: Exception) -> str:
    if mark := getattr(error, "problem_mark", None):
        return f"{getattr(error, 'problem', '')}, at line {mark.line + 1}, column {mark.column + 1}"
    key, first_line = getattr(error, "full_key", None), str(error).partition("\n")[0]
    return f"{key}: {first_line}" if key else first_line


def _keys_in(config: Mapping[str, Any]) -> list[str]:
    variables = section("variables", config.get("variables"))
    return [*map(str, config), *(f"variables.{name}" for name in variables)]


def _require_variables_used(config: Any, changes: Any, is_training: bool) -> None:
    """Refuse to set a variable that nothing reads, as the run would go on with the default."""
    text = str(config)
    if config.get("code_paths") or re.search(r"\$\{\s*variables\s*(\}|\.\$)", text):
        return  # Any of them may be read.
    interpolated = {*re.findall(r"[\w-]+", " ".join(re.findall(r"\$\{[^}]*", text)))}
    used = interpolated & {*map(str, section("variables", config.get("variables")))}
    for name in section("variables", changes.get("variables")):
        # `check` and `inspect` may be given the same variables for many configs.
        if str(name) not in used and (is_training or nearest(name, used, cutoff=0.85)):
            cure = hint(name, used).replace("mean '", "mean 'variables.")
            raise MaskingError(f"the config does not use variables.{name}", cure)


def loaders_in(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return each loader's config, by where it is. The train loader comes first."""
    loaders = {TRAIN_LOADER: config.get(TRAIN_LOADER)}
    for key in ("eval_loader", "eval_loaders"):
        listed = config.get(key)
        if isinstance(listed, list):
            loaders.update({f"{key}[{at}]": loader for at, loader in enumerate(listed)})
        elif listed is not None:
            loaders[key] = listed
    return loaders


def models_in(config: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield the config of the trained model and of each frozen one, by where it is."""
    yield "model", section("model", config.get("model"))
    for name, arguments in section("algorithms", config.get("algorithms")).items():
        for key in ("teacher", "reference"):
            if name in OPTIONS and isinstance(arguments, Mapping) and arguments.get(key):
                yield f"algorithms.{name}.{key}", arguments[key]


def section(where: str, value: Any) -> Mapping[str, Any]:
    if not isinstance(value or {}, Mapping):
        raise MaskingError(f"{where} is {quote(value)}", "write `name: value` lines under it")
    return value or {}


def places_in(dataset: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return each mapping that may name data: the dataset's own, and its streams' or sources'."""
    mappings = (section(f"dataset.{key}", dataset.get(key)) for key in ("streams", "sources"))
    listed = [place for mapping in mappings for place in mapping.values()]
    return [
        place if isinstance(place, dict) else {"data_files": place} for place in (dataset, *listed)
    ]


def files_in(place: Mapping[str, Any]) -> list[str]:
    arguments = section("dataset.hf_kwargs", place.get("hf_kwargs"))
    return list(names_in([place.get("data_files"), arguments.get("data_files")]))


def remote_place(loader: Mapping[str, Any]) -> str | None:
    places = places_in(loader.get("dataset") or {})
    names = (
        name
        for place in places
        for name in (place.get("remote"), place.get("hf_name"), *files_in(place))
    )
    return next(filter(is_remote, names), None)


def require_local(loader: Mapping[str, Any]) -> None:
    if place := remote_place(loader):
        raise MaskingError(
            f"the train loader reads {place}, and no remote store is touched unless you ask",
            "add --read-remote-data, or override the loader to read a local copy",
        )


def for_one_reading(where: str, loader: Mapping[str, Any], scratch: Path) -> dict[str, Any]:
    """Return a loader's config without workers. Streamed shards are copied to ``scratch``."""
    options = copy.deepcopy({key: value for key, value in loader.items() if key != "label"})
    if options["name"] in ("finetuning", "masked_finetuning", "text"):
        options.update(num_workers=0, prefetch_factor=None, persistent_workers=False)
        options.update(pin_memory=False)
    for number, place in enumerate(places_in(options.get("dataset") or {})):
        if place.get("remote"):
            place["local"] = str(scratch / f"{re.sub(r'[^a-z0-9]', '', where)}{number}")
    return options
