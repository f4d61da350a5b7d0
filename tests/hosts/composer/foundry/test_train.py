"""`train` leads to a model that plain Transformers loads, through any interruption."""

import json
import math
import os
import pty
import re
import signal
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers
from filelock import FileLock

from composer_masking.commands import train
from tests.data.support import Loaded, write_jsonl
from tests.hosts.composer.foundry.support import ctrl_c_in
from tests.hosts.composer.test_cli import assert_bad_input
from tests.support.commands import (
    CHATS,
    PAIRS,
    assert_same_weights,
    command,
    example,
    held_out_losses,
    init,
    weights_in,
)
from tests.support.marks import quick_only


def loss_of(model, folder, **dataset):
    """The held-out loss, by plain Transformers and the saved tokenizer."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    dataset |= {"data_files": "rows.jsonl", "validation_fraction": 0.1, "holdout": True}
    batch = Loaded(tokenizer, **dataset).batch
    inputs = {key: batch[key] for key in ("input_ids", "attention_mask", "labels")}
    return model.eval()(**inputs).loss.item()


def test_from_chats_to_a_merged_model_and_on_to_dpo(tiny_hub):
    init(tiny_hub / "llama", CHATS, "--lora")
    result = command("train", "train.yaml", "optimizer.lr=0.01")
    before, after = held_out_losses(result)
    folder = Path("output/rows-lora")
    assert f"The merged model is in {folder / 'model'}" in result.stdout
    assert (
        len(result.output.splitlines()) < 35 < len((folder / "train.log").read_text().split("\n"))
    )
    assert re.search(r"Step 1, loss [\d.]+, [\d,]+ targets/s, 0:00:\d\d left", result.stderr)
    assert (folder / "losses.png").read_bytes().startswith(b"\x89PNG")

    merged = transformers.AutoModelForCausalLM.from_pretrained(folder / "model")
    assert weights_in(tiny_hub / "llama").keys() == merged.state_dict().keys()
    assert merged.config.use_cache and merged.generation_config.use_cache
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(folder / "adapter")
    for model in (merged, adapted):
        assert loss_of(model, folder / "model") == pytest.approx(after, abs=6e-4)
    assert after < before - 0.1

    init(folder / "model", PAIRS, name="pairs.jsonl")
    result = command("train", "train.yaml", "max_duration=2ba")
    assert held_out_losses(result)[0] == round(math.log(2), 3)
    assert re.search(r"loss/train/total +0.693", result.stdout)


def test_the_held_out_loss_of_t5_is_its_own(tiny_hub):
    init(tiny_hub / "t5", [{"prompt": f"{n}?", "response": "No" * (n % 3 + 1)} for n in range(48)])
    _, after = held_out_losses(command("train", "train.yaml", "max_duration=2ba"))
    folder = "output/rows-sft/model"
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)
    assert loss_of(model, folder, decoder_only_format=False) == pytest.approx(after, abs=6e-4)


@pytest.mark.parametrize(
    ("rows", "options", "step"),
    [
        pytest.param(CHATS, ["--lora"], 4, id="lora"),
        pytest.param(CHATS, [], 6, id="end_of_an_epoch", marks=pytest.mark.slow),
        pytest.param(PAIRS, [], 3, id="dpo", marks=pytest.mark.slow),
    ],
)
def test_ctrl_c_leaves_a_run_that_resumes_to_the_same_end(tiny_hub, rows, options, step):
    init(tiny_hub / "llama", rows, *options)
    run = ["train", "train.yaml", "max_duration=2ep"]
    unbroken = command(*run, "run_name=a")
    stopped = command(*run, "run_name=b", ctrl_c_in(step), status=130)
    assert f"{step} steps, " in stopped.stdout and "Run the same command again" in stopped.stderr
    resumed = command(*run, "run_name=b")
    assert f"Resuming after step {step}." in resumed.stderr
    assert resumed.stdout == unbroken.stdout.replace("output/a", "output/b")
    assert_same_weights("output/a/model", "output/b/model")
    again = command(*run, "run_name=b")
    assert "This run has ended" in again.stderr and again.stdout == resumed.stdout


def test_a_config_without_checkpoints_resumes_too_and_overwrites_nothing(tiny_hub):
    run = ["train", *example(tiny_hub, "quickstart", "max_duration=3ba")]
    command(*run, ctrl_c_in(2), status=130)
    assert "output/quickstart-2/model" in command(*run, "optimizer.lr=0.1").stdout
    assert "Resuming after step 2" in command(*run).stderr
    assert "output/quickstart-3/model" in command(*run).stdout
    assert_same_weights("output/quickstart/model", "output/quickstart-3/model")
    assert not list(Path("output").glob("*/checkpoints"))


def test_another_runs_checkpoint_is_not_resumed(tiny_hub):
    init(tiny_hub / "llama", CHATS)
    run = ["train", "train.yaml", "max_duration=1ba"]
    command(*run)
    assert_bad_input(command(*run, "optimizer.lr=0.1", status=2), "another optimizer.lr")
    assert_bad_input(command(*run, "--best", status=2), "another choice of --best")
    with FileLock("output/rows-sft/.lock"):
        assert_bad_input(command(*run, status=2), "another run is using")
    assert_bad_input(command(*run, "save_folder=elsewhere", status=2), "would replace")
    Path("output/rows-sft/checkpoints/ep0-ba2-rank0.pt").write_text("A part of a checkpoint.")
    assert "2 steps" in command(*run, "max_duration=2ba").stdout
    write_jsonl(Path("rows.jsonl"), CHATS[1:])
    assert_bad_input(command(*run, status=2), "another version of")


def test_a_save_folder_alone_gets_the_model_too(tiny_hub):
    run = [
        "train",
        *example(tiny_hub, "quickstart", "max_duration=1ba", "save_folder=s/{run_name}"),
    ]
    assert "The model is in s/quickstart/model" in command(*run).stdout


def test_nothing_is_removed_from_a_folder_that_the_config_names(tiny_hub):
    Path("mine/checkpoints").mkdir(parents=True)
    Path("mine/checkpoints/earlier.pt").write_text("Another run's.")
    export = "callbacks.model_export.folder=mine"
    command("train", *example(tiny_hub, "quickstart", "max_duration=1ba", export))
    assert Path("mine/checkpoints/earlier.pt").exists()


def test_a_second_ctrl_c_stops_at_once(tiny_hub):
    init(tiny_hub / "llama", CHATS)
    result = command(
        "train", "train.yaml", ctrl_c_in(2), "callbacks.test_ctrl_c.times=2", status=130
    )
    assert not result.stdout and not list(Path("output").glob("**/*.pt"))


def test_the_best_model_is_kept_across_a_resume(tiny_hub):
    # What it is trained to say is never the held-out answer, so it first gains and then loses.
    init(tiny_hub / "llama", [{"prompt": "q", "response": "aaab"}] * 8)
    write_jsonl(Path("held.jsonl"), [{"prompt": "q", "response": "aaac"}])
    loader = "{name: masked_finetuning, dataset: {data_files: held.jsonl, max_seq_len: 64}}"
    run = ["train", "train.yaml", f"eval_loader={loader}", "eval_interval=1ba", "--best"]
    run += ["optimizer.lr=0.05", "scheduler.alpha_f=1", "max_duration=20ba"]
    command(*run, ctrl_c_in(18), status=130)
    before, best, last = held_out_losses(result := command(*run))
    step = json.loads(Path("output/rows-sft/export.json").read_text())["step"]
    assert f"of step {step}, the best on held-out rows" in result.stdout and step < 18
    log = Path("output/rows-sft/train.log").read_text()
    logged = map(float, re.findall(r"metrics/eval/LanguageCrossEntropy: ([\d.]+)", log))
    assert best == pytest.approx(min(logged), abs=6e-4) and best < min(before, last)
    model = transformers.AutoModelForCausalLM.from_pretrained("output/rows-sft/model")
    batch = Loaded(
        transformers.AutoTokenizer.from_pretrained(tiny_hub / "llama"), data_files="held.jsonl"
    ).batch
    loss = model(input_ids=batch["input_ids"], labels=batch["labels"]).loss
    assert loss.item() == pytest.approx(best, abs=6e-4)


def test_validation_fraction_alone_brings_its_evaluation(tiny_hub):
    override = "train_loader.dataset.validation_fraction=0.2"
    result = command("train", *example(tiny_hub, "chat", "max_duration=1ba", override))
    assert len(held_out_losses(result)) == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--best"], "the best model is chosen by held-out rows"),
        (["--world-size", 3], "does not divide over 3 ranks"),
        (["callbacks.model_export.folder=s3://a/b"], "give a path on this machine"),
    ],
)
def test_a_run_that_cannot_start(tiny_hub, arguments, message):
    assert_bad_input(command("train", *example(tiny_hub, "chat"), *arguments, status=2), message)


def test_under_a_launcher_it_refuses(tiny_hub, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert_bad_input(command("train", *example(tiny_hub, "chat"), status=2), "its own ranks")


def test_an_error_in_the_run_is_short_and_its_traceback_is_in_the_log(tiny_hub):
    result = command("train", *example(tiny_hub, "chat", "optimizer.betas=[2, 2]"), status=2)
    assert_bad_input(result, "the traceback is in output/chat")
    assert "Traceback" in next(Path("output").glob("*/train.log")).read_text()


@pytest.mark.parametrize(("gpus", "batch_size", "ranks"), [(0, 8, 1), (4, 8, 4), (3, 8, 2)])
def test_all_gpus_that_divide_the_batch_are_used(monkeypatch, gpus, batch_size, ranks):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    assert train._choose_world_size(None, batch_size) == ranks


EXAMPLES = (
    "packed_chat mixture t5 distillation dpo kto ppo grpo own_loss two_rewards mpt_pretrain".split()
)


@pytest.mark.parametrize("name", quick_only(EXAMPLES, ["two_rewards"]))
def test_each_example_gives_a_model(tiny_hub, name):
    more = ["max_seq_len=640"] * (name == "packed_chat")
    result = command("train", *example(tiny_hub, name, "max_duration=1ba", *more))
    (folder,) = Path("output").glob("*/model")
    auto = transformers.AutoModelForSeq2SeqLM if name == "t5" else transformers.AutoModelForCausalLM
    _, found = auto.from_pretrained(folder, trust_remote_code=True, output_loading_info=True)
    assert not any(found.values()) and "1 step, " in result.stdout


TRAIN = [sys.executable, "-m", "composer_masking", "train", "train.yaml"]


@pytest.mark.slow
@pytest.mark.parametrize("whole_group", [True, False], ids=["as_a_terminal", "parent_alone"])
def test_ctrl_c_on_two_ranks(tiny_hub, whole_group):
    init(tiny_hub / "llama", CHATS, "--lora")
    run = [*TRAIN, "--world-size", "2", "max_duration=60ba"]
    with subprocess.Popen(run, stderr=subprocess.PIPE, text=True, process_group=0) as process:
        next(line for line in process.stderr if line.startswith("Step"))
        (os.killpg if whole_group else os.kill)(process.pid, signal.SIGINT)
        assert "Run the same command again" in process.stderr.read()
    assert process.returncode == 130
    resumed, unbroken = (
        subprocess.run([*run, *more], capture_output=True, text=True, check=True)
        for more in ([], ["run_name=whole"])
    )
    assert "Resuming" in resumed.stderr and len((resumed.stdout + resumed.stderr).split("\n")) < 35
    assert resumed.stdout == unbroken.stdout.replace("whole", "rows-lora")
    assert_same_weights("output/rows-lora/model", "output/whole/model")


@pytest.mark.slow
def test_a_terminal_gets_the_bar_and_none_of_the_log(tiny_hub):
    init(tiny_hub / "llama", CHATS)
    ours, theirs = pty.openpty()
    environment, shown = {**os.environ, "TERM": "xterm", "COLUMNS": "100"}, b""
    with subprocess.Popen(TRAIN, stdout=theirs, stderr=theirs, env=environment) as process:
        os.close(theirs)
        with os.fdopen(ours, "rb", 0) as terminal, pytest.raises(OSError):
            while True:
                shown += terminal.read(4096)
    assert process.returncode == 0 and shown.count(b"\n") < 25
    assert re.search("targets/s, 0:00:00 left .*━.*100%", shown.decode())
