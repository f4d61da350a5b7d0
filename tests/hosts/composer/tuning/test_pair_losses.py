"""A loss per pair of the user's own, and IPO and SimPO, which come in by the same door."""

import math

import pytest
import torch
import torch.nn.functional as F

from composer_masking import MaskingError, PreferenceTuning
from composer_masking.objectives import pairs
from tests.hosts.composer.support.objectives import score_alone
from tests.hosts.composer.tuning import support
from tests.hosts.composer.tuning.support import PAIRS, config, run
from tests.support import reference
from tests.support.commands import report
from tests.support.marks import quick_only
from tests.support.reference import relative_error
from tests.support.runs import TOLERANCE

KEY = "algorithms.preference_tuning"


def own(chosen, rejected, reference_chosen, reference_rejected, rejected_length, scale=0.2):
    margin = chosen - reference_chosen - (rejected - reference_rejected) / rejected_length
    return F.softplus(-scale * margin) + 0.01 * chosen.square()


# From each answer's log-probability, the reference's, and its length.
FORMULAS = {
    f"{__name__}:own": lambda w, n: (
        (math.e ** (-0.2 * (w[0] - w[1] - (n[0] - n[1]) / n[2])) + 1).log() + 0.01 * w[0] ** 2
    ),
    "ipo": lambda w, n: (w[0] - w[1] - n[0] + n[1] - 1 / 0.6) ** 2,
    "simpo": lambda w, n: -torch.sigmoid(0.3 * w[0] / w[2] - 0.3 * n[0] / n[2] - 0.5).log(),
}
OWN, *_ = FORMULAS


def settings_for(hub, folder, objective):
    arguments = config(hub, folder, "dpo", has_reference=objective != "simpo")
    return [
        *arguments,
        f"{KEY}={{objective: '{objective}', label_smoothing: null, chosen_weight: 0}}",
    ]


def test_the_papers_formulas_by_hand():
    chosen, rejected, frozen = torch.tensor([-4.0]), torch.tensor([-9.0]), torch.tensor([-5.0])
    # The log-ratios are 1 and -4, so h is 5, and 1 / (2 · 0.25) is 2.
    assert pairs.ipo(chosen, rejected, frozen, frozen, beta=0.25).item() == 9
    # The means are -1 and -3, so the margin is 2 · 2 - 1.
    loss = pairs.simpo(chosen, rejected, torch.tensor([4]), torch.tensor([3]), beta=2, gamma=1)
    assert loss.item() == pytest.approx(math.log(1 + math.exp(-3)))


CUTS = ["size=6", "size=1", "positions=21"]


@pytest.mark.parametrize(
    ("objective", "cut", "ranks"),
    quick_only(
        [(objective, cut, ranks) for objective in FORMULAS for cut in CUTS for ranks in (1, 2)],
        [(OWN, "size=1", 2), ("ipo", "size=6", 1), ("simpo", "positions=21", 1)],
    ),
)
def test_the_gradient_is_the_whole_batchs(tiny_hub, tmp_path, two_ranks, objective, cut, ranks):
    policy, frozen = support.load_models(tiny_hub, "llama")

    def sums(prompt, answer, _):
        ours, theirs = (score_alone(each, prompt, answer)[0].sum() for each in (policy, frozen))
        return ours, theirs.detach(), len(answer)

    losses = [
        FORMULAS[objective](*(sums(*each) for each in support.examples_of(row))) for row in PAIRS
    ]
    weights = [row.get("weight", 1) for row in PAIRS]
    total = reference.weighted_sum(weights, losses) / sum(weights)
    expected = reference.differentiate(policy, {"total": total})
    prefix = "device_train_microbatch_" if "size" in cut else "algorithms.skip_masked_tokens.max_"
    arguments = [*settings_for(tiny_hub, tmp_path, objective), prefix + cut]
    for result in [run(*arguments)] if ranks == 1 else two_ranks.run(run, *arguments):
        assert relative_error(result.gradients[0], expected.gradient) <= TOLERANCE
        for key in ("loss/train/total", "metrics/eval/preference/loss"):
            assert result.logs[key][0] == pytest.approx(float(total), rel=TOLERANCE)
        assert (result.is_frozen_sharded is None) == (objective == "simpo")
        assert result.logs["tokens/step/shared_positions"][0] >= sum(
            len(r["prompt"]) for r in PAIRS
        )


@pytest.mark.parametrize("objective", quick_only(list(FORMULAS), [OWN]))
def test_check_passes_and_can_fail(tiny_hub, tmp_path, monkeypatch, objective):
    _, *settings = settings_for(tiny_hub, tmp_path, objective)
    assert report("check", tiny_hub, "dpo", *settings, "--steps", 1)["passed"]
    call = pairs.PairLoss._call
    monkeypatch.setattr(
        pairs.PairLoss,
        "_call",
        lambda self, sums: call(self, {**sums, "rejected": sums["rejected"].detach()}),
    )
    assert not report("check", tiny_hub, "dpo", *settings, "--steps", 1, status=1)["passed"]


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda chosen, rejected: (rejected - chosen).mean(), "and not their mean"),
        (lambda chosen, rejected: rejected - chosen / chosen.mean(), "on the microbatch size"),
        (lambda chosen: chosen + chosen.sum() - chosen.sum().detach(), "on the microbatch size"),
        (lambda chosen, rejected: (rejected - chosen).detach(), "has no gradient"),
        (lambda chosen, ref_chosen: chosen, "did you mean '(reference_)?chosen'"),
        (lambda chosen: 1 / 0, "raised 'ZeroDivisionError"),
        ("no_such:loss", "cannot import the objective"),
        ("orpo", "'simpo', 'module:function'"),
    ],
)
def test_a_function_that_is_no_loss_per_pair(function, words):
    with pytest.raises(MaskingError, match=words):
        PreferenceTuning(function)


def test_options_reach_only_a_function_that_has_no_default_for_them():
    seen = []
    for function in (
        lambda chosen, beta: seen.append(beta) or -chosen,
        lambda chosen, beta=7: seen.append(beta) or -chosen,
    ):
        algorithm = PreferenceTuning(function, beta=0.5)
    assert (seen[0], seen[-1], algorithm.state_dict()["objective"]) == (0.5, 7, "<lambda>")
    with pytest.raises(MaskingError, match="uses no reference"):
        PreferenceTuning("simpo", reference={"name": "hf_causal_lm"})
