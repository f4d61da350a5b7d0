"""`init`, `inspect`, `check` and `train` without llm-foundry."""

import json
import re
from pathlib import Path
from unittest import mock

import peft
import pytest
import torch
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from composer_masking.attention.cache import KeyCache
from composer_masking.engine.parity import ParityCheck
from composer_masking.engine.router import RouterLoss
from composer_masking.hosts.transformers.training import checkpoints
from tests.data.support import write_jsonl
from tests.hosts.transformers.training.support import (
    REWARD,
    assert_same_export,
    in_step,
    kill,
    loaded,
    saved,
    stored,
)
from tests.support.commands import (
    CHATS,
    PAIRS,
    command,
    example,
    held_out_losses,
    init,
    logs_of,
    report,
)
from tests.support.marks import quick_only

PROMPTS = [{"prompt": f"{n} + 1?", "answer": n + 1} for n in range(24)]
SHORT_ANSWERS = "algorithms.policy_optimization.max_new_tokens=4"
OUR_LOADER = "train_loader.name=masked_finetuning"


def test_a_multimodal_hybrid_through_qlora_dpo_and_grpo():
    init(saved("qwen3_5"), CHATS, "--qlora", name="chats.jsonl")
    assert "Nothing was found" in command("inspect", "train.yaml").stdout
    result = command("train", "train.yaml", "optimizer.lr=1e-2")
    before, after = held_out_losses(result)
    assert after < before and "is off" not in result.output

    tuned, base = loaded("output/chats-qlora/model"), loaded("base")
    assert (
        type(tuned).__name__ == "Qwen3_5ForConditionalGeneration" and tuned.dtype == torch.float32
    )
    assert all(map(torch.equal, tuned.model.visual.parameters(), base.model.visual.parameters()))
    assert Path("output/chats-qlora/model/preprocessor_config.json").exists()
    adapted = peft.PeftModel.from_pretrained(base, "output/chats-qlora/adapter")
    tokens = torch.arange(2, 12)[None]
    torch.testing.assert_close(adapted(tokens).logits, tuned(tokens).logits, atol=1e-4, rtol=1e-4)

    init("output/chats-qlora", PAIRS, "--qlora", name="pairs.jsonl")
    assert re.search(
        r"loss/train/total +0.693", command("train", "train.yaml", "max_duration=2ba").stdout
    )
    Path("rewards.py").write_text(REWARD)
    init("output/pairs-dpo-qlora", PROMPTS, "--lora", "--reward", "rewards:length")
    summary = command("train", "train.yaml", "max_duration=2ba", SHORT_ANSWERS).stdout
    for name in ("reward", "kl", "entropy", "completion_length", "truncated_fraction"):
        assert f"policy/{name} " in summary
    assert Path("output/rows-grpo-lora/completions.jsonl").exists()
    assert (
        json.loads(Path("output/rows-grpo-lora/export.json").read_text())["trainer"]
        == "transformers"
    )


TYPES = "gemma4 smollm3 gpt_oss gemma3 mistral3 qwen3_5_moe qwen3_vl lfm2 nemotron_h llama4".split()


@pytest.mark.parametrize("options", [[], ["--lora"]], ids=["whole", "lora"])
@pytest.mark.parametrize("model_type", quick_only(TYPES, ["gemma4", "gpt_oss"]))
def test_todays_models_train_and_resume_bit_for_bit(model_type, options):
    init(saved(model_type), CHATS[:24], *options)
    short = ["train.yaml", "max_duration=3ba", "eval_interval=1dur"]
    command("train", *short, "run_name=whole")
    with in_step(2):
        command("train", *short, "run_name=stopped", status=130)
    assert "Resuming after step 2" in command("train", *short, "run_name=stopped").stderr
    assert_same_export("whole", "stopped")
    assert stored("base").keys() == stored("output/whole/model").keys()


