"""YAML ``token_count_monitor``."""

import warnings
from typing import Any

from composer import Callback, Logger, State

from composer_masking.algorithms.base import step_algorithms
from composer_masking.batches import TargetKey, require_target_key
from composer_masking.errors import MaskingError, yaml_key
from composer_masking.masks import IGNORE_INDEX, MaskRule
from composer_masking.plan.contents import contents_of, dropped_weight_columns
from composer_masking.plan.plan import Plan
from composer_masking.plan.weighting import Weighting
from composer_masking.trainer.link import TrainerLink, require_supported_composer
from composer_masking.trainer.metric_logging import log_groups_by_name
from composer_masking.trainer.ranks import gather
from composer_masking.trainer.replicas import count_replicas
from composer_masking.trainer.resuming import allow_missing_state
from composer_masking.trainer.watching import Watcher

FORMAT_VERSION = 1


class TokenCountMonitor(Callback):
    """Log under ``tokens/`` what each step trained on. It changes nothing about the step.

    Args:
        shift_labels: Whether the model's loss shifts its labels. ``None`` asks the model.
        ignore_index: The label that marks a position as unscored.
        target_key: Where the labels are: by default ``labels`` in a mapping, and 1 in a tuple.

    These apply only when none of this library's algorithms is in the run: those set the rule.

    >>> TokenCountMonitor().state_dict()
    {'format_version': 1, 'total': 0, 'loss_generating': 0}
    """

    @yaml_key("token_count_monitor")
    def __init__(
        self,
        *,
        shift_labels: bool | None = None,
        ignore_index: int = IGNORE_INDEX,
        target_key: TargetKey = None,
    ) -> None:
        require_supported_composer()
        MaskRule(  # Checks the arguments now, and not at the first step.
            shift_labels=True if shift_labels is None else shift_labels, ignore_index=ignore_index
        )
        require_target_key(target_key)
        self._weighting = Weighting(
            shift_labels=shift_labels, ignore_index=ignore_index, target_key=target_key
        )
        self._cumulative = {"total": 0, "loss_generating": 0}

    def state_dict(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **self._cumulative}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state.get("format_version") != FORMAT_VERSION:
            raise MaskingError(
                f"the checkpoint's token counts have format version {state.get('format_version')}, "
                f"and this release reads {FORMAT_VERSION}; upgrade composer-masking"
            )
        self._cumulative = {key: int(state[key]) for key in self._cumulative}

    def before_load(self, state: State, logger: Logger) -> None:
        self._end_loading = allow_missing_state(state, type(self).__qualname__)

    def after_load(self, state: State, logger: Logger) -> None:
        self._end_loading()

    def fit_start(self, state: State, logger: Logger) -> None:
        for column in dropped_weight_columns(state.dataloader):
            warnings.warn(
                f"the train shards have a {column} column, which this loader drops; use the "
                "loader masked_finetuning, with loss_token_weighting under algorithms",
                stacklevel=2,
            )
        if not step_algorithms(state):
            link = TrainerLink.of(state)
            link.restore()
            link.direct_steps(Watcher(state, link, self._weighting).watch_step)
            log_groups_by_name(state, logger, hide_empty_steps=False)

    def eval_standalone_start(self, state: State, logger: Logger) -> None:
        if not step_algorithms(state):
            log_groups_by_name(state, logger, hide_empty_steps=False)

    def fit_end(self, state: State, logger: Logger) -> None:
        TrainerLink.of(state).restore()

    def batch_end(self, state: State, logger: Logger) -> None:
        # Only here, as SAM and an out-of-memory retry go through a step's other events again.
        plan = TrainerLink.of(state).plan
        if plan is None:
            return
        replicas, counts = count_replicas(state, plan), plan.global_counts
        summed = {
            "step/total": counts.tokens,
            "step/loss_generating": counts.targets,
            "step/padding": counts.padding,
            "step/body_positions": plan.body_positions,
            "step/head_positions": plan.head_positions,
            "step/shared_positions": plan.shared_positions,
            "step/bytes_exchanged": sum(rank.bytes_sent for rank in plan.ranks),
            "microbatch/empty": plan.empty_microbatches,
        }
        step = {key: round(count / replicas) for key, count in summed.items()}
        for key in self._cumulative:
            self._cumulative[key] += step[f"step/{key}"]
        fewest, most = plan.targets_per_microbatch
        rank_targets = [int(rank.counts.targets) for rank in plan.ranks]
        values = {
            **step,
            "step/effective": counts.effective_targets / replicas,
            "microbatch/loss_generating_min": fewest,
            "microbatch/loss_generating_max": most,
            "rank/loss_generating_min": min(rank_targets),
            "rank/loss_generating_max": max(rank_targets),
            "rank/body_positions_min": min(plan.body_positions_by_rank),
            "rank/body_positions_max": max(plan.body_positions_by_rank),
            **{f"cumulative/{key}": count for key, count in self._cumulative.items()},
            **{
                f"source/{name}/loss_generating": round(count / replicas)
                for name, count in _targets_by_source(state, plan).items()
            },
        }
        logger.log_metrics({f"tokens/{key}": value for key, value in values.items()})


def _targets_by_source(state: State, plan: Plan) -> dict[str, float]:
    contents = contents_of(state.dataloader)
    if contents is None or not contents.source_names:
        return {}
    counts = [0.0] * len(contents.source_names)
    for microbatch in plan.cut:
        sources = microbatch.batch["source_id"].tolist()
        for source, row in zip(sources, microbatch.row_counts, strict=True):
            counts[source] += row.targets
    by_source = zip(*gather(state, counts), strict=True)
    return dict(zip(contents.source_names, map(sum, by_source), strict=True))
