"""The same rows and models give what TRL's trainers computed."""

import pytest

from composer_masking import group_advantages, kl_penalty, ppo_policy_loss, reduce_loss
from tests.hosts.composer.tuning.support import LABELLED, PAIRS, config, key_of, run
from tests.support.peer_values import DPO_STEP, GRPO, KTO_STEP


def unweighted(*rows):
    return [{**row, "weight": 1} for row in rows]


def test_dpo(tiny_hub, tmp_path):
    rows = unweighted(*PAIRS[:2], {**PAIRS[4], "rejected": "Go"})
    logs = run(
        *config(tiny_hub, tmp_path, "dpo", rows=rows), f"{key_of('dpo')}.label_smoothing=0"
    ).logs
    assert {key: logs[key][0] for key in DPO_STEP} == pytest.approx(DPO_STEP, rel=1e-5)


def test_kto(tiny_hub, tmp_path):
    arguments = config(tiny_hub, tmp_path, "kto", "teacher", unweighted(LABELLED[0], LABELLED[2]))
    frozen = f"{key_of('kto')}.reference.pretrained_model_name_or_path={tiny_hub / 'llama'}"
    logs = run(*arguments, frozen).logs
    assert {key: logs[key][0] for key in KTO_STEP} == pytest.approx(KTO_STEP, rel=1e-5)


@pytest.mark.parametrize("reduction", ["token_mean", "sequence_mean"])
def test_grpo(reduction):
    logprobs, mask = GRPO["logprobs"], GRPO["mask"]
    advantages = group_advantages(GRPO["rewards"]).view(-1, 1)
    assert advantages[:, 0].tolist() == pytest.approx(GRPO["advantages"].tolist(), rel=1e-9)
    losses = ppo_policy_loss(logprobs, GRPO["old"], advantages.expand_as(mask), mask)
    losses += 0.2 * kl_penalty(logprobs, GRPO["reference"], mask)
    assert reduce_loss(losses, mask, reduction).item() == pytest.approx(GRPO[reduction], rel=1e-9)
