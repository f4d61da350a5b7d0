"""Training steps, evaluation and GRPO's scoring, with the trainer's loss above the engine."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from composer_masking.batches import Batch
from composer_masking.config import SkipOptions
from composer_masking.distributed import Ranks
from composer_masking.engine.auto_bound import RepeatStep
from composer_masking.engine.finiteness import conclude
from composer_masking.hosts.transformers.losses import is_known_code, is_trls, what_its_loss_reads
from composer_masking.hosts.transformers.own_loss.bodies import BodyEngine
from composer_masking.hosts.transformers.own_loss.bundles import (
    Bundle,
    cheapest_bundles,
    cost_of,
    work_of,
)
from composer_masking.hosts.transformers.own_loss.rows import (
    LossBatch,
    excerpt,
    labelled,
    read,
    why_unreadable,
)
from composer_masking.hosts.transformers.own_loss.same_loss import Computation, difference
from composer_masking.hosts.transformers.switches import (
    as_a_trial,
    copy_of_state,
    pass_over,
    start_a_step,
    with_prepared_inputs,
)
from composer_masking.hosts.transformers.tally import Tally, counts_of
from composer_masking.patching import patched

# GRPO and RLOO score their samples with this, under the old policy and under the reference.
_SCORING = "_get_per_token_logps_and_entropies"
_HALVES = {
    "input_ids": ("prompt_ids", "completion_ids"),
    "attention_mask": ("prompt_mask", "completion_mask"),
}
# Its arguments, in their order. GRPO's signature does not name them.
_SCORED = ("model", *_HALVES, "logits_to_keep")


class HandBack(Exception):
    """All ranks are to run the trainer's own code, for this reason."""


