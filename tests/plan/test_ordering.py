"""Runs of rows with a long prefix are found from their tokens, and shuffled whole."""

import random

import hypothesis
import hypothesis.strategies as st
import pytest

from composer_masking.plan.ordering import Prefixes, dealt


def traces(talks, turns, common=0):
    """One row for each turn, shuffled. Each conversation has tools of its own."""
    draw, rows = random.Random(0), []
    start = draw.choices(range(999), k=common)
    for talk in range(talks):
        tokens = start + draw.choices(range(999), k=300)
        for _ in range(turns):
            tokens = tokens + draw.choices(range(999), k=20)
            rows.append((talk, tokens + draw.choices(range(999), k=draw.randrange(20))))
    draw.shuffle(rows)
    return zip(*rows, strict=True)


def steps_of(order, size):
    return [order[start : start + size] for start in range(0, len(order), size)]


def distinct_positions(rows, order, size):
    def in_a_step(step):
        nodes = {}
        for row in step:
            node = None
            for token in rows[row]:
                node = nodes.setdefault((node, token), len(nodes))
        return len(nodes)

    return sum(map(in_a_step, steps_of(order, size)))


@pytest.mark.parametrize("common", [0, 900])
def test_a_conversation_shares_a_step_with_others(common):
    talks, rows = traces(40, 8, common)
    prefixes = Prefixes(rows)
    order = prefixes.shuffled(32, seed=0)
    assert all(len({talks[row] for row in step}) == 4 for step in steps_of(order, 32))
    saving = distinct_positions(rows, range(320), 32) / distinct_positions(rows, order, 32)
    assert saving > 3 and prefixes.saving(32) == pytest.approx(saving, rel=0.15)


def test_a_long_conversation_leaves_room_for_others():
    talks, rows = traces(16, 32)
    steps = steps_of(Prefixes(rows).shuffled(32, seed=0), 32)
    assert sum(len({talks[row] for row in step}) for step in steps) > 3 * len(steps)


def test_runs_are_fitted_into_steps():
    rows = [[talk] * 99 + [turn] for talk in range(200) for turn in range(1 + talk % 7)]
    steps = steps_of(Prefixes(rows).shuffled(8, seed=0), 8)
    assert sum(len({rows[row][0] for row in step}) for step in steps) < 1.15 * 200


@pytest.mark.parametrize("common", [0, 900])
def test_nothing_is_promised_where_only_a_system_prompt_is_shared(common):
    assert Prefixes(list(traces(400, 1, common))[1]).saving(16) == pytest.approx(1, abs=0.02)


def test_the_copies_of_a_repeated_row_stay_apart():
    _, rows = traces(200, 1)
    steps = steps_of(Prefixes(rows * 3).shuffled(8, seed=0) % 200, 8)
    assert sum(len(set(step)) for step in steps) > 0.95 * 600


def test_the_seed_decides_the_order():
    first, second = (Prefixes(list(traces(9, 4))[1]) for _ in range(2))
    assert [*first.shuffled(8, 1)] == [*second.shuffled(8, 1)] != [*second.shuffled(8, 2)]


@hypothesis.given(
    st.lists(st.lists(st.integers(0, 2), max_size=5), max_size=40),
    st.integers(1, 3),
    st.integers(1, 7),
)
def test_every_row_comes_once(pieces, ranks, rank_rows):
    rows = [[token for piece in row for token in [piece] * 25] for row in pieces]
    order = dealt(Prefixes(rows).shuffled(ranks * rank_rows, 0), ranks * rank_rows, ranks)
    assert sorted(order) == list(range(len(rows)))
