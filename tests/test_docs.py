"""The Python and YAML in the README and the docs really run."""

import re

import pytest
import yaml
from llmfoundry.utils.builders import build_algorithm, build_callback

from tests.support import batches, models
from tests.support.foundry import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def snippets(language):
    return [
        pytest.param(code, id=page.name)
        for page in PAGES
        for code in re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)
    ]


@pytest.mark.parametrize("code", snippets("python"))
def test_python_runs(code):
    batch = batches.causal()
    given = {"model": models.build_model("llama"), "batch": batch, "loader": [batch]}
    exec(code, given)
    for name, function in list(given.items()):
        if name.startswith("test_"):
            function()
    assert len(given) > 4


@pytest.mark.parametrize("code", snippets("yaml"))
def test_yaml_builds(code):
    builders = {"algorithms": build_algorithm, "callbacks": build_callback}
    config = yaml.safe_load(code)
    built = [builders[section](*item) for section in config for item in config[section].items()]
    assert all(type(each).__module__.startswith("composer_masking.") for each in built)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []
