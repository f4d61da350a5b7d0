"""Say in the Transformers Trainer's terms what a config asks of its loop and its optimizer."""

import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from composer_masking.audit.yamls.without_foundry import LOGGERS, in_steps
from composer_masking.errors import MaskingError, errors_from

# Composer's defaults.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "adamw": {"lr": 5e-5, "weight_decay": 0.0},
    "decoupled_adamw": {"lr": 1e-3, "betas": (0.9, 0.95), "weight_decay": 1e-5},
    "decoupled_lionw": {"lr": 1e-4, "betas": (0.9, 0.99), "weight_decay": 0.0},
}


def training_arguments(
    config: Mapping[str, Any], folder: Path, steps_per_epoch: int, *, has_evaluation: bool
) -> Any:
    """Return the arguments of a run in which each batch of the loader is a whole step."""
    total = int(
        in_steps("max_duration", config["max_duration"], per_epoch=steps_per_epoch, total=None)
    )
    if not total:
        raise MaskingError(f"max_duration is {config['max_duration']!r}", "give at least 1ba")

    def steps(key: str, value: Any) -> float:
        return in_steps(key, value, per_epoch=steps_per_epoch, total=total)

    scheduler, intervals = config["scheduler"], dict[str, Any]()
    for kind, is_wanted in {"eval": has_evaluation, "save": True}.items():
        every = math.ceil(steps(f"{kind}_interval", config[f"{kind}_interval"])) * is_wanted
        intervals |= {f"{kind}_strategy": "steps" if every else "no", f"{kind}_steps": every or 1}
    clipping = config["algorithms"].get("gradient_clipping") or {}
    loggers = {name: each or {} for name, each in config["loggers"].items() if name in LOGGERS}
    for name, given in loggers.items():
        for key, value in given.items():
            listed = value if isinstance(value, list) else [value]
            os.environ[LOGGERS[name][key]] = ",".join(map(str, listed))
    if "tensorboard" in loggers:  # Where Composer writes.
        logs = loggers["tensorboard"].get("log_dir", "tensorboard_logs")
        os.environ[LOGGERS["tensorboard"]["log_dir"]] = str(Path(logs, config["run_name"]))
    arguments = transformers.TrainingArguments(
        str(folder),
        run_name=config["run_name"],
        seed=config["seed"],
        max_steps=total,
        warmup_steps=int(steps("scheduler.t_warmup", scheduler.get("t_warmup", "0ba"))),
        **_schedule(scheduler, config["optimizer"]),
        max_grad_norm=clipping.get("clipping_threshold", 0.0),
        bf16=config["precision"] == "amp_bf16",
        fp16=config["precision"] == "amp_fp16",
        use_cpu=not torch.cuda.is_available(),
        **_sharding(config.get("fsdp_config")),
        ddp_find_unused_parameters=True,
        **intervals,
        logging_steps=1,
        report_to=list(loggers),
        disable_tqdm=True,
    )
    arguments._n_gpu = min(arguments.n_gpu, 1)  # One process would spread over all GPUs.
    return arguments


def build_optimizer(model: nn.Module, config: Mapping[str, Any]) -> Any:
    """Return the config's optimizer, over the parameters that train."""
    settings = {**_DEFAULTS[config["name"]], **config}
    name, groups = settings.pop("name"), settings.pop("param_groups", None) or []
    settings.pop("disable_grad", None)
    rest = {key: value for key, value in model.named_parameters() if value.requires_grad}
    chosen = []
    with errors_from("optimizer"):
        for group in map(dict, groups):
            pattern = group.pop("param_str_match")
            names = [key for key in rest if re.search(pattern, key)]
            chosen.append({**settings, **group, "params": [rest.pop(key) for key in names]})
        chosen.insert(0, {**settings, "params": list(rest.values())})
        for group in chosen if name.startswith("decoupled") else ():
            group["weight_decay"] /= group["lr"] or 1  # These do not scale it by the rate.
        if name == "decoupled_lionw":
            from bitsandbytes.optim import Lion

            return Lion(chosen, **settings)
        return torch.optim.AdamW(chosen, **settings)


def _schedule(scheduler: Mapping[str, Any], optimizer: Mapping[str, Any]) -> dict[str, Any]:
    floor, rate = scheduler.get("alpha_f", 0.0), {**_DEFAULTS[optimizer["name"]], **optimizer}["lr"]
    kind, arguments = {
        "cosine_with_warmup": ("cosine_with_min_lr", {"min_lr_rate": floor}),
        "linear_decay_with_warmup": ("polynomial", {"lr_end": floor * rate}),
    }.get(scheduler["name"] if floor != 1 and rate else "", ("constant_with_warmup", {}))
    return {"lr_scheduler_type": kind, "lr_scheduler_kwargs": arguments}


def _sharding(sharding: Mapping[str, Any] | None) -> dict[str, Any]:
    if sharding is None:
        return {}
    reshards = sharding.get("sharding_strategy", "full_shard").strip().lower() == "full_shard"
    settings = {"reshard_after_forward": reshards, "state_dict_type": "SHARDED_STATE_DICT"}
    return {"fsdp": True, "fsdp_config": {"version": 2, **settings}}
