"""Change a config so that it can be checked here, and say what that leaves out."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from composer_masking.audit.check import shrinking
from composer_masking.audit.report import SHRUNK_VOCABULARY, CheckReport, CheckRequest
from composer_masking.audit.yamls.devices import replace_gpu_settings, uses_megablocks
from composer_masking.audit.yamls.models import tokenizer_beside
from composer_masking.audit.yamls.reading import TRAIN_LOADER, loaders_in, models_in
from composer_masking.errors import MaskingError
from composer_masking.models.vocabulary import compare_vocabularies

SHRUNK_SEQ_LEN = 1024
SHRUNK_ROWS = 8

# These describe the real run's cluster, or its checkpoints.
_NOT_FOR_THESE_RANKS = (
    "data_parallel_shard_degree data_parallel_replicate_degree process_group load_planner "
    "save_planner load_monolith_rank0_only state_dict_type"
).split()


@dataclass
class Changes:
    """What was changed in a config to check it here, and what that leaves unchecked."""

    replaced: list[str] = field(default_factory=list)
    not_covered: list[str] = field(default_factory=list)
    cut_dependent: list[str] = field(default_factory=list)
    shrunk_type: str | None = None
    #: The rows of a step on each rank.
    rows: int = 0

    def microbatch_sizes(self, request: CheckRequest, config: dict[str, Any]) -> list[int]:
        configured = config["device_train_microbatch_size"]
        sizes = {*(request.microbatch_sizes or (1, 2, self.rows if request.shrink else 1))}
        sizes |= set() if configured == "auto" else {int(configured)}
        return sorted({min(size, self.rows) for size in sizes})

    def add_to(self, report: CheckReport) -> None:
        report.replaced = self.replaced
        report.cut_dependent += self.cut_dependent
        report.not_covered += self.not_covered

    @contextmanager
    def blaming_the_shrinking(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self.shrunk_type is None:
                raise
            raise shrinking.cannot_shrink(self.shrunk_type, error) from error


def adapt(
    config: dict[str, Any], tokenizer: Any, request: CheckRequest, *, on_gpu: bool
) -> Changes:
    """Change ``config`` in place."""
    changes = Changes()
    shrink, world_size, keeps_compile = request.shrink, request.world_size, request.keeps_compile
    sampling = (config.get("algorithms") or {}).get("policy_optimization") or {}
    sampling.pop("completions_file", None)  # A replay's samples are not the run's.
    is_the_reference = _has_default_reference(config)
    loads = is_the_reference and not shrink and _can_load(config, world_size)
    weights = "the weights of load_path" + ", which are the reference" * is_the_reference
    left_out = {
        "tp_config": "tensor parallelism",
        **({} if loads else {"load_path": weights}),
        **({} if keeps_compile else {"compile_config": "torch.compile, which --compile keeps"}),
        **({"fsdp_config": "FSDP, which needs --world-size 2"} if world_size == 1 else {}),
    }
    for key, what in left_out.items():
        if config.pop(key, None) is not None:
            changes.replaced.append(f"{key}: left out")
            changes.not_covered.append(what)
    if (sharding := config.get("fsdp_config")) is not None:
        changes.replaced += _adapt_sharding(sharding, on_gpu)
        if loads and Path(config["load_path"]).is_dir():
            sharding["state_dict_type"] = "sharded"

    precision = str(config.get("precision", "amp_bf16")).lower()
    # fp16 needs a loss scale that takes many steps to settle, and fp8 a history of its own.
    config["precision"] = "amp_bf16" if on_gpu and precision != "fp32" else "fp32"
    if config["precision"] != precision:
        changes.replaced.append(f"precision: {precision} -> {config['precision']}")
        changes.not_covered.append(f"the precision {precision}")

    models = dict(models_in(config))
    # Flash attention and its kin run only in half precision.
    has_kernels, vocabularies = config["precision"] != "fp32", []
    if uses_megablocks(config["model"]) and not has_kernels:
        changes.cut_dependent.append(
            "MegaBlocks' lbl, a statistic of each microbatch, which its stand-in does not have"
        )
    for where, model in models.items():
        changes.replaced += [
            f"{where}.{change}" for change in replace_gpu_settings(model, has_kernels)
        ]
        if shrink:
            model_type, vocabulary = shrinking.shrink(model, where)
            changes.shrunk_type = changes.shrunk_type or model_type
            vocabularies.append(vocabulary)
            changes.replaced.append(
                f"{where}: 2 layers, 2 heads, {SHRUNK_VOCABULARY} tokens, random weights"
            )
    if len(vocabularies) == 2:
        where, frozen = list(models.items())[1]
        their_tokenizer = tokenizer_beside(frozen.get("pretrained_model_name_or_path"))
        compare_vocabularies(vocabularies, [tokenizer, their_tokenizer], where.rpartition(".")[2])
    changes.not_covered += ["the real model's size and weights"] if shrink else []
    if shrink and not any("max_seq_len=" in override for override in request.overrides):
        changes.replaced += _shorten(config, tokenizer)
    changes.rows = _rows_per_rank(request, config, changes)
    changes.not_covered += _left_to_the_real_run(request, config)
    return changes


def _shorten(config: dict[str, Any], tokenizer: Any) -> list[str]:
    """Cap the loader's width, as attention on a CPU grows with its square."""
    dataset = config[TRAIN_LOADER].get("dataset") or {}
    width = dataset.get("max_seq_len") or 0
    if width <= SHRUNK_SEQ_LEN:
        return []
    dataset["max_seq_len"] = tokenizer.model_max_length = SHRUNK_SEQ_LEN
    if config[TRAIN_LOADER]["name"] == "masked_finetuning":
        dataset["max_lost"] = 1  # It is meant for the config's own length.
    return [f"max_seq_len: {width} -> {SHRUNK_SEQ_LEN}; give it as an override to choose another"]


