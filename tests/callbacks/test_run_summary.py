import contextlib
import io

from composer_masking.callbacks.run_summary import RunSummary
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
