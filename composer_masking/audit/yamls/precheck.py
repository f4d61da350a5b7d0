"""Name a config's mistakes in one line each, before any slow import."""

import glob
import inspect
import re
import sys
from collections.abc import Iterator, Mapping
from functools import partial
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any, Literal

from composer_masking.audit.yamls import schema, without_foundry
from composer_masking.audit.yamls.reading import (
    files_in,
    loaders_in,
    models_in,
    places_in,
    section,
    the_trainer,
)
from composer_masking.config import OPTIONS, LoaderOptions, weighted_rewards
from composer_masking.data.settings import DATASET_KEYS, is_remote, read_settings
from composer_masking.errors import (
    FOR_LATER_MODELS,
    MaskingError,
    choose,
    hint,
    nearest,
    quote,
    require_bool,
    require_count,
    require_known,
    synonym,
)
from composer_masking.lookup import is_template, read_template, require_exists, require_module

Command = Literal["inspect", "check", "train"]
#: For each kind of thing that a config names, each name, with its arguments if those are known.
Registries = Mapping[str, Mapping[str, str | None]]

_REQUIRED = ("model", "tokenizer", "train_loader", "global_train_batch_size", "max_seq_len")
_REQUIRED_TO_TRAIN = ("optimizer", "scheduler", "max_duration", "device_train_microbatch_size")
# Keys of other trainers that no renaming would mend.
_ELSEWHERE = {
    **dict.fromkeys(
        ["gradient_checkpointing", "activation_checkpointing"],
        "to use less memory, lower algorithms.skip_masked_tokens.max_positions. A sharded run also "
        "has fsdp_config.activation_checkpointing",
    ),
    **dict.fromkeys(
        ["max_grad_norm", "gradient_clip_val", "grad_clip", "clip_grad_norm"],
        "set algorithms.gradient_clipping.clipping_threshold, with clipping_type: norm",
    ),
    "load_in_4bit": "did you mean 'model.load_in_4bit'?",
    "report_to": "name each logger under loggers, as in loggers.wandb={}",
}
_LISTS = ("algorithms", "callbacks", "loggers")


def precheck_before_imports(config: Mapping[str, Any], command: Command) -> None:
    """Check the config now, unless the user's own code may add names or rewrite it."""
    if the_trainer() == "transformers":
        without_foundry.require_no_foundry_key(config)
        precheck_config(config, command, without_foundry.REGISTRIES)
        without_foundry.require_runnable(config)
        return
    for path in config.get("code_paths") or []:
        require_exists("code_paths names", path)
    if not (config.get("code_paths") or entry_points(group="llmfoundry_config_transforms")):
        # Once llm-foundry is imported, anything may have been registered.
        foundry = sys.modules.get("llmfoundry")
        precheck_config(
            config, command, registered_in(foundry.registry) if foundry else _declared()
        )


def _declared() -> Registries:
    """Return llm-foundry's own names, and those of the installed packages' entry points."""
    declared = {kind: dict(names) for kind, names in schema.REGISTRIES.items()}
    for kind, names in declared.items():
        for group in (f"llmfoundry_{kind}", f"llmfoundry_{kind}_with_config"):
            names.update(dict.fromkeys(entry_points(group=group).names))
    return declared


def registered_in(registry: Any) -> Registries:
    """Return what the module ``llmfoundry.registry`` holds now."""
    registered: dict[str, dict[str, str | None]] = {}
    for kind, known in schema.REGISTRIES.items():
        builders = getattr(registry, kind).get_all()
        builders |= registry.callbacks_with_config.get_all() if kind == "callbacks" else {}
        registered[kind] = {
            name: known.get(name) or _arguments_of(builders[name]) for name in builders
        }
    return registered


def _arguments_of(build: Any) -> str | None:
    parameters = inspect.signature(build).parameters
    takes_any = any(each.kind == each.VAR_KEYWORD for each in parameters.values())
    return None if takes_any else " ".join(parameters)


