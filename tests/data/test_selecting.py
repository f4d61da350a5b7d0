"""Which targets a run keeps: the held-out share, split rows, and the limit on what is lost."""

import re

import hypothesis
import pytest
from hypothesis import strategies as st

from composer_masking import MaskingError
from composer_masking.data import chats
from tests.data.support import Loaded, chat, write_jsonl
from tests.support.templates import byte_tokenizer

END = "<|im_end|>"
BYTES = byte_tokenizer(END)
ROWS = [chat(f"Question {n}?", f"Answer {n}.") for n in range(200)]


def sides(load, rows, **dataset):
    dataset = {"validation_fraction": 0.2, **dataset}
    return [load(rows, BYTES, loader={"holdout": side}, **dataset).texts for side in (False, True)]


def test_each_row_is_on_one_side_whatever_its_place_and_its_copies(load):
    trained, held_out = sides(load, ROWS)
    assert sorted(trained + held_out) == sorted(load(ROWS, BYTES).texts)
    assert 25 <= len(held_out) <= 55
    copies = [{**row, "id": n} for n, row in enumerate(ROWS)]
    assert [set(side) for side in sides(load, ROWS[::-1] + copies)] == [{*trained}, {*held_out}]
    assert set(sides(load, ROWS, shuffle_seed=1)[1]) != set(held_out)


@pytest.mark.parametrize(
    ("rows_of", "dataset"),
    [
        (lambda q: [{"prompt": q, "response": answer} for answer in "abc"], {}),
        (lambda q: [chat(*[q, "a", "And?", "b", "Then?", "c"][:n]) for n in (2, 4, 6)], {}),
        (lambda q: [chat(q, "a", system=system) for system in "ST"], {}),
        (lambda q: [{"prompt": q, "chosen": "a", "rejected": other} for other in "bc"], {}),
        (
            lambda q: [{"q": q, "a": answer, "id": answer} for answer in "abc"],
            {"preprocessing_fn": {"prompt": "q", "response": "a"}},
        ),
    ],
    ids=["answers", "turns", "systems", "pairs", "mapped"],
)
def test_rows_with_one_first_prompt_are_on_one_side(load, rows_of, dataset):
    rows = [row for n in range(40) for row in rows_of(f"<{n}>")]
    trained, held_out = (
        {re.search(r"<\d+>", text)[0] for text in side} for side in sides(load, rows, **dataset)
    )
    assert held_out and not trained & held_out


def held_out_here(path):
    dataset = {"data_files": path, "validation_fraction": 0.2, "holdout": True}
    return Loaded(byte_tokenizer(END), **dataset).texts


def test_two_ranks_hold_out_the_same_rows_as_one(tmp_path, two_ranks):
    path = str(write_jsonl(tmp_path / "rows.jsonl", ROWS))
    first, second = two_ranks.run(held_out_here, path)
    assert sorted(first + second) == sorted(held_out_here(path))


def test_a_repeated_source_repeats_only_its_trained_rows(tmp_path, load):
    trained, held_out = sides(load, ROWS)
    dataset = {"sources": {"a": {"data_files": str(tmp_path / "rows.jsonl"), "repeat": 2}}}
    for holdout, expected in [(False, trained * 2), (True, held_out)]:
        assert Loaded(BYTES, validation_fraction=0.2, holdout=holdout, **dataset).texts == expected


def test_the_pieces_of_a_split_row_stay_on_one_side(load):
    rows = [{"text": chr(ord("A") + n) * 30} for n in range(26)]
    trained, held_out = sides(load, rows, too_long="split", max_seq_len=8)
    letters = [{text[0] for text in side} for side in (trained, held_out)]
    assert letters[1] and not letters[0] & letters[1] and len(trained + held_out) == 26 * 5


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        ({"validation_fraction": 1e-9, "holdout": True}, "holds out none of the 2 rows"),
        ({"validation_fraction": 0.999999}, "holds out all of"),
        ({"validation_fraction": 10}, "use a number from 0 to 1"),
        ({"holdout": True}, "has no validation_fraction"),
        ({"too_long": "split", "target_prompts": "all"}, "trained several times"),
    ],
)
def test_a_selection_that_cannot_be_made(load, dataset, message):
    with pytest.raises(MaskingError, match=message):
        load(ROWS[:2], **dataset)


def test_shards_cannot_be_held_out(tmp_path):
    with pytest.raises(MaskingError, match="a split of their own"):
        Loaded(local=str(tmp_path), validation_fraction=0.1)


