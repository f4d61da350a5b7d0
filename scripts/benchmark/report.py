"""The benchmark's tables and its plot."""

import statistics
from pathlib import Path

import workloads
from planning import Planning
from stopwatch import Step
from tabulate import tabulate

OURS = "skip_masked_tokens"
Results = dict[str, dict[str, list[Step]]]  # By data set, then by contender.


def print_races(results: Results) -> None:
    rows = []
    for data, contenders in results.items():
        for name, steps in contenders.items():
            ours, error = next(iter(contenders.values())), steps[0].gradient_error
            ratios = [a.seconds / b.seconds for a, b in zip(steps, ours, strict=True)]
            gain = _seconds(steps) / _seconds(ours)
            rows.append(
                [
                    data,
                    name,
                    f"{_seconds(steps):.1f}",
                    "" if steps is ours else f"{gain:.2f}× ({min(ratios):.2f}–{max(ratios):.2f})",
                    f"{_peak_gib(steps):.1f}",
                    "" if error is None else f"{error:.1e}",
                ]
            )
    _print(["Data", "Contender", "s/step", "Our gain (range)", "Peak GiB", "Gradient error"], rows)


def print_planning(
    planning: Planning, data: dict[str, list[workloads.Batch]], results: Results
) -> None:
    rows = []
    for name, batches in data.items():
        seconds, balance = planning.seconds(batches[0]), planning.balance(batches[:8])
        ours = [steps for key, steps in results[name].items() if key.startswith(OURS)]
        rows.append(
            [
                name,
                f"{planning.positions_per_prefix(batches):.3f}",
                f"{balance.busiest_before:.2f} → {balance.busiest_after:.3f}",
                f"{1000 * seconds:.1f} ms",
                f"{seconds / min(map(_seconds, ours)):.3%}",
            ]
        )
    _print(["Data", "Positions per prefix", "Busiest of 8 ranks", "Planning", "Of a step"], rows)


def print_scaling(planning: Planning, size: int, width: int) -> None:
    rows = []
    for shape in [(size, width), (200, width), (2000, width), (256, 4 * width)]:
        (batch,) = workloads.synthetic_batches(1, *shape)
        memory = f"{planning.bytes_added(batch) / 2**20:.0f} MiB"
        rows.append(
            [*map("{:,}".format, shape), f"{1000 * planning.seconds(batch):.0f} ms", memory]
        )
    _print(["Rows", "Width", "Planning", "Memory added"], rows)
    rows = []
    for ranks in (8, 64, 1024):
        balance = planning.balance(workloads.synthetic_batches(ranks, size, width))
        busiest = f"{balance.busiest_before:.2f} → {balance.busiest_after:.3f}"
        milliseconds = f"{1000 * balance.seconds:.1f} ms"
        rows.append([f"{ranks:,}", busiest, f"{balance.bytes_per_rank:,.0f}", milliseconds])
    _print(["Ranks", "Busiest", "Bytes sent per rank", "Balancing"], rows)


def plot(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    heights = [len(contenders) for contenders in results.values()]
    figure = Figure(figsize=(11, 0.3 * sum(heights) + 0.8), layout="constrained")
    grid = figure.subplots(
        len(results), 2, sharey="row", sharex="col", height_ratios=heights, squeeze=False
    )
    for (time_axes, memory_axes), (data, contenders) in zip(grid, results.items(), strict=True):
        colours = ["#1b6ca8" if name.startswith(OURS) else "#b5b5b5" for name in contenders]
        for axes, measure in ((time_axes, _seconds), (memory_axes, _peak_gib)):
            values = list(map(measure, contenders.values()))
            bars = axes.barh(list(contenders), values, color=colours)
            axes.bar_label(bars, fmt="%.1f", padding=3)
            axes.margins(x=0.12)
        time_axes.invert_yaxis()
        time_axes.set_title(data, loc="left", parse_math=False)
    time_axes.set_xlabel("Seconds per step")
    memory_axes.set_xlabel("Peak memory, GiB")
    figure.savefig(path, dpi=100)


def _seconds(steps: list[Step]) -> float:
    return statistics.mean(step.seconds for step in steps)


def _peak_gib(steps: list[Step]) -> float:
    return max(step.peak_bytes for step in steps) / 2**30


def _print(headers: list[str], rows: list) -> None:
    print(tabulate(rows, headers, tablefmt="github", disable_numparse=True), end="\n\n", flush=True)