@pytest.mark.parametrize("name", ["mixture", "kto", "ppo"])
def test_a_killed_run_ends_as_an_unbroken_one(tiny_hub, name):
    settings = ["max_duration=5ba", "save_interval=2ba", "eval_interval=1dur", "eval_first=false"]
    settings += ["save_folder=output/{run_name}/checkpoints", "eval_subset_num_batches=1"]
    settings += ["callbacks.model_export.folder=output/${run_name}"]
    settings += ["model.config_overrides.attention_dropout=0.1", "save_num_checkpoints_to_keep=1"]
    config = example(tiny_hub, name, *settings)
    whole = logs_of(*config, "run_name=whole")
    with in_step(4, kill):
        command("train", *config, "run_name=killed", status=2)
    Path("output/killed/checkpoints/checkpoint-4").mkdir()  # As if it had just begun to save.
    rest = logs_of(*config, "run_name=killed")
    assert rest["loss/train/total"] == whole["loss/train/total"][2:]
    assert rest["tokens/cumulative/total"] == whole["tokens/cumulative/total"][2:]
    assert_same_export("whole", "killed")
    assert [path.name for path in Path("output/killed").glob("*/checkpoint-*")] == ["checkpoint-5"]
    again = command("train", *config, "run_name=killed")
    assert "This run has ended" in again.stderr and "5 steps" in again.stdout
    assert_same_export("whole", "killed")


def test_a_resume_in_a_later_epoch_has_that_epochs_order(tiny_hub):
    init(tiny_hub / "llama", CHATS[:16])
    whole = logs_of("train.yaml", "run_name=whole")["loss/train/total"]
    for stop in (2, 1):  # At an epoch's end, and then in the middle of the next.
        with in_step(stop):
            command("train", "train.yaml", "run_name=stopped", status=130)
    assert logs_of("train.yaml", "run_name=stopped")["loss/train/total"] == whole[3:]


def test_a_run_that_diverges_goes_on_from_its_last_good_checkpoint(tiny_hub):
    init(tiny_hub / "llama", CHATS)

    def ruin(stepper):
        stepper.engine.model.lm_head.weight.data.fill_(torch.nan)

    short = ["train.yaml", "max_duration=6ba", "save_interval=2ba"]
    with in_step(5, ruin):
        error = command("train", *short, status=2).stderr
    assert "step 5 has NaN or infinity" in error and "optimizer.lr=2.0e-06" in error
    assert not Path("output/rows-sft/model").exists()
    logs = logs_of(*short, "optimizer.lr=2e-6")
    assert len(logs["lr"]) == 4 and max(logs["lr"]) <= 2e-6


def test_a_resume_is_of_the_same_run_and_loads_whole(tiny_hub):
    init(tiny_hub / "llama", CHATS)
    with in_step(1):
        command("train", "train.yaml", status=130)
    assert (
        "another optimizer.lr" in command("train", "train.yaml", "optimizer.lr=1", status=2).stderr
    )
    with mock.patch("transformers.Trainer._load_from_checkpoint"):
        assert "not been loaded as they were" in command("train", "train.yaml", status=2).stderr
    record = Path("output/rows-sft/checkpoints/run.json")
    record.write_text(record.read_text().replace("transformers", "composer"))
    assert "another trainer, composer" in command("train", "train.yaml", status=2).stderr


def test_no_checkpoint_of_another_run_is_replaced(tiny_hub):
    init(tiny_hub / "llama", CHATS)
    (theirs := Path("output/rows-sft/checkpoints/checkpoint-5")).mkdir(parents=True)
    (theirs / "model.safetensors").write_text("theirs")
    assert "is not from this command" in command("train", "train.yaml", status=2).stderr
    assert (theirs / "model.safetensors").read_text() == "theirs"


def test_a_checkpoint_of_a_later_release_is_refused(tmp_path):
    torch.save({"format_version": 2}, tmp_path / checkpoints.OUR_STATE)
    with pytest.raises(ValueError, match="upgrade composer-masking"):
        checkpoints.Checkpoints(tmp_path, 1).read(tmp_path)


def test_the_best_model_and_tensorboard(tiny_hub):
    init(tiny_hub / "llama", CHATS)
    settings = ["max_duration=4ba", "optimizer.lr=0.3", "loggers.tensorboard.log_dir=logs"]
    scores = logs_of("train.yaml", "--best", *settings)["metrics/eval/LanguageCrossEntropy"]
    kept = json.loads(Path("output/rows-sft/export.json").read_text())
    assert kept["score"] == min(scores[1:]) == scores[kept["step"]]
    logged = EventAccumulator("logs/rows-sft").Reload()
    assert [each.step for each in logged.Scalars("loss/train/total")] == [1, 2, 3, 4]
    assert {"gradient_norm", "lr", "tokens/step/total"} <= {*logged.Tags()["scalars"]}


