import pytest
import torch

from composer_masking import MaskingError, masked_mean, masked_var, masked_whiten, reduce_loss
from tests.support.peer_values import MASK, REDUCTIONS, STATISTICS
from tests.support.ranks import place

KINDS = ["token_mean", "sequence_mean", "sequence_sum"]


def assert_close(actual, expected):
    torch.testing.assert_close(
        actual, torch.as_tensor(expected, dtype=actual.dtype), atol=1e-6, rtol=0
    )


def test_statistics_equal_the_peers():
    values = STATISTICS["values"]
    assert_close(masked_mean(values, MASK), STATISTICS["mean"])
    assert_close(masked_var(values, MASK), STATISTICS["unbiased_var"])
    assert_close(masked_whiten(values, MASK), STATISTICS["whitened"])


@pytest.mark.parametrize("reduction", KINDS)
def test_reductions_equal_the_peers(reduction):
    assert_close(reduce_loss(REDUCTIONS["losses"], MASK, reduction), REDUCTIONS[reduction])


def test_whitening_ignores_the_masked_outlier():
    values, mask = torch.tensor([1.0, 3.0, 100.0]), torch.tensor([1, 1, 0])
    assert masked_mean(values, mask) == 2
    assert_close(masked_whiten(values, mask), [-(0.5**0.5), 0.5**0.5, 0])


def test_mean_along_a_dimension_gives_zero_for_an_empty_row():
    values, mask = torch.tensor([[1.0, 5.0], [7.0, 7.0]]), torch.tensor([[3, 1], [0, 0]])
    assert masked_mean(values, mask, dim=1).tolist() == [2, 0]


@pytest.mark.parametrize("function", [masked_mean, masked_var, masked_whiten])
def test_scaling_every_weight_changes_nothing(function):
    weights = MASK * torch.tensor([0.3, 1.0, 2.0, 0.7])
    assert_close(
        function(STATISTICS["values"], 50 * weights), function(STATISTICS["values"], weights)
    )


def test_half_precision_is_summed_in_float32():
    values = torch.full((70_000,), 3.0, dtype=torch.float16)
    assert masked_mean(values, torch.ones_like(values)) == 3


@pytest.mark.parametrize("reduction", KINDS)
def test_a_packed_row_gives_what_its_documents_give(reduction):
    unpacked = reduce_loss(REDUCTIONS["losses"], MASK, reduction)
    documents = torch.arange(12)[None] // 4
    losses, mask = REDUCTIONS["losses"].view(1, -1), MASK.view(1, -1)
    assert_close(reduce_loss(losses, mask, reduction, sequence_id=documents), unpacked)


def whiten_this_ranks_rows(rows_by_rank):
    rows = rows_by_rank[place()[0]]
    return masked_whiten(STATISTICS["values"][rows], MASK[rows], across_ranks=True)


@pytest.mark.parametrize("rows_by_rank", [([0], [1, 2]), ([], [0, 1, 2])])
def test_whitening_across_ranks(two_ranks, rows_by_rank):
    assert_close(
        torch.cat(two_ranks.run(whiten_this_ranks_rows, rows_by_rank)), STATISTICS["whitened"]
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((MASK, "mean"), "reduction is 'mean'; use one of 'token_mean'"),
        ((MASK[:, :3],), r"mask has shape \(3, 3\) but values needs \(3, 4\)"),
        ((-MASK,), "mask holds -1"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(MaskingError, match=message):
        reduce_loss(REDUCTIONS["losses"], *arguments)
