"""Move rows between data-parallel ranks, so that each has about as much to run."""

import pickle
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed
from torch import Tensor
from torch.utils._pytree import tree_map_only

from composer_masking.distributed import Ranks
from composer_masking.plan.balancing import destinations, prefix_hashes
from composer_masking.plan.columns import RowBlock, signature_of, take_rows
from composer_masking.plan.examples import ExampleBatch, with_followers
from composer_masking.plan.layout import TokenPath


class RebalanceRequest:
    """The examples that a rank offers. Without ``paths``, no rank's may move in this step."""

    NUMBERS = 3

    def __init__(self, source: ExampleBatch, paths: Sequence[TokenPath] | None) -> None:
        self.source, self.paths = source, paths
        self.hashes = prefix_hashes(paths or [])

    def as_numbers(self) -> list[float]:
        source = self.source
        if self.paths is None:
            return [-1, 0, 0]
        form = signature_of(source.unmasked, source.widths, len(source.examples))
        return [zlib.crc32(form.encode()), *self.hashes.shape]

    def parts(self, moves: np.ndarray) -> dict[int, RowBlock]:
        """Return the rows for each rank, given each path's rank."""
        rows: dict[int, list[int]] = {}
        for path, rank in zip(self.paths or [], moves.tolist(), strict=False):
            rows.setdefault(rank, []).extend(
                example.row for example in with_followers([path.example])
            )
        source, batch = self.source, tree_map_only(Tensor, Tensor.cpu, dict(self.source.unmasked))
        return {
            rank: (take_rows(batch, indices, len(source.examples)), source.widths)
            for rank, indices in rows.items()
        }


def rebalance(
    ranks: Ranks, request: RebalanceRequest, numbers: list[list[float]]
) -> tuple[list[RowBlock] | None, int]:
    """Exchange rows, given the ``numbers`` of every rank's request. All ranks must call.

    Return the rows that this rank is to run, or None if none has moved, and the bytes that it sent.
    """
    forms, counts, sizes = zip(*numbers, strict=True)
    if len(set(forms)) > 1 or request.paths is None or not any(counts):
        return None, 0
    mine = torch.zeros(int(max(counts)), int(max(sizes)), dtype=torch.int32)
    mine[: len(request.paths), : request.hashes.shape[1]] = torch.from_numpy(request.hashes)
    moves = destinations(ranks.gather_tensors(mine).numpy())
    if (moves == np.arange(ranks.size)[:, None]).all():
        return None, mine.nbytes

    here = ranks.rank
    try:
        parts = request.parts(moves[here])
        payloads = [
            serialize(parts[rank]) if rank in parts and rank != here else b""
            for rank in range(ranks.size)
        ]
    except Exception:
        payloads = None  # A row holds something that cannot travel, such as an open file.
    received = ranks.all_to_all(payloads)
    if payloads is None or received is None:
        return None, mine.nbytes
    arrived: list[Any] = [parts[here]] if here in parts else []
    arrived += [pickle.loads(zlib.decompress(payload)) for payload in received if payload]
    return arrived, mine.nbytes + sum(map(len, payloads))


def serialize(part: RowBlock) -> bytes:
    return zlib.compress(pickle.dumps(part), 1)
