"""Split a matrix between `make test`, which keeps each kind of case, and `make test-slow`."""

import pytest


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
