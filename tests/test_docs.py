"""The Python and YAML in the README and the docs really run."""

import copy
import re

import pytest
import yaml
from composer import Trainer
from llmfoundry.utils.builders import build_algorithm, build_callback

from tests.support import batches, models
from tests.support.foundry import ROOT
from tests.support.reference import language_model_reference

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def snippets(language):
    return [
        pytest.param(code, id=page.name)
        for page in PAGES
        for code in re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)
    ]


@pytest.mark.parametrize("code", snippets("python"))
def test_python_trains_exactly_or_asserts_its_own_result(code, monkeypatch):
    batch, fitted, fit = batches.causal(), [], Trainer.fit
    given = {"model": models.build_model("llama"), "batch": batch, "loader": [batch]}
    given["body"] = models.build_model(models.tensor_loss)

    def fit_and_keep(trainer, **options):
        model = copy.deepcopy(trainer.state.model)
        fit(trainer, **options)
        fitted.append((model, trainer.state.total_loss_dict["loss/train/total"]))

    monkeypatch.setattr(Trainer, "fit", fit_and_keep)
    exec(code, given)
    for name, function in list(given.items()):
        if name.startswith("test_"):
            function()
    assert fitted or "\nassert " in code
    for model, loss in fitted:
        assert loss == pytest.approx(language_model_reference(model, batch).losses["total"], 1e-5)


@pytest.mark.parametrize("code", snippets("yaml"))
def test_yaml_builds(code):
    builders = {"algorithms": build_algorithm, "callbacks": build_callback}
    config = yaml.safe_load(code)
    built = [builders[section](*item) for section in config for item in config[section].items()]
    assert {type(each).__module__.partition(".")[0] for each in built} == {"composer_masking"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []
