"""The default reference is where the run started, also after a resume."""

import io
import math
import shutil

import peft
import pytest
import torch
import transformers

from composer_masking import MaskingError, PreferenceTuning
from composer_masking.hosts.composer import reference
from composer_masking.hosts.composer.reference import ReferenceOrigin
from tests.hosts.composer.support.foundry import train_yaml
from tests.hosts.composer.support.models import build_model
from tests.hosts.composer.support.training import make_trainer
from tests.hosts.composer.tuning.support import config, key_of, run, sharding
from tests.support.batches import causal
from tests.support.commands import ROOT, example, report
from tests.support.reference import relative_error

LEARNING = ["optimizer.lr=0.01", "scheduler.t_warmup=0ba", "eval_loader=null"]
LORA = "model.peft_config={peft_type: lora, task_type: CAUSAL_LM, target_modules: [q_proj]}"
WEIGHTS_ONLY = "load_weights_only=true"
FIRST_LOSS = pytest.approx(math.log(2), abs=1e-5)


def dpo(hub, folder):
    return [*config(hub, folder, "dpo", has_reference=False), *LEARNING]


def fine_tune(hub, folder, *settings, ranks=None, fsdp=None):
    """Two steps of cross-entropy. Returns the setting that loads them."""
    arguments = example(hub, "quickstart", "max_duration=2ba", "max_seq_len=64", *LEARNING)
    arguments += [f"save_folder={folder}/sft", "save_interval=2ba", *settings]
    ranks.run(train_plainly, arguments, fsdp) if ranks else train_plainly(arguments, fsdp)
    return f"load_path={min(folder.glob('sft/latest*'))}"


def train_plainly(arguments, fsdp):
    with sharding(fsdp) as settings:
        train_yaml(*arguments, *settings)


@pytest.fixture(scope="module")
def starts(tiny_hub, tmp_path_factory):
    """The settings for each way to start from a fine-tune."""
    folder = tmp_path_factory.mktemp("starts")
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_hub / "llama")
    lora = peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules=["v_proj"], init_lora_weights=False
    )
    peft.get_peft_model(model, lora).save_pretrained(folder / "adapter")
    whole, adapter = fine_tune(tiny_hub, folder), fine_tune(tiny_hub, folder / "lora", LORA)
    return {
        "pretrained adapter": [f"model.pretrained_lora_id_or_path={folder / 'adapter'}"],
        "whole": [whole],
        "weights only": [whole, WEIGHTS_ONLY],
        "whole adapter": [LORA, adapter],
        "adapter's weights only": [LORA, adapter, WEIGHTS_ONLY, "load_strict_model_weights=false"],
        "new adapter": [LORA],
    }


def ways(*quick, slow):
    slow = (pytest.param(way, marks=pytest.mark.slow) for way in slow)
    return pytest.mark.parametrize("way", [*quick, *slow])


def saving(folder):
    return [f"save_folder={folder}/dpo", "save_interval=1ba", "run_name=a", "autoresume=true"]


@ways(
    "pretrained adapter",
    "weights only",
    slow=["whole", "new adapter", "whole adapter", "adapter's weights only"],
)
def test_the_first_loss_is_ln_2_and_a_resume_changes_nothing(tiny_hub, tmp_path, starts, way):
    arguments = [*dpo(tiny_hub, tmp_path), *starts[way]]
    unbroken = run(*arguments, "max_duration=5ba")
    assert unbroken.logs["loss/train/dpo"][0] == FIRST_LOSS != unbroken.logs["loss/train/dpo"][-1]
    assert (unbroken.is_frozen_sharded is None) == (way == "new adapter")  # It needs no copy.

    run(*arguments, *saving(tmp_path), "max_duration=3ba")
    run(*arguments, *saving(tmp_path), "max_duration=4ba")
    by_hand = [f"load_path={tmp_path}/dpo/latest-rank0.pt", "load_weights_only=false"]
    resumed = run(*arguments, *by_hand, "max_duration=5ba")
    assert len(resumed.gradients) == 1 and torch.equal(resumed.weights, unbroken.weights)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fsdp", "setting"),
    [
        (None, "seed=17"),
        (1, "fsdp_config.state_dict_type=full"),
        (1, "fsdp_config.state_dict_type=sharded"),
        (1, "fsdp_config={load_monolith_rank0_only: true, sync_module_states: true}"),
        (2, "fsdp_config.state_dict_type=sharded"),
    ],
)
def test_on_two_ranks(tiny_hub, tmp_path, two_ranks, fsdp, setting):
    start = fine_tune(tiny_hub, tmp_path, setting, ranks=two_ranks, fsdp=fsdp)
    arguments = [*dpo(tiny_hub, tmp_path), setting, start, WEIGHTS_ONLY]
    unbroken, _ = two_ranks.run(run, *arguments, "max_duration=2ba", fsdp=fsdp)
    assert unbroken.logs["loss/train/dpo"][0] == FIRST_LOSS
    for steps in (1, 2):
        settings = [*saving(tmp_path), f"max_duration={steps}ba"]
        resumed, _ = two_ranks.run(run, *arguments, *settings, fsdp=fsdp)
    assert len(resumed.gradients) == 1 and torch.equal(resumed.weights, unbroken.weights)


