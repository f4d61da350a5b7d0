"""Compare a trainer's loss above the engine with the trainer alone, on a few tokens."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from composer_masking.batches import Batch
from composer_masking.engine.comparison import Comparer, RunFailed, folded_gradient
from composer_masking.hosts.transformers.own_loss.bodies import BodyEngine
from composer_masking.hosts.transformers.switches import (
    as_a_trial,
    autocast_type,
    without_mixed_precision,
)
from composer_masking.models.switches import without_dropout
from composer_masking.precision import in_float32, rounding_tolerance

#: From batches to the result of each: a loss or scores, alone or first in a tuple.
Computation = Callable[[Sequence[Batch]], list[Any]]
# Rounding can move these by a whole step, and no two runs take the same time.
_UNSTEADY = ("accura", "clip_ratio", "_time")


def difference(
    trainer: Any,
    engine: BodyEngine,
    batches: Sequence[Batch],
    alone: Computation,
    on_the_engine: Computation,
    *,
    trains: bool,
) -> str | None:
    """Return how any gradient, result or metric differs. All ranks must call."""
    model, ranks, logs = engine.model, engine.host.ranks, dict[Computation, dict[str, float]]()

    def result_of(run: Computation) -> Tensor:
        with ExitStack() as stack:
            is_wide = comparer.is_in_float32
            metrics = stack.enter_context(as_a_trial(trainer, model, in_float32=is_wide))
            for frozen in engine.frozen:
                stack.enter_context(without_dropout(frozen))
                if is_wide:
                    stack.enter_context(without_mixed_precision(trainer, frozen))
                    stack.enter_context(in_float32(frozen, ranks.device))
            results = (each[0] if isinstance(each, tuple) else each for each in run(batches))
            values = torch.cat([result.flatten().float() for result in results])
            sums = {key: sum(each) for mode in metrics.values() for key, each in mode.items()}
            logs.setdefault(run, {"loss": float(values.sum()), **sums})
            return ranks.sum(folded_gradient(model, ranks.device)) if trains else values

    comparer = Comparer(model, ranks, autocast_type(trainer), partial(result_of, alone))
    try:
        gap = comparer.gap(partial(result_of, on_the_engine))
    except RunFailed as failure:
        return f"on a tiny step {failure}"
    if not gap.is_small:
        what = "gradient" if trains else "result"
        return f"on a tiny step its {what} above the engine is {gap.error:.1%} off its own"
    dtype = torch.float32 if comparer.is_in_float32 else comparer.run_type
    tolerance, expected, actual = (
        rounding_tolerance([dtype], ranks.device),
        logs[alone],
        logs[on_the_engine],
    )
    differing = [
        key
        for key in sorted(expected.keys() | actual.keys())
        if not any(part in key for part in _UNSTEADY)
        and not (
            key in expected and key in actual and _is_close(actual[key], expected[key], tolerance)
        )
    ]
    key = ranks.first(next(iter(differing), None))
    return key and f"on a tiny step its {key} above the engine is not its own"


def _is_close(value: float, expected: float, tolerance: float) -> bool:
    # A reward is the difference of two large numbers, and may be 0.
    pair = torch.tensor([value, expected], dtype=torch.float64)
    return bool(torch.isclose(pair[0], pair[1], tolerance, tolerance, equal_nan=True))
