"""The loops of docs/loops.md run as they are written, and learn."""

import json
import re
from pathlib import Path
from statistics import fmean

import pytest

from tests.support.templates import byte_tokenizer
from tests.support.tiny import tiny_transformer

PAGE = Path(__file__).parents[2] / "docs/loops.md"
START, DPO, GRPO, DISTILLATION = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
PAIRS = [{"prompt": f"{n} + 1?", "chosen": f"{n + 1}", "rejected": "No."} for n in range(96)]


def run(loop, rows):
    """Run a loop here, on tiny models at a rate that suits them, and return what it prints."""
    for seed, name in enumerate(["SmolLM2-135M", "SmolLM2-135M-Instruct"]):
        tiny_transformer("llama", vocab_size=258, seed=seed).save_pretrained(
            f"HuggingFaceTB/{name}"
        )
        byte_tokenizer("<|im_end|>").save_pretrained(f"HuggingFaceTB/{name}")
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    printed = []
    exec(START.replace("lr=1e-5", "lr=1e-2") + loop, {"print": printed.append})
    return printed


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_dpo():
    losses = run(DPO, PAIRS[:32])
    assert losses[0] == pytest.approx(0.693147) and losses[-1] < 0.6


def test_grpos_reward_rises():
    rewards = run(GRPO, PAIRS)
    assert fmean(rewards[-3:]) > 2 * fmean(rewards[:3])


def test_the_student_nears_its_teacher():
    losses = run(DISTILLATION, PAIRS)
    assert fmean(losses[-3:]) < 0.7 * fmean(losses[:3])
