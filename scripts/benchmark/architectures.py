"""Time TRL with and without `attach` on a random hybrid or mixture of experts of 150M weights.

.venv-trl/bin/python scripts/benchmark/architectures.py hybrid rows.jsonl --preamble 1200
"""

import argparse
import json
import sys
import tempfile
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import transformers
from stopwatch import print_gains, race
from trl_worker import Worker

TOKENIZER = "HuggingFaceTB/SmolLM2-135M"
_SHARED = {"vocab_size": 49152, "hidden_size": 512, "tie_word_embeddings": True}
CONFIGS = {
    # The proportions of Qwen3.5-0.8B, with three DeltaNet layers to each of attention.
    "hybrid": transformers.Qwen3_5TextConfig(
        **_SHARED,
        num_hidden_layers=24,
        intermediate_size=1792,
        num_attention_heads=4,
        num_key_value_heads=1,
        linear_num_key_heads=8,
        linear_num_value_heads=8,
    ),
    "experts": transformers.Qwen3MoeConfig(
        **_SHARED,
        num_hidden_layers=18,
        moe_intermediate_size=256,
        num_experts=16,
        num_experts_per_tok=4,
        num_attention_heads=8,
        num_key_value_heads=2,
        router_aux_loss_coef=0.001,
    ),
}


def read_rows(path: Path, tokenizer: Any, preamble: int) -> list[dict[str, list[int]]]:
    """Return the file's rows, each behind the text of the last ones."""
    records = list(map(json.loads, path.read_text().splitlines()))
    pairs = [tokenizer([each["prompt"], each["response"]]).input_ids for each in records]
    text = [token for prompt, response in pairs for token in prompt + response]
    start = text[len(text) - preamble :]
    return [
        {"input_ids": start + prompt + reply, "labels": [-100] * len(start + prompt) + reply}
        for prompt, reply in pairs
    ]


def race_trainers(
    worker: Worker, rows: list[Any], args: argparse.Namespace
) -> dict[str, list[Any]]:
    contenders: dict[str, dict[str, Any]] = {
        "attached": {"size": args.microbatch_size, "attached": {}},
        "alone, one row at a time": {"size": 1},
    }
    if args.microbatch_size > 1:
        contenders["alone, the same batches"] = {"size": args.microbatch_size}
    worker.step([{key: row[key][-32:] for key in row} for row in rows[:1]], 1, "sequential", None)
    steps = {name: partial(worker.in_order, **options) for name, options in contenders.items()}
    return race(steps, [rows[turn * args.rows :][: args.rows] for turn in range(args.rounds)], None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("architecture", choices=CONFIGS)
    add("file", type=Path, help="JSONL with prompt and response")
    add("--preamble", type=int, default=0, metavar="TOKENS", help="put every row behind one")
    add("--rows", type=int, default=8, help="rows per step")
    add("--microbatch-size", type=int, default=2)
    add("--rounds", type=int, default=3, help="timed steps per contender")
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.set_seed(0)
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
        transformers.AutoTokenizer.from_pretrained(TOKENIZER).save_pretrained(folder)
        model = transformers.AutoModelForCausalLM.from_config(CONFIGS[args.architecture])
        model.save_pretrained(folder)
        worker = Worker(folder, "fp32")
        steps = race_trainers(worker, read_rows(args.file, worker.tokenizer, args.preamble), args)
    print(f"{args.architecture}: {model.num_parameters() / 1e6:.0f}M weights")
    print_gains(steps)


if __name__ == "__main__":
    main()
