"""Generate the small made-up data sets that the example YAMLs train on.

python scripts/make_data.py            # writes output/data/
"""

import argparse
import json
import random
from importlib.util import find_spec
from itertools import product
from pathlib import Path

ITEMS = ["bolts", "candles", "kettles", "ladders", "lamps", "mugs", "pencils", "ropes", "tiles"]
TOWNS = ["Bergen", "Cork", "Ghent", "Graz", "Lyon", "Malmö", "Porto", "Turin"]
DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday"]


def make_example(rng: random.Random) -> dict[str, str]:
    """An order, and a question whose answer is one word or one line per item."""
    order = {item: rng.randint(2, 40) for item in rng.sample(ITEMS, rng.randint(1, 5))}
    town, day = rng.choice(TOWNS), rng.choice(DAYS)
    goods = ", ".join(f"{count} {item}" for item, count in order.items())
    slip = "".join(f"- {item}: {count}\n" for item, count in order.items())
    question, answer = rng.choice(
        [
            ("Where does it go?", town),
            ("When is it due?", day),
            ("Write the packing slip.", f"To: {town}\n{slip}Due: {day}"),
        ]
    )
    return {"prompt": f"Send {goods} to {town} by {day}. {question}\n", "response": answer}


def make_chat(rng: random.Random) -> dict[str, list[dict[str, str]]]:
    messages = []
    for _ in range(rng.randint(1, 2)):
        example = make_example(rng)
        messages.append({"role": "user", "content": example["prompt"].strip()})
        messages.append({"role": "assistant", "content": example["response"]})
    return {"messages": messages}


def make_weighted_chat(rng: random.Random) -> dict:
    """A wrong answer that is not trained, then its correction, which counts double."""
    example = make_example(rng)
    turns = [
        ("user", example["prompt"].strip(), 0),
        ("assistant", "I cannot tell.", 0),
        ("user", "Read the order again.", 0),
        ("assistant", example["response"], 2),
    ]
    return {"messages": [{"role": r, "content": text, "weight": w} for r, text, w in turns]}


def make_pair(rng: random.Random) -> dict[str, str]:
    """The rejected answer is to another order."""
    example = other = make_example(rng)
    while other["response"] == example["response"]:
        other = make_example(rng)
    return {
        "prompt": example["prompt"],
        "chosen": example["response"],
        "rejected": other["response"],
    }


def make_labelled(rng: random.Random) -> dict:
    """One answer in three is right."""
    pair, is_right = make_pair(rng), rng.random() < 1 / 3
    answer = pair["chosen" if is_right else "rejected"]
    return {"prompt": pair["prompt"], "completion": answer, "label": is_right}


def make_prompts(rng: random.Random) -> list[dict[str, str]]:
    """Each item with each town once, in a random order."""
    return [
        {"prompt": f"We sent the {item} to {town}. The boxes held", "item": item}
        for item, town in rng.sample(list(product(ITEMS, TOWNS)), len(ITEMS) * len(TOWNS))
    ]


def write_jsonl(path: Path, rows: list[dict]) -> None:
    lines = [json.dumps(row, ensure_ascii=False) + "\n" for row in rows]
    path.write_text("".join(lines), encoding="utf-8")


def write_text_shards(folder: Path, rng: random.Random) -> None:
    """Rows of several documents each, in the MDS format of llm-foundry's ``text`` loader."""
    rows = [
        ["".join(make_example(rng).values()) for _ in range(rng.randint(1, 4))] for _ in range(512)
    ]
    if find_spec("streaming") is None:  # Only llm-foundry reads them.
        return
    from streaming import MDSWriter

    with MDSWriter(out=str(folder), columns={"text": "str"}, exist_ok=True) as writer:
        for documents in rows:
            writer.write({"text": "<|endoftext|>".join(documents)})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", nargs="?", type=Path, default=Path("output/data"))
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    rng = random.Random(0)
    write_jsonl(folder / "orders.jsonl", [make_example(rng) for _ in range(256)])
    write_jsonl(folder / "orders_eval.jsonl", [make_example(rng) for _ in range(16)])
    write_jsonl(folder / "chat.jsonl", [make_chat(rng) for _ in range(256)])
    write_text_shards(folder / "text", rng)
    makers = {"corrections": make_weighted_chat, "pairs": make_pair, "labelled": make_labelled}
    for name, make in makers.items():
        write_jsonl(folder / f"{name}.jsonl", [make(rng) for _ in range(256)])
        write_jsonl(folder / f"{name}_eval.jsonl", [make(rng) for _ in range(16)])
    prompts = make_prompts(rng)
    write_jsonl(folder / "prompts.jsonl", prompts[16:] * 4)
    write_jsonl(folder / "prompts_eval.jsonl", prompts[:16])


if __name__ == "__main__":
    main()
