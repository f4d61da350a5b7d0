"""One rank of `composer-masking train`: llm-foundry's own run, which can stop and go on."""

import sys
from contextlib import ExitStack
from typing import Any

from composer import Trainer
from composer.utils import dist
from llmfoundry.command_utils import train

from composer_masking.audit.yamls.models import loading_whole_models, use_the_login
from composer_masking.distributed import on_rank_zero
from composer_masking.errors import NotFinite
from composer_masking.hosts.composer.export import ModelExport
from composer_masking.hosts.composer.foundry.checkpointing import (
    KeepsAGoodCheckpoint,
    StopOnSignal,
    Stopped,
)
from composer_masking.hosts.composer.foundry.validation import (
    as_omegaconf,
    require_few_lost,
    validate,
)
from composer_masking.hosts.composer.run_summary import RunSummary, share_done
from composer_masking.patching import patched
from composer_masking.terminal import say
from composer_masking.train import guards
from composer_masking.train.folder import PLOT, Claim, digests_of_model


def fit(config: dict[str, Any], claim: Claim) -> int | None:
    """Run a config. Return the number of any signal that has stopped it."""
    trainers: list[Trainer] = []
    with (
        guards.showing_warnings(has_adapter=bool(config["model"].get("peft_config"))),
        ExitStack() as stack,
    ):

        def make_trainer(**arguments: Any) -> Trainer:
            on_rank_zero(lambda: claim.require_same_model(digests_of_model(arguments["model"])))
            trainers.append(_ResumableTrainer(claim, **arguments))
            stack.enter_context(StopOnSignal(trainers[0]).listening())
            return trainers[0]

        use_the_login(config)
        validate(config, "train")  # It imports the code_paths, which need not run twice.
        if not claim.is_resumed:
            guards.require_gentle_decay(config["optimizer"])
            require_few_lost(config)
        signal = None
        try:
            # llm-foundry builds a Trainer and fits it in one call.
            building = patched(sys.modules[train.__module__], Trainer=make_trainer)
            with building, loading_whole_models(config):
                train(as_omegaconf({**config, "code_paths": []}))
        except Stopped as stopped:
            signal = stopped.number
        except BaseException:
            for summary in _callbacks(trainers, RunSummary):
                summary.abandon()
            raise
        trainers[0].close()  # That prints the summary.
    (summary,) = _callbacks(trainers, RunSummary)
    if dist.get_global_rank() == 0:
        summary.draw(claim.folder / PLOT)
    return signal


class _ResumableTrainer(Trainer):
    """A Trainer that can also resume a run that has ended, or one that has diverged."""

    def __init__(self, claim: Claim, **arguments: Any) -> None:
        groups = arguments["optimizers"].param_groups
        rates = [group["lr"] for group in groups]
        super().__init__(**arguments)
        self._claim = claim
        if claim.is_resumed:
            guards.restore_rates(self.state.optimizers[0], self.state.schedulers, rates)

    def fit(self, **arguments: Any) -> None:
        keeper = KeepsAGoodCheckpoint(self.state)
        self.state.callbacks.insert(0, keeper)
        try:
            self._fit_or_sum_up(**arguments)
        except NotFinite as error:
            if error.blames_the_weights:
                keeper.go_back()
            raise guards.note_divergence(error, self._claim, self.state.optimizers[0]) from None
        except Stopped:
            keeper.accept_the_latest()
            raise
        keeper.accept_the_latest()
        on_rank_zero(lambda: self._claim.note(has_diverged=False))

    def _fit_or_sum_up(self, **arguments: Any) -> None:
        state = self.state
        if share_done(state) < 1:
            if state.timestamp.batch > 0:
                say(f"Resuming after step {int(state.timestamp.batch):,}.")
            super().fit(**arguments)
            return
        say(guards.HAS_ENDED)
        (summary,) = _callbacks([self], RunSummary)
        scored = [curve[-1][0] for _, curve in summary.history.held_out()]
        if state.evaluators and int(state.timestamp.batch) not in scored:
            self.eval()  # It was cut off between its last checkpoint and its last evaluation.
        for callback in _callbacks([self], ModelExport | RunSummary):
            callback.fit_end(state, self.logger)


def _callbacks(trainers: list[Trainer], kind: Any) -> list[Any]:
    return [
        each for trainer in trainers for each in trainer.state.callbacks if isinstance(each, kind)
    ]
