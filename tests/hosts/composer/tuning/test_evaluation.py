"""An evaluation gives one value at any batch size, and a padded reference the unpadded one's."""

import shutil

import pytest
import transformers

from tests.hosts.composer.support.foundry import NO_SKIPPING
from tests.hosts.composer.tuning.support import config, key_of, run
from tests.support.commands import report
from tests.support.marks import quick_only
from tests.support.runs import TOLERANCE


def evaluated(result):
    ours = ("metrics/eval/preference/", "metrics/eval/policy/")
    return {key: values[-1] for key, values in result.logs.items() if key.startswith(ours)}


@pytest.mark.parametrize("objective", quick_only(["kto", "grpo", "dpo", "ppo"], ["kto"]))
def test_neither_the_batch_size_nor_the_ranks_matter(tiny_hub, tmp_path, two_ranks, objective):
    # One way round or the other, KTO's baseline is above 0.
    found = []
    for names in [("teacher", "llama"), ("llama", "teacher")][: 1 + (objective == "kto")]:
        arguments = config(tiny_hub, tmp_path, objective, names[0])
        arguments += [
            f"{key_of(objective)}.reference.pretrained_model_name_or_path={tiny_hub / names[1]}"
        ]
        whole = evaluated(run(*arguments))
        ones, _ = two_ranks.run(run, *arguments, "device_eval_batch_size=1")
        for result in (ones, run(*arguments, "device_eval_batch_size=2")):
            assert evaluated(result) == pytest.approx(whole, rel=TOLERANCE, abs=TOLERANCE)
        found.append(whole.get("metrics/eval/preference/kl_baseline", len(whole)))
    assert max(found) > 0


@pytest.mark.parametrize(
    ("objective", "padded", "skips"),
    quick_only(
        [(o, p, s) for o in ("dpo", "grpo") for p in ("teacher", "llama") for s in (True, False)],
        [("grpo", "llama", True)],
    ),
)
def test_a_padded_vocabulary_is_trimmed(tiny_hub, tmp_path, objective, padded, skips):
    shutil.copytree(tiny_hub / padded, tmp_path / "padded")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "padded")
    model.resize_token_embeddings(512, mean_resizing=False)
    model.save_pretrained(tmp_path / "padded")
    arguments = [*config(tiny_hub, tmp_path, objective), *([] if skips else [NO_SKIPPING])]
    where = f"{key_of(objective)}.reference" if padded == "teacher" else "model"
    setting = f"{where}.pretrained_model_name_or_path={tmp_path / 'padded'}"
    plain, result = run(*arguments), run(*arguments, setting)
    assert evaluated(result) == pytest.approx(evaluated(plain), rel=TOLERANCE, abs=TOLERANCE)
    ours, theirs = (float(each.gradients[0].norm()) for each in (result, plain))
    assert ours == pytest.approx(theirs, rel=TOLERANCE)
    assert report("check", tiny_hub, objective, *arguments[1:], setting, "--steps", 1)["passed"]
