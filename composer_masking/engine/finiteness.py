"""Stop a run at a step that has NaN or infinity, before the optimizer can spread that."""

import math
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.utils import get_total_norm

from composer_masking.distributed import Ranks, local_part
from composer_masking.engine.model_pass import ModelPass
from composer_masking.engine.planner import Planner
from composer_masking.errors import NotFinite
from composer_masking.heads.base import LossSpec
from composer_masking.plan.dataset_info import WHERE
from composer_masking.plan.layout import Microbatch
from composer_masking.plan.plan import Plan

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


class Outcome(NamedTuple):
    """What the ranks have told each other at the end of a step."""

    #: The mean of their losses.
    loss: float
    has_finite_gradient: bool
    #: For each further number that was sent, every rank's.
    numbers: list[tuple[float, ...]]

    def require_finite(self, step: int, planner: Planner | None = None) -> None:
        """Stop all ranks at a step that has NaN or infinity. Its planner can name the rows."""
        if not (math.isfinite(self.loss) and self.has_finite_gradient):
            rows = {} if planner is None else _judge_rows(planner)
            raise _not_finite(step, self.loss, self.has_finite_gradient, rows)


def conclude(
    model: nn.Module,
    loss: Tensor | float,
    scaler: Any,
    ranks: Ranks,
    numbers: Sequence[float] = (),
    error: Exception | None = None,
) -> Outcome:
    """Share this rank's results of a step in one collective, and raise any rank's error on all."""
    results = ranks.gather([float(loss), has_finite_gradient(model, scaler), *numbers], error)
    losses, are_finite, *columns = zip(*results, strict=True)
    return Outcome(sum(losses) / len(losses), all(are_finite), columns)


def _judge_rows(planner: Planner) -> dict[str, bool]:
    """Run the latest step's rows again. Return whether each has a loss that is not finite."""
    host, driver, rows = planner.host, planner.driver, dict[str, bool]()
    if driver.has_own_loss or driver.output_embedding is None:
        return rows

    def judge(model_pass: ModelPass, batch: Any) -> None:
        is_bad = ~model_pass.predict(batch, LossSpec()).scores().losses.isfinite().cpu()
        row_of_target = model_pass.microbatch.targets.rows
        for row in row_of_target.unique().tolist():
            name = _name_of(model_pass.microbatch, row, plan, host.ranks)
            rows[name] = rows.get(name, False) or bool(is_bad[row_of_target == row].any())

    plan = planner.plan_in_place()
    with host.dry_run(driver.model), planner.running(plan) as step:
        step.run(judge, takes_gradients=False)
    return {name: bad for rank in host.ranks.gather_objects(rows) for name, bad in rank.items()}


def _name_of(microbatch: Microbatch, row: int, plan: Plan, ranks: Ranks) -> str:
    """Return a row's file and line, or else its place in the step."""
    if (places := microbatch.batch.get(WHERE)) is not None:
        return str(places[row])
    earlier = takewhile(lambda source: source is not microbatch.source, plan.sources)
    number = sum(len(source.examples) for source in earlier) + microbatch.rows[row]
    return f"example {number}" + f" of rank {ranks.rank}" * (ranks.size > 1)


def _not_finite(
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
