"""Tokenize files once, into Arrow files that every rank maps and no rank holds in memory."""

import hashlib
import itertools
import json
import math
import multiprocessing
import os
import shutil
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from threading import Thread
from typing import Any

import datasets
import pyarrow as pa
import pyarrow.compute as pc
from datasets.fingerprint import Hasher
from filelock import FileLock
from torch.utils.data import Dataset, DistributedSampler

from composer_masking.data.finding import cache_folder, find_rows
from composer_masking.data.records import Stretch
from composer_masking.data.settings import Settings, Source
from composer_masking.data.summary import Summary
from composer_masking.data.tokenizing import RowTokenizer
from composer_masking.distributed import from_every_rank
from composer_masking.patching import patched
from composer_masking.plan.ordering import Prefixes, dealt

# Written last, with the size of every other file of the cache.
_MANIFEST = "sizes.json"
# Of the files with the rows that are trained, and with those that are held out.
_SUFFIXES = (".train.arrow", ".holdout.arrow")
_ROWS_PER_WRITE = 512
_ROWS_WORTH_A_PROCESS = 4096
_EXAMPLE = [
    ("input_ids", pa.list_(pa.int32())),
    ("labels", pa.list_(pa.int32())),
    ("weights", pa.list_(pa.float32())),
]
_SCHEMA = pa.schema(
    [
        ("weight", pa.float64()),
        ("examples", pa.list_(pa.struct(_EXAMPLE))),
        ("desirable", pa.list_(pa.bool_())),
        *((name, pa.string()) for name in ("kind", "source", "where", "prompt", "columns")),
    ]
)


class Mixture(Dataset[Any]):
    """The sources' rows, each as often as the config says. An index of None is no row."""

    def __init__(self, settings: Settings, tokenizer: Any) -> None:
        self.tokenizers = [RowTokenizer(tokenizer, settings.reading, s) for s in settings.sources]
        self.summaries, parts = [], []
        for tokenize in self.tokenizers:
            rows, summary = _prepare(tokenize, settings.holdout)
            self.summaries.append(summary)
            if settings.holdout:  # Each is scored once, however often its source is repeated.
                parts += [rows] if len(rows) and not tokenize.source.is_switched_off else []
            elif len(rows):
                parts += _resample(rows, tokenize.source, settings.shuffle_seed or 0)
        self.summary = Summary.of(self.summaries)
        self._rows: Any = datasets.concatenate_datasets(parts) if parts else []
        self.groups_by_prefix = settings.group_by_prefix
        #: The rows in one rank's batch.
        self.batch_size = 1

    @cached_property
    def prefixes(self) -> Prefixes:
        tables = self._rows.with_format("arrow", ["examples"]).iter(_ROWS_PER_WRITE)
        firsts = (pc.list_element(table["examples"], 0) for table in tables)
        return Prefixes(row for x in firsts for row in pc.struct_field(x, "input_ids").to_numpy())

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int | None) -> Any:
        return None if index is None else self._rows[index]


class OnceEach(DistributedSampler[Any]):
    """A sampler that gives None where PyTorch's would repeat a row to fill the last batch."""

    def __init__(self, rows: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(rows, *args, **kwargs)
        self._mixture, self._rows = rows, range(len(rows))
        # Composer's evaluation drops as many rows as the sampler has more than this.
        self.dataset = range(self.total_size)  # type: ignore[assignment]

    def __iter__(self) -> Iterator[Any]:
        places = range(self.rank, self.total_size, self.num_replicas)
        if self._mixture.groups_by_prefix:
            step_rows = self._mixture.batch_size * self.num_replicas
            shuffled = self._mixture.prefixes.shuffled(step_rows, self.seed + self.epoch)
            order = dealt(shuffled, step_rows, self.num_replicas)
            return (int(order[place]) if place in self._rows else None for place in places)
        with patched(self, dataset=self._rows):
            indices = super().__iter__()
        pairs = zip(places, indices, strict=True)
        return (index if place in self._rows else None for place, index in pairs)


def _prepare(tokenize: RowTokenizer, holdout: bool) -> tuple[Any, Summary]:
    """Tokenize a source into the cache. The first rank to come does it, and the others wait."""
    stretches = find_rows(tokenize.source)
    # If preprocessing draws random numbers, the ranks still share one result.
    preprocessed = from_every_rank(lambda: _digest_of_preprocessed(tokenize, stretches))[0]
    parts: list[Any] = []

    def open_cache() -> Summary:
        folder = cache_folder(tokenize.source) / _cache_key(tokenize, stretches, preprocessed)
        with FileLock(folder.with_suffix(".lock")):
            manifest = folder / _MANIFEST
            if not (manifest.exists() and manifest.read_text() == _sizes(folder)):
                _build(tokenize, stretches, folder)
            paths = sorted(folder.glob(f"*{_SUFFIXES[holdout]}"))
            parts.extend(datasets.Dataset.from_file(str(path)) for path in paths)
            return Summary(**json.loads((folder / "summary.json").read_text()))

    summary = from_every_rank(open_cache)[0]
    return datasets.concatenate_datasets(parts), summary


def _cache_key(tokenize: RowTokenizer, stretches: Sequence[Stretch], preprocessed: str) -> str:
    """Return all that decides the tokens, or the places that warnings name."""
    return Hasher.hash(
        [
            repr(
                [
                    (stretch.file.name, stretch.file.version, stretch.start, stretch.stop)
                    for stretch in stretches
                ]
            ),
            preprocessed,
            repr((tokenize.reading, tokenize.source.name)),
            [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))],
            repr([version(name) for name in ("transformers", "tokenizers", "jinja2")]),
            Hasher.hash(tokenize.tokenizer),
            repr((tokenize.chats.template.source, tokenize.chats.template.samples)),
        ]
    )


