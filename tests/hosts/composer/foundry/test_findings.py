"""What `inspect` finds by comparing a row's text with its tokens, and that each cure works."""

import json

import numpy
import pytest
import tokenizers
import transformers
import yaml
from streaming import MDSWriter

from composer_masking.audit.inspect.findings import KINDS
from composer_masking.audit.inspect.scanning import _OUR_NOTES
from composer_masking.data.notes import ABOUT_COLUMNS, WARNINGS
from tests.data.support import write_jsonl
from tests.hosts.composer.support.foundry import train_yaml
from tests.support.commands import ROOT, example, report, run
from tests.support.marks import quick_only
from tests.support.templates import CHAT_TEMPLATE, chat_tokenizer

OURS = "train_loader.name=masked_finetuning"
PLAIN = {"prompt": "Sky?", "response": "Blue"}


def chat(*texts):
    roles = ["user", "assistant"] * len(texts)
    return {"messages": [{"role": r, "content": t} for r, t in zip(roles, texts, strict=False)]}


def counts(found):
    return {each["kind"]: each["count"] for each in found["findings"]}


@pytest.fixture
def inspect(tiny_hub, tmp_path):
    def inspect_rows(rows, *arguments, through=report, **options):
        data = write_jsonl(tmp_path / "rows.jsonl", rows)
        settings = [f"variables.data={data}", "max_seq_len=96", "global_train_batch_size=2"]
        settings += ["train_loader.dataset.shuffle=false", "model.allow_embedding_resizing=true"]
        return through("inspect", tiny_hub, "quickstart", *settings, *arguments, **options)

    return inspect_rows


@pytest.fixture
def tokenizer(tmp_path):
    """The override for a tokenizer that merges a space with a `b`."""

    def save(template=CHAT_TEMPLATE, adds=None, knows=lambda _: True):
        letters = filter(knows, sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()))
        names = ["<s>", "<|im_end|>", *letters, "Ġb"]
        vocabulary = {name: number for number, name in enumerate(names)}
        core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("Ġ", "b")]))
        core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        core.decoder = tokenizers.decoders.ByteLevel()
        if adds:
            core.post_processor = tokenizers.processors.TemplateProcessing(
                single=adds, special_tokens=[("<s>", 0), ("<|im_end|>", 1)]
            )
        transformers.PreTrainedTokenizerFast(
            tokenizer_object=core,
            bos_token="<s>",
            eos_token="<|im_end|>",
            pad_token="<|im_end|>",
            chat_template=template,
            model_input_names=["input_ids", "attention_mask"],
        ).save_pretrained(tmp_path / "tokenizer")
        return f"tokenizer.name={tmp_path / 'tokenizer'}"

    return save


@pytest.mark.parametrize("loader", [[], [OURS]], ids=["finetuning", "ours"])
def test_clean_data_has_no_finding_and_is_told_what_was_looked_for(inspect, tokenizer, loader):
    rows = [PLAIN, {"prompt": "Sea:", "response": " blue, 漢"}]
    result = inspect(rows, *loader, tokenizer(adds="<s> $A"), "--strict", through=run)
    text = " ".join(result.stdout.split())
    assert result.exit_code == 0
    assert "2 rows as 2 examples in 1 batch: the whole epoch." in text
    assert "Nothing was found. It looked for" in text
    assert "untrained turns" in text
    assert "left in the packer" not in text


def test_untrained_turns_and_both_cures(inspect):
    rows = [chat("Hi", "Hello"), chat("Sky?", "Blue", "Grass?", "Green")]
    (finding,) = inspect(rows, "--strict", status=1)["findings"]
    assert (finding["kind"], finding["count"]) == ("turns_untrained", 1)
    assert finding["where"].endswith("rows.jsonl, line 2")
    assert finding["example"].startswith("Blue")
    for cure in ("train_loader.dataset.target_responses=all", OURS):
        assert counts(inspect(rows, cure)) == {}


def test_an_end_token_that_the_loader_doubles(inspect, tokenizer):
    name = tokenizer(CHAT_TEMPLATE.replace("<|im_end|>", "<|im_end|>{{ '\\n' }}"))
    rows = [chat("Sky?", "Blue")] * 2
    assert counts(inspect(rows, name)) == {"special_token_misplaced": 2}
    assert counts(inspect(rows, name, OURS)) == {}


