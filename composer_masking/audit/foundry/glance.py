"""Name the mistakes that show in the YAML alone, before anything slow has been imported.

The tables here repeat what only those imports could tell. A test holds each to its source.
"""

import glob
import re
from collections.abc import Mapping
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from composer_masking.audit.foundry.config import files_in, loaders_in, places_in, section
from composer_masking.data.settings import is_remote, read_settings
from composer_masking.errors import (
    MaskingError,
    choose,
    hint,
    nearest,
    require_count,
    require_known,
)

OUR_KEYS = {
    "algorithms": {
        "loss_token_weighting": "reduction shift_labels ignore_index mask_document_boundaries "
        "terms target_key isolate_documents",
        "skip_masked_tokens": "trim_padding sparse_logits remove_padding share_prefixes "
        "chunk_logits balance_ranks",
        "distillation": "teacher temperature alpha divergence",
        "preference_tuning": "objective beta reference chosen_weight label_smoothing "
        "desirable_weight undesirable_weight",
        "policy_optimization": "objective reward reference max_new_tokens temperature "
        "samples_per_prompt sampling_batch_size kl_weight clip_range steps_per_rollout gamma lam "
        "value_weight value_lr",
    },
    "callbacks": {"token_count_monitor": "shift_labels ignore_index target_key"},
    "loggers": {"run_summary": ""},
}
LOADER_KEYS = "dataset num_workers drop_last pin_memory prefetch_factor persistent_workers timeout"
CHOICES = {
    ("loss_token_weighting", "reduction"): ("token_mean", "sequence_mean", "sequence_sum"),
    ("distillation", "divergence"): ("forward_kl", "reverse_kl", "jensen_shannon"),
    ("preference_tuning", "objective"): ("dpo", "kto"),
    ("policy_optimization", "objective"): ("ppo", "grpo"),
}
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


def glance_early(config: Mapping[str, Any]) -> None:
    """The user's own code may add names or rewrite the config, and then it has to run first."""
    for path in config.get("code_paths") or []:
        _require_exists("code_paths", path)
    if not (config.get("code_paths") or entry_points(group="llmfoundry_config_transforms")):
        glance(config, registered=None)


def glance(config: Mapping[str, Any], registered: Mapping[str, Any] | None) -> None:
    """``registered`` has each section's names, once llm-foundry can be asked for them."""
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
    for home in OUR_KEYS:
        for name, arguments in section(home, config.get(home)).items():
            _glance_at_key(home, name, arguments, registered)
    for where, loader in loaders_in(config).items():
        _glance_at_loader(where, section(where, loader))


def _glance_at_key(home: str, name: str, arguments: Any, registered: Any) -> None:
    ours = {key: other for other, keys in OUR_KEYS.items() for key in keys}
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
    require_known(f"{home}.{name}", arguments or {}, OUR_KEYS[home][name].split())
    for argument, value in (arguments or {}).items():
        if (name, argument) in CHOICES:
            choose(argument, value, CHOICES[name, argument])


def _glance_at_loader(where: str, loader: Mapping[str, Any]) -> None:
    name = loader.get("name")
    if name != "finetuning" and nearest(name, ["masked_finetuning"], 0.85) not in (None, name):
        raise MaskingError(f"{where}.name is {name!r}; did you mean 'masked_finetuning'?")
    if name not in ("finetuning", "masked_finetuning", "text"):
        return
    dataset = section(f"{where}.dataset", loader.get("dataset"))
    if name == "masked_finetuning":
        require_known(where, loader.keys() - {"name", "label"}, LOADER_KEYS.split())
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
    """Composer also reads clock times, such as 1h30m."""
    pattern = rf"[0-9_.e+]+({'|'.join(TIME_UNITS)})|([0-9]+(\.[0-9]*)?[dhms])+"
    if isinstance(value, str) and not re.fullmatch(pattern, value, re.IGNORECASE):
        raise MaskingError(
            f"{key} is {value!r}; give a number and one of the units {', '.join(TIME_UNITS)}, "
            "as in 2ep or 100ba"
        )
