"""Keep automatic microbatching from trusting a size that only small microbatches have tried.

Once a size has held for a few steps, Composer stops asking whether another rank has run out of
memory, and one that then does hangs the rest. Stock's microbatches are all alike, and ours are not.
"""

import operator
from collections.abc import Iterator
from dataclasses import replace

from composer import State
from composer.utils import dist

from composer_masking.attention.cache import cache_size
from composer_masking.hosts.composer.host import ranks_of
from composer_masking.hosts.composer.link import STEPS_TO_TRUST_A_SIZE, TrainerLink
from composer_masking.plan.plan import Plan

#: The sizes with which a microbatch's memory grows.
Demand = tuple[float, ...]


class MemoryWatch:
    """Tracks how much memory steps have needed. With ``has_terms``, each target takes some too."""

    def __init__(self, state: State, link: TrainerLink, *, has_terms: bool) -> None:
        self._state, self._link, self._has_terms = state, link, has_terms
        self._size: float | None = None
        self._steps_held = 0
        self._held: list[Demand] = []

    @property
    def is_on(self) -> bool:
        """Whether the step must run stock's shapes, which no skipping one exceeds."""
        has_held = self._is_same_size and self._steps_held >= STEPS_TO_TRUST_A_SIZE
        return self._state.auto_microbatching and not has_held

    def guard(self, plan: Plan) -> Plan:
        """Watch this step for a rank out of memory, if any needs more than it has so far.

        That happens when the loader's width varies, or a term's memory grows with the targets.
        """
        state = self._state
        if not state.auto_microbatching or self.is_on or dist.get_world_size() == 1:
            return plan
        has_held = all(map(self._has_held, self._demands(plan)))
        if all(has_held_there for (has_held_there,) in ranks_of(state).gather([has_held])):
            return plan
        self._link.watch_memory_for_a_step(state)
        # DDP cannot leave the backward pass in which it averages, so a small filler takes that one.
        return plan if state.fsdp_enabled else replace(plan, extra_fillers=1)

    def note_step(self, plan: Plan) -> None:
        if not self._state.auto_microbatching:
            return
        if not self._is_same_size:
            self._size, self._steps_held = self._state.device_train_microbatch_size, 0
            self._held.clear()
        # The first step proves little, as the optimizer has no state yet.
        for demand in self._demands(plan) if self._steps_held else ():
            if not self._has_held(demand):
                self._held.append(demand)
        self._steps_held += 1

    @property
    def _is_same_size(self) -> bool:
        return self._size == self._state.device_train_microbatch_size

    def _has_held(self, demand: Demand) -> bool:
        return any(all(map(operator.le, demand, held)) for held in self._held)

    def _demands(self, plan: Plan) -> Iterator[Demand]:
        cached = cache_size(plan.outlines)
        for microbatch in plan.microbatches.outlines:
            sizes = microbatch.body_positions, microbatch.attention_scores, cached
            if microbatch.may_chunk:  # The head then takes a chunk at a time, whatever the targets.
                yield *sizes, 0, 0
            else:
                yield *sizes, microbatch.head_positions, microbatch.num_targets * self._has_terms
