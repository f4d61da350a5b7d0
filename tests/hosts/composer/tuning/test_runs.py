"""References, resuming, exports, rewards and refusals."""

import io
import math
from statistics import mean

import pytest
import torch
import transformers
from llmfoundry.utils.builders import build_algorithm, build_callback

from composer_masking import MaskingError, PolicyOptimization, PreferenceTuning
from tests.data.support import chat
from tests.hosts.composer.support.foundry import NO_SKIPPING, train_yaml
from tests.hosts.composer.tuning import support
from tests.hosts.composer.tuning.support import PROMPTS, ROWS, config, key_of, run
from tests.support.commands import ROOT, example
from tests.support.marks import quick_only
from tests.support.reference import relative_error

LEARNING = ["optimizer.lr=0.01", "scheduler.t_warmup=0ba", "global_train_batch_size=2"]
LORA = (
    "model.peft_config={peft_type: lora, task_type: CAUSAL_LM, target_modules: [q_proj, lm_head]}"
)
MPT = [
    "model={name: mpt_causal_lm, d_model: 16, n_heads: 2, n_layers: 2, vocab_size: 258, "
    "max_seq_len: 64, loss_fn: torch_crossentropy, "
    "attn_config: {attn_impl: torch, attn_uses_sequence_id: true}}"
]
CALLS = []


def counting_reward(completions, **columns):
    CALLS.append(columns)
    return list(map(len, completions))


@pytest.mark.parametrize(
    ("objective", "fsdp", "state"),
    [
        ("ppo", None, "full"),
        *(
            pytest.param(*each, marks=pytest.mark.slow)
            for each in [
                ("ppo", 1, "sharded"),
                ("dpo", None, "full"),
                ("grpo", 1, "full"),
                ("kto", 1, "sharded"),
            ]
        ),
    ],
)
def test_a_killed_run_resumes_to_the_same_weights(
    tiny_hub, tmp_path, two_ranks, objective, fsdp, state
):
    arguments = [*config(tiny_hub, tmp_path, objective, has_reference=False), *LEARNING]
    arguments += [f"fsdp_config.state_dict_type={state}"] if fsdp else []
    arguments += [f"{key_of(objective)}.steps_per_rollout=2"] if objective == "ppo" else []
    saving = [f"save_folder={tmp_path}/saved", "save_interval=3ba", "run_name=a", "autoresume=true"]
    unbroken, _ = two_ranks.run(run, *arguments, "max_duration=5ba", fsdp=fsdp)
    two_ranks.run(run, *arguments, *saving, "max_duration=3ba", fsdp=fsdp)
    resumed, _ = two_ranks.run(run, *arguments, *saving, "max_duration=5ba", fsdp=fsdp)
    assert len(resumed.gradients) == 2 and torch.equal(resumed.weights, unbroken.weights)
    key = "policy/kl" if objective in ("ppo", "grpo") else "preference/reward_chosen"
    assert unbroken.logs[key][0] == pytest.approx(0, abs=1e-5) != resumed.logs[key][-1]
    if objective == "ppo":
        assert torch.equal(resumed.value_head, unbroken.value_head)
        assert not torch.equal(resumed.value_head, support.VALUE_HEAD)


def test_a_state_of_format_version_1_still_opens(tiny_hub, tmp_path):
    arguments = config(tiny_hub, tmp_path, "ppo", has_reference=False)
    arguments += [f"{key_of('ppo')}.steps_per_rollout=2", "eval_loader=null"]
    run(*arguments, f"save_folder={tmp_path}/saved")
    checkpoint = torch.load(tmp_path / "saved/latest-rank0.pt", weights_only=False)
    released = torch.load(ROOT / "tests/fixtures/ppo-state-v1.pt")
    dict(checkpoint["state"]["algorithms"])["PolicyOptimization"].update(released)
    stored = torch.load(io.BytesIO(released["state"]))
    torch.save(checkpoint, tmp_path / "released.pt")

    resuming = [*arguments, f"load_path={tmp_path}/released.pt", "max_duration=2ba"]
    result = run(*resuming)
    # It was started when rewards were not normalised by default.
    by_default = run(*resuming, f"{key_of('ppo')}.normalize_rewards=null")
    assert by_default.gradients[0].equal(result.gradients[0])
    ((earlier,),) = stored["earlier_rollouts"]
    targets = (each["loss_mask"].count_nonzero() for each in (earlier, *result.batches[0]))
    assert result.logs["tokens/step/loss_generating"] == [sum(targets)]
    head = torch.nn.Parameter(stored["value_head"]["parameter"])
    optimizer, head.grad = torch.optim.Adam([head]), result.value_gradient
    optimizer.load_state_dict(stored["value_head"]["optimizer"])
    optimizer.step()
    assert torch.equal(result.value_head, head)


