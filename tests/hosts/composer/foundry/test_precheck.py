"""A mistake in a config gets one line with the nearest real key, before the stack is imported."""

import dataclasses
import inspect
import subprocess
import sys
from importlib.metadata import entry_points

import peft
import pytest
from composer.core import Precision, TimeUnit
from composer.utils import FSDPConfig
from llmfoundry import registry
from llmfoundry.data import StreamingFinetuningDataset, StreamingTextDataset
from llmfoundry.data.finetuning.tasks import dataset_constructor
from llmfoundry.utils.config_utils import TrainConfig
from omegaconf import OmegaConf

from composer_masking import MaskingError
from composer_masking.audit.yamls import schema
from composer_masking.audit.yamls.precheck import precheck_before_imports
from composer_masking.audit.yamls.reading import read_config
from composer_masking.config import OPTIONS
from composer_masking.data.settings import DATASET_KEYS
from composer_masking.hosts.composer.foundry.validation import as_omegaconf
from tests.support.commands import ROOT, example

DATASET = "train_loader.dataset"


def precheck(hub, name, *overrides):
    path, *settings = example(hub, name, *overrides)
    precheck_before_imports(read_config(ROOT / path, settings, is_training=True), "train")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("variables.dta=x", "does not use variables.dta; did you mean 'variables.data'?"),
        ("data=x", "did you mean 'variables.data'?"),
        ("learning_rate=1e-4", "did you mean 'optimizer.lr'?"),
        ("lr=1e-4", "did you mean 'optimizer.lr'?"),
        ("epochs=3", "did you mean 'max_duration'?"),
        ("max_durtion=3ep", "did you mean 'max_duration'?"),
        ("optimiser.lr=1", "key 'optimiser'; did you mean 'optimizer'?"),
        ("max_positions=9", "did you mean 'algorithms.skip_masked_tokens.max_positions'?"),
        ("dataset.val_set_size=0.1", f"did you mean '{DATASET}.validation_fraction'?"),
        (f"{DATASET}.val_set_size=0.1", "did you mean 'validation_fraction'?"),
        (f"{DATASET}.zzz=1", "has no argument 'zzz'; the nearest is"),
        (f"{DATASET}.preprocessing_fn=nowhere:f", "there is no module 'nowhere'"),
        (f"{DATASET}.chat_template=none.jinja", "neither a Jinja template nor a file"),
        ("tokenizer.kwargs.chat_template=none.jinja", "neither a Jinja template nor a file"),
        ("train_loader.holdout=true", "has no validation_fraction"),
        ("train_loader.num_worker=2", "did you mean 'num_workers'?"),
        ("train_loader.name=masked_finetunning", "did you mean 'masked_finetuning'?"),
        ("optimizer.learning_rate=1", "did you mean 'lr'?"),
        ("optimizer.lr=fast", "give a number"),
        ("optimizer.name=decoupled_adam", "did you mean 'decoupled_adamw'?"),
        ("scheduler.warmup_steps=1", "did you mean 't_warmup'?"),
        ("scheduler.t_warmup=10steps", "as in 2ep or 100ba"),
        ("model.peft_config.lora_r=8", "did you mean 'r'?"),
        ("model.peft_config.r=8", "peft_type is None; use one of 'lora'"),
        ("model=gpt2", "model is 'gpt2'; write `name: value` lines under it"),
        ("tokenizer.kwarg={}", "did you mean 'kwargs'?"),
        ("callbacks.lr_moniter={}", "did you mean 'lr_monitor'?"),
        ("algorithms.lr_monitor={}", "it belongs under callbacks:"),
        ("eval_first=maybe", "use true or false"),
        ("seed=one", "use a whole number"),
        ("max_duration=null", "the config has no max_duration"),
        ("load_path=no/such.pt", "load_path names 'no/such.pt', which does not exist"),
        ("variables.model=./no/model", "which is model.pretrained_model_name_or_path"),
        ("max_seq_len=${variables.dat}", "not found; did you mean 'variables.data'?"),
        ("seed=[1", "cannot apply the override 'seed=[1'"),
        ("seed=${", "cannot apply the override"),
        ("model=[1]", "cannot apply the override"),
    ],
)
def test_a_mistake_gets_one_short_line(tiny_hub, monkeypatch, override, message):
    monkeypatch.setitem(sys.modules, "llmfoundry", sys.modules["llmfoundry"])
    del sys.modules["llmfoundry"]  # As in the command.
    with pytest.raises(MaskingError) as raised:
        precheck(tiny_hub, "chat", override)
    assert message in str(raised.value)
    assert "\n" not in str(raised.value) and len(str(raised.value)) < 250


