"""The rows of the learning curves, and one measure of held-out rows for both libraries."""

import random
import statistics
from typing import Any

import torch

MODEL = "HuggingFaceTB/SmolLM2-135M"
STEPS, EVERY, HELD_OUT = 32, 8, 128
#: For each objective, the learning rate and the rows in a step.
SETTINGS = {"dpo": (1e-5, 8), "kto": (1e-5, 16), "grpo": (1e-5, 4), "ppo": (1e-5, 32)}
SAMPLES, NEW_TOKENS, KL_WEIGHT, BETA = 8, 3, 0.05, 0.1

_NAMES = "Anna Ben Clara David Emma Frank Grace Henry Iris Jack Kate Leo".split()
_THINGS = "apple book coin drum egg flag hat key lamp map pen ring".split()


def make_rows(count: int, seed: int) -> list[dict[str, str]]:
    """Three people hold one thing each. The wrong answer is another of the three."""
    generator, rows = random.Random(seed), []
    for _ in range(count):
        names, things = generator.sample(_NAMES, 3), generator.sample(_THINGS, 3)
        facts = " ".join(f"{n} has the {t}." for n, t in zip(names, things, strict=True))
        right, wrong = generator.sample(range(3), 2)
        prompt = f"{facts} Who has the {things[right]}? Answer:"
        rows.append(
            {"prompt": prompt, "chosen": f" {names[right]}", "rejected": f" {names[wrong]}"}
        )
    return rows


def training_rows(objective: str, seed: int) -> list[dict[str, Any]]:
    held_out = {row["prompt"] for row in make_rows(HELD_OUT, 0)}
    rows = [row for row in make_rows(2000, 1 + seed) if row["prompt"] not in held_out]
    if objective == "dpo":
        return rows
    if objective == "kto":
        sides = zip(rows, [True, False] * len(rows), strict=False)
        return [
            {
                "prompt": row["prompt"],
                "completion": row["chosen" if good else "rejected"],
                "label": good,
            }
            for row, good in sides
        ]
    return [{"prompt": row["prompt"], "answer": row["chosen"]} for row in rows]


def is_right(completions: list[str], answer: list[str], **columns: Any) -> list[float]:
    return [float(text.startswith(name)) for text, name in zip(completions, answer, strict=True)]


def is_right_hundredfold(completions: list[str], answer: list[str]) -> list[float]:
    return [100 * reward for reward in is_right(completions, answer)]


@torch.no_grad()
def measure(model: Any, tokenizer: Any, objective: str) -> tuple[float, float]:
    """Return a mean over the held-out rows, and its standard error.

    For preferences it is the right answer's share of the two answers' probability. For rewards it
    is the chance that a sample starts with the right answer, which is the expected reward.
    """
    was_training, values = model.training, []
    model.eval()
    rows = make_rows(HELD_OUT, 0)
    for start in range(0, HELD_OUT, 32):
        some = rows[start : start + 32]
        prompts = [tokenizer.encode(row["prompt"]) for row in some]
        tokens = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, prompts)), batch_first=True)
        states = model.model(tokens.to(model.device), use_cache=False).last_hidden_state
        for row, prompt, state in zip(some, prompts, states, strict=True):
            chances = model.lm_head(state[len(prompt) - 1]).softmax(0)
            (right,), (wrong,) = (tokenizer.encode(row[key]) for key in ("chosen", "rejected"))
            total = chances[right] + chances[wrong] if objective in ("dpo", "kto") else 1
            values.append(float(chances[right] / total))
    model.train(was_training)
    return statistics.fmean(values), statistics.stdev(values) / HELD_OUT**0.5
