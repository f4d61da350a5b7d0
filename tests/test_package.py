"""The package's shape: its public names, the direction of its imports, and its wheel."""

import ast
import inspect
import os
import re
import subprocess
import sys

import pytest
import typer

import composer_masking
from composer_masking.cli import app
from composer_masking.trainer.link import TRAINER_NAMES
from tests.support.foundry import ROOT, example

SOURCES = sorted((ROOT / "composer_masking").rglob("*.py"))
LAYERS = [
    {"errors", "masks", "counting", "reductions", "metrics"},
    {"objectives"},
    {"data_spec", "step"},
    {"models"},
    {"algorithms"},
    {"callbacks"},
    {"audit"},
    {"testing", "cli", "__main__", "__init__"},
]


def public_surface():
    names = {name: getattr(composer_masking, name) for name in composer_masking.__all__}
    names["testing.assert_microbatch_invariant"] = (
        composer_masking.testing.assert_microbatch_invariant
    )
    for name, value in names.items():
        if name == "MaskingError":
            yield f"{name}({value.__base__.__name__})"
            continue
        parameters = inspect.signature(value).parameters.values()
        bare = [each.replace(annotation=each.empty) for each in parameters]
        yield f"{name}{inspect.Signature(bare)}"
    for name, command in typer.main.get_command(app).commands.items():
        yield " ".join(
            [name, *(flag for each in command.params for flag in each.opts + each.secondary_opts)]
        )


def test_the_public_names_and_signatures_are_as_recorded():
    """Add to the record freely. Changing or removing what is in it breaks people's programs."""
    assert (
        list(public_surface()) == (ROOT / "tests/fixtures/public-api.txt").read_text().splitlines()
    )


def layer_of(name):
    return next(number for number, names in enumerate(LAYERS) if name in names)


@pytest.mark.parametrize("path", SOURCES, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_imports_point_one_way(path):
    part = path.relative_to(ROOT / "composer_masking").parts[0].removesuffix(".py")
    for node in ast.walk(ast.parse(path.read_text())):
        modules = [node.module] if isinstance(node, ast.ImportFrom) else []
        modules += [each.name for each in node.names] if isinstance(node, ast.Import) else []
        for package, *inner in (module.split(".") for module in modules):
            if package == "composer_masking":
                assert layer_of(inner[0]) <= layer_of(part)
            elif package == "composer":
                assert layer_of(part) >= layer_of("step")
            elif package == "llmfoundry":
                assert part == "audit" or path.name == "teacher.py"


def test_one_file_touches_the_trainers_private_names():
    private = re.compile("|".join(rf"\b{name}\b" for name in TRAINER_NAMES if name[0] == "_"))
    assert [path.name for path in SOURCES if private.search(path.read_text())] == ["attach.py"]


PLAIN_COMPOSER = """
import importlib.resources, importlib.util, torch, composer, composer_masking as cm
assert importlib.util.find_spec("llmfoundry") is None
assert (importlib.resources.files(cm) / "py.typed").is_file()

class Model(composer.ComposerModel):
    shift_labels = False
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(4, 4)
    def forward(self, batch):
        return self.table(batch["input_ids"])
    def loss(self, logits, batch):
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten())

batch = {"input_ids": torch.tensor([[0, 1], [2, 3]]), "labels": torch.tensor([[1, -100], [2, 0]])}
cm.testing.assert_microbatch_invariant(Model(), batch, algorithms=[cm.LossTokenWeighting()])
"""


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installing_outside_the_checkout_without_pins(tiny_hub, tmp_path, source):
    environment = {key: value for key, value in os.environ.items() if key != "VIRTUAL_ENV"}

    def run(*command, status=0):
        done = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout + done.stderr

    location = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run("git", "clone", "--quiet", ROOT, "source")
        run(sys.executable, "-m", "build", "--wheel", "--outdir", ".", "source")
        location = next(tmp_path.glob("*.whl")).as_uri()
    run(sys.executable, "-m", "uv", "venv", "--python", sys.executable, "fresh")
    programs = tmp_path / "fresh/bin"
    install = [sys.executable, "-m", "uv", "pip", "install", "--python", programs / "python"]
    config = example(tiny_hub, "quickstart", "max_duration=1ba")

    run(*install, f"composer-masking @ {location}")
    run(programs / "python", "-c", PLAIN_COMPOSER)
    assert "'foundry' extra" in run(programs / "composer-masking", "check", *config, status=2)
    run(*install, f"composer-masking[foundry] @ {location}")
    assert "tokens/step/loss_generating" in run(programs / "llmfoundry", "train", *config)
    assert "PASS" in run(programs / "composer-masking", "check", *config)
