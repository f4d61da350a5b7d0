"""The package's shape: the direction of its imports, and what needs Composer."""

import ast
import graphlib
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import composer_masking

ROOT = Path(__file__).parents[1]
SOURCES = sorted((ROOT / "composer_masking").rglob("*.py"))
LAYERS = [
    {"errors", "patching", "terminal", "batches", "config", "distributed", "lookup", "launch"},
    {"masks", "counting", "reductions", "metrics", "precision"},
    *({name} for name in "plan models attention loss heads engine objectives data".split()),
    *({name} for name in "audit train hosts commands".split()),
    {"testing", "cli", "__main__", "__init__"},
]
COMPOSERS_HOST = "composer_masking.hosts.composer."
# The loader imports these late: remote stores, and llm-foundry's registered preprocessors.
EXTRAS = f"{COMPOSERS_HOST}extras"


def layer_of(name):
    return next(number for number, names in enumerate(LAYERS) if name in names)


def name_of(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts)


MODULES = {name_of(path): path for path in SOURCES}


def imports_of(source):
    """Every module that this text imports, inside functions and for type checking too."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (each.name for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level
            submodules = {f"{node.module}.{each.name}" for each in node.names} & MODULES.keys()
            yield from submodules or [node.module]


IMPORTS = {name: set(imports_of(path.read_text())) for name, path in MODULES.items()}


@pytest.mark.parametrize("name", MODULES)
def test_imports_point_one_way(name):
    part = name.split(".")[1]
    for module in IMPORTS[name] - {EXTRAS}:
        package, *inner = module.split(".")
        if package == "composer_masking":
            assert layer_of(inner[0]) <= layer_of(part)
        elif package in ("composer", "llmfoundry"):
            assert name.startswith(COMPOSERS_HOST)


IMPORT_ALL = """
import importlib, sys
sys.modules.update(dict.fromkeys(["composer", "llmfoundry", "streaming"]))
for name in sys.argv[1:]:
    importlib.import_module(name)
"""


def test_nothing_outside_composers_host_needs_composer_or_llm_foundry():
    needs_more = (COMPOSERS_HOST, "composer_masking.data.streams", "composer_masking.__main__")
    names = [name for name in MODULES if not name.startswith(needs_more)]
    done = subprocess.run(
        [sys.executable, "-c", IMPORT_ALL, *names], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


def test_no_import_cycle_even_inside_a_folder():
    assert MODULES.keys() <= set(graphlib.TopologicalSorter(IMPORTS).static_order())
    back = set(imports_of("def late():\n    from composer_masking.plan import plan"))
    with pytest.raises(graphlib.CycleError):
        graphlib.TopologicalSorter({**IMPORTS, "composer_masking.counting": back}).prepare()


def test_the_checkers_reference_shares_only_the_mask_rule():
    reference = "composer_masking.audit.check.reference"
    imported = {each for name in IMPORTS if name.startswith(reference) for each in IMPORTS[name]}
    ours = {each for each in imported if each.startswith("composer_masking.")}
    shared = {each.partition(".")[2] for each in ours if not each.startswith(reference)}
    assert shared == {"batches", "config", "counting", "errors", "masks"}


def test_the_core_distribution_has_the_same_version_and_no_upper_bound():
    full, core = (
        tomllib.loads((folder / "pyproject.toml").read_text())["project"]
        for folder in (ROOT, ROOT / "core")
    )
    assert full["version"] == composer_masking.__version__ and core["dynamic"] == ["version"]
    assert not any("<" in each or "mosaicml" in each for each in core["dependencies"])