def test_resuming_samples_only_what_is_to_come(tiny_hub, tmp_path):
    arguments = [
        *config(tiny_hub, tmp_path, "grpo"),
        "global_train_batch_size=1",
        "eval_loader=null",
    ]
    arguments += [f"{key_of('grpo')}.reward={__name__}:counting_reward"]
    run(*arguments, f"save_folder={tmp_path}/saved", "max_duration=2ba")
    assert CALLS[-1] == {"prompts": ["Hi"] * 3, "letter": ["e"] * 3, "weight": [2] * 3}
    CALLS.clear()
    run(*arguments, f"load_path={tmp_path}/saved/latest-rank0.pt", "max_duration=3ba")
    assert [
        {"prompts": [PROMPTS[2]["prompt"]] * 3, "letter": [None] * 3, "weight": [None] * 3}
    ] == CALLS


@pytest.mark.parametrize("objective", ["kto", "ppo"])
def test_the_export_and_the_checkpoint_hold_the_model_alone(tiny_hub, tmp_path, objective):
    options = f"save_interval: 1ba, precision: float32, save_folder: {tmp_path}"
    exporter = f"callbacks.hf_checkpointer={{{options}}}"
    arguments = config(tiny_hub, tmp_path, objective, has_reference=False)
    result = run(*arguments, *LEARNING, exporter, f"save_folder={tmp_path}/saved")
    exported, found = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "huggingface/ba1", output_loading_info=True
    )
    assert not any(found.values())
    assert torch.equal(torch.nn.utils.parameters_to_vector(exported.parameters()), result.weights)
    saved = torch.load(tmp_path / "saved/latest-rank0.pt", weights_only=False)["state"]
    assert set(saved["model"]) == {f"model.{key}" for key in exported.state_dict()}
    (optimizer,) = saved["optimizers"].values()
    assert len(optimizer["state"]) == len(list(exported.parameters()))


@pytest.mark.parametrize(
    ("objective", "fsdp"), [("dpo", None), pytest.param("grpo", 1, marks=pytest.mark.slow)]
)
def test_with_new_lora_the_reference_is_the_model_without_it(
    tiny_hub, tmp_path, two_ranks, objective, fsdp
):
    named = [f"{key_of(objective)}.reference.pretrained_model_name_or_path={tiny_hub / 'llama'}"]
    settings = [LORA, *LEARNING, "max_duration=2ba"]
    arguments = config(tiny_hub, tmp_path, objective)
    given, _ = two_ranks.run(run, *arguments, *named, *settings, fsdp=fsdp)
    arguments = config(tiny_hub, tmp_path, objective, has_reference=False)
    default, _ = two_ranks.run(run, *arguments, *settings, fsdp=fsdp)
    assert default.is_frozen_sharded is None
    assert relative_error(default.gradients[1], given.gradients[1]) <= 1e-5
    assert abs(default.logs["preference/margin" if objective == "dpo" else "policy/kl"][1]) > 1e-4


