"""Keep empty means out of the log, and give each group of a metric its own key."""

from collections.abc import Mapping

from composer import Logger, State
from torch import Tensor

from composer_masking.metrics import GroupedMean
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
                groups = {f"{name}/{group}": mean for group, mean in value.items()}
                logger.log_metrics({f"metrics/{label}/{key}": mean for key, mean in groups.items()})
                (state.train_metric_values if is_train else state.eval_metric_values).update(groups)
            elif not (had_no_targets and isinstance(value, Tensor) and value.isnan().any()):
                kept[name] = metric
        return kept

    link.filter_metrics(log_groups_and_keep_the_rest)
