"""The Engine: log-probabilities, the exact gradient of a step, and samples, in a plain loop."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn

from composer_masking.batches import Batch
from composer_masking.config import (
    IGNORE_INDEX,
    DistillationOptions,
    MaxPositions,
    SkipOptions,
    WeightingOptions,
)
from composer_masking.counting import Counts
from composer_masking.engine.auto_bound import AutoBound, RepeatStep
from composer_masking.engine.finiteness import conclude
from composer_masking.engine.host import PyTorchHost
from composer_masking.engine.inputs import (
    MAPPING,
    LoopDriver,
    StepRows,
    as_the_engine_runs_it,
    mappings_in,
    read_prompts,
    read_step,
    require_language_model,
)
from composer_masking.engine.losses import Loss, LossFunction, StepLoss
from composer_masking.engine.model_pass import ModelPass
from composer_masking.engine.planner import Planner
from composer_masking.engine.step import Step
from composer_masking.engine.verbs import Verbs, logprobs_at, predict
from composer_masking.errors import MaskingError, require_known
from composer_masking.heads.base import HeadOutput, LossSpec, Predictions
from composer_masking.loss import TOTAL, add_up, equals_cross_entropy
from composer_masking.models.driver import ModelDriver
from composer_masking.models.switches import freeze_beside, has_dropout, without_dropout
from composer_masking.plan.columns import collate_completions, width_of
from composer_masking.plan.costs import Budget
from composer_masking.plan.examples import ExampleBatch, with_padding
from composer_masking.plan.plan import Plan

# The other two describe a ComposerModel's own loss and batches.
_WEIGHTING = {*WeightingOptions.names()} - {"terms", "target_key"}
_WITHOUT_DROPOUT = (
    "a step in which some group does not fit a microbatch runs without dropout, as that group runs "
    "twice and must give the same results",
    "raise max_positions, or call disable_dropout(model)",
)


@dataclass(frozen=True)
class StepResult:
    """The loss and the counts of one step, over all ranks."""

    loss: float
    #: ``total``, ``loss_generating`` and ``padding`` tokens, and the ``body_positions``,
    #: ``head_positions`` and ``shared_positions`` of the work done for them. ``no_grad_positions``
    #: are those of the body that also ran once before, without gradients.
    counts: dict[str, int]
    #: The stages of skipping that were on.
    stages: tuple[str, ...] = ()
    #: If asked for, one for each mapping of the list, over that mapping of every rank: its
    #: ``targets``, and their mean ``accuracy`` and ``entropy``, which are 0 without any.
    metrics: list[dict[str, float]] = field(default_factory=list)
    #: Each named part of a training step's loss, before its coefficient.
    losses: dict[str, float] = field(default_factory=dict)


class Engine(Verbs):
    """Score, train and sample a language model, running only the positions that are needed.

    A batch is this rank's examples of one step: a mapping of tensors with ``input_ids``, ``labels``
    and optionally ``attention_mask`` and ``loss_mask``, or a list of such mappings. All ranks must
    make the same calls. For mixed precision, make them under ``torch.autocast``.

    Args:
        model: A Hugging Face causal or seq2seq model, on its device. It may have LoRA adapters and
            gradient checkpointing, and be under DDP or FSDP2.
        max_positions: The most positions in one microbatch, which may be fewer than a row has. By
            default it is the size of the largest mapping on any rank, padding included. ``"auto"``
            chooses it from the memory that is free.
        optimizer: For ``"auto"``, which leaves room for its state, or else for that of AdamW.
        scaler: A ``GradScaler``. The gradient is then scaled, as after ``scaler.scale(loss)``.
        teacher: A model to distil from, on the same device. It is frozen.
        options: Those of ``SkipMaskedTokens``, those of ``LossTokenWeighting`` apart from ``terms``
            and ``target_key``, and with a teacher those of ``Distillation``.

    >>> from transformers import GPT2Config, GPT2LMHeadModel
    >>> model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=9))
    >>> tokens = torch.tensor([[1, 2, 3, 4], [1, 2, 7, 8]])
    >>> result = Engine(model).forward_backward({"input_ids": tokens, "labels": tokens})
    >>> result.counts["loss_generating"], result.counts["body_positions"]
    (6, 4)
    """

    host: PyTorchHost
    #: What a router loss is multiplied by, if not by the model's own coefficient.
    _router_coefficient: float | None = None

    def __init__(
        self,
        model: nn.Module,
        *,
        max_positions: MaxPositions = None,
        optimizer: torch.optim.Optimizer | None = None,
        scaler: torch.amp.GradScaler | None = None,
        teacher: nn.Module | None = None,
        **options: Any,
    ) -> None:
        distilling = [] if teacher is None else DistillationOptions.names()
        known = {"optimizer", "scaler", "teacher", *SkipOptions.names(), *_WEIGHTING, *distilling}
        require_known("Engine", options, known)

        def among(names: Collection[str]) -> dict[str, Any]:
            return {name: options[name] for name in names if name in options}

        self._distillation: DistillationOptions | None = None
        if teacher is not None:
            require_language_model(teacher)
            self._distillation = DistillationOptions(teacher, **among(distilling))
            freeze_beside(model, teacher, "teacher")
        self._skipping = SkipOptions(max_positions=max_positions, **among(SkipOptions.names()))
        self._weighting = WeightingOptions(**among(_WEIGHTING))
        require_language_model(model)
        self.model, self.max_positions = model, self._skipping.fixed_positions
        self.host, self._samplers = PyTorchHost(model, scaler), {}
        self.host.optimizers = [] if optimizer is None else [optimizer]
        self._auto: AutoBound | None = None
        if max_positions == "auto":
            self._auto = self.host.bound = AutoBound(self.host, self.driver)
        #: One for each precision, with and without gradients. Each makes a start-up check.
        self._planners: dict[tuple[bool, torch.dtype | None], Planner] = {}
        self._num_steps = 0

    @cached_property
    def driver(self) -> LoopDriver:
        return LoopDriver(self.host.module)

    def forward_backward(
        self,
        batch: Batch | Sequence[Batch],
        *,
        loss: LossFunction | Loss | None = None,
        temperature: float = 1.0,
        scale: float = 1.0,
        with_metrics: bool = False,
    ) -> StepResult:
        """Add the gradient of ``scale`` × the mean loss over all ranks to ``.grad``.

        The loss is the targets' cross-entropy, or else ``loss(logprobs, batch)``. That function
        gets whole groups of examples with all their columns, and ``logprobs`` at ``temperature``,
        shaped like their labels. It returns one loss for each label, or one for each group. A group
        is one example, unless a ``group`` column gives one integer to several of a mapping.
        """
        spec = self._spec_of(loss, temperature)
        while True:
            had_gradient = any(each.grad is not None for each in self.model.parameters())
            try:
                with self.host.bound.recovering():
                    result = self._train(batch, loss, spec, scale, with_metrics, had_gradient)
            except RepeatStep:
                self._discard_gradient(self.host.ranks.any(had_gradient), "memory ran out")
                continue
            if result is not None:
                return result

    def _train(
        self,
        batch: Batch | Sequence[Batch],
        loss: LossFunction | Loss | None,
        spec: LossSpec,
        scale: float,
        with_metrics: bool,
        had_gradient: bool,
    ) -> StepResult | None:
        """Run a step. Return None if its passes have shown that it has to run again."""
        host = self.host
        with self._planner_in_use(is_trained=True) as planner, torch.enable_grad():
            make_plan, step_loss = partial(self._plan, planner, with_metrics=with_metrics), None
            if loss is None:
                plan = make_plan(batch)
            else:
                step_loss = StepLoss(loss, batch, spec, planner)
                plan = step_loss.plan(partial(make_plan, reads_logprobs=True))
            plan, totals = host.bound.watch(plan, can_meet=True), None
            if with_metrics:
                totals = torch.zeros(self._num_mappings, 3, device=host.device)
            ruled_out = planner.stages.ruled_out
            # The ranks' gradients will be averaged, and their parts should be summed.
            losses, has_another_loss = self._accumulate(
                planner, plan, scale * host.ranks.size, step_loss, totals
            )
            flags = [planner.stages.ruled_out != ruled_out, had_gradient, has_another_loss]
            local_loss, numbers = losses.pop(TOTAL), [*flags, *losses.values()]
            with self._clearing_the_gradient_on_error():
                error = step_loss.error if step_loss else None
                outcome = conclude(self.model, local_loss, host.scaler, host.ranks, numbers, error)

        is_void, had_gradient, has_another_loss = map(any, outcome.numbers[:3])
        if has_another_loss:
            if not had_gradient:
                self.model.zero_grad(set_to_none=True)
            raise _not_cross_entropy(self.driver)
        if is_void:
            self._discard_gradient(had_gradient, "the model's results changed")
            return None
        self._num_steps += 1
        with self._clearing_the_gradient_on_error():
            outcome.require_finite(self._num_steps, planner)
        metrics = [] if totals is None else _means(host.ranks.sum(totals))
        parts = dict(zip(losses, map(fmean, outcome.numbers[3:]), strict=True))
        return StepResult(outcome.loss, plan.token_counts, planner.stages.in_use, metrics, parts)

    def sample(
        self,
        prompts: Sequence[Sequence[int]],
        n: int = 1,
        max_new_tokens: int = 64,
        temperature: float = 1.0,
        seed: int | None = None,
        *,
        stop_tokens: Collection[int] = (),
    ) -> dict[str, Tensor]:
        """Draw ``n`` completions of each prompt, and return them as a batch to train on.

        A completion ends with the model's EOS or one of ``stop_tokens``. Its draws depend on the
        seed, its own number, and its prompt's place among those of all ranks. Without a seed, one
        is taken from the first rank's random state.

        Returns:
            ``input_ids``, ``attention_mask``, ``labels`` with the prompts masked, their
            ``logprobs`` at this temperature, and whether each completion has ``finished``.
        """
        facts, ranks = self.driver.facts, self.host.ranks
        asked, draws = read_prompts(prompts, n, max_new_tokens, seed, self.driver, ranks)
        stops = {*stop_tokens, *facts.stop_tokens}
        completions = self.complete(asked, draws, stops, temperature, self.max_positions)
        batch = collate_completions(asked, completions, is_encoder_decoder=facts.has_decoder)
        batch["labels"][batch["labels"] == IGNORE_INDEX] = self._weighting.ignore_index
        return {
            **batch,
            "logprobs": self.logprobs(batch, temperature=temperature),
            "finished": torch.tensor([completion[-1] in stops for completion in completions]),
        }

    def evaluate(self, batch: Batch | Sequence[Batch]) -> StepResult:
        """Return the mean cross-entropy in evaluation mode, without touching any gradient."""

        def part_of_the_loss(model_pass: ModelPass, rows: Any) -> Tensor | float:
            term = model_pass.predict(rows, LossSpec()).cross_entropy_term()
            return 0.0 if term.is_empty else term.part(plan, scale=1)

        with self._planner_in_use() as planner:
            parts = None
            while parts is None:
                plan = self._plan(planner, batch)
                parts = predict(planner, plan, part_of_the_loss)
        loss = sum(part for (part,) in self.host.ranks.gather([float(sum(parts))]))
        return StepResult(
            loss, {**plan.token_counts, "no_grad_positions": 0}, planner.stages.in_use
        )

    def plan(self, batch: Batch | Sequence[Batch]) -> Plan:
        """Return the ``microbatches`` and ``token_counts`` of a training step on these rows."""
        with self._planner_in_use(is_trained=True) as planner:
            return self._plan(planner, batch)

    def _accumulate(
        self,
        planner: Planner,
        plan: Plan,
        factor: float,
        step_loss: StepLoss | None,
        totals: Tensor | None,
    ) -> tuple[dict[str, float], bool]:
        """Run each microbatch forward and backward, and add any metrics to ``totals``.

        Return this rank's losses by name, and whether the model's own was no cross-entropy.
        """
        host, differences = self.host, [torch.tensor(False, device=self.host.device)]
        sums: dict[str, Any] = defaultdict(float)
        checks_the_loss = step_loss is None and self.driver.has_a_foreign_loss

        def loss_of(step: Step, model_pass: ModelPass, rows: Any) -> Tensor:
            microbatch = model_pass.microbatch
            spec = step.loss_spec(rows, microbatch) if step_loss is None else step_loss.spec
            spec = replace(spec, wants_entropies=spec.wants_entropies or totals is not None)
            with host.autocast(), model_pass.forward():
                outputs = self.model(**model_pass.keywords(rows, with_labels=checks_the_loss))
                predictions = model_pass.read(outputs, spec)
            if step_loss is None:
                terms = model_pass.terms(predictions, spec)
            else:
                terms = step_loss.terms(model_pass.scores(predictions, spec), microbatch, rows)
            terms += model_pass.router_terms(outputs, self._router_coefficient)
            if checks_the_loss and microbatch.targets:
                differences.append(_has_another_loss(self.driver, outputs, predictions))
            if totals is not None:
                _add_metrics(totals, predictions, rows[MAPPING])
            parts = add_up(terms, plan, outputs, scale=factor, live=model_pass.live)
            for name, part in parts.items():
                sums[name] = sums[name] + part.detach()
            return reach(parts[TOTAL])

        stock_microbatches = 1 if self._skipping.max_positions else self._num_mappings
        repeats_dropout = plan.scored_positions > 0 and has_dropout(host.module)
        if repeats_dropout:
            host.warn(*_WITHOUT_DROPOUT)
        with (
            without_dropout(host.module) if repeats_dropout else nullcontext(),
            host.reaching(self.driver.facts.towers) as reach,
            host.bound.checkpointing(),
            planner.running(plan, 0, stock_microbatches) as step,
        ):
            step.run(partial(loss_of, step), takes_gradients=True)
        #: This rank's part of each router loss of the latest step.
        self._router_losses = step.router.losses if step.router else 0.0
        *losses, differs = torch.stack([*sums.values(), torch.stack(differences).any()]).tolist()
        return dict(zip(sums, losses, strict=True)), bool(differs)

    @contextmanager
    def _planner_in_use(self, *, is_trained: bool = False) -> Iterator[Planner]:
        host, key = self.host, (is_trained, self.host.autocast_dtype)
        if is_trained and not any(value.requires_grad for value in self.model.parameters()):
            raise MaskingError("no parameter of the model requires a gradient", "unfreeze some")
        host.reshard()
        if key not in self._planners:
            with torch.inference_mode(False):
                self._planners[key] = self._new_planner(is_trained)
        planner = self._planners[key]
        try:
            planner.stages.rescan()
            yield planner
        finally:
            for runner in planner.runners:
                runner.hooks.close()
            host.reshard()

    def _new_planner(self, is_trained: bool) -> Planner:
        distillation = self._distillation if is_trained else None
        frozen = [(LoopDriver(distillation.teacher), "teacher")] if distillation else []
        options = self._weighting, self._skipping, frozen, distillation
        return Planner.checked(self.host, self.driver, *options, trains=is_trained)

    def _spec_of(self, loss: Any, temperature: float) -> LossSpec:
        """Check the arguments of a step. Return what the head is to compute for ``loss``."""
        spec = loss.spec if isinstance(loss, Loss) else logprobs_at(temperature)
        if not (loss is None or callable(loss) or isinstance(loss, Loss)):
            raise MaskingError(
                f"loss is a {type(loss).__name__}", "give a function of (logprobs, batch)"
            )
        if loss is not None and self._distillation is not None:
            raise MaskingError(
                "loss would take the place of the teacher's term", "use an Engine without a teacher"
            )
        if loss is None and temperature != 1:
            raise MaskingError(
                "temperature is for the logprobs of a loss function", "give loss=, or leave it out"
            )
        return replace(spec, vocabulary=self.vocabulary)

    @contextmanager
    def _clearing_the_gradient_on_error(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            self.model.zero_grad(set_to_none=True)  # A loop that goes on must not step with it.
            self.host.reshard()
            raise

    def _plan_scoring(self, planner: Planner, mappings: Sequence[Batch]) -> Plan:
        return self._plan(planner, mappings, may_move=False, reads_logprobs=True)

    def _plan(
        self,
        planner: Planner,
        batch: Any,
        may_move: bool = True,
        *,
        reads_logprobs: bool = False,
        with_metrics: bool = False,
        joins: bool = True,
    ) -> Plan:
        """Plan a batch. If the caller ``reads_logprobs``, the model's own loss does not matter."""
        planner.measure(lambda: as_the_engine_runs_it(mappings_in(batch)[0], self.driver))

        def read_mappings() -> StepRows:
            measured = self.driver.measured
            if measured and measured.differs_from_cross_entropy and not reads_logprobs:
                raise _not_cross_entropy(self.driver)
            return read_step(batch, planner, numbers_mappings=with_metrics, joins=joins)

        def describe(rows: StepRows) -> list[float]:
            largest = max(part.tokens + part.padding for part in rows.counts)
            width = max(map(width_of, rows.pieces))
            return [largest, len(rows.counts), width, Counts.total(rows.counts).tokens]

        loaded, numbers = self.host.ranks.together(read_mappings, describe, 4)
        #: The most mappings that any rank has in the latest batch.
        largest, self._num_mappings, *sizes = (int(max(x)) for x in zip(*numbers, strict=True))
        self._choose_the_bound(planner, *sizes)

        def read(rows: Any) -> list[ExampleBatch]:
            if rows is not loaded:  # They have come from other ranks, which count them.
                return [planner.read(rows)]
            if len(loaded.pieces) > 1:
                return list(map(planner.read, loaded.pieces))
            padding = Counts.total(loaded.counts).padding
            return [with_padding(planner.read(loaded.pieces[0]), padding)]

        return planner.plan(loaded, self._budget(largest), read, may_move=may_move)

    def _choose_the_bound(self, planner: Planner, width: int, tokens: int) -> None:
        if self._auto is not None and any(each.requires_grad for each in self.model.parameters()):
            self._auto.choose(planner.stages, width, tokens)

    def _budget(self, largest: int) -> Budget:
        """Return what bounds a microbatch, if the largest mapping has so many positions."""
        is_strict = self.max_positions is not None
        return self.host.bound.limit(Budget(None, self.max_positions or largest, is_strict))

    def _discard_gradient(self, had_gradient: bool, cause: str) -> None:
        if had_gradient:
            raise MaskingError(
                f"{cause} in mid-step, so this step's gradient is wrong, and it has been added to "
                "an earlier one",
                "call zero_grad() and repeat those steps, which will now allow for that",
            )
        self.model.zero_grad(set_to_none=True)


