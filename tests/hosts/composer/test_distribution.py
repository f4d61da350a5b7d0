"""The whole distribution: its public names, and installing it."""

import inspect
import os
import re
import subprocess
import sys

import pytest
import typer

import composer_masking
from composer_masking.cli import app
from composer_masking.hosts.composer.link import TRAINER_NAMES
from tests.data.support import write_jsonl
from tests.support.commands import ROOT, example
from tests.test_package import SOURCES


def public_surface():
    names = {name: getattr(composer_masking, name) for name in composer_masking.__all__}
    for name in ("assert_microbatch_invariant", "assert_trainer_exact", "show_trained_tokens"):
        names[f"testing.{name}"] = getattr(composer_masking.testing, name)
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


def arguments_in(line):
    name, *arguments = re.split(r"\(|, | |\)$", line)
    return name, [each for each in arguments if each]


def test_every_released_name_and_argument_is_still_there():
    """Changing or removing what is in the record breaks people's programs. Keywords may join."""
    current = dict(map(arguments_in, public_surface()))
    for line in (ROOT / "tests/fixtures/public-api.txt").read_text().splitlines():
        name, released = arguments_in(line)
        assert [each for each in current[name] if each in released] == released, name
        positional = released[: released.index("*")] if "*" in released else []
        assert current[name][: len(positional)] == positional, name
        assert all("=" in each or "--" in each for each in set(current[name]) - set(released)), name


def test_every_name_and_argument_is_recorded():
    """Add a new one to the record, so that the test above guards it from then on."""
    recorded = (ROOT / "tests/fixtures/public-api.txt").read_text().splitlines()
    assert set(public_surface()) - set(recorded) == set()


def test_one_file_touches_the_trainers_private_names():
    private = re.compile("|".join(rf"\b{name}\b" for name in TRAINER_NAMES if name[0] == "_"))
    assert [path.name for path in SOURCES if private.search(path.read_text())] == ["link.py"]


def runner_in(folder):
    left_out = ("VIRTUAL_ENV", "PYTHONPATH", "LOCAL_RANK")  # llm-foundry's `train` leaves the last.
    environment = {key: value for key, value in os.environ.items() if key not in left_out}

    def run(*command, status=0):
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout + done.stderr

    return run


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
    run, location = runner_in(tmp_path), f"git+{ROOT.as_uri()}"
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
    assert "PASS" in run(programs / "composer-masking", "check", *config)
    (tmp_path / "rewards.py").write_text("def length(completions): return [*map(len, completions)]")
    reward = "algorithms.policy_optimization.reward=rewards:length"
    for name, *more in [["quickstart"], ["mixture"], ["dpo"], ["grpo", reward]]:
        config = example(tiny_hub, name, "max_duration=1ba", *more)
        assert "1 step, " in run(programs / "llmfoundry", "train", *config)
    write_jsonl(tmp_path / "rows.jsonl", [{"text": f"Row {n}."} for n in range(30)])
    init = [programs / "composer-masking", "init", tiny_hub / "llama", "rows.jsonl", "--lora"]
    (tmp_path / "train.yaml").write_bytes(subprocess.check_output(init, cwd=tmp_path))
    assert "The merged model is in" in run(programs / "composer-masking", "train", "train.yaml")


BESIDE_TRL = """
import composer_masking
from tests.hosts.transformers.test_same_run import test_the_examples
test_the_examples("README.md")
assert "site-packages" in composer_masking.__file__
"""


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installing_the_core_beside_trl_changes_no_version(tmp_path, source):
    run, location = runner_in(tmp_path), f"git+{ROOT.as_uri()}#subdirectory=core"
    run("git", "clone", "--quiet", ROOT, "source")
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", ".", "source/core")
        location = next(tmp_path.glob("*.whl")).as_uri()
    run(sys.executable, "-m", "uv", "venv", "--python", sys.executable, "fresh")

    def pip(command, *arguments):
        options = ["--quiet", "--python", "fresh/bin/python"]
        return set(
            run(sys.executable, "-m", "uv", "pip", command, *options, *arguments).split("\n")
        )

    pip("install", "trl", "peft", "pytest")
    before = pip("freeze")
    pip("install", f"composer-masking-core @ {location}")
    assert before < pip("freeze") and not any("mosaicml" in line for line in pip("freeze"))
    for name in ("tests", "README.md"):
        (tmp_path / "source" / name).rename(tmp_path / name)
    run("fresh/bin/python", "-c", BESIDE_TRL)
    missing = run("fresh/bin/python", "-c", "from composer_masking import Distillation", status=1)
    assert "install composer-masking in place of composer-masking-core" in missing


TINY_QWEN = """
import sys; sys.path.append("source")
from tests.hosts.transformers.training.support import REWARD, saved
from tests.support.commands import CHATS, PAIRS, Path, write_jsonl
saved("qwen3_5")
Path("rewards.py").write_text(REWARD)
for name, rows in {"chats": CHATS, "pairs": PAIRS, "prompts": [{"prompt": "Hi."}] * 8}.items():
    write_jsonl(Path(f"{name}.jsonl"), rows)
"""
LOGGERS = ["loggers.wandb.project=tests", "loggers.mlflow.tracking_uri=sqlite:///runs.db"]


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_train_extra_takes_qwen_through_qlora_dpo_and_grpo(tmp_path, monkeypatch, source):
    for name, value in {"WANDB_MODE": "offline", "MLFLOW_DISABLE_TELEMETRY": "true"}.items():
        monkeypatch.setenv(name, value)
    run, location = runner_in(tmp_path), f"git+{ROOT.as_uri()}#subdirectory=core"
    run("git", "clone", "--quiet", ROOT, "source")
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", ".", "source/core")
        location = next(tmp_path.glob("*.whl")).as_uri()
    run(ROOT / ".venv-trl/bin/python", "-c", TINY_QWEN)
    run(sys.executable, "-m", "uv", "venv", "--python", sys.executable, "fresh")
    install = [sys.executable, "-m", "uv", "pip", "install", "--python", "fresh/bin/python"]
    run(*install, f"composer-masking-core[train] @ {location}")
    program, model = tmp_path / "fresh/bin/composer-masking", "base"
    for data, *options in [["chats"], ["pairs"], ["prompts", "--reward", "rewards:length"]]:
        init = [program, "init", model, f"{data}.jsonl", "--qlora", *options]
        (tmp_path / "train.yaml").write_bytes(subprocess.check_output(init, cwd=tmp_path))
        summary = run(program, "train", "train.yaml", "max_duration=2ba")
        model = re.search(r"The merged model is in (.*)/model", summary)[1]
    assert "Example 1" in run(program, "inspect", "train.yaml")
    assert "PASS" in run(program, "check", "train.yaml", "--steps", "1", "--rows", "2")
    if source == "wheel":
        run(*install, "wandb", "mlflow")
        run(program, "train", "train.yaml", "max_duration=1ba", "run_name=logged", *LOGGERS)
        (offline,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
        assert all(b"policy/kl" in path.read_bytes() for path in (offline, tmp_path / "runs.db"))
