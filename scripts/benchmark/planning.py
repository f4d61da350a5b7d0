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

from composer_masking.config import WeightingOptions
from composer_masking.engine.rebalance import RebalanceRequest, serialize
from composer_masking.masks import MaskRule
from composer_masking.plan.balancing import destinations
from composer_masking.plan.costs import Budget, Costs
from composer_masking.plan.examples import ExampleBatch, LabelMasker, read_examples
from composer_masking.plan.flat import Flat
from composer_masking.plan.layout import TokenPath, in_prefix_order
from composer_masking.plan.plan import Plan, make_plan
from composer_masking.plan.trimmed import Trimmed


@dataclass
class Balance:
    busiest_before: float  # Positions, over the mean.
    busiest_after: float
    bytes_per_rank: float
    seconds: float


class Planning:
    def __init__(self, config: Any, microbatch_size: int, max_positions: int | None) -> None:
        costs = Costs.of(config, is_sharded=False, is_on_cpu=not torch.cuda.is_available())
        self.layout = Flat(Trimmed(trims_left=True, costs=costs), has_relative_positions=True)
        self.size = Budget.of(microbatch_size, max_positions)

    def plan(self, batch: Batch) -> Plan:
        source = _read(batch)
        layout = self.layout.or_fallback(source, self.size)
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
        requests = [
            RebalanceRequest(source, self.layout.paths(source)) for source in map(_read, batches)
        ]
        hashes = np.zeros((len(requests), *np.max([o.hashes.shape for o in requests], 0)), np.int32)
        for place, request in zip(hashes, requests, strict=True):
            place[: len(request.paths), : request.hashes.shape[1]] = request.hashes
        moves = destinations(hashes)

        def payloads(here: int) -> list[bytes]:
            parts = requests[here].parts(moves[here])
            return [serialize(part) for rank, part in parts.items() if rank != here]

        def one_ranks_work() -> None:
            RebalanceRequest(requests[0].source, self.layout.paths(requests[0].source))
            destinations(hashes)
            payloads(0)

        arrivals: list[list[TokenPath]] = [[] for _ in requests]
        for request, ranks in zip(requests, moves, strict=True):
            for path, rank in zip(request.paths, ranks, strict=False):
                arrivals[rank].append(path)
        sent = sum(len(each) for here in range(len(requests)) for each in payloads(here))
        return Balance(
            _busiest([request.paths for request in requests]),
            _busiest(arrivals),
            (hashes.nbytes + sent) / len(requests),
            _median_seconds(one_ranks_work),
        )


def _read(batch: Batch) -> ExampleBatch:
    return read_examples(batch, MaskRule(), WeightingOptions(), LabelMasker())


def _count_needed_prefixes(batch: Batch) -> int:
    """Counted with a trie, apart from the planner."""
    nodes: dict[tuple[int, int], int] = {}
    for row in unpadded(batch):
        last_target = int(torch.tensor([0, *row["labels"][1:]]).ne(-100).nonzero().max())
        node = -1
        for token in row["input_ids"][:last_target]:
            node = nodes.setdefault((node, token), len(nodes))
    return len(nodes)


def _busiest(ranks: list[list[TokenPath]]) -> float:
    loads = [sum(path.length for path in each) - sum(in_prefix_order(each)[1]) for each in ranks]
    return max(loads) / statistics.mean(loads)


def _median_seconds(work: Callable[[], Any]) -> float:
    return statistics.median(timeit.repeat(work, number=1, repeat=11))
