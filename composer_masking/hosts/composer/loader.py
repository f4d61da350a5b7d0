"""``masked_finetuning`` as a DataSpec, and the check that a run can use its batches.

Composer tells a loader nothing about its run, so the check runs when a Trainer transforms a batch.
"""

import inspect
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import Any

from composer import DataSpec, State
from composer.metrics import LanguageCrossEntropy
from composer.utils import dist

from composer_masking.config import DEFAULT_SEED, IGNORE_INDEX, LoaderOptions
from composer_masking.counting import get_token_counts
from composer_masking.errors import (
    MaskingError,
    counted,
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
    DatasetInfo,
    RowKind,
    dataset_info_of,
)
from composer_masking.plan.rows import take_rows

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
    # Imported late, as llm-foundry loads this module whenever it looks up any loader.
    from composer_masking.data.loader import build_loader

    # llm-foundry passes on the loader's own values alone.
    path, seed = _foundrys("train_from_yaml", "yaml_path"), _foundrys("train", "seed")
    with beside(path and Path(path)):
        loader: Any = build_loader(
            tokenizer,
            device_batch_size,
            LoaderOptions(*args, **kwargs),
            rank=dist.get_global_rank(),
            world_size=dist.get_world_size(),
            seed=_run_seed.get() if seed is None else seed,
        )
    has_decoder = loader.dataset_info.has_decoder
    return DataSpec(
        loader,
        batch_transforms=LoaderValidator(loader.dataset_info),
        get_num_samples_in_batch=_count_rows,
        get_num_tokens_in_batch=partial(get_token_counts, is_encoder_decoder=has_decoder),
    )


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


def _count_rows(batch: Mapping[str, Any]) -> int:
    return int(batch[NUM_SAMPLES].sum())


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
                raise MaskingError(
                    f"{where} has {kind.value}, but {objective.needs}", objective.otherwise
                )
        elif objective is None and kind != RowKind.ANSWERS:
            raise MaskingError(
                f"{where} has {kind.value}, which a plain fine-tune cannot use",
                "give it a response and no label, or add this under algorithms:\n  "
                f"{_LINES_TO_ADD[kind]}",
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
                f"{dataset_info.max_lost:g}",
                f"set max_seq_len to {max(counts) + further} to keep them all, or raise max_lost",
            )


def require_disjoint(trained: DatasetInfo | None, other: DatasetInfo) -> None:
    """Refuse a held-out loader that may read rows of the train loader."""
    ours, theirs = other.holdout, (trained or other).holdout
    if ours.is_read and (ours.seed != theirs.seed or ours.fraction > theirs.fraction):
        raise MaskingError(
            "a loader with holdout has another validation_fraction or shuffle_seed than the train "
            "loader, so it would score rows that are trained",
            "give both the same",
        )


def require_same_format(dataset_info: DatasetInfo, has_decoder: bool | None) -> None:
    if has_decoder is not None and has_decoder != dataset_info.has_decoder:
        raise MaskingError(
            f"the model is {'an' if has_decoder else 'not an'} encoder-decoder",
            f"set decoder_only_format: {str(not has_decoder).lower()} in the loader's dataset",
        )


def _needs_weighting(where: str) -> MaskingError:
    return MaskingError(
        f"{where} has a weight, and nothing in this run would apply it",
        "add this under algorithms:\n  loss_token_weighting: {}",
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
