import itertools
import math
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from composer_masking.plan.costs import Costs
from composer_masking.plan.cutting import StepTree
from composer_masking.plan.trimmed import cheapest_cut


def sizes(widths, bounds):
    return [(end - start) * widths[start] for start, end in itertools.pairwise(bounds)]


@settings(max_examples=400)
@given(st.lists(st.integers(1, 9), min_size=1, max_size=10), st.integers(1, 5), st.integers(0, 3))
def test_the_cut_is_the_cheapest_that_fits(widths, microbatch_size, spare_width):
    widths = sorted(widths, reverse=True)
    max_groups = math.ceil(len(widths) / microbatch_size)
    max_positions = microbatch_size * (widths[0] + spare_width)
    fitting = [
        sizes(widths, bounds)
        for num_cuts in range(max_groups)
        for cuts in itertools.combinations(range(1, len(widths)), num_cuts)
        if max(sizes(widths, bounds := [0, *cuts, len(widths)])) <= max_positions
    ]
    bounds = cheapest_cut(widths, max_groups, max_positions)
    chosen = sizes(widths, bounds)
    assert (bounds[0], bounds[-1]) == (0, len(widths))
    assert chosen in fitting
    assert (sum(chosen), len(chosen)) == min((sum(each), len(each)) for each in fitting)


class CountingList(list):
    reads = 0

    def __getitem__(self, index):
        self.reads += 1
        return super().__getitem__(index)


def test_work_grows_no_faster_than_n_log_n():
    def reads(rows):
        widths = CountingList(range(8 * rows, 0, -8))
        cheapest_cut(widths, rows // 4, 32 * rows)
        return widths.reads / (rows * math.log(rows))

    assert reads(1600) <= reads(160)


def costs_of(hidden, inner, **where):
    config = SimpleNamespace(hidden_size=hidden, intermediate_size=inner)
    return Costs.of(config, **{"is_sharded": False, **where})


def test_a_pass_is_dearer_on_a_gpu_for_a_smaller_model_and_under_fsdp():
    on_a_cpu, large, small, sharded = (
        costs_of(2048, 8192, is_on_cpu=True),
        costs_of(4096, 14336),
        costs_of(2048, 8192),
        costs_of(2048, 8192, is_sharded=True),
    )
    assert on_a_cpu.microbatch < 100 < large.microbatch < small.microbatch < sharded.microbatch


@pytest.mark.parametrize(
    ("prefix", "limit", "is_on_cpu", "is_kept"),
    [
        (24, 1000, False, False),
        (24, 1000, True, False),
        (450, 1000, True, True),
        (1200, 1400, False, True),
    ],
)
def test_a_prefix_is_kept_only_where_that_pays(prefix, limit, is_on_cpu, is_kept):
    lengths, costs = [prefix + 150] * 16, costs_of(2048, 8192, is_on_cpu=is_on_cpu)
    pieces = StepTree(lengths, [0] + [prefix] * 15, [prefix] * 16, lengths, costs).cut(limit, 16)
    assert any(piece.num_readers for piece in pieces) == is_kept
    assert max(piece.size for piece in pieces) <= limit
