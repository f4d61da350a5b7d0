import pytest
import torch
from composer.models import HuggingFaceModel

from composer_masking import LossPerSource, build_data_spec
from tests.hosts.composer.support.training import exact, train
from tests.support import reference
from tests.support.batches import causal
from tests.support.runs import nan_keys
from tests.support.tiny import tiny_transformer


def test_a_data_spec_counts_by_the_mask_rule_and_not_by_what_the_batch_has_cached():
    batch = {"y": torch.tensor([[5, -100, 7]]), "total_tokens": [9], "loss_generating_tokens": [9]}
    spec = build_data_spec([batch], target_key="y")
    counts = {"total": 3, "loss_generating": 1, "Padding": 0}
    assert {kind: spec.get_num_tokens_in_batch(batch, kind) for kind in counts} == counts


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
