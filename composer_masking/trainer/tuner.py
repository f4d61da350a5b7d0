"""Serve an objective that replaces the model's loss: run its reference, and log what it finds."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from composer import DataSpec, State
from composer.core import get_precision_context
from composer.utils import model_eval_mode
from torch import Tensor

from composer_masking.batches import Batch
from composer_masking.errors import MaskingError
from composer_masking.heads.base import Head, LossRecipe
from composer_masking.heads.hidden_states import HiddenStates
from composer_masking.heads.model_pass import ModelPass
from composer_masking.loss.forward_pass import ForwardPass
from composer_masking.loss.terms import Term
from composer_masking.loss.vocabulary import require_same_kind
from composer_masking.plan.contents import contents_of
from composer_masking.plan.microbatch import Microbatch
from composer_masking.trainer.options import StepOptions
from composer_masking.trainer.planner import Planner
from composer_masking.trainer.ranks import gather, retry_if_any_rank_is_out_of_memory
from composer_masking.trainer.replicas import declared_replicas
from composer_masking.trainer.rig import Rig
from composer_masking.trainer.scheduling import schedule
from composer_masking.trainer.stages import Stages
from composer_masking.tuning.base import Means, Outputs, Run
from composer_masking.tuning.reference import ROLES, adapters_off

_SLOT = "label_slot"


class Tuner:
    """All ranks must make it together. ``rig`` is the policy's."""

    def __init__(self, planner: Planner, options: StepOptions, rig: Rig) -> None:
        assert options.policy_objective is not None
        self.objective, self._planner, self._rig = options.policy_objective, planner, rig
        self._state = state = planner.state
        self._device = state.device.tensor_to_device(torch.zeros(0)).device
        self.recipe = LossRecipe(
            own_coefficient=None,
            temperature=self.objective.temperature,
            wants_entropies="entropy" in self.objective.logged,
        )
        reference = self.objective.reference and self.objective.reference.load(state, rig.adapter)
        self._frozen = [Rig(state, reference.adapter, options, reference)] if reference else []
        rigs = [rig, *self._frozen]
        self._stages = Stages(options, rigs, state, DataSpec([]), planner.notices, tuple)
        self._hidden = None
        if self.objective.values is not None:
            assert rig.adapter.output_embedding is not None
            self._hidden = HiddenStates(rig.adapter.output_embedding)

    def new_means(self) -> Means:
        means, nothing = (
            Means(self.objective.logged).to(self._device),
            torch.zeros(0, device=self._device),
        )
        means.update(nothing, nothing.long())  # torchmetrics warns of one that is never updated.
        return means

    def summarise(self, *parts: Means) -> dict[str, float]:
        """All ranks must call."""
        means = {name: float(mean) for part in parts for name, mean in part.compute().items()}
        return self.objective.summarise(means)

    def run(self, microbatch_size: Any, *, may_skip: bool = True) -> Run:
        """For the loader that is being read."""
        state, planner = self._state, self._planner
        if (contents := contents_of(state.dataloader)) is None:
            raise MaskingError(
                f"{self.objective.name} reads its rows through the loader masked_finetuning; set "
                "the loader's name to that"
            )
        score = partial(self._score, size=microbatch_size, may_skip=may_skip)

        def score_reference(batch: Batch) -> Tensor:
            if self._frozen:
                return score(batch, self._frozen[0], nullcontext).logprobs
            return score(batch, self._rig, partial(adapters_off, self._rig.adapter.model)).logprobs

        return Run(
            state,
            planner.adapter,
            contents,
            declared_replicas(state),
            rule=partial(planner.adapter.rule, planner.weighting),
            score_policy=lambda batch: score(batch, self._rig, nullcontext),
            score_reference=score_reference,
            gather=partial(gather, state),
        )

    def outputs(
        self, head: Head, outputs: Any, microbatch: Microbatch, *, has_values: bool = True
    ) -> Outputs:
        """From the completed outputs of the latest forward pass."""
        found = head.logprobs(outputs, microbatch, self.recipe)
        columns = [found.values, found.entropies]
        if self._hidden is not None and self.objective.values is not None and has_values:
            columns.append(self.objective.values(self._hidden.take(microbatch.targets)))
        slots = microbatch.weights.flatten().nonzero()[:, 0].to(self._device, non_blocking=True)
        shape = microbatch.weights.shape
        return Outputs(
            *(
                each.new_zeros(shape.numel()).index_put((slots,), each).view(shape)
                for each in columns
            )
        )

    def forget(self) -> None:
        if self._hidden is not None:
            self._hidden.forget()

    def close(self) -> None:
        for rig in self._frozen:
            rig.close()
        if self._hidden is not None:
            self._hidden.handle.remove()

    def _score(
        self,
        batch: Batch,
        rig: Rig,
        setting: Callable[[], AbstractContextManager[Any]],
        *,
        size: Any,
        may_skip: bool,
    ) -> Outputs:
        """Run a model without gradients. Rows stay on their rank, which needs the results."""
        state, planner, shape = self._state, self._planner, batch["labels"].shape
        frozen = [each.adapter for each in self._frozen]
        batch = {**batch, _SLOT: torch.arange(shape.numel()).view(shape)}
        planner.measure(lambda: batch, frozen=frozen)
        for adapter in frozen:
            require_same_kind(planner.adapter, adapter, ROLES)

        def read(rows: Mapping[str, Any]) -> Any:
            return [planner.read(rows, frozen, has_terms=False)]

        plan = schedule(planner, self._stages, read, batch, size, may_skip=may_skip, may_move=False)
        results = torch.zeros(3, shape.numel())
        precision = partial(get_precision_context, state.precision, state.precision_config, False)
        try:
            for microbatch in plan.microbatches if state.fsdp_enabled else plan.cut:
                head = self._stages.head(rig, microbatch)
                run = ModelPass(rig.adapter, head, microbatch, self._device)
                with torch.no_grad(), model_eval_mode(rig.adapter.model), setting(), precision():
                    outputs = run.complete(
                        state.device.batch_to_device(microbatch.batch), self.recipe
                    )
                    found = self.outputs(head, outputs, microbatch, has_values=rig is self._rig)
                scored = microbatch.weights != 0
                for result, column in zip(results, vars(found).values(), strict=True):
                    if column is not None:
                        result[microbatch.batch[_SLOT][scored]] = column.cpu()[scored].float()
        finally:
            rig.forget_weights()
            self.forget()
        if state.dataloader is state.train_dataloader:
            retry_if_any_rank_is_out_of_memory(state)
        return Outputs(*results.view(3, *shape))


