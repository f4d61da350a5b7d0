"""Time skip_masked_tokens beside llm-foundry and Transformers.

python scripts/benchmark first.jsonl second.jsonl --plot benchmark.png
"""

import argparse
import statistics
import sys
import warnings
from collections import defaultdict
from functools import partial
from pathlib import Path

import workloads
from contenders import Bench, Step
from tabulate import tabulate

OURS = "skip_masked_tokens"
STOCK = "llm-foundry, defaults"
DENSE = "dense pretraining"
Results = dict[str, dict[str, list[Step]]]  # By data set, then by contender.


def race(contenders: dict, num_rounds: int) -> dict[str, list[Step]]:
    """Alternate the contenders, in reverse every other round, so that drift favours none."""
    steps = defaultdict(list)
    for turn in range(num_rounds):
        for name in list(contenders)[:: -1 if turn % 2 else 1]:
            steps[name].append(contenders[name](turn))
            print(f"round {turn + 1}, {name}: {steps[name][-1]}", file=sys.stderr, flush=True)
    return {name: steps[name] for name in contenders}


def race_on_file(bench: Bench, path: Path, batches: list, args: argparse.Namespace) -> dict:
    load = partial(workloads.foundry_batches, path, bench.tokenizer, args.rows, args.width)
    longest = load(args.rounds, pad_to_longest=True)
    packed = load(args.rounds, packing_ratio="auto")
    grouped = workloads.grouped_by_length(batches, args.rounds)
    rows = [workloads.unpadded(batch) for batch in batches[: args.rounds]]
    reference = {0: None if args.quick else bench.reference_gradient(rows[0])}.get
    contenders = {
        OURS: lambda turn: bench.foundry_step(batches[turn], reference(turn), ours=True),
        f"{OURS}, sdpa": lambda turn: bench.foundry_step(
            batches[turn], reference(turn), ours=True, attention="sdpa"
        ),
        STOCK: lambda turn: bench.foundry_step(batches[turn], reference(turn)),
        "llm-foundry, pad_to_longest": lambda turn: bench.foundry_step(
            longest[turn], reference(turn)
        ),
        "Trainer, dynamic padding": lambda turn: bench.transformers_step(
            rows[turn], reference(turn)
        ),
        "llm-foundry, packing_ratio auto": lambda turn: bench.foundry_step(
            packed[turn % len(packed)]
        ),
        "Trainer, group_by_length": lambda turn: bench.transformers_step(grouped[turn]),
    }
    chosen = (OURS, STOCK) if args.quick else contenders
    return race({name: contenders[name] for name in chosen}, args.rounds)


def race_on_dense_rows(bench: Bench, batches: list, num_rounds: int) -> dict:
    dense = workloads.dense_batch(batches)
    rows = [{"input_ids": row, "labels": row} for row in dense["labels"].tolist()]
    reference = {0: bench.reference_gradient(rows)}.get
    contenders = {
        OURS: lambda turn: bench.foundry_step(dense, reference(turn), ours=True),
        STOCK: lambda turn: bench.foundry_step(dense, reference(turn)),
    }
    return race(contenders, num_rounds + num_rounds % 2)


def mean_seconds(steps: list[Step]) -> float:
    return statistics.mean(step.seconds for step in steps)


def peak_gib(steps: list[Step]) -> float:
    return max(step.peak_bytes for step in steps) / 2**30


def targets_per_second(steps: list[Step]) -> float:
    return sum(step.targets for step in steps) / sum(step.seconds for step in steps)


def print_table(headers: list[str], rows: list) -> None:
    print(tabulate(rows, headers, tablefmt="github", disable_numparse=True), end="\n\n", flush=True)


def print_races(results: Results) -> None:
    rows, gains = [], defaultdict(list)
    for data, contenders in results.items():
        for name, steps in contenders.items():
            gain = targets_per_second(contenders[OURS]) / targets_per_second(steps)
            gains[name] += [gain] if data != DENSE else []
            error = steps[0].gradient_error
            seconds = [step.seconds for step in steps]
            rows.append(
                [
                    data,
                    name,
                    f"{mean_seconds(steps):.1f} ({min(seconds):.1f}-{max(seconds):.1f})",
                    f"{targets_per_second(steps):.1f}",
                    f"{gain:.3f}x" if data == DENSE else f"{gain:.2f}x",
                    f"{peak_gib(steps):.2f}",
                    "-" if error is None else f"{error:.1e}",
                ]
            )
    headers = ["Data", "Contender", "s/step (range)", "Targets/s", "Our gain", "Peak GiB"]
    print_table([*headers, "Gradient error"], rows)
    means = [[name, f"{statistics.geometric_mean(each):.2f}x"] for name, each in gains.items()]
    print_table(["Beside", "Gain, geometric mean"], means[1:])


