"""Build what a YAML describes as `llmfoundry train` would, and hand it to the Checker."""

import copy
from collections.abc import Generator, Iterator
from contextlib import closing, nullcontext
from pathlib import Path
from typing import Any

import torch
from composer import DataSpec
from composer.utils import dist, reproducibility
from llmfoundry.utils.builders import build_composer_model, build_optimizer

from composer_masking.audit.check import adapting, shrinking
from composer_masking.audit.check.checker import first_batches
from composer_masking.audit.report import CheckReport, CheckRequest
from composer_masking.audit.yamls.models import loading_whole_models
from composer_masking.audit.yamls.reading import (
    TRAIN_LOADER,
    loaders_in,
    remote_place,
    require_local,
)
from composer_masking.config import DEFAULT_SEED
from composer_masking.data.usage import require_usable
from composer_masking.errors import MaskingError, describe_error, errors_from
from composer_masking.hosts.composer.algorithms import collect_options
from composer_masking.hosts.composer.check.checker import ComposerChecker, read_declarations
from composer_masking.hosts.composer.check.replay import fsdp_on_cpu
from composer_masking.hosts.composer.drivers import driver_for
from composer_masking.hosts.composer.foundry import loading
from composer_masking.hosts.composer.foundry.validation import (
    build_algorithms,
    validate,
    validate_schedule,
)
from composer_masking.plan.dataset_info import dataset_info_of


def build_and_check(request: CheckRequest, config: dict[str, Any], scratch: Path) -> CheckReport:
    on_gpu = not request.shrink and torch.cuda.device_count() >= request.world_size
    if request.world_size > 1:
        dist.initialize_dist("gpu" if on_gpu else "cpu", timeout=config.get("dist_timeout", 600))
    config = validate(config, "check")
    if not request.read_remote:
        require_local(config[TRAIN_LOADER])
    tokenizer = loading.build_tokenizer(config)
    changes = adapting.adapt(config, tokenizer, request, on_gpu=on_gpu)
    algorithms = build_algorithms(config)
    reproducibility.seed_all(config.get("seed", DEFAULT_SEED))
    specs = _build_loaders(request, config, tokenizer, scratch, changes)
    batches = _read_batches(specs[TRAIN_LOADER], request)
    fixed = _fix_batches(specs[TRAIN_LOADER], batches, request)
    model = _build_model(config, None if request.shrink else tokenizer, changes)
    _require_trainable(config, model, algorithms, specs)

    options = {key: config.get(key) for key in ("precision", "compile_config")}
    if config.get("load_path"):
        # Composer is strict about the weights only where it loads nothing else.
        is_strict = config.get("load_weights_only") and config.get(
            "load_strict_model_weights", True
        )
        options |= {key: config.get(key) for key in ("load_path", "load_ignore_keys")}
        options |= {"load_weights_only": True, "load_strict_model_weights": bool(is_strict)}
    sharding = config.get("fsdp_config")
    options["parallelism_config"] = None if sharding is None else {"fsdp": sharding}
    with fsdp_on_cpu() if sharding is not None and not on_gpu else nullcontext():
        checker = ComposerChecker(
            model,
            algorithms,
            fixed,
            read_declarations(algorithms, shift_labels=request.shift_labels),
            device="gpu" if on_gpu else "cpu",
            accumulate_train_batch_on_tokens=config.get("accumulate_train_batch_on_tokens", True),
            **options,
        )
        with closing(checker.replayer), closing(batches), changes.blaming_the_shrinking():
            report = checker.check(
                list(fixed.dataloader),
                changes.microbatch_sizes(request, config),
                with_weights=request.with_weights,
                further_batches=batches,
            )
    changes.add_to(report)
    if skipped := [name for name in config.get("callbacks") or {} if name != "token_count_monitor"]:
        report.notes.append(f"callbacks were not run: {', '.join(skipped)}")
    return report


def _build_loaders(
    request: CheckRequest,
    config: dict[str, Any],
    tokenizer: Any,
    scratch: Path,
    changes: adapting.Changes,
) -> dict[str, DataSpec]:
    specs = {}
    for where, loader in loaders_in(config).items():
        if remote_place(loader) and not request.read_remote:
            changes.not_covered.append(f"the data of {where}, which needs --read-remote-data")
            continue
        size = changes.rows if where == TRAIN_LOADER else config["device_eval_batch_size"]
        specs[where] = loading.build_loader(
            where, loader, tokenizer, size, scratch, config.get("seed", DEFAULT_SEED)
        )
        if where != TRAIN_LOADER:
            with errors_from(where):
                next(iter(specs[where].dataloader), None)
    return specs


def _read_batches(spec: DataSpec, request: CheckRequest) -> Generator[Any, None, None]:
    with errors_from(TRAIN_LOADER):
        for batch in map(spec.batch_transforms, spec.dataloader):
            yield shrinking.fold_tokens(batch) if request.shrink else batch


def _fix_batches(spec: DataSpec, source: Iterator[Any], request: CheckRequest) -> DataSpec:
    fixed = copy.copy(spec)
    fixed.dataloader = first_batches(source, dataset_info_of(spec.dataloader), request)
    return fixed


def _build_model(config: dict[str, Any], tokenizer: Any, changes: adapting.Changes) -> Any:
    options = copy.deepcopy(config["model"])
    name, dtype = options.pop("name"), options.pop("master_weights_dtype", None)
    reproducibility.seed_all(config.get("seed", DEFAULT_SEED))
    try:
        with loading_whole_models(config):
            model = build_composer_model(name, options, tokenizer, master_weights_dtype=dtype)
        if changes.shrunk_type is not None:
            shrinking.prepare(model, model)
        return model
    except Exception as error:
        if changes.shrunk_type is not None:
            raise shrinking.cannot_shrink(changes.shrunk_type, error) from error
        source = options.get("pretrained_model_name_or_path")
        what = (
            f"{source!r}, which is model.pretrained_model_name_or_path" if source else "the model"
        )
        raise MaskingError(f"cannot build {what}: {describe_error(error)}") from error


def _require_trainable(
    config: dict[str, Any], model: Any, algorithms: list[Any], specs: dict[str, DataSpec]
) -> None:
    arguments = copy.deepcopy(config["optimizer"])
    with errors_from("optimizer"):
        build_optimizer(model, arguments.pop("name"), arguments)  # It also applies disable_grad.
    validate_schedule(config, model, specs[TRAIN_LOADER].dataloader)
    options, has_decoder = collect_options(algorithms), driver_for(model).has_decoder
    trained = dataset_info_of(specs[TRAIN_LOADER].dataloader)
    for where, spec in specs.items():
        if (dataset_info := dataset_info_of(spec.dataloader)) is not None:
            require_usable(dataset_info, options, has_decoder, trained, where == TRAIN_LOADER)
