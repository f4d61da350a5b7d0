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
from composer_masking.plan.costs import Costs, Rounding
from composer_masking.plan.examples import read_examples
from composer_masking.plan.flat import Flat
from composer_masking.plan.trimmed import Trimmed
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


def contexts(microbatch):
    """The tokens that each position of the flat row attends to."""
    tokens, tree = microbatch.body_inputs["input_ids"][0], microbatch.tree
    keys = tokens if tree.keys is None else tokens[tree.keys]
    paths = keys.split([prefix + added for prefix, added in tree.branches])
    return [
        path[: end + 1].tolist()
        for path, (prefix, _) in zip(paths, tree.branches, strict=True)
        for end in range(prefix, len(path))
    ]


@given(trees(), sizes, st.booleans(), st.sampled_from([Rounding(), Rounding(4, is_coarse=True)]))
def test_each_target_is_predicted_once_from_its_own_prefix(batch, size, shares, rounding):
    layout = Flat(Trimmed(costs=Costs(gathered_memory=0.2)), shares, rounding=rounding)
    (plan,), found = plans_for(batch, "causal", layout, size), []
    for microbatch in plan.cut:
        seen, targets = contexts(microbatch), microbatch.targets
        for position, label in zip(targets.positions, targets.labels.tolist(), strict=True):
            assert microbatch.body_inputs["position_ids"][0, position] == len(seen[position]) - 1
            found.append([*seen[position], label])
        assert microbatch.body_positions == len(seen) <= size * batch["labels"].shape[1]
    expected = [batch["input_ids"][row, : end + 1].tolist() for row, end, *_ in list_targets(batch)]
    assert sorted(found) == sorted(expected)
    assert len(plan.cut) <= math.ceil(len(batch["labels"]) / size)


@given(trees())
def test_where_they_fit_one_microbatch_each_needed_prefix_runs_once(batch):
    (plan,) = plans_for(batch, "causal", Flat(), len(batch["labels"]))
    assert sum(each.body_positions for each in plan.cut) == count_prefixes(batch)


def test_the_cut_falls_where_the_least_is_shared():
    rows = [[first] * 20 + [last] * 5 for last in (3, 4, 5) for first in (1, 2)]
    (plan,) = plans_for(batch_of(rows), "causal", Flat(), 2)
    assert [each.body_positions for each in plan.cut] == [20 + 3 * 4] * 2


def test_microbatches_that_cost_the_same_are_evened_out():
    (plan,) = plans_for(batch_of([[first] * 11 for first in range(1, 9)], 35), "causal", Flat(), 2)
    assert [each.body_positions for each in plan.cut] == [40, 40]


def test_gathered_keys_and_values_count_towards_a_microbatchs_memory():
    batch = batch_of([[1] * 30 + [last] * 2 for last in range(2, 10)])
    plans = (
        plans_for(batch, "causal", Flat(Trimmed(costs=Costs(gathered_memory=share))), 2)[0]
        for share in (0.0, 0.3)
    )
    assert [len(plan.cut) for plan in plans] == [1, 2]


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
