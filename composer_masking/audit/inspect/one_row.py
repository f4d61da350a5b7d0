"""`composer-masking inspect --row`: show what one row becomes, without tokenizing the others."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from composer_masking.audit.inspect.findings import RowReport
from composer_masking.audit.inspect.scanning import TextComparer
from composer_masking.audit.inspect.spans import Span, spans_of
from composer_masking.config import WeightingOptions
from composer_masking.data.finding import find_rows
from composer_masking.data.records import Record
from composer_masking.data.settings import Source, read_settings
from composer_masking.data.summary import Summary
from composer_masking.data.tokenizing import RowTokenizer
from composer_masking.errors import MaskingError, counted
from composer_masking.masks import MaskRule
from composer_masking.plan.columns import pad_examples
from composer_masking.plan.examples import read_examples


def find_row(sources: Iterable[tuple[str, Source]], place: str) -> tuple[str, Source, Record]:
    """Find a row among these sources, each of which comes with the config's key of its loader.

    ``place`` is ``FILE:LINE``, a warning's ``FILE, line LINE``, or only the line of one file.
    """
    if not (parts := re.fullmatch(r"(?:(.*)(?::|, (?:line|item|row) ))?([0-9]+)", place, re.S)):
        raise MaskingError(f"--row is {place!r}", "give a file and a line, as in chats.jsonl:12")
    path, number = parts[1], int(parts[2])
    stretches = [
        (where, source, stretch)
        for where, source in sources
        for stretch in ([] if source.is_streamed else find_rows(source))
    ]
    names = list(dict.fromkeys(stretch.file.name for *_, stretch in stretches))
    if not names:
        raise MaskingError(
            "--row shows a row of a file, and this config reads none",
            "MDS shards have no lines, and remote files need --read-remote-data",
        )
    same = [name for name in names if path and Path(name).resolve() == Path(path).resolve()]
    named = same or [name for name in names if not path or f"/{name}".endswith(f"/{path}")]
    if len(named) != 1:
        raise MaskingError(f"--row must name one of the config's files: {', '.join(names)}")
    for where, source, stretch in stretches:
        if stretch.file.name in named and (record := stretch.find(number)):
            return where, source, record
    raise MaskingError(f"the config reads no row at line {number} of {named[0]}")


def describe_row(
    where: str, loader: dict[str, Any], source: Source, record: Record, tokenizer: Any
) -> RowReport:
    """Return what the loader ``masked_finetuning`` at ``where`` makes of a row."""
    reading = read_settings(loader["dataset"]).reading
    row, summary = RowTokenizer(tokenizer, reading, source)(record), Summary()
    summary.add(row)
    notes = ["; ".join(note) for note in summary.problems()]
    if row.lost:
        notes.append(f"{counted(row.lost, 'target')} would need max_seq_len {row.needed_length}")
    samples = [
        spans_in(
            pad_examples(
                [vars(example)],
                [row.weight * source.weight],
                pad_token=0,
                has_decoder=not reading.decoder_only_format,
            ),
            tokenizer,
        )
        for example in row.examples
    ]
    titles = ["chosen" if is_desirable else "rejected" for is_desirable in row.desirable]
    titles = (titles or [""] * len(samples))[: len(samples)]
    return RowReport(record.where, where, row.is_held_out, samples, titles, notes)


def spans_in(batch: Any, tokenizer: Any) -> list[Span]:
    weighting = WeightingOptions()
    source = read_examples(batch, MaskRule.of(weighting, shifts=True), weighting)
    spans = spans_of(source, 0, TextComparer(tokenizer).decode)
    return [span for span in spans if span.kind != "padding"]