def precheck_config(config: Mapping[str, Any], command: Command, registered: Registries) -> None:
    """Refuse a config's plain mistakes. In training, so is a key that a loader would pass over."""
    is_training, require_registered = command == "train", partial(_require_registered, registered)
    _precheck_top_level(config, command)
    for home in _LISTS:
        for name, arguments in section(home, config.get(home)).items():
            _precheck_listed(home, name, arguments)
            if name not in OPTIONS:
                require_registered(f"{home}.{name}", home, {**(arguments or {}), "name": name})
    for key in ("optimizer", "scheduler"):
        if config.get(key) is not None:
            require_registered(key, f"{key}s", section(key, config[key]))
    if isinstance(rate := (config.get("optimizer") or {}).get("lr"), str):
        raise MaskingError(f"optimizer.lr is {quote(rate)}", "give a number, such as 1.0e-4")
    _require_duration("scheduler.t_warmup", (config.get("scheduler") or {}).get("t_warmup"))
    require_known(
        "fsdp_config", section("fsdp_config", config.get("fsdp_config")), schema.FSDP_KEYS
    )
    for where, loader in loaders_in(config).items():
        require_registered(where, "dataloaders", section(where, loader))
        _precheck_loader(where, loader, is_training)
    for where, model in models_in(config):
        if "load_in_4bit" in model and the_trainer() == "composer":
            raise MaskingError(f"llm-foundry has no {where}.load_in_4bit", FOR_LATER_MODELS)
        require_registered(where, "models", model)
        _precheck_model(where, model, loads_weights=command != "inspect")
    _precheck_tokenizer(section("tokenizer", config["tokenizer"]), config["train_loader"])
    if is_training:
        _precheck_training(config)


def _precheck_top_level(config: Mapping[str, Any], command: Command) -> None:
    from omegaconf import BooleanNode, IntegerNode, ValidationError

    for key in config:
        if key not in schema.TRAIN_KEYS:
            raise _unknown_key(config, key)
    required = _REQUIRED + (() if command == "inspect" else _REQUIRED_TO_TRAIN)
    if missing := [key for key in required if config.get(key) is None]:
        raise MaskingError(f"the config has no {', '.join(missing)}", "a run needs each")
    for keys, node, wanted in [
        (schema.SWITCHES, BooleanNode, "true or false"),
        (schema.INTEGERS, IntegerNode, "a whole number"),
    ]:
        for key in config.keys() & keys:
            try:
                node(config[key])
            except ValidationError:
                raise MaskingError(f"{key} is {quote(config[key])}", f"use {wanted}") from None
    require_count("global_train_batch_size", config["global_train_batch_size"])
    if config.get("device_train_microbatch_size", "auto") != "auto":
        require_count("device_train_microbatch_size", config["device_train_microbatch_size"])
    choose("precision", config.get("precision", "fp32"), schema.PRECISIONS)
    for key in schema.DURATIONS:
        _require_duration(key, config.get(key))


def _unknown_key(config: Mapping[str, Any], key: Any) -> MaskingError:
    """Name the real key that was probably meant, at whatever depth that is."""
    if cure := _ELSEWHERE.get(str(key).lower()):
        return MaskingError(f"the config has an unknown key {quote(key)}", cure)
    path, value, known = [str(key)], config[key], list(_dotted_keys(config))
    while isinstance(value, Mapping) and value:
        name, value = next(iter(value.items()))
        path.append(str(name))
    by_last_word = {dotted.rpartition(".")[2]: dotted for dotted in reversed(known)}
    meant = (
        (len(path) > 1 and nearest(key, schema.TRAIN_KEYS, cutoff=0.8))
        or synonym(path[-1], known)
        or by_last_word.get(nearest(path[-1], by_last_word, cutoff=0.7) or "")
    )
    typed = key if meant in schema.TRAIN_KEYS and nearest(key, [meant]) else ".".join(path)
    cure = f"did you mean {meant!r}?" if meant else hint(key, schema.TRAIN_KEYS)
    return MaskingError(f"the config has an unknown key {quote(typed)}", cure)


