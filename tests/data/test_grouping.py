"""`group_by_prefix` in the loader, and what `init` and `inspect` say of it."""

import random
import re
import shutil
from pathlib import Path
from unittest import mock

import pytest
from typer.testing import CliRunner

from composer_masking import MaskingError
from composer_masking.audit.yamls.reading import read_config
from composer_masking.cli import app
from composer_masking.train.summary import Summarizer
from tests.data.support import Loaded, chat, write_jsonl
from tests.support.commands import CHATS, assert_same_weights, command, init


def turns(talks, words=120):
    rows = [
        chat(f"{talk:02} {'tools' * words}"[:words], "a", *["q", "a"] * turn)
        for talk in range(talks)
        for turn in range(4)
    ]
    random.Random(0).shuffle(rows)
    return rows


def talks_in_each_batch(path, **options):
    loaded = Loaded(data_files=str(path), batch_size=4, shuffle=True, **options)
    return [[where for where in batch["where"] if where] for batch in loaded.batches], [
        {tuple(row[:60].tolist()) for row in batch["input_ids"]} for batch in loaded.batches
    ]


def test_every_row_comes_once_and_the_ranks_stay_even(tmp_path, on_ranks):
    path = write_jsonl(tmp_path / "turns.jsonl", turns(12))
    results = on_ranks(talks_in_each_batch, path, group_by_prefix=True)
    places = [where for batches, _ in results for batch in batches for where in batch]
    assert len(places) == len(set(places)) == 48
    assert all(len(talks) == 48 // 4 // len(results) for _, talks in results)
    assert all(len(batch) == 1 for _, talks in results for batch in talks)


def test_a_short_last_step_repeats_no_row(tmp_path, two_ranks):
    path = write_jsonl(tmp_path / "turns.jsonl", turns(3)[:11])
    results = two_ranks.run(talks_in_each_batch, path, group_by_prefix=True)
    assert len({where for batches, _ in results for batch in batches for where in batch}) == 11
    assert [list(map(len, batches)) for batches, _ in results] == [[4, 2], [4, 1]]


def test_it_needs_shuffling(tmp_path):
    with pytest.raises(MaskingError, match="group_by_prefix shuffles the rows, but shuffle is"):
        Loaded(data_files=str(write_jsonl(tmp_path / "a.jsonl", CHATS)), group_by_prefix=True)


@pytest.fixture
def long_model(tiny_hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(tiny_hub / "llama", "long")
    config = Path("long/config.json")
    config.write_text(re.sub(r'(max_position_embeddings": )\d+', r"\g<1>999", config.read_text()))
    return "long"


def test_init_sets_it_and_inspect_recommends_it_where_it_saves_much(long_model):
    assert (
        "group_by_prefix is on. A step then runs about" in init(long_model, turns(24, 400)).stderr
    )
    assert read_config(Path("train.yaml"), [])["train_loader"]["dataset"]["group_by_prefix"]
    assert "group_by_prefix" not in command("inspect", "train.yaml").stdout
    shuffled = command("inspect", "train.yaml", "train_loader.dataset.group_by_prefix=false")
    assert "group_by_prefix: true, a step would run about" in " ".join(shuffled.stdout.split())
    assert "group_by_prefix" not in init(long_model, CHATS).output


@pytest.mark.slow
def test_a_grouped_run_resumes_bit_for_bit(long_model):
    init(long_model, turns(12, 400))
    command("train", "train.yaml", "run_name=whole")
    interrupted = mock.patch.object(Summarizer, "show_step", side_effect=[*[None] * 8, OSError()])
    with interrupted:
        CliRunner().invoke(app, ["train", "train.yaml", "run_name=broken"])
    assert not Path("output/broken/model").exists()
    command("train", "train.yaml", "run_name=broken")
    assert_same_weights("output/whole/model", "output/broken/model")
