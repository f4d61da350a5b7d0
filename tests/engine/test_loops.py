"""The loops of docs/loops.md run as they are written, and learn."""

import json
import re
from pathlib import Path
from statistics import fmean

import pytest

from tests.support.templates import byte_tokenizer
from tests.support.tiny import HAS_COMPOSER, tiny_transformer

PAGE = Path(__file__).parents[2] / "docs/loops.md"
START, DPO, GRPO, DISTILLATION = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
PAIRS = [{"prompt": f"{n} + 1?", "chosen": f"{n + 1}", "rejected": "No."} for n in range(96)]


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Run a loop on tiny models at a rate that suits them, and return what it prints."""
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(["SmolLM2-135M", "SmolLM2-135M-Instruct"]):
        tiny_transformer("llama", vocab_size=258, seed=seed).save_pretrained(
            f"HuggingFaceTB/{name}"
        )
        byte_tokenizer("<|im_end|>").save_pretrained(f"HuggingFaceTB/{name}")

    def run_loop(loop, rows):
        Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        printed = []
        exec(START.replace("lr=1e-5", "lr=1e-2") + loop, {"print": printed.append})
        return printed

    return run_loop


def test_dpo(run):
    losses = run(DPO, PAIRS[:32])
    assert losses[0] == pytest.approx(0.693147) and losses[-1] < 0.6
    if HAS_COMPOSER:
        from tests.support.foundry import ROOT, train_yaml

        settings = ["variables.model=HuggingFaceTB/SmolLM2-135M", "max_duration=1ep"]
        settings += ["train_loader.dataset={data_files: rows.jsonl, shuffle: false}"]
        settings += ["optimizer={name: adamw, lr: 0.01, betas: [0.9, 0.999]}", "eval_first=false"]
        settings += ["scheduler={t_warmup: 0ba}", "eval_loader=null"]
        _, logs, _ = train_yaml(str(ROOT / "yamls/dpo.yaml"), *settings)
        assert losses == pytest.approx(logs["loss/train/total"], rel=1e-4)


def test_grpos_reward_rises(run):
    rewards = run(GRPO, PAIRS)
    assert fmean(rewards[-3:]) > 2 * fmean(rewards[:3])


def test_the_student_nears_its_teacher(run):
    losses = run(DISTILLATION, PAIRS)
    assert fmean(losses[-3:]) < 0.7 * fmean(losses[:3])
