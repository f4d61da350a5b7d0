"""The loader ``masked_finetuning``, and the check that a run can use its batches.

Composer tells a loader nothing about its run, so the check runs when a Trainer transforms a batch.
"""

import inspect
import math
import traceback
import warnings
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from composer import DataSpec, State
from composer.metrics import LanguageCrossEntropy
from composer.utils import dist
from torch.utils.data import DataLoader

from composer_masking.config import IGNORE_INDEX, LoaderOptions
from composer_masking.counting import get_token_counts
from composer_masking.data.collating import Collator
from composer_masking.data.settings import Settings, read_settings
from composer_masking.data.summary import Summary
from composer_masking.errors import (
    MaskingError,
    counted,
    require_count,
    yaml_key,
)
from composer_masking.hosts.composer.adapters import adapter_for, stock_owner
from composer_masking.hosts.composer.fit import StepOptions
from composer_masking.hosts.composer.host import ranks_of
from composer_masking.hosts.composer.link import TrainerLink, running_trainer
from composer_masking.hosts.composer.outputs import log_groups_by_name
from composer_masking.lookup import beside
from composer_masking.metrics import LossPerSource
from composer_masking.objectives.on_policy import OnPolicy
from composer_masking.plan.dataset_info import (
    NUM_SAMPLES,
    UNNAMED,
    DatasetInfo,
    Holdout,
    RowKind,
    dataset_info_of,
)
from composer_masking.plan.rows import take_rows

DEFAULT_SEED = 17  # llm-foundry's.
_run_seed = ContextVar("run_seed", default=DEFAULT_SEED)
_LINES_TO_ADD = {
    RowKind.PAIRS: "preference_tuning: {objective: dpo}",
    RowKind.LABELLED: "preference_tuning: {objective: kto}",
    RowKind.PROMPTS: "policy_optimization: {objective: grpo, reward: module:function}",
}


def _taking_loader_options(build: Callable[..., DataSpec]) -> Callable[..., DataSpec]:
    """Give a function the fields of LoaderOptions as its last parameters."""
    own = list(inspect.signature(build).parameters.values())[:2]
    added = inspect.signature(LoaderOptions).parameters.values()
    build.__signature__ = inspect.Signature([*own, *added])  # type: ignore[attr-defined]
    return yaml_key("masked_finetuning")(build)


@_taking_loader_options
def build_masked_finetuning_loader(
    tokenizer: Any, device_batch_size: int, *args: Any, **kwargs: Any
) -> DataSpec:
    """Build the loader from the arguments of llm-foundry's ``finetuning``. All ranks must call.

    Its batches have ``input_ids``, ``attention_mask``, ``labels``, ``loss_mask``, ``source_id``
    and ``where``.
    """
    # llm-foundry passes on the loader's own values alone.
    path, seed = _foundrys("train_from_yaml", "yaml_path"), _foundrys("train", "seed")
    with beside(path and Path(path)), with_run_seed(_run_seed.get() if seed is None else seed):
        return _build(tokenizer, device_batch_size, LoaderOptions(*args, **kwargs))


@contextmanager
def with_run_seed(seed: int) -> Iterator[None]:
    """Have the loaders that are built meanwhile order their rows as a run of this seed does."""
    token = _run_seed.set(seed)
    try:
        yield
    finally:
        _run_seed.reset(token)


def _foundrys(function: str, variable: str) -> Any:
    """Return a variable of one of llm-foundry's functions for training, if that is running."""
    for frame, _ in traceback.walk_stack(None):
        is_foundrys = frame.f_globals.get("__name__") == "llmfoundry.command_utils.train"
        if is_foundrys and frame.f_code.co_name == function:
            return frame.f_locals[variable]
    return None