@pytest.mark.parametrize("skips", [True, False])
def test_the_reference_runs_once_per_example_and_keeps_no_cache(tiny_hub, tmp_path, skips):
    positions, caches, logits = [], [], []

    def note(module, inputs, outputs):
        if any(each.requires_grad for each in module.parameters()):
            return
        if isinstance(module, transformers.LlamaModel):
            positions.append(outputs.last_hidden_state.shape[:2].numel())
            caches.append(outputs.past_key_values)
        elif isinstance(module, torch.nn.Linear) and module.out_features == 258:
            logits.append(outputs.numel())

    def totals(steps):
        positions.clear()
        logits.clear()
        logs = run(*arguments, f"max_duration={steps}ba").logs
        return torch.tensor([sum(positions), sum(logits), sum(logs["tokens/step/body_positions"])])

    arguments = [*config(tiny_hub, tmp_path, "dpo"), "eval_loader=null"]
    arguments += [f"{key_of('dpo')}.reference.config_overrides.use_cache=true"]
    arguments += [] if skips else [NO_SKIPPING]
    with torch.nn.modules.module.register_module_forward_hook(note):
        # The first step also measures the models.
        of_the_reference, num_logits, of_the_policy = totals(2) - totals(1)
    assert of_the_reference == of_the_policy > 0
    assert (num_logits == 0) == skips
    assert set(caches) == {None}


@pytest.mark.filterwarnings("error:.*sampling does without")
@pytest.mark.parametrize("objective", quick_only(["kto", "ppo"], ["ppo"]))
def test_mpt_does_not_depend_on_the_cut(tiny_hub, tmp_path, objective):
    text = (ROOT / f"yamls/{objective}.yaml").read_text()
    model = "  pretrained_model_name_or_path: ${variables.model}\n  pretrained: true\n"
    (tmp_path / "mpt.yaml").write_text(text.replace(model, ""))
    _, *settings = config(tiny_hub, tmp_path, objective)
    arguments = [str(tmp_path / "mpt.yaml"), *settings, *MPT]
    skipping, dense = (
        run(*arguments),
        run(
            *arguments,
            "algorithms.skip_masked_tokens.trim_padding=false",
            "algorithms.skip_masked_tokens.sparse_logits=false",
            "device_train_microbatch_size=1",
        ),
    )
    assert relative_error(skipping.gradients[0], dense.gradients[0]) <= 1e-5


def test_a_chats_sample_ends_with_its_turn(tiny_hub, tmp_path):
    template = "{% for m in messages %}{{ m.content }}<|endoftext|>{% endfor %}"
    rows = [chat("Hi", "An answer that is left out", letter="a")]
    arguments = config(tiny_hub, tmp_path, "grpo", rows=rows, has_reference=False)
    arguments += [f"tokenizer.kwargs.chat_template='{template}'", "eval_loader=null"]
    arguments += ["train_loader.dataset.prompts_only=true"]
    arguments += [
        f"{key_of('grpo')}={{samples_per_prompt: 40, max_new_tokens: 40, temperature: 9}}"
    ]
    (group,) = support.samples_in(run(*arguments).batches[0]).values()
    assert {each[-1] for each in group if len(each) < 40} == {0, 1}
    assert not any({0, 1} & set(each[:-1]) for each in group)


def constant(completions):
    return [0.1] * len(completions)


def test_equal_rewards_give_no_gradient(tiny_hub, tmp_path):
    setting = f"{key_of('grpo')}={{reward: '{__name__}:constant', kl_weight: 0}}"
    result = run(*config(tiny_hub, tmp_path, "grpo", has_reference=False), setting)
    assert not result.gradients[0].any() and result.logs["loss/train/total"] == [0]
    assert result.is_frozen_sharded is None and "policy/kl" not in result.logs


def raises(prompts):
    return [1 / (prompt != "Hi") for prompt in prompts]


def gives_nan(prompts):
    return [math.nan if prompt == "Hi" else 1 for prompt in prompts]


def gives_too_few(prompts):
    return [1 for prompt in prompts if prompt != "Hi"]


