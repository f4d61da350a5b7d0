import contextlib
import itertools
import json
import signal
from pathlib import Path
from unittest import mock

import safetensors.torch
import transformers

from composer_masking.hosts.transformers.training.stepping import Stepper
from tests.support import sweep
from tests.support.templates import byte_tokenizer

REWARD = "def length(completions): return [sum(each.encode()) / 999 for each in completions]"


def saved(model_type, folder="base", **settings):
    """A tiny model in the class of its released checkpoints, with a tokenizer."""
    settings |= {"vocab_size_per_layer_input": 258} if model_type == "gemma4" else {}
    sweep.tiny_decoder(model_type, vocab_size=258, **settings).save_pretrained(folder)
    byte_tokenizer("<|im_end|>").save_pretrained(folder)
    if model_type in sweep.MULTIMODAL:
        processor = {"image_processor_type": "Qwen2VLImageProcessor", "merge_size": 2}
        Path(folder, "preprocessor_config.json").write_text(json.dumps(processor))
    return folder


@contextlib.contextmanager
def in_step(number, act=lambda stepper: signal.raise_signal(signal.SIGINT)):
    """Press Ctrl-C before the gradient of this call's nth step, or do something else there."""
    own, calls = Stepper.train, itertools.count(1)

    def train(stepper, *args):
        if next(calls) == number:
            act(stepper)
        return own(stepper, *args)

    with mock.patch.object(Stepper, "train", train):
        yield


def kill(stepper):
    raise RuntimeError("killed")


def stored(folder):
    return safetensors.torch.load_file(Path(folder, "model.safetensors"))


def assert_same_export(first, second):
    ours, theirs = (stored(f"output/{name}/model") for name in (first, second))
    assert ours.keys() == theirs.keys() and all(ours[name].equal(theirs[name]) for name in ours)


def loaded(folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    return getattr(transformers, config.architectures[0]).from_pretrained(folder)
