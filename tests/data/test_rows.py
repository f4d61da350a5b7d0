"""Row layouts, files as people save them, and bad input."""

import gzip
import json

import datasets
import pytest

from composer_masking import MaskingError
from composer_masking.data.usage import require_usable
from tests.data.support import Loaded, chat, write_jsonl
from tests.support.templates import chat_tokenizer, with_merges

END = "<|im_end|>"
PLAIN = {"prompt": "p", "response": "r"}
ROWS = [
    {"prompt": "é?", "response": "2024-03-01", "weight": 1},
    {"prompt": "a\u2028b", "response": "2024-03-02", "weight": 0.5, "source": "dates"},
    chat([{"type": "text", "text": "x"}, {"type": "text", "text": "y"}], ("z", 2)),
]
TRAINED = [[("2024-03-01" + END, 1)], [("2024-03-02" + END, 0.5)], [("z" + END, 2)]]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]


@pytest.mark.parametrize(
    ("row", "text", "trained"),
    [
        (PLAIN, "pr" + END, [("r" + END, 1)]),
        ({"prompt": "p", "completion": "r" + END, "weight": 3}, "pr" + END, [("r" + END, 3)]),
        (
            {"instruction": "i", "input": "", "output": "o"},
            "### Instruction:\ni\n\n### Response:\no" + END,
            [("o" + END, 1)],
        ),
        (
            {"instruction": "i", "input": "x", "output": "o"},
            "### Instruction:\ni\n\n### Input:\nx\n\n### Response:\no" + END,
            [("o" + END, 1)],
        ),
        (
            {
                "prompt": chat("a", "b", "c")["messages"],
                "completion": chat("", "d")["messages"][1:],
            },
            f"<s>[INST] a [/INST] b{END}[INST] c [/INST] d{END}",
            [(" d" + END, 1)],
        ),
        ({"input_ids": [2, 3, 4], "labels": [-100, 5, 4]}, '!"#', [("$#", 1)]),
        ({"input_ids": [2, 3, 4], "loss_mask": [0, 0.5, True]}, '!"#', [('"', 0.5), ("#", 1)]),
        (
            {
                "input_ids": [0, 2, 3],
                "labels": [0, -100, 3],
                "loss_mask": 2,
                "attention_mask": [0, 1, 1],
            },
            '!"',
            [('"', 2)],
        ),
        (
            {"turns": [{"input_ids": [2], "labels": [3]}] * 2},
            '!"!"' + END,
            [('"', 1), ('"' + END, 1)],
        ),
    ],
)
def test_each_layout(load, row, text, trained):
    loaded = load([row], "mistral")
    assert (loaded.texts, loaded.trained) == ([text], [trained])


def test_a_weight_is_the_product_of_three(tmp_path):
    path = write_jsonl(tmp_path / "rows.jsonl", [chat("a", ("b", 3), weight=0.5)])
    loaded = Loaded(sources={"one": {"data_files": str(path), "weight": 0.25}})
    assert loaded.trained == [[("b" + END, 0.375)]]


@pytest.mark.parametrize("prompt", ["p", "<s>p"])
def test_one_bos_and_one_eos_whatever_the_tokenizer_adds(load, prompt):
    tokenizer, rows = chat_tokenizer(adds=f"<s> $A {END}"), [{**PLAIN, "prompt": prompt}]
    assert load(rows, tokenizer).texts == ["<s>pr" + END]
    seq2seq = load(rows, tokenizer, decoder_only_format=False)
    assert (seq2seq.texts, seq2seq.trained) == (["<s>p" + END], [[("r" + END, 1)]])


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Q:", "chosen": " a", "rejected": " bc"},
        {"chosen": "Q: a", "rejected": "Q: bc"},
        {
            "prompt": chat("Q")["messages"],
            "chosen": "a",
            "rejected": chat("", "bc")["messages"][1:],
        },
        {
            "prompt": "Q",
            "chosen": chat("Q", "a")["messages"],
            "rejected": chat("Q", "bc")["messages"],
        },
    ],
)
def test_a_pair_is_one_row_of_two_examples(load, row):
    loaded = load([row], "mistral")
    assert loaded.trained == [[(" a" + END, 1)], [(" bc" + END, 1)]]
    assert loaded.batch["desirable"].tolist() == [True, False]
    assert loaded.batch["num_samples"].sum() == 1


@pytest.mark.parametrize(
    "content",
    [
        "\n".join(LINES).encode(),
        ("\r\n\r\n".join(LINES) + "\r\n  \r\n").encode("utf-8-sig"),
        "\r".join(LINES).encode(),
        b"".join(f"{line}\n".encode("utf-8-sig") for line in LINES),
        json.dumps(ROWS, indent=2).encode("utf-8-sig"),
        "\n".join(json.dumps({"weight": None, "messages": None, **row}) for row in ROWS).encode(),
    ],
    ids=["clean", "windows", "mac", "joined", "array", "nulls"],
)
def test_files_as_people_save_them(load, content):
    loaded = load(content)
    assert loaded.trained == TRAINED
    assert (loaded.texts[1][:3], loaded.warnings) == ("a\u2028b", [])
    assert loaded.loader.dataset_info.source_names == ("default", "dates")


def upper_case(row):
    return {"prompt": row["prompt"], "response": row["response"].upper()}


def test_the_places_that_finetuning_reads(tmp_path):
    rows = [{"prompt": "p", "response": letter} for letter in "abcd"]
    (tmp_path / "set").mkdir()
    for path in ("set/train.jsonl", "rows [1].jsonl"):
        write_jsonl(tmp_path / path, rows)
    write_jsonl(tmp_path / "set/test.jsonl", rows[:1])
    (tmp_path / "rows.jsonl.gz").write_bytes(
        gzip.compress((tmp_path / "set/train.jsonl").read_bytes())
    )
    (tmp_path / "field.json").write_text(json.dumps({"data": rows}))
    datasets.Dataset.from_list(rows).to_parquet(tmp_path / "rows.parquet")
    datasets.Dataset.from_list(rows).to_csv(tmp_path / "rows.csv")

    def answers(**dataset):
        return "".join(trained[0][0][0] for trained in Loaded(**dataset).trained)

    for name in ("rows [1].jsonl", "rows.jsonl.gz", "rows.parquet", "rows.csv", "set/tr*.jsonl"):
        assert answers(data_files=str(tmp_path / name)) == "abcd"
    options = {"data_files": str(tmp_path / "field.json"), "field": "data"}
    assert answers(hf_name="json", hf_kwargs=options, safe_load=True) == "abcd"
    folder = {"hf_name": str(tmp_path / "set")}
    assert answers(**folder, split="train[25%:75%]+test") == "bca"
    assert answers(**folder, preprocessing_fn=f"{__name__}:upper_case") == "ABCD"
    assert (
        answers(**folder, preprocessing_fn={"prompt": "response", "response": "prompt"}) == "pppp"
    )


def test_a_table_adds_no_keys_to_a_call(tmp_path):
    calls = [{"function": {"name": "f", "arguments": {key: 1}}} for key in "ab"]
    rows = [chat("q", {"content": "", "tool_calls": [call]}) for call in calls]
    datasets.Dataset.from_list(rows).to_parquet(tmp_path / "rows.parquet")
    loaded = Loaded("tools", data_files=str(tmp_path / "rows.parquet"))
    assert loaded.trained[0] == [('call_1 f({"a": 1})' + END, 1)]


def test_a_changed_file_is_read_again(load):
    assert load([PLAIN]).texts != load([{**PLAIN, "response": "s"}]).texts == ["ps" + END]


