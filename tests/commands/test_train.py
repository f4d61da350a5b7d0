"""What `train` does alike under either trainer."""

from pathlib import Path

import pytest

from tests.support.commands import CHATS, PAIRS, command, init, logs_of
from tests.support.memory import running_out_without_gradients


def test_auto_repeats_the_references_pass_when_memory_runs_out(tiny_hub):
    init(tiny_hub / "llama", PAIRS)
    right = logs_of("train.yaml", "max_duration=2ba", "run_name=large")
    with running_out_without_gradients(60):
        logs = logs_of("train.yaml", "max_duration=2ba", "run_name=small", "eval_first=false")
    assert logs["loss/train/total"] == pytest.approx(right["loss/train/total"], 1e-4)


def test_an_empty_value_never_becomes_a_folders_name(tiny_hub):
    init(tiny_hub / "llama", CHATS)
    result = command("train", "train.yaml", "run_name=null", status=2)
    assert "run_name is empty, but a path or a name holds ${run_name}; set it" in result.stderr
    assert not Path("output").exists()
