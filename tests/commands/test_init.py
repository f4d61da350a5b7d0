"""What `init` takes and writes, beside llm-foundry and without it."""

import json
import shutil
from pathlib import Path
from unittest import mock

import datasets
import pytest
import yaml

from tests.data.support import write_jsonl
from tests.support.commands import CHATS, PAIRS, command, init
from tests.support.tiny import HAS_COMPOSER


def inspected(config):
    Path("train.yaml").write_text(config.stdout)
    return json.loads(command("inspect", "train.yaml", "--json", "--samples", 99).stdout)


def trained_text(report):
    spans = (span for sample in report["samples"] for span in sample)
    return [span["text"] for span in spans if span["kind"] == "trained"]


@pytest.mark.parametrize("name", ["notes.txt", "notes.md"])
def test_a_text_is_one_document(tiny_hub, name):
    Path(name).write_bytes("\ufeff# Café\r\n\r\nIt opens at nine.".encode())
    found = inspected(command("init", tiny_hub / "llama", name))
    assert trained_text(found) == [" Café\n\nIt opens at nine.<|im_end|>"]


def test_a_txt_file_of_json_lines_is_still_read_as_those(tiny_hub):
    assert "an answer to train on" in init(tiny_hub / "llama", CHATS, name="rows.txt").stderr
    assert "sample_by" not in Path("train.yaml").read_text()


def test_a_data_set_on_the_hub(tiny_hub):
    (folder := Path("copy")).mkdir()
    write_jsonl(folder / "train.jsonl", CHATS)
    find = datasets.load_dataset_builder
    with mock.patch.object(
        datasets, "load_dataset_builder", lambda name, **options: find({"a/sums": "copy"}[name])
    ):
        result = command("init", tiny_hub / "llama", "a/sums")
    assert yaml.safe_load(result.stdout)["train_loader"]["dataset"]["hf_name"] == "a/sums"
    assert "48 rows" in result.stderr


def test_a_mapping_for_one_file_among_several(tiny_hub):
    Path("faq.csv").write_text("Frage,Antwort\nWhen?,At nine.\n")
    files = [tiny_hub / "llama", write_jsonl(Path("chats.jsonl"), CHATS[:1]), "faq.csv"]
    assert "--set sources.chats.preprocessing_fn" in command("init", *files, status=2).stderr
    mapping = ["prompt=Frage", "response=Antwort"]
    settings = [f"--set=sources.faq.preprocessing_fn.{each}" for each in mapping]
    found = inspected(command("init", *files, *settings))
    assert sorted(trained_text(found)) == ["At nine.<|im_end|>", "It is 1.<|im_end|>"]
    assert (
        "did you mean 'faq'"
        in command("init", *files, "--set=sources.fag.repeat=2", status=2).stderr
    )


def test_rows_to_score_take_the_place_of_held_out_ones(tiny_hub):
    scored = write_jsonl(Path("scored.jsonl"), [{"prompt": "Long? " * 3, "response": "Yes."}])
    found = inspected(init(tiny_hub / "llama", CHATS, "--eval", scored))
    assert (found["rows"], found["eval_loaders"][0]["rows"]) == (48, 1)


def test_a_reward_gets_the_answers_of_the_rows(tiny_hub):
    Path("judging.py").write_text("def equal(completions, response): return [*map(len, response)]")
    rows = [{"prompt": f"{n} + 1?", "response": str(n + 1)} for n in range(8)]
    assert "GRPO of" in init(tiny_hub / "llama", rows, "--reward", "judging:equal").stderr
    assert "policy/reward/equal" in command("train", "train.yaml", "max_duration=1ba").stdout


@pytest.mark.parametrize(
    ("rows", "options", "words"),
    [
        ([{"prompt": "Is it?"}], [], "--reward module:function"),
        (CHATS, ["--reward", "nowhere:f"], "there is no module 'nowhere'"),
        (PAIRS, ["--teacher", "{hub}/teacher"], "a teacher needs answers"),
        (CHATS, ["--teacher", "{hub}/t5"], "only one of MODEL and its teacher"),
        (CHATS, ["--eval", "gone.jsonl"], "--eval names 'gone.jsonl'"),
    ],
)
def test_a_run_that_cannot_be_is_refused(tiny_hub, rows, options, words):
    arguments = [write_jsonl(Path("rows.jsonl"), rows), *(o.format(hub=tiny_hub) for o in options)]
    assert words in command("init", tiny_hub / "llama", *arguments, status=2).stderr


def test_a_model_that_needs_a_later_transformers_gets_one_line(tiny_hub):
    init(shutil.copytree(tiny_hub / "llama", "later"), CHATS)
    Path("later/config.json").write_text('{"model_type": "qwen9"}')
    cure = "pip install './core[train]'" if HAS_COMPOSER else "upgrade transformers"
    for arguments in [
        ["init", "later", "rows.jsonl"],
        *([name, "train.yaml"] for name in ("inspect", "check", "train")),
    ]:
        last = command(*arguments, status=2).stderr.splitlines()[-1]
        assert last.startswith("Error: ") and "'qwen9'" in last and cure in last


@pytest.mark.skipif(not HAS_COMPOSER, reason="there it trains")
def test_qlora_beside_llm_foundry_says_what_to_install(tiny_hub):
    init(tiny_hub / "llama", CHATS, "--lora")
    for arguments in [
        ["init", tiny_hub / "llama", "rows.jsonl", "--qlora"],
        ["train", "train.yaml", "model.load_in_4bit=true"],
    ]:
        assert "pip install './core[train]'" in command(*arguments, status=2).stderr
