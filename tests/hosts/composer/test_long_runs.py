"""Resuming, fitting again, and running for long."""

import contextlib
import gc
import os
import signal

import psutil
import pytest
import torch
from composer import Callback
from composer.utils import dist

from composer_masking import TokenCountMonitor
from composer_masking.hosts.composer.run_summary import RunSummary
from tests.hosts.composer.support import models
from tests.hosts.composer.support.cases import CASES, expected_for
from tests.hosts.composer.support.shims import fsdp_config, fsdp_on_cpu
from tests.hosts.composer.support.training import Logs, Probe, exact, make_trainer
from tests.support import batches
from tests.support.ranks import Ranks
from tests.support.reference import relative_error
from tests.support.runs import TOLERANCE, flatten, rank_rows

LAYOUTS = [
    "fsdp1_sharded",
    *(
        pytest.param(name, marks=pytest.mark.slow)
        for name in ("ddp", "fsdp1_full", "fsdp2_sharded")
    ),
]


class DiesInStepThree(Callback):
    def after_backward(self, state, logger):
        if state.timestamp.batch == 2:
            dist.barrier()
            os.kill(os.getpid(), signal.SIGKILL)


def fit(layout, folder, *, ours=True, duration="4ba", dies=False):
    model, logs = models.build_model("mpt"), Logs()
    options = {}
    if layout != "ddp":
        options["parallelism_config"] = fsdp_config(state_dict_type=layout.partition("_")[2])
    with fsdp_on_cpu(int(layout[4])) if options else contextlib.nullcontext():
        trainer = make_trainer(
            model,
            [rank_rows(batches.causal(seed=step)) for step in range(4)],
            algorithms=exact(skip=True) if ours else [],
            callbacks=[*[TokenCountMonitor()] * ours, *[DiesInStepThree()] * dies],
            optimizers=torch.optim.AdamW(model.parameters(), lr=0.01),
            microbatch_size=2,
            max_duration=duration,
            loggers=[logs, *[RunSummary()] * ours],
            save_folder=str(folder),
            save_interval="1ba",
            autoresume=True,
            **options,
        )
        trainer.fit()
        weights = flatten(model)
        trainer.close()
    return (
        weights,
        logs.values["tokens/cumulative/loss_generating"],
        len(logs.values["loss/train/total"]),
    )


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_killed_run_resumes_to_the_same_weights_and_counts(two_ranks, tmp_path, layout):
    (unbroken, counts, _), _ = two_ranks.run(fit, layout, tmp_path / "unbroken")
    with Ranks(2) as doomed, pytest.raises((EOFError, AssertionError), match=r"^$|Connection"):
        doomed.run(fit, layout, tmp_path / "killed", dies=True)
    for weights, resumed_counts, _ in two_ranks.run(fit, layout, tmp_path / "killed"):
        assert resumed_counts == counts[2:] == [186, 248]
        assert torch.equal(weights, unbroken)


@pytest.mark.parametrize("starts_with_ours", [False, True], ids=["added", "removed"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_library_can_join_or_leave_a_run(two_ranks, tmp_path, layout, starts_with_ours):
    two_ranks.run(fit, layout, tmp_path, ours=starts_with_ours, duration="2ba")
    for _, counts, num_steps in two_ranks.run(fit, layout, tmp_path, ours=not starts_with_ours):
        assert num_steps == 2
        assert counts == ([] if starts_with_ours else [62, 124])


class FailsOnce(Callback):
    failed = False

    def after_forward(self, state, logger):
        if not self.failed:
            self.failed = True
            raise KeyError("in mid-step")


def watched_trainer(name, algorithms, *callbacks):
    probe, monitor = Probe(), TokenCountMonitor()
    model = models.build_model(CASES[name].model)
    options = {"algorithms": algorithms, "callbacks": [probe, monitor, *callbacks]}
    return make_trainer(model, [CASES[name].batch], **options), probe, monitor


def assert_last_gradient(probe, name):
    assert relative_error(probe.gradients[-1], expected_for(name).gradient) <= TOLERANCE


def test_a_fit_after_an_exception_and_another_on_new_data():
    trainer, probe, monitor = watched_trainer("prompts_masked", exact(skip=True), FailsOnce())
    with pytest.raises(KeyError):
        trainer.fit()
    trainer.fit()
    assert_last_gradient(probe, "prompts_masked")
    trainer.fit(train_dataloader=[CASES["fractional"].batch], duration="1ep")
    assert_last_gradient(probe, "fractional")
    assert monitor.state_dict()["total"] == 2 * 111


def test_two_trainers_in_one_process_can_even_share_algorithms():
    algorithms = exact(skip=True)
    trainers = {name: watched_trainer(name, algorithms) for name in ("t5", "left_padding")}
    for name in [*trainers, *trainers]:
        trainer, probe, _ = trainers[name]
        trainer.fit(duration="1ep")
        assert_last_gradient(probe, name)


class MeasuresMemory(Callback):
    def __init__(self):
        self.readings = []

    def batch_end(self, state, logger):
        if int(state.timestamp.batch) in (500, 2000):
            gc.collect()
            self.readings.append((len(gc.get_objects()), psutil.Process().memory_info().rss))


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_memory_stays_flat_over_2000_steps():
    loader = [CASES["fractional"].batch, CASES["no_targets"].batch, batches.causal(seed=1)]
    memory = MeasuresMemory()
    options = {"callbacks": [TokenCountMonitor(), memory], "max_duration": "2000ba"}
    make_trainer(models.build_model("llama"), loader, algorithms=exact(skip=True), **options).fit()
    (objects_before, bytes_before), (objects_after, bytes_after) = memory.readings
    assert objects_after - objects_before < 150  # One object in ten steps would show.
    assert bytes_after - bytes_before < 8 * 2**20
