"""Tiny saved models and data, and the commands on them, under whichever trainer is installed."""

import json
import re
import runpy
import sys
from collections import defaultdict
from pathlib import Path
from unittest import mock

import transformers
from typer.testing import CliRunner

from composer_masking.cli import app
from composer_masking.train.summary import Summarizer
from tests.data.support import chat, write_jsonl
from tests.support.templates import byte_tokenizer
from tests.support.tiny import tiny_transformer

ROOT = Path(__file__).parents[2]
CHATS = [chat(f"{n} + 1?", f"It is {n + 1}.") for n in range(48)]
PAIRS = [{"prompt": f"{n} + 1?", "chosen": f"{n + 1}", "rejected": "No."} for n in range(48)]


def save_tiny_models(folder):
    for name, model_type, options in [
        ("llama", "llama", {}),
        ("teacher", "llama", {"seed": 1}),
        ("t5", "t5", {}),
        ("t5_teacher", "t5", {"seed": 1}),
        ("mixtral", "mixtral", {"output_router_logits": True}),
    ]:
        tiny_transformer(model_type, vocab_size=258, **options).save_pretrained(folder / name)
        byte_tokenizer("<|endoftext|>" if model_type == "t5" else "<|im_end|>").save_pretrained(
            folder / name
        )
    with mock.patch.object(sys, "argv", ["make_data.py", str(folder / "data")]):
        runpy.run_path(str(ROOT / "scripts/make_data.py"), run_name="__main__")
    return folder


def example(hub, name, *overrides):
    """An example YAML, and the overrides that point it at the tiny models."""
    model, data = {
        "t5": ("t5", "orders.jsonl"),
        "packed_chat": ("llama", "chat.jsonl"),
        "mpt_pretrain": ("llama", "text"),
        **dict.fromkeys(["mixture", "dpo", "kto", "ppo", "grpo"], ("llama", "")),
        **dict.fromkeys(["own_loss", "two_rewards"], ("llama", "")),
    }.get(name, ("llama", "orders.jsonl"))
    settings = [f"variables.model={hub / model}", f"variables.data={hub / 'data' / data}"]
    settings += {
        "mpt_pretrain": ["model.vocab_size=258"],
        "distillation": [f"variables.teacher={hub / 'teacher'}"],
    }.get(name, [])
    # With a token for each byte, many of their answers are cut.
    if name in ("quickstart", "distillation", "t5", "dpo", "kto", "own_loss"):
        loaders = ["train_loader", *["eval_loader"] * (name in ("dpo", "kto", "own_loss"))]
        settings += [f"{loader}.dataset.max_lost=0.5" for loader in loaders]
    return [str(ROOT / "yamls" / f"{name}.yaml"), *settings, *overrides]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def command(*arguments, status=0):
    result = CliRunner().invoke(app, list(map(str, arguments)))
    assert result.exit_code == status, result.output
    return result


def init(model, rows, *options, name="rows.jsonl"):
    """Write the rows, and the config for them as train.yaml."""
    result = command("init", model, write_jsonl(Path(name), rows), *options)
    Path("train.yaml").write_text(result.stdout)
    return result


def run(command, hub, name, *arguments):
    return CliRunner().invoke(app, [command, *example(hub, name), *map(str, arguments)])


def report(command, hub, name, *arguments, status=0):
    result = run(command, hub, name, "--json", *arguments)
    assert result.exit_code == status, result.output
    return json.loads(result.stdout)


def logs_of(*arguments):
    """Run `train`, and return each key's values in the order in which they were logged."""
    logs, own = defaultdict(list), Summarizer.log_metrics

    def keep(summary, metrics, step=None):
        for key, value in metrics.items():
            logs[key].append(float(value) if hasattr(value, "__float__") else None)
        own(summary, metrics, step)

    with mock.patch.object(Summarizer, "log_metrics", keep):
        command("train", *arguments)
    return dict(logs)


def held_out_losses(result):
    line = re.search(r"Held-out loss: (.*)\.\n", result.stdout)[1]
    return [float(part.split()[0]) for part in line.split(", ")]


def weights_in(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder).state_dict()


def assert_same_weights(first, second):
    ours, theirs = weights_in(first), weights_in(second)
    assert all(ours[name].equal(theirs[name]) for name in ours)


if __name__ == "__main__":  # For a test in the other environment.
    runs = json.loads(Path(sys.argv[1]).read_text())
    Path(sys.argv[1]).write_text(json.dumps({name: logs_of(*runs[name]) for name in runs}))