def test_several_processes_keep_the_order(load, monkeypatch):
    monkeypatch.setattr("composer_masking.data.prepared._ROWS_WORTH_A_PROCESS", 1)
    monkeypatch.setattr("composer_masking.data.prepared._most_processes", lambda: 2)
    assert load(ROWS).trained == TRAINED
    with pytest.raises(MaskingError, match="line 4: weight is -1"):
        load([*ROWS, {**PLAIN, "weight": -1}])


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (
            chat({"role": "usr", "content": "a"}, "b"),
            "messages[0].role is 'usr'; did you mean 'user'",
        ),
        (chat({"role": "\x1b[2J", "content": "a"}, "b"), r"role is '\x1b[2J'; use one of"),
        (chat("a", ("b", -1)), "messages[1].weight is -1; use a number"),
        ({**PLAIN, "weight": "0.5"}, "weight is '0.5'; use a number"),
        ({**PLAIN, "weight": float("nan")}, "weight is nan"),
        (chat("a"), "messages has no assistant turn"),
        (chat("a", None), "messages[1] has no content"),
        (chat([{"type": "image"}], "b"), "messages[0].content[0] is {'type': 'image'}; only text"),
        (
            chat("a", {"tool_calls": [{"name": "f", "arguments": "{"}]}),
            "arguments is '{', which is not",
        ),
        (chat("a", "b", **PLAIN), "both response and messages, so it fits two layouts"),
        ({"question": "a"}, "only ['question'], which is no known layout"),
        ({"prompt": "p", "response": 4}, "response is 4; give text"),
        ({"prompt": "p", "response": None}, "has a prompt alone, but"),
        ({**PLAIN, "label": "good"}, "label is 'good'; use true"),
        ({**PLAIN, "history": [["a", "b"]]}, "history, for which a prompt of plain text has no"),
        (chat("a", "b", history=["a"]), "history is ['a']; give a list of [question, answer]"),
        ({"text": "a", "rejected_response": "c"}, "it has rejected_response, which would change"),
        (chat("a", "b", chat_template_kwargs={"a": 1}), "it has chat_template_kwargs, which"),
        ({"input_ids": [1], "labels": [1], "completion_mask": [0]}, "it has completion_mask"),
        (chat("a", {"content": "b", "loss": "no"}), "messages[1].loss is 'no'; use true or false"),
        (chat("a", {"content": "b", "train_detail": [{}]}), "would train a part of the message"),
        (chat("a", {"content": "b", "tool_responses": [4]}), "tool_responses is [4]; give objects"),
        (
            {"prompt": "x", **dict.fromkeys(["chosen", "rejected"], chat("y", "a")["messages"])},
            "prompt and chosen begin with different messages",
        ),
        ({"prompt": "p", "chosen": "a"}, "chosen but no rejected"),
        ({**PLAIN, "source": "a\nb"}, r"source is 'a\nb'"),
        ({"input_ids": [1, 2], "labels": [1]}, "labels has 1 values but input_ids has 2"),
        ({"input_ids": [1, -2], "labels": [1, 2]}, "input_ids[1] is -2"),
        ({"input_ids": [1, 2]}, "add labels or loss_mask"),
        (b'{"prompt": "p", ', "column 18 is not valid JSON"),
        (b'{"prompt": "caf\xe9", "response": "r"}', "is not UTF-8"),
        (rb'{"prompt": "\ud83d", "response": "r"}', r"'prompt' holds '\ud83d'"),
        (b'{"prompt": "a", "prompt": "b"}', "'prompt' is there twice"),
        (b"4", "is not a JSON object"),
        (b"[" * 100_000, "limit of 64 levels"),
        ({"prompt": "p" * 5_000_000, "response": "r"}, "limit of 4,194,304 characters"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_names_the_file_the_line_and_the_field(load, line, words):
    line = line if isinstance(line, bytes) else json.dumps(line).encode()
    with pytest.raises(MaskingError) as raised:
        load(json.dumps(PLAIN).encode() + b"\n\n" + line + b"\n")
    assert "rows.jsonl, line 3" in str(raised.value) and words in str(raised.value)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"\n", "is empty"),
        (b"[" * 100_000, "item 1 is nested deeper"),
        (b'[{"prompt": "p", "response": "r"}, {', "item 2 is not valid JSON"),
        (json.dumps(PLAIN).encode("utf-16"), "line 1 is not UTF-8"),
    ],
    ids=["empty", "deep", "cut off", "utf-16"],
)
def test_a_bad_file(load, content, words):
    with pytest.raises(MaskingError, match=words):
        load(content)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (
            {"data_files": "a", "max_seq_len": "128"},
            "max_seq_len is '128'; use a positive whole number",
        ),
        ({"to_long": "drop"}, "no argument 'to_long'; did you mean 'too_long'"),
        ({"loader": {"droplast": True}}, "no argument 'droplast'; did you mean 'drop_last'"),
        ({"sources": {"a": {"data_files": "a", "wieght": 1}}}, "did you mean 'weight'"),
        ({"sources": {"a": "a.jsonl"}, "hf_name": "json"}, "both sources and hf_name"),
        ({"sources": {"a": "a.jsonl", "b": {"local": "b"}}}, "mixes MDS streams"),
        ({"data_files": "/no/such.jsonl"}, "cannot read the split 'train' of /no/such.jsonl"),
        ({}, "must say where its rows are"),
    ],
)
def test_a_bad_setting(options, words):
    with pytest.raises(MaskingError, match=words):
        Loaded(**options)


