"""The example YAMLs through llm-foundry's own train function and command."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import transformers
from torch.distributed.elastic.utils.distributed import get_free_port

from tests.data.support import write_jsonl
from tests.hosts.composer.support.foundry import train_yaml
from tests.hosts.composer.support.objectives import distillation_reference
from tests.support import reference
from tests.support.commands import example
from tests.support.reference import relative_error
from tests.support.runs import TOLERANCE

FROZEN = ["optimizer.lr=0.0", "max_duration=1ba"]
LORA = ["model.peft_config={peft_type: lora, task_type: CAUSAL_LM, target_modules: [q_proj]}"]


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("quickstart", []),
        ("quickstart", LORA),
        (
            "quickstart",
            ["tokenizer.kwargs.padding_side=left", "train_loader.dataset.target_prompts=all"],
        ),
        ("packed_chat", ["max_seq_len=640"]),
        ("t5", []),
        ("mpt_pretrain", []),
    ],
    ids=["quickstart", "lora", "left_padded", "packed_chat", "t5", "mpt_pretrain"],
)
def test_each_example_is_exact(tiny_hub, name, overrides):
    trainer, logs, recorder = train_yaml(*example(tiny_hub, name, *FROZEN, *overrides))
    kind, batch = "seq2seq" if name == "t5" else "causal", recorder.batches[0]
    rule = {"mask_document_boundaries": name == "mpt_pretrain"}
    trainer.state.model.labels = None
    expected = reference.language_model_reference(trainer.state.model, batch, kind, **rule)
    assert relative_error(recorder.gradients[0], expected.gradient) <= TOLERANCE
    for key in ("loss/train/total", "metrics/train/LanguageCrossEntropy"):
        assert logs[key][0] == pytest.approx(expected.losses["total"], rel=TOLERANCE)
    num_targets = len(reference.list_targets(batch, kind, **rule))
    assert logs["tokens/step/loss_generating"] == [num_targets]
    assert logs["tokens/step/head_positions"][0] <= 1.05 * num_targets


def test_the_teacher_is_built_from_the_yaml(tiny_hub):
    trainer, logs, recorder = train_yaml(*example(tiny_hub, "distillation", *FROZEN))
    teacher = transformers.AutoModelForCausalLM.from_pretrained(tiny_hub / "teacher")
    batch = {key: recorder.batches[0][key] for key in ("input_ids", "attention_mask", "labels")}
    expected = distillation_reference(trainer.state.model, teacher, batch, temperature=2, alpha=0.5)
    assert relative_error(recorder.gradients[0], expected.gradient) <= TOLERANCE
    for name, value in expected.losses.items():
        assert logs[f"loss/train/{name}"] == [pytest.approx(value, rel=TOLERANCE)]


def test_a_causal_run_is_unchanged(tiny_hub):
    arguments = example(tiny_hub, "quickstart", "max_duration=3ba")
    _, stock, stock_recorder = train_yaml(*arguments, "algorithms=null")
    _, ours, recorder = train_yaml(*arguments)
    assert relative_error(recorder.gradients[-1], stock_recorder.gradients[-1]) <= TOLERANCE
    for key in stock:
        if key.startswith(("loss/", "metrics/", "time/")):
            assert ours[key] == pytest.approx(stock[key], rel=TOLERANCE), key


def test_stock_callbacks_work_beside_the_library(tiny_hub, tmp_path):
    callbacks = [
        "callbacks.kill_loss_spike={}",
        "callbacks.nan_monitor={}",
        "callbacks.fdiff_metrics={diff_train_metrics: true}",
        "callbacks.speed_monitor={window_size: 1}",
        "callbacks.hf_checkpointer={save_interval: 3ba, precision: float32}",
        f"callbacks.hf_checkpointer.save_folder={tmp_path}",
    ]
    trainer, logs, _ = train_yaml(
        *example(tiny_hub, "distillation", "max_duration=3ba", *callbacks)
    )
    losses = logs["loss/train/total"]
    assert logs["loss/train/total_fdiff"][-1] == pytest.approx(losses[2] - losses[1], abs=1e-6)
    assert logs["throughput/samples_per_sec"]
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "huggingface/ba3")
    trained = trainer.state.model.model.state_dict()
    assert exported.state_dict().keys() == trained.keys()
    assert all(value.equal(trained[key]) for key, value in exported.state_dict().items())


def test_curriculum_learning_swaps_the_loader(tiny_hub, tmp_path):
    from streaming import MDSWriter

    with MDSWriter(out=str(tmp_path / "second"), columns={"text": "str"}) as writer:
        for _ in range(64):
            writer.write({"text": "ten bytes."})
    schedule = f"[{{duration: 200tok, dataset: {{local: {tmp_path / 'second'}}}}}]"
    curriculum = f"callbacks.curriculum_learning={{duration: 100tok, schedule: {schedule}}}"
    overrides = [
        "optimizer.lr=0.0",
        "max_duration=300tok",
        "scheduler.t_warmup=0tok",
        "max_seq_len=16",
    ]
    trainer, logs, recorder = train_yaml(*example(tiny_hub, "mpt_pretrain", *overrides, curriculum))
    assert logs["tokens/step/total"] == [128, 80, 80, 80]
    expected = reference.language_model_reference(trainer.state.model, recorder.batches[-1])
    assert relative_error(recorder.gradients[-1], expected.gradient) <= TOLERANCE


def logged_tokens(*arguments):
    _, logs, recorder = train_yaml(*arguments)
    return logs["tokens/step/total"], int(recorder.batches[0]["attention_mask"].sum())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["quickstart", "mpt_pretrain"])
def test_the_loaders_replication_counts_once(tiny_hub, two_ranks, name):
    arguments = example(tiny_hub, name, *FROZEN, "train_loader.dataset.replication=2")
    for logged, on_this_rank in two_ranks.run(logged_tokens, *arguments):
        assert logged == [on_this_rank]


@pytest.mark.slow
def test_the_command_needs_no_import_on_two_ranks(tiny_hub, tmp_path):
    rows = [{"prompt": "p" * (1 + row), "response": "r" * (1 + 3 * row)} for row in range(8)]
    data = write_jsonl(tmp_path / "my data.jsonl", rows)
    programs = Path(sys.executable).parent
    launch = [programs / "composer", "-n", "2", "--master_addr", "127.0.0.1"]
    launch += ["--master_port", str(get_free_port()), "-c", programs / "llmfoundry", "train"]
    arguments = example(tiny_hub, "quickstart", f"variables.data={data}", "max_duration=1ba")
    arguments += ["log_to_console=true"]
    done = subprocess.run(
        [*launch, *arguments], cwd=tmp_path, capture_output=True, text=True, timeout=240
    )
    assert done.returncode == 0, done.stderr
    logged = dict(re.findall(r"Train tokens/step/(\w+): (\d+)", done.stdout + done.stderr))
    answers = sum(len(row["response"]) + 1 for row in rows)
    assert int(logged["loss_generating"]) == answers
    assert int(logged["total"]) == answers + sum(len(row["prompt"]) for row in rows)
