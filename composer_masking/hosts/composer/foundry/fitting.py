"""One rank of `composer-masking train`: llm-foundry's own run, which can stop and go on."""

import logging
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from typing import Any

from composer import Trainer
from composer.utils import dist
from llmfoundry.command_utils import train

from composer_masking.audit.plots import plot_losses
from composer_masking.audit.yamls.models import loading_whole_models, use_the_login
from composer_masking.distributed import on_rank_zero
from composer_masking.errors import MaskingWarning, NotFinite
from composer_masking.hosts.composer.export import ModelExport
from composer_masking.hosts.composer.foundry.checkpointing import (
    KeepsAGoodCheckpoint,
    StopOnSignal,
    Stopped,
)
from composer_masking.hosts.composer.foundry.validation import (
    as_omegaconf,
    require_few_lost,
    require_gentle_decay,
    validate,
)
from composer_masking.hosts.composer.run_summary import TRAIN_LOSS, RunSummary, say, share_done
from composer_masking.patching import patched
from composer_masking.terminal import printable
from composer_masking.train.folder import Claim, digests_of_model

# Other libraries' warnings that mean that the run is not the one that was meant.
_SERIOUS = re.compile(
    "were not used when initializing|newly initialized|high value of `weight_decay`|"
    r"Dropped \d+ examples|Truncating (TARGET |CONTEXT )?sequence|Resizing the model embeddings|"
    "Found these unexpected keys|is not supported for this model"
)
# With an adapter, a checkpoint is meant to lack most weights.
_MISSING_KEYS = "Found these missing keys"


def fit(config: dict[str, Any], claim: Claim) -> int | None:
    """Run a config. Return the number of any signal that has stopped it."""
    trainers: list[Trainer] = []
    with (
        _showing_warnings(has_adapter=bool(config["model"].get("peft_config"))),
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
            require_gentle_decay(config["optimizer"])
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
    if find_spec("matplotlib") and dist.get_global_rank() == 0 and summary.history.curves:
        curves = summary.history.curves.get(TRAIN_LOSS, []), dict(summary.history.held_out())
        plot_losses(*curves, claim.folder / "losses.png")
        say(f"The losses are drawn in {claim.folder / 'losses.png'}", stderr=False)
    return signal


class _ResumableTrainer(Trainer):
    """A Trainer that can also resume a run that has ended, or one that has diverged."""

    def __init__(self, claim: Claim, **arguments: Any) -> None:
        groups = arguments["optimizers"].param_groups
        rates = [group["lr"] for group in groups]
        super().__init__(**arguments)
        self._claim = claim
        if claim.is_resumed:
            self._restore_rates(rates)

    def fit(self, **arguments: Any) -> None:
        keeper = KeepsAGoodCheckpoint(self.state)
        self.state.callbacks.insert(0, keeper)
        try:
            self._fit_or_sum_up(**arguments)
        except NotFinite as error:
            if error.blames_the_weights:
                keeper.go_back()
            on_rank_zero(lambda: self._claim.note(has_diverged=True))
            if self._claim.checkpoints is None:
                raise
            rate = self.state.optimizers[0].param_groups[0]["initial_lr"] / 10
            raise NotFinite(
                f"{error}\nThe same command goes on from the last good checkpoint, and now takes "
                f"another learning rate, such as optimizer.lr={rate:.1e}"
            ) from None
        except Stopped:
            keeper.accept_the_latest()
            raise
        keeper.accept_the_latest()
        on_rank_zero(lambda: self._claim.note(has_diverged=False))

    def _restore_rates(self, rates: list[float]) -> None:
        """Put the config's learning rates back, which the checkpoint has replaced with its own."""
        (optimizer,) = self.state.optimizers
        for group, rate in zip(optimizer.param_groups, rates, strict=True):
            if group["initial_lr"] != rate:
                group["lr"] *= rate / group["initial_lr"]
                group["initial_lr"] = rate
        for scheduler in self.state.schedulers:
            scheduler.base_lrs = rates

    def _fit_or_sum_up(self, **arguments: Any) -> None:
        state = self.state
        if share_done(state) < 1:
            if state.timestamp.batch > 0:
                say(f"Resuming after step {int(state.timestamp.batch):,}.")
            super().fit(**arguments)
            return
        say("This run has ended. To train on, raise max_duration; for a new run, set run_name.")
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


@contextmanager
def _showing_warnings(*, has_adapter: bool) -> Iterator[None]:
    """Show this library's warnings, and the serious ones of others, once. All go to the log."""
    shown: set[str] = set()

    def show(message: str, *, is_ours: bool = False) -> None:
        is_serious = _SERIOUS.search(message) or (_MISSING_KEYS in message and not has_adapter)
        topic = message if is_ours else re.sub(r"\d", "", message)
        if (is_ours or is_serious) and topic not in shown:
            shown.add(topic)
            say(f"Warning: {message if is_ours else message[:400]}", style="yellow")

    def log_and_show(message: Any, category: type[Warning], file: str, line: int, *_: Any) -> None:
        text = warnings.formatwarning(message, category, file, line)
        sys.stderr.write(printable(text, keep="\n"))
        show(str(message), is_ours=issubclass(category, MaskingWarning))

    def make_record(*args: Any, **kwargs: Any) -> logging.LogRecord:
        # Transformers keeps its records from the root logger, so no handler there would see them.
        record = factory(*args, **kwargs)
        if record.levelno >= logging.WARNING:
            show(record.getMessage())
        return record

    factory = logging.getLogRecordFactory()
    logging.setLogRecordFactory(make_record)
    try:
        with warnings.catch_warnings(), patched(warnings, showwarning=log_and_show):
            warnings.simplefilter("default", UserWarning)
            yield
    finally:
        logging.setLogRecordFactory(factory)
