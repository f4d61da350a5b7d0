"""MDS shards, which ``streaming`` mixes, shuffles and resumes. Rows are tokenized as they come."""

import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from streaming import Stream, StreamingDataset
from streaming.base.distributed import get_rank, get_world_size

from composer_masking.data.records import Record, require_sound
from composer_masking.data.settings import Settings, is_remote
from composer_masking.data.summary import Summary
from composer_masking.data.tokenizing import RowTokenizer, TokenRow
from composer_masking.distributed import from_every_rank
from composer_masking.terminal import printable

# Without a whole pass, this many rows of each stream say what it holds.
_SAMPLED_ROWS = 256


class Streams(StreamingDataset):
    """The MDS shards of a config's sources. All ranks must build it together."""

    def __init__(self, settings: Settings, tokenizer: Any, batch_size: int) -> None:
        seed = {} if settings.shuffle_seed is None else {"shuffle_seed": settings.shuffle_seed}
        open_the_indexes = partial(
            super().__init__,
            streams=[Stream(**source.stream_options) for source in settings.sources],
            batch_size=batch_size,
            shuffle=settings.shuffle,
            replication=settings.replication if settings.replication > 1 else None,
            **seed,
            **settings.streaming,
        )
        from_every_rank(open_the_indexes)
        self.tokenizers = [RowTokenizer(tokenizer, settings.reading, s) for s in settings.sources]
        is_local = not any(is_remote(stream.remote) for stream in self.streams)
        self.is_checked = is_local if settings.check_rows is None else settings.check_rows
        self.summaries = list(map(self._summarise, range(len(self.streams))))
        self.summary = Summary.of(self.summaries)
        self._warned = set(self.summary.notes)

    def __iter__(self) -> Iterator[Any]:
        for at, row in enumerate(super().__iter__()):
            # It still counts as a sample, as resuming skips that many.
            yield {**row, "examples": []} if self._is_padding[at] else row

    def __getitem__(self, index: Any) -> Any:
        row = self._tokenize(index)
        if not self.is_checked:
            self._admit(row)
        return row.as_stored()

    def state_dict(self, num_samples: int, from_beginning: bool) -> dict[str, Any]:
        # Composer counts a row once for each rank that holds it.
        return super().state_dict(num_samples // (self.replication or 1), from_beginning)

    def _tokenize(self, index: int) -> TokenRow:
        stream, record = read_record(self, index)
        return self.tokenizers[stream](record)

    def _summarise(self, stream: int) -> Summary:
        rank, world_size = get_rank(), get_world_size()
        first, count = self.sample_offset_per_stream[stream], self.samples_per_stream[stream]
        count = count if self.is_checked else min(count, _SAMPLED_ROWS)

        def summarise_a_share() -> Summary:
            summary = Summary()
            for at in range(count * rank // world_size, count * (rank + 1) // world_size):
                summary.add(self._tokenize(int(first) + at))
            return summary

        return Summary.of(from_every_rank(summarise_a_share))

    def _admit(self, row: TokenRow) -> None:
        """Do for a row that was not checked what the whole pass would have done."""
        if self.tokenizers[0].source.name is None and row.source not in self.summary.sources:
            row.notes += [] if row.source is None else [("column_ignored", "source")]
            row.source = None
        admitted = Summary(kinds=dict(self.summary.kinds))
        admitted.add(row)
        admitted.notes = {
            note: places for note, places in admitted.notes.items() if note not in self._warned
        }
        self._warned.update(admitted.notes)
        for message in admitted.warnings():
            warnings.warn(message, stacklevel=2)

    # `streaming` repeats a few rows so that every rank has as many. The node's leader marks them.

    def _share_work(self, sample_ids: Any) -> Any:
        in_time = sample_ids.transpose(3, 2, 4, 0, 1)
        order = in_time.flatten()
        streams = np.searchsorted(self.sample_offset_per_stream, order, side="right") - 1
        allowed = np.ceil([float(stream.repeat) for stream in self.streams])[streams]
        # Counting from the end, a resumed epoch marks the same places as an unbroken one.
        by_id = np.argsort(order, kind="stable")
        later = np.empty_like(order)
        later[by_id] = np.searchsorted(order[by_id], order[by_id], "right") - np.arange(len(order))
        in_time[...] = np.where((order >= 0) & (later > allowed), -2 - order, order).reshape(
            in_time.shape
        )
        return super()._share_work(sample_ids)

    def _get_work(self, epoch: int, sample_in_epoch: int) -> Any:
        work = super()._get_work(epoch, sample_in_epoch)
        self._is_padding = (work < -1)[work != -1]
        return np.where(work < -1, -2 - work, work)


def read_record(dataset: StreamingDataset, index: int) -> tuple[int, Record]:
    """Return the number of a sample's stream, and the sample as it is stored."""
    number = int(dataset.stream_per_shard[dataset.spanner[index][0]])
    stream = dataset.streams[number]
    place = printable("/".join(filter(None, [stream.remote or stream.local, stream.split])))
    where = f"{place}, sample {index - dataset.sample_offset_per_stream[number] + 1}"
    values = {
        key: value.tolist() if isinstance(value, np.ndarray | np.generic) else value
        for key, value in dataset.get_item(index).items()
    }
    return number, Record(where, require_sound(where, values), is_from_mds=True)
