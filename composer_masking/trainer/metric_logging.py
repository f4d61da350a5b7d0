"""Keep empty means out of the log, and give each group of a metric its own key."""

from collections.abc import Mapping

from composer import Logger, State
from torch import Tensor

from composer_masking.metrics import GroupedMean, LossPerSource
from composer_masking.plan.contents import UNNAMED, contents_of
from composer_masking.trainer.link import Metrics, TrainerLink


def log_groups_by_name(state: State, logger: Logger, *, hide_empty_steps: bool) -> None:
    """With ``hide_empty_steps``, also leave out the 0 / 0 of a step that had no targets."""
    link = TrainerLink.of(state)

    def log_groups_and_keep_the_rest(label: str, metrics: Metrics) -> Metrics:
        is_train = label == "train"
        plan = link.plan if is_train and hide_empty_steps else None
        had_no_targets = plan is not None and not plan.global_counts.targets
        kept = {}
        for name, metric in metrics.items():
            value = metric.compute() if had_no_targets or isinstance(metric, GroupedMean) else None
            if isinstance(metric, GroupedMean) and isinstance(value, Mapping):
                names = _source_names(state, metric)
                groups = {f"{name}/{names.get(key, key)}": mean for key, mean in value.items()}
                logger.log_metrics({f"metrics/{label}/{key}": mean for key, mean in groups.items()})
                (state.train_metric_values if is_train else state.eval_metric_values).update(groups)
            elif not (had_no_targets and isinstance(value, Tensor) and value.isnan().any()):
                kept[name] = metric
        return kept

    link.filter_metrics(log_groups_and_keep_the_rest)


def _source_names(state: State, metric: GroupedMean) -> dict[str, str]:
    """A metric named in a YAML gets no arguments, and each loader has sources of its own."""
    contents = contents_of(state.dataloader)
    if contents is None or not (isinstance(metric, LossPerSource) and metric.key == "source_id"):
        return {}
    return {str(at): name for at, name in enumerate(contents.source_names or [UNNAMED])}
