"""What `train` does alike under either trainer."""

from functools import cache
from pathlib import Path

import pytest

from composer_masking import MaskingError
from composer_masking.audit.yamls import precheck
from composer_masking.audit.yamls.reading import read_config
from composer_masking.lookup import beside
from tests.support.commands import CHATS, PAIRS, command, example, init, logs_of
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


def each_key_mistyped(config):
    for key, value in config.items():
        yield {name: each for name, each in config.items() if name != key}
        inner = each_key_mistyped(value) if isinstance(value, dict) else ()
        yield from ({**config, key: wrong} for wrong in (None, "x", ["x"], 5, {"x": 1}, *inner))


@pytest.mark.parametrize("name", ["distillation", "mixture", "grpo", "mpt_pretrain"])
def test_a_key_that_is_missing_or_of_the_wrong_type_gives_no_traceback(tiny_hub, name, monkeypatch):
    monkeypatch.setattr(precheck, "registered_in", cache(precheck.registered_in))
    monkeypatch.setattr(precheck, "entry_points", cache(precheck.entry_points))
    path, *overrides = example(tiny_hub, name)
    refusals = set()
    with beside(Path(path)):
        for config in [{}, *each_key_mistyped(read_config(Path(path), overrides))]:
            try:
                precheck.precheck_before_imports(config, "train")
            except MaskingError as error:
                refusals.add(error.problem.partition(",")[0])
    assert {"the config has no model", "algorithms is ['x']"} <= refusals