def _build(tokenizer: Any, device_batch_size: int, options: LoaderOptions) -> DataSpec:
    settings, drop_last = read_settings(options.dataset, holdout=options.holdout), options.drop_last
    require_count("the device batch size", device_batch_size)
    if tokenizer is None:
        raise MaskingError("masked_finetuning needs a tokenizer; add one to the config")
    if dist.get_world_size() % settings.replication:
        raise MaskingError(
            f"replication is {settings.replication}, which does not divide "
            f"{counted(dist.get_world_size(), 'rank')}; change one of them"
        )
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token  # As `finetuning` does, so exports are alike.

    batch_size = int(device_batch_size * (settings.packing_ratio or 1))
    rows, sampler = _open(settings, tokenizer, batch_size, drop_last)
    summary = rows.summary
    for message in summary.warnings() if dist.get_global_rank() == 0 else ():
        warnings.warn(message, stacklevel=2)
    weights = _source_weights(settings, summary)
    dataset_info = _describe(settings, rows, tokenizer, weights)
    _require_rows(settings, rows)
    require_few_lost(dataset_info, settings)
    if not rows.tokenizers[0].chats.template.is_borrowed:
        tokenizer.chat_template = dataset_info.chat_template  # For later loaders too.
    if settings.packing_ratio is None:
        ratio = settings.reading.max_seq_len * summary.rows / summary.tokens
        batch_size = max(math.floor(device_batch_size * ratio), device_batch_size)
        rows.batch_size = batch_size  # `streaming` reads it at the start of each epoch.
    if drop_last and len(sampler or rows) < batch_size:
        raise MaskingError(
            f"each rank has {counted(len(sampler or rows), 'row')}, fewer than its batch of "
            f"{batch_size}, and drop_last would drop them all; set drop_last: false, or lower the "
            "batch size"
        )

    for_workers = {
        name: getattr(options, name)
        for name in ("prefetch_factor", "persistent_workers", "timeout")
    }
    loader: Any = DataLoader(
        rows,
        batch_size,
        sampler=sampler,
        collate_fn=Collator(dataset_info, weights),
        drop_last=drop_last,
        num_workers=options.num_workers,
        pin_memory=options.pin_memory and torch.cuda.is_available(),
        **(for_workers if options.num_workers else {}),
    )
    loader.dataset_info = dataset_info
    return DataSpec(
        loader,
        batch_transforms=LoaderValidator(dataset_info),
        get_num_samples_in_batch=_count_rows,
        get_num_tokens_in_batch=partial(
            get_token_counts, is_encoder_decoder=dataset_info.has_decoder
        ),
    )


def _open(settings: Settings, tokenizer: Any, batch_size: int, drop_last: bool) -> tuple[Any, Any]:
    # Imported late, as llm-foundry loads this module whenever it looks up any loader.
    from composer_masking.data.prepared import Mixture, OnceEach
    from composer_masking.data.streams import Streams

    seed = settings.shuffle_seed
    if seed is None and settings.reading.reading_version > 1 and _run_seed.get() != DEFAULT_SEED:
        # Not the run's seed itself: an epoch's is one more than the last one's.
        seed = zlib.crc32(str(_run_seed.get()).encode()) // 2
    if settings.is_streamed:
        return Streams(replace(settings, shuffle_seed=seed), tokenizer, batch_size), None
    rows = Mixture(settings, tokenizer)
    shards, shard = (
        number // settings.replication for number in (dist.get_world_size(), dist.get_global_rank())
    )
    return rows, OnceEach(rows, shards, shard, settings.shuffle, seed or 0, drop_last)


def _require_rows(settings: Settings, rows: Any) -> None:
    for source, summary in zip(settings.sources, rows.summaries, strict=True):
        if not source.is_switched_off:
            summary.require_targets(source, settings.reading)
    if settings.holdout and not rows.summary.held_out_rows:
        raise MaskingError(
            f"validation_fraction {settings.reading.validation_fraction:g} holds out none of the "
            f"{counted(rows.summary.useful_rows, 'row')}; raise it, choose another shuffle_seed, "
            "or leave the eval_loader out"
        )
    if not (rows.summary.rows and len(rows)):
        raise MaskingError("no row is left to train on; raise a source's repeat or choose")


def require_few_lost(dataset_info: DatasetInfo, settings: Settings) -> None:
    """Refuse a source that loses more of its targets than ``max_lost`` allows."""
    for targets in dataset_info.targets:
        if targets.lost_share > settings.max_lost:
            splitting = "" if settings.reading.too_long == "split" else " set too_long: split,"
            raise MaskingError(
                f"{targets.label} loses {targets.lost:,} of its {targets.kept + targets.lost:,} "
                f"targets ({targets.lost_share:.0%}) at max_seq_len {dataset_info.max_seq_len}, "
                f"and max_lost is {settings.max_lost:g}; set max_seq_len to "
                f"{targets.needed_length} to keep them all,{splitting} or raise max_lost"
            )


def _count_rows(batch: Mapping[str, Any]) -> int:
    return int(batch[NUM_SAMPLES].sum())


def _source_weights(settings: Settings, summary: Summary) -> dict[str, float]:
    if settings.sources[0].name is not None:
        return {str(source.name): source.weight for source in settings.sources}
    # A stream that was not checked may yet hold rows without a name.
    return dict.fromkeys([*summary.sources, *([UNNAMED] if settings.is_streamed else [])], 1.0)


