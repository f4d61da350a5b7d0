"""See that a run can use the loader's batches, and have it log the loss of each source.

Composer tells a loader nothing about its run, so this acts when a Trainer transforms a batch.
"""

import warnings
from typing import Any

from composer import State

from composer_masking.adapters.base import stock_owner
from composer_masking.adapters.choice import adapter_for
from composer_masking.errors import MaskingError
from composer_masking.masks import IGNORE_INDEX
from composer_masking.metrics import LossPerSource
from composer_masking.plan.contents import NUM_SAMPLES, Contents, Kind
from composer_masking.plan.rows import take_rows
from composer_masking.trainer.link import TrainerLink, running_trainer
from composer_masking.trainer.metric_logging import log_groups_by_name
from composer_masking.trainer.options import StepOptions
from composer_masking.trainer.ranks import gather

_LINES_TO_ADD = {
    Kind.PAIRS: "preference_tuning: {objective: dpo}",
    Kind.LABELLED: "preference_tuning: {objective: kto}",
    Kind.PROMPTS: "policy_optimization: {objective: grpo, reward: module:function}",
}


class Welcome:
    def __init__(self, contents: Contents) -> None:
        self._contents = contents
        self._welcomed: set[tuple[int, str | None]] = set()

    def __call__(self, batch: Any) -> Any:
        if (trainer := running_trainer()) is None:
            return batch
        state, contents = trainer.state, self._contents
        link, is_training = TrainerLink.of(state), state.dataloader is state.train_dataloader
        # Trainer.eval() may have new metrics each time.
        _add_loss_per_source(state, link.model, contents, is_training)
        if (id(state), state.dataloader_label) not in self._welcomed:
            require_usable(contents, link.options, is_training=is_training)
            require_same_shape(contents, adapter_for(link.model).has_decoder)
            if link.options is None:
                log_groups_by_name(state, trainer.logger, hide_empty_steps=False)
            self._welcomed.add((id(state), state.dataloader_label))
        if is_training and link.options is None:
            mask = batch["loss_mask"]  # A stream may not have been read ahead.
            if ((mask != 0) & (mask != 1)).any():
                raise _needs_weighting("a batch")
        is_cut_by_composer = link.options is None or not is_training
        if is_cut_by_composer and (state.fsdp_enabled or state.auto_microbatching):
            return _as_long_as_the_others(batch, state)
        return batch


def require_usable(contents: Contents, options: StepOptions | None, *, is_training: bool) -> None:
    """``options`` is None if none of the library's algorithms is in the run."""
    objective = None if options is None else options.policy_objective
    for kind, where in contents.kinds.items():
        if objective is not None and kind not in objective.kinds:
            if is_training or kind != Kind.ANSWERS:
                raise MaskingError(f"{where} has {kind.value}, but {objective.needs}")
        elif objective is None and kind != Kind.ANSWERS:
            raise MaskingError(
                f"{where} has {kind.value}, which a plain fine-tune cannot use; give it a response "
                f"and no label, or add this under algorithms:\n  {_LINES_TO_ADD[kind]}"
            )
    if is_training and options is None and contents.first_weight:
        raise _needs_weighting(contents.first_weight)
    is_per_sequence = options is not None and options.weighting.reduction == "sequence_mean"
    if is_training and is_per_sequence and contents.first_row_weight:
        warnings.warn(
            f"the weight of {contents.first_row_weight} has no effect, as sequence_mean gives "
            "every example the same weight; use token_mean or sequence_sum",
            stacklevel=2,
        )


def require_same_shape(contents: Contents, has_decoder: bool | None) -> None:
    if has_decoder is not None and has_decoder != contents.has_decoder:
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
    """Ranks that run different numbers of microbatches would hang, so add examples of no weight."""
    count = len(batch["labels"])
    missing = int(max(each for (each,) in gather(state, [count]))) - count
    if not missing:
        return batch
    batch = take_rows(batch, [*[0] * missing, *range(count)], count)
    batch["labels"][:missing] = IGNORE_INDEX
    for key in {"loss_mask", "row_weight", NUM_SAMPLES} & batch.keys():
        batch[key][:missing] = 0
    return batch


def _add_loss_per_source(state: State, model: Any, contents: Contents, is_training: bool) -> None:
    metrics = state.train_metrics if is_training else state.eval_metrics.get(state.dataloader_label)
    # A run without metrics may be saving the memory that they take.
    if not (contents.source_names and metrics and getattr(model, "use_logits", False)):
        return
    is_stock = all(stock_owner(type(model), name) for name in ("update_metric", "eval_forward"))
    if is_stock and not any(isinstance(each, LossPerSource) for each in metrics.values()):
        metrics[LossPerSource.__name__] = state.device.module_to_device(LossPerSource())
