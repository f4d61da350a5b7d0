"""Make evaluation score the same targets as training."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from composer_masking.batches import TargetKey, by_name
from composer_masking.errors import MaskingError
from composer_masking.plan.layouts.padded import AsGiven
from composer_masking.plan.plan import make_plan
from composer_masking.trainer.planner import Planner
from composer_masking.trainer.ranks import gather

# The values of `mode` for which Composer's HuggingFaceModel scores labels in a way of its own.
IN_CONTEXT_MODES = ("icl_task", "generate")


def mask_evaluation_batch(planner: Planner) -> None:
    """Composer then cuts it, as it must know which row to drop where the sampler has padded."""
    state, error = planner.state, None
    batch = state.batch if _has_targets(state.batch, planner.weighting.target_key) else None
    planner.measure(lambda: batch)
    if batch is not None:
        try:
            source = planner.read(batch, runs_every_row=True, has_terms=False)
            (whole,) = make_plan([source], AsGiven(), len(source.examples)).microbatches
            state.batch = whole.batch
        except MaskingError as masking_error:
            error = masking_error
    gather(state, error=error)


def _has_targets(batch: Any, target_key: TargetKey) -> bool:
    try:
        named = by_name(batch, target_key)
    except MaskingError:
        return False
    mode, labels = named.get("mode"), named.get("labels")
    if isinstance(batch, Mapping):
        return labels is not None and not (isinstance(mode, str) and mode in IN_CONTEXT_MODES)
    return isinstance(labels, Tensor) and labels.ndim in (1, 2)
