"""Tiny saved models and data, so that real llm-foundry configs run without a hub."""

import time
from unittest import mock

from llmfoundry import registry
from llmfoundry.command_utils import train_from_yaml

from tests.hosts.composer.support.training import Logs, Probe

NO_SKIPPING = "algorithms.skip_masked_tokens={trim_padding: false, sparse_logits: false}"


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
