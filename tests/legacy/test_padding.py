"""Padding is never supervised, in any objective."""

import pytest
import torch

from composer_masking import Distillation, KTOModel, KTOReference
from tests.legacy.test_ppo import make_model, stale_batch
from tests.support.objectives import pad_on_the_left
from tests.support.runs import nan_keys
from tests.support.tiny import tiny_transformer
from tests.support.training import exact, train

OBJECTIVES = {
    "cross_entropy": lambda: ("gpt2", []),
    "distillation": lambda: ("gpt2", [Distillation(tiny_transformer("gpt2", seed=1))]),
    "ppo": lambda: (make_model("gpt2"), []),
    "kto": lambda: (
        KTOModel(tiny_transformer("gpt2")),
        [KTOReference(tiny_transformer("gpt2", seed=1))],
    ),
}


@pytest.mark.parametrize(("side", "skip"), [("right", False), ("left", True)])
@pytest.mark.parametrize("objective", OBJECTIVES)
def test_padding_is_never_supervised(objective, side, skip):
    clean = {**stale_batch(make_model("gpt2")), "desirable": torch.arange(8) < 3}
    clean = pad_on_the_left(clean) if side == "left" else clean
    is_padding = clean["attention_mask"] == 0
    dirty = {
        key: value.masked_fill(is_padding, torch.nan if value.is_floating_point() else 7)
        if value.ndim == 2 and key != "attention_mask"
        else value
        for key, value in clean.items()
    }
    only_padding = {**dirty, "labels": dirty["labels"].masked_fill(~is_padding, -100)}

    model, algorithms = OBJECTIVES[objective]()
    run = train(model, [clean, dirty, only_padding], [*algorithms, *exact(skip)])
    assert not nan_keys(run)
    assert run.gradients[0].any()
    torch.testing.assert_close(run.gradients[1], run.gradients[0])
    assert not run.gradients[2].any()
    first, second, third = run.logs["loss/train/total"]
    assert (second, third) == (pytest.approx(first), 0)
    assert run.last("tokens/step/loss_generating") == 0
