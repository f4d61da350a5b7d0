import re
import signal
from pathlib import Path

import transformers
from composer import Callback
from llmfoundry import registry
from typer.testing import CliRunner

from composer_masking.cli import app
from tests.data.support import chat, write_jsonl

CHATS = [chat(f"{n} + 1?", f"It is {n + 1}.") for n in range(48)]
PAIRS = [{"prompt": f"{n} + 1?", "chosen": f"{n + 1}", "rejected": "No."} for n in range(48)]


def command(*arguments, status=0):
    result = CliRunner().invoke(app, list(map(str, arguments)))
    assert result.exit_code == status, result.output
    return result


def init(model, rows, *options, name="rows.jsonl"):
    """Write the rows, and the config for them as train.yaml."""
    result = command("init", model, write_jsonl(Path(name), rows), *options)
    Path("train.yaml").write_text(result.stdout)
    return result


class PressesCtrlC(Callback):
    def __init__(self, step, times=1, number=signal.SIGINT):
        self.step, self.times, self.number = step, times, number

    def after_forward(self, state, logger):
        if state.timestamp.batch + 1 == self.step:
            self.step = None
            for _ in range(self.times):
                signal.raise_signal(self.number)


def ctrl_c_in(step):
    registry.callbacks.register("test_ctrl_c", func=PressesCtrlC)
    return f"callbacks.test_ctrl_c.step={step}"


def held_out_losses(result):
    line = re.search(r"Held-out loss: (.*)\.\n", result.stdout)[1]
    return [float(part.split()[0]) for part in line.split(", ")]


def weights_in(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder).state_dict()


def assert_same_weights(first, second):
    ours, theirs = weights_in(first), weights_in(second)
    assert all(ours[name].equal(theirs[name]) for name in ours)