@pytest.mark.parametrize(
    ("adds", "prompt", "count"), [("<s> $A", "<s>Sky?", 1), ("$A <|im_end|>", "Sky?", 2)]
)
def test_a_second_bos_or_an_eos_behind_the_prompt(inspect, tokenizer, adds, prompt, count):
    rows, name = [PLAIN, {**PLAIN, "prompt": prompt}], tokenizer(adds=adds)
    assert counts(inspect(rows, name)) == {"special_token_misplaced": count}
    assert "special_token_misplaced" not in counts(inspect(rows, name, OURS))


@pytest.mark.parametrize("loader", [[], [OURS]], ids=["finetuning", "ours"])
def test_a_token_that_is_split_at_the_boundary(inspect, tokenizer, loader):
    rows = [PLAIN, {"prompt": "Sky colour: ", "response": "blue"}]
    (finding,) = inspect(rows, tokenizer(), *loader)["findings"]
    assert (finding["kind"], finding["example"]) == ("boundary_split", "Sky colour: |blue")


@pytest.mark.parametrize("loader", [[], [OURS]], ids=["finetuning", "ours"])
def test_text_that_the_tokenizer_drops(inspect, tokenizer, loader):
    rows = [PLAIN, {"prompt": "A set?", "response": "It is {1, 2}"}]
    (finding,) = inspect(rows, tokenizer(knows=lambda each: each != "{"), *loader)["findings"]
    assert (finding["kind"], finding["example"]) == ("text_dropped", "{1, 2}")


def test_text_that_the_template_drops(inspect, tokenizer):
    name = tokenizer(CHAT_TEMPLATE.replace("m.content", "m.content.split('</think>')[-1]"))
    rows = [chat("Sky?", "<think>Rayleigh</think>Blue"), chat("Hi", "Hello")]
    assert counts(inspect(rows, name)) == {"text_dropped": 1}


def test_packed_rows_that_see_each_other_in_inspect_and_check(inspect, tiny_hub, tmp_path):
    packing = ["train_loader.dataset.packing_ratio=2", "max_seq_len=20"]
    rows = [{**PLAIN, "prompt": f"Sky{number}"} for number in range(4)]
    found = inspect(rows, *packing)
    assert counts(found) == {"documents_attend": 2}
    assert (found["data_rows"], found["rows"]) == (4, 2)
    assert "rows.jsonl, line" in found["findings"][0]["where"]
    for cure in ("algorithms.loss_token_weighting.isolate_documents=true", OURS):
        assert counts(inspect(rows, *packing, cure)) == {}
    settings = [f"variables.data={tmp_path / 'rows.jsonl'}", "global_train_batch_size=2"]
    notes = report("check", tiny_hub, "quickstart", *settings, *packing)["notes"]
    assert any("attends across the documents" in each for each in notes)


def test_a_mask_in_mds_shards_that_is_dropped(tiny_hub, tmp_path):

    columns = dict.fromkeys(["input_ids", "labels"], "ndarray:int64")
    columns["loss_mask"] = "ndarray:float32"
    tokens = numpy.array([5, 6, 7, 8])
    with MDSWriter(out=str(tmp_path / "shards"), columns=columns) as writer:
        for _ in range(2):
            mask = numpy.array([0, 0, 0.5, 1], "float32")
            writer.write({"input_ids": tokens, "labels": tokens, "loss_mask": mask})
    config = yaml.safe_load((ROOT / "yamls/quickstart.yaml").read_text())
    dataset = {"remote": str(tmp_path / "shards"), "local": str(tmp_path / "cache")}
    dataset.update(max_seq_len=16, decoder_only_format=True)
    config["train_loader"]["dataset"], config["global_train_batch_size"] = dataset, 2
    (tmp_path / "train.yaml").write_text(yaml.safe_dump(config))
    (finding,) = report("inspect", tiny_hub, tmp_path / "train")["findings"]
    assert (finding["kind"], finding["example"]) == ("column_ignored", "loss_mask")
    found = report("inspect", tiny_hub, tmp_path / "train", OURS)
    assert counts(found) == {}
    assert [span["weight"] for span in found["samples"][0]] == [0, 0.5, 1]


