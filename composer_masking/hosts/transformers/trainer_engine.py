"""One optimizer step of a Trainer, run by the engine with the Trainer's own arithmetic."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import nn

from composer_masking.batches import Batch
from composer_masking.config import IGNORE_INDEX, SkipOptions
from composer_masking.distributed import Ranks
from composer_masking.engine.engine import Engine, StepResult
from composer_masking.engine.inputs import as_the_engine_runs_it, on_the_cpu
from composer_masking.engine.planner import Planner
from composer_masking.engine.router import ROUTER_GROUP
from composer_masking.engine.stages import KNOWN_INPUTS
from composer_masking.errors import MaskingError
from composer_masking.hosts.transformers.losses import is_trls
from composer_masking.hosts.transformers.router import RouterWeight
from composer_masking.hosts.transformers.switches import (
    has_a_fused_loss,
    is_accelerated,
    own_forwards,
    with_its_router_loss,
)
from composer_masking.masks import get_token_labels
from composer_masking.models.facts import ModelFacts
from composer_masking.plan.plan import Plan

# The trainer hands these to the model's loss.
_LOSS_KEYS = ("shift_labels", "num_items_in_batch")


class TrainerEngine(Engine):
    """Runs a trainer's steps on ``model``, which is its model with any wrappers."""

    def __init__(self, trainer: Any, model: nn.Module, options: SkipOptions) -> None:
        self.trainer, self.ranks = trainer, Ranks.world(trainer.args.device)
        #: Whether the model's loss divides by the count that it is given, and what TRL logs. The
        #: comparison with the trainer's own step finds out.
        self.reads_the_count = True
        self.metric_names = {"entropy", "mean_token_accuracy"}
        self.router_weight: RouterWeight | None = None
        self._num_groups = 1
        with own_forwards(model):
            parts = {"optimizer": trainer.optimizer, "scaler": trainer.accelerator.scaler}
            super().__init__(model, **parts, **asdict(options))
            self.host.name, self.facts = "attach", self.driver.facts

    def why_not_cheaper(self, batches: list[Batch]) -> str | None:
        """Return why this rank's step is best left to the trainer. All ranks must call."""
        is_fused, wanted = has_a_fused_loss(self.model), self._skipping
        with self._as_the_trainer_would(), self._planner_in_use(is_trained=True) as planner:
            stages = planner.stages
            for batch in batches:
                unknown = self.inputs_of(batch).keys() - KNOWN_INPUTS
                if keys := unknown | {key for key in _LOSS_KEYS if batch.get(key) is not None}:
                    return f"the model is passed {min(keys)!r}"
            if reason := self._about_the_router_loss(batches):
                return reason
            if not (stages.gathers() or stages.may_trim(shifts_labels(self.facts))):
                return next(iter(stages.reasons.values()), "every stage is switched off")
            # Without a bound, the targets' logits could take more memory than the trainer needs.
            needs_chunks = is_fused and not wanted.max_positions
            if (
                needs_chunks
                and wanted.sparse_logits
                and wanted.chunk_logits
                and not stages.chunks()
            ):
                return stages.reasons.get("sparse_logits") or stages.reasons["chunk_logits"]
        return None

    @property
    def adds_a_router_loss(self) -> bool:
        with with_its_router_loss(self.trainer), own_forwards(self.model):
            return self.driver.has_an_exact_router_loss

    @property
    def router_settings(self) -> list[Any]:
        """All that ``router_weight`` depends on, and that a callback may change."""
        owners = (self.trainer, self.facts.module, self.facts.config)
        coefficients = [getattr(owner, "router_aux_loss_coef", None) for owner in owners]
        return [self.adds_a_router_loss, *coefficients]

    def inputs_of(self, batch: Batch) -> dict[str, Any]:
        """Return the part of a trainer's batch that its model reads."""
        batch = as_the_engine_runs_it(batch, self.driver)
        keys = self.driver.reaching_the_model(batch)
        return {key: value for key, value in batch.items() if key in keys and value is not None}

    def check_real_rows(self, batches: list[Batch]) -> None:
        """Finish the start-up check, and refuse a bad batch. All ranks must call."""
        with self._as_the_trainer_would():
            self.plan(list(map(self.inputs_of, batches)))

    def run(self, batches: list[Batch], num_items: Any) -> StepResult:
        """Add the gradient that ``training_step`` would for each batch, and TRL's metrics."""
        trainer, (batches, num_items) = self.trainer, on_the_cpu((batches, num_items))
        self._num_steps = trainer.state.global_step
        with self._as_the_trainer_would():
            rows, scale, num_labels = self._weighted(batches, num_items)
            if self.router_weight is not None:
                # The trainer's ranks average, and the engine multiplies every term by the scale.
                weight = self.router_weight.in_a_step_of(trainer)
                self._router_coefficient = weight / (self.ranks.size * scale)
            result = self.forward_backward(rows, scale=scale, with_metrics=is_trls(trainer, "SFT"))
        if (num_targets := result.counts["loss_generating"]) != num_labels:
            raise MaskingError(
                f"the trainer would train on {num_labels:,} labels, but only {num_targets:,} are "
                "targets, as the others are on padding or right after it",
                "pad on the right, and set the labels of padding to -100",
            )
        if is_trls(trainer, "SFT"):
            metrics = trainer._metrics["train"]
            trainer._total_train_tokens += result.counts["total"]
            for name, key in {"entropy": "entropy", "mean_token_accuracy": "accuracy"}.items():
                if name in self.metric_names:
                    metrics[name] += [batch[key] for batch in result.metrics]
            if getattr(trainer, "aux_loss_enabled", False):
                losses = (
                    torch.zeros(self._num_groups, device=self.host.device) + self._router_losses
                )
                metrics["aux_loss"] += (
                    self.ranks.sum(losses).view(self.ranks.size, -1).mean(0).tolist()
                )
            metrics["num_tokens"] = [trainer._total_train_tokens]
        return result

    def _about_the_router_loss(self, batches: list[Batch]) -> str | None:
        if self.driver.has_an_exact_router_loss:
            has_labels = any(count_labels(batch, self.facts) for batch in batches)
            return None if has_labels else "a step with a router loss has no label"
        has_experts = getattr(self.facts.config, "num_local_experts", None) != 0
        is_turned_on = has_experts and getattr(self.trainer, "aux_loss_enabled", False)
        if is_turned_on or self.driver.has_router_loss:
            return "its router loss is of a kind that depends on which tokens share a microbatch"
        return None

    def _plan(self, planner: Planner, batch: Any, may_move: bool = True, **options: Any) -> Plan:
        """Plan with a router loss for each of the trainer's batches, if the model has one."""
        plan = super()._plan(planner, batch, may_move, **options)
        if not (plan.router_groups and ROUTER_GROUP in batch[0]):
            return plan
        together = replace(plan, router_groups=self._num_groups)
        if not together.counts_experts_first:
            return together
        # A batch that runs as one microbatch counts its experts on the way.
        plan = super()._plan(planner, batch, False, joins=False, **options)
        apart = replace(plan, router_groups=self._num_groups)
        # A pass without gradients is a third of the work of one with them.
        return min(together, apart, key=lambda one: 3 * one.body_positions + one.no_grad_positions)

    @contextmanager
    def _as_the_trainer_would(self) -> Iterator[None]:
        # Accelerate's autocast is inside the forward that is set aside.
        has_autocast = any(map(is_accelerated, self.model.modules()))
        with (
            own_forwards(self.model),
            with_its_router_loss(self.trainer),
            self.trainer.compute_loss_context_manager(),
            self.trainer.accelerator.autocast() if has_autocast else nullcontext(),
        ):
            yield

    def _weighted(self, batches: list[Batch], num_items: Any) -> tuple[list[Batch], float, int]:
        """Return the engine's batches, its scale, and the labels that all ranks would train on.

        The trainer multiplies each batch's summed loss by a factor, and averages over the ranks.
        """

        def count() -> list[tuple[int, float]]:
            counts = (count_labels(batch, self.facts) for batch in batches)
            return [(count, self._factor(count, num_items)) for count in counts]

        def describe(per_batch: list[tuple[int, float]]) -> list[float]:
            counts, factors = zip(*per_batch, strict=True)
            return [
                sum(counts),
                sum(n * f for n, f in per_batch),
                min(factors),
                max(factors),
                len(per_batch),
            ]

        per_batch, ranks = self.ranks.together(count, describe, 5)
        counts, weights, lowest, highest, num_batches = zip(*ranks, strict=True)
        rows = list(map(self.inputs_of, batches))
        if min(lowest) != max(highest):
            for batch, (_, factor) in zip(rows, per_batch, strict=True):
                batch["loss_mask"] = torch.full((len(batch["labels"]),), factor / max(highest))
        self._num_groups = self.ranks.size * (most := int(max(num_batches)))
        for number, batch in enumerate(rows if self.router_weight else (), self.ranks.rank * most):
            batch[ROUTER_GROUP] = torch.full((len(batch["labels"]),), number)
        return [*rows], sum(weights) / len(ranks), int(sum(counts))

    def _factor(self, num_labels: int, num_items: Any) -> float:
        trainer, args = self.trainer, self.trainer.args
        has_count = num_items is not None
        factor = 1 / max(float(num_items) if has_count and self.reads_the_count else num_labels, 1)
        if has_count and args.average_tokens_across_devices:
            factor *= self.ranks.size
        is_scaled = getattr(trainer, "loss_is_scaled_for_ga", None)
        if has_count if is_scaled is None else is_scaled:
            return factor
        # Transformers 4 divides a short last step by the full number too.
        steps = args.gradient_accumulation_steps
        return factor / getattr(trainer, "current_gradient_accumulation_steps", steps)


def shifts_labels(facts: ModelFacts) -> bool:
    """Return what a model's kind says. A step verifies it, by the engine's count of targets."""
    return not (facts.has_decoder or facts.name.endswith("MaskedLM"))


def count_labels(batch: Batch, facts: ModelFacts) -> int:
    """Return how many labels the trainer's own step trains on."""
    if batch.get("shift_labels") is not None:
        return int((batch["shift_labels"] != IGNORE_INDEX).sum())
    return int((get_token_labels(batch)[:, int(shifts_labels(facts)) :] != IGNORE_INDEX).sum())
