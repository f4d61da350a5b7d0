"""The same config gives the same run under llm-foundry and, in its own environment, the Trainer."""

import contextlib
import json
import os
import subprocess

import pytest

from tests.data.support import write_jsonl
from tests.support.commands import CHATS, ROOT, command, example, logs_of

OTHER_PYTHON = ROOT / ".venv-trl/bin/python"
OUR_LOADER = "train_loader.name=masked_finetuning"
SHORT = ["max_duration=4ba", "eval_subset_num_batches=1", "optimizer.lr=1e-3"]
LINEAR = "scheduler={name: linear_decay_with_warmup, t_warmup: 0.4dur, alpha_f: 0.2}"
EXAMPLES = {
    "fine-tuning": ["quickstart", OUR_LOADER, LINEAR, "optimizer.weight_decay=1e-3"],
    "lion": ["quickstart", OUR_LOADER, "optimizer.name=decoupled_lionw"],
    "experts": ["quickstart", OUR_LOADER],
    "t5": ["t5", OUR_LOADER],
    "distillation": ["distillation", OUR_LOADER],
    **{name: [name] for name in ("mixture", "dpo", "kto", "own_loss", "ppo", "grpo")},
}
COMPARED = ("loss/train/", "preference/", "policy/", "tokens/step/loss", "gradient_norm")
COMPARED += ("metrics/eval/LanguageCross", "metrics/eval/Loss", "metrics/eval/p", "tokens/source/")


@pytest.fixture(scope="module")
def runs(tiny_hub, tmp_path_factory):
    """Each run's logs under both trainers, which work side by side."""
    folder = tmp_path_factory.mktemp("both")
    (folder / "bytes.py").write_text(
        "def mean(completions): return [sum(c.encode()) / 999 for c in completions]"
    )
    listed = {
        name: example(tiny_hub, first, *SHORT, *more) for name, (first, *more) in EXAMPLES.items()
    }
    listed["experts"].append(f"variables.model={tiny_hub / 'mixtral'}")
    for name in ("ppo", "grpo"):
        listed[name].append("algorithms.policy_optimization.reward=bytes:mean")
    with contextlib.chdir(folder):
        rows = write_jsonl(folder / "chats.jsonl", CHATS)
        (folder / "lora.yaml").write_text(
            command("init", tiny_hub / "llama", rows, "--lora").stdout
        )
        listed["init --lora"] = ["lora.yaml", "max_duration=1ep"]

        def named(trainer):
            return {
                name: [*listed[name], f"run_name={trainer}-{at}"] for at, name in enumerate(listed)
            }

        (folder / "runs.json").write_text(json.dumps(named("theirs")))
        script = f"import sys, runpy; sys.path.append({str(ROOT)!r}); "
        script += "runpy.run_module('tests.support.commands', run_name='__main__')"
        environment = {key: value for key, value in os.environ.items() if key != "LOCAL_RANK"}
        with subprocess.Popen([OTHER_PYTHON, "-c", script, "runs.json"], env=environment) as other:
            ours = {name: logs_of(*arguments) for name, arguments in named("ours").items()}
        assert other.returncode == 0
    return ours, json.loads((folder / "runs.json").read_text())


@pytest.mark.slow
@pytest.mark.skipif(not OTHER_PYTHON.exists(), reason="make test installs the other environment")
def test_each_objective_has_the_same_losses_and_metrics(runs):
    (composers, trainers), unequal = runs, []
    for name, logs in composers.items():
        assert len(set(logs["loss/train/total"])) > 1, name
        for key in (key for key in logs if key.startswith(COMPARED)):
            if trainers[name].get(key) != pytest.approx(logs[key], rel=1e-3, abs=1e-5):
                unequal.append(f"{name}: {key} is {logs[key]} and {trainers[name].get(key)}")
    assert not unequal, "\n".join(unequal)
