"""`composer-masking inspect --row`: show what one row becomes, without tokenizing the others."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from llmfoundry.data.finetuning import tasks
from llmfoundry.data.finetuning.dataloader import build_collate_fn

from composer_masking.audit.foundry import loading
from composer_masking.audit.foundry.config import loaders_in
from composer_masking.audit.foundry.validation import errors_from, validate
from composer_masking.audit.inspect.comparing import TextComparer
from composer_masking.audit.inspect.findings import RowReport
from composer_masking.audit.inspect.spans import Span, spans_of
from composer_masking.config import WeightingOptions
from composer_masking.data.finding import find_preprocessing, find_rows
from composer_masking.data.records import Record, Stretch
from composer_masking.data.settings import Source, read_settings
from composer_masking.data.summary import Summary
from composer_masking.data.tokenizing import RowTokenizer
from composer_masking.errors import MaskingError, counted
from composer_masking.masks import MaskRule
from composer_masking.plan.examples import read_examples
from composer_masking.plan.rows import pad_examples


def inspect_row(config: dict[str, Any], place: str, *, read_remote: bool) -> RowReport:
    """``place`` is ``FILE:LINE``, a warning's ``FILE, line LINE``, or only the line of one file."""
    if not (parts := re.fullmatch(r"(?:(.*)(?::|, (?:line|item|row) ))?([0-9]+)", place, re.S)):
        raise MaskingError(f"--row is {place!r}", "give a file and a line, as in chats.jsonl:12")
    config = validate(config, "inspect")
    where, source, record = _find(list(_stretches(config, read_remote)), parts[1], int(parts[2]))
    loader, tokenizer = loaders_in(config)[where], loading.build_tokenizer(config)
    if loader["name"] == "finetuning":
        return _as_finetuning_reads_it(where, loader, source, record, tokenizer)
    reading = read_settings(loader["dataset"]).reading
    row, summary = RowTokenizer(tokenizer, reading, source)(record), Summary()
    summary.add(row)
    notes = [message.removeprefix("masked_finetuning ") for message in summary.warnings()]
    if row.lost:
        notes.append(f"{counted(row.lost, 'target')} would need max_seq_len {row.needed_length}")
    samples = [
        _spans(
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


def _stretches(config: dict[str, Any], read_remote: bool) -> Iterator[tuple[str, Source, Stretch]]:
    for where, loader in loaders_in(config).items():
        sources: tuple[Source, ...] = ()
        if loader["name"] == "masked_finetuning":
            sources = read_settings(loader["dataset"]).sources
        elif loader["name"] == "finetuning":
            sources = (loading.source_of(loader["dataset"]),)
        for source in sources if read_remote or not loading.remote_place(loader) else ():
            stretches = [] if source.is_streamed else find_rows(source)
            yield from ((where, source, stretch) for stretch in stretches)


def _find(
    stretches: list[tuple[str, Source, Stretch]], given: str | None, number: int
) -> tuple[str, Source, Record]:
    names = list(dict.fromkeys(stretch.file.name for *_, stretch in stretches))
    if not names:
        raise MaskingError(
            "--row shows a row of a file, and this config reads none",
            "MDS shards have no lines, and remote files need --read-remote-data",
        )
    same = [name for name in names if given and Path(name).resolve() == Path(given).resolve()]
    found = same or [name for name in names if not given or f"/{name}".endswith(f"/{given}")]
    if len(found) != 1:
        raise MaskingError(f"--row must name one of the config's files: {', '.join(names)}")
    for where, source, stretch in stretches:
        if stretch.file.name in found and (record := stretch.find(number)):
            return where, source, record
    raise MaskingError(f"the config reads no row at line {number} of {found[0]}")


def _as_finetuning_reads_it(
    where: str, loader: dict[str, Any], source: Source, record: Record, tokenizer: Any
) -> RowReport:
    dataset = {**loader["dataset"], "packing_ratio": None, "max_leftover_bins_to_keep": None}
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    preprocess = find_preprocessing(source) or dict
    with errors_from(record.where):
        tokens = tasks.tokenize_formatted_example(preprocess(record.values), tokenizer)
        collate, _ = build_collate_fn({**loader, "dataset": dataset}, tokenizer, 1)
    rules = collate.target_prompts, collate.target_responses, dataset["decoder_only_format"]
    if not tasks.is_valid_ift_example(dataset["max_seq_len"], *rules, tokens):
        why = "it is too long, or its prompt or its answer is empty"
        return RowReport(record.where, where, False, [], [], [why])
    return RowReport(record.where, where, False, [_spans(collate([tokens]), tokenizer)], [""], [])


def _spans(batch: Any, tokenizer: Any) -> list[Span]:
    weighting = WeightingOptions()
    source = read_examples(batch, MaskRule.of(weighting, shifts=True), weighting)
    spans = spans_of(source, 0, TextComparer(tokenizer).decode)
    return [span for span in spans if span.kind != "padding"]
