import contextlib
import io
import json
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from composer_masking import MaskingError
from composer_masking.hosts.composer.run_summary import RunSummary
from tests.hosts.composer.support.foundry import train_yaml
from tests.support.commands import ROOT, example


def test_the_summary_has_the_logged_numbers(tiny_hub, capsys):
    settings = ["max_duration=2ba", "eval_interval=1ba"]
    _, logs, _ = train_yaml(*example(tiny_hub, "mixture", *settings))
    printed, bar = (" ".join(each.split()) for each in capsys.readouterr())
    assert f"Step 2, loss {logs['loss/train/total'][-1]:.3f}" in bar
    for key in ("loss/train/total", "metrics/eval/LossPerSource/orders"):
        assert f"{key} {logs[key][0]:.3f} {logs[key][-1]:.3f}" in printed
    assert f"2 steps, {sum(logs['tokens/step/loss_generating']):,} targets" in printed
    assert f"ran {sum(logs['tokens/step/body_positions']):,} of" in printed


@pytest.mark.parametrize(
    ("left_out", "words"),
    [
        ([], "4 steps, {all:,} targets"),
        (["loggers"], "4 steps, {all:,} targets, {tokens:,} tokens. In the last 2 steps, the"),
        (["loggers", "callbacks"], "4 steps. In the last 2 steps: {last:,} targets"),
    ],
)
def test_the_summary_of_a_resumed_run_says_what_it_covers(
    tiny_hub, tmp_path, capsys, left_out, words
):
    saving = [f"save_folder={tmp_path}", "run_name=run", "autoresume=true"]
    run = example(tiny_hub, "quickstart", *saving)
    config = yaml.safe_load(Path(run[0]).read_text()) | dict.fromkeys(left_out, {})
    (tmp_path / "first.yaml").write_text(yaml.safe_dump(config))
    _, first, _ = train_yaml(tmp_path / "first.yaml", *run[1:], "max_duration=2ba")
    _, second, _ = train_yaml(*run, "max_duration=4ba")
    last = sum(second["tokens/step/loss_generating"])
    whole = last + sum(first.get("tokens/step/loss_generating", []))
    tokens = sum(first.get("tokens/step/total", []) + second["tokens/step/total"])
    assert words.format(all=whole, last=last, tokens=tokens) in capsys.readouterr().out


def test_each_released_format_of_the_state_opens():
    summary = RunSummary()
    summary.load_state_dict({})
    assert not summary.history.curves
    summary.load_state_dict(json.loads((ROOT / "tests/fixtures/run-summary-v1.json").read_text()))
    assert list(summary.history.held_out()) == [("Held-out loss", [[0, 2.5], [2, 2.0]])]
    assert summary.history.tokens["loss_generating"] == 40
    with pytest.raises(MaskingError, match="upgrade composer-masking"):
        summary.load_state_dict({"format_version": 2})


def test_a_name_that_the_terminal_lacks_is_spelt_out():
    summary, terminal = RunSummary(), io.TextIOWrapper(io.BytesIO(), "ascii")
    summary.log_metrics({"metrics/eval/LossPerSource/[b]café": 2.0})
    with contextlib.redirect_stdout(terminal):
        summary.report(1, None, [])
    assert rb"LossPerSource/[b]caf\xe9  2.000" in terminal.buffer.getvalue()


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize("stdout", [Terminal, io.StringIO])
@pytest.mark.parametrize("end", ["", "\n"])
def test_what_is_printed_under_the_bar_stays_as_it_is_and_where_it_was_sent(
    monkeypatch, stdout, end
):
    """A reward may print its completions."""
    text = "[/INST] :smile: 12 " + "long " * 60 + "end"
    terminal, output = Terminal(), stdout()
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setattr(sys, "stdout", output)
    summary = RunSummary()
    summary.fit_start(
        SimpleNamespace(callbacks=[], max_duration=None, timestamp=None, get_elapsed_duration=int),
        None,
    )
    try:
        print(text, end=end, flush=True)
    finally:
        summary.close(None, None)
    assert "Training" in terminal.getvalue()
    assert text in (terminal if output.isatty() else output).getvalue()
