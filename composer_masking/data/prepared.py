"""Tokenize files once, into Arrow files that every rank maps and no rank holds in memory."""

import inspect
import itertools
import math
import multiprocessing
import shutil
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa
from datasets.fingerprint import Hasher
from filelock import FileLock
from torch.utils.data import Dataset, DistributedSampler

from composer_masking.data.records import Stretch, find_rows
from composer_masking.data.settings import Settings, Source
from composer_masking.data.summary import Summary
from composer_masking.data.tokenizing import RowTokenizer
from composer_masking.patching import patched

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
        self.summary, parts = Summary(), []
        for source in settings.sources:
            rows, summary = _prepare(RowTokenizer(tokenizer, settings.reading, source))
            self.summary.join(summary)
            parts += _resample(rows, source, settings.shuffle_seed or 0) if len(rows) else []
        self._rows = datasets.concatenate_datasets(parts) if parts else []

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int | None) -> Any:
        return None if index is None else self._rows[index]


class OnceEach(DistributedSampler[Any]):
    """Where PyTorch would repeat a row so that every rank has a last one, this gives None."""

    def __init__(self, rows: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(rows, *args, **kwargs)
        self._rows = range(len(rows))
        # Composer's evaluation drops as many rows as the sampler has more than this.
        self.dataset = range(self.total_size)  # type: ignore[assignment]

    def __iter__(self) -> Iterator[Any]:
        with patched(self, dataset=self._rows):
            indices = super().__iter__()
        places = range(self.rank, self.total_size, self.num_replicas)
        pairs = zip(places, indices, strict=True)
        return (index if place in self._rows else None for place, index in pairs)


def _prepare(tokenize: RowTokenizer) -> tuple[Any, Summary]:
    """The first rank to come does the work. If it fails, each of the others fails alike."""
    stretches = find_rows(tokenize.source)
    cache = tokenize.source.options["hf_kwargs"].get("cache_dir")
    cache = Path(cache or datasets.config.HF_DATASETS_CACHE).expanduser() / "composer_masking"
    folder = cache / _fingerprint(tokenize, stretches)
    with FileLock(folder.with_suffix(".lock")):
        if not (folder / "summary.json").exists():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            try:
                (folder / "summary.part").write_text(_write(tokenize, stretches, folder).to_json())
            except BaseException:
                shutil.rmtree(folder)
                raise
            (folder / "summary.part").rename(folder / "summary.json")
    summary = Summary.from_json((folder / "summary.json").read_text())
    parts = [datasets.Dataset.from_file(str(path)) for path in sorted(folder.glob("*.arrow"))]
    return datasets.concatenate_datasets(parts), summary


def _fingerprint(tokenize: RowTokenizer, stretches: Sequence[Stretch]) -> str:
    """Code is hashed by its name alone, and a change to it must not meet old tokens."""
    files = [*sorted(Path(__file__).parent.glob("*.py"))]
    own_code = getattr(inspect.getmodule(tokenize.preprocess), "__file__", None)
    files += [Path(own_code)] if own_code else []
    source = tokenize.source
    return Hasher.hash(
        [
            [repr((each.file, each.file.version, each.start, each.stop)) for each in stretches],
            repr((tokenize.reading, source.name, source.options.get("preprocessing_fn"))),
            [path.read_bytes() for path in files],
            Hasher.hash(tokenize.tokenizer),
            tokenize.template.sample,
        ]
    )


def _write(tokenize: RowTokenizer, stretches: Sequence[Stretch], folder: Path) -> Summary:
    from llmfoundry.data.finetuning.tasks import _get_num_processes

    num_rows = sum(each.stop - each.start for each in stretches)
    processes = min(_get_num_processes(), math.ceil(num_rows / _ROWS_WORTH_A_PROCESS))
    parts = [part for each in stretches for part in each.split(math.ceil(num_rows / processes))]
    paths = [folder / f"{number:06}.arrow" for number in range(len(parts))]
    arguments = itertools.repeat(tokenize), parts, paths
    if processes == 1:
        summaries = list(map(_write_part, *arguments))
    else:
        with ProcessPoolExecutor(processes, multiprocessing.get_context("fork")) as pool:
            summaries = list(pool.map(_write_part, *arguments))
    summary = Summary()
    for part in summaries:
        summary.join(part)
    return summary


def _write_part(tokenize: RowTokenizer, stretch: Stretch, path: Path) -> Summary:
    summary, rows = Summary(), map(tokenize, stretch)
    with pa.ipc.new_stream(str(path), _SCHEMA) as writer:
        while some := list(itertools.islice(rows, _ROWS_PER_WRITE)):
            for row in some:
                summary.add(row)
            stored = [row.as_stored() for row in some if row.examples]
            writer.write_table(pa.Table.from_pylist(stored, _SCHEMA))
    return summary


def _resample(rows: Any, source: Source, seed: int) -> list[Any]:
    """Whole copies, then a seeded choice for the rest, which is the same in every epoch."""
    count = source.options.get("choose", round(source.options.get("repeat", 1) * len(rows)))
    copies, rest = divmod(count, len(rows))
    if not rest:
        return [rows] * copies
    chosen = rows.shuffle(seed, keep_in_memory=True).select(range(rest), keep_in_memory=True)
    return [rows] * copies + [chosen]
