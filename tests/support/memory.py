"""A device with little memory: as the library finds it, and as a pass does."""

import contextlib
from unittest import mock

import torch

from composer_masking.engine.auto_bound import AutoBound
from composer_masking.engine.memory import Footprint
from composer_masking.engine.model_pass import ModelPass
from tests.support.ranks import is_last_rank


def with_room_for(positions):
    """Leave the memory for about so many positions without checkpointing."""
    own = Footprint.measure

    def measure(host, driver):
        footprint = own(host, driver)
        room.return_value = footprint.fixed + positions * footprint.position
        return footprint

    stack = contextlib.ExitStack()
    room = stack.enter_context(mock.patch("composer_masking.engine.auto_bound.room_for_a_pass"))
    stack.enter_context(mock.patch.object(Footprint, "measure", measure))
    return stack


@contextlib.contextmanager
def running_out_past(positions, moment="backward"):
    """On the last rank, fail in each larger microbatch of a step. Yield the sizes that ran."""
    sizes, watch, own = [], AutoBound.watch, getattr(ModelPass, moment)

    def run(model_pass):
        if watched.called and torch.is_grad_enabled():
            sizes.append(model_pass.microbatch.body_positions)
            if sizes[-1] > positions and is_last_rank():
                raise torch.OutOfMemoryError("CUDA out of memory")
        return own(model_pass)

    with (
        mock.patch.object(AutoBound, "watch", autospec=True, side_effect=watch) as watched,
        mock.patch.object(ModelPass, moment, run),
    ):
        yield sizes


@contextlib.contextmanager
def running_out_without_gradients(positions):
    """The same for the passes that score or evaluate, which the start-up check's are not."""
    sizes, attempt, forward = [], AutoBound.attempt, ModelPass.forward

    def run(model_pass):
        sizes.append(model_pass.microbatch.body_positions)
        if sizes[-1] > positions and is_last_rank():
            raise torch.OutOfMemoryError("CUDA out of memory")
        return forward(model_pass)

    def attempt_on_a_small_card(*arguments):
        with mock.patch.object(ModelPass, "forward", run):
            return attempt(*arguments)

    with mock.patch.object(AutoBound, "attempt", attempt_on_a_small_card):
        yield sizes
    assert sizes[0] > positions >= sizes[-1]