def _digest_of_preprocessed(tokenize: RowTokenizer, stretches: Sequence[Stretch]) -> str:
    # Only its results show all that a function depends on: arguments, helpers and other files.
    digest = hashlib.sha256()
    for record in itertools.chain.from_iterable(stretches if tokenize.preprocess else ()):
        with record.named_in_errors():
            digest.update(json.dumps(tokenize.preprocessed(record), default=repr).encode())
    return digest.hexdigest()


def _sizes(folder: Path) -> str:
    files = sorted(path for path in folder.iterdir() if path.name != _MANIFEST)
    return json.dumps({path.name: path.stat().st_size for path in files})


def _build(tokenize: RowTokenizer, stretches: Sequence[Stretch], folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    try:
        (folder / "summary.json").write_text(json.dumps(vars(_write(tokenize, stretches, folder))))
    except BaseException:
        shutil.rmtree(folder)
        raise
    (folder / _MANIFEST).write_text(_sizes(folder))


def _write(tokenize: RowTokenizer, stretches: Sequence[Stretch], folder: Path) -> Summary:
    num_rows = sum(stretch.stop - stretch.start for stretch in stretches)
    processes = min(_most_processes(), math.ceil(num_rows / _ROWS_WORTH_A_PROCESS))
    parts = [
        part for stretch in stretches for part in stretch.split(math.ceil(num_rows / processes))
    ]
    paths = [folder / f"{number:06}" for number in range(len(parts))]
    arguments = itertools.repeat(tokenize), parts, paths
    if processes == 1:
        summaries = list(map(_write_part, *arguments))
    else:
        context = multiprocessing.get_context("fork")
        with ProcessPoolExecutor(processes, context, _end_with_the_parent) as pool:
            summaries = list(pool.map(_write_part, *arguments))
    return Summary.of(summaries)


def _most_processes() -> int:
    # As in llm-foundry, eight cores are left to the ranks, and MAX_NUM_PROC sets a limit.
    spare = (os.cpu_count() or 1) - 8
    return max(min(spare, int(os.environ.get("MAX_NUM_PROC", spare))), 1)


def _end_with_the_parent() -> None:
    # A worker has inherited the cache's lock, and would hold it for good after a SIGKILL.

    def wait_and_exit(parent: Any) -> None:
        parent.join()
        os._exit(1)

    Thread(target=wait_and_exit, args=[multiprocessing.parent_process()], daemon=True).start()


def _write_part(tokenize: RowTokenizer, stretch: Stretch, path: Path) -> Summary:
    summary, rows = Summary(), map(tokenize, stretch)
    trained, held_out = (pa.ipc.new_stream(f"{path}{suffix}", _SCHEMA) for suffix in _SUFFIXES)
    with trained, held_out:
        while some := list(itertools.islice(rows, _ROWS_PER_WRITE)):
            stored: tuple[list[Any], list[Any]] = [], []
            for row in some:
                summary.add(row)
                stored[row.is_held_out].extend(piece.as_stored() for piece in row.pieces())
            for writer, side in zip((trained, held_out), stored, strict=True):
                writer.write_table(pa.Table.from_pylist(side, _SCHEMA))
    return summary


def _resample(rows: Any, source: Source, seed: int) -> list[Any]:
    """Return whole copies of the rows, then a seeded choice that is the same in every epoch."""
    count = source.options.get("choose", round(source.options.get("repeat", 1) * len(rows)))
    copies, rest = divmod(count, len(rows))
    if not rest:
        return [rows] * copies
    chosen = rows.shuffle(seed, keep_in_memory=True).select(range(rest), keep_in_memory=True)
    return [rows] * copies + [chosen]
