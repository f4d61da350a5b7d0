"""The part of llm-foundry's config that runs on the Transformers Trainer. The rest is refused."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from composer_masking.audit.yamls import schema
from composer_masking.audit.yamls.reading import loaders_in, models_in, places_in, section
from composer_masking.config import OPTIONS
from composer_masking.errors import MaskingError, choose, require_number, require_positive

_KEYS = """
    algorithms autoresume callbacks device_eval_batch_size device_train_microbatch_size dist_timeout
    eval_first eval_interval eval_loader eval_loaders eval_subset_num_batches fsdp_config
    global_train_batch_size load_strict_model_weights log_config log_to_console loggers max_duration
    max_seq_len model optimizer precision progress_bar python_log_level run_name save_folder
    save_interval save_num_checkpoints_to_keep save_overwrite scheduler seed tokenizer train_loader
    variables
""".split()
_MODEL = (
    "pretrained_model_name_or_path pretrained trust_remote_code use_auth_token config_overrides "
    "init_device"
)
#: For each logger, its arguments, and the variable from which the Trainer's callback reads each.
LOGGERS = {
    "mlflow": {"experiment_name": "MLFLOW_EXPERIMENT_NAME", "tracking_uri": "MLFLOW_TRACKING_URI"},
    "tensorboard": {"log_dir": "TENSORBOARD_LOGGING_DIR"},
    "wandb": {
        name: f"WANDB_{name.upper()}".replace("GROUP", "RUN_GROUP")
        for name in ("project", "entity", "group", "tags")
    },
}
#: As ``schema.REGISTRIES``.
REGISTRIES: dict[str, dict[str, str | None]] = {
    "models": {
        "hf_causal_lm": f"{_MODEL} pretrained_lora_id_or_path use_flash_attention_2 load_in_4bit "
        "peft_config attn_implementation",
        "hf_t5": _MODEL,
    },
    "optimizers": {
        "adamw": "lr betas eps weight_decay",
        "decoupled_adamw": "lr betas eps weight_decay amsgrad",
        "decoupled_lionw": "lr betas weight_decay",
    },
    "schedulers": {
        "constant_with_warmup": "t_warmup",
        "cosine_with_warmup": "t_warmup alpha_f",
        "linear_decay_with_warmup": "t_warmup alpha_f",
    },
    "dataloaders": {"masked_finetuning": None},
    "algorithms": {"gradient_clipping": "clipping_type clipping_threshold"},
    "callbacks": dict.fromkeys(["lr_monitor", "gradient_norm_monitor"], ""),
    "loggers": {name: " ".join(arguments) for name, arguments in LOGGERS.items()},
}
_INSTEAD = {
    "load_path": "give the exported model as model.pretrained_model_name_or_path",
    "finetuning": "use the loader masked_finetuning, which takes the same keys",
}


def require_no_foundry_key(config: Mapping[str, Any]) -> None:
    """Refuse by name whatever only llm-foundry has. A later check finds what neither has."""
    stated = {key: value for key, value in config.items() if value is not None}
    _require_among("", stated, _KEYS, schema.TRAIN_KEYS)
    sharding = section("fsdp_config", config.get("fsdp_config"))
    known = ("sharding_strategy", "activation_checkpointing")
    _require_among("fsdp_config.", sharding, known, schema.FSDP_KEYS)
    named = [(key, f"{key}s", config.get(key)) for key in ("optimizer", "scheduler")]
    named += [(where, "dataloaders", loader) for where, loader in loaders_in(config).items()]
    named += [(where, "models", model) for where, model in models_in(config)]
    for home in ("algorithms", "callbacks", "loggers"):
        for name, given in section(home, config.get(home)).items():
            named.append((f"{home}.{name}", home, {**section(name, given), "name": name}))
    for where, kind, given in named:
        given, ours, theirs = section(where, given), REGISTRIES[kind], schema.REGISTRIES
        name = str(given.get("name"))
        if name not in ours and name in theirs[kind]:
            raise _needs_foundry(where if where.endswith(name) else f"{where} {name!r}", name)
        if name in ours and ours[name] is not None:
            arguments = (theirs[kind].get(name) or "").split()
            _require_among(f"{where}.", given, str(ours[name]).split(), arguments)


def require_runnable(config: Mapping[str, Any]) -> None:
    """Refuse values that only llm-foundry can run, in a config that is otherwise sound."""
    choose("precision", config.get("precision", "fp32"), ["fp32", "amp_bf16", "amp_fp16"])
    warmup = (config.get("scheduler") or {}).get("t_warmup")
    durations = {key: config.get(key) for key in schema.DURATIONS} | {"scheduler.t_warmup": warmup}
    for key, value in durations.items():
        if value is not None:
            in_steps(key, value, per_epoch=1, total=None if key == "max_duration" else 1)
    algorithms = config.get("algorithms") or {}
    if "gradient_clipping" in algorithms:
        clipping, where = algorithms["gradient_clipping"] or {}, "algorithms.gradient_clipping"
        choose(f"{where}.clipping_type", clipping.get("clipping_type"), ["norm"])
        require_positive(f"{where}.clipping_threshold", clipping.get("clipping_threshold"))
    for key in ("terms", "target_key"):
        if (algorithms.get("loss_token_weighting") or {}).get(key):
            raise _needs_foundry(f"algorithms.loss_token_weighting.{key}")
    if {"preference_tuning", "policy_optimization"} <= algorithms.keys() & OPTIONS.keys():
        raise MaskingError("preference_tuning and policy_optimization are both listed", "keep one")
    if (sharding := config.get("fsdp_config")) is not None:
        strategy = sharding.get("sharding_strategy", "full_shard")
        choose("fsdp_config.sharding_strategy", strategy, ["full_shard", "shard_grad_op"])
        if config["model"].get("load_in_4bit"):
            raise MaskingError("FSDP cannot shard a model in 4 bits", "leave fsdp_config out")
    if config["model"].get("load_in_4bit") and not has_an_adapter(config["model"]):
        raise MaskingError("weights in 4 bits cannot be trained", "add a peft_config, for QLoRA")
    for where, loader in loaders_in(config).items():
        for place in places_in(loader["dataset"]):
            for key in place.keys() & {"remote", "local", "streams", "replication"}:
                if place[key] not in (None, 1):
                    raise _needs_foundry(f"{where}.dataset.{key}")


def has_an_adapter(model: Mapping[str, Any]) -> bool:
    return any(map(model.get, ("peft_config", "pretrained_lora_id_or_path")))


def in_steps(key: str, duration: Any, *, per_epoch: int, total: int | None) -> float:
    """Return a duration in steps. ``total`` is that of the run, which ``dur`` is a share of.

    >>> [in_steps("t", each, per_epoch=10, total=30) for each in (2, "2ep", "7ba", "0.25dur")]
    [20.0, 20.0, 7.0, 7.5]
    """
    units = {"ep": per_epoch, "ba": 1} | ({} if total is None else {"dur": total})
    text = f"{duration}ep" if isinstance(duration, int) else str(duration).lower()
    if not (parts := re.fullmatch(rf"([\d_]+|[\d.]+(?:e[+-]?\d+)?)({'|'.join(units)})", text)):
        raise MaskingError(
            f"{key} is {duration!r}", f"without llm-foundry, use one of {', '.join(units)}"
        )
    number = require_number(key, float(parts[1]), 0, 1 if parts[2] == "dur" else 1e15)
    if parts[2] != "dur" and not number.is_integer():
        raise MaskingError(f"{key} is {duration!r}", f"give a whole number of {parts[2]}")
    return number * units[parts[2]]


def _require_among(
    prefix: str, given: Mapping[str, Any], ours: Collection[str], theirs: Collection[str]
) -> None:
    for key in given:
        if key in theirs and key not in ours:
            raise _needs_foundry(f"{prefix}{key}", key)


def _needs_foundry(what: str, name: str = "") -> MaskingError:
    return MaskingError(
        f"{what} needs llm-foundry, which is not installed",
        _INSTEAD.get(name, "leave it out, or run this config beside llm-foundry"),
    )
