"""What the planner makes of the batches, and how long it takes. No model runs here."""

import statistics
import timeit
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from stopwatch import peak_resident_size, restart_peak_resident_size
from workloads import Batch, unpadded

from composer_masking.masks import MaskRule
from composer_masking.plan.costs import Costs
from composer_masking.plan.examples import ExampleBatch, read_examples
from composer_masking.plan.labelling import Labelling
from composer_masking.plan.layouts.flat import Flat
from composer_masking.plan.layouts.trimmed import Trimmed
from composer_masking.plan.outlines import destinations
from composer_masking.plan.paths import Path, in_prefix_order
from composer_masking.plan.plan import Plan, make_plan
from composer_masking.plan.weighting import Weighting
from composer_masking.trainer.exchange import Offer, wrap


@dataclass
class Balance:
    busiest_before: float  # Positions, over the mean.
    busiest_after: float
    bytes_per_rank: float
    seconds: float


class Planning:
    def __init__(self, config: Any, microbatch_size: int) -> None:
        plainer = Trimmed(trims_left=True, costs=Costs.of(config, is_sharded=False))
        self.layout, self.size = Flat(plainer, has_relative_positions=True), microbatch_size

    def plan(self, batch: Batch) -> Plan:
        source = _read(batch)
        layout = self.layout.or_simpler(source, self.size)
        return make_plan([source], layout, self.size, gather_multiple=1, may_chunk=True)

    def seconds(self, batch: Batch) -> float:
        return _median_seconds(lambda: self.plan(batch))

    def bytes_added(self, batch: Batch) -> int:
        """How far the process's peak resident size rises."""
        restart_peak_resident_size()
        before = peak_resident_size()
        self.plan(batch)
        return peak_resident_size() - before

    def positions_per_prefix(self, batches: list[Batch]) -> float:
        positions = sum(self.plan(batch).body_positions for batch in batches)
        return positions / sum(map(_count_needed_prefixes, batches))

    def balance(self, batches: list[Batch]) -> Balance:
        """Each batch is a rank's. The time is one rank's, without the collectives."""
        offers = [Offer(source, self.layout.paths(source)) for source in map(_read, batches)]
        outlines = np.zeros((len(offers), *np.max([o.outlines.shape for o in offers], 0)), np.int32)
        for place, offer in zip(outlines, offers, strict=True):
            place[: len(offer.paths), : offer.outlines.shape[1]] = offer.outlines
        moves = destinations(outlines)

        def parcels(here: int) -> list[bytes]:
            parts = offers[here].parts(moves[here])
            return [wrap(part) for rank, part in parts.items() if rank != here]

        def one_ranks_work() -> None:
            Offer(offers[0].source, self.layout.paths(offers[0].source))
            destinations(outlines)
            parcels(0)

        arrivals: list[list[Path]] = [[] for _ in offers]
        for offer, ranks in zip(offers, moves, strict=True):
            for path, rank in zip(offer.paths, ranks, strict=False):
                arrivals[rank].append(path)
        sent = sum(len(each) for here in range(len(offers)) for each in parcels(here))
        return Balance(
            _busiest([offer.paths for offer in offers]),
            _busiest(arrivals),
            (outlines.nbytes + sent) / len(offers),
            _median_seconds(one_ranks_work),
        )


def _read(batch: Batch) -> ExampleBatch:
    return read_examples(batch, MaskRule(), Weighting(), Labelling())


def _count_needed_prefixes(batch: Batch) -> int:
    """Counted with a trie, apart from the planner."""
    nodes: dict[tuple[int, int], int] = {}
    for row in unpadded(batch):
        last_target = int(torch.tensor([0, *row["labels"][1:]]).ne(-100).nonzero().max())
        node = -1
        for token in row["input_ids"][:last_target]:
            node = nodes.setdefault((node, token), len(nodes))
    return len(nodes)


def _busiest(ranks: list[list[Path]]) -> float:
    loads = [sum(path.length for path in each) - sum(in_prefix_order(each)[1]) for each in ranks]
    return max(loads) / statistics.mean(loads)


def _median_seconds(work: Callable[[], Any]) -> float:
    return statistics.median(timeit.repeat(work, number=1, repeat=11))
