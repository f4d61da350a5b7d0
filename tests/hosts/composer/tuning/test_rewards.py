"""Several rewards, what they are given, what is shown of them, and the warnings of a run."""

import json
import re
import warnings
from pathlib import Path
from statistics import fmean

import pytest
from composer.loggers import InMemoryLogger

from composer_masking import MaskingError, PolicyOptimization
from composer_masking.objectives.rewards import Rewards
from tests.hosts.composer.support.foundry import train_yaml
from tests.hosts.composer.tuning import support
from tests.hosts.composer.tuning.support import config, run
from tests.support.commands import report
from tests.support.reference import relative_error
from tests.support.runs import TOLERANCE

KEY = "algorithms.policy_optimization"


def length(completions):
    return list(map(len, completions))


def only_hi(prompts, completion_ids):
    return [
        ids[0] % 5 if prompt == "Hi" else None
        for prompt, ids in zip(prompts, completion_ids, strict=True)
    ]


def both(prompts, completions, completion_ids):
    parts = zip(length(completions), only_hi(prompts, completion_ids), strict=True)
    return [0.5 * first - 2 * (second or 0) for first, second in parts]


def hundredfold(prompts, completions, letter):
    return [100 * each for each in support.reward(prompts, completions, letter)]


def constant(completions):
    return [1] * len(completions)


def with_reward(hub, folder, reward, objective="grpo"):
    _, *settings = arguments = config(hub, folder, objective)
    # An override cannot put a mapping in the place of a text.
    kept = [re.sub(r"reward: tests\S+ ", "", each) for each in settings]
    text = re.sub(r"reward: yamls.*", f"reward: {reward}", Path(arguments[0]).read_text())
    (folder / "train.yaml").write_text(text)
    return [str(folder / "train.yaml"), *kept]


TWO = f"{{'{__name__}:length': 0.5, '{__name__}:only_hi': -2}}"


def test_two_rewards_train_as_their_weighted_sum_and_are_logged_apart(
    tiny_hub, tmp_path, two_ranks
):
    one = run(*with_reward(tiny_hub, tmp_path, f"{__name__}:both"))
    two, _ = two_ranks.run(run, *with_reward(tiny_hub, tmp_path, TWO))
    assert relative_error(two.gradients[0], one.gradients[0]) <= TOLERANCE
    first_tokens = [each[0] % 5 for each in support.samples_in(two.batches[0])["Hi"]]
    (of_hi,), (of_length,) = (two.logs[f"policy/reward/{name}"] for name in ("only_hi", "length"))
    assert of_hi == pytest.approx(fmean(first_tokens))
    assert two.logs["policy/reward"] == [pytest.approx(0.5 * of_length - 2 * of_hi / 3)]


def test_two_rewards_pass_check_which_writes_no_completions(tiny_hub, tmp_path):
    path, *settings = with_reward(tiny_hub, tmp_path, TWO)
    settings += [f"{KEY}.completions_file={tmp_path / 'seen.jsonl'}", "--steps", 1]
    assert report("check", tiny_hub, tmp_path / "train", *settings)["passed"]
    assert not (tmp_path / "seen.jsonl").exists()


def test_a_function_gets_ids_and_endings_only_if_it_names_them():
    seen = []

    def named(completion_ids, finished, **others):
        seen.append((completion_ids, finished, others))
        return [0]

    def unnamed(**columns):
        seen.append(columns)
        return [0]

    asked = {"completion_ids": [[7, 1]], "finished": [True]}
    Rewards([named, unnamed])({"completions": ["a"]}, asked, ["line 1"])
    assert seen == [([[7, 1]], [True], {"completions": ["a"]}), {"completions": ["a"]}]
    Rewards(named)({"finished": ["a column"]}, asked, ["line 1"])
    assert seen[-1][1] == ["a column"]


@pytest.mark.parametrize("bad_row", [None, 0, 5, 7])
def test_a_reward_that_raises_is_called_few_times_more(bad_row):
    calls = []

    def judge(row):
        calls.append(len(row))
        if bad_row in row or (bad_row is None and len(calls) == 1):
            raise TimeoutError
        return row

    rows = [row for row in range(8) for _ in range(8)]
    where = "no row of it fails alone" if bad_row is None else f"^line {bad_row}:"
    with pytest.raises(MaskingError, match=where):
        Rewards(judge)({"row": rows}, {}, [f"line {row}" for row in rows])
    assert len(calls) <= 5 and sum(calls[1:]) <= 64


@pytest.mark.parametrize(
    ("reward", "words"),
    [([], "a list of those"), ({length: "1"}, "the weight of"), ([3], "module")],
)
def test_a_bad_list_of_rewards(reward, words):
    with pytest.raises(MaskingError, match=words):
        PolicyOptimization("grpo", reward)


