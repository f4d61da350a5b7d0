"""Tiny saved models and data, so that real llm-foundry configs run without a hub."""

import runpy
import sys
import time
from pathlib import Path
from unittest import mock

from llmfoundry import registry
from llmfoundry.command_utils import train_from_yaml

from tests.hosts.composer.support.training import Logs, Probe
from tests.support.templates import byte_tokenizer
from tests.support.tiny import tiny_transformer

ROOT = Path(__file__).parents[4]
NO_SKIPPING = "algorithms.skip_masked_tokens={trim_padding: false, sparse_logits: false}"


def save_tiny_models(folder):
    for name, model_type, options in [
        ("llama", "llama", {}),
        ("teacher", "llama", {"seed": 1}),
        ("t5", "t5", {}),
        ("t5_teacher", "t5", {"seed": 1}),
        ("mixtral", "mixtral", {"output_router_logits": True}),
    ]:
        tiny_transformer(model_type, vocab_size=258, **options).save_pretrained(folder / name)
        byte_tokenizer("<|endoftext|>" if model_type == "t5" else "<|im_end|>").save_pretrained(
            folder / name
        )
    with mock.patch.object(sys, "argv", ["make_data.py", str(folder / "data")]):
        runpy.run_path(str(ROOT / "scripts/make_data.py"), run_name="__main__")
    return folder


def example(hub, name, *overrides):
    """An example YAML, and the overrides that point it at the tiny models."""
    model, data = {
        "t5": ("t5", "orders.jsonl"),
        "packed_chat": ("llama", "chat.jsonl"),
        "mpt_pretrain": ("llama", "text"),
        **dict.fromkeys(["mixture", "dpo", "kto", "ppo", "grpo"], ("llama", "")),
        **dict.fromkeys(["own_loss", "two_rewards"], ("llama", "")),
    }.get(name, ("llama", "orders.jsonl"))
    settings = [f"variables.model={hub / model}", f"variables.data={hub / 'data' / data}"]
    settings += {
        "mpt_pretrain": ["model.vocab_size=258"],
        "distillation": [f"variables.teacher={hub / 'teacher'}"],
    }.get(name, [])
    # With a token for each byte, many of their answers are cut.
    if name in ("quickstart", "distillation", "t5", "dpo", "kto", "own_loss"):
        loaders = ["train_loader", *["eval_loader"] * (name in ("dpo", "kto", "own_loss"))]
        settings += [f"{loader}.dataset.max_lost=0.5" for loader in loaders]
    return [str(ROOT / "yamls" / f"{name}.yaml"), *settings, *overrides]


class Recorder(Probe):
    """Also keeps each step's batch."""

    def fit_start(self, state, logger):
        self.batches = []

    def batch_start(self, state, logger):
        self.batches.append(state.batch)


def train_yaml(path, *overrides, records=True):
    """Run llm-foundry's own train function. Returns the Trainer, the logs and a Recorder.

    Every step's gradient of a full-size model would fill the memory, so turn ``records`` off there.
    """
    registry.loggers.register("test_logs", func=Logs)
    registry.callbacks.register("test_recorder", func=Recorder)
    extras = ["loggers.test_logs={}", "progress_bar=false"]
    extras += ["callbacks.test_recorder={}"] if records else []
    # On several ranks, llm-foundry looks only once a second for the weights that rank 0 loads.
    with mock.patch("llmfoundry.models.hf.hf_base.time", sleep=lambda _: time.sleep(0.01)):
        trainer = train_from_yaml(path, [*overrides, *extras])
    trainer.engine.close()
    found = {type(each): each for each in trainer.state.callbacks}
    return trainer, dict(found[Logs].values), found.get(Recorder)
