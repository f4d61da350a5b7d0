"""Run an objective over log-probabilities: score its reference, and collect what it logs."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from composer_masking.batches import Batch
from composer_masking.config import SkipOptions, WeightingOptions
from composer_masking.engine.host import Host
from composer_masking.engine.planner import Planner
from composer_masking.engine.runner import ModelRunner
from composer_masking.engine.sampler import Sampler
from composer_masking.engine.slots import LabelSlots, slots_of
from composer_masking.families.switches import adapters_off, in_mode
from composer_masking.heads.base import HeadOutput, HiddenStates, LossSpec
from composer_masking.loss import Term
from composer_masking.objectives.base import (
    LoaderContext,
    ObjectiveMetrics,
    PolicyObjective,
    PolicyOutputs,
    RunContext,
)
from composer_masking.objectives.vocabulary import REFERENCE_ROLES, require_same_kind
from composer_masking.plan.costs import Budget
from composer_masking.plan.layout import Microbatch


class PolicyRunner:
    """Serves one PolicyObjective for the length of a run. All ranks must make each call.

    Without a ``reference``, the policy with its adapters off is the reference. ``loader`` describes
    the loader that is being read. With a ``vocabulary``, both models' further entries are padding.
    """

    def __init__(
        self,
        host: Host,
        objective: PolicyObjective,
        weighting: WeightingOptions,
        skipping: SkipOptions,
        policy: ModelRunner,
        reference: ModelRunner | None,
        loader: Callable[[], LoaderContext],
        vocabulary: int | None = None,
    ) -> None:
        self.host, self.objective, self._loader = host, objective, loader
        self._policy, self._reference = policy, reference
        runners = [policy] if reference is None else [policy, reference]
        weighting = replace(weighting, terms={})
        self._planner = Planner(host, policy.adapter, weighting, skipping, runners)
        self.spec = LossSpec(
            own_coefficient=None,
            temperature=objective.temperature,
            vocabulary=vocabulary,
            wants_entropies="entropy" in objective.logged,
        )
        batch_size = getattr(objective.options, "sampling_batch_size", None)
        self._sampler = Sampler(host, policy.adapter, skipping, self.spec, batch_size)
        self._hidden = None
        if objective.values is not None:
            assert policy.adapter.output_embedding is not None
            self._hidden = HiddenStates(policy.adapter.output_embedding)

    def new_metrics(self) -> ObjectiveMetrics:
        metrics = ObjectiveMetrics(self.objective.logged).to(self.host.device)
        nothing = torch.zeros(0, device=self.host.device)
        metrics.update(nothing, nothing.long())  # torchmetrics warns of one that is never updated.
        return metrics

    def summarise(self, *parts: ObjectiveMetrics) -> dict[str, float]:
        """Return the log keys and their values, over all ranks."""
        means = {name: float(mean) for part in parts for name, mean in part.compute().items()}
        return self.objective.summarise(means, [each for part in parts for each in part.samples])

    def context(self, budget: Budget, *, may_skip: bool = True) -> RunContext:
        adapter, host = self._policy.adapter, self.host
        score = partial(self._score, budget=budget, may_skip=may_skip)

        def score_reference(batch: Batch) -> Tensor:
            with nullcontext() if self._reference else adapters_off(adapter.model):
                return score(self._reference or self._policy, batch).logprobs

        return RunContext(
            adapter,
            host.ranks,
            self._loader(),
            host.is_sharded,
            rule=partial(adapter.rule, self._planner.weighting),
            score_policy=partial(score, self._policy),
            score_reference=score_reference,
            sample=self._sampler,
        )

    def outputs(
        self, predictions: HeadOutput, microbatch: Microbatch, *, has_values: bool = True
    ) -> PolicyOutputs:
        """Return the results of the latest forward pass, shaped like the microbatch's labels."""
        found = predictions.logprobs(self.spec)
        columns = [found.values, found.entropies]
        if self._hidden is not None and self.objective.values is not None and has_values:
            columns.append(self.objective.values(self._hidden.take(microbatch.targets)))
        slots = microbatch.weights.flatten().nonzero()[:, 0].to(self.host.device, non_blocking=True)
        shape = microbatch.weights.shape
        spread = (column.new_zeros(shape.numel()).index_put((slots,), column) for column in columns)
        return PolicyOutputs(*(column.view(shape) for column in spread))

    def forget(self) -> None:
        if self._hidden is not None:
            self._hidden.forget()

    def close(self) -> None:
        if self._reference is not None:
            self._reference.close()
        if self._hidden is not None:
            self._hidden.handle.remove()

    def _score(
        self, runner: ModelRunner, batch: Batch, *, budget: Budget, may_skip: bool
    ) -> PolicyOutputs:
        """Run a model without gradients. Rows stay on their rank, which needs the results."""
        planner, shape = self._planner, batch["labels"].shape
        (batch,) = LabelSlots([batch]).numbered()
        planner.measure(lambda: batch)
        if self._reference is not None:
            require_same_kind(planner.adapter, self._reference.adapter, REFERENCE_ROLES)
        plan = planner.plan(
            batch, budget, lambda rows: [planner.read(rows)], may_skip=may_skip, may_move=False
        )
        results = torch.zeros(3, shape.numel())
        passes = closing(planner.predict(runner, plan, self.spec))
        try:
            with self._without_training(runner.adapter.model), passes as predicted:
                for microbatch, predictions in predicted:
                    found = self.outputs(predictions, microbatch, has_values=runner is self._policy)
                    scored = microbatch.weights != 0
                    for result, column in zip(results, vars(found).values(), strict=True):
                        if column is not None:
                            result[slots_of(microbatch)] = column.cpu()[scored].float()
                    del predictions  # Its logits would stay while the next ones are made.
        finally:
            self.forget()
        self.host.sync_out_of_memory()
        return PolicyOutputs(*results.view(3, *shape))

    @contextmanager
    def _without_training(self, model: nn.Module) -> Iterator[None]:
        with torch.no_grad(), in_mode(model, training=False), self.host.autocast(allows_fp8=False):
            yield


class PolicyStep:
    """One step of a PolicyObjective, which SAM or a retry may pass over several times."""

    def __init__(self, runner: PolicyRunner) -> None:
        self._runner, self.objective = runner, runner.objective
        self._of_the_batch, self._of_the_pass = runner.new_metrics(), runner.new_metrics()
        self._annotated: Batch | None = None
        self.samples = self._of_the_batch.samples

    def expand(self, batch: Batch, budget: Budget) -> Batch:
        return self.objective.expand(batch, self._runner.context(budget), self._of_the_batch)

    def start_pass(self, batch: Batch, budget: Budget, *, may_skip: bool) -> Batch:
        if self._annotated is None:
            context = self._runner.context(budget, may_skip=may_skip)
            self._annotated = self.objective.annotate(batch, context, self._of_the_batch)
        self._of_the_pass.reset()
        scaler = self._runner.host.scaler
        self.objective.start_pass(1.0 if scaler is None else scaler.get_scale())
        return self._annotated

    def terms(self, predictions: HeadOutput, microbatch: Microbatch, batch: Batch) -> list[Term]:
        outputs = self._runner.outputs(predictions, microbatch)
        return self.objective.terms(outputs, batch, microbatch.weights, self._of_the_pass)

    def end(self) -> dict[str, float]:
        """Return what is to be logged. All ranks must call."""
        self.objective.end_step(self._runner.host.ranks)
        return self._runner.summarise(self._of_the_batch, self._of_the_pass)
