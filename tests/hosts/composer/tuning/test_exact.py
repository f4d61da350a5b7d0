"""Each objective's gradient and logs, through llm-foundry's own train function."""

import copy
import itertools

import pytest
import torch

from composer_masking.heads import products
from tests.hosts.composer.support.foundry import NO_SKIPPING
from tests.hosts.composer.tuning import support
from tests.hosts.composer.tuning.support import ROWS, config, key_of, run
from tests.support.marks import quick_only
from tests.support.reference import relative_error
from tests.support.runs import TOLERANCE

MAX_POSITIONS = "algorithms.skip_masked_tokens.max_positions"
# The ranks, the FSDP version, the microbatch size, and whether anything is skipped.
QUICK = [("t5", 1, None, 2, False), ("llama", 2, 1, 1, True)]
EVERY = [
    (model, *where, size, skips)
    for model, where, size, skips in itertools.product(
        ["llama", "t5"], [(1, None), (2, None), (2, 1), (2, 2)], [1, 2, 6], [True, False]
    )
]


def assert_logged(logs, prefix, expected, step=0):
    for name, value in expected.items():
        assert logs[prefix + name][step] == pytest.approx(value, rel=TOLERANCE, abs=TOLERANCE), name


def assert_matches(result, objective, models, reduction="token_mean", rows=None):
    if objective in ("dpo", "kto"):
        expected, logged = support.preference_reference(objective, *models, rows or ROWS[objective])
        assert_logged(result.logs, "preference/", logged)
        assert_logged(
            result.logs, "metrics/eval/preference/", {**logged, "loss": expected.losses["total"]}
        )
    else:
        samples = support.samples_in(result.batches[0])
        expected, of_values, logged = support.policy_reference(
            objective, *models, samples, reduction
        )
        assert_logged(result.logs, "policy/", {**logged, "clip_fraction": 0})
        assert objective == "grpo" or relative_error(result.value_gradient, of_values) <= TOLERANCE
    assert relative_error(result.gradients[0], expected.gradient) <= TOLERANCE
    assert_logged(result.logs, "loss/train/", expected.losses)


@pytest.mark.parametrize(("model", "ranks", "fsdp", "size", "skips"), quick_only(EVERY, QUICK))
@pytest.mark.parametrize("objective", ROWS)
def test_the_gradient_is_the_whole_batchs(
    tiny_hub, tmp_path, two_ranks, objective, model, ranks, fsdp, size, skips
):
    arguments = config(tiny_hub, tmp_path, objective, model)
    arguments += [f"device_train_microbatch_size={size}", *([] if skips else [NO_SKIPPING])]
    results = [run(*arguments)] if ranks == 1 else two_ranks.run(run, *arguments, fsdp=fsdp)
    for result in results:
        assert_matches(result, objective, support.load_models(tiny_hub, model))
        assert result.logs["time/sample"][-1] == len(ROWS[objective])
        assert result.is_frozen_sharded == bool(fsdp)


@pytest.mark.parametrize(
    ("objective", "ranks", "fsdp"),
    quick_only(
        [(objective, *where) for objective in ROWS for where in [(1, None), (2, 1), (2, 2)]],
        [("dpo", 2, 1), ("kto", 1, None), ("ppo", 1, None), ("grpo", 1, None)],
    ),
)
def test_prompts_longer_than_a_microbatch(tiny_hub, tmp_path, two_ranks, objective, ranks, fsdp):
    most = 21 if objective in support.KEYS else 5
    arguments = [*config(tiny_hub, tmp_path, objective), f"{MAX_POSITIONS}={most}"]
    for result in [run(*arguments)] if ranks == 1 else two_ranks.run(run, *arguments, fsdp=fsdp):
        assert_matches(result, objective, support.load_models(tiny_hub, "llama"))
        assert result.logs["tokens/step/no_grad_positions"][0]


@pytest.mark.parametrize(
    ("objective", "ranks", "fsdp"),
    quick_only(
        [
            (name, *where)
            for name in ("dpo", "kto")
            for where in [(1, None), (2, None), (2, 1), (2, 2)]
        ],
        [("kto", 1, None), ("dpo", 2, 1)],
    ),
)
def test_answers_longer_than_a_microbatch(tiny_hub, tmp_path, two_ranks, objective, ranks, fsdp):
    arguments = [*config(tiny_hub, tmp_path, objective), f"{MAX_POSITIONS}=6"]
    for result in [run(*arguments)] if ranks == 1 else two_ranks.run(run, *arguments, fsdp=fsdp):
        assert_matches(result, objective, support.load_models(tiny_hub, "llama"))