@pytest.mark.parametrize("limit", [2, 5, 26, 27, 28])
def test_a_split_text_trains_each_token_once(load, limit):
    text = "abcdefghijklmnopqrstuvwxyz"
    loaded = load([{"text": text}], BYTES, too_long="split", max_seq_len=limit, max_lost=0)
    assert "".join(run for runs in loaded.trained for run, _ in runs) == text[1:] + END
    assert all(piece in text + END for piece in loaded.texts) and not loaded.warnings
    assert loaded.batch["input_ids"].shape[1] <= limit


def test_a_split_chat_keeps_its_system_message_and_drops_its_oldest_turns(load):
    row = chat("q1", "a1", "q2", ("a2", 2), "q3", "a3", system="S")
    loaded = load([row], BYTES, too_long="split", max_seq_len=56)
    turn = "user: q{0}<|im_end|>assistant: a{0}<|im_end|>".format
    system = f"system: S{END}"
    assert loaded.texts == [system + turn(1) + turn(2), system + turn(2) + turn(3)]
    assert loaded.trained == [[(f"a1{END}", 1), (f"a2{END}", 2)], [(f"a3{END}", 1)]]


@hypothesis.settings(max_examples=20)
@hypothesis.given(
    st.lists(st.tuples(st.integers(1, 30), st.integers(1, 30)), min_size=1, max_size=6),
    st.integers(30, 120),
)
def test_each_answer_that_fits_behind_its_question_is_trained_once_and_whole(
    tmp_path_factory, lengths, limit
):
    turns = [("?" * asked, str(n) * said) for n, (asked, said) in enumerate(lengths)]
    rows = [chat("a", "b"), chat(*(text for turn in turns for text in turn))]
    path = write_jsonl(tmp_path_factory.mktemp("split") / "rows.jsonl", rows)
    loaded = Loaded(BYTES, data_files=str(path), too_long="split", max_seq_len=limit, max_lost=1)
    overhead = len("user: assistant: ") + 2
    fitting = [said + END for asked, said in turns if overhead + len(asked + said) <= limit]
    assert [run for runs in loaded.trained[1:] for run, _ in runs] == fitting
    assert bool(loaded.warnings) == (len(fitting) < len(turns))


def test_splitting_a_long_chat_tokenizes_its_text_about_twice(load, monkeypatch):
    row = chat(*(f"Turn {n}, which goes on for a while." for n in range(200)))
    encode, lengths = chats.ChatTokenizer._encode, []

    def counted(self, text):
        lengths.append(len(text))
        return encode(self, text)

    monkeypatch.setattr(chats.ChatTokenizer, "_encode", counted)
    load([row], BYTES, max_seq_len=20_000)
    unsplit = sum(lengths)
    assert len(load([row], BYTES, too_long="split", max_seq_len=1000).texts) > 80
    assert sum(lengths) - unsplit < 2 * unsplit


def test_one_answer_in_two_messages_of_different_weights_is_refused(load):
    rest = {"role": "assistant", "content": "So it is 4.", "weight": 2}
    with pytest.raises(MaskingError, match="weigh differently"):
        load([{"messages": [*chat("2 + 2?", "Let me see.")["messages"], rest]}])


def test_both_sides_of_a_split_pair_lose_the_same_turns(load):
    row = {**chat("old " * 9, "older", "new?"), "chosen": "Yes, " * 4, "rejected": "No."}
    loaded = load([row], BYTES, too_long="split", max_seq_len=56)
    assert [text.partition("assistant")[0] for text in loaded.texts] == [f"user: new?{END}"] * 2


@pytest.mark.parametrize("too_long", ["truncate", "drop", "split"])
def test_max_lost_gives_the_length_that_keeps_every_target(load, too_long):
    rows = [chat("a", "b"), *(chat("q" * (40 + n), "Nine long") for n in range(3))]
    options = {"too_long": too_long, "max_seq_len": 32}
    with pytest.raises(MaskingError, match=r"loses 30 of its 32 targets \(94%\)") as raised:
        load(rows, BYTES, **options)
    length = int(re.search(r"set max_seq_len to (\d+)", str(raised.value))[1])
    assert len(load(rows, BYTES, max_lost=0, **options | {"max_seq_len": length}).trained) == 4
    with pytest.raises(MaskingError, match="max_lost is 0"):
        load(rows, BYTES, max_lost=0, **options | {"max_seq_len": length - 1})
    assert len(load(rows, BYTES, max_lost=1, **options).trained) == 1


def test_an_automatic_packing_ratio_fills_the_rows(load):
    loaded = load(
        [{"prompt": "1+1=", "response": "2"}] * 30,
        max_seq_len=30,
        packing_ratio="auto",
        batch_size=2,
    )
    assert [len(batch["labels"]) for batch in loaded.batches] == [10, 10, 10]


def test_workers_give_the_same_batches(load):
    rows = [{"prompt": "p", "response": letter} for letter in "abcde"]
    assert load(rows, batch_size=2, loader={"num_workers": 2}).texts == load(rows).texts
