"""`composer-masking train`: check the config, complete it, and start the ranks."""

import copy
import os
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from traceback import print_exc
from typing import Any

from composer_masking.audit.yamls.precheck import precheck_before_imports
from composer_masking.audit.yamls.reading import TRAIN_LOADER, loaders_in, merge_config, read_config
from composer_masking.errors import MaskingError, counted, describe_error
from composer_masking.launch import run_on_ranks
from composer_masking.lookup import beside
from composer_masking.terminal import logging_to, make_console, printable, quietly
from composer_masking.train.folder import (
    CHECKPOINTS,
    LOG,
    Claim,
    RunRecord,
    claim_folder,
    keep_config,
    may_resume,
    remove_checkpoints,
    slug,
)

_EXPORTABLE = ("hf_causal_lm", "hf_t5", "mpt_causal_lm")


def run_training(
    path: Path, overrides: Sequence[str], *, world_size: int | None, keeps_best: bool
) -> int | None:
    """Train. If a signal has stopped the run and left a checkpoint, return its number."""
    config = read_config(path, overrides, is_training=True)
    from omegaconf import OmegaConf

    with quietly(), beside(path):
        precheck_before_imports(config, "train")
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise MaskingError(
            "train starts its own ranks, on one machine",
            "leave the launcher out, or for several machines run `composer -c llmfoundry train` "
            "with this config",
        )
    config = _with_held_out_loader(config)
    export = (config.get("callbacks") or {}).get("model_export") or {}
    keep = "best" if keeps_best else export.get("keep", "last")
    if keep == "best" and len(loaders_in(config)) == 1:
        raise MaskingError(
            "the best model is chosen by held-out rows",
            f"add {TRAIN_LOADER}.dataset.validation_fraction=0.1, or an eval_loader",
        )
    name = config.get("run_name") or os.environ.get("RUN_NAME") or slug(path.stem)
    with beside(path), claim_folder(config, str(name), keep) as claim:
        folder = claim.folder
        ranks = _choose_world_size(world_size, config["global_train_batch_size"])
        log, is_ours = folder / LOG, not (export or config.get("save_folder"))
        console = make_console(stderr=True, soft_wrap=True)
        console.print(printable(f"Starting {counted(ranks, 'rank')}. The log is {log}"))
        keep_config(folder, OmegaConf.to_yaml(merge_config(path, overrides)))
        completed = _completed(config, folder, str(name), keep)
        if claim.checkpoints is not None:
            completed = _going_on(completed, RunRecord.read(claim.checkpoints), claim.is_resumed)
        work = partial(_train_on_this_rank, path, completed, claim)
        cure = f"lower device_train_microbatch_size, or see {log}"
        signal = work() if ranks == 1 else run_on_ranks(ranks, work, if_one_dies=cure)
        if signal is not None:
            console.print(f"Stopped. {_how_to_resume(completed)}")
        elif is_ours:
            remove_checkpoints(folder / CHECKPOINTS)  # Only a signal saves there.
    return signal


def _going_on(config: dict[str, Any], record: RunRecord, is_resumed: bool) -> dict[str, Any]:
    """Return the config for a folder that may hold an earlier part of the run."""
    config = copy.deepcopy(config)
    for loader in loaders_in(config).values():
        if loader["name"] == "masked_finetuning":
            loader["dataset"]["reading_version"] = record.reading_version
    # A run that was killed while it saved has left a part of a later file, and one that diverged
    # a file that is of no use.
    return {**config, "save_overwrite": True} if is_resumed or record.has_diverged else config


def _with_held_out_loader(config: dict[str, Any]) -> dict[str, Any]:
    loader = config[TRAIN_LOADER]
    holds_out = (loader.get("dataset") or {}).get("validation_fraction")
    if holds_out and len(loaders_in(config)) == 1:
        return {**config, "eval_loader": {**loader, "holdout": True, "drop_last": False}}
    return config


def _completed(config: dict[str, Any], folder: Path, name: str, keep: str) -> dict[str, Any]:
    """Return the config with all that this command promises, where it does not say otherwise."""
    monitors = ("token_count_monitor", "lr_monitor", "gradient_norm_monitor")
    callbacks: dict[str, Any] = {name: {} for name in monitors} | (config.get("callbacks") or {})
    if "model_export" in callbacks or config["model"].get("name") in _EXPORTABLE:
        export = callbacks.get("model_export") or {}
        callbacks["model_export"] = {"folder": str(folder), **export, "keep": keep}
    defaults: dict[str, Any] = {"run_name": name, "eval_first": len(loaders_in(config)) > 1}
    has_adapter = any(map(config["model"].get, ("peft_config", "pretrained_lora_id_or_path")))
    if has_adapter and not config.get("load_path"):
        defaults["load_strict_model_weights"] = False  # A checkpoint holds only the adapter.
    if not config.get("save_folder"):
        defaults |= {"save_folder": str(folder / CHECKPOINTS), "save_interval": "0ba"}
        defaults |= {"save_num_checkpoints_to_keep": 1}
    stated = {key: value for key, value in config.items() if value is not None}
    return {
        **config,
        **{key: value for key, value in defaults.items() if key not in stated},
        "autoresume": may_resume(config),
        "callbacks": callbacks,
        "loggers": {"run_summary": {}, **(config.get("loggers") or {})},
        "progress_bar": False,
        "log_to_console": True,  # That is, to the log.
    }


def _choose_world_size(given: int | None, batch_size: int) -> int:
    if given and batch_size % given:
        raise MaskingError(
            f"global_train_batch_size is {batch_size}, which does not divide over {given} ranks"
        )
    import torch

    devices = torch.cuda.device_count()
    if given and given > devices > 0:
        raise MaskingError(f"--world-size is {given}, but there are {counted(devices, 'GPU')}")
    return given or max(size for size in range(1, max(devices, 1) + 1) if batch_size % size == 0)


def _train_on_this_rank(path: Path, config: dict[str, Any], claim: Claim) -> int | None:
    folder = claim.folder
    with logging_to(folder / LOG), beside(path):
        try:
            from composer_masking.hosts.composer.foundry.fitting import fit

            return fit(config, claim)
        except Exception as error:
            print_exc()
            if isinstance(error, MaskingError):
                raise
            where = f"The traceback is in {folder / LOG}"
            raise MaskingError(f"{describe_error(error)}\n{where}") from error


def _how_to_resume(config: Mapping[str, Any]) -> str:
    if config.get("save_weights_only"):
        return "The checkpoint has the weights alone, as save_weights_only is set."
    if config["autoresume"]:
        return "Run the same command again to resume."
    return "To resume, run the same command again with autoresume=true."