@pytest.mark.parametrize("objective", ["dpo", "grpo"])
def test_targets_in_many_chunks(tiny_hub, tmp_path, monkeypatch, objective):
    monkeypatch.setattr(products, "CHUNK_BYTES", 5 * 4 * 258)
    result = support.run(*support.config(tiny_hub, tmp_path, objective))
    assert_matches(result, objective, support.load_models(tiny_hub, "llama"))


def test_ktos_baseline_is_used(tiny_hub, tmp_path, two_ranks):
    """With the two models swapped, the estimate is on the other side of 0."""
    baselines = []
    for names in (["llama", "teacher"], ["teacher", "llama"]):
        arguments = config(tiny_hub, tmp_path, "kto", names[0])
        arguments += [
            f"{key_of('kto')}.reference.pretrained_model_name_or_path={tiny_hub / names[1]}"
        ]
        result, _ = two_ranks.run(run, *arguments)
        models = support.load_models(tiny_hub, "llama")
        assert_matches(result, "kto", models if names[0] == "llama" else models[::-1])
        baselines += result.logs["preference/kl_baseline"]
    assert min(baselines) == 0 < max(baselines)


@pytest.mark.parametrize("reduction", ["sequence_mean", "sequence_sum"])
def test_the_reduction_is_loss_token_weightings(tiny_hub, tmp_path, reduction):
    setting = f"algorithms.loss_token_weighting.reduction={reduction}"
    result = run(*config(tiny_hub, tmp_path, "grpo"), setting)
    assert_matches(result, "grpo", support.load_models(tiny_hub, "llama"), reduction)


def test_the_samples_do_not_depend_on_the_ranks_or_their_neighbours(tiny_hub, tmp_path, two_ranks):
    arguments = config(tiny_hub, tmp_path, "grpo")
    alone = support.samples_in(run(*arguments).batches[0])
    apart, _ = two_ranks.run(run, *arguments, f"{key_of('grpo')}.sampling_batch_size=2", fsdp=1)
    assert support.samples_in(apart.batches[0]) == alone
    assert all(len(set(map(tuple, group))) == 3 for group in alone.values())


@pytest.mark.parametrize("objective", ["dpo", "grpo"])
def test_a_prompt_runs_once_and_rows_may_move(tiny_hub, tmp_path, two_ranks, objective):
    logs = run(*config(tiny_hub, tmp_path, objective), "device_train_microbatch_size=6").logs
    copies = 1 if objective == "dpo" else 2
    prompts = sum(len(row["prompt"]) for row in ROWS[objective])
    assert logs["tokens/step/shared_positions"][0] >= copies * prompts
    # The sampler deals rows in turn, so one rank gets all the long pairs.
    rows = [
        {**support.PAIRS[0], "prompt": letter * length}
        for letter, length in zip("abcdef", [40, 2] * 3, strict=True)
    ]
    if objective == "dpo":
        result, _ = two_ranks.run(run, *config(tiny_hub, tmp_path, "dpo", rows=rows))
        assert_matches(result, "dpo", support.load_models(tiny_hub, "llama"), rows=rows)
        fewest, most = (
            result.logs[f"tokens/rank/body_positions_{end}"][0] for end in ("min", "max")
        )
        assert most < 1.3 * fewest


def test_samples_that_are_trained_again_are_clipped(tiny_hub, tmp_path):
    arguments = config(tiny_hub, tmp_path, "grpo")
    arguments += [
        f"{key_of('grpo')}.steps_per_rollout=2",
        "scheduler.t_warmup=0ba",
        "optimizer.lr=0.02",
    ]
    moved, result = run(*arguments).weights, run(*arguments, "max_duration=2ba")
    first, frozen = support.load_models(tiny_hub, "llama")
    second = copy.deepcopy(first)
    torch.nn.utils.vector_to_parameters(moved.double(), second.parameters())
    gradient, counts = 0, []
    for batches, old in zip(result.batches, (first, second), strict=True):
        samples = support.samples_in(batches)
        counts.append(float(batches[0]["loss_mask"].sum()))
        expected, *_ = support.policy_reference("grpo", second, frozen, samples, old_policy=old)
        gradient += counts[-1] * expected.gradient
    assert relative_error(result.gradients[1], gradient / sum(counts)) <= TOLERANCE
    assert 0 == result.logs["policy/clip_fraction"][0] < result.logs["policy/clip_fraction"][1]
