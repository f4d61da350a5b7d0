"""Measure `group_by_prefix` on conversations that have one row for each turn.

.venv-trl/bin/python scripts/benchmark/grouping.py speed traces.jsonl --join 3
"""

import argparse
import json
import random
import sys
import tempfile
import time
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import torch
import transformers
import trl
from stopwatch import peak_resident_size, print_gains, race, restart_peak_resident_size
from trl_worker import Worker

import composer_masking
from composer_masking.plan.ordering import Prefixes

Row = dict[str, list[int]]
STEP_ROWS = 8


def read_conversations(path: Path, tokenizer: Any, join: int) -> list[list[Row]]:
    """Return each conversation's rows. ``join`` of the file's make one, behind all their tools."""
    records = list(map(json.loads, path.read_text(encoding="utf-8").splitlines()))
    conversations = []
    for start in range(0, len(records) - join + 1, join):
        parts = records[start : start + join]
        tools = [tool for part in parts for tool in part.get("tools") or []]
        history, rows = tokenizer.encode(f"system\n{json.dumps(tools)}") if tools else [], []
        for message in (message for part in parts for message in part["messages"]):
            text = message["content"] or json.dumps(message["tool_calls"])
            history = history + tokenizer.encode(f"\n{message['role']}\n")
            said = tokenizer.encode(text + tokenizer.eos_token)
            if message["role"] == "assistant":
                rows.append({"input_ids": history + said, "labels": [-100] * len(history) + said})
            history = history + said
        conversations.append(rows)
    return conversations


def shuffled(conversations: list[list[Row]]) -> list[Row]:
    rows = [row for each in conversations for row in each]
    return random.Random(0).sample(rows, len(rows))


def speed(conversations: list[list[Row]], args: argparse.Namespace) -> None:
    """Race on the grouped order's steps. The trainer alone takes as long in any order."""
    rows = shuffled(conversations)
    prefixes = Prefixes(row["input_ids"] for row in rows)
    order = prefixes.shuffled(STEP_ROWS, seed=0)[: args.rounds * STEP_ROWS]
    with redirect_stdout(sys.stderr):
        worker = Worker(args.model, "fp32")
        worker.in_order([{key: rows[0][key][-32:] for key in rows[0]}], None, size=1)
        contenders = {
            "attached": partial(worker.in_order, size=1, attached={}),
            "alone": partial(worker.in_order, size=1),
        }
        steps = race(
            contenders, [[rows[at] for at in x] for x in order.reshape(-1, STEP_ROWS)], None
        )
    length = np.mean([len(row["input_ids"]) for row in rows])
    print(f"{len(rows)} rows of {length:.0f} tokens, from {len(conversations)} conversations.")
    print(f"Over the file, grouping runs {prefixes.saving(STEP_ROWS):.1f} times fewer positions.")
    print_gains(steps)


def loss(conversations: list[list[Row]], args: argparse.Namespace) -> None:
    """Train for an epoch in each order, and score as many other conversations."""
    count = args.conversations
    chosen = random.Random(0).sample(conversations, 2 * count)
    trained = datasets.Dataset.from_list(shuffled(chosen[:count]))
    held_out = datasets.Dataset.from_list([row for each in chosen[count:] for row in each])
    for seed in range(args.rounds):
        for is_grouped in (False, True):
            with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
                settings = trl.SFTConfig(
                    folder,
                    num_train_epochs=1,
                    learning_rate=1e-4,
                    per_device_train_batch_size=STEP_ROWS,
                    seed=seed,
                    bf16=False,
                    gradient_checkpointing=False,
                    use_cpu=not torch.cuda.is_available(),
                    model_init_kwargs={"dtype": torch.float32},
                    dataset_kwargs={"skip_prepare_dataset": True},
                    save_strategy="no",
                    report_to=[],
                    disable_tqdm=True,
                )
                trainer = trl.SFTTrainer(args.model, settings, train_dataset=trained)
                composer_masking.attach(trainer, max_positions=1024, group_by_prefix=is_grouped)
                engine = composer_masking.Engine(trainer.model, max_positions=1024)
                score = partial(engine.evaluate, trainer.data_collator(held_out.to_list()))
                before = "" if seed or is_grouped else f"untrained: {score().loss:.4f}\n"
                trainer.train()
            print(f"{before}seed {seed}, grouped {is_grouped}: {score().loss:.4f}", flush=True)


def scale(conversations: list[list[Row]], args: argparse.Namespace) -> None:
    """Order ever more copies of the rows. Each copy starts with a token of its own."""
    rows = [np.array(row["input_ids"]) for row in shuffled(conversations)]
    for count in (100_000, 1_000_000):
        restart_peak_resident_size()
        before, start = peak_resident_size(), time.perf_counter()
        prefixes = Prefixes(np.append(at // len(rows), rows[at % len(rows)]) for at in range(count))
        prefixes.shuffled(STEP_ROWS, seed=0)
        seconds, added = time.perf_counter() - start, peak_resident_size() - before
        print(f"{count:,} rows: {seconds:.1f} s, {added / 2**20:.0f} MiB")


def main() -> None:
    measures = {each.__name__: each for each in (speed, loss, scale)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("measure", choices=measures)
    add("file", type=Path, help="JSONL with messages, and perhaps tools")
    add("--model", default="HuggingFaceTB/SmolLM2-135M")
    add("--join", type=int, default=1, help="so many conversations make one long trace")
    add("--conversations", type=int, default=32, help="to train on, for the loss")
    add("--rounds", type=int, default=2, help="timed steps per contender, or seeds")
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    measures[args.measure](read_conversations(args.file, tokenizer, args.join), args)


if __name__ == "__main__":
    main()
