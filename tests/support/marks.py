"""Split a matrix between `make test`, which keeps each kind of case, and `make test-slow`."""

from collections import defaultdict

import pytest

from tests.support.tiny import HAS_COMPOSER

# Of each matrix in these places, `make test` runs one case in so many. The first match counts. An
# odd number reaches both values of each switch.
_ONE_IN = {
    "tests/hosts/composer/algorithms/": 1,
    "tests/hosts/composer/test_docs.py": 1,
    "tests/hosts/composer/callbacks/": 1,
    "tests/hosts/composer/": 3,
    "tests/hosts/transformers/test_popular_models.py": 1,
    "tests/hosts/transformers/": 3,
    "tests/models/test_families.py": 3,
    "tests/models/test_hybrids.py": 3,
    "tests/": 5 if HAS_COMPOSER else 1,  # The other environment runs them all.
}


def thin_out(items):
    """Mark the other cases slow. The two environments count from opposite ends of a matrix."""
    matrices = defaultdict(list)
    for item in items if HAS_COMPOSER else reversed(items):
        if not any(map(item.get_closest_marker, ["slow", "gpu"])):
            matrices[item.nodeid.partition("[")[0]].append(item)
    for name, cases in matrices.items():
        step = next((step for place, step in _ONE_IN.items() if name.startswith(place)), 1)
        for number, case in enumerate(cases):
            if number % step:
                case.add_marker("slow")


def quick_only(cases, quick):
    """The cases, of which all but those in ``quick`` are slow. A tuple holds several arguments."""
    assert all(case in cases for case in quick)
    return [
        pytest.param(
            *(case if isinstance(case, tuple) else [case]),
            marks=[] if case in quick else [pytest.mark.slow],
        )
        for case in cases
    ]


#: For a matrix that is not about ranks, where another quick test runs the same code on two.
slow_on_two_ranks = pytest.mark.parametrize(
    "on_ranks", quick_only([1, 2], [1]), ids=["one_process", "two_ranks"], indirect=True
)
