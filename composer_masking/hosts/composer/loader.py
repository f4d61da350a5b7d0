"""``masked_finetuning`` as a DataSpec, and the check that a run can use its batches.

Composer tells a loader nothing about its run, so the check runs when a Trainer transforms a batch.
"""

import inspect
import traceback
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from composer import DataSpec, State
from composer.metrics import LanguageCrossEntropy
from composer.utils import dist

from composer_masking.config import DEFAULT_SEED, IGNORE_INDEX, LoaderOptions
from composer_masking.counting import get_token_counts
from composer_masking.data.usage import needs_weighting, require_usable
from composer_masking.hosts.composer.drivers import stock_owner
from composer_masking.hosts.composer.host import ranks_of
from composer_masking.hosts.composer.link import TrainerLink, running_trainer
from composer_masking.hosts.composer.outputs import log_groups_by_name
from composer_masking.lookup import beside
from composer_masking.metrics import LossPerSource
from composer_masking.plan.columns import take_rows
from composer_masking.plan.dataset_info import NUM_SAMPLES, DatasetInfo, dataset_info_of


def _taking_loader_options(build: Callable[..., DataSpec]) -> Callable[..., DataSpec]:
    """Give a function the fields of LoaderOptions as its last parameters."""
    leading = list(inspect.signature(build).parameters.values())[:2]
    added = inspect.signature(LoaderOptions).parameters.values()
    build.__signature__ = inspect.Signature([*leading, *added])  # type: ignore[attr-defined]
    return build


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
    with beside(path and Path(path)):
        options = LoaderOptions(*args, **kwargs)
        return build_spec(
            tokenizer, device_batch_size, options, DEFAULT_SEED if seed is None else seed
        )


def build_spec(tokenizer: Any, batch_size: int, options: LoaderOptions, seed: int) -> DataSpec:
    """Build this rank's loader, whose rows come in the order of a run with this seed."""
    # Imported late, as llm-foundry loads this module whenever it looks up any loader.
    from composer_masking.data.loader import build_loader

    rank, world_size = dist.get_global_rank(), dist.get_world_size()
    loader: Any = build_loader(
        tokenizer, batch_size, options, rank=rank, world_size=world_size, seed=seed
    )
    has_decoder = loader.dataset_info.has_decoder
    return DataSpec(
        loader,
        batch_transforms=LoaderValidator(loader.dataset_info),
        get_num_samples_in_batch=_count_rows,
        get_num_tokens_in_batch=partial(get_token_counts, is_encoder_decoder=has_decoder),
    )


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
            trained = dataset_info_of(state.train_dataloader)
            require_usable(
                dataset_info, link.options, link.driver.has_decoder, trained, is_training
            )
            if is_training and dataset_info.chat_template is not None:
                # Every export then has the template that was trained, a borrowed one too.
                dataset_info.tokenizer.chat_template = dataset_info.chat_template
            if link.options is None:
                log_groups_by_name(state, trainer.logger, hide_empty_steps=False)
            self._validated.add((id(state), state.dataloader_label))
        if is_training and link.options is None:
            mask = batch["loss_mask"]  # A stream may not have been read ahead.
            if ((mask != 0) & (mask != 1)).any():
                raise needs_weighting("a batch")
        is_cut_by_composer = link.options is None or not is_training
        if is_cut_by_composer and (state.fsdp_enabled or state.auto_microbatching):
            return _as_long_as_the_others(batch, state)
        return batch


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
