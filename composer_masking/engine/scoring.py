"""Run a plan without gradients, and collect a result for each target."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from composer_masking.engine.model_pass import ModelPass
from composer_masking.engine.planner import Planner
from composer_masking.engine.slots import slots_of
from composer_masking.errors import require_positive
from composer_masking.heads.base import LossSpec
from composer_masking.models.switches import in_mode
from composer_masking.plan.plan import Plan

Result = TypeVar("Result")


def logprobs_at(temperature: float) -> LossSpec:
    """Return the spec that asks a head for log-probabilities, in place of the model's loss."""
    return LossSpec(own_coefficient=None, temperature=require_positive("temperature", temperature))


def predict(
    planner: Planner, plan: Plan, read: Callable[[ModelPass, Any], Result], model_number: int = 0
) -> list[Result] | None:
    """Return ``read(model_pass, batch)`` for each microbatch, in evaluation mode.

    Return None on all ranks if the passes have shown on any that the model allows less skipping
    than was planned. The caller then plans again.
    """
    host, ruled_out = planner.host, planner.stages.ruled_out
    with (
        torch.no_grad(),
        in_mode(planner.runners[model_number].driver.model, training=False),
        host.autocast(allows_fp8=False),
        planner.running(plan, model_number) as step,
    ):
        results = step.run(read, takes_gradients=False)
    host.after_inference()
    return None if host.ranks.any(planner.stages.ruled_out != ruled_out) else results


def score(
    planner: Planner, plan: Plan, num_slots: int, spec: LossSpec, model_number: int = 0
) -> Tensor | None:
    """Return the three ``Scores`` of each slot, as (3, slots) on the CPU, or None to plan again."""

    def read(run: ModelPass, batch: Any) -> tuple[Tensor, Tensor]:
        scores = run.scores(run.predict(batch, spec), spec)
        return slots_of(run.microbatch), torch.stack(scores).cpu()

    if spec.value_head is not None:
        planner.runners[model_number].keep_hidden_states()
    if (results := predict(planner, plan, read, model_number)) is None:
        return None
    table = torch.zeros(3, num_slots, dtype=results[0][1].dtype if results else None)
    for slots, scores in results:
        table[:, slots] = scores
    return table
