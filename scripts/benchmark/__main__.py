"""Time skip_masked_tokens beside llm-foundry and TRL.

python scripts/benchmark first.jsonl second.jsonl --trl .venv-trl/bin/python
"""

import argparse
import runpy
import sys
import tempfile
import warnings
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import report
import workloads
from contenders import Foundry, Trl, random_model, save_reference_gradient
from llmfoundry.utils.builders import build_tokenizer
from planning import Planning
from report import OURS
from stopwatch import race
from transformers import AutoConfig

STOCK = "llm-foundry, defaults"
DENSE = "dense pretraining"


def load_data(args: argparse.Namespace, tokenizer: Any) -> dict[str, list[workloads.Batch]]:
    data = {
        path.stem: workloads.foundry_batches(path, tokenizer, args.rows, args.width)
        for path in args.files
    }
    if args.synthetic:
        data["synthetic"] = workloads.synthetic_batches(max(args.rounds, 8), args.rows, args.width)
    if short := [name for name, batches in data.items() if len(batches) < args.rounds]:
        raise SystemExit(f"too few rows for {args.rounds} rounds in {', '.join(short)}")
    first = next(iter(data.values()))
    if args.long_row:
        return {"one long row": [workloads.dense_batch(first, 1, args.long_row)]}
    if args.preamble:
        return {
            f"{name}, preamble": workloads.behind_a_preamble(batches, args.preamble)
            for name, batches in data.items()
        }
    if not (args.quick or args.attach):
        data[DENSE] = [workloads.dense_batch(first, args.rows, args.width)]
    return data


def our_side(args: argparse.Namespace, foundry: Foundry) -> dict[str, Any]:
    """The contenders that run in this process. The first is what the gains are those of."""
    budgets = [args.max_positions] if args.long_row else dict.fromkeys([None, args.max_positions])
    bare_step, contenders = args.bare and runpy.run_path(str(args.bare))["step"], {}
    for most in budgets:
        suffix = f", max_positions {most}" if most else ""
        contenders[OURS + suffix] = partial(foundry.step, ours={"max_positions": most})
        if bare_step:
            contenders[args.bare.stem + suffix] = partial(
                foundry.bare_step, step=bare_step, most=most
            )
    # Stock pads each row to the full width, which at these widths takes minutes.
    return contenders if args.long_row or args.preamble else contenders | {STOCK: foundry.step}


def trl_settings(args: argparse.Namespace) -> dict[str, dict[str, Any]]:
    alone = {"size": 1, "sampling": "sequential"}
    if args.long_row:
        return {"TRL, gradient checkpointing": {**alone, "checkpoints": True}}
    regrouped = {"size": args.microbatch_size, "sampling": "batch_rebalance"}
    others = {"TRL, batch_rebalance": regrouped} if args.microbatch_size > 1 else {}
    return {**others, "TRL, one row at a time": alone}


def attached_side(args: argparse.Namespace, trl: Trl) -> dict[str, Any]:
    """Our contender in TRL's own process."""
    size, attached = args.microbatch_size, {"max_positions": args.max_positions}
    return {"TRL, attached": partial(trl.step, size=size, sampling="sequential", attached=attached)}


def run(args: argparse.Namespace, stack: ExitStack) -> None:
    folder, size = stack.enter_context(tempfile.TemporaryDirectory()), args.microbatch_size
    if args.synthetic:
        tokenizer, config = None, random_model(args.synthetic, folder)
    else:
        tokenizer = build_tokenizer(args.model, {})
        config = {"pretrained_model_name_or_path": args.model, "pretrained": True}
    data, foundry = load_data(args, tokenizer), Foundry(config, tokenizer, size, args.precision)
    contenders, peers = our_side(args, foundry), {}
    if args.trl:
        trl = stack.enter_context(Trl(args.trl, args.model, args.precision))
        peers = {name: partial(trl.step, **each) for name, each in trl_settings(args).items()}
        contenders = attached_side(args, trl) if args.attach else contenders
    (warm_up,) = workloads.synthetic_batches(1, size, 64)
    for step in (contenders | peers).values():
        step(warm_up)

    results, reference = {}, None if args.quick or args.synthetic else f"{folder}/gradient.pt"
    for name, batches in data.items():
        print(name, file=sys.stderr)
        spread = [int((turn + 0.5) * len(batches) / args.rounds) for turn in range(args.rounds)]
        if reference:
            save_reference_gradient(args.model, batches[spread[0]], reference)
        field = {key: contenders[key] for key in (OURS, STOCK)} if name == DENSE else None
        results[name] = race(field or contenders | peers, [batches[at] for at in spread], reference)
    report.print_races(results)
    if not args.attach:
        planning = Planning(foundry.model.config, size, args.max_positions)
        report.print_planning(planning, data, results)
    report.plot(results, args.plot)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("files", nargs="*", type=Path, help="JSONL with prompt and response")
    add("--model", default="HuggingFaceTB/SmolLM2-135M")
    add("--synthetic", type=int, metavar="HIDDEN_SIZE", help="a random model and rows, offline")
    add("--trl", type=Path, metavar="PYTHON", help="the interpreter of an environment with TRL")
    add("--attach", action="store_true", help="race TRL with attach, and not llm-foundry")
    add("--bare", type=Path, metavar="FILE", help="also race its step(model, rows, max_positions)")
    add("--max-positions", type=int, help="also run with this budget")
    add("--preamble", type=int, metavar="TOKENS", help="put every row behind one")
    add("--long-row", type=int, metavar="TOKENS", help="run the first file's text as one row")
    add("--width", type=int, default=512, help="max_seq_len")
    add("--rows", type=int, default=8, help="rows per step")
    add("--microbatch-size", type=int, default=2)
    add("--precision", choices=["fp32", "amp_bf16"], default="fp32")
    add("--rounds", type=int, default=3, help="timed steps per contender")
    add("--quick", action="store_true", help="with no float64 gradient or dense rows")
    add("--planning", action="store_true", help="time only the planner, on random rows")
    add("--plot", type=Path, default=Path("benchmark.png"))
    args = parser.parse_args()
    if args.planning:
        config = AutoConfig.from_pretrained(args.model)
        planning = Planning(config, args.microbatch_size, args.max_positions)
        report.print_scaling(planning, args.rows, args.width)
        return
    if bool(args.files) == bool(args.synthetic) or (args.synthetic and args.trl):
        parser.error("give either files or --synthetic, and --trl only with files")
    if args.attach and not args.trl:
        parser.error("--attach needs --trl")
    if (args.synthetic or 0) % 256:
        parser.error("--synthetic takes a multiple of 256")
    paths = filter(None, [*args.files, args.trl, args.bare])
    if missing := [str(path) for path in paths if not path.is_file()]:
        parser.error(f"no such file: {', '.join(missing)}")
    warnings.simplefilter("ignore")
    with ExitStack() as stack:
        run(args, stack)


if __name__ == "__main__":
    main()
