"""The verbs that take no gradient, under any host: score targets, and sample completions."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from composer_masking.batches import Batch
from composer_masking.engine.host import Host, Result
from composer_masking.engine.inputs import mappings_in
from composer_masking.engine.model_pass import ModelPass, Scores
from composer_masking.engine.planner import Planner
from composer_masking.engine.sampler import Sampler
from composer_masking.engine.slots import SLOT, count_slots, numbered, slots_of
from composer_masking.errors import require_positive
from composer_masking.heads.base import LossSpec
from composer_masking.masks import MaskRule
from composer_masking.models.driver import ModelDriver
from composer_masking.models.switches import in_mode
from composer_masking.plan.plan import Plan


class Verbs(ABC):
    """One model as an objective uses it. All ranks must make each call, each with its own rows."""

    host: Host
    #: How many entries of the logits are tokens, if the rest are padding that is left out.
    vocabulary: int | None = None
    _samplers: dict[Any, Sampler]
    #: Which of the planner's models this is.
    _model_number = 0

    @property
    @abstractmethod
    def driver(self) -> ModelDriver: ...

    def logprobs(self, batch: Batch | Sequence[Batch], *, temperature: float = 1.0) -> Any:
        """Return each target's log-probability in evaluation mode, without gradients.

        The result is shaped like ``labels``, on their device, and 0 where there is no target. A
        list of mappings gives a list of results.
        """
        results = [each.logprobs for each in self.scores(batch, logprobs_at(temperature))]
        return results[0] if isinstance(batch, Mapping) else results

    def scores(self, batch: Any, spec: LossSpec) -> list[Scores]:
        """Return the ``logprobs`` of each mapping, with any entropies and values of ``spec``."""
        spec, table = replace(spec, vocabulary=self.vocabulary), None
        with self._planner_in_use() as planner:
            mappings, _ = self.host.ranks.together(lambda: numbered(mappings_in(batch)))
            while table is None:
                plan = self._plan_scoring(planner, mappings)
                table = score(planner, plan, count_slots(mappings), spec, self._model_number)
        pairs = zip([batch] if isinstance(batch, Mapping) else batch, mappings, strict=True)
        return [Scores(*table[:, each[SLOT]].to(rows["labels"].device)) for rows, each in pairs]

    def complete(
        self,
        prompts: list[list[int]],
        draws: Tensor,
        stops: set[int],
        temperature: float,
        batch_size: int | None,
    ) -> list[list[int]]:
        """Sample one completion of each prompt, at most ``batch_size`` of them at a time.

        ``draws`` is uniform in [0, 1), of shape (prompts, most tokens), and decides each token.
        """
        with self._planner_in_use() as planner:
            if (key := (temperature, batch_size, self.host.autocast_dtype)) not in self._samplers:
                spec = replace(logprobs_at(temperature), vocabulary=self.vocabulary)
                self._samplers[key] = Sampler(
                    self.host, self.driver, planner.stages.wanted, spec, batch_size
                )
            return self._samplers[key](prompts, draws, stops)

    def mask_rule(self, batch: Batch) -> MaskRule:
        """Return the rule that says which of a batch's labels are targets."""
        with self._planner_in_use() as planner:
            planner.measure(lambda: batch)
            return self.driver.rule(planner.weighting, batch)

    @abstractmethod
    def _planner_in_use(self) -> AbstractContextManager[Planner]:
        """Return the context in which the model runs without gradients, and its planner."""

    @abstractmethod
    def _plan_scoring(self, planner: Planner, mappings: Sequence[Batch]) -> Plan:
        """Plan this rank's mappings, whose rows stay on this rank."""


def logprobs_at(temperature: float) -> LossSpec:
    """Return the spec that asks a head for log-probabilities, in place of the model's loss."""
    return LossSpec(own_coefficient=None, temperature=require_positive("temperature", temperature))


def predict(
    planner: Planner, plan: Plan, read: Callable[[ModelPass, Any], Result], model_number: int = 0
) -> list[Result] | None:
    """Return ``read(model_pass, batch)`` for each microbatch, in evaluation mode.

    Return None on all ranks if the passes have shown on any that the model allows less skipping
    than was planned, or fewer positions. The caller then plans again.
    """
    host, ruled_out = planner.host, planner.stages.ruled_out
    with (
        torch.no_grad(),
        in_mode(planner.runners[model_number].driver.model, training=False),
        host.autocast(allows_fp8=False),
    ):
        results = planner.run_without_gradients(plan, read, model_number)
    host.after_inference()
    return None if host.ranks.any(planner.stages.ruled_out != ruled_out) else results


def score(
    planner: Planner, plan: Plan, num_slots: int, spec: LossSpec, model_number: int = 0
) -> Tensor | None:
    """Return the three ``Scores`` of each slot, as (3, slots) on the CPU, or None to plan again."""

    def read(model_pass: ModelPass, batch: Any) -> tuple[Tensor, Tensor]:
        scores = model_pass.scores(model_pass.predict(batch, spec), spec)
        return slots_of(model_pass.microbatch), torch.stack(scores).cpu()

    if spec.value_head is not None:
        planner.runners[model_number].keep_hidden_states()
    if (results := predict(planner, plan, read, model_number)) is None:
        return None
    table = torch.zeros(3, num_slots, dtype=results[0][1].dtype if results else None)
    for slots, scores in results:
        table[:, slots] = scores
    return table
