"""The cache of tokens, and ranks that do not find the same data."""

import contextlib
import multiprocessing
import os
import sys
import time
from unittest import mock

import datasets
import pytest

from composer_masking import MaskingError
from composer_masking.data import prepared
from tests.data.support import Loaded, write_jsonl
from tests.support.ranks import place

ROWS = [{"prompt": "p", "response": letter} for letter in "abcdefghij"]


def answers(**dataset):
    return "".join(trained[0][0][0] for trained in Loaded(**dataset).trained)


@pytest.fixture
def builds(monkeypatch):
    monkeypatch.setattr(prepared, "_build", spy := mock.Mock(wraps=prepared._build))
    return spy


@pytest.fixture
def cached(tmp_path):
    """The keys of a data set whose cache is in a folder of its own."""
    path = write_jsonl(tmp_path / "rows.jsonl", ROWS)
    return {"data_files": str(path), "hf_kwargs": {"cache_dir": str(tmp_path / "cache")}}


@pytest.fixture
def two_processes(monkeypatch):
    monkeypatch.setattr(prepared, "_ROWS_WORTH_A_PROCESS", 1)
    monkeypatch.setattr("composer_masking.data.prepared._most_processes", lambda: 2)


def test_the_cache_follows_whatever_preprocessing_depends_on(cached, builds, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "prefixing.py").write_text(
        "import functools, prefixes\n"
        "def put(row, text): return {**row, 'response': text}\n"
        "apply = functools.partial(put, text=prefixes.TEXT)\n"
    )
    for text in "xxy":
        (tmp_path / "prefixes.py").write_text(f"TEXT = {text!r}")
        assert answers(**cached, preprocessing_fn="prefixing:apply") == text * 10
        del sys.modules["prefixing"], sys.modules["prefixes"]
    assert builds.call_count == 2


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.csv"])
def test_a_file_that_changes_and_keeps_its_size_and_time(tmp_path, name):
    path = tmp_path / name
    for letter in "xy":
        rows = [{"prompt": "p", "response": letter}]
        is_csv = path.suffix == ".csv"
        datasets.Dataset.from_list(rows).to_csv(path) if is_csv else write_jsonl(path, rows)
        os.utime(path, (0, 0))
        assert answers(data_files=str(path)) == letter


@pytest.mark.parametrize("damage", [os.remove, lambda path: os.truncate(path, 8)])
@pytest.mark.parametrize("name", ["000001.train.arrow", "summary.json"])
def test_a_cache_with_a_part_missing_is_made_again(cached, two_processes, tmp_path, name, damage):
    answers(**cached)
    (part,) = tmp_path.glob(f"cache/**/{name}")
    damage(part)
    assert answers(**cached) == "abcdefghij"


def stalls(tokenize, stretch, path):
    path.with_name(f"{os.getpid()}.pid").touch()
    time.sleep(60)


def is_running(process):
    try:
        with open(f"/proc/{process}/stat") as status:  # noqa: PTH123
            return status.read().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def wait_until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_no_worker_outlives_a_kill_to_hold_the_lock(cached, two_processes, tmp_path):
    with mock.patch.object(prepared, "_write_part", stalls):
        run = multiprocessing.get_context("fork").Process(target=answers, kwargs=cached)
        run.start()
    wait_until(lambda: len([*tmp_path.glob("cache/**/*.pid")]) == 2)
    workers = [path.stem for path in tmp_path.glob("cache/**/*.pid")]
    run.kill()
    wait_until(lambda: not any(map(is_running, workers)))
    assert answers(**cached) == "abcdefghij"


def refusal(**dataset):
    with pytest.raises(MaskingError) as raised:
        Loaded(**dataset)
    return str(raised.value)


def refusal_with_a_fault_on_the_last_rank(function, **dataset):
    fault = mock.patch(function, autospec=True, side_effect=ConnectionError("no route"))
    with fault if place()[0] else contextlib.nullcontext():
        return refusal(**dataset)


def assert_one_error_on_all(two_ranks, function, **dataset):
    first, second = two_ranks.run(refusal_with_a_fault_on_the_last_rank, function, **dataset)
    assert first == second and "on rank 1" in first and "no route" in first


def refusal_of_each_ranks_file(paths):
    return refusal(data_files=paths[place()[0]])


def test_one_ranks_trouble_with_the_data_is_one_error_on_all(cached, two_ranks, tmp_path):
    assert_one_error_on_all(two_ranks, "datasets.load_dataset_builder", **cached)
    older = str(write_jsonl(tmp_path / "older.jsonl", ROWS[::-1]))
    messages = two_ranks.run(refusal_of_each_ranks_file, [cached["data_files"], older])
    assert all("different versions" in message for message in messages)


def test_safe_load_allows_only_finetunings_file_types(tmp_path):
    write_jsonl(tmp_path / "train.jsonl", ROWS[:2])
    assert answers(hf_name=str(tmp_path), safe_load=True) == "ab"
    (tmp_path / "loader.py").touch()
    assert "'loader.py', and safe_load allows only" in refusal(
        hf_name=str(tmp_path), safe_load=True
    )
    path = write_jsonl(tmp_path / "rows.txt", ROWS)
    assert "'rows.txt', and safe_load" in refusal(data_files=str(path), safe_load=True)