def _dotted_keys(config: Mapping[str, Any]) -> Iterator[str]:
    yield from schema.TRAIN_KEYS
    yield from (f"variables.{name}" for name in section("variables", config.get("variables")))
    yield from ("optimizer.lr", "optimizer.weight_decay", "optimizer.betas", "scheduler.t_warmup")
    yield from (f"train_loader.dataset.{key}" for key in sorted(DATASET_KEYS))
    yield from (f"train_loader.{key}" for key in LoaderOptions.names())
    yield from (f"model.{key}" for key in str(schema.REGISTRIES["models"]["hf_causal_lm"]).split())
    yield from (f"model.peft_config.{key}" for key in schema.LORA_KEYS)
    for key, options in OPTIONS.items():
        yield f"{options.section}.{key}"
        yield from (f"{options.section}.{key}.{name}" for name in options.names())


def _precheck_listed(home: str, name: str, arguments: Any) -> None:
    where, homes = f"{home}.{name}", {key: options.section for key, options in OPTIONS.items()}
    if homes.get(name, home) != home:
        raise MaskingError(f"{name} is under {home}:, but it belongs under {homes[name]}:")
    if not isinstance(arguments, Mapping | None):
        raise MaskingError(f"{where} is {quote(arguments)}", "give its arguments, or {} for none")
    if name not in OPTIONS:
        return
    arguments = arguments or {}
    require_known(where, arguments, OPTIONS[name].names())
    OPTIONS[name](**arguments)
    for reward, _ in weighted_rewards(arguments.get("reward", [])):
        require_module("reward", reward)
    if ":" in arguments.get("objective", ""):
        require_module("objective", arguments["objective"])


def _require_registered(
    registered: Registries, where: str, kind: str, given: Mapping[str, Any]
) -> None:
    name, known = str(given.get("name")), registered[kind]
    if "name" not in given:
        example = next(iter(schema.REGISTRIES[kind]))
        raise MaskingError(f"{where} has no name", f"give one, such as {example}")
    if name not in known:
        if home := next((home for home in _LISTS if name in registered[home]), None):
            raise MaskingError(f"{name} is under {kind}:, but it belongs under {home}:")
        raise MaskingError(f"{where}: the name {name!r} is not registered", hint(name, known))
    if (arguments := known[name]) is not None:
        require_known(where, sorted(given.keys() - schema.TAKEN_OUT, key=str), arguments.split())


def _precheck_model(where: str, model: Mapping[str, Any], *, loads_weights: bool) -> None:
    lora = section(f"{where}.peft_config", model.get("peft_config"))
    if model["name"] == "hf_causal_lm":
        if the_trainer() == "composer":  # A later PEFT has more, and is asked itself.
            require_known(f"{where}.peft_config", lora, schema.LORA_KEYS)
        for key, only in {"peft_type": "lora", "task_type": "causal_lm"}.items() if lora else ():
            choose(f"{where}.peft_config.{key}", lora.get(key), [only])
    for key in ("pretrained_model_name_or_path", "pretrained_lora_id_or_path") * loads_weights:
        require_model_exists(f"{where}.{key}", model.get(key))


def _precheck_tokenizer(tokenizer: Mapping[str, Any], train_loader: Mapping[str, Any]) -> None:
    require_known("tokenizer", tokenizer, ["name", "kwargs"])
    if "name" not in tokenizer:
        raise MaskingError("tokenizer has no name", "give a hub name or a folder")
    require_model_exists("tokenizer.name", tokenizer["name"])
    template = section("tokenizer.kwargs", tokenizer.get("kwargs")).get("chat_template")
    if isinstance(template, str) and not is_template(template):
        if train_loader["name"] != "masked_finetuning":
            raise MaskingError(
                f"tokenizer.kwargs.chat_template is {quote(template)}, which is no template",
                "give the template itself, or use the loader masked_finetuning, which takes a path",
            )
        read_template("tokenizer.kwargs.chat_template", template)


def require_model_exists(key: str, name: Any) -> None:
    """Refuse a model's name that is no folder, and that cannot be a name on the hub."""
    is_hub_name = re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", str(name))
    if not (name is None or is_hub_name or is_remote(name)):
        require_exists("cannot load", name, f", which is {key}, as it")


