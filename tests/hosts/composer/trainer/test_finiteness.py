"""A step that is not finite stops the run, before the optimizer."""

import math

import pytest
import torch
from composer import Callback
from composer.utils import dist

from composer_masking import MaskingError
from tests.hosts.composer.support.shims import half_precision_on_cpu
from tests.hosts.composer.support.training import exact, train
from tests.support import batches
from tests.support.runs import flatten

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


class Weights(Callback):
    def batch_end(self, state, logger):
        self.model, self.after_a_step = state.model, flatten(state.model)


def spoiled_run(what):
    seen = Weights()
    run = train("llama", STEPS, exact(), callbacks=[Spoils(what), seen], catch=MaskingError)
    assert run.weights_moved
    return run.error, flatten(seen.model), seen.after_a_step


@pytest.mark.parametrize("what", ["loss", "gradient"])
def test_the_first_step_that_is_not_finite_stops_every_rank(on_ranks, what):
    for error, weights, after_one_step in on_ranks(spoiled_run, what):
        assert f"step 2 has NaN or infinity in its {what}" in str(error)
        assert weights.equal(after_one_step)


def test_a_step_that_an_fp16_scaler_skips_is_no_fault():
    with half_precision_on_cpu(torch.float16) as in_half:

        def prepare(trainer):
            in_half(trainer)
            trainer.state.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**30)

        run = train("llama", STEPS, exact(skip=True), prepare=prepare)
    assert not run.gradients[0].isfinite().all()
    assert len(run.gradients) == len(STEPS)
