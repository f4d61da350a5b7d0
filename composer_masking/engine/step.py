"""All that a training step needs, whichever host drives its passes."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple

import torch
from torch import Tensor

from composer_masking.attention.cache import KeyCache
from composer_masking.batches import by_name
from composer_masking.config import SkipOptions, WeightingOptions
from composer_masking.distributed import Ranks
from composer_masking.engine.accumulation import GradientSum
from composer_masking.engine.finiteness import has_finite_gradient, not_finite
from composer_masking.engine.host import Host
from composer_masking.engine.model_pass import ModelPass
from composer_masking.engine.planner import Planner, Reader
from composer_masking.engine.runner import ModelRunner
from composer_masking.families.adapter import Adapter
from composer_masking.heads.base import LossSpec, ScoredLogits, TeacherLoss
from composer_masking.objectives.distillation import DistillationObjective
from composer_masking.objectives.vocabulary import TEACHER_ROLES, require_same_kind
from composer_masking.plan.costs import Budget
from composer_masking.plan.dataset_info import WHERE
from composer_masking.plan.documents import has_packed_rows, marks_documents
from composer_masking.plan.examples import ExampleBatch
from composer_masking.plan.layout import Microbatch
from composer_masking.plan.plan import Plan


class Outcome(NamedTuple):
    """What the ranks have told each other at the end of a step."""

    #: The mean of their losses.
    loss: float
    has_finite_gradient: bool
    #: For each number that the host sent, every rank's.
    numbers: list[tuple[float, ...]]


class StepRunner:
    """Plans each step, makes each microbatch's pass, and checks the result with the other ranks.

    All ranks must build it together. A ``teacher`` comes with the objective that compares with it.
    """

    def __init__(
        self,
        host: Host,
        adapter: Adapter,
        weighting: WeightingOptions,
        skipping: SkipOptions,
        *,
        is_trained: bool = True,
        teacher: tuple[ModelRunner, DistillationObjective] | None = None,
    ) -> None:
        self.host, self.adapter, self._teacher = host, adapter, teacher
        self.runner = ModelRunner(host, adapter, skipping, is_trained=is_trained)
        self._runners = [self.runner, teacher[0]] if teacher else [self.runner]
        self.planner = Planner(host, adapter, weighting, skipping, self._runners)
        self._sum: GradientSum | None = None
        self._caches: dict[ModelRunner, KeyCache] = {}
        #: The teacher's results for each kept microbatch, by its depth, until that is trained on.
        self._teacher_results: dict[int, ScoredLogits] = {}

    def plan(
        self,
        batch: Any,
        budget: Budget,
        read: Reader,
        *,
        may_skip: bool = True,
        may_move: bool = True,
    ) -> Plan:
        """Mask, count, balance and cut this rank's batch, once the models have been measured."""
        if self._teacher is not None:
            require_same_kind(self.adapter, self._teacher[0].adapter, TEACHER_ROLES)

        def read_and_warn(rows: Any) -> list[ExampleBatch]:
            sources = read(rows)
            self._warn_about_documents(sources[0])
            return sources

        plan = self.planner.plan(batch, budget, read_and_warn, may_skip=may_skip, may_move=may_move)
        self._plan_in_place = partial(self.planner.plan, batch, budget, read, may_move=False)
        if reason := self.adapter.dependence_on_width(max(rank.width for rank in plan.ranks)):
            self.host.warn(
                f"the gradient depends on the cut, as {self.adapter.name} has {reason}; keep "
                "max_seq_len within that width, or pad every row to one width"
            )
        return plan

    def start_pass(self, plan: Plan, stock_microbatches: int) -> None:
        """Start to run a plan. Each microbatch needs ``prepare``, and then a ``model_pass``."""
        self._caches = {
            runner: KeyCache(plan.outlines, self.host.device) for runner in self._runners
        }
        self._sum = GradientSum(self.adapter.model, plan.num_microbatches, stock_microbatches)

    def prepare(self, plan: Plan, index: int) -> None:
        """Run, without gradients, the microbatches whose keys the one at ``index`` needs."""
        assert self._sum is not None
        self._sum.before_microbatch(index)
        for microbatch in plan.key_passes[index]:
            batch = self.host.to_device(microbatch.batch)
            with self.host.autocast():
                self.model_pass(microbatch.without_targets()).compute_keys(batch)
            if self._teacher is not None:
                logits = self._run_teacher(batch, microbatch)
                if microbatch.tree is not None and microbatch.is_kept:
                    self._teacher_results[microbatch.tree.past] = logits

    def model_pass(self, microbatch: Microbatch) -> ModelPass:
        return self.planner.model_pass(self.runner, microbatch, self._caches[self.runner])

    def loss_spec(self, batch: Any, microbatch: Microbatch, plan: Plan) -> LossSpec:
        """Run any teacher on a batch on the device, and return what the logits will train on."""
        host, scale = self.host, 1.0
        if host.scaler is not None:
            scale = host.scaler.scale(torch.full((), 1 / plan.num_microbatches, device=host.device))
        if self._teacher is None:
            return LossSpec(gradient_scale=scale)
        teacher, objective = self._teacher
        if microbatch.tree is not None and microbatch.is_kept:
            teacher_logits = self._teacher_results.pop(microbatch.tree.past)
            if teacher.is_sharded and plan.filler is not None:  # Other ranks run theirs now.
                filler = plan.filler.build()
                self._run_teacher(host.to_device(filler.batch), filler)
        elif microbatch.targets or teacher.is_sharded:
            teacher_logits = self._run_teacher(batch, microbatch)
        loss = TeacherLoss(
            objective.name,
            objective.alpha,
            lambda logits, index: objective.losses(logits, teacher_logits(index)),
        )
        return LossSpec(1 - objective.alpha, [loss], scale)

    def watch_hooks(self) -> None:
        for runner in self._runners if self.runner.skips else ():
            runner.hooks.watch_new_hooks()

    def stop_watching_hooks(self) -> None:
        for runner in self._runners:
            runner.hooks.close()

    def rescan(self) -> None:
        for runner in self._runners if self.runner.skips else ():
            runner.rescan()

    def skipped_too_much(self) -> bool:
        """Return whether a model or a hook has newly ruled out a stage that may have been used."""
        found = [runner.note_modifications() for runner in self._runners if runner.skips]
        if self._caches and (reason := self._caches[self.runner].failure()):
            self.planner.stages.turn_off("keep_keys", reason)
            return True
        return any(found)

    def end_pass(self) -> None:
        if self._sum is not None:
            self._sum.close()
        self._caches, self._teacher_results, self._sum = {}, {}, None
        for runner in self._runners:
            runner.forget_weights()

    def finalize(
        self, loss: Tensor | float, numbers: Sequence[float], error: Exception | None = None
    ) -> Outcome:
        """Share this rank's results in one collective, and raise any rank's error on all."""
        is_finite = has_finite_gradient(self.adapter.model, self.host.scaler)
        ranks = self.host.ranks.gather([float(loss), is_finite, *numbers], error)
        losses, are_finite, *columns = zip(*ranks, strict=True)
        return Outcome(sum(losses) / len(losses), all(are_finite), columns)

    def require_finite(self, outcome: Outcome, step: int) -> None:
        """Stop all ranks, before the optimizer, at a step that has NaN or infinity."""
        if not (math.isfinite(outcome.loss) and outcome.has_finite_gradient):
            raise not_finite(step, outcome.loss, outcome.has_finite_gradient, self._bad_rows())

    def close(self) -> None:
        for runner in self._runners:
            runner.close()

    def _run_teacher(self, batch: Any, microbatch: Microbatch) -> ScoredLogits:
        teacher = self._runners[1]
        run = self.planner.model_pass(teacher, microbatch, self._caches[teacher])
        with torch.no_grad(), self.host.autocast():
            return run.scored_logits(batch)

    def _bad_rows(self) -> dict[str, bool]:
        """Run the step's rows again. Return whether each has a cross-entropy that is not finite."""
        host, rows = self.host, dict[str, bool]()
        if self.adapter.has_own_loss or self.adapter.output_embedding is None:
            return rows
        plan = self._plan_in_place()
        with host.dry_run(self.adapter.model):
            for microbatch, predictions in self.planner.predict(self.runner, plan, LossSpec()):
                is_bad = ~predictions.scores().losses.isfinite().cpu()
                bad = set(microbatch.targets.rows[is_bad].tolist())
                for at in microbatch.targets.rows.unique().tolist():
                    name = _name_of(microbatch, at, plan, host.ranks)
                    rows[name] = rows.get(name, False) or at in bad
        return {
            name: is_bad
            for rank in host.ranks.gather_objects(rows)
            for name, is_bad in rank.items()
        }

    def _warn_about_documents(self, source: ExampleBatch) -> None:
        weighting = self.planner.weighting
        named = by_name(source.unmasked, weighting.target_key)
        for name in ("mask_document_boundaries", "isolate_documents"):
            if getattr(weighting, name) and not marks_documents(named):
                self.host.warn(
                    f"{name} does nothing, as the batch has neither sequence_id nor position_ids; "
                    "in llm-foundry's text loader, set dataset.eos_token_id"
                )
        mixes = self.adapter.mixes_documents(named, self.runner.keeps_documents_apart)
        if source.shifts and mixes and has_packed_rows(named):
            self.host.warn(
                f"{self.adapter.name} attends across the documents of a packed row, as it does "
                "without this library; to train them apart, set isolate_documents: true in "
                "loss_token_weighting or in Engine, or do not pack them"
            )


def _name_of(microbatch: Microbatch, at: int, plan: Plan, ranks: Ranks) -> str:
    """Return a row's file and line, or else its place in the step."""
    if (places := microbatch.batch.get(WHERE)) is not None:
        return str(places[at])
    earlier = takewhile(lambda source: source is not microbatch.source, plan.sources)
    number = sum(len(source.examples) for source in earlier) + microbatch.rows[at]
    return f"example {number}" + f" of rank {ranks.rank}" * (ranks.size > 1)
