"""`init` chooses by the data and the machine, and its config runs as it is."""

import shutil
from pathlib import Path

import pytest
import transformers

from composer_masking.audit.yamls.reading import read_config
from composer_masking.hosts.composer.foundry.validation import validate
from composer_masking.train import survey
from tests.data.support import chat, write_jsonl
from tests.hosts.composer.support.foundry import train_yaml
from tests.hosts.composer.test_cli import assert_bad_input
from tests.support.commands import CHATS, PAIRS, command, init

LABELLED = [{"prompt": f"{n}?", "response": "Yes.", "label": n % 4 > 0} for n in range(48)]


def written():
    return read_config(Path("train.yaml"), [])


@pytest.mark.parametrize(
    ("model", "rows", "algorithm"),
    [
        ("llama", [*CHATS, {"text": "Long. " * 40}], {"loss_token_weighting": {}}),
        (
            "t5",
            [{"prompt": f"{n}?", "response": "No"} for n in range(48)],
            {"loss_token_weighting": {}},
        ),
        ("llama", PAIRS, {"preference_tuning": {"objective": "dpo", "beta": 0.1}}),
        (
            "llama",
            LABELLED,
            {"preference_tuning": {"objective": "kto", "beta": 0.1, "undesirable_weight": 3.0}},
        ),
    ],
    ids=["chats_and_text", "t5", "pairs", "labelled"],
)
def test_the_layout_gives_the_objective_and_llmfoundry_runs_it(tiny_hub, model, rows, algorithm):
    said = init(tiny_hub / model, rows).stderr
    assert written()["algorithms"] == {
        **algorithm,
        "skip_masked_tokens": {"max_positions": "auto"},
        "gradient_clipping": {"clipping_type": "norm", "clipping_threshold": 1},
    }
    assert f"{len(rows)} rows" in said and "0 targets (0%) would be lost" in said
    trainer, logs, _ = train_yaml("train.yaml", "max_duration=1ba", records=False)
    score = "preference/loss" if "preference_tuning" in algorithm else "LanguageCrossEntropy"
    assert len(logs[f"metrics/eval/{score}"]) == 2
    assert f" {len(trainer.state.evaluators[0].dataloader.dataloader.dataset)} rows held" in said
    assert (Path("output") / written()["run_name"] / "model/config.json").exists()


@pytest.fixture
def long_model(tiny_hub):
    shutil.copytree(tiny_hub / "llama", "long")
    config = transformers.AutoConfig.from_pretrained("long", max_position_embeddings=10_000)
    config.save_pretrained("long")
    return "long"


@pytest.mark.parametrize(
    ("row", "length"),
    [
        (chat("q", "a" * 100), 128),
        ({"text": "t" * 9000}, 9024),
        (chat(*["q" * 300, "a" * 50] * 20), 7424),
        ({"text": "t" * 12_000}, 10_000),
    ],
    ids=["short", "a_long_text", "a_long_chat", "past_the_context"],
)
def test_rows_stay_whole_up_to_the_models_context(long_model, row, length):
    assert "0 targets (0%) would be lost" in init(long_model, [*CHATS, row]).stderr
    config = written()
    assert config["max_seq_len"] == length
    assert config["algorithms"]["skip_masked_tokens"] == {"max_positions": "auto"}


def test_what_would_be_lost_is_said(tiny_hub):
    said = init(tiny_hub / "llama", [chat("q", "a"), chat("q", "a" * 97)]).stderr
    assert "98 targets (98%) would be lost" in said and "training would be refused" in said
    assert "eval_loader" not in written()
    assert "set max_seq_len to 117" in command("train", "train.yaml", status=2).stderr


@pytest.mark.parametrize(
    ("machine", "precision", "shards"),
    [
        (survey.Machine(1, 2**34), "amp_fp16", False),
        (survey.Machine(4, 2**36, has_bfloat16=True), "amp_bf16", False),
        (survey.Machine(4, 2**18, has_bfloat16=True), "amp_bf16", True),
    ],
)
def test_the_choices_for_gpus(tiny_hub, monkeypatch, machine, precision, shards):
    monkeypatch.setattr(survey.Machine, "here", lambda: machine)
    init(tiny_hub / "llama", CHATS)
    config = validate(written(), "train")
    assert (config["precision"], "fsdp_config" in config) == (precision, shards)
    assert config["algorithms"]["skip_masked_tokens"] == {"max_positions": "auto"}
    assert config["global_train_batch_size"] == 8 * machine.gpus