def _precheck_loader(where: str, loader: Mapping[str, Any], is_training: bool) -> None:
    if (name := loader["name"]) not in ("finetuning", "masked_finetuning", "text"):
        return
    options = {key: value for key, value in loader.items() if key not in ("name", "label")}
    dataset, where_data = section(f"{where}.dataset", loader.get("dataset")), f"{where}.dataset"
    if name == "masked_finetuning":
        require_known(where, options, LoaderOptions.names())
        require_known(where_data, dataset if is_training else (), DATASET_KEYS)
        holdout = require_bool(f"{where}.holdout", options.get("holdout", False))
        read_settings(dataset, where_data, holdout=holdout)
        LoaderOptions(**options)
    else:
        _precheck_their_dataset(where_data, name, dataset, is_training)
    for place in places_in(dataset):
        source, function = str(place.get("hf_name", "json")), place.get("preprocessing_fn")
        has_folder = section(f"{where_data}.hf_kwargs", place.get("hf_kwargs")).get("data_dir")
        names = files_in(place) if source in ("json", "parquet", "csv") and not has_folder else []
        if place.get("remote") or not (dataset.get("remote") or dataset.get("hf_name")):
            names += filter(None, [place.get("remote") or place.get("local")])
        for pattern in (str(name) for name in names if not is_remote(name)):
            if not any(glob.iglob(str(Path(pattern).expanduser()), recursive=True)):  # noqa: PTH207
                require_exists(f"{where_data} names", pattern)
        require_model_exists(f"{where_data}.hf_name", source)
        if isinstance(function, str) and ":" in function:  # Others may be llm-foundry's names.
            require_module("preprocessing_fn", function)


def _precheck_their_dataset(
    where: str, name: str, dataset: Mapping[str, Any], is_training: bool
) -> None:
    known = {*DATASET_KEYS, *schema.THEIR_DATASET_KEYS} - {*schema.OUR_DATASET_KEYS}
    for key in sorted(dataset.keys() - known, key=str):
        our_key = synonym(key, schema.OUR_DATASET_KEYS)
        # llm-foundry passes over unknown keys here, and `check` and `inspect` over distant ones.
        if nearest(key, known, cutoff=0.85) or (is_training and not our_key):
            raise MaskingError(f"{where} has no key {key!r}", hint(key, known))
        if our_key and is_training:
            raise MaskingError(
                f"{where} has {key!r}, which the loader {name} would ignore",
                f"use the loader masked_finetuning, with {our_key!r}",
            )
    if not isinstance(length := dataset.get("max_seq_len"), float):
        require_count(f"{where}.max_seq_len", length)
    if name == "finetuning" and not any(map(dataset.get, ("hf_name", "remote", "streams"))):
        raise MaskingError(
            f"{where} names no data", "give hf_name, or for MDS shards remote and local"
        )
    if "max_lost" in dataset and not dataset.get("hf_name"):
        raise MaskingError(
            f"{where} has max_lost, which the loader {name} takes only beside hf_name",
            "leave it out, or use the loader masked_finetuning",
        )


def _precheck_training(config: Mapping[str, Any]) -> None:
    path = str(config.get("load_path") or "")
    # A resumed run may no longer need it, and Composer fills in a name in braces.
    may_resume = config.get("autoresume") and Path(str(config.get("save_folder"))).exists()
    if path and not (may_resume or is_remote(path) or "{" in path):
        require_exists("load_path names", path)


def _require_duration(key: str, value: Any) -> None:
    # Composer also reads clock times, such as 1h30m.
    pattern = rf"[0-9_.e+-]+({'|'.join(schema.TIME_UNITS)})|([0-9]+(\.[0-9]*)?[dhms])+"
    if isinstance(value, str) and not re.fullmatch(pattern, value, re.IGNORECASE):
        raise MaskingError(
            f"{key} is {value!r}",
            f"give a number and one of the units {', '.join(schema.TIME_UNITS)}, as in 2ep or "
            "100ba",
        )