def test_distillation_with_rows_to_score(tiny_hub):
    held_out = write_jsonl(Path("held out.jsonl"), CHATS[40:])
    init(tiny_hub / "llama", CHATS[:16], "--teacher", tiny_hub / "teacher", "--eval", held_out)
    summary = command("train", "train.yaml").stdout
    assert "6 steps" in summary and "loss/train/distillation" in summary
    assert "Held-out loss" in summary and Path("output/rows-distilled/losses.png").exists()


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("tp_config.strategy=ffn", "tp_config needs llm-foundry"),
        ("load_path=.", "give the exported model as"),
        ("train_loader.name=finetuning", "use the loader masked_finetuning"),
        ("callbacks.speed_monitor={}", "callbacks.speed_monitor needs llm-foundry"),
        ("optimizer.name=clip_lion", "optimizer 'clip_lion' needs llm-foundry"),
        ("scheduler.t_max=9ba", "scheduler.t_max needs llm-foundry"),
        ("model.load_in_8bit=true", "model.load_in_8bit needs llm-foundry"),
        ("model.load_in_4bit=true", "add a peft_config"),
        ("fsdp_config.cpu_offload=true", "fsdp_config.cpu_offload needs llm-foundry"),
        ("max_duration=9000tok", "max_duration is '9000tok'"),
        ("algorithms.gradient_clipping.clipping_type=value", "clipping_type is 'value'"),
        ("loggers.wandb.projekt=a", "did you mean 'project'"),
        ("max_grad_norm=1", "algorithms.gradient_clipping.clipping_threshold"),
        ("gradient_checkpointing=true", "algorithms.skip_masked_tokens.max_positions"),
        ("optimizer={name: decoupled_adamw, weight_decay: 0.1}", "does not scale it"),
    ],
)
def test_what_it_cannot_run_is_refused_by_name(tiny_hub, override, words):
    config = example(
        tiny_hub,
        "quickstart",
        OUR_LOADER,
        "algorithms.gradient_clipping={clipping_type: norm, clipping_threshold: 1}",
    )
    assert words in command("train", *config, override, status=2).stderr


@pytest.mark.parametrize("name", ["mixture", "distillation", "t5", "dpo", "kto", "ppo", "grpo"])
def test_check_passes_each_objective(tiny_hub, name):
    found = report("check", tiny_hub, name, OUR_LOADER, "--steps", 1, "--rows", 3)
    assert found["passed"] and len(found["comparisons"]) > 1
    assert ("kept keys" in found["ran"]) == (name != "t5")


def halved(owner, name):
    own = getattr(owner, name)
    return mock.patch.object(owner, name, lambda *args: own(*args) / 2)


@pytest.mark.parametrize(
    ("model_type", "owner", "name"),
    [
        ("qwen3_5", KeyCache, "state"),
        ("nemotron_h", KeyCache, "state"),
        ("qwen3_5_moe", RouterLoss, "_over_ranks"),
    ],
)
def test_check_fails_on_a_fault_in_a_carried_state_or_in_the_routers_counts(
    model_type, owner, name
):
    init(saved(model_type), CHATS)
    check = ["check", "train.yaml", "--steps", 1, "--rows", 3]
    assert "PASS" in command(*check).stdout
    with (
        halved(owner, name),
        mock.patch.object(ParityCheck, "failure", return_value=None),
        mock.patch.object(KeyCache, "failure", return_value=None),
    ):
        assert "FAIL: " in command(*check, status=1).stdout


@pytest.mark.parametrize("model_type", quick_only(TYPES, ["qwen3_5_moe"]))
def test_check_shrinks_a_model_of_full_size(model_type):
    init(saved(model_type), CHATS)
    config = type(loaded("base").config)()
    config.save_pretrained("base")
    assert "PASS" in command("check", "train.yaml", "--shrink", "--steps", 1, "--rows", 3).stdout


def test_inspect_shows_a_row(tiny_hub):
    init(tiny_hub / "llama", CHATS)
    assert "It is 2." in command("inspect", "train.yaml", "--row", "rows.jsonl:2").stdout
    assert yaml.safe_load(Path("train.yaml").read_text())["optimizer"]["name"] == "adamw"
