"""Time TRL's DPOTrainer or GRPOTrainer with and without `attach`.

.venv-trl/bin/python scripts/benchmark/post_training.py dpo pairs.jsonl --preamble 1000
"""

import argparse
import json
import sys
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import transformers
from stopwatch import Step, print_gains, race
from trl_worker import Worker

ROWS = {"dpo": 8, "grpo": 2}


def read_rows(path: Path, tokenizer: Any, preamble: int) -> list[dict[str, str]]:
    """Return the file's rows, each behind so many tokens of the last ones."""
    rows = list(map(json.loads, path.read_text(encoding="utf-8").splitlines()))
    solved = (row["prompt"] + row.get("response", row.get("chosen")) for row in rows[-40:])
    start = tokenizer.decode(tokenizer.encode("\n\n".join(solved))[:preamble])
    return [{**row, "prompt": start + "\n\n" * bool(start) + row["prompt"]} for row in rows]


def dpo(worker: Worker, batch: dict[str, Any], reference: None, **options: Any) -> Step:
    keys, encode = ("prompt", "chosen", "rejected"), worker.tokenizer.encode
    rows = [{f"{key}_ids": encode(row[key]) for key in keys} for row in batch["rows"]]
    return worker.in_order(rows, reference, **options)


def grpo(worker: Worker, batch: dict[str, Any], reference: None, **options: Any) -> Step:
    prompts = [row["prompt"] for row in batch["rows"]]
    return worker.grpo_step(prompts, 8, batch.get("length", 64), drawn=batch["drawn"], **options)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("trainer", choices=ROWS)
    add("file", type=Path, help="JSONL with prompt, and with response or chosen and rejected")
    add("--model", default="HuggingFaceTB/SmolLM2-135M")
    add("--preamble", type=int, default=0, metavar="TOKENS", help="of solved rows, before each")
    add("--attached-sizes", type=int, nargs="+", default=[2], help="batch sizes with attach")
    add("--sizes", type=int, nargs="*", default=[1], help="batch sizes of the trainer alone")
    add("--rounds", type=int, default=2, help="timed steps per contender")
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    with redirect_stdout(sys.stderr):
        worker, count = Worker(args.model, "fp32"), ROWS[args.trainer]
        step = partial({"dpo": dpo, "grpo": grpo}[args.trainer], worker)
        short = dict.fromkeys(["prompt", "chosen", "rejected"], "Hello")
        step({"rows": [short], "drawn": [], "length": 2}, None, size=1)
        rows = read_rows(args.file, worker.tokenizer, args.preamble)
        batches = [{"rows": rows[at * count :][:count], "drawn": []} for at in range(args.rounds)]
        contenders = {
            f"{name}, batch size {size}": partial(step, size=size, attached=attached)
            for name, sizes, attached in [
                ("attached", args.attached_sizes, {}),
                ("alone", args.sizes, None),
            ]
            for size in sizes
        }
        steps = race(contenders, batches, None)
    print_gains(steps)
    if args.trainer == "grpo":
        print(f"Sampling adds {fmean(batch['drawn'][1] for batch in batches):.1f} s to each.")


if __name__ == "__main__":
    main()