def _describe(
    settings: Settings, rows: Any, tokenizer: Any, weights: Mapping[str, float]
) -> DatasetInfo:
    summary, reading, template = rows.summary, settings.reading, rows.tokenizers[0].chats.template
    has_template = not template.is_borrowed or "template_borrowed:" in summary.notes
    weighted = (f"the source {name!r}" for name, weight in weights.items() if weight not in (0, 1))
    first_row_weight = next(weighted, summary.weighted.get("row"))
    return DatasetInfo(
        kinds={RowKind(kind): where for kind, where in summary.kinds.items()},
        max_seq_len=reading.max_seq_len,
        has_decoder=not reading.decoder_only_format,
        pad_token=tokenizer.pad_token_id or 0,
        tokenizer=tokenizer,
        pad_to_multiple_of=settings.pad_to_multiple_of,
        source_names=tuple(weights) if any(summary.sources.values()) else (),
        first_weight=first_row_weight or summary.weighted.get("target"),
        first_row_weight=first_row_weight,
        columns=tuple(summary.columns),
        end_token=summary.end_token,
        chat_template=template.source if has_template else None,
        targets=tuple(
            part.targets_of(source)
            for source, part in zip(settings.sources, rows.summaries, strict=True)
            if not source.is_switched_off
        ),
        max_lost=settings.max_lost,
        holdout=Holdout(reading.validation_fraction, reading.validation_seed, settings.holdout),
        labels=_weigh_labels(settings, rows.summaries),
    )


def _weigh_labels(settings: Settings, summaries: list[Summary]) -> tuple[float, float]:
    desirable = undesirable = 0.0
    for source, part in zip(settings.sources, summaries, strict=True):
        options, rows = source.options, part.rows or 1
        amount = options.get("choose", options.get("proportion", options.get("repeat", 1) * rows))
        desirable += source.weight * amount / rows * part.desirable
        undesirable += source.weight * amount / rows * part.undesirable
    return desirable, undesirable


class LoaderValidator:
    """The loader's batch transform, which refuses a run that cannot use its batches."""

    def __init__(self, dataset_info: DatasetInfo) -> None:
        self._dataset_info = dataset_info
        self._validated: set[tuple[int, str | None]] = set()

    def __call__(self, batch: Any) -> Any:
        if (trainer := running_trainer()) is None:
            return batch
        state, dataset_info = trainer.state, self._dataset_info
        link, is_training = TrainerLink.of(state), state.dataloader is state.train_dataloader
        # Trainer.eval() may have new metrics each time.
        if dataset_info.holdout.is_read and not is_training:
            _add_loss(state)
        _add_loss_per_source(state, link.model, dataset_info, is_training)
        if (id(state), state.dataloader_label) not in self._validated:
            require_usable(dataset_info, link.options, is_training=is_training)
            require_same_format(dataset_info, adapter_for(link.model).has_decoder)
            require_disjoint(dataset_info_of(state.train_dataloader), dataset_info)
            if is_training and dataset_info.chat_template is not None:
                # Every export then has the template that was trained, a borrowed one too.
                dataset_info.tokenizer.chat_template = dataset_info.chat_template
            if link.options is None:
                log_groups_by_name(state, trainer.logger, hide_empty_steps=False)
            self._validated.add((id(state), state.dataloader_label))
        if is_training and link.options is None:
            mask = batch["loss_mask"]  # A stream may not have been read ahead.
            if ((mask != 0) & (mask != 1)).any():
                raise _needs_weighting("a batch")
        is_cut_by_composer = link.options is None or not is_training
        if is_cut_by_composer and (state.fsdp_enabled or state.auto_microbatching):
            return _as_long_as_the_others(batch, state)
        return batch