def test_a_start_that_has_moved_changed_or_gone(tiny_hub, tmp_path):
    start = fine_tune(tiny_hub, tmp_path)
    arguments = [*dpo(tiny_hub, tmp_path), WEIGHTS_ONLY, *saving(tmp_path)]
    run(*arguments, start, "max_duration=1ba")
    shutil.move(tmp_path / "sft", tmp_path / "moved")
    with pytest.raises(MaskingError, match="ep0-ba2-rank0.pt', which is its reference and is gone"):
        run(*arguments, start, "max_duration=2ba")
    assert run(*arguments, start.replace("/sft/", "/moved/"), "max_duration=2ba").gradients

    fine_tune(tiny_hub, tmp_path, "optimizer.lr=0.02")
    shutil.rmtree(tmp_path / "moved")
    with pytest.raises(MaskingError, match="no longer what the run started from"):
        run(*arguments, start, "max_duration=3ba")


def test_a_model_that_is_built_differently_on_resuming_is_refused(tiny_hub, tmp_path):
    arguments = [*dpo(tiny_hub, tmp_path), *saving(tmp_path)]
    run(*arguments)
    with pytest.raises(MaskingError, match="the model as built, which is no longer"):
        run(*arguments, f"variables.model={tiny_hub / 'teacher'}", "max_duration=2ba")


def test_a_second_fit_after_a_refusal_is_refused_too():
    algorithm = PreferenceTuning("dpo")
    trainer = make_trainer(build_model("llama"), [causal()], algorithms=algorithm)
    algorithm.loaded_reference.resume(ReferenceOrigin(checksum=1))
    for _ in range(2):
        with pytest.raises(MaskingError, match="no longer what the run started from"):
            trainer.fit()


def test_another_objective_starts_afresh(tiny_hub, tmp_path):
    run(*dpo(tiny_hub, tmp_path), *saving(tmp_path))
    arguments = config(tiny_hub, tmp_path, "kto", has_reference=False)
    logs = run(*arguments, f"load_path={tmp_path}/dpo/latest-rank0.pt", "max_duration=2ba").logs
    assert logs["preference/reward_chosen"] == [pytest.approx(0, abs=1e-5)]


def test_dropping_a_given_reference_on_resuming_is_pointed_out(tiny_hub, tmp_path):
    run(*config(tiny_hub, tmp_path, "dpo"), *saving(tmp_path))
    with pytest.warns(UserWarning, match="from here on the reference is the checkpoint itself"):
        run(*dpo(tiny_hub, tmp_path), *saving(tmp_path), "max_duration=2ba")


@pytest.mark.parametrize("way", ["weights only", "pretrained adapter"])
def test_version_1_resumes_with_the_reference_that_it_had(tiny_hub, tmp_path, starts, way):
    """That was the base model."""
    arguments = [*dpo(tiny_hub, tmp_path), *starts[way], *saving(tmp_path)]
    run(*arguments)
    path = tmp_path / "dpo/latest-rank0.pt"
    checkpoint = torch.load(path, weights_only=False)
    released = torch.load(ROOT / "tests/fixtures/dpo-state-v1.pt")
    dict(checkpoint["state"]["algorithms"])["PreferenceTuning"].update(released)
    torch.save(checkpoint, path)

    base = f"name: hf_causal_lm, pretrained: true, pretrained_model_name_or_path: {tiny_hub}/llama"
    named = [
        f"{key_of('dpo')}.reference={{{base}}}",
        f"load_path={path}",
        "load_weights_only=false",
    ]
    right = run(*dpo(tiny_hub, tmp_path), *starts[way], *named, "max_duration=3ba")
    with pytest.warns(UserWarning, match="the run goes on with that reference"):
        first = run(*arguments, "max_duration=2ba")
    second = run(*arguments, "max_duration=3ba")
    for ours, theirs in zip(first.gradients + second.gradients, right.gradients, strict=True):
        assert relative_error(ours, theirs) <= 1e-4


def test_a_state_of_format_version_2_still_opens():
    released = torch.load(ROOT / "tests/fixtures/dpo-state-v2.pt")
    algorithm = PreferenceTuning("dpo")
    algorithm.loaded_reference.snapshot(build_model("llama"), None)
    algorithm.load_state_dict(released)
    origin = torch.load(io.BytesIO(released["state"]))["origin"]
    assert vars(algorithm.loaded_reference.origin) == origin and origin["checksum"]


@ways("weights only", slow=["pretrained adapter", "whole adapter"])
def test_check_verifies_the_reference(tiny_hub, tmp_path, starts, monkeypatch, way):
    settings = [*dpo(tiny_hub, tmp_path)[1:], *starts[way], "--steps", 1]
    found = report("check", tiny_hub, "dpo", *settings)
    assert found["passed"] and "load_path" not in str(found["not_covered"])
    monkeypatch.setattr(reference, "adapters_are_idle", lambda model: True)
    monkeypatch.setattr(reference, "_copy_weights", lambda source, target: True)
    found = report("check", tiny_hub, "dpo", *settings, status=1)
    assert [cause["kind"] for cause in found["causes"]] == ["wrong_reference"]


def test_check_says_when_it_cannot_read_the_reference(tiny_hub, tmp_path):
    settings = [*dpo(tiny_hub, tmp_path)[1:], "load_path=s3://bucket/sft.pt", "--steps", 1]
    found = report("check", tiny_hub, "dpo", *settings)
    assert "the weights of load_path, which are the reference" in found["not_covered"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["full", "sharded"])
def test_check_reads_the_reference_under_fsdp(tiny_hub, tmp_path, two_ranks, kind):
    setting = f"fsdp_config.state_dict_type={kind}"
    start = fine_tune(tiny_hub, tmp_path, setting, ranks=two_ranks, fsdp=1)
    settings = [*dpo(tiny_hub, tmp_path)[1:], setting, start, WEIGHTS_ONLY, "--world-size", 2]
    found = report("check", tiny_hub, "dpo", *settings, "--steps", 1)
    assert "FSDP" in found["ran"] and "load_path" not in str(found["not_covered"])
