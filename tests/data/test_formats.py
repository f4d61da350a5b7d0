"""The layouts that people's files have, beyond chats and prompts with answers."""

import pytest
import yaml

from composer_masking import MaskingError
from tests.data.support import Loaded, chat, write_jsonl
from tests.support.templates import byte_tokenizer

END = "<|im_end|>"
PAIR = [[(f"Yes.{END}", 1)], [(f"No.{END}", 1)]]
ASKED = {"role": "user", "content": "Is it?"}


def says(text):
    return {"role": "assistant", "content": text}


def test_text_trains_every_token_after_the_first_and_an_eos(load):
    loaded = load([{"text": "Plain."}, chat("Is it?", "Yes."), {"text": " "}], byte_tokenizer(END))
    assert loaded.trained == [[(f"lain.{END}", 1)], [(f"Yes.{END}", 1)]]
    assert "line 3" in loaded.warnings[0]


def test_text_beside_an_answer_is_only_another_column(load):
    loaded = load([{"prompt": "a", "response": "b", "text": "a b"}], byte_tokenizer(END))
    assert loaded.trained == [[(f"b{END}", 1)]] and "'text'" in loaded.warnings[0]


def test_text_is_refused_for_a_seq2seq_model(load):
    with pytest.raises(MaskingError, match="line 1: .* needs an input too"):
        load([{"text": "Plain."}], decoder_only_format=False)


@pytest.mark.parametrize(
    "row",
    [
        {
            "conversations": [{"from": "human", "value": "Is it?"}],
            "chosen": {"from": "gpt", "value": "Yes."},
            "rejected": {"from": "gpt", "value": "No."},
        },
        {
            "input": {"messages": [ASKED], "tools": [], "parallel_tool_calls": True},
            "preferred_output": [says("Yes.")],
            "non_preferred_output": [says("No.")],
        },
        {"messages": [ASKED], "chosen": says("Yes."), "rejected": says("No.")},
        {"messages": [ASKED], "chosen": "Yes.", "rejected": "No."},
    ],
    ids=["sharegpt", "openai", "messages", "messages_and_texts"],
)
def test_each_layout_of_a_pair_gives_the_same_tokens(load, row):
    loaded = load([row], byte_tokenizer(END))
    assert loaded.trained == PAIR and loaded.batch["desirable"].tolist() == [True, False]
    assert loaded.texts[0] == f"user: Is it?{END}assistant: Yes.{END}" and not loaded.warnings


def test_a_pairs_question_is_its_prompt(load):
    loaded = load(
        [{"question": "Is it?", "chosen": "Yes.", "rejected": "No."}], byte_tokenizer(END)
    )
    assert (loaded.trained, loaded.texts[1]) == (PAIR, f"Is it?No.{END}")


@pytest.mark.parametrize(
    "part",
    [
        {"type": "text", "text": "hi"},
        {"type": "text", "value": "hi"},
        {"type": "text", "content": "hi"},
        {"type": "output_text", "text": "hi"},
        {"text": "hi"},
        "hi",
    ],
)
def test_each_spelling_of_a_content_part(load, part):
    loaded = load([chat("Hello", {"content": [part]})], byte_tokenizer(END))
    assert loaded.trained == [[(f"hi{END}", 1)]]


def test_an_image_is_still_refused(load):
    with pytest.raises(MaskingError, match="line 1: .*text"):
        load([chat({"content": [{"type": "image", "value": "cat.png"}]}, "A cat.")])


@pytest.mark.parametrize(
    ("row", "trained"),
    [
        ({"id": "7", "Question": "Is it?", "gold: answer": "Yes."}, "Yes."),
        ({"dialogue": [ASKED, says("Yes.")], "n": 1}, "Yes."),
        ({"body": "Plain."}, "lain."),
    ],
)
def test_an_unknown_layouts_error_has_the_lines_that_read_it(load, row, trained):
    with pytest.raises(MaskingError) as raised:
        load([row])
    first, lines = str(raised.value).split("\n", 1)
    mapping, function = lines.split("\nOr convert")
    assert all(repr(key) in first and repr(key) in function for key in row)
    loaded = load([row], byte_tokenizer(END), **yaml.safe_load(mapping))
    assert loaded.trained == [[(trained + END, 1)]]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "", "response": "All of it."},
        {"prompt": "p" * 99, "response": "Too late."},
        {"prompt": "a", "response": "b", "weight": 0},
        chat("Is it?", ("Yes.", 0)),
    ],
    ids=["empty_prompt", "too_long", "row_weight", "message_weight"],
)
def test_a_source_without_targets_does_not_vanish_from_a_mixture(tmp_path, row):
    sources = {
        "good": str(write_jsonl(tmp_path / "good.jsonl", [chat("a", "b")])),
        "bad": {"data_files": str(write_jsonl(tmp_path / "bad.jsonl", [row]))},
    }
    with pytest.raises(MaskingError, match="no row is left to train on in the source 'bad'"):
        Loaded(byte_tokenizer(END), sources=sources, max_seq_len=64)
    sources["bad"]["repeat"] = 0
    assert len(Loaded(byte_tokenizer(END), sources=sources, max_seq_len=64).trained) == 1


def test_a_file_name_with_an_escape_is_spelt_out(tmp_path):
    path = write_jsonl(tmp_path / "a\x1b[2J.jsonl", [chat("a", "b", extra=1)])
    (warning,) = Loaded(data_files=str(path)).warnings
    assert "\x1b" not in warning and r"a\x1b[2J.jsonl" in warning