def test_other_columns_and_special_spellings_are_named_once(load):
    rows = [PLAIN, {**PLAIN, "id": 1}, chat(f"a{END}", {"content": "b", "mood": "sad"}, id=2)]
    special, ignored = load(rows).warnings
    assert "special token's spelling" in special and "(1 row, first" in special
    assert ignored.count("'id' (first in") == 1 and "'mood, in a message'" in ignored
    assert len(load(rows, ignore_columns=["id"]).warnings[1].split("first in")) == 2


def test_a_weight_that_preprocessing_drops_is_named(load):
    loaded = load([{**PLAIN, "weight": 2}], preprocessing_fn=f"{__name__}:upper_case")
    assert "ignores these columns: 'weight'" in loaded.warnings[0]


LENGTHS = [{"prompt": "p" * a, "response": "r" * b} for a, b in [(2, 3), (2, 4), (6, 1), (2, 0)]]


def test_a_cut_answer_gets_no_eos(load):
    loaded = load(LENGTHS, max_seq_len=6, max_lost=1)
    assert loaded.texts == ["pprrr" + END, "pprrrr"]
    assert [each.split("(")[0] for each in loaded.warnings] == [
        "masked_finetuning cut an answer short ",
        "masked_finetuning dropped a row that is too long ",
        "masked_finetuning dropped a row whose prompt or answer is empty ",
    ]
    seq2seq = load(LENGTHS, max_seq_len=4, decoder_only_format=False, max_lost=1)
    assert [trained[0][0] for trained in seq2seq.trained] == ["rrr" + END, "rrrr", "r" + END]


def test_rows_that_are_too_long_may_be_dropped_or_refused(load):
    dropped = load(LENGTHS, max_seq_len=6, too_long="drop", max_lost=1)
    assert dropped.texts == ["pprrr" + END] and "too long (2 rows, first" in dropped.warnings[0]
    with pytest.raises(MaskingError, match="line 2: it needs 7 tokens, and max_seq_len is 6"):
        load(LENGTHS, max_seq_len=6, too_long="error")
    # What follows the last target does not count.
    assert load([chat("a", "b", "c" * 99)], max_seq_len=22, too_long="error").trained == [
        [("b" + END, 1)]
    ]


