"""Refuse a loader whose rows the run cannot use, or would use in another way than was meant."""

from composer_masking.config import StepOptions
from composer_masking.errors import MaskingError, counted, warn
from composer_masking.objectives.base import Objective
from composer_masking.objectives.on_policy import OnPolicy
from composer_masking.objectives.preferences import Preferences
from composer_masking.plan.dataset_info import DatasetInfo, RowKind

_LINES_TO_ADD = {
    RowKind.PAIRS: "preference_tuning: {objective: dpo}",
    RowKind.LABELLED: "preference_tuning: {objective: kto}",
    RowKind.PROMPTS: "policy_optimization: {objective: grpo, reward: module:function}",
}


def require_compatible(options: StepOptions) -> None:
    """Refuse algorithms that cannot share a run."""
    objective, reduction = options.objective, options.weighting.reduction
    if objective is not None and options.distillation is not None:
        raise MaskingError(f"distillation cannot be added to {objective.name}", "keep one of them")
    if isinstance(objective, Preferences) and reduction != "token_mean":
        raise MaskingError(f"{objective.name} is always a mean over rows", "leave reduction out")


def require_usable(
    dataset_info: DatasetInfo,
    options: StepOptions | None,
    has_decoder: bool | None,
    trained: DatasetInfo | None,
    is_training: bool,
) -> None:
    """Refuse a loader that does not suit a run with these ``options``, or without our algorithms.

    ``has_decoder`` is of the model, if known. ``trained`` is of the train loader, if that is ours.
    """
    objective = options.objective if options else None
    holdout, of_training = dataset_info.holdout, (trained or dataset_info).holdout
    if holdout.fraction and holdout.is_read and is_training:
        warn("the train loader reads only the held-out rows", "move holdout to the eval_loader")
    if holdout.fraction and not (holdout.is_read or is_training):
        warn(
            "an eval_loader reads the rows that are trained, and not those that are held out",
            "give it holdout: true",
        )
    _require_kinds(dataset_info, objective, is_training)
    if isinstance(objective, OnPolicy):
        _require_room(dataset_info, objective.options.max_new_tokens)
    if is_training and options is None and dataset_info.first_weight:
        raise needs_weighting(dataset_info.first_weight)
    is_per_sequence = options is not None and options.weighting.reduction == "sequence_mean"
    if is_training and is_per_sequence and dataset_info.first_row_weight:
        warn(
            f"the weight of {dataset_info.first_row_weight} has no effect, as sequence_mean gives "
            "every example the same weight",
            "use token_mean or sequence_sum",
        )
    if has_decoder is not None and has_decoder != dataset_info.has_decoder:
        raise MaskingError(
            f"the model is {'an' if has_decoder else 'not an'} encoder-decoder",
            f"set decoder_only_format: {str(not has_decoder).lower()} in the loader's dataset",
        )
    is_another_split = holdout.seed != of_training.seed or holdout.fraction > of_training.fraction
    if holdout.is_read and is_another_split:
        raise MaskingError(
            "a loader with holdout has another validation_fraction or shuffle_seed than the train "
            "loader, so it would score rows that are trained",
            "give both the same",
        )


def needs_weighting(where: str) -> MaskingError:
    return MaskingError(
        f"{where} has a weight, and nothing in this run would apply it",
        "add this under algorithms:\n  loss_token_weighting: {}",
    )


def _require_kinds(
    dataset_info: DatasetInfo, objective: Objective | None, is_training: bool
) -> None:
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
