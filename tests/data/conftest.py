import pytest

from tests.data.support import Loaded, write_jsonl


@pytest.fixture
def load(tmp_path):
    """Rows, or a file's bytes, through the loader."""

    def load_rows(rows, tokenizer="chatml", **dataset):
        path = tmp_path / "rows.jsonl"
        path.write_bytes(rows) if isinstance(rows, bytes) else write_jsonl(path, rows)
        return Loaded(tokenizer, data_files=str(path), **dataset)

    return load_rows
