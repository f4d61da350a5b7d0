import contextlib
import io
import sys
from types import SimpleNamespace

import pytest

from composer_masking.hosts.composer.run_summary import RunSummary
from tests.support.foundry import example, train_yaml


def test_the_summary_has_the_logged_numbers(tiny_hub, capsys):
    settings = ["max_duration=2ba", "eval_interval=1ba"]
    _, logs, _ = train_yaml(*example(tiny_hub, "mixture", *settings))
    printed, bar = (" ".join(each.split()) for each in capsys.readouterr())
    assert f"Step 2, loss {logs['loss/train/total'][-1]:.3f}" in bar
    for key in ("loss/train/total", "metrics/eval/LossPerSource/orders"):
        assert f"{key} {logs[key][0]:.3f} {logs[key][-1]:.3f}" in printed
    assert f"2 steps, {sum(logs['tokens/step/loss_generating']):,} targets" in printed
    assert f"ran {sum(logs['tokens/step/body_positions']):,} of" in printed


def test_a_name_that_the_terminal_lacks_is_spelt_out():
    summary, terminal = RunSummary(), io.TextIOWrapper(io.BytesIO(), "ascii")
    summary.log_metrics({"metrics/eval/LossPerSource/[b]café": 2.0})
    with contextlib.redirect_stdout(terminal):
        summary.close(None, None)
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
    summary.fit_start(SimpleNamespace(callbacks=[]), None)
    try:
        print(text, end=end, flush=True)
    finally:
        summary.close(None, None)
    assert "Training" in terminal.getvalue()
    assert text in (terminal if output.isatty() else output).getvalue()
