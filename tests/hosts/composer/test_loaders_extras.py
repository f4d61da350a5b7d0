"""What the loader reads only beside Composer: remote files and MDS shards."""

import functools
import http.server
import threading
from unittest import mock

import pytest

from composer_masking import MaskingError
from composer_masking.data import prepared
from tests.data.support import write_jsonl, write_shards
from tests.data.test_preparing import ROWS, answers, assert_one_error_on_all, refusal
from tests.hosts.composer.support.foundry import train_yaml
from tests.support.commands import example


@pytest.fixture
def builds(monkeypatch):
    monkeypatch.setattr(prepared, "_build", spy := mock.Mock(wraps=prepared._build))
    return spy


@pytest.fixture
def address(tmp_path):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_remote_file_is_tokenized_again_only_when_it_changes(address, builds, tmp_path):
    dataset = {"hf_name": address, "hf_kwargs": {"cache_dir": str(tmp_path / "cache")}}
    for rows in (ROWS[:2], ROWS[:2], ROWS[2:4]):
        write_jsonl(tmp_path / "train.jsonl", rows)
        assert answers(**dataset) == "".join(row["response"] for row in rows)
    assert builds.call_count == 2
    write_jsonl(tmp_path / "train.jsonl", [{"text": 1}])
    with pytest.raises(MaskingError, match=f"{address}/train.jsonl, line 1"):
        answers(**dataset)


def test_ranks_share_a_download_or_its_failure(address, two_ranks, tmp_path):
    first, second = two_ranks.run(refusal, hf_name=address, timeout=30)
    assert first == second and "has no file for the split 'train'" in first
    write_jsonl(tmp_path / "train.jsonl", ROWS[:4])
    assert two_ranks.run(answers, hf_name=address, timeout=30) == ["ac", "bd"]


def test_one_ranks_trouble_with_the_shards_is_one_error_on_all(two_ranks, tmp_path):
    shards = write_shards(tmp_path, ROWS, prompt="str", response="str")
    assert_one_error_on_all(
        two_ranks, "composer_masking.data.streams.Streams.get_item", local=shards
    )


def test_a_held_out_loader_with_another_seed_is_refused(tiny_hub):
    dataset = "{data_files: '${variables.data}', max_seq_len: 512, validation_fraction: 0.2}"
    overrides = [
        "train_loader.dataset={validation_fraction: 0.2, shuffle_seed: 1}",
        f"eval_loader={{name: masked_finetuning, holdout: true, dataset: {dataset}}}",
    ]
    with pytest.raises(MaskingError, match="would score rows that are trained"):
        train_yaml(*example(tiny_hub, "chat", "eval_first=true", *overrides))
