"""A run that stops being finite says so, at that step."""

import math

import pytest
import torch
from composer import Callback
from composer.utils import dist

from tests.support import batches
from tests.support.shims import half_precision_on_cpu
from tests.support.training import exact, train

STEPS = [batches.causal()] * 4


class Spoils(Callback):
    """From the second step on, and on the last rank alone."""

    def __init__(self, what):
        self.what = what

    def after_loss(self, state, logger):
        if state.timestamp.batch >= 1 and dist.get_global_rank() == dist.get_world_size() - 1:
            if self.what == "loss":
                state.loss = state.loss + math.inf
            else:
                state.loss.register_hook(lambda gradient: gradient * math.nan)


@pytest.mark.parametrize("what", ["loss", "gradient"])
def test_the_first_step_that_is_not_finite_is_named_on_every_rank(on_ranks, what):
    options = {"callbacks": [Spoils(what)], "catch": KeyError, "lr": 0.0}
    for run in on_ranks(train, "llama", STEPS, exact(), **options):
        assert run.warned(f"step 2 has NaN or infinity in its {what}") == 1
        assert run.warned("has NaN or infinity") == 1


def test_a_step_that_an_fp16_scaler_skips_is_no_fault():
    with half_precision_on_cpu(torch.float16) as in_half:

        def prepare(trainer):
            in_half(trainer)
            trainer.state.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**30)

        run = train("llama", STEPS, exact(skip=True), prepare=prepare)
    assert not run.gradients[0].isfinite().all()
    assert not run.warned("has NaN or infinity")