class StepTuning:
    """What lasts for one step, which SAM or a retry may pass over several times."""

    def __init__(self, tuner: Tuner, state: State) -> None:
        self._tuner, self._objective, self._state = tuner, tuner.objective, state
        self._of_the_batch, self._of_the_pass = tuner.new_means(), tuner.new_means()
        self._annotated: Batch | None = None

    def expand(self, batch: Batch) -> Batch:
        run = self._tuner.run(self._state.device_train_microbatch_size)
        return self._objective.expand(batch, run, self._of_the_batch)

    def start_pass(self, batch: Batch, microbatch_size: float, may_skip: bool) -> Batch:
        if self._annotated is None:
            run = self._tuner.run(microbatch_size, may_skip=may_skip)
            self._annotated = self._objective.annotate(batch, run, self._of_the_batch)
        self._of_the_pass.reset()
        self._objective.start_pass(self._state)
        return self._annotated

    def terms(self, forward: ForwardPass, batch: Batch) -> list[Term]:
        microbatch = forward.microbatch
        outputs = self._tuner.outputs(forward.head, forward.outputs, microbatch)
        return self._objective.terms(outputs, batch, microbatch.weights, self._of_the_pass)

    def end(self) -> dict[str, float]:
        """All ranks must call. Returns what is to be logged."""
        self._objective.end_step(self._state)
        return self._tuner.summarise(self._of_the_batch, self._of_the_pass)
