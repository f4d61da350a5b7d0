"""YAML ``token_count_monitor``."""

from typing import Any

from composer import Callback, Logger, State

from composer_masking.algorithms.base import step_algorithms
from composer_masking.errors import MaskingError
from composer_masking.masks import IGNORE_INDEX, MaskRule
from composer_masking.step.attach import TrainerLink, require_supported_composer
from composer_masking.step.metric_logging import log_groups_by_name
from composer_masking.step.observer import StepObserver
from composer_masking.step.options import StepOptions
from composer_masking.step.record import PADDING, TARGETS, TOTAL
from composer_masking.step.replicas import count_replicas
from composer_masking.step.resuming import allow_missing_state

FORMAT_VERSION = 1


class TokenCountMonitor(Callback):
    """Log under ``tokens/`` what each step trained on. It changes nothing about the step.

    Args:
        shift_labels: Whether the model's loss shifts its labels. ``None`` asks the model.
        ignore_index: The label that marks a position as unscored.

    Both apply only when none of this library's algorithms is in the run: those set the rule.

    >>> TokenCountMonitor().state_dict()
    {'format_version': 1, 'total': 0, 'loss_generating': 0}
    """

    def __init__(
        self, *, shift_labels: bool | None = None, ignore_index: int = IGNORE_INDEX
    ) -> None:
        require_supported_composer()
        MaskRule(  # Checks the arguments now, and not at the first step.
            shift_labels=True if shift_labels is None else shift_labels, ignore_index=ignore_index
        )
        self._options = StepOptions(shift_labels=shift_labels, ignore_index=ignore_index)
        self._cumulative = {TOTAL: 0, TARGETS: 0}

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
        if not step_algorithms(state):
            TrainerLink.of(state).restore()
            StepObserver(state, self._options)
            log_groups_by_name(state, logger, hide_empty_steps=False)

    def eval_standalone_start(self, state: State, logger: Logger) -> None:
        if not step_algorithms(state):
            log_groups_by_name(state, logger, hide_empty_steps=False)

    def fit_end(self, state: State, logger: Logger) -> None:
        TrainerLink.of(state).restore()

    def batch_end(self, state: State, logger: Logger) -> None:
        # Only here, as SAM and an out-of-memory retry go through a step's other events again.
        record = TrainerLink.of(state).record
        assert record is not None
        replicas = count_replicas(state, record)
        step = {key: round(record.counts[key] / replicas) for key in (TOTAL, TARGETS, PADDING)}
        for key in self._cumulative:
            self._cumulative[key] += step[key]
        logger.log_metrics(
            {
                **{f"tokens/step/{key}": count for key, count in step.items()},
                "tokens/step/effective": record.effective_targets / replicas,
                "tokens/step/body_positions": round(record.body_positions / replicas),
                "tokens/step/head_positions": round(record.head_positions / replicas),
                "tokens/microbatch/loss_generating_min": record.min_microbatch_targets,
                "tokens/microbatch/loss_generating_max": record.max_microbatch_targets,
                "tokens/microbatch/empty": round(record.num_empty_microbatches / replicas),
                "tokens/rank/loss_generating_min": min(record.rank_targets),
                "tokens/rank/loss_generating_max": max(record.rank_targets),
                **{f"tokens/cumulative/{key}": count for key, count in self._cumulative.items()},
            }
        )