@torch.no_grad()
def _add_metrics(totals: Tensor, predictions: HeadOutput, mapping_of_row: Tensor) -> None:
    scores, entropies = predictions.scores(), predictions.entropies()
    values = torch.stack([torch.ones_like(entropies), scores.hits, entropies], dim=1)
    rows = scores.microbatch.targets.rows.to(totals.device, non_blocking=True)
    totals.index_add_(0, mapping_of_row[rows], values.to(totals))


def _means(totals: Tensor) -> list[dict[str, float]]:
    return [
        {"targets": targets, "accuracy": hits / (targets or 1), "entropy": entropy / (targets or 1)}
        for targets, hits, entropy in totals.tolist()
    ]


@torch.no_grad()
def _has_another_loss(driver: ModelDriver, outputs: Any, predictions: HeadOutput) -> Tensor:
    """Return whether the loss in a model's outputs is other than their cross-entropy."""
    assert isinstance(predictions, Predictions)
    loss, router_loss = driver.loss(outputs, None), driver.router_loss(outputs)
    cross_entropies = predictions.cross_entropies()
    assert cross_entropies is not None
    return ~equals_cross_entropy(
        loss if router_loss is None else loss - router_loss, *cross_entropies
    )


def _not_cross_entropy(driver: ModelDriver) -> MaskingError:
    return MaskingError(
        f"the loss of {driver.name} is not the plain cross-entropy of its logits, which is what "
        "the engine trains on",
        "take out what changes it, or train under Composer",
    )