@pytest.mark.parametrize(
    ("rows", "settings", "expected"),
    [
        ([PLAIN] * 6, [], {"rows_copied": 6}),
        ([PLAIN] * 6, [OURS], {"rows_copied": 6}),
        ([PLAIN, chat("Hi", " ")], [OURS], {"answers_empty": 1}),
        (
            [{"prompt": "Sky?", "chosen": "Blue", "rejected": no} for no in ("Blue ", "Red")],
            [OURS, "algorithms={loss_token_weighting: {}, preference_tuning: {objective: dpo}}"],
            {"sides_equal": 1},
        ),
    ],
)
def test_faults_of_the_data_itself(inspect, rows, settings, expected):
    assert counts(inspect(rows, *settings)) == expected


def test_a_batch_larger_than_the_data(inspect):
    found = inspect(
        [{**PLAIN, "prompt": f"{n}?"} for n in range(39)], "global_train_batch_size=256"
    )
    (finding,) = found["findings"]
    assert (finding["count"], found["totals"]["targets"]) == (39, 0)
    assert "Every row is dropped" in finding["description"]
    assert "shuffle" not in finding["cure"]


@pytest.mark.parametrize("loader", [[], [OURS]], ids=["finetuning", "ours"])
def test_the_totals_are_those_of_a_real_epoch(inspect, tiny_hub, tmp_path, loader):
    rows = [{"prompt": "p" * (3 + n % 11), "response": "r" * (5 + 7 * n % 23)} for n in range(48)]
    settings = ["train_loader.dataset.packing_ratio=2.5", "max_seq_len=40", *loader]
    settings += ["global_train_batch_size=4", "train_loader.dataset.shuffle=true"]
    found = inspect(rows, *settings)
    settings += [f"variables.data={tmp_path / 'rows.jsonl'}", "max_duration=1ep"]
    _, logs, _ = train_yaml(*example(tiny_hub, "quickstart", *settings))
    assert found["totals"]["targets"] == sum(logs["tokens/step/loss_generating"])
    assert found["batches"] == len(logs["tokens/step/loss_generating"])


def test_no_cure_is_offered_that_the_config_has(inspect):
    rows = [PLAIN, {**PLAIN, "weight": 0.5}]
    assert counts(inspect(rows, OURS)) == {}
    (finding,) = inspect(rows, OURS, "algorithms=null")["findings"]
    assert (finding["kind"], "loss_token_weighting" in finding["cure"]) == ("needs_algorithm", True)
    padded = ["tokenizer.kwargs.padding_side=left", "train_loader.dataset.target_prompts=all"]
    for algorithms, is_offered in (([], False), (["algorithms=null"], True)):
        (finding,) = inspect([PLAIN] * 2, *padded, *algorithms)["findings"]
        assert ("loss_token_weighting" in finding["cure"]) == is_offered


@pytest.mark.parametrize(
    ("line", "override", "message"),
    [
        (json.dumps(PLAIN), "max_seq_len='128'", "max_seq_len is '128'"),
        (json.dumps({**PLAIN, "response": "2024-03-01"}), "seed=1", "line 1: 'response' looks"),
        ('{"prompt": "a", "response": "\\ud83d"}', "seed=1", "line 1"),
        ('{"prompt": ' + "[" * 100_000 + "]" * 100_000 + "}", "seed=1", "64"),
        (json.dumps({**PLAIN, "response": "r" * 5_000_000}), "seed=1", "4,194,304"),
    ],
    ids=["quoted number", "dates", "half a character", "nesting", "size"],
)
def test_the_real_cause_is_named(tiny_hub, tmp_path, line, override, message):
    (tmp_path / "rows.jsonl").write_text(f"{line}\n" * 2)
    data = f"variables.data={tmp_path / 'rows.jsonl'}"
    result = run("inspect", tiny_hub, "quickstart", data, override)
    assert (result.exit_code, message in " ".join(result.stderr.split())) == (2, True), (
        result.output
    )


@pytest.mark.parametrize("loader", [[], [OURS]], ids=["finetuning", "ours"])
def test_a_traceback_spells_out_control_characters(inspect, loader):
    row = {"messages": [{"role": "\x1b[2J", "content": "a"}, *chat("a", "b")["messages"]]}
    result = inspect([row] * 2, "--traceback", *loader, through=run)
    assert "Traceback" in result.stderr
    assert "x1b[2J" in result.stderr
    assert "\x1b" not in result.output