def test_a_model_that_does_not_fit_is_told_of_lora(tiny_hub, monkeypatch):
    monkeypatch.setattr(survey.Machine, "here", lambda: survey.Machine(0, 1000))
    assert "use a smaller model or --lora" in init(tiny_hub / "llama", CHATS).stderr


@pytest.mark.parametrize(
    "name",
    ["my: rows #1 [a].jsonl", "a\nseed: 1 \x1b[2J.jsonl", "${seed} [1].jsonl", "漢 '\"\\.jsonl"],
)
def test_a_files_name_stays_text(tiny_hub, name):
    said = init(tiny_hub / "llama", CHATS, name=name)
    assert "\x1b" not in said.output and said.stdout.isascii() and "seed" not in written()
    _, logs, _ = train_yaml("train.yaml", "max_duration=1ba", records=False)
    assert len(logs["loss/train/total"]) == 1


def test_several_files_become_sources(tiny_hub):
    Path("b").mkdir()
    names = ["no.jsonl", "b/no.jsonl", "1e3.jsonl"]
    paths = [write_jsonl(Path(name), CHATS) for name in names]
    Path("train.yaml").write_text(command("init", tiny_hub / "llama", *paths).stdout)
    sources = written()["train_loader"]["dataset"]["sources"]
    assert sources == dict(
        zip(["no", "no.2", "1e3"], (str(p.absolute()) for p in paths), strict=True)
    )


def test_an_unknown_layout_can_be_mapped_without_an_edit(tiny_hub):
    rows = [{"question": f"{n}?", "answer": "Yes."} for n in range(8)]
    path = write_jsonl(Path("rows.jsonl"), rows)
    refusal = command("init", tiny_hub / "llama", path, status=2)
    assert 'response: "answer"' in refusal.stderr and "--set preprocessing_fn." in refusal.stderr
    mapping = ["preprocessing_fn.prompt=question", "preprocessing_fn.response=answer"]
    assert "40 targets" in init(tiny_hub / "llama", rows, *(f"--set={m}" for m in mapping)).stderr
    assert "Nothing was found" in command("inspect", "train.yaml").stdout


def test_a_large_file_is_sampled(tiny_hub, monkeypatch):
    monkeypatch.setattr(survey, "SAMPLED_ROWS", 24)
    assert "48 rows, each with an answer to train on. A sample of 50.0%" in (
        init(tiny_hub / "llama", CHATS).stderr
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["llama", "chat.jsonl"], "did you mean 'chats.jsonl'?"),
        (["./lama", "chats.jsonl"], "did you mean 'llama'?"),
        (["llama", "."], "is not a file"),
        (["llama", "chats.jsonl", "./chats.jsonl"], "is named twice"),
        (["llama", "chats.jsonl", "pairs.jsonl"], "one loader trains one objective"),
        (["llama", "prompts.jsonl"], "by giving --reward module:function"),
        (["llama", "empty.jsonl"], "is empty"),
        (["llama", "chats.jsonl", "--set", "val_set_size=0.1"], "'validation_fraction'?"),
        (["t5", "chats.jsonl", "--lora"], "leave --lora out"),
        (["bert", "chats.jsonl"], "give a causal or a seq2seq language model"),
    ],
)
def test_bad_input_prints_no_config(tiny_hub, arguments, message):
    for name in ("llama", "t5"):
        Path(name).symlink_to(tiny_hub / name)
    shutil.copytree("llama", "bert")
    transformers.BertConfig().save_pretrained("bert")
    files = {"chats": CHATS, "pairs": PAIRS, "prompts": [{"prompt": "a"}], "empty": []}
    for name, rows in files.items():
        write_jsonl(Path(f"{name}.jsonl"), rows)
    assert_bad_input(command("init", *arguments, status=2), message)
