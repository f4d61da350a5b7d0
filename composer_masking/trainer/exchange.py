"""Move rows between data-parallel ranks, so that each has about as much to run."""

import pickle
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed
from composer import State
from composer.devices import DeviceCPU
from composer.utils import dist

from composer_masking.plan.examples import ExampleBatch, with_mates
from composer_masking.plan.joining import Part, form_of
from composer_masking.plan.outlines import destinations, outline
from composer_masking.plan.paths import Path
from composer_masking.plan.rows import take_rows


class Offer:
    """A rank's examples. Without ``paths``, no rank's may move in this step."""

    NUMBERS = 3

    def __init__(self, source: ExampleBatch, paths: Sequence[Path] | None) -> None:
        self.source, self.paths = source, paths
        self.outlines = outline(paths or [])

    def as_numbers(self) -> list[float]:
        source = self.source
        if self.paths is None:
            return [-1, 0, 0]
        form = form_of(source.unmasked, source.widths, len(source.examples))
        return [zlib.crc32(form.encode()), *self.outlines.shape]

    def parts(self, moves: np.ndarray) -> dict[int, Part]:
        """The rows for each rank, given each path's rank."""
        rows: dict[int, list[int]] = {}
        for path, rank in zip(self.paths or [], moves.tolist(), strict=False):
            rows.setdefault(rank, []).extend(each.row for each in with_mates([path.example]))
        source, batch = self.source, DeviceCPU().batch_to_device(dict(self.source.unmasked))
        return {
            rank: (take_rows(batch, each, len(source.examples)), source.widths)
            for rank, each in rows.items()
        }


@dataclass(frozen=True)
class Delivery:
    #: The rows that this rank is to run, or None if they are its own.
    parts: list[Part] | None = None
    bytes_sent: int = 0


def exchange(state: State, offer: Offer, ranks: list[list[float]]) -> Delivery:
    """``ranks`` has the numbers of every rank's offer. All must call."""
    forms, counts, sizes = zip(*ranks, strict=True)
    if len(set(forms)) > 1 or offer.paths is None or not any(counts):
        return Delivery()
    mine = torch.zeros(int(max(counts)), int(max(sizes)), dtype=torch.int32)
    mine[: len(offer.paths), : offer.outlines.shape[1]] = torch.from_numpy(offer.outlines)
    outlines = torch.stack(list(dist.all_gather(state.device.tensor_to_device(mine))))
    moves = destinations(outlines.cpu().numpy())
    if (moves == np.arange(len(ranks))[:, None]).all():
        return Delivery(None, mine.nbytes)

    here = dist.get_global_rank()
    try:
        parts = offer.parts(moves[here])
        parcels = [
            wrap(parts[rank]) if rank in parts and rank != here else b""
            for rank in range(len(ranks))
        ]
    except Exception:
        parcels = None  # A row holds something that cannot travel, such as an open file.
    received = _all_to_all(state, parcels)
    if parcels is None or received is None:
        return Delivery(None, mine.nbytes)
    arrived: list[Any] = [parts[here]] if here in parts else []
    arrived += [pickle.loads(zlib.decompress(each)) for each in received if each]
    return Delivery(arrived, mine.nbytes + sum(map(len, parcels)))


def wrap(part: Part) -> bytes:
    return zlib.compress(pickle.dumps(part), 1)


def _all_to_all(state: State, parcels: list[bytes] | None) -> list[bytes] | None:
    """Send one parcel to each rank. If any rank has None, nothing is sent."""
    to_device = state.device.tensor_to_device
    sent = [-1] * dist.get_world_size() if parcels is None else list(map(len, parcels))
    sizes = to_device(torch.zeros(len(sent), dtype=torch.long))
    torch.distributed.all_to_all_single(sizes, to_device(torch.tensor(sent)))
    expected = sizes.tolist()
    if parcels is None or min(expected) < 0:
        return None
    outgoing = torch.from_numpy(np.frombuffer(b"".join(parcels), dtype=np.uint8).copy())
    incoming = to_device(torch.zeros(sum(expected), dtype=torch.uint8))
    torch.distributed.all_to_all_single(incoming, to_device(outgoing), expected, sent)
    return [each.numpy().tobytes() for each in incoming.cpu().split(expected)]
