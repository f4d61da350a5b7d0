"""On text, a multimodal class runs as its language model."""

import pytest
import torch

from composer_masking import Engine
from tests.support import sweep, tiny
from tests.support.engine import assert_as_stock, parallel, step
from tests.support.runs import assert_exact, rank_rows

pytestmark = pytest.mark.skipif(tiny.HAS_COMPOSER, reason="they run flat from Transformers 5 on")
TREE = sweep.tree()


def without_a_gradient(model):
    return {name for name, parameter in model.named_parameters() if parameter.grad is None}


def two_steps_under_ddp(model):
    with parallel(model, "ddp") as whole:
        engine = Engine(whole, max_positions=16)
        for _ in range(2):
            model.zero_grad()
            engine.forward_backward(rank_rows(TREE))
    return without_a_gradient(model)


@pytest.mark.parametrize("model_type", ["gemma3", "qwen3_5", "mistral3"])
def test_the_towers_get_no_gradient_and_ddp_does_not_wait_for_one(two_ranks, model_type):
    model = sweep.tiny_decoder(model_type)
    assert_exact(two_ranks.run(step, model, TREE), sweep.whole_batch_reference(model, TREE))
    found = two_ranks.run(two_steps_under_ddp, model)
    model(**TREE).loss.backward()
    assert found == [without_a_gradient(model)] * 2 and len(found[0]) > 10


def test_under_fsdp2(two_ranks):
    model = sweep.tiny_decoder("qwen3_vl")
    runs = two_ranks.run(step, model, TREE, setup="fsdp2", max_positions=9)
    assert_exact(runs, sweep.whole_batch_reference(model, TREE))


@pytest.mark.parametrize(
    ("model_type", "key"), [("gemma3", "token_type_ids"), ("qwen3_5", "mm_token_type_ids")]
)
def test_a_processors_marks_of_text_change_nothing(model_type, key):
    batch = {**TREE, key: torch.zeros_like(TREE["labels"])}
    result, _ = assert_as_stock(sweep.tiny_decoder(model_type), batch)
    assert "keep_keys" in result.stages


def test_a_step_with_images_runs_as_it_is_between_two_without():
    model = sweep.tiny_decoder("llava")
    vision = model.config.vision_config
    model.config.image_token_id = image = 1
    size = (vision.image_size // vision.patch_size) ** 2
    tokens = torch.cat([torch.full((2, size), image), TREE["input_ids"][:2, :20]], dim=1)
    images = torch.randn(2, 3, vision.image_size, vision.image_size)
    labels = tokens.masked_fill(tokens == image, -100)
    with_images = {"input_ids": tokens, "labels": labels, "pixel_values": images}
    for batch in (TREE, with_images, TREE):
        result, _ = assert_as_stock(model, batch)
        assert bool(result.stages) == (batch is TREE)
