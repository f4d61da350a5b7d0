"""Bad commands and configs get a few clear lines and status 2."""

import json
import os
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from composer_masking.cli import app
from tests.support.commands import ROOT, example, report, run

GOOD_LINE = json.dumps({"prompt": "Où est 漢?", "response": "Là."}, ensure_ascii=False).encode()
both_commands = pytest.mark.parametrize("command", ["check", "inspect"])


def assert_bad_input(result, message):
    assert result.exit_code == 2
    assert message in result.stderr
    assert "Traceback" not in result.output
    assert len(result.stderr.splitlines()) <= 8
    assert not result.stdout


@both_commands
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (b"model: [unclosed\nseed: 1", "is not valid YAML"),
        (b"seed: 1\nseed: 2", "duplicate key"),
        (b"- a list", "holds a list"),
        (b"", "the config has no model"),
        ("seed: 1".encode("utf-16"), "save it as UTF-8"),
    ],
)
def test_a_bad_file(tmp_path, command, content, message):
    if content is not None:
        (tmp_path / "train.yaml").write_bytes(content)
    assert_bad_input(CliRunner().invoke(app, [command, str(tmp_path / "train.yaml")]), message)


@both_commands
@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("algoritms={}", "did you mean 'algorithms'?"),
        ("algorithms.loss_token_weigthing={}", "did you mean 'loss_token_weighting'?"),
        ("algorithms.loss_token_weighting.reducton=x", "did you mean 'reduction'?"),
        ("algorithms.loss_token_weighting.reduction=x", "use one of 'token_mean'"),
        ("callbacks.skip_masked_tokens={}", "it belongs under algorithms:"),
        ("algorithms.token_count_monitor={}", "it belongs under callbacks:"),
        ("model.pretraind=true", "did you mean 'pretrained'?"),
        ("train_loader.dataset.max_seq_length=3", "did you mean 'max_seq_len'?"),
        ("global_train_batch_size=many", "use a positive whole number"),
        ("max_seq_len=${nowhere}", "'nowhere' not found"),
        ("train_loader.dataset.hf_name=null", "names no data"),
        ("seed", "write key=value"),
        ("variables.dta=x", "did you mean 'variables.data'?"),
        ("variables.data=/no/such/data.jsonl", "/no/such/data.jsonl"),
        ("train_loader.dataset.remote=unknown://bucket/data", "--read-remote-data"),
    ],
)
def test_a_bad_config(tiny_hub, command, override, message):
    assert_bad_input(run(command, tiny_hub, "quickstart", override), message)


@both_commands
@pytest.mark.parametrize(
    "line",
    [
        b'{"prompt": "cut off',
        b'{"prompt": "no answer"}',
        b'{"prompt": "a", "response": 4}',
        b"[1]",
        b'"\xe9"',
    ],
)
def test_a_malformed_data_line_is_named(tiny_hub, tmp_path, command, line):
    data = tmp_path / "data.jsonl"
    data.write_bytes(b"\n".join([GOOD_LINE, b"", line, *[GOOD_LINE] * 8]))
    assert_bad_input(
        run(command, tiny_hub, "quickstart", f"variables.data={data}"), "data.jsonl, line 3"
    )


def test_files_as_windows_saves_them(tiny_hub, tmp_path):
    folder = tmp_path / "mes données"
    folder.mkdir()
    lines = [b'{"prompt": "%d?", "response": "Yes."}' % number for number in range(8)]
    (folder / "clean.jsonl").write_bytes(b"\n".join(lines))
    (folder / "saved.jsonl").write_bytes(b"\xef\xbb\xbf" + b"\r\n\r\n".join(lines) + b"\r\n")
    path, *overrides = example(tiny_hub, "quickstart", f"variables.data={folder / 'saved.jsonl'}")
    text = (ROOT / path).read_text().replace("weighting: {}", "weighting: {reduction: TOKEN_MEAN}")
    (folder / "train.yaml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    result = CliRunner().invoke(app, ["inspect", str(folder / "train.yaml"), *overrides, "--json"])
    clean = report("inspect", tiny_hub, "quickstart", f"variables.data={folder / 'clean.jsonl'}")
    assert json.loads(result.stdout) == clean


@both_commands
def test_without_the_foundry_extra(tiny_hub, command, monkeypatch):
    monkeypatch.setitem(sys.modules, "llmfoundry", None)
    assert_bad_input(run(command, tiny_hub, "quickstart"), "install the 'foundry' extra")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--steps", "0"], "--steps"), (["--plot", "/no/dir/a.png"], "cannot plot")],
)
def test_a_bad_option(tiny_hub, arguments, message):
    assert_bad_input(run("check", tiny_hub, "quickstart", *arguments), message)


def test_help_imports_none_of_the_stack():
    command = [sys.executable, "-X", "importtime", "-m", "composer_masking", "check", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--world-size" in done.stdout
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "composer", "transformers", "llmfoundry", "matplotlib"}


@pytest.mark.slow
def test_a_terminal_that_has_only_ascii(tiny_hub, tmp_path):
    (tmp_path / "data.jsonl").write_bytes(GOOD_LINE)
    config = example(tiny_hub, "chat", f"variables.data={tmp_path / 'data.jsonl'}")
    command = [sys.executable, "-m", "composer_masking", "inspect", *config]
    done = subprocess.run(
        command, capture_output=True, env={**os.environ, "PYTHONIOENCODING": "ascii"}
    )
    assert (done.returncode, rb"O\xf9 est \u6f22?" in done.stdout) == (0, True)
