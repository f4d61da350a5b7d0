import pytest
import torch
from composer.models import HuggingFaceModel
from composer.utils import dist

from composer_masking import GroupedMean, LossPerSource, MaskedMean, MaskingError
from tests.support import reference
from tests.support.batches import causal
from tests.support.runs import nan_keys
from tests.support.tiny import tiny_transformer
from tests.support.training import exact, train


def rewards_on_one_rank_only():
    grouped, plain = GroupedMean(["undesirable", "desirable"]), MaskedMean()
    for rewards in ([1.0], [2.0, 2.0, 2.0]):
        rewards = torch.tensor(rewards if dist.get_global_rank() == 0 else [])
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


@pytest.mark.parametrize("algorithms", [[], exact(), exact(skip=True)], ids=repr)
def test_loss_per_source_is_logged_by_name(on_ranks, algorithms):
    metrics = [LossPerSource(["web", "code", "unused"])]
    model = HuggingFaceModel(tiny_transformer("llama"), use_logits=True, metrics=metrics)
    batch = {**causal(), "source_id": torch.tensor([0, 0, 1, 0, 0, 0, 0, 0])}
    for run in on_ranks(train, model, batch, algorithms):
        assert not nan_keys(run)
        assert not run.warned("is off")
        assert "metrics/train/LossPerSource/unused" not in run.logs
        for source, name in enumerate(["web", "code"]):
            rows = {key: value[batch["source_id"] == source] for key, value in batch.items()}
            expected = reference.language_model_reference(model, rows).losses["total"]
            assert run.last(f"metrics/train/LossPerSource/{name}") == pytest.approx(expected, 1e-5)
