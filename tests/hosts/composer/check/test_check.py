import json

import pytest
from typer.testing import CliRunner

from composer_masking.cli import app
from tests.support.commands import ROOT, report, run
from tests.support.marks import quick_only

STOCK = "algorithms=null"


@pytest.mark.parametrize(
    "name",
    quick_only(
        "quickstart t5 packed_chat mpt_pretrain distillation mixture dpo kto ppo grpo".split(),
        ["quickstart", "distillation", "mixture"],
    ),
)
def test_the_examples_pass(tiny_hub, name):
    found = report("check", tiny_hub, name)
    assert found["passed"]
    compared = {(each["step"], each["microbatch_size"]) for each in found["comparisons"]}
    assert compared >= {(1, 1), (1, 2), (2, 1), (2, 2)}


def test_a_config_without_the_library_passes_where_stock_is_right(tiny_hub):
    result = run("check", tiny_hub, "quickstart", STOCK, "callbacks=null")
    assert (result.exit_code, "PASS" in result.stdout) == (0, True)


def test_stock_t5_fails_with_the_cure_and_a_plot(tiny_hub, tmp_path):
    result = run("check", tiny_hub, "t5", STOCK, "--plot", tmp_path / "weights.png")
    assert result.exit_code == 1
    assert "Wrong shift" in result.stdout
    assert "algorithms:\n  loss_token_weighting: {}" in result.stdout
    assert (tmp_path / "weights.png").read_bytes().startswith(b"\x89PNG")


def test_the_plotted_weights_are_measured(tiny_hub, tmp_path):
    arguments = ["accumulate_train_batch_on_tokens=false", "--plot", tmp_path / "weights.svg"]
    weights = report("check", tiny_hub, "quickstart", *arguments)["weights"]
    assert weights["exact"] == pytest.approx([1] * len(weights["stock"]))
    assert sum(weights["stock"]) == pytest.approx(len(weights["stock"]), rel=1e-4)
    assert max(weights["stock"]) > 2 * min(weights["stock"])


@pytest.mark.slow
def test_two_ranks_name_weighting_by_rows(tiny_hub):
    arguments = [STOCK, "accumulate_train_batch_on_tokens=false", "--world-size", 2, "--steps", 1]
    found = report("check", tiny_hub, "quickstart", *arguments, "--microbatch-size", 4, status=1)
    assert (found["world_size"], found["rows"]) == (2, [8])
    assert [cause["kind"] for cause in found["causes"]] == ["weighted_by_rows"]


def test_a_router_loss_is_checked_too(tiny_hub):
    found = report("check", tiny_hub, "quickstart", f"variables.model={tiny_hub / 'mixtral'}")
    assert found["passed"] and not (found["cut_dependent"] or found["notes"])


def test_checkpoints_loggers_and_callbacks_are_not_touched(tiny_hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    arguments = [
        "save_folder=checkpoints",
        "save_interval=1ba",
        "load_path=no-such-checkpoint.pt",
        "autoresume=true",
        "loggers.tensorboard={log_dir: logs}",
        "callbacks.hf_checkpointer={save_folder: export, save_interval: 1ba}",
    ]
    found = report("check", tiny_hub, "quickstart", *arguments, "--steps", 1)
    assert not list(tmp_path.iterdir())
    assert found["notes"] == ["callbacks were not run: hf_checkpointer"]


def keys_of(value, prefix=""):
    if isinstance(value, list):
        return {key for inner in value for key in keys_of(inner, prefix)}
    if isinstance(value, dict):
        return {key for name, inner in value.items() for key in keys_of(inner, f"{prefix}.{name}")}
    return {prefix}


@pytest.mark.parametrize(("command", "status"), [("check", 1), ("inspect", 0)])
def test_reports_keep_every_field_of_format_version_1(tiny_hub, command, status):
    released = json.loads((ROOT / f"tests/fixtures/{command}-v1.json").read_text())
    current = report(command, tiny_hub, "t5", STOCK, "max_seq_len=32", status=status)
    assert current["format_version"] == released["format_version"] == 1
    assert keys_of(released) <= keys_of(current)


@pytest.mark.hub
@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "model", "arguments", "status"),
    [
        ("t5", "google-t5/t5-small", [STOCK], 1),
        ("quickstart", "distilbert/distilgpt2", [], 0),
        ("quickstart", "HuggingFaceTB/SmolLM2-135M", [], 0),
    ],
)
def test_pretrained_models(tiny_hub, name, model, arguments, status):
    overrides = [f"variables.model={model}", f"variables.data={tiny_hub / 'data/orders.jsonl'}"]
    options = ["max_seq_len=64", "--rows", "4", "--steps", "1", "--microbatch-size", "1"]
    path = str(ROOT / f"yamls/{name}.yaml")
    result = CliRunner().invoke(app, ["check", path, *overrides, *arguments, *options])
    assert result.exit_code == status, result.output


def test_sampling_is_named_as_not_covered(tiny_hub):
    assert any("sampling" in each for each in report("check", tiny_hub, "grpo")["not_covered"])
