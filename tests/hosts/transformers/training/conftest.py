import pytest

from tests.support.tiny import HAS_COMPOSER

collect_ignore_glob = ["test_*.py"] if HAS_COMPOSER else []  # There llm-foundry runs the commands.


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
