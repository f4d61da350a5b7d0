"""``max_positions: auto``: choose the bound from the memory, and lower it when that runs out."""

import gc
import math
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace

import torch

from composer_masking.engine.host import Bound, Host, Result
from composer_masking.engine.memory import Footprint, is_out_of_memory, room_for_a_pass
from composer_masking.engine.stages import Stages
from composer_masking.errors import MaskingError
from composer_masking.models.driver import ModelDriver
from composer_masking.models.switches import has_checkpointing, without_checkpointing
from composer_masking.plan.costs import UNMEASURED_POSITIONS, Budget
from composer_masking.plan.plan import Plan
from composer_masking.terminal import say

# So many positions are tried even where the estimate leaves no room, and no fewer after a failure.
_FIRST_TRY, _LAST_TRY = 128, 4
# Checkpointing runs each layer forward once more, as does a kept position.
_FORWARD_SHARE = 1 / 3


class RepeatStep(Exception):
    """All ranks have left the step, and are to run it again with the smaller bound."""


class _AnotherRankRanOut(MemoryError):
    pass


class AutoBound(Bound):
    """Chooses each step's bound, and whether to checkpoint. All ranks must make each call.

    A rank that runs out of memory leaves its passes, and waits in one collective. The others join
    it before their next one, so the ranks' gradients are averaged only once all have got through.
    """

    def __init__(self, host: Host, driver: ModelDriver) -> None:
        self._host, self._driver = host, driver
        self._footprint: Footprint | None = None
        self._fewest, self._smallest_told = _FIRST_TRY, math.inf
        #: The latest choice, and the bytes that it has set aside and counted for each position.
        self.positions, self._checkpoints = UNMEASURED_POSITIONS, True
        self._set_aside = self._per_position = 0.0
        self._room, self._can_checkpoint = math.inf, False
        #: The positions of the largest microbatch, while a step is being watched.
        self._largest: int | None = None
        self._can_meet = False

    def limit(self, budget: Budget) -> Budget:
        return replace(budget, positions=self.positions)

    def choose(self, stages: Stages, width: int, tokens: int, logit_rows: int = 0) -> None:
        """Choose for the widest batch and the most tokens of any rank.

        A loss of the trainer's own holds the logits of ``logit_rows`` positions, in one pass.
        """
        model, costs, cuts_rows = self._driver.model, stages.costs, stages.cuts_rows()
        if self._footprint is None:
            self._footprint = Footprint.measure(self._host, self._driver)
            room = room_for_a_pass(self._host, model) - self._footprint.fixed
            (self._room,) = min(self._host.ranks.gather([room]))
        footprint = self._footprint
        self._set_aside = cuts_rows * width * footprint.kept_position
        self._set_aside += logit_rows * footprint.logits
        logits = 0 if logit_rows or stages.chunks() else footprint.logits

        def per_position(checkpoints: bool) -> float:
            return logits + footprint.of_a_position(
                width * (not cuts_rows), checkpoints=checkpoints
            )

        def fitting(checkpoints: bool) -> int:
            positions = (self._room - self._set_aside) / per_position(checkpoints)
            return max(_rounded_down(positions), self._fewest)

        def overhead(positions: int) -> float:
            if width > positions and not cuts_rows:
                return math.inf
            passes = costs.microbatch * math.ceil(tokens / positions) / max(tokens, 1)
            return passes + _FORWARD_SHARE * max(1 - positions / max(width, 1), 0)

        self._can_checkpoint = has_checkpointing(model)
        is_cheaper = overhead(fitting(False)) < _FORWARD_SHARE + overhead(fitting(True))
        self._checkpoints = self._can_checkpoint and not is_cheaper
        self._per_position = per_position(self._checkpoints)
        # Past that size only a second pass over the trainer's loss is worth more memory.
        most = math.inf if logit_rows else 2 * costs.enough
        self.positions = int(min(fitting(self._checkpoints), most))
        if self.positions < self._smallest_told:
            self._smallest_told = self.positions
            self._announce()

    def checkpointing(self) -> AbstractContextManager[None]:
        return nullcontext() if self._checkpoints else without_checkpointing(self._driver.model)

    def watch(self, plan: Plan, *, can_meet: bool) -> Plan:
        self._largest = _largest_in(plan)
        self._can_meet = can_meet and plan.filler is not None and not self._host.is_sharded
        if self._host.ranks.size == 1 or not self._can_meet:
            return plan
        self._host.before_watched_passes()
        # DDP cannot leave the backward pass in which it averages, so a small filler takes that one.
        return replace(plan, extra_fillers=1)

    def meet(self, *, is_last: bool = False) -> None:
        if self._largest is not None and self._can_meet and self._host.ranks.size > 1:
            if self._host.ranks.any(False):
                raise _AnotherRankRanOut
            self._can_meet = not is_last

    @contextmanager
    def recovering(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self._largest is None or not is_out_of_memory(error):
                raise
            traceback.clear_frames(error.__traceback__)  # They hold the activations.
            self._tell_the_others(self._largest, error)
            self._shrink(self._largest, error)
            raise RepeatStep from None
        finally:
            self._largest = None

    def attempt(self, plan: Plan, passes: Callable[[], Result]) -> Result | None:
        result, error = None, None
        try:
            result = passes()
        except Exception as raised:
            if not is_out_of_memory(raised):
                raise
            traceback.clear_frames((error := raised).__traceback__)
        if not self._host.ranks.any(error is not None):
            return result
        self._shrink(_largest_in(plan), error)
        return None

    def _tell_the_others(self, largest: int, error: Exception) -> None:
        ranks = self._host.ranks
        if ranks.size > 1 and not self._can_meet:
            raise MaskingError(
                f"rank {ranks.rank} ran out of memory with microbatches of {largest:,} positions, "
                "where the other ranks cannot be told to repeat the step",
                f"set max_positions to {max(largest // 2, 1)}, and go on from the last checkpoint",
            ) from error
        if not isinstance(error, _AnotherRankRanOut):
            ranks.any(True)

    def _shrink(self, largest: int, error: Exception | None) -> None:
        gc.collect()
        torch.cuda.empty_cache()
        (needed,) = max(self._host.ranks.gather([largest]))
        half = int(min(needed, self.positions)) // 2
        may_help = needed <= self.positions or (self._can_checkpoint and not self._checkpoints)
        if half < _LAST_TRY or not may_help:
            raise MaskingError(
                f"the step ran out of memory with microbatches of {int(needed):,} positions, which "
                "cannot be made smaller",
                "shorten the rows, train an adapter, or use a device with more memory",
            ) from error
        self._room = min(self._room, self._set_aside + (half + 0.5) * self._per_position)
        self.positions = half
        self._fewest, self._smallest_told = min(self._fewest, half), math.inf
        say(f"composer-masking: {int(needed):,} positions ran out of memory, so the step repeats.")

    def _announce(self) -> None:
        checkpointing = {True: ", with", False: ", without"}[self._checkpoints]
        checkpointing = f"{checkpointing} activation checkpointing" * self._can_checkpoint
        say(
            f"composer-masking: max_positions is {self.positions:,}{checkpointing}. A position "
            f"takes about {self._per_position / 2**20:.2g} MiB, and a pass may take "
            f"{max(self._room, 0) / 2**30:.1f} GiB."
        )


def _largest_in(plan: Plan) -> int:
    return max((each.body_positions for each in plan.outlines), default=0)


def _rounded_down(positions: float) -> int:
    """Keep two binary digits, so that a little more or less memory gives the same run.

    >>> list(map(_rounded_down, [-5, 1000, 1024, 1700]))
    [0, 768, 1024, 1536]
    """
    whole = max(int(positions), 0)
    dropped = max(whole.bit_length() - 2, 0)
    return whole >> dropped << dropped