@pytest.mark.parametrize("key", ["val_set_size", "validation_fraction"])
def test_our_key_under_their_loader(tiny_hub, key):
    with pytest.raises(MaskingError, match="masked_finetuning, with 'validation_fraction'"):
        precheck(tiny_hub, "quickstart", f"{DATASET}.{key}=0.1")


def test_a_misspelt_path_is_told_the_nearest(tiny_hub):
    with pytest.raises(MaskingError) as raised:
        precheck(tiny_hub, "chat", f"variables.data={tiny_hub}/data/chats.jsonl")
    assert f"did you mean '{tiny_hub}/data/chat.jsonl'?" in str(raised.value)


def test_a_new_variable_may_be_set_where_something_uses_it(tiny_hub):
    path, *overrides = example(tiny_hub, "chat", "variables.n=3", "seed=${variables.n}")
    assert read_config(ROOT / path, overrides)["seed"] == 3


def test_text_that_looks_like_an_interpolation_is_resolved_only_once():
    config = {"a": ["${b}", r"\${b}", r"\\ $ {"], "b": 1}
    assert OmegaConf.to_container(as_omegaconf(config), resolve=True) == config


@pytest.mark.parametrize(
    ("command", "override"),
    [
        ("check", "algorithms.loss_token_weighting.reducton=x"),
        ("inspect", "algorithms.skip_maskd_tokens={}"),
        ("inspect", "train_loader={name: masked_finetuning, dataset: {too_lnog: drop}}"),
        ("train", "variables.data=/no/such/data.jsonl"),
        ("train", "learning_rate=1e-4"),
    ],
)
def test_a_mistake_is_named_before_the_stack_is_imported(tiny_hub, tmp_path, command, override):
    start = [sys.executable, "-X", "importtime", "-m", "composer_masking", command]
    arguments = example(tiny_hub, "quickstart", override)
    done = subprocess.run([*start, *arguments], capture_output=True, text=True, cwd=tmp_path)
    *timings, message = done.stderr.splitlines()
    assert (done.returncode, done.stdout, message[:6]) == (2, "", "Error:")
    assert all(line.startswith("import time:") for line in timings)
    imported = {line.rpartition("|")[2].strip() for line in timings}
    assert "omegaconf" in imported and not list(tmp_path.iterdir())
    assert not imported & {"torch", "composer", "transformers", "llmfoundry"}


def names_of(record):
    return {each.name for each in dataclasses.fields(record) if not each.name.startswith("_")}


def test_the_tables_of_keys_are_the_stacks():
    for key, options in OPTIONS.items():
        assert issubclass(entry_points(group=f"llmfoundry_{options.section}")[key].load(), options)
    assert set(schema.PRECISIONS) == {each.value for each in Precision}
    assert set(schema.TIME_UNITS) == {each.value for each in TimeUnit}
    assert set(schema.TRAIN_KEYS) == names_of(TrainConfig)
    for keys, kind in [(schema.SWITCHES, bool), (schema.INTEGERS, int)]:
        assert set(keys) == {key for key, its in TrainConfig.__annotations__.items() if its is kind}
    assert set(schema.FSDP_KEYS) == names_of(FSDPConfig)
    assert set(schema.LORA_KEYS) == names_of(peft.LoraConfig)
    readers = (StreamingFinetuningDataset, StreamingTextDataset, dataset_constructor.build_from_hf)
    theirs = {name for reader in readers for name in inspect.signature(reader).parameters}
    theirs -= {"tokenizer", "kwargs", "dataset_name", "mapping_fn"}
    assert theirs <= {*DATASET_KEYS, *schema.THEIR_DATASET_KEYS} - {*schema.OUR_DATASET_KEYS}


@pytest.mark.parametrize("kind", schema.REGISTRIES)
def test_the_tables_of_names_are_the_stacks(kind):
    known = getattr(registry, kind).get_all()
    known |= registry.callbacks_with_config.get_all() if kind == "callbacks" else {}
    packages = ("composer", "llmfoundry")
    theirs = {name for name, built in known.items() if built.__module__.split(".")[0] in packages}
    assert schema.REGISTRIES[kind].keys() == theirs
    for name, arguments in schema.REGISTRIES[kind].items():
        build = known[name]
        if name == "hf_t5":  # llm-foundry's mark for an experiment hides the signature.
            build = inspect.getclosurevars(build.__init__).nonlocals["original_init"]
        given = {"self", "name", "tokenizer", "params", "device_batch_size"}
        if arguments is not None:
            assert set(arguments.split()) == inspect.signature(build).parameters.keys() - given