class OwnLossSteps:
    """Runs a trainer's own loss, on its own batches, with the hidden states that the engine gives.

    Each use is first compared with the trainer alone, and is left to the trainer if it differs.
    """

    def __init__(
        self, trainer: Any, own: dict[str, Callable[..., Any]], options: SkipOptions, tally: Tally
    ) -> None:
        self._trainer, self._own, self._options, self._tally = trainer, own, options, tally
        self._ranks = Ranks.world(trainer.args.device)
        self._engine: BodyEngine | None = None
        #: For each use that has been compared, why it is left to the trainer, or None.
        self._verdicts: dict[str, str | None] = {}
        self._taken: list[Batch] = []
        self._is_in_a_loss = False
        self._frozen_passes = 0

    def training_step(
        self, model: nn.Module, batch: Batch, num_items: Any, coming: list[Batch], is_last: bool
    ) -> Tensor:
        """Take one batch. The step's last runs them all, unless the trainer's own code has to."""
        trainer, is_first = self._trainer, not self._taken
        if is_first:
            self._started, self._loss = time.perf_counter(), torch.zeros((), device=self._device)
            self._reads = what_its_loss_reads(trainer)
            start_a_step(trainer, model)
        with self._scoring_on_the_engine():
            batch = trainer._prepare_inputs(batch)  # GRPO samples here.
        if is_first:
            self._reason = self._why_not_trained(model, batch, num_items)
        batches = self._taken = [*self._taken, batch]
        loss = torch.zeros((), device=self._device)
        if self._reason:
            self._tally.hand_back(self._counts_of([batch]), self._reason, is_last=is_last)
            loss = self._own_step(model, num_items, batch)
        else:
            pass_over(trainer, self._own["training_step"], model, batch)
            loss = self._run_step(model, num_items, batches) if is_last else loss
        self._loss += loss
        if is_last:
            self._taken = []
            outcome = conclude(model, self._loss, trainer.accelerator.scaler, self._ranks)
            outcome.require_finite(trainer.state.global_step + 1)
            if times := getattr(trainer, "_metrics", {}).get("train", {}).get("step_time"):
                times[-1] = time.perf_counter() - self._started
        return loss

    def prediction_step(
        self, model: nn.Module, inputs: Any, prediction_loss_only: bool, *args: Any, **kwargs: Any
    ) -> Any:
        """Evaluate a batch, on the engine unless a metric gets its logits."""
        own, compute_loss = self._own["prediction_step"], self._trainer.compute_loss
        self._reads = what_its_loss_reads(self._trainer)

        def on_the_engine(model: nn.Module, inputs: Batch, *args: Any, **kwargs: Any) -> Any:
            def loss(batch: Batch) -> Any:
                return compute_loss(model, batch, *args, **kwargs)

            return self._without_gradients("evaluation", loss, inputs)

        drops_logits = prediction_loss_only and is_known_code(own)
        with (
            self._scoring_on_the_engine(),
            patched(self._trainer, compute_loss=on_the_engine if drops_logits else compute_loss),
        ):
            return own(model, inputs, prediction_loss_only, *args, **kwargs)

    @property
    def _device(self) -> torch.device:
        return self._trainer.args.device

    # Training.

    def _why_not_trained(self, model: nn.Module, batch: Batch, num_items: Any) -> str | None:
        def own(batches: Sequence[Batch]) -> list[Any]:
            losses = []
            for each in batches:
                self._trainer.accelerator.sync_gradients = each is batches[-1]
                losses.append(self._own_step(model, num_items, each))
            return losses

        def ours(batches: Sequence[Batch]) -> list[Any]:
            for each in batches:
                pass_over(self._trainer, self._own["training_step"], model, each)
            return self._train(model, num_items, batches, is_a_trial=True)

        try:
            self._require_the_same("training", model, batch, own, ours)
        except HandBack as reason:
            return str(reason)
        return None

    def _own_step(self, model: nn.Module, num_items: Any, batch: Batch) -> Tensor:
        with with_prepared_inputs(self._trainer):
            return self._own["training_step"](model, {**batch}, num_items)

    def _loss_step(self, model: nn.Module, num_items: Any, num_batches: int) -> Callable[..., Any]:
        """Return what runs the loss of each batch in turn, forward and backward."""
        from transformers import Trainer

        trainer, are_last = self._trainer, iter([False] * (num_batches - 1) + [True])

        def step(batch: Batch) -> Tensor:
            trainer.accelerator.sync_gradients = next(are_last)
            with with_prepared_inputs(trainer):
                return Trainer.training_step(trainer, model, batch, num_items)

        return step

    def _run_step(self, model: nn.Module, num_items: Any, batches: Sequence[Batch]) -> Tensor:
        state, reason = copy_of_state(self._trainer), None
        try:
            with self._engine_of(model).host.bound.recovering():
                return torch.stack(self._train(model, num_items, batches)).sum()
        except HandBack as error:
            reason = str(error)
        except RepeatStep:
            pass
        vars(self._trainer).update(state)
        model.zero_grad(set_to_none=True)
        if reason is None:
            return self._run_step(model, num_items, batches)
        self._tally.hand_back(self._counts_of(batches), reason, is_last=True)
        step, losses = self._loss_step(model, num_items, len(batches)), []
        for number, batch in enumerate(batches, 1):
            with self._engine_of(model).host.gradient_sync(is_last=number == len(batches)):
                losses.append(step({**batch}))
        return torch.stack(losses).sum()

    def _train(
        self, model: nn.Module, num_items: Any, batches: Sequence[Batch], is_a_trial: bool = False
    ) -> list[Any]:
        engine, trainer, losses = self._engine_of(model), self._trainer, list[Any]()
        with self._read_for_the_loss("training", engine, batches) as (
            loss_batches,
            largest,
            bundles,
        ):
            is_bounded = engine.bound_by(loss_batches, largest)
            bundles += cheapest_bundles(engine, loss_batches, self._frozen_passes)
            counts = self._tally.sum(self._counts_of(batches))
            trainers_work = work_of(
                engine, counts["body_positions"], len(batches), self._frozen_passes
            )
            is_cheaper = cost_of(engine, self._frozen_passes, bundles) <= trainers_work
            if not (is_cheaper or is_a_trial or is_bounded):
                raise HandBack("its batches have next to nothing to skip")
            step, host = self._loss_step(model, num_items, len(batches)), engine.host
            for number, bundle in enumerate(bundles):
                seed = hash(
                    (trainer.args.seed, trainer.state.global_step, self._ranks.rank, number)
                )
                # The trainer's loss makes collectives of its own.
                host.bound.watch(bundle.plans[0], can_meet=False)
                with host.gradient_sync(is_last=bundle is bundles[-1]), host.bound.checkpointing():
                    losses += bundle.train(step, seed, has_routers=self._reads_routers(engine))
            self._frozen_passes = int(self._ranks.gather([bundle.passes_without_gradients])[0][0])
        if not is_a_trial:
            self._tally.note(counts | self._work_of(bundles), self._stages)
        return losses

    def _counts_of(self, batches: Sequence[Batch]) -> list[dict[str, int]]:
        assert self._engine is not None
        return [counts_of(each, self._engine.model, self._engine.driver.facts) for each in batches]

    def _work_of(self, bundles: Sequence[Bundle]) -> dict[str, int]:
        plans = [bundle.plans[0] for bundle in bundles]
        twice = (bundle.plans[0].body_positions for bundle in bundles if not bundle.is_one_pass)
        given = [
            labelled(each.batch)[0]["input_ids"]
            for bundle in bundles
            for each in bundle.loss_batches
        ]
        return {
            "body_positions": sum(plan.body_positions for plan in plans),
            "no_grad_positions": sum(twice) + sum(plan.kept_positions for plan in plans),
            "shared_positions": sum(plan.shared_positions for plan in plans),
            **self._tally.sum([{"head_positions": tokens.numel()} for tokens in given]),
        }

    # Evaluation and scoring.

    @contextmanager
    def _scoring_on_the_engine(self) -> Iterator[None]:
        own = getattr(self._trainer, _SCORING, None)

        def score(*args: Any, **named: Any) -> Any:
            assert own is not None
            if self._is_in_a_loss or torch.is_grad_enabled():
                return own(*args, **named)
            given = dict(zip((*_SCORED, "batch_size"), args, strict=False)) | named
            if len(given) < len(args) + len(named) or not given.keys() >= {*_SCORED}:
                tables = [each for each in (*args, *named.values()) if torch.is_tensor(each)]
                at_once = max((each.shape[:2].numel() for each in tables), default=0)
                self._tally.leave_scoring(
                    at_once, "it is called in a way that attach does not know"
                )
                return own(*args, **named)
            model, batch = given.pop("model"), {**given}

            def on(batch: Batch) -> Any:
                rows = {key: torch.cat([batch[x] for x in _HALVES[key]], 1) for key in _HALVES}
                rows["logits_to_keep"] = batch["completion_ids"].shape[1]
                return own(model, **rows, **{key: batch[key] for key in given.keys() - {*_SCORED}})

            width = batch.pop("logits_to_keep")
            for key, halves in _HALVES.items():
                batch.update(zip(halves, batch.pop(key).tensor_split([-width], 1), strict=True))
            return self._without_gradients("scoring", on, batch)

        is_sampled = own is not None and is_trls(self._trainer, "GRPO", "RLOO")
        with patched(self._trainer, **{_SCORING: score}) if is_sampled else nullcontext():
            yield

    def _without_gradients(self, use: str, loss: Callable[[Batch], Any], batch: Batch) -> Any:
        model = self._trainer.model_wrapped

        def ours(batches: Sequence[Batch]) -> list[Any]:
            engine = self._engine_of(model)
            with self._read_for_the_loss(use, engine, batches) as (loss_batches, largest, bundles):
                # GRPO scores all its samples in one call, a few rows at a time.
                rows = len(loss_batches[0].rows[0].mapping["labels"])
                at_once = min(batch.get("batch_size") or rows, rows)
                engine.bound_by(loss_batches, largest * at_once // rows)
                bundles.append(Bundle(engine, loss_batches))
                return bundles[0].score(loss)

        state = copy_of_state(self._trainer)
        with patched(self, _is_in_a_loss=True):
            try:
                self._require_the_same(use, model, batch, partial(_each, loss), ours)
                return ours([batch])[0]
            except HandBack as reason:
                vars(self._trainer).update(state)
                if use == "scoring":
                    at_once = labelled(batch)[0]["input_ids"][: batch.get("batch_size")]
                    self._tally.leave_scoring(at_once.numel(), str(reason))
            return loss(batch)

    # Both.

    def _engine_of(self, model: nn.Module) -> BodyEngine:
        if self._engine is None or self._engine.model is not model:
            self._engine = BodyEngine(self._trainer, model, self._options)
        return self._engine

    def _reads_routers(self, engine: BodyEngine) -> bool:
        is_on = getattr(engine.driver.facts.config, "output_router_logits", False)
        return bool(is_on or getattr(self._trainer, "aux_loss_enabled", False))

    @contextmanager
    def _read_for_the_loss(
        self, use: str, engine: BodyEngine, batches: Sequence[Batch]
    ) -> Iterator[tuple[list[LossBatch], int, list[Bundle]]]:
        """Yield the batches as read, the positions of the largest, and a list for their bundles."""
        with engine.in_use(is_trained=use == "training") as planner:
            reads = self._reads
            is_unusual = reads == "targets" and not engine.has_a_plain_loss
            has_routers = use != "scoring" and self._reads_routers(engine)
            if has_routers or is_unusual or not self._options.sparse_logits:
                reads = "positions"
            reasons = (engine.why_not(batch) or why_unreadable(batch, reads) for batch in batches)
            self._hand_back_for(next(filter(None, reasons), None))
            loss_batches, bundles = [read(batch, reads) for batch in batches], list[Bundle]()
            sizes = (rows.mapping["labels"].numel() for each in loss_batches for rows in each.rows)
            (largest,) = max(self._ranks.gather([max(sizes)]))
            yield loss_batches, int(largest), bundles
            self._stages = tuple(each for each in planner.stages.in_use if each != "balance_ranks")
            if any(bundle.ruled_out != engine.ruled_out for bundle in bundles):
                bundles[0].fault = "the model's results changed in mid-step"
            self._hand_back_for(next(filter(None, (bundle.fault for bundle in bundles)), None))

    def _hand_back_for(self, reason: str | None) -> None:
        if reason := self._ranks.first(reason):
            raise HandBack(reason)

    def _require_the_same(
        self, use: str, model: nn.Module, batch: Batch, own: Computation, ours: Computation
    ) -> None:
        """Compare a use with the trainer alone, on an excerpt of the first batch that allows it."""
        trainer, engine = self._trainer, self._engine_of(model)
        if use not in self._verdicts:
            with self._read_for_the_loss(use, engine, [batch]) as (loss_batches, largest, bundles):
                engine.bound_by(loss_batches, largest)
                bundles.append(Bundle(engine, loss_batches))  # This ends the start-up check.
            batches = [excerpt(batch, 4), excerpt(batch, 2)]
            trains = use == "training"
            reason = difference(trainer, engine, batches, own, ours, trains=trains)
            self._verdicts[use] = reason
            if trains and not reason and trainer.accelerator.mixed_precision != "no":
                with as_a_trial(trainer, model):  # This shows where it has autocast.
                    ours(batches)
        if reason := self._verdicts[use]:
            raise HandBack(reason)


def _each(loss: Callable[[Batch], Any], batches: Sequence[Batch]) -> list[Any]:
    return [loss({**batch}) for batch in batches]
