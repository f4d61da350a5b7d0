"""`inspect --row`, and what `inspect` makes of held-out rows and of `max_lost`."""

import pytest

from tests.data.support import chat, write_jsonl
from tests.hosts.composer.test_cli import assert_bad_input
from tests.support.commands import report, run

HELD_OUT = [
    "train_loader.dataset.validation_fraction=0.5",
    "eval_loader={name: masked_finetuning, holdout: true, dataset: '${train_loader.dataset}'}",
]


@pytest.fixture
def data(tmp_path):
    rows = [{"prompt": f"p{n}" * n, "response": f"r{n}"} for n in range(1, 13)]
    path = write_jsonl(tmp_path / "my rows.jsonl", rows)
    path.write_text("\n" + path.read_text())  # So row n is on line n + 1.
    return path


def spans(found):
    return [[(span["kind"], span["text"]) for span in sample] for sample in found["samples"]]


@pytest.mark.parametrize("name", ["chat", "quickstart"])
@pytest.mark.parametrize("place", ["{}:3", "my rows.jsonl:3", "{}, line 3", "3"])
def test_a_row_by_its_file_and_line(tiny_hub, data, name, place):
    data.write_text(data.read_text() + "Not even JSON.\n")
    found = report("inspect", tiny_hub, name, f"variables.data={data}", "--row", place.format(data))
    assert spans(found) == [[("prompt", "p2p2"), ("trained", "r2<|im_end|>")]]
    assert found["where"].endswith("my rows.jsonl, line 3")


@pytest.mark.parametrize("name", ["chat", "quickstart"])
def test_a_dropped_row_says_why(tiny_hub, data, name):
    result = run("inspect", tiny_hub, name, f"variables.data={data}", "max_seq_len=8", "--row", 9)
    assert "line 9 is dropped." in result.stdout and "too long" in result.stdout


def test_a_pair_and_a_split_row_show_each_example(tiny_hub, data):
    write_jsonl(data, [{"prompt": "p", "chosen": "a", "rejected": "b"}, chat(*"1234")])
    settings = [f"variables.data={data}", "train_loader.dataset.too_long=split", "max_seq_len=24"]
    pair, split = (report("inspect", tiny_hub, "chat", *settings, "--row", n) for n in (1, 2))
    assert pair["sample_titles"] == ["chosen", "rejected"]
    assert [sample[-1][1] for sample in spans(split)] == ["2<|im_end|>", "4<|im_end|>"]


@pytest.mark.parametrize(
    ("place", "message"),
    [("1", "no row at line 1"), ("other.jsonl:2", "my rows.jsonl"), ("x", "as in chats.jsonl:12")],
)
def test_a_row_that_is_not_there(tiny_hub, data, place, message):
    result = run("inspect", tiny_hub, "chat", f"variables.data={data}", "--row", place)
    assert_bad_input(result, message)


def test_each_loader_reports_its_own_side_of_the_rows(tiny_hub, data):
    settings = [f"variables.data={data}", *HELD_OUT]
    found = report("inspect", tiny_hub, "chat", *settings, "--strict")
    counts = [sum(n for _, n in each["lengths"]) for each in (found, *found["eval_loaders"])]
    rows = [report("inspect", tiny_hub, "chat", *settings, "--row", n) for n in range(2, 14)]
    assert counts[1] == sum(row["is_held_out"] for row in rows) == 12 - counts[0]


def test_too_many_lost_targets_are_a_finding(tiny_hub, data):
    settings = [f"variables.data={data}", "max_seq_len=8", "train_loader.dataset.max_lost=0.2"]
    refusal = report("inspect", tiny_hub, "chat", *settings)["findings"][0]
    assert refusal["kind"] == "needs_algorithm" and "max_seq_len to 40" in refusal["cure"]
