"""`composer-masking train`: check the config, complete it, and start the ranks."""

import copy
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from operator import call
from pathlib import Path
from traceback import print_exc
from typing import Any

from composer_masking.audit.yamls.precheck import precheck_before_imports
from composer_masking.audit.yamls.reading import (
    TRAIN_LOADER,
    loaders_in,
    merge_config,
    read_config,
    the_trainer,
)
from composer_masking.audit.yamls.without_foundry import has_an_adapter
from composer_masking.errors import MaskingError, counted, describe_error
from composer_masking.launch import is_launched, meet_the_other_ranks, run_on_ranks
from composer_masking.lookup import beside
from composer_masking.terminal import logging_to, quietly, say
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
    if is_launched() and the_trainer() == "composer":
        raise MaskingError(
            "beside llm-foundry, train starts its own ranks, on one machine",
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
    batch_size = config["global_train_batch_size"]
    ranks = (
        _join_the_launch(config) if is_launched() else _choose_world_size(world_size, batch_size)
    )
    with beside(path), ExitStack() as held:

        def claim_and_complete() -> tuple[Claim, dict[str, Any]]:
            claim = held.enter_context(claim_folder(config, str(name), keep))
            keep_config(claim.folder, OmegaConf.to_yaml(merge_config(path, overrides)))
            completed = _completed(config, claim.folder, str(name), keep)
            if claim.checkpoints is None:
                return claim, completed
            return claim, _going_on(completed, RunRecord.read(claim.checkpoints), claim.is_resumed)

        claim, completed = (_on_the_first_rank if is_launched() else call)(claim_and_complete)
        log = claim.folder / LOG
        say(f"Starting {counted(ranks, 'rank')}. The log is {log}")
        work = partial(_train_on_this_rank, path, completed, claim)
        cure = f"lower device_train_microbatch_size, or see {log}"
        is_started = ranks == 1 or is_launched()
        signal = work() if is_started else run_on_ranks(ranks, work, if_one_dies=cure)
        if signal is not None:
            say(f"Stopped. {_how_to_resume(completed)}")
        elif not (export or config.get("save_folder")) and os.environ.get("RANK", "0") == "0":
            remove_checkpoints(claim.folder / CHECKPOINTS)  # Only a signal saves there.
    return signal


def _join_the_launch(config: Mapping[str, Any]) -> int:
    ranks = int(os.environ["WORLD_SIZE"])
    _require_even_shares(config["global_train_batch_size"], ranks)
    meet_the_other_ranks(config.get("dist_timeout") or 600)
    return ranks


def _on_the_first_rank(claim_and_complete: Callable[[], Any]) -> tuple[Claim, dict[str, Any]]:
    from composer_masking.distributed import from_every_rank, on_rank_zero

    claim, completed = on_rank_zero(claim_and_complete)
    if not all(from_every_rank((claim.folder / ".lock").exists)):
        raise MaskingError(
            f"not every machine sees {str(claim.folder)!r}, where a resume would read checkpoints",
            "put the run's folders on a file system that all of them share",
        )
    return claim, completed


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
    if has_an_adapter(config["model"]) and not config.get("load_path"):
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


def _require_even_shares(batch_size: int, ranks: int) -> None:
    if batch_size % ranks:
        raise MaskingError(
            f"global_train_batch_size is {batch_size}, which does not divide over {ranks} ranks",
            f"use a multiple of {ranks}",
        )


def _choose_world_size(given: int | None, batch_size: int) -> int:
    _require_even_shares(batch_size, given or 1)
    import torch

    devices = torch.cuda.device_count()
    if given and given > devices > 0:
        raise MaskingError(
            f"--world-size is {given}, but there are {counted(devices, 'GPU')}",
            "lower it, or leave it out",
        )
    return given or max(size for size in range(1, max(devices, 1) + 1) if batch_size % size == 0)


def _train_on_this_rank(path: Path, config: dict[str, Any], claim: Claim) -> int | None:
    folder = claim.folder
    with logging_to(folder / LOG), beside(path):
        try:
            host = "composer.foundry" if the_trainer() == "composer" else "transformers.training"
            return import_module(f"composer_masking.hosts.{host}.fitting").fit(config, claim)
        except Exception as error:
            print_exc()
            if isinstance(error, MaskingError):
                raise
            cure = f"the traceback is in {folder / LOG}"
            raise MaskingError(describe_error(error), cure) from error


def _how_to_resume(config: Mapping[str, Any]) -> str:
    if config.get("save_weights_only"):
        return "The checkpoint has the weights alone, as save_weights_only is set."
    if config["autoresume"]:
        return "Run the same command again to resume."
    return "To resume, run the same command again with autoresume=true."