def require_usable(
    dataset_info: DatasetInfo, options: StepOptions | None, *, is_training: bool
) -> None:
    """Refuse rows that the run cannot train on. ``options`` is None without our algorithms."""
    objective, holdout = options.policy_objective if options else None, dataset_info.holdout
    if holdout.fraction and holdout.is_read == is_training:
        warnings.warn(
            "the train loader reads only the held-out rows; move holdout to the eval_loader"
            if is_training
            else "an eval_loader reads the rows that are trained, and not those that are held out; "
            "give it holdout: true",
            stacklevel=2,
        )
    for kind, where in dataset_info.kinds.items():
        if objective is not None and kind not in objective.kinds:
            if is_training or kind != RowKind.ANSWERS:
                raise MaskingError(f"{where} has {kind.value}, but {objective.needs}")
        elif objective is None and kind != RowKind.ANSWERS:
            raise MaskingError(
                f"{where} has {kind.value}, which a plain fine-tune cannot use; give it a response "
                f"and no label, or add this under algorithms:\n  {_LINES_TO_ADD[kind]}"
            )
    if isinstance(objective, OnPolicy):
        _require_room(dataset_info, objective.options.max_new_tokens)
    if is_training and options is None and dataset_info.first_weight:
        raise _needs_weighting(dataset_info.first_weight)
    is_per_sequence = options is not None and options.weighting.reduction == "sequence_mean"
    if is_training and is_per_sequence and dataset_info.first_row_weight:
        warnings.warn(
            f"the weight of {dataset_info.first_row_weight} has no effect, as sequence_mean gives "
            "every example the same weight; use token_mean or sequence_sum",
            stacklevel=2,
        )


def _require_room(dataset_info: DatasetInfo, max_new_tokens: int) -> None:
    """Refuse a source with more prompts than ``max_lost`` allows that nothing is sampled for."""
    # A causal prompt's length counts its first sampled token.
    further = 0 if dataset_info.has_decoder else max_new_tokens - 1
    for source in dataset_info.targets:
        counts, limit = source.prompt_lengths, dataset_info.max_seq_len
        lost = sum(count for length, count in counts.items() if length + further > limit)
        if lost > dataset_info.max_lost * (total := sum(counts.values())):
            raise MaskingError(
                f"{source.label} loses {lost:,} of its {counted(total, 'prompt')} at max_seq_len "
                f"{limit} with max_new_tokens {max_new_tokens}, and max_lost is "
                f"{dataset_info.max_lost:g}; set max_seq_len to {max(counts) + further} to keep "
                "them all, or raise max_lost"
            )


def require_disjoint(trained: DatasetInfo | None, other: DatasetInfo) -> None:
    """Refuse a held-out loader that may read rows of the train loader."""
    ours, theirs = other.holdout, (trained or other).holdout
    if ours.is_read and (ours.seed != theirs.seed or ours.fraction > theirs.fraction):
        raise MaskingError(
            "a loader with holdout has another validation_fraction or shuffle_seed than the train "
            "loader, so it would score rows that are trained; give both the same"
        )


def require_same_format(dataset_info: DatasetInfo, has_decoder: bool | None) -> None:
    if has_decoder is not None and has_decoder != dataset_info.has_decoder:
        raise MaskingError(
            f"the model is {'an' if has_decoder else 'not an'} encoder-decoder; set "
            f"decoder_only_format: {str(not has_decoder).lower()} in the loader's dataset"
        )


def _needs_weighting(where: str) -> MaskingError:
    return MaskingError(
        f"{where} has a weight, and nothing in this run would apply it; add this under "
        "algorithms:\n  loss_token_weighting: {}"
    )


def _as_long_as_the_others(batch: dict[str, Any], state: State) -> dict[str, Any]:
    # Ranks that run different numbers of microbatches would hang, so add examples of no weight.
    count = len(batch["labels"])
    missing = int(max(length for (length,) in ranks_of(state).gather([count]))) - count
    if not missing:
        return batch
    batch = take_rows(batch, [*[0] * missing, *range(count)], count)
    batch["labels"][:missing] = IGNORE_INDEX
    for key in {"loss_mask", "row_weight", NUM_SAMPLES} & batch.keys():
        batch[key][:missing] = 0
    return batch


def _add_loss(state: State) -> None:
    # llm-foundry's T5 has no metric for evaluation, and no key that would add one.
    metrics = state.eval_metrics[str(state.dataloader_label)]
    if not metrics:
        metrics["LanguageCrossEntropy"] = state.device.module_to_device(LanguageCrossEntropy())


def _add_loss_per_source(
    state: State, model: Any, dataset_info: DatasetInfo, is_training: bool
) -> None:
    metrics = state.train_metrics if is_training else state.eval_metrics.get(state.dataloader_label)
    # A run without metrics may be saving the memory that they take.
    if not (dataset_info.source_names and metrics and getattr(model, "use_logits", False)):
        return
    is_stock = all(stock_owner(type(model), name) for name in ("update_metric", "eval_forward"))
    if is_stock and not any(isinstance(metric, LossPerSource) for metric in metrics.values()):
        metrics[LossPerSource.__name__] = state.device.module_to_device(LossPerSource())