def refusal(*arguments):
    with pytest.raises(MaskingError) as raised:
        run(*arguments)
    return str(raised.value)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("raises", "ZeroDivisionError"),
        ("gives_nan", "returned nan"),
        ("gives_too_few", "for 3 completions"),
    ],
)
def test_a_bad_reward_stops_every_rank_and_names_the_row(
    tiny_hub, tmp_path, two_ranks, name, words
):
    arguments = [*config(tiny_hub, tmp_path, "grpo"), f"{key_of('grpo')}.reward={__name__}:{name}"]
    for message in two_ranks.run(refusal, *arguments):
        assert "rows.jsonl, line 2" in message and words in message


def test_a_prompt_without_room_is_skipped_with_a_warning(tiny_hub, tmp_path):
    allowed = [f"{loader}.dataset.max_lost=0.5" for loader in ("train_loader", "eval_loader")]
    with pytest.warns(UserWarning, match=r"line 3 does: 26 \+ 6 tokens exceed max_seq_len 30"):
        result = run(*config(tiny_hub, tmp_path, "grpo"), "max_seq_len=30", *allowed)
    assert len(support.samples_in(result.batches[0])) == 2


@pytest.mark.parametrize(
    ("objective", "rows", "setting", "words"),
    [
        ("dpo", "kto", "seed=1", "line 1 has an answer with a label, but DPO needs"),
        ("grpo", "dpo", "seed=1", "set prompts_only: true"),
        ("dpo", "dpo", "algorithms=null", "preference_tuning: {objective: dpo}"),
        ("dpo", "dpo", "algorithms.loss_token_weighting.reduction=sequence_sum", "leave reduction"),
    ],
)
def test_rows_and_objectives_that_do_not_fit(tiny_hub, tmp_path, objective, rows, setting, words):
    with pytest.raises(MaskingError) as raised:
        train_yaml(*config(tiny_hub, tmp_path, objective, rows=ROWS[rows]), setting)
    assert words in str(raised.value)


def test_another_loader_is_refused(tiny_hub):
    with pytest.raises(MaskingError, match="through the loader masked_finetuning"):
        train_yaml(*example(tiny_hub, "quickstart", "algorithms.preference_tuning.objective=kto"))


@pytest.mark.parametrize(
    ("key", "wrong", "right"),
    [
        ("loss_token_weighting", "reducton", "reduction"),
        ("skip_masked_tokens", "share_prefix", "share_prefixes"),
        ("distillation", "divergance", "divergence"),
        ("preference_tuning", "betta", "beta"),
        ("policy_optimization", "max_tokens", "max_new_tokens"),
        ("token_count_monitor", "shift_label", "shift_labels"),
    ],
)
def test_a_misspelt_argument_gets_the_nearest_name(key, wrong, right):
    build = build_callback if key == "token_count_monitor" else build_algorithm
    with pytest.raises(TypeError) as raised:
        build(key, {wrong: 1})
    assert str(raised.value) == f"{key} has no argument {wrong!r}; did you mean {right!r}?"


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda: PreferenceTuning("kto", label_smoothing=0.1), "is for dpo, and not kto"),
        (lambda: PreferenceTuning("dpo", beta="0.1"), "beta is '0.1'"),
        (lambda: PreferenceTuning(), "missing a required argument: 'objective'"),
        (lambda: PolicyOptimization("grpo", len, samples_per_prompt=1), "whole number from 2"),
        (lambda: PolicyOptimization("ppo", "no_such:reward"), "cannot import the reward"),
        (lambda: PreferenceTuning("dpo").load_state_dict({"format_version": 3}), "upgrade"),
    ],
)
def test_a_bad_argument(build, words):
    with pytest.raises(MaskingError, match=words):
        build()


@pytest.mark.hub
@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("objective", ROWS)
def test_each_example_learns(tiny_hub, objective):
    _, logs, _ = train_yaml(
        str(ROOT / f"yamls/{objective}.yaml"), f"variables.data={tiny_hub}/data", records=False
    )
    if objective in ("dpo", "kto"):
        first, middle, last = logs["metrics/eval/preference/margin"]
        assert first == pytest.approx(0, abs=1e-4) and 0.1 < middle < last
    else:
        assert mean(logs["policy/reward"][-3:]) > 2 * mean(logs["policy/reward"][:3])
