import itertools
import math

from hypothesis import given, settings
from hypothesis import strategies as st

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
