"""The commands without llm-foundry on two ranks, which a launcher has started."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import accelerate
import pytest
import torch
from torch.distributed.elastic.utils.distributed import get_free_port

from composer_masking.audit.report import CheckRequest
from composer_masking.audit.yamls.reading import read_config
from composer_masking.hosts.transformers.training.checking import build_and_check
from tests.hosts.transformers.training.support import assert_same_export, in_step, stored
from tests.support.commands import CHATS, PAIRS, command, example, init, logs_of
from tests.support.marks import quick_only
from tests.support.ranks import is_last_rank
from tests.support.sharding import fsdp2_on_cpu

FSDP = "fsdp_config={sharding_strategy: FULL_SHARD, activation_checkpointing: true}"
SHORT = ["train.yaml", "max_duration=4ba", "eval_interval=1dur", "optimizer.lr=1e-3"]


@contextlib.contextmanager
def sharding_as_on_gpus():
    """Accelerate's own FSDP2 wrapping, which it chooses only on a GPU."""
    own = accelerate.state.AcceleratorState.__init__

    def choose_fsdp(state, *args, fsdp_plugin=None, **named):
        own(state, *args, **named)
        if fsdp_plugin is not None:
            state.distributed_type, state.fsdp_plugin = accelerate.DistributedType.FSDP, fsdp_plugin

    with (
        fsdp2_on_cpu(),
        mock.patch.dict(os.environ),  # Accelerate notes its choice there.
        mock.patch.object(accelerate.state.AcceleratorState, "__init__", choose_fsdp),
    ):
        yield


def whole_and_stopped(folder, *settings):
    with contextlib.chdir(folder), sharding_as_on_gpus():
        logs = logs_of(*SHORT, *settings, "run_name=whole")
        with in_step(2) if is_last_rank() else contextlib.nullcontext():
            command("train", *SHORT, *settings, "run_name=stopped", status=130)
        command("train", *SHORT, *settings, "run_name=stopped")
    return logs


CASES = [(kind, setup) for kind in ("sft", "lora", "dpo") for setup in ("ddp", "fsdp2")]


@pytest.mark.parametrize(("kind", "setup"), quick_only(CASES, [("lora", "ddp"), ("dpo", "fsdp2")]))
def test_two_ranks_train_as_one_does_and_resume(two_ranks, tiny_hub, tmp_path, kind, setup):
    init(tiny_hub / "llama", PAIRS if kind == "dpo" else CHATS, *["--lora"] * (kind == "lora"))
    alone = logs_of(*SHORT, "run_name=alone")
    for logs in two_ranks.run(whole_and_stopped, tmp_path, *[FSDP] * (setup == "fsdp2")):
        for key in ("loss/train/total", "gradient_norm", "metrics/eval/LanguageCrossEntropy"):
            assert logs[key] == pytest.approx(alone[key], rel=1e-3)
    assert_same_export("whole", "stopped")
    torch.testing.assert_close(
        stored("output/whole/model"), stored("output/alone/model"), atol=1e-4, rtol=0
    )


def checked(path, *overrides):
    request = CheckRequest(Path(path), list(overrides), steps=1, rows=4, world_size=2)
    with fsdp2_on_cpu():
        return build_and_check(request, read_config(request.path, overrides))


@pytest.mark.parametrize(("name", "settings"), [("mixture", []), ("kto", [FSDP])])
def test_check(two_ranks, tiny_hub, name, settings):
    for found in two_ranks.run(checked, *example(tiny_hub, name, *settings)):
        assert found.passed and found.world_size == 2 and ("FSDP" in found.ran) == bool(settings)


@pytest.mark.slow
def test_its_own_ranks_and_two_machines_under_torchrun(tiny_hub):
    init(tiny_hub / "llama", CHATS)
    program = [sys.executable, "-m", "composer_masking"]
    subprocess.run([*program, "train", *SHORT, "run_name=own", "--world-size", "2"], check=True)
    found = subprocess.check_output(
        [*program, "check", "train.yaml", FSDP, "--world-size=2", "--json"]
    )
    assert "FSDP" in json.loads(found)["ran"]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    launcher += ["--master-addr=127.0.0.1", f"--master-port={get_free_port()}"]
    machines = [
        subprocess.Popen(
            [*launcher, f"--node-rank={rank}", *program[1:], "train", *SHORT, "run_name=launched"],
            env=os.environ,
        )
        for rank in range(2)
    ]
    assert [machine.wait() for machine in machines] == [0, 0]
    assert_same_export("own", "launched")