def test_alone_a_reward_cannot_abstain():
    with pytest.raises(MaskingError, match="line 1: .* returned None"):
        Rewards(lambda: [None])({}, {}, ["line 1"])


def test_completions_are_shown_as_text_in_a_table_and_a_file(tiny_hub, tmp_path):
    path = tmp_path / "new/seen.jsonl"
    arguments = [*with_reward(tiny_hub, tmp_path, TWO), "loggers.in_memory_logger={}"]
    arguments += [f"{KEY}={{completions_interval: 2, completions_file: {path}, temperature: 9}}"]
    trainer, logs, recorder = train_yaml(*arguments, "max_duration=3ba", f"{KEY}.max_new_tokens=30")
    text = path.read_text()
    rows = [json.loads(line) for line in text.splitlines()]
    assert {(row["loader"], row["step"]) for row in rows} == {
        ("train", 1),
        ("train", 2),
        ("eval", 3),
    }
    first = [row for row in rows if row["step"] == 1]
    assert fmean(row["reward"] for row in first) == pytest.approx(logs["policy/reward"][0])
    drawn = support.samples_in(recorder.batches[:1])
    decode = trainer.state.model.tokenizer.decode
    assert [row["completion"] for row in first] == [
        decode(ids) for group in drawn.values() for ids in group
    ]
    assert [row["finished"] for row in first] == [
        ids[-1] == 1 for group in drawn.values() for ids in group
    ]
    assert any(not row["completion"].isprintable() for row in rows)
    assert not re.search("[\x00-\x09\x0b-\x1f\x7f-\x9f]", text)
    logger = next(each for each in trainer.logger.destinations if type(each) is InMemoryLogger)
    table = json.loads(logger.tables["completions/eval"])
    cells = [row[table["columns"].index("completion")] for row in table["data"]]
    assert len(cells) == 9 and not re.search("[\x00-\x08\x0b-\x1f]", "".join(cells))


def warnings_of(*arguments):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run(*arguments, "eval_loader=null")
    messages = [str(each.message) for each in caught]
    return [each for each in messages if each.startswith(("policy_opt", "preference_tun"))]


def test_unfinished_completions_and_a_constant_reward_are_warned_of_once(tiny_hub, tmp_path):
    arguments = with_reward(tiny_hub, tmp_path, f"{__name__}:constant")
    unfinished, equal = warnings_of(*arguments, "max_duration=7ba")
    assert "raise max_new_tokens" in unfinished and "never varies within a group" in equal
    arguments = with_reward(tiny_hub, tmp_path, f"['{__name__}:constant', '{__name__}:both']")
    _, one = warnings_of(*arguments, "max_duration=3ba")
    assert "the reward constant never varies" in one


def test_unbalanced_labels_are_told_the_weights_that_balance_them(tiny_hub, tmp_path):
    rows = [{"prompt": f"{n}?", "completion": "Yes", "label": n < 3} for n in range(25)]
    key = "algorithms.preference_tuning"
    arguments = [*config(tiny_hub, tmp_path, "kto", rows=rows), "max_duration=2ba"]
    (warning,) = warnings_of(*arguments, f"{key}={{desirable_weight: 1, undesirable_weight: 1}}")
    assert "12% of the answers are desirable" in warning
    assert "set desirable_weight: 7.33 and undesirable_weight: 1" in warning
    assert not warnings_of(*arguments, f"{key}={{desirable_weight: 7.33, undesirable_weight: 1}}")


def test_ppo_trains_alike_at_a_hundredfold_reward_and_across_a_resume(tiny_hub, tmp_path):
    arguments = [*config(tiny_hub, tmp_path, "ppo"), "eval_loader=null", "max_duration=3ba"]
    arguments += ["optimizer={lr: 0.001, eps: 0.01}", "scheduler.t_warmup=0ba"]
    scaled = f"{KEY}={{reward: '{__name__}:hundredfold', kl_weight: 20}}"
    normalizing = [*arguments, f"{KEY}.normalize_rewards=null"]  # That is the default.
    plain, large = run(*normalizing), run(*normalizing, scaled)
    assert relative_error(large.gradients[-1], plain.gradients[-1]) <= 1e-4
    assert run(*arguments, scaled).gradients[0].norm() > 20 * large.gradients[0].norm()
    saving = [f"save_folder={tmp_path}/saved", "run_name=a", "autoresume=true"]
    run(*normalizing, *saving, "max_duration=2ba")
    assert run(*normalizing, *saving).weights.equal(plain.weights)
    assert report("check", tiny_hub, "ppo", *normalizing[1:], scaled, "--steps", 1)["passed"]
