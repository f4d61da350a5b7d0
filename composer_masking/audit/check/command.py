"""`composer-masking check`: build what a YAML describes, and hand it to the engine."""

import copy
import itertools
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from composer_masking.audit.check.ranks import run_on_ranks
from composer_masking.audit.check.report import CheckReport
from composer_masking.audit.foundry.config import build_algorithms, read_config, validate
from composer_masking.audit.foundry.quiet import quietly
from composer_masking.errors import MaskingError


@dataclass(frozen=True)
class CheckRequest:
    path: Path
    overrides: list[str]
    steps: int = 2
    rows: int | None = None
    microbatch_sizes: tuple[int, ...] = ()
    world_size: int = 1
    shrink: bool = False
    shift_labels: bool | None = None
    read_remote: bool = False
    with_weights: bool = False


def run_check(request: CheckRequest) -> CheckReport:
    config = read_config(request.path, request.overrides)
    with tempfile.TemporaryDirectory() as scratch:
        if request.world_size == 1:
            return _check_on_this_rank(request, config, Path(scratch))
        return run_on_ranks(request.world_size, _check_on_this_rank, request, config, Path(scratch))


def _check_on_this_rank(
    request: CheckRequest, config: dict[str, Any], scratch: Path
) -> CheckReport:
    with quietly() as caught:
        validate(config)
        report = _build_and_check(request, config, scratch)
    messages = dict.fromkeys(str(warning.message) for warning in caught)
    report.notes += [message for message in messages if message.startswith("skip_masked_tokens")]
    return report


def _build_and_check(request: CheckRequest, config: dict[str, Any], scratch: Path) -> CheckReport:
    # Imported late: with several ranks, the parent process needs none of the stack.
    import torch
    from composer.utils import dist, reproducibility
    from llmfoundry.utils.builders import build_composer_model, build_optimizer

    from composer_masking.audit.check import adapting
    from composer_masking.audit.check.engine import Checker, read_declarations
    from composer_masking.audit.foundry.loading import build_loader, build_tokenizer

    on_gpu = not request.shrink and torch.cuda.device_count() >= request.world_size
    device = "gpu" if on_gpu else "cpu"
    if request.world_size > 1:
        dist.initialize_dist(device, timeout=config.get("dist_timeout", 600))
    replaced = adapting.adapt(config, on_gpu=on_gpu, shrink=request.shrink)
    if request.shrink and not any("max_seq_len=" in each for each in request.overrides):
        replaced += adapting.shorten(config)
    rows = config["global_train_batch_size"]
    if request.rows or (request.shrink and rows > adapting.SHRUNK_ROWS):
        rows = request.rows or request.world_size * max(
            2, adapting.SHRUNK_ROWS // request.world_size
        )
        replaced.append(f"global_train_batch_size: {config['global_train_batch_size']} -> {rows}")
    if rows % request.world_size:
        raise MaskingError(f"{rows} rows do not divide over {request.world_size} ranks; set --rows")
    device_rows = rows // request.world_size

    algorithms = build_algorithms(config)
    reproducibility.seed_all(config.get("seed", 17))
    tokenizer = build_tokenizer(config)
    data_spec = build_loader(
        config, tokenizer, device_rows, scratch, read_remote=request.read_remote
    )
    batches = [
        data_spec.batch_transforms(batch)
        for batch in itertools.islice(data_spec.dataloader, request.steps)
    ]
    batches = batches[: min(dist.all_gather_object(len(batches)))]
    if not batches:
        raise MaskingError("the train loader gave no batch; give it more data, or set --rows")
    if request.shrink:
        batches = [adapting.fold_tokens(batch) for batch in batches]

    model_config = copy.deepcopy(config["model"])
    name, dtype = model_config.pop("name"), model_config.pop("master_weights_dtype", None)
    reproducibility.seed_all(config.get("seed", 17))
    model = build_composer_model(
        name, model_config, None if request.shrink else tokenizer, master_weights_dtype=dtype
    )
    if frozen := (config.get("optimizer") or {}).get("disable_grad"):
        build_optimizer(model, "decoupled_sgdw", {"lr": 0.0, "disable_grad": frozen})

    configured = config.get("device_train_microbatch_size", "auto")
    sizes = {1, 2, device_rows if request.shrink else 1, 2 if configured == "auto" else configured}
    checker = Checker(
        model,
        algorithms,
        data_spec,
        read_declarations(algorithms, shift_labels=request.shift_labels),
        device=device,
        precision=config["precision"],
        accumulate_train_batch_on_tokens=config.get("accumulate_train_batch_on_tokens", True),
    )
    try:
        report = checker.check(
            batches,
            sorted({min(size, device_rows) for size in request.microbatch_sizes or sizes}),
            with_weights=request.with_weights,
        )
    finally:
        checker.replayer.close()
    report.replaced = replaced
    skipped = [name for name in config.get("callbacks") or {} if name != "token_count_monitor"]
    if skipped:
        report.notes.append(f"callbacks were not run: {', '.join(skipped)}")
    return report
