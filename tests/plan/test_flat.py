"""The flat layout and the balance between ranks, without a Trainer or a model."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from composer_masking.config import WeightingOptions
from composer_masking.masks import MaskRule
from composer_masking.plan.balancing import destinations, prefix_hashes
from composer_masking.plan.costs import Budget, Costs, Rounding
from composer_masking.plan.examples import read_examples
from composer_masking.plan.flat import Flat
from composer_masking.plan.trimmed import Trimmed
from tests.support.marks import quick_only
from tests.support.planning import plans_for, sizes
from tests.support.reference import count_prefixes, list_targets


def batch_of(rows, width=None):
    lengths = torch.tensor(list(map(len, rows)))
    real = torch.arange(width or max(lengths)) < lengths[:, None]
    tokens = torch.zeros_like(real, dtype=torch.long)
    tokens[real] = torch.tensor([token for row in rows for token in row])
    return {"input_ids": tokens, "attention_mask": real, "labels": tokens.where(real, -100)}


@st.composite
def trees(draw):
    """Two tokens make rows that often share a prefix, or repeat, or end inside another."""
    row = st.lists(st.integers(1, 2), min_size=2, max_size=9)
    batch = batch_of(draw(st.lists(row, min_size=1, max_size=8)))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 999)))
    batch["labels"][torch.rand(batch["labels"].shape, generator=generator) < 0.4] = -100
    return batch


def run_on_paper(microbatches):
    """Yield each microbatch with the tokens that each of its positions attends to."""
    stack = []
    for microbatch in microbatches:
        tree, tokens = microbatch.tree, iter(microbatch.body_inputs["input_ids"][0].tolist())
        assert tree.past <= len(stack)
        path, seen = stack[: tree.past], []
        for prefix, added in tree.branches:
            assert prefix <= len(path)
            path = path[:prefix] + [next(tokens) for _ in range(added)]
            seen += [path[: end + 1] for end in range(prefix, len(path))]
        if tree.uses_cache:  # Whatever was above it is overwritten.
            stack[tree.past :] = [each[-1] for each in seen]
        yield microbatch, seen


def assert_each_target_has_its_prefix(plan, batch):
    expected = [batch["input_ids"][row, : end + 1].tolist() for row, end, *_ in list_targets(batch)]
    steps = zip(plan.key_passes, plan.cut, strict=False)
    in_training = [
        each
        for before, own in steps
        for each in (*(kept.without_targets() for kept in before), own)
    ]
    for order in (in_training, plan.in_forward_order):
        found = []
        for microbatch, seen in run_on_paper(order):
            targets, positions = microbatch.targets, microbatch.body_inputs["position_ids"][0]
            assert microbatch.body_positions == len(seen)
            for position, label in zip(targets.positions, targets.labels.tolist(), strict=True):
                assert positions[position] == len(seen[position]) - 1
                found.append([*seen[position], label])
        assert sorted(found) == sorted(expected)
    assert sum(each.counts.targets for each in plan.cut) == len(expected)
    assert sum(map(len, plan.key_passes)) == sum(each.is_kept for each in plan.cut)


def at_most(positions):
    return Budget.of(None, positions)


def sizes_of(rows, budget, width=None, **options):
    """Each microbatch's positions in the order they run, negative for a pass without gradients."""
    (plan,) = plans_for(batch_of(rows, width), "causal", Flat(**options), budget)
    return [
        size
        for before, own in zip(plan.key_passes, plan.cut, strict=True)
        for size in (*(-each.body_positions for each in before), own.body_positions)
    ]


roundings = st.sampled_from([Rounding(), Rounding(4, is_coarse=True)])


@given(trees(), sizes, st.booleans(), st.booleans(), roundings)
def test_each_target_is_predicted_once_from_its_own_prefix(batch, size, shares, keeps, rounding):
    layout = Flat(shares_prefixes=shares, rounding=rounding, keeps_keys=keeps)
    (plan,) = plans_for(batch, "causal", layout, size)
    assert_each_target_has_its_prefix(plan, batch)
    assert all(each.body_positions <= size * batch["labels"].shape[1] for each in plan.cut)
    if not keeps:
        assert len(plan.cut) <= math.ceil(len(batch["labels"]) / size)
        assert not plan.kept_positions


