"""Stop a run at a step that has NaN or infinity, before the optimizer can spread that."""

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn.utils import get_total_norm

from composer_masking.distributed import Ranks, local_part
from composer_masking.errors import NotFinite

_MOST_NAMED = 5


def local_gradients(model: nn.Module) -> list[Tensor]:
    gradients = [local_part(each.grad) for each in model.parameters() if each.grad is not None]
    return [each.coalesce().values() if each.is_sparse else each for each in gradients]


def has_finite_gradient(model: nn.Module, scaler: Any) -> bool:
    # A scaler overflows on purpose, and skips that step. Below 1, its scale is no cause.
    if scaler is not None and scaler.is_enabled() and scaler.get_scale() >= 1:
        return True
    gradients = local_gradients(model)
    # The norm is quick, and overflows before its entries do.
    return bool(get_total_norm(gradients).isfinite()) or all(
        gradient.isfinite().all() for gradient in gradients
    )


def require_finite(
    model: nn.Module, loss: Tensor | float, scaler: Any, ranks: Ranks, step: int
) -> None:
    """Judge a step that a trainer's own code has run. All ranks must call."""
    results = ranks.gather([float(loss), has_finite_gradient(model, scaler)])
    losses, are_finite = zip(*results, strict=True)
    if not (math.isfinite(sum(losses)) and all(are_finite)):
        raise not_finite(step, sum(losses), all(are_finite), {})


def not_finite(
    step: int, loss: float, has_finite_gradient: bool, rows: Mapping[str, bool]
) -> NotFinite:
    """Return the error. ``rows`` says for each row, where that is known, whether it is at fault."""
    is_finite = {"loss": math.isfinite(loss), "gradient": has_finite_gradient}
    problem = f"step {step} has NaN or infinity in its "
    problem += " and its ".join(name for name in is_finite if not is_finite[name])
    cure = "go on from an earlier checkpoint, with a lower learning rate or a wider precision"
    bad = [name for name, is_bad in rows.items() if is_bad]
    if len(bad) == len(rows) > 1:
        problem += ", and in every row"
    elif bad:
        named = [
            *bad[:_MOST_NAMED],
            *[f"{len(bad) - _MOST_NAMED:,} more"] * (len(bad) > _MOST_NAMED),
        ]
        problem += f", from {' and '.join(named)}"
        cure = f"mend what it holds, or {cure}"
    error = NotFinite(f"{problem}. It has not changed the weights", cure)
    error.blames_the_weights = not is_finite["loss"] and len(bad) == len(rows)
    return error
