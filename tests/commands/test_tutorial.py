"""The commands and the code of the tutorial really run, beside llm-foundry and without it."""

import re
import shutil
from pathlib import Path

from transformers import AutoConfig
from typer.testing import CliRunner

from composer_masking.cli import app
from tests.support.commands import ROOT, blocks

TUTORIAL, POST_TRAINING = ROOT / "docs/tutorial.md", ROOT / "docs/post_training.md"


def run_in_a_shell(line):
    line, _, saved = line.replace("HuggingFaceTB/SmolLM2-135M-Instruct", "model").partition(">")
    program, *arguments = line.split()
    result = CliRunner().invoke(app, arguments)
    assert (program, result.exit_code) == ("composer-masking", 0), result.output
    if saved:
        Path(saved.strip()).write_text(result.stdout)
    return result.stdout


def test_the_tutorial_and_then_post_training(tiny_hub, capsys):
    Path("chats.jsonl").write_text(*blocks(TUTORIAL, "jsonl"))
    shutil.copytree(tiny_hub / "llama", "model")
    AutoConfig.from_pretrained("model", max_position_embeddings=256).save_pretrained("model")
    trained = sum(len(each) + 1 for each in ["At nine.", "Sorry, we close on Sundays.", "Yes."])
    endings = ["peft_config", "Nothing was found", "PASS", f"3 steps, {3 * trained} targets"]
    for line, ending in zip(blocks(TUTORIAL, "sh"), endings, strict=True):
        assert ending in run_in_a_shell(line)
    exec(*blocks(TUTORIAL, "python"), {})
    assert "When do you open?" in capsys.readouterr().out

    files = [*blocks(POST_TRAINING, "jsonl"), *blocks(POST_TRAINING, "python")]
    for name, text in zip(["pairs.jsonl", "prompts.jsonl", "my_rewards.py"], files, strict=True):
        Path(name).write_text(text)
    dpo, grpo, *_ = blocks(POST_TRAINING, "sh")
    _, summary = map(run_in_a_shell, dpo.splitlines())
    assert re.search(r"loss/train/total +0.693", summary)
    _, summary = map(run_in_a_shell, grpo.splitlines())
    assert "policy/reward/has_the_word" in summary and "output/prompts-grpo/model" in summary
    assert len(Path("output/prompts-grpo/completions.jsonl").read_text().splitlines()) == 3 * 2 * 8