@pytest.mark.parametrize(
    ("said", "weight"),
    [
        *(({key: False}, 0) for key in ("loss", "train", "training", "step_loss_mask")),
        ({"masked": True}, 0),
        ({"loss": True}, 1),
        ({"loss": True, "loss_scale": 2}, 2),
        ({"loss": False, "weight": 2}, 0),
    ],
)
def test_each_spelling_of_a_messages_weight(load, said, weight):
    loaded = load([chat("a", {"content": "b", **said}, "c", "d")])
    assert loaded.trained == [[("b" + END, weight)] * bool(weight) + [("d" + END, 1)]]
    assert not loaded.warnings


@pytest.mark.parametrize(
    "row",
    [
        chat("a", "b", "c", "d", label=False),
        chat("a", "b", "c", "d", kto_tag=False),
        {"instruction": "c", "output": "d", "label": False},
    ],
)
def test_a_label_judges_the_last_answer_in_any_layout(load, row):
    loaded = load([row])
    assert (loaded.trained, loaded.batch["desirable"].tolist()) == ([[("d" + END, 1)]], [False])
    with pytest.raises(MaskingError, match="with a label, which a plain fine-tune cannot use"):
        require_usable(loaded.loader.dataset_info, None, None, None, is_training=True)


ALPACA = "S\n\n### Instruction:\na\n\n### Response:\nb\n\n### Instruction:\nc\n\n### Response:\n"
CHATML = "".join(
    f"<|im_start|>{role}\n{text}{END}\n"
    for role, text in [("system", "S"), ("user", "a"), ("assistant", "b"), ("user", "c")]
)


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ({"instruction": "c", "output": "d"}, ALPACA),
        ({"instruction": "c", "chosen": "d", "rejected": "e"}, ALPACA),
        (chat("c", "d"), CHATML + "<|im_start|>assistant\n"),
        ({"prompt": chat("c")["messages"], "completion": "d"}, CHATML + "<|im_start|>assistant\n"),
        ({"prompt": "c", "response": "d", "history": []}, "S\n\nc"),
    ],
)
def test_system_and_history_are_part_of_the_prompt(load, row, prompt):
    loaded = load([{"system": "S", "history": [["a", "b"]], **row}])
    assert loaded.tokenizer.decode(loaded.contexts[0]) == prompt
    assert (loaded.trained[0], loaded.warnings) == ([("d" + END, 1)], [])


@pytest.mark.parametrize(
    ("chosen", "rejected", "trained"),
    [
        ("The sea is blue.", "The sea is black.", [" blue.", " black."]),
        ("It is cold", "It is cold today", ["", " today"]),
    ],
)
def test_an_implicit_prompt_ends_between_tokens(load, chosen, rejected, trained):
    tokenizer = with_merges(chat_tokenizer(), "Ġ b", "Ġb l", "Ġbl u", "l d")
    loaded = load([{"chosen": chosen, "rejected": rejected}], tokenizer)
    rows = zip(loaded.batch["input_ids"], loaded.batch["attention_mask"].bool(), strict=True)
    sides = [tokenizer.encode(side + END) for side in (chosen, rejected)]
    assert [tokens[real].tolist() for tokens, real in rows] == sides
    assert loaded.trained == [[(text + END, 1)] for text in trained]


@pytest.mark.parametrize(
    ("in_prompt", "in_sides"), [("SQ", "Q"), ("Q", "SQ"), ("S", "Q"), ("SQ", "")]
)
def test_a_pair_keeps_its_system_message_and_asks_once(load, in_prompt, in_sides):
    def messages(texts):
        roles = {"S": "system", "Q": "user"}
        return [{"role": roles.get(text, "assistant"), "content": text} for text in texts]

    row = {"chosen": messages(in_sides + "a"), "rejected": messages(in_sides + "b")}
    loaded = load([{"prompt": messages(in_prompt), **row}])
    assert loaded.texts == [
        loaded.tokenizer.apply_chat_template(messages("SQ" + side), tokenize=False) for side in "ab"
    ]
