"""A mixture of experts' router loss is that of the whole batch, at any cut and on any ranks."""

import pytest

from tests.support import sweep, tiny
from tests.support.engine import step
from tests.support.marks import quick_only
from tests.support.runs import assert_exact

TREE = sweep.tree()
NO_SKIPPING = {"trim_padding": False, "sparse_logits": False}
CUTS = {
    "one microbatch": {},
    "inside the prefix": {"max_positions": 7},
    "trimmed": {"remove_padding": False, "max_positions": 64},
    "as it is": {**NO_SKIPPING, "max_positions": 64},
}


def experts(model_type="mixtral"):
    return tiny.tiny_transformer(model_type, output_router_logits=True, router_aux_loss_coef=0.5)


def step_of_experts(**options):
    """Built where it runs, as an unpickled model of Transformers 5 returns no router logits."""
    return step(experts(), TREE, **options)


@pytest.mark.parametrize("cut", CUTS)
@pytest.mark.parametrize("model_type", ["mixtral", "qwen3_moe", "qwen2_moe"])
def test_at_any_cut(model_type, cut):
    model = experts(model_type)
    if cut == "inside the prefix" and model_type not in tiny.RUNS_FLAT and tiny.HAS_COMPOSER:
        pytest.skip("it is deduplicated on Transformers 4")
    run = step(model, TREE, **CUTS[cut])
    assert_exact([run], sweep.whole_batch_reference(model, TREE))
    assert not run.warned("is off")


@pytest.mark.parametrize(
    ("cut", "setup"),
    quick_only(
        [(cut, setup) for cut in CUTS for setup in ("ddp", "fsdp2")],
        [("one microbatch", "ddp"), ("inside the prefix", "fsdp2"), ("trimmed", "ddp")],
    ),
)
def test_on_two_ranks_with_unlike_shares(two_ranks, cut, setup):
    runs = two_ranks.run(step_of_experts, setup=setup, cut=5, **CUTS[cut])
    assert_exact(runs, sweep.whole_batch_reference(experts(), TREE))


def test_only_a_step_that_is_cut_counts_in_a_pass_of_its_own():
    whole, cut = step(experts(), TREE), step(experts(), TREE, max_positions=40)
    assert whole.last("tokens/step/no_grad_positions") == 0 and len(whole.shapes) == 1
    once, again = (cut.last(f"tokens/step/{kind}_positions") for kind in ("body", "no_grad"))
    assert once <= again and sum(width for _, width in cut.shapes) == once + again


def test_with_checkpointing_and_padding_on_the_left():
    model, batch = experts(), sweep.tree(left_padding=True)
    expected = sweep.whole_batch_reference(model, batch)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    assert_exact([step(model, batch, max_positions=11)], expected)


def test_a_router_loss_of_another_kind_keeps_its_microbatches():
    with tiny.another_router_loss(model := experts()):
        run = step(model, TREE)
        assert_exact([run], sweep.whole_batch_reference(model, TREE))
    assert run.warned("an MoE router loss depends on which tokens share a microbatch")
