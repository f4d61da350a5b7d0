"""A config that cannot train does not pass, and one that can is checked as it trains."""

import pytest
import torch
from llmfoundry import registry

from composer_masking import MaskingError
from composer_masking.audit.check import adapting
from composer_masking.audit.report import CheckRequest
from composer_masking.audit.yamls.precheck import precheck_before_imports
from composer_masking.audit.yamls.reading import read_config
from composer_masking.hosts.composer.check.replay import Replayer
from tests.hosts.composer.test_cli import assert_bad_input
from tests.support.commands import ROOT, report, run


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("optimizer.name=adamw_typo", "'adamw_typo' is not registered"),
        ("optimizer.lrr=1", "did you mean 'lr'?"),
        ("optimizer.lr=-1", "optimizer: "),
        ("precision=bf61", "precision is 'bf61'"),
        ("max_duration=2epochs", "as in 2ep"),
        ("scheduler.name=constant_warmup", "did you mean 'constant_with_warmup'?"),
        ("scheduler={name: cosine_with_warmup, t_warmup: 5tok}", "scheduler: "),
        ("eval_loader.dataset.sources.orders=/no/eval.jsonl", "/no/eval.jsonl"),
        ("fsdp_config.shardin_strategy=FULL_SHARD", "did you mean 'sharding_strategy'?"),
        ("algorithms=null", "loss_token_weighting"),
        ("tokenizer.name=/no/tokenizer", "'/no/tokenizer', which is tokenizer.name"),
        (
            "model.pretrained_model_name_or_path=/no/model",
            "'/no/model', which is model.pretrained_model_name_or_path",
        ),
    ],
)
def test_a_config_that_cannot_train(tiny_hub, override, message):
    assert_bad_input(run("check", tiny_hub, "mixture", override), message)


def test_a_bad_row_in_the_eval_data(tiny_hub, tmp_path):
    (tmp_path / "eval.jsonl").write_text('{"prompt": "a", "response": "b", "weight": -1}')
    override = f"eval_loader.dataset.sources.orders={tmp_path / 'eval.jsonl'}"
    assert_bad_input(run("check", tiny_hub, "mixture", override), "eval.jsonl, line 1")


def test_config_transforms_are_applied(tiny_hub, monkeypatch):
    transforms = {**registry.config_transforms.get_all(), "stock": lambda c: c | {"algorithms": {}}}
    monkeypatch.setattr(registry.config_transforms, "get_all", lambda: transforms)
    monkeypatch.setattr(registry.config_transforms, "get", transforms.get)
    assert report("check", tiny_hub, "t5", "--steps", 1, status=1)["causes"]


def test_one_size_that_cuts_nothing_is_no_pass(tiny_hub):
    whole = ["device_train_microbatch_size=8", "--microbatch-size", 8, "--steps", 1]
    stock = report("check", tiny_hub, "t5", "algorithms=null", *whole, status=1)
    assert [each["passed"] for each in stock["comparisons"]] == [True, False]
    assert stock["depends_on_the_cut"]
    exact = report("check", tiny_hub, "t5", *whole)
    assert len({each["microbatches"] for each in exact["comparisons"]}) == 2


def test_the_configs_own_size_and_stages_are_run_and_the_rest_is_named(tiny_hub):
    settings = ["device_train_microbatch_size=3", "--microbatch-size", 1, "--steps", 1]
    found = report("check", tiny_hub, "quickstart", "compile_config={}", *settings)
    assert {1, 3} <= {each["microbatch_size"] for each in found["comparisons"]}
    assert {"flat rows", "the chunked head"} <= set(found["ran"])
    assert "torch.compile, which --compile keeps" in found["not_covered"]


@pytest.mark.slow
def test_compilation_is_kept_on_request(tiny_hub):
    settings = ["compile_config={backend: aot_eager}", "--compile", "--steps", 1, "--rows", 4]
    found = report("check", tiny_hub, "quickstart", *settings)
    assert not any("compile" in each for each in found["not_covered"] + found["replaced"])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mixture", "distillation", "dpo", "ppo"])
def test_two_ranks_use_the_configs_fsdp(tiny_hub, name):
    settings = ["fsdp_config={sharding_strategy: FULL_SHARD}", "--world-size", 2, "--steps", 1]
    assert {"FSDP", "balancing"} <= set(report("check", tiny_hub, name, *settings)["ran"])


@pytest.mark.parametrize(("precision", "is_kept"), [("amp_bf16", True), ("fp32", False)])
def test_on_a_gpu_flash_attention_goes_with_half_precision(precision, is_kept):
    config = read_config(ROOT / "yamls/gpu_fsdp.yaml", [f"precision={precision}"])
    adapting.adapt(config, None, CheckRequest(ROOT, []), on_gpu=True)
    assert config["precision"] == precision
    assert bool(config["model"].get("use_flash_attention_2")) == is_kept


def test_tf32_is_off_in_the_replays_and_back_afterwards(tiny_hub, monkeypatch):
    seen, replay = [], Replayer.run

    def watch(*arguments, **options):
        seen.append(torch.backends.cuda.matmul.allow_tf32 or torch.backends.cudnn.allow_tf32)
        return replay(*arguments, **options)

    monkeypatch.setattr(Replayer, "run", watch)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    report("check", tiny_hub, "quickstart", "--steps", 1)
    assert (set(seen), torch.backends.cudnn.allow_tf32) == ({False}, True)


@pytest.mark.parametrize(
    ("key", "arguments"),
    [
        ("loss_token_weighting", {"reduction": "?"}),
        ("skip_masked_tokens", {"chunk_logits": "no"}),
        ("distillation", {"teacher": {"name": "hf_t5"}, "divergence": "?"}),
        ("distillation", {}),
        ("preference_tuning", {"objective": "ppo"}),
        ("preference_tuning", {"objective": "kto", "label_smoothing": 0.1}),
        ("policy_optimization", {"objective": "ppo", "reward": "builtins:len", "gamma": 2}),
    ],
)
def test_the_quick_check_refuses_an_argument_in_the_algorithms_own_words(key, arguments):
    config = read_config(ROOT / "yamls/quickstart.yaml", []) | {"algorithms": {key: arguments}}
    with pytest.raises(MaskingError) as early:
        precheck_before_imports(config, "check")
    with pytest.raises(MaskingError) as late:
        registry.algorithms.get(key)(**arguments)
    assert str(early.value) == str(late.value)