@given(trees(), st.integers(1, 30), st.booleans())
def test_at_any_budget_each_needed_position_runs_once(batch, most, holds_logits):
    (plan,) = plans_for(batch, "causal", Flat(holds_logits=holds_logits), at_most(most))
    assert_each_target_has_its_prefix(plan, batch)
    assert all(each.body_positions <= most for each in plan.cut)
    assert sum(each.body_positions for each in plan.cut) == count_prefixes(batch)
    apart = sum(
        count_prefixes({k: v[None] for k, v in zip(batch, row, strict=True)})
        for row in zip(*batch.values(), strict=True)
    )
    assert plan.shared_positions == apart - count_prefixes(batch)
    if holds_logits:
        assert all(len(each.targets) <= max(most, len(batch["labels"])) for each in plan.cut)
    elif most >= count_prefixes(batch):
        assert len(plan.cut) <= 1


@given(trees(), st.integers(1, 20), st.integers(1, 2), st.booleans())
def test_answers_that_belong_together_stay_whole_in_one_microbatch(batch, most, size, shares):
    batch |= {"stays_with": torch.arange(len(batch["labels"])) // size}
    (plan,) = plans_for(batch, "causal", Flat(shares_prefixes=shares), Budget(positions=most))
    assert_each_target_has_its_prefix(plan, batch)
    homes = [set(each.batch["stays_with"][each.targets.rows].tolist()) for each in plan.cut]
    assert sum(map(len, homes)) == len(set().union(*homes))


@pytest.mark.parametrize("most", quick_only([100, 101, 199, 230, 384, 512, 1000], [101, 384]))
@pytest.mark.parametrize("shared", [1, 2, 5, 40])
def test_a_short_prefix_runs_again_only_while_that_adds_under_3_percent(most, shared):
    random = np.random.default_rng(most)
    rows = [
        [7] * shared + random.integers(1, 4, random.integers(20, 300)).tolist() for _ in range(24)
    ]
    (plan,) = plans_for(batch := batch_of(rows), "causal", Flat(), at_most(most))
    assert max(each.body_positions for each in plan.cut) <= most
    assert plan.body_positions <= 1.03 * count_prefixes(batch)
    assert_each_target_has_its_prefix(plan, batch)


def test_what_is_kept_and_in_which_order_it_all_runs():
    system = [9] * 20
    assert sizes_of([[1] * 11, [2] * 11], at_most(10)) == [10, 10]
    # Only as much is kept as makes the rest fit.
    assert sizes_of([[1] * 14], at_most(10)) == [-3, 10, 3]
    assert sizes_of([[1] * 29], at_most(10)) == [-9, -9, 10, 9, 9]
    assert sizes_of([system + [n] * 6 for n in range(6)], at_most(20)) == [-20, 15, 15, 20]
    # One row's keys are let go before the next one's are made.
    assert sizes_of([[1] * 16, [2] * 16], at_most(10)) == [-5, 10, 5] * 2
    # The beginning-of-text token is not worth two passes of its own.
    assert sizes_of([[9] + [n] * 100 for n in range(2)], at_most(100)) == [100, 100]


def test_turns_that_fork_from_one_long_path_share_their_microbatches():
    rows = [[9] * (5 * turn) + [1] * 6 for turn in range(1, 11)]
    assert sizes_of(rows, at_most(40)) == [-30, 5, 40, 25, 30]


def test_without_kept_keys_the_cut_falls_where_the_least_is_shared():
    rows = [[first] * 20 + [last] * 5 for last in (3, 4, 5) for first in (1, 2)]
    assert sizes_of(rows, 2, keeps_keys=False) == sizes_of(rows, 2) == [20 + 3 * 4] * 2


def test_by_default_a_microbatch_is_only_as_large_as_saves_time():
    options = {"fallback": Trimmed(costs=Costs(enough=100)), "width": 400}
    apart, behind_a_prompt = ([[9] * shared + [n] * 51 for n in range(8)] for shared in (0, 300))
    assert sizes_of(apart, 8, **options) == [100] * 4
    assert sizes_of(apart, at_most(400), **options) == [400]
    assert sizes_of(behind_a_prompt, 8, **options) == [700]


def test_microbatches_that_cost_the_same_are_evened_out():
    (plan,) = plans_for(batch_of([[first] * 11 for first in range(1, 9)], 35), "causal", Flat(), 2)
    assert [each.body_positions for each in plan.cut] == [40, 40]


def test_fsdps_price_for_a_microbatch_outweighs_a_little_padding():
    batch = batch_of([[1] * length for length in (64, 64, 8, 8)], width=256)
    plans = (
        plans_for(batch, "causal", Trimmed(costs=Costs.of(None, is_sharded=is_sharded)), 2)[0]
        for is_sharded in (False, True)
    )
    assert [len(plan.cut) for plan in plans] == [2, 1]


def test_the_cost_of_attention_can_decide_a_cut():
    wide = batch_of([[1] * length for length in (64, 56, 56, 56)], width=256)
    plans = (
        plans_for(wide, "causal", Trimmed(costs=Costs(32, attention=cost)), 2)[0]
        for cost in (0, 0.01)
    )
    assert [len(plan.cut) for plan in plans] == [1, 2]


def loads_after_balancing(rows, num_ranks):
    source = read_examples(batch_of(rows), MaskRule(), WeightingOptions())
    paths = Flat().paths(source)
    moves = destinations(
        prefix_hashes(paths).reshape(num_ranks, len(rows) // num_ranks, -1)
    ).flatten()
    return [
        count_prefixes(batch_of([rows[at] for at in np.flatnonzero(moves == rank)]))
        for rank in range(num_ranks)
    ]


def families(num_rows, size, seed):
    """Lists of ``size`` rows that share about their first half, all behind one preamble."""
    random = np.random.default_rng(seed)

    def text():
        return random.integers(1, 50_000, int(random.lognormal(2.5, 0.5)) + 2).tolist()

    prefixes = [[7] * 5 + text() for _ in range(num_rows // size)]
    return [[prefix + text() for _ in range(size)] for prefix in prefixes]


each_world = pytest.mark.parametrize("num_ranks", [2, 3, 16])
each_seed = pytest.mark.parametrize("seed", range(3))


@each_seed
@each_world
def test_with_eight_rows_each_the_busiest_rank_is_within_5_percent(num_ranks, seed):
    rows = sum(families(8 * num_ranks, 1, seed), [])
    loads = loads_after_balancing(sorted(rows, key=len), num_ranks)
    assert max(loads) <= 1.05 * np.mean(loads)


@each_seed
@each_world
def test_scattered_families_end_no_worse_than_if_each_were_dealt_out_whole(num_ranks, seed):
    groups, dealt = families(8 * num_ranks, 4, seed), [5] * num_ranks
    for size in sorted((count_prefixes(batch_of(each)) - 5 for each in groups), reverse=True):
        dealt[dealt.index(min(dealt))] += size
    loads = loads_after_balancing(sorted(sum(groups, []), key=len), num_ranks)
    # Ranks know a shared length to 3%, and move nothing for under 1%.
    assert max(loads) <= 1.04 * max(dealt)


class CountsValues(TorchDispatchMode):
    """How many values PyTorch's operations produce, which unlike a time is always the same."""

    count = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        self.count += result.numel() if torch.is_tensor(result) and not operation.is_view else 0
        return result


@pytest.mark.parametrize("layout", [Flat(has_relative_positions=True), Trimmed()])
def test_planning_grows_with_the_rows_and_not_with_their_square(layout):
    def work(num_rows):
        batch = batch_of([[row, *range(10 + row % 20)] for row in range(num_rows)], 32)
        with CountsValues() as values:
            plans_for(batch, "causal", layout, 1)
        return values.count

    assert work(200) <= 11 * work(20)
