"""The ``composer-masking`` command. Heavy imports wait inside the commands, so help is quick."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path
from traceback import format_exc
from typing import Annotated

import typer
from rich.progress import Progress

from composer_masking.audit.inspect.render import print_inspection, print_row
from composer_masking.audit.plots import plot_tokens, plot_weights, require_plottable
from composer_masking.audit.report import CheckRequest, print_check
from composer_masking.audit.yamls.precheck import precheck_before_imports
from composer_masking.audit.yamls.reading import read_config, the_trainer
from composer_masking.commands.check import run_check
from composer_masking.commands.init import write_config
from composer_masking.commands.train import run_training
from composer_masking.errors import MaskingError, describe_error
from composer_masking.lookup import beside
from composer_masking.terminal import make_console, printable, quietly, to_json
from composer_masking.train.method import Method

FAILED = 1
BAD_INPUT = 2

app = typer.Typer(
    help="Write a config, see what it trains on, prove its gradient, and run it.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Config = Annotated[Path, typer.Argument(help="A YAML from init, or one of llm-foundry's.")]
Overrides = Annotated[list[str] | None, typer.Argument(help="key=value, as for llmfoundry train.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print a versioned report for programs.")]
ReadRemote = Annotated[
    bool, typer.Option("--read-remote-data", help="Let the loader read from a remote store.")
]
Traceback = Annotated[bool, typer.Option("--traceback", help="Also show where an error arose.")]


@app.command()
def init(
    model: Annotated[
        str, typer.Argument(help="A model on the hub, its folder, or a run's folder.")
    ],
    data: Annotated[
        list[str], typer.Argument(help="JSONL, JSON, CSV, Parquet or text files, or hub data sets.")
    ],
    lora: Annotated[bool, typer.Option("--lora", help="Train a LoRA adapter.")] = False,
    qlora: Annotated[bool, typer.Option("--qlora", help="The same, on weights in 4 bits.")] = False,
    evaluation: Annotated[
        str | None,
        typer.Option("--eval", metavar="FILE", help="Score these rows, and hold none out."),
    ] = None,
    rewards: Annotated[
        list[str] | None,
        typer.Option("--reward", metavar="MODULE:FUNCTION", help="Repeatable. Train with GRPO."),
    ] = None,
    teacher: Annotated[str | None, typer.Option(metavar="MODEL", help="Distil this model.")] = None,
    settings: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Repeatable. A key of the dataset."),
    ] = None,
    traceback: Traceback = False,
) -> None:
    """Print a config that trains the model on the files, on this machine."""
    with _errors_as_status(traceback):
        console = make_console(stderr=True, soft_wrap=True)
        method = Method(lora or qlora, qlora, rewards or [], teacher)
        with console.status("Reading the data"), quietly():
            config, findings = write_config(model, data, evaluation, method, settings or [])
        for finding in findings:
            console.print(printable(finding))
        print(config, end="")


@app.command()
def train(
    config: Config,
    overrides: Overrides = None,
    world_size: Annotated[
        int | None,
        typer.Option(min=1, help="How many local ranks to use. The default is all GPUs."),
    ] = None,
    best: Annotated[
        bool, typer.Option("--best", help="Keep the best model on held-out rows, and not the last.")
    ] = False,
    traceback: Traceback = False,
) -> None:
    """Train the config, and save a model that plain Transformers loads.

    Exit status 0 is a finished run, 2 an error, and 130 or 143 a run that Ctrl-C or SIGTERM has
    stopped.
    """
    stopped_by: int | None = signal.SIGINT
    with _errors_as_status(traceback), suppress(KeyboardInterrupt):
        stopped_by = run_training(config, overrides or [], world_size=world_size, keeps_best=best)
    raise typer.Exit(0 if stopped_by is None else 128 + stopped_by)


@app.command()
def check(
    config: Config,
    overrides: Overrides = None,
    steps: Annotated[int, typer.Option(min=1, help="How many steps to replay.")] = 2,
    rows: Annotated[
        int | None, typer.Option(min=2, help="Rows per step, in place of the config's.")
    ] = None,
    microbatch_size: Annotated[
        list[int] | None,
        typer.Option(min=1, help="Repeatable, in place of 1 and 2. The config's is always tried."),
    ] = None,
    world_size: Annotated[int, typer.Option(min=1, help="How many local ranks to use.")] = 1,
    shrink: Annotated[
        bool, typer.Option("--shrink", help="Use a tiny random model of the same architecture.")
    ] = False,
    keeps_compile: Annotated[
        bool, typer.Option("--compile", help="Keep the config's compile_config.")
    ] = False,
    shift_labels: Annotated[
        bool | None, typer.Option(help="Whether the loss shifts, if the model cannot tell.")
    ] = None,
    plot: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Draw each target's weight, stock and exact."),
    ] = None,
    read_remote: ReadRemote = False,
    as_json: AsJson = False,
    traceback: Traceback = False,
) -> None:
    """Compare the config's gradient and loss with the whole batch's.

    Exit status 0 is a pass, 1 a failed check, and 2 a bad command or config.
    """
    with _errors_as_status(traceback):
        if plot is not None:
            require_plottable(plot)
        request = CheckRequest(
            path=config,
            overrides=overrides or [],
            steps=steps,
            rows=rows,
            microbatch_sizes=tuple(microbatch_size or ()),
            world_size=world_size,
            shrink=shrink,
            keeps_compile=keeps_compile,
            shift_labels=shift_labels,
            read_remote=read_remote,
            with_weights=plot is not None,
        )
        with make_console(stderr=True).status("Replaying the first steps"):
            report = run_check(request)
        if as_json:
            print(to_json("check", report))
        else:
            print_check(report, make_console())
        if plot is not None and report.weights is not None:
            plot_weights(report.weights, plot)
    raise typer.Exit(0 if report.passed else FAILED)


@app.command()
def inspect(
    config: Config,
    overrides: Overrides = None,
    samples: Annotated[int, typer.Option(min=0, help="How many examples to show.")] = 3,
    row: Annotated[
        str | None, typer.Option(metavar="FILE:LINE", help="Show only what this row becomes.")
    ] = None,
    max_batches: Annotated[
        int | None, typer.Option(min=1, help="Stop after this many batches.")
    ] = None,
    world_size: Annotated[int, typer.Option(min=1, help="How many ranks the run will use.")] = 1,
    strict: Annotated[bool, typer.Option("--strict", help="Exit with 1 on any finding.")] = False,
    plot: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Draw the lengths, and where the tokens go."),
    ] = None,
    read_remote: ReadRemote = False,
    as_json: AsJson = False,
    traceback: Traceback = False,
) -> None:
    """Show what the config trains on, and what it loses. No weights are loaded."""
    with _errors_as_status(traceback), beside(config):
        if row is not None and (plot or strict):
            raise MaskingError("--plot and --strict are about all rows", "leave out --row")
        if plot is not None:
            require_plottable(plot)
        console = make_console(stderr=True)
        bar = Progress(console=console, transient=True, disable=not console.is_terminal)
        with bar, quietly():
            settings = read_config(config, overrides or [])
            precheck_before_imports(settings, "inspect")
            task = bar.add_task("Reading the data", total=None)
            host = "composer.foundry" if the_trainer() == "composer" else "transformers.training"
            report = import_module(f"composer_masking.hosts.{host}.inspecting").inspect_config(
                settings,
                row,
                samples=samples,
                max_batches=max_batches,
                world_size=world_size,
                read_remote=read_remote,
                progress=lambda done, total: bar.update(task, completed=done, total=total),
            )
        if as_json:
            print(to_json("inspect" if row is None else "inspect --row", report))
        else:
            (print_inspection if row is None else print_row)(report, make_console())
        if plot is not None:
            plot_tokens(report, plot)
    raise typer.Exit(FAILED if strict and report.has_findings else 0)


@contextmanager
def _errors_as_status(traceback: bool) -> Iterator[None]:
    # Any error is status 2, so that 1 always means a wrong gradient, or a finding.
    try:
        yield
    except Exception as error:
        console = make_console(stderr=True)
        if traceback:
            console.print(printable(format_exc(), keep="\n"), soft_wrap=True)
        message = printable(describe_error(error), keep="\n")
        console.print(f"Error: {message}", style="red", soft_wrap=True)
        raise typer.Exit(BAD_INPUT) from None


def main() -> None:
    # A terminal may lack a character of the data.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    app()
