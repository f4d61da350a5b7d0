"""The example scripts learn, on real pretrained models."""

import runpy
from statistics import mean

import pytest

from tests.support.foundry import ROOT

pytestmark = [pytest.mark.hub, pytest.mark.slow, pytest.mark.timeout(900)]


def run_script(name, *arguments):
    return runpy.run_path(str(ROOT / "scripts" / name))["main"](list(arguments))


@pytest.mark.parametrize("model", ["distilbert/distilgpt2", "google-t5/t5-small"])
def test_the_ppo_reward_rises(model):
    rewards = run_script("ppo.py", "--model", model)
    assert mean(rewards[-3:]) > 2 * mean(rewards[:3])


def run_kto():
    return run_script("kto.py")


def test_the_kto_margin_rises_alike_on_one_and_two_ranks(two_ranks):
    alone, (together, _) = run_kto(), two_ranks.run(run_kto, timeout=600)
    assert alone[0] == pytest.approx(0, abs=1e-4)
    assert alone[-1] > alone[len(alone) // 2] > alone[1] > 0
    assert together == pytest.approx(alone, abs=0.02)
