"""A template or a function is found beside the config, or in the working folder."""

import json
import shutil
import sys

import pytest
from typer.testing import CliRunner

from composer_masking.cli import app
from tests.data.support import write_jsonl
from tests.hosts.composer.support.foundry import train_yaml
from tests.support.commands import example

TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
FUNCTION = """
def f(row):
    return {"messages": [dict(role="user", content=row["q"]), dict(role="assistant", content="A")]}
"""


@pytest.fixture(params=["configs", "."], ids=["beside_the_config", "working_folder"])
def config(request, tiny_hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delitem(sys.modules, "pre", raising=False)
    path, model, _ = example(tiny_hub, "chat")
    (tmp_path / "configs").mkdir()
    (tmp_path / request.param / "tools.jinja").write_text(TEMPLATE, encoding="utf-8-sig")
    (tmp_path / request.param / "pre.py").write_text(FUNCTION)
    data = write_jsonl(tmp_path / "rows.jsonl", [{"q": "Q"}] * 4)
    function = "train_loader.dataset.preprocessing_fn=pre:f"
    yield [shutil.copy(path, "configs"), model, f"variables.data={data}", function]
    sys.modules.pop("pre", None)


@pytest.mark.parametrize("key", ["train_loader.dataset", "tokenizer.kwargs"])
def test_inspect_finds_both(config, key):
    arguments = ["inspect", *config, f"{key}.chat_template=tools.jinja", "--json", "--strict"]
    result = CliRunner().invoke(app, arguments)
    assert result.exit_code == 0, result.output
    spans = [span["text"] for span in json.loads(result.stdout)["samples"][0]]
    assert spans == ["[user]Q<|im_end|>[assistant]", "A<|im_end|>"]


def test_llmfoundry_train_finds_both_and_exports_the_template(config, tmp_path):
    _, logs, _ = train_yaml(*config, "train_loader.dataset.chat_template=tools.jinja")
    assert logs["tokens/step/total"] == [4 * len("[user]Q.[assistant]A.")]
    (saved,) = tmp_path.glob("output/**/tokenizer_config.json")
    assert json.loads(saved.read_text())["chat_template"] == TEMPLATE


def test_the_stock_loaders_function_is_found_too(config):
    stock = "{name: finetuning, num_workers: 0, drop_last: false}"
    dataset = "{hf_name: json, split: train, decoder_only_format: true, shuffle: false}"
    settings = [f"train_loader={stock}", f"train_loader.dataset={dataset}"]
    settings += ["train_loader.dataset.hf_kwargs.data_files=rows.jsonl"]
    result = CliRunner().invoke(app, ["inspect", *config, *settings])
    assert result.exit_code == 0 and "user: Q" in result.stdout, result.output