def plot(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 1.9 * len(results)), layout="constrained")
    heights = [len(contenders) for contenders in results.values()]
    grid = figure.subplots(
        len(results), 2, sharey="row", sharex="col", height_ratios=heights, squeeze=False
    )
    for (time_axes, memory_axes), (data, contenders) in zip(grid, results.items(), strict=True):
        colours = ["#1b6ca8" if name == OURS else "#b5b5b5" for name in contenders]
        steps = list(contenders.values())
        errors = [each[0].gradient_error for each in steps]
        notes = ["" if error is None else f", error {error:.0e}" for error in errors]
        seconds = [mean_seconds(each) for each in steps]
        bars = time_axes.barh(list(contenders), seconds, color=colours)
        labels = [f"{time:.1f} s{note}" for time, note in zip(seconds, notes, strict=True)]
        time_axes.bar_label(bars, labels, padding=3)
        bars = memory_axes.barh(list(contenders), [peak_gib(each) for each in steps], color=colours)
        memory_axes.bar_label(bars, fmt="%.1f", padding=3)
        time_axes.invert_yaxis()
        time_axes.set_title(data, loc="left", parse_math=False)
        time_axes.margins(x=0.7)
        memory_axes.margins(x=0.12)
    time_axes.set_xlabel("Seconds per step, with the gradient's error against float64")
    memory_axes.set_xlabel("Peak memory, GiB")
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("files", nargs="+", type=Path, help="JSONL with prompt and response")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--width", type=int, default=512, help="max_seq_len")
    parser.add_argument("--rows", type=int, default=16, help="rows per step")
    parser.add_argument("--microbatch-size", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=2, help="timed steps per contender")
    parser.add_argument(
        "--quick", action="store_true", help="only beside stock, with no gradient or dense rows"
    )
    parser.add_argument("--plot", type=Path, default=Path("benchmark.png"))
    args = parser.parse_args()
    if missing := [str(path) for path in args.files if not path.is_file()]:
        parser.error(f"no such file: {', '.join(missing)}")
    warnings.simplefilter("ignore")

    bench, size = Bench(args.model, args.microbatch_size), args.microbatch_size
    data = {
        path: workloads.foundry_batches(path, bench.tokenizer, args.rows, args.width)
        for path in args.files
    }
    if short := [str(path) for path, batches in data.items() if len(batches) < args.rounds]:
        parser.error(f"too few rows for {args.rounds} rounds in {', '.join(short)}")
    first = data[args.files[0]]
    warm_up = {key: value[:size] for key, value in first[0].items()}
    bench.foundry_step(warm_up)
    bench.foundry_step(warm_up, ours=True)
    bench.transformers_step(workloads.unpadded(warm_up))

    results = {path.stem: race_on_file(bench, path, data[path], args) for path in args.files}
    if not args.quick:
        results[DENSE] = race_on_dense_rows(bench, first, args.rounds)
    print_races(results)
    plot(results, args.plot)

    rows = []
    for path, batches in data.items():
        positions = workloads.count_positions(batches, size)
        seconds = workloads.planning_seconds(batches[0], size)
        share = seconds / results[path.stem][OURS][0].seconds
        ratios = [f"{positions[part]:.3f}" for part in ("body", "head")]
        rows.append([path.stem, *ratios, f"{1000 * seconds:.1f} ms", f"{share:.3%}"])
    print_table(["Data", "Body / real tokens", "Head / targets", "Planning", "Of a step"], rows)
    rows = []
    for shape in [(args.rows * a, args.width * b) for a in (1, 10) for b in (1, 10)]:
        seconds = workloads.planning_seconds(workloads.ragged_batch(*shape), size)
        rows.append([*shape, f"{1000 * seconds:.1f} ms"])
    print_table(["Rows", "Width", "Planning"], rows)
    seconds = workloads.planning_seconds(workloads.dense_batch(first), size)
    print(f"Planning a dense batch takes {1000 * seconds:.1f} ms.")


if __name__ == "__main__":
    main()