@pytest.mark.parametrize("loader", [[], [OURS]], ids=["finetuning", "ours"])
def test_the_lengths_that_keep_answers_whole_and_their_plot(inspect, tmp_path, loader):
    rows = [{"prompt": "p", "response": "r" * length} for length in range(1, 101)]
    found = inspect(rows, *loader, "--plot", tmp_path / "tokens.png")
    assert found["whole_at"] == {"95%": 97, "99%": 101, "100%": 102}
    assert counts(found) == {"answers_cut": 6}
    assert counts(inspect(rows, *loader, "max_seq_len=102")) == {}
    assert (tmp_path / "tokens.png").read_bytes().startswith(b"\x89PNG")


def test_sources_weights_and_the_eval_loader(tiny_hub, tmp_path):
    weighted = chat("Sky?", "Red", "No.", "Blue")
    weighted["messages"][1]["weight"], weighted["messages"][3]["weight"] = 0, 2
    write_jsonl(tmp_path / "corrections.jsonl", [weighted])
    write_jsonl(tmp_path / "orders.jsonl", [{"prompt": "a", "response": "b"}] * 3)
    write_jsonl(tmp_path / "corrections_eval.jsonl", [weighted])
    write_jsonl(
        tmp_path / "orders_eval.jsonl",
        [{**PLAIN, "prompt": "Sea?"}, {"prompt": "a", "response": "b" * 300}],
    )
    settings = [f"variables.data={tmp_path}", "train_loader.dataset.shuffle=false", "--strict"]
    found = report("inspect", tiny_hub, "mixture", *settings, status=1)
    assert found["sources"] == {
        "corrections": {"rows": 1, "targets": 5, "weight": 10},
        "orders": {"rows": 3, "targets": 6, "weight": 3},
    }
    trained = [span for span in found["samples"][0] if span["kind"] == "trained"]
    assert trained == [{"kind": "trained", "tokens": 5, "text": "Blue<|im_end|>", "weight": 2}]
    (evaluated,) = found["eval_loaders"]
    assert (counts(found), counts(evaluated)) == ({}, {"answers_cut": 1, "also_trained": 2})
    assert evaluated["findings"][0]["where"].endswith("orders_eval.jsonl, line 2")


@pytest.mark.parametrize("name", quick_only(["mixture", "dpo", "kto", "ppo", "grpo"], ["kto"]))
def test_the_example_data_is_clean(tiny_hub, name):
    result = run("inspect", tiny_hub, name, "--strict", "max_seq_len=512")
    assert result.exit_code == 0, result.output
    assert ("Example 2 (rejected)" in result.stdout) or name != "dpo"
    assert ("targets are sampled" in result.stdout) == (name in ("ppo", "grpo"))


@pytest.mark.parametrize(
    ("kind", "template", "row", "settings"),
    [
        ("prompt_left_open", "strips_all_reasoning", chat("Sky?", "Blue"), []),
        ("no_end_token", "{% for m in messages %}{{ m.content }}.{% endfor %}", chat("a", "b"), []),
        ("template_borrowed", None, chat("Sky?", "Blue"), []),
        ("column_unread", "chatml", {**PLAIN, "id": 1}, []),
        ("setting_ignored", "chatml", PLAIN, ["train_loader.dataset.colour=red"]),
        (
            "setting_ignored",
            "chatml",
            {**PLAIN, "weight": 2},
            ["algorithms.loss_token_weighting.reduction=sequence_mean"],
        ),
    ],
)
def test_whatever_the_loader_warns_of_fails_strict(
    inspect, tmp_path, kind, template, row, settings
):
    chat_tokenizer(template).save_pretrained(tmp_path / "saved")
    name = f"tokenizer.name={tmp_path / 'saved'}"
    assert list(counts(inspect([row] * 2, OURS, name, *settings, "--strict", status=1))) == [kind]


def test_a_finding_has_the_cure_that_the_loader_has_tried(inspect, tmp_path):
    chat_tokenizer("closes_reasoning").save_pretrained(tmp_path / "saved")
    row, settings = chat("Sky?", "Blue"), [OURS, f"tokenizer.name={tmp_path / 'saved'}", "--strict"]
    row["messages"][1]["reasoning_content"] = "Hm"
    (finding,) = inspect([row] * 2, *settings, status=1)["findings"]
    assert (finding["kind"], finding["count"]) == ("prompt_differs", 2)
    cure = finding["cure"].replace("set ", "train_loader.dataset.").replace(": ", "=", 1)
    assert counts(inspect([row] * 2, *settings, cure)) == {}


def test_every_warning_of_the_loader_has_its_finding():
    assert {_OUR_NOTES.get(note, note) for note in [*WARNINGS, *ABOUT_COLUMNS]} <= KINDS.keys()