def _has_default_reference(config: dict[str, Any]) -> bool:
    listed = config.get("algorithms") or {}
    tuning_algorithms = listed.keys() & {"preference_tuning", "policy_optimization"}
    return any((listed[name] or {}).get("reference") is None for name in tuning_algorithms)


def _can_load(config: dict[str, Any], world_size: int) -> bool:
    # Only a local checkpoint is read, and a sharded one only under FSDP.
    path = Path(str(config.get("load_path") or "").replace("{rank}", "0"))
    is_sharded = world_size > 1 and config.get("fsdp_config") is not None
    return bool(config.get("load_path")) and (path.is_file() or (is_sharded and path.is_dir()))


def _adapt_sharding(sharding: dict[str, Any], on_gpu: bool) -> list[str]:
    changes = [
        f"fsdp_config.{key}: left out"
        for key in _NOT_FOR_THESE_RANKS
        if sharding.pop(key, None) is not None
    ]
    # The gradient can be read only by the parameters' own names.
    needed: dict[str, Any] = {"use_orig_params": True}
    if not on_gpu:
        needed.update(mixed_precision="FULL", cpu_offload=False, activation_cpu_offload=False)
    for key, value in needed.items():
        if sharding.get(key, value) != value:
            changes.append(f"fsdp_config.{key}: {sharding[key]} -> {value}")
    sharding.update(
        {key: needed[key] for key in needed if key in sharding or key == "mixed_precision"}
    )
    return changes


def _rows_per_rank(request: CheckRequest, config: dict[str, Any], changes: Changes) -> int:
    rows, ranks = config["global_train_batch_size"], request.world_size
    if request.rows or (request.shrink and rows > SHRUNK_ROWS):
        rows = request.rows or ranks * max(2, SHRUNK_ROWS // ranks)
        changes.replaced.append(
            f"global_train_batch_size: {config['global_train_batch_size']} -> {rows}"
        )
    if rows % ranks:
        raise MaskingError(f"{rows} rows do not divide over {ranks} ranks", "set --rows")
    return rows // ranks


def _left_to_the_real_run(request: CheckRequest, config: dict[str, Any]) -> list[str]:
    applies = {
        "more than one rank, which --world-size adds": request.world_size == 1,
        "the microbatch size that `auto` will find": config["device_train_microbatch_size"]
        == "auto",
        "callbacks, loggers and checkpoints": True,
        "the metrics of evaluation": len(loaders_in(config)) > 1,
        "the in-context tasks": bool(config.get("icl_tasks")),
    }
    return [what for what, is_left_out in applies.items() if is_left_out]
