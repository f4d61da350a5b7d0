"""The Engine: log-probabilities, the exact gradient of a step, and samples, in a plain loop."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, fields, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from composer_masking.batches import Batch
from composer_masking.config import IGNORE_INDEX, DistillationOptions, SkipOptions, WeightingOptions
from composer_masking.counting import Counts
from composer_masking.engine.group_loss import GroupLoss, LossFunction
from composer_masking.engine.inputs import (
    MAPPING,
    LoopAdapter,
    StepRows,
    as_the_engine_runs_it,
    mappings_in,
    read_prompts,
    read_step,
)
from composer_masking.engine.pytorch import PyTorchHost
from composer_masking.engine.runner import ModelRunner
from composer_masking.engine.sampler import Sampler
from composer_masking.engine.slots import LabelSlots, slots_of
from composer_masking.engine.step import StepRunner
from composer_masking.errors import MaskingError, require_known, require_positive
from composer_masking.families.adapter import Adapter
from composer_masking.families.switches import freeze_beside, has_dropout, in_mode, without_dropout
from composer_masking.families.transformer import Transformer
from composer_masking.heads.base import HeadOutput, LossSpec, Predictions
from composer_masking.loss import ROUTER, TOTAL, add_up, equals_cross_entropy
from composer_masking.objectives.distillation import DistillationObjective
from composer_masking.plan.costs import Budget
from composer_masking.plan.examples import ExampleBatch, with_padding
from composer_masking.plan.plan import Plan
from composer_masking.plan.rows import collate_completions

_SKIPPING = {option.name for option in fields(SkipOptions)}
# The other two describe a ComposerModel's own loss and batches.
_WEIGHTING = {option.name for option in fields(WeightingOptions)} - {"terms", "target_key"}
_DISTILLING = {option.name for option in fields(DistillationOptions)}
_WITHOUT_DROPOUT = (
    "a step in which some group does not fit a microbatch runs without dropout, as that group runs "
    "twice and must give the same results; raise max_positions, or call disable_dropout(model)"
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


class Engine:
    """Score, train and sample a language model, running only the positions that are needed.

    A batch is this rank's examples of one step: a mapping of tensors with ``input_ids``, ``labels``
    and optionally ``attention_mask`` and ``loss_mask``, or a list of such mappings. All ranks must
    make the same calls. For mixed precision, make them under ``torch.autocast``.

    Args:
        model: A Hugging Face causal or seq2seq model, on its device. It may have LoRA adapters and
            gradient checkpointing, and be under DDP or FSDP2.
        max_positions: The most positions in one microbatch, which may be fewer than a row has. By
            default it is the size of the largest mapping on any rank, padding included.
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

    def __init__(
        self,
        model: nn.Module,
        *,
        max_positions: int | None = None,
        scaler: torch.amp.GradScaler | None = None,
        teacher: nn.Module | None = None,
        **options: Any,
    ) -> None:
        distilling = set() if teacher is None else _DISTILLING
        require_known(
            "Engine", options, {"scaler", "teacher", *_SKIPPING, *_WEIGHTING, *distilling}
        )
        self._distillation: DistillationOptions | None = None
        if teacher is not None:
            require_language_model(teacher)
            given = {key: options.pop(key) for key in distilling & options.keys()}
            self._distillation = DistillationOptions(teacher, **given)
            freeze_beside(model, teacher, "teacher")
        switches = {key: options.pop(key) for key in _SKIPPING & options.keys()}
        self._skipping = SkipOptions(max_positions=max_positions, **switches)
        self._weighting = WeightingOptions(**options)
        require_language_model(model)
        self.model, self.max_positions = model, max_positions
        self._host = PyTorchHost(model, scaler)
        self._steps: dict[tuple[bool, torch.dtype | None], StepRunner] = {}
        self._samplers: dict[tuple[float, torch.dtype | None], Sampler] = {}
        self._num_steps = 0

    def logprobs(self, batch: Batch | Sequence[Batch], *, temperature: float = 1.0) -> Any:
        """Return each target's log-probability in evaluation mode, without gradients.

        The result is shaped like ``labels``, on their device, and 0 where there is no target. A
        list of mappings gives a list of results.
        """
        spec = _logprobs_at(temperature)
        with self._running(is_trained=False) as step:
            slots, _ = self._host.ranks.together(lambda: LabelSlots(mappings_in(batch)))
            while (scores := self._score(step, slots, spec)) is None:
                pass
        values, _ = scores
        pairs = zip(
            slots.like_the_labels(values),
            [batch] if isinstance(batch, Mapping) else batch,
            strict=True,
        )
        results = [result.to(mapping["labels"].device) for result, mapping in pairs]
        return results[0] if isinstance(batch, Mapping) else results

    def forward_backward(
        self,
        batch: Batch | Sequence[Batch],
        *,
        loss: LossFunction | None = None,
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
        host, spec = self._host, _logprobs_at(temperature)
        self._require_one_loss(loss, temperature)
        with self._running(is_trained=True) as step, torch.enable_grad(), ExitStack() as stack:
            had_gradient = any(parameter.grad is not None for parameter in self.model.parameters())
            groups, scored = None, 0
            if loss is None:
                plan, num_mappings = self._plan(step, batch, numbers_mappings=with_metrics)
            else:
                groups, plan, num_mappings, scored = self._plan_groups(
                    step, batch, loss, spec, with_metrics
                )
            if scored and has_dropout(host.module):
                host.warn(_WITHOUT_DROPOUT)
                stack.enter_context(without_dropout(host.module))
            totals = torch.zeros(num_mappings, 3, device=host.device) if with_metrics else None
            step.start_pass(plan, 1 if self.max_positions else num_mappings)
            # The ranks' gradients will be averaged, and their parts should be summed.
            factor = scale * host.ranks.size
            local_loss, has_another_loss = self._accumulate(
                step, plan, factor, groups, spec, totals
            )
            flags = [step.skipped_too_much(), had_gradient, has_another_loss]
            with self._clearing_the_gradient_on_error():
                outcome = step.finalize(local_loss, flags, groups.error if groups else None)

        must_retry, had_gradient, has_another_loss = map(any, outcome.numbers)
        if has_another_loss:
            if not had_gradient:
                self.model.zero_grad(set_to_none=True)
            raise _not_cross_entropy(step.adapter)
        if must_retry:
            self._discard_gradient(had_gradient)
            return self.forward_backward(
                batch, loss=loss, temperature=temperature, scale=scale, with_metrics=with_metrics
            )
        self._num_steps += 1
        with self._clearing_the_gradient_on_error():
            step.require_finite(outcome, self._num_steps)
        counts = {**plan.token_counts, "no_grad_positions": plan.kept_positions + scored}
        metrics = [] if totals is None else _means(host.ranks.sum(totals))
        return StepResult(outcome.loss, counts, step.planner.stages.in_use, metrics)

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
        host, spec = self._host, _logprobs_at(temperature)
        with self._running(is_trained=False) as step:
            transformer = step.adapter.transformer
            assert transformer is not None
            asked, draws = read_prompts(prompts, n, max_new_tokens, seed, step.adapter, host.ranks)
            if (key := (temperature, host.autocast_dtype)) not in self._samplers:
                self._samplers[key] = Sampler(
                    host, step.adapter, self._skipping, spec, self.max_positions
                )
            stops = {*stop_tokens, *transformer.stop_tokens}
            completions = self._samplers[key](asked, draws, stops)
        batch = collate_completions(asked, completions, is_encoder_decoder=transformer.has_decoder)
        batch["labels"][batch["labels"] == IGNORE_INDEX] = self._weighting.ignore_index
        return {
            **batch,
            "logprobs": self.logprobs(batch, temperature=temperature),
            "finished": torch.tensor([completion[-1] in stops for completion in completions]),
        }

    def evaluate(self, batch: Batch | Sequence[Batch]) -> StepResult:
        """Return the mean cross-entropy in evaluation mode, without touching any gradient."""
        host = self._host
        with self._running(is_trained=False) as step, in_mode(host.module, training=False):
            plan, local_loss = self._plan(step, batch)[0], torch.zeros((), device=host.device)
            with torch.no_grad(), host.autocast():
                for _, predictions in step.planner.predict(step.runner, plan, LossSpec()):
                    if not (term := predictions.cross_entropy_term()).is_empty:
                        local_loss = local_loss + term.part(plan, scale=1)
                    del predictions  # Or its logits would stay while the next ones are made.
            ranks = host.ranks.gather([float(local_loss), step.skipped_too_much()])
        losses, must_retry = zip(*ranks, strict=True)
        if any(must_retry):
            return self.evaluate(batch)
        counts = {**plan.token_counts, "no_grad_positions": 0}
        return StepResult(sum(losses), counts, step.planner.stages.in_use)

    def plan(self, batch: Batch | Sequence[Batch]) -> Plan:
        """Return the ``microbatches`` and ``token_counts`` of a training step on these rows."""
        with self._running(is_trained=True) as step:
            return self._plan(step, batch)[0]

    def _accumulate(
        self,
        step: StepRunner,
        plan: Plan,
        factor: float,
        groups: GroupLoss | None,
        logprobs: LossSpec,
        totals: Tensor | None,
    ) -> tuple[Tensor, bool]:
        """Run each microbatch forward and backward, and add any metrics to ``totals``.

        Return this rank's loss, and whether the model's own was seen to be no cross-entropy.
        """
        host, local_loss = self._host, torch.zeros((), device=self._host.device)
        checks_the_loss = groups is None and step.adapter.has_a_foreign_loss
        has_another_loss: Tensor | bool = False
        for index, microbatch in enumerate(plan.microbatches):
            step.prepare(plan, index)
            run, rows = step.model_pass(microbatch), host.to_device(microbatch.batch)
            with host.gradient_sync(is_last=index == plan.num_microbatches - 1):
                spec = step.loss_spec(rows, microbatch, plan) if groups is None else logprobs
                spec = replace(spec, wants_entropies=totals is not None)
                with host.autocast(), run.forward():
                    outputs = self.model(**run.keywords(rows, with_labels=checks_the_loss))
                    predictions = run.read(outputs, spec)
                    terms = run.terms(predictions, spec) if groups is None else []
                if groups is not None:
                    terms.append(groups.term(predictions.logprobs(spec).values, microbatch))
                terms += run.router_terms(outputs)
                if checks_the_loss and microbatch.targets:
                    has_another_loss |= _has_another_loss(step.adapter, outputs, predictions)
                if totals is not None:
                    _add_metrics(totals, predictions, rows[MAPPING])
                parts = add_up(terms, plan, outputs, scale=factor, live=run.live)
                del outputs, predictions, terms  # The logits need not outlive the forward pass.
                with run.backward():
                    host.backward(parts[TOTAL])
            # A group's term has the gradient of its loss, but not the value.
            local_loss = local_loss + (
                parts[TOTAL].detach() if groups is None else parts.get(ROUTER, 0)
            )
        return local_loss + (factor * groups.value if groups else 0), bool(has_another_loss)

    def _plan_groups(
        self, step: StepRunner, batch: Any, loss: LossFunction, spec: LossSpec, with_metrics: bool
    ) -> tuple[GroupLoss, Plan, int, int]:
        """Plan a step of the user's loss, and differentiate that for the groups that are split.

        The last two results are the most mappings of any rank, and the positions run for that.
        """
        ranks = self._host.ranks
        groups, counts = ranks.together(
            lambda: GroupLoss(loss, LabelSlots(mappings_in(batch)), self._host),
            lambda made: [made.num_groups],
            1,
        )
        plan, num_mappings = self._plan(
            step, groups.marked(), numbers_mappings=with_metrics, reads_logprobs=True
        )
        is_split = groups.read_plan(plan, int(sum(count for (count,) in counts)))
        logprobs, scored = torch.zeros(len(is_split)), 0
        if any(has_some for (has_some,) in ranks.gather([bool(is_split.any())])):
            if (scores := self._score(step, groups.slots, spec, only=is_split)) is None:
                return self._plan_groups(step, batch, loss, spec, with_metrics)
            logprobs, scored = scores
        groups.start(is_split.nonzero()[:, 0], logprobs[is_split])
        return groups, plan, num_mappings, scored

    def _score(
        self, step: StepRunner, slots: LabelSlots, spec: LossSpec, only: Tensor | None = None
    ) -> tuple[Tensor, int] | None:
        """Return each slot's log-probability, and how many positions all ranks have run.

        Return None if the pass has shown that the model allows less skipping than was planned.
        """
        host, places, values = self._host, [torch.zeros(0).long()], [torch.zeros(0)]
        plan, _ = self._plan(step, slots.numbered(only), reads_logprobs=True)
        with torch.no_grad(), in_mode(host.module, training=False), host.autocast():
            for microbatch, predictions in step.planner.predict(step.runner, plan, spec):
                places.append(slots_of(microbatch))
                values.append(predictions.logprobs(spec).values.cpu())
                del predictions  # Or its logits would stay while the next ones are made.
        host.reshard()
        if any(must_retry for (must_retry,) in host.ranks.gather([step.skipped_too_much()])):
            return None
        found = torch.cat(values)
        return found.new_zeros(len(slots)).index_put(
            (torch.cat(places),), found
        ), plan.body_positions

    @contextmanager
    def _running(self, *, is_trained: bool) -> Iterator[StepRunner]:
        """Lend the model to a StepRunner. Its start-up check is made once for each precision."""
        host, key = self._host, (is_trained, self._host.autocast_dtype)
        if is_trained and not any(value.requires_grad for value in self.model.parameters()):
            raise MaskingError("no parameter of the model requires a gradient", "unfreeze some")
        host.reshard()
        if key not in self._steps:
            with torch.inference_mode(False):
                adapter = LoopAdapter(host.module)
                teacher = self._teacher_of(adapter) if is_trained else None
                self._steps[key] = StepRunner(
                    host,
                    adapter,
                    self._weighting,
                    self._skipping,
                    is_trained=is_trained,
                    teacher=teacher,
                )
        step = self._steps[key]
        try:
            step.rescan()
            step.skipped_too_much()  # What has changed since the last step is known in time.
            step.watch_hooks()
            yield step
        finally:
            step.end_pass()
            step.stop_watching_hooks()
            host.reshard()

    def _teacher_of(self, student: Adapter) -> tuple[ModelRunner, DistillationObjective] | None:
        if (options := self._distillation) is None:
            return None
        teacher = LoopAdapter(options.teacher)
        is_sharded = any(isinstance(module, FSDPModule) for module in teacher.model.modules())
        runner = ModelRunner(
            self._host, teacher, self._skipping, role="teacher", is_sharded=is_sharded
        )
        return runner, DistillationObjective(options, student, teacher)

    def _require_one_loss(self, loss: LossFunction | None, temperature: float) -> None:
        if loss is not None and self._distillation is not None:
            raise MaskingError(
                "loss would take the place of the teacher's term", "use an Engine without a teacher"
            )
        if loss is None and temperature != 1:
            raise MaskingError(
                "temperature is for the logprobs of a loss function", "give loss=, or leave it out"
            )

    @contextmanager
    def _clearing_the_gradient_on_error(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            self.model.zero_grad(set_to_none=True)  # A loop that goes on must not step with it.
            self._host.reshard()
            raise

    def _plan(
        self,
        step: StepRunner,
        batch: Any,
        *,
        numbers_mappings: bool = False,
        reads_logprobs: bool = False,
    ) -> tuple[Plan, int]:
        """Return the plan, and the most mappings that any rank has.

        If the caller ``reads_logprobs``, rows stay on their rank, and the model's own loss is moot.
        """
        planner = step.planner
        planner.measure(lambda: as_the_engine_runs_it(mappings_in(batch)[0], step.adapter))

        def read_mappings() -> StepRows:
            measured = step.adapter.measured
            if measured and measured.differs_from_cross_entropy and not reads_logprobs:
                raise _not_cross_entropy(step.adapter)
            return read_step(batch, planner, numbers_mappings=numbers_mappings)

        def describe(own: StepRows) -> list[float]:
            return [max(part.tokens + part.padding for part in own.counts), len(own.counts)]

        own, numbers = self._host.ranks.together(read_mappings, describe, 2)
        largest, num_mappings = (int(max(column)) for column in zip(*numbers, strict=True))
        is_strict = self.max_positions is not None
        budget = Budget(
            None, self.max_positions or largest, is_strict, splits_groups=reads_logprobs
        )

        def read(rows: Any) -> list[ExampleBatch]:
            if rows is not own:  # They have come from other ranks, which count them.
                return [planner.read(rows)]
            if len(own.pieces) > 1:
                return list(map(planner.read, own.pieces))
            return [with_padding(planner.read(own.pieces[0]), Counts.total(own.counts).padding)]

        return step.plan(own, budget, read, may_move=not reads_logprobs), num_mappings

    def _discard_gradient(self, had_gradient: bool) -> None:
        if had_gradient:
            raise MaskingError(
                "the model's results changed in mid-step, so this step's gradient is wrong, and it "
                "has been added to an earlier one",
                "call zero_grad() and repeat those steps, which will now skip less",
            )
        self.model.zero_grad(set_to_none=True)


def _logprobs_at(temperature: float) -> LossSpec:
    return LossSpec(own_coefficient=None, temperature=require_positive("temperature", temperature))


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


def require_language_model(model: Any) -> None:
    transformer = Transformer.inside(model) if isinstance(model, nn.Module) else None
    is_composers = hasattr(model, "eval_forward")
    if transformer is None or is_composers or "labels" not in transformer.forward_args:
        raise MaskingError(
            f"the model is a {type(model).__name__}",
            "give a Hugging Face model with an LM head, such as one from AutoModelForCausalLM or "
            "AutoModelForSeq2SeqLM",
        )
    has_coefficient = transformer.router_coefficient_name is not None
    if transformer.has_router_loss and not (has_coefficient and transformer.returns_a_mapping):
        raise MaskingError(
            f"the engine cannot find the router loss of {transformer.name} in its outputs",
            "set return_dict=True in its config, or turn that loss off with "
            "output_router_logits=False",
        )


@torch.no_grad()
def _has_another_loss(adapter: Adapter, outputs: Any, predictions: HeadOutput) -> Tensor:
    """Return whether the loss in a model's outputs is other than their cross-entropy."""
    assert isinstance(predictions, Predictions)
    loss, router_loss = adapter.loss(outputs, None), adapter.router_loss(outputs)
    cross_entropies = predictions.cross_entropies()
    assert cross_entropies is not None
    return ~equals_cross_entropy(
        loss if router_loss is None else loss - router_loss, *cross_entropies
    )


def _not_cross_entropy(adapter: Adapter) -> MaskingError:
    return MaskingError(
        f"the loss of {adapter.name} is not the plain cross-entropy of its logits, which is what "
        "the engine trains on",
        "take out what changes it, or train under Composer",
    )
