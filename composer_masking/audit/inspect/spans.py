"""An example as stretches of text that are or are not trained on."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from rich.table import Table
from rich.text import Text

from composer_masking.terminal import printable

if TYPE_CHECKING:  # `--help` imports this.
    from composer_masking.plan.examples import ExampleBatch

_SPAN_STYLES = {"input": "cyan", "prompt": "cyan", "trained": "bold green", "padding": "dim"}
_LONGEST_SPAN = 600


@dataclass
class Span:
    """A stretch of an example whose tokens are all of one kind and weight."""

    kind: str  # input, prompt, trained or padding
    tokens: int
    text: str
    weight: float = 0.0


def spans_of(
    source: "ExampleBatch", row: int, decode: Callable[[list[int]], str]
) -> Iterator[Span]:
    def group(tokens: Any, real: Any, weights: Any, unscored_kind: str) -> Iterator[Span]:
        kinds = [
            ("trained" if weight else unscored_kind if is_real else "padding", weight)
            for is_real, weight in zip(real.tolist(), weights.tolist(), strict=True)
        ]
        for (kind, weight), run in itertools.groupby(
            zip(kinds, tokens.tolist(), strict=True), lambda pair: pair[0]
        ):
            ids = [token for _, token in run]
            text = "" if kind == "padding" else decode(ids)
            yield Span(kind, len(ids), text, float(f"{weight:.7g}"))

    inputs, labels = source.batch["input_ids"][row], source.batch["labels"][row]
    weights, real = source.weights[row], [side[row] for side in source.real]
    if len(real) == 2:
        yield from group(inputs, real[0], 0 * real[0], "input")
        yield from group(labels, real[1], weights, "prompt")
    else:
        yield from group(labels.where(weights != 0, inputs), real[0], weights, "prompt")


def span_table(spans: list[Span]) -> Table:
    grid = Table.grid(padding=(0, 2))
    grid.add_column(no_wrap=True)
    grid.add_column(justify="right", no_wrap=True)
    grid.add_column(no_wrap=True)
    grid.add_column(overflow="fold")
    for span in spans:
        style, weight = _SPAN_STYLES[span.kind], f"×{span.weight:g}" if span.weight else ""
        grid.add_row(
            Text(f"  {span.kind}", style), str(span.tokens), weight, Text(_shown(span), style)
        )
    return grid


def _shown(span: Span) -> str:
    text, half = span.text, _LONGEST_SPAN // 2
    if len(text) > _LONGEST_SPAN:
        text = f"{text[:half]} [{len(text) - 2 * half:,} characters left out] {text[-half:]}"
    return printable(text)
