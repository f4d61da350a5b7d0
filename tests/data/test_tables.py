"""A CSV file as a spreadsheet saves it, and columns that go by other names."""

import pytest

from composer_masking import MaskingError
from tests.data.support import Loaded, chat

END = "<|im_end|>"
CLEAN = 'prompt,response\nTea?,"Yes, please"\nSay it,"""Hi""\nand bye"\nCafé?,Oui\n'


@pytest.fixture
def table(tmp_path):
    def load_table(text, encoding="utf-8", name="rows.csv", **dataset):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return Loaded(data_files=str(tmp_path / name), **dataset)

    return load_table


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("prompt,response", " Prompt, Response "),
        CLEAN + ",\n,\n\n",
        CLEAN.replace("\n", "\r\n", 3),
        CLEAN.replace(",", ", ").replace(",  ", ", "),
        '\ufeffMy questions\r\nPrompt;Response\r\nTea?;Yes, please\r\nSay it;"""Hi""\nand bye"\r\n'
        "Café?;Oui\r\n",
        'Table 1;\n;\nPrompt;Response\nTea?;Yes, please\nSay it;"""Hi""\nand bye"\nCafé?;Oui',
        'prompt\tresponse\nTea?\tYes, please\nSay it\t"""Hi""\nand bye"\nCafé?\tOui\n',
        'prompt,response,\nTea?,"Yes, please",\nSay it,"""Hi""\nand bye",\nCafé?,Oui,\n',
    ],
    ids=[
        "bom",
        "capitals",
        "blank_rows",
        "line_ends",
        "spaces",
        "title",
        "padded_title",
        "tabs",
        "an_empty_column",
    ],
)
def test_it_gives_the_rows_of_a_clean_one(table, text):
    loaded = table(text)
    assert loaded.texts == [f"Tea?Yes, please{END}", f'Say it"Hi"\nand bye{END}', f"Café?Oui{END}"]
    assert not loaded.warnings


def test_cells_stay_text(table):
    cells = ["NA", "None", "007", "1.50", "true", "#1", "2024-03-01"]
    loaded = table("prompt,response,weight\n" + "".join(f"{e},{e},0.5\n" for e in cells) + "a,b,\n")
    assert loaded.texts == [*(cell * 2 + END for cell in cells), "ab" + END]
    assert [weight for ((_, weight),) in loaded.trained] == [0.5] * len(cells) + [1]
    labelled = table("prompt,completion,label\na,1,TRUE\nb,2,0\n")
    assert labelled.batch["desirable"].tolist() == [True, False]


def test_every_column_may_have_capitals(table):
    loaded = table("System;prompt;response;Weight\nBe brief.;Tea?;Yes;0,5\n", as_chat=True)
    assert "Be brief." in loaded.texts[0] and loaded.trained == [[(f"Yes{END}", 0.5)]]


@pytest.mark.parametrize(
    ("text", "encoding", "message"),
    [
        ("prompt,response\nWell, then,b\n", "utf-8", "as many cells as its header"),
        ("prompt,response\na,b\nWell, then,b\nc,d\n", "utf-8", "as many cells as its header"),
        ("prompt,response\nWell, then,b\na,b\nc,d\n", "utf-8", "as many cells as its header"),
        ('prompt,response\na,"b\nc,d\n', "utf-8", "as many cells as its header"),
        ("prompt,response,prompt\na,b,c\n", "utf-8", "has the column 'prompt' twice"),
        (CLEAN, "cp1252", "save it as CSV in UTF-8"),
        (CLEAN, "utf-16", "save it as CSV in UTF-8"),
    ],
)
def test_a_table_that_could_be_misread_is_refused(table, text, encoding, message):
    with pytest.raises(MaskingError, match=message):
        table(text, encoding)


MAPPING = {"preprocessing_fn": {"prompt": "query", "response": "reply"}}


@pytest.mark.parametrize(
    "others",
    [
        {"system": "Be brief."},
        {"history": [["Hi", "Hello"]]},
        {"context": "Tea is a drink."},
        {"label": False},
        {"weight": 2, "source": "drinks"},
        {"id": 7},
    ],
    ids=lambda others: next(iter(others)),
)
@pytest.mark.parametrize("as_chat", [False, True])
def test_a_mapping_only_renames(load, others, as_chat):
    def outcome(row, **dataset):
        try:
            loaded = load([{**row, **others}], as_chat=as_chat, **dataset)
        except MaskingError as error:
            return str(error)
        labels = loaded.batch.get("desirable")
        return loaded.texts, loaded.trained, loaded.warnings, labels is None or labels.tolist()

    plain = outcome({"prompt": "Tea?", "response": "Yes"})
    assert outcome({"query": "Tea?", "reply": "Yes"}, **MAPPING) == plain
    assert plain != ([f"Tea?Yes{END}"], [[(f"Yes{END}", 1)]], [], True)


def test_a_column_that_a_mapping_displaces_is_named(load):
    loaded = load([{"query": "Tea?", "reply": "Yes", "response": "No"}], **MAPPING)
    assert loaded.texts == [f"Tea?Yes{END}"] and "response (not mapped)" in loaded.warnings[0]


@pytest.mark.parametrize(
    ("row", "choice"),
    [
        ({"question": "Tea?", "response_j": "Yes", "response_k": "No"}, "response"),
        ({"question": "Tea?", "answer": "Yes", "wrong_answer": "No"}, "response"),
        ({"query": "Tea?", "question": "Any tea?", "answer": "Yes"}, "prompt"),
        ({"en": "Tea", "fr": "Thé"}, "prompt"),
        ({"a": chat("Tea?", "Yes")["messages"], "b": chat("Tea?", "No")["messages"]}, "messages"),
    ],
)
def test_a_suggestion_never_guesses_between_two_columns(load, row, choice):
    with pytest.raises(MaskingError, match=rf"\n    {choice}: \?\?\?  # Choose among "):
        load([row])


@pytest.mark.parametrize(
    ("row", "chatted"),
    [
        ({"prompt": "Tea?", "response": "Yes"}, chat("Tea?", "Yes")),
        ({"instruction": "Add.", "input": "1, 2", "output": "3"}, chat("Add.\n\n1, 2", "3")),
        (
            {"system": "S", "history": [["a", "b"]], "instruction": "c", "output": "d"},
            chat("a", ("b", 0), "c", "d", system="S"),
        ),
        (
            {"prompt": "Tea?", "chosen": "Yes", "rejected": "No"},
            {**chat("Tea?"), "chosen": "Yes", "rejected": "No"},
        ),
        ({"prompt": "Tea?"}, {"prompt": chat("Tea?")["messages"]}),
        ({"text": "Tea."}, {"text": "Tea."}),
    ],
    ids=["answer", "alpaca", "history", "pair", "prompt", "text"],
)
def test_as_chat_makes_a_chat_of_each_row(load, row, chatted):
    loaded, expected = load([row], as_chat=True), load([chatted])
    assert (loaded.texts, loaded.trained) == (expected.texts, expected.trained)


def test_as_chat_leaves_a_prompt_that_the_template_has_written(load):
    (text,) = load([chat("Tea?", "Yes")]).texts
    row = {"prompt": text.partition("Yes")[0], "response": "Yes"}
    assert load([row], as_chat=True).texts == load([row]).texts
