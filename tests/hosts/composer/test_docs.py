"""The Python and YAML in the README and the docs really run."""

import copy
import re
import shutil

import pytest
import yaml
from composer import Trainer
from llmfoundry.data.dataloader import build_dataloader
from llmfoundry.utils.builders import build_algorithm, build_callback, build_logger
from transformers import AutoModelForCausalLM

from tests.data.support import write_jsonl
from tests.hosts.composer.support import models
from tests.hosts.composer.support.foundry import train_yaml
from tests.support import batches
from tests.support.commands import ROOT, blocks, example
from tests.support.reference import language_model_reference
from tests.support.templates import byte_tokenizer
from tests.support.tiny import tiny_transformer

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# Each of these has a test of its own, here or in tests/commands and tests/engine.
_, _, ENGINE, *_ = TESTED_APART = [
    ROOT / f"docs/{name}.md" for name in "tutorial post_training engine loops architecture".split()
]


def snippets(language):
    return [
        pytest.param(code, id=page.name)
        for page in PAGES
        if page not in TESTED_APART
        for code in blocks(page, language)
        if not re.search(r"attach\(|_exact\(trainer|Engine\(", code)  # Those run beside TRL.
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
def test_yaml_builds(code, tmp_path, monkeypatch):
    builders = {"algorithms": build_algorithm, "callbacks": build_callback, "loggers": build_logger}
    config = yaml.safe_load(code)
    if loader := config.get("train_loader"):
        monkeypatch.chdir(tmp_path)
        for source in loader["dataset"]["sources"].values():
            write_jsonl(tmp_path / source["data_files"], [{"prompt": "a", "response": "b"}])
        (batch,) = build_dataloader(loader, byte_tokenizer("<|im_end|>"), 8).dataloader
        assert sorted(batch["loss_mask"][:, 1].tolist()) == [0.5, 0.5, 1]
        return
    built = [builders[section](*item) for section in config for item in config[section].items()]
    assert {type(each).__module__.partition(".")[0] for each in built} == {"composer_masking"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for link, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", page.read_text()):
        target = page.parent / link if link else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]


def test_the_engines_loop_has_the_losses_of_make_train(tiny_hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [
        {"prompt": f"{n} + {n} = ", "response": "is " * (n % 3) + str(2 * n)} for n in range(32)
    ]
    data, printed = write_jsonl(tmp_path / "rows.jsonl", rows), []
    loop, in_float16 = blocks(ENGINE, "python")
    names = {"print": lambda loss, counts: printed.append(loss)}
    exec(loop.replace("HuggingFaceTB/SmolLM2-135M", str(tiny_hub / "llama")), names)
    same = ["train_loader.dataset.shuffle=false", "scheduler.t_warmup=0ba", "max_duration=1ep"]
    _, logs, _ = train_yaml(*example(tiny_hub, "quickstart", f"variables.data={data}", *same))
    assert printed == pytest.approx(logs["loss/train/total"], rel=1e-5) and len(printed) == 4

    before = names["model"].lm_head.weight.clone()
    exec(in_float16, names)
    assert not names["model"].lm_head.weight.equal(before)


@pytest.mark.parametrize("name", ["kto", "ppo"])
def test_the_changelog_gets_the_weights_out_of_an_old_checkpoint(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(ROOT / f"tests/fixtures/{name}-model-checkpoint.pt", "latest-rank0.pt")
    tiny_transformer("gpt2", seed=1).save_pretrained("base")
    exec(*blocks(ROOT / "CHANGELOG.md", "python"), {})
    saved, trained = AutoModelForCausalLM.from_pretrained("trained"), tiny_transformer("gpt2")
    assert all(a.equal(b) for a, b in zip(saved.parameters(), trained.parameters(), strict=True))
