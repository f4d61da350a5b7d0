import pytest
import torch

from composer_masking import GroupedMean, MaskedMean, MaskingError
from tests.support.ranks import place


def rewards_on_one_rank_only():
    grouped, plain = GroupedMean(["undesirable", "desirable"]), MaskedMean()
    for rewards in ([1.0], [2.0, 2.0, 2.0]):
        rewards = torch.tensor(rewards if place()[0] == 0 else [])
        grouped.update(rewards, torch.ones(len(rewards), dtype=torch.long))
        plain.update(rewards)
    return grouped.compute(), plain.compute()


def test_the_mean_over_steps_and_ranks_is_the_true_mean(on_ranks):
    assert set(map(repr, on_ranks(rewards_on_one_rank_only))) == {
        repr(({"desirable": torch.tensor(1.75)}, torch.tensor(1.75)))
    }


def test_masked_nan_is_ignored_and_an_empty_mean_is_left_out():
    metric = MaskedMean()
    metric.update(torch.tensor([torch.nan]), torch.tensor([0]))
    assert metric.compute() == {}
    metric.update(torch.tensor([[1.0, 4.0]]), torch.tensor([[0.5, 0.25]]))
    assert metric.compute() == 2


def test_an_unknown_group_is_refused():
    metric = GroupedMean(2)
    metric.update(torch.ones(2), torch.tensor([0, 2]))
    with pytest.raises(MaskingError, match="ids outside 0 to 1"):
        metric.compute()
