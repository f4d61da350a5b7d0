"""One rank of `composer-masking train`: llm-foundry's own run, which Ctrl-C stops cleanly."""

import signal
import sys
import traceback
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from composer import Callback, Event, Logger, State, Trainer
from composer.callbacks import CheckpointSaver
from composer.utils import dist
from llmfoundry.command_utils import train

from composer_masking.audit.foundry.validation import as_omegaconf, validate
from composer_masking.audit.plots import plot_losses
from composer_masking.hosts.composer.export import ModelExport
from composer_masking.hosts.composer.progress import share_done
from composer_masking.hosts.composer.run_summary import TRAIN_LOSS, RunSummary
from composer_masking.patching import patched
from composer_masking.terminal import make_console, printable


class _Stopped(Exception):
    """Ends a fit whose checkpoint has been saved."""


def fit(config: dict[str, Any], folder: Path) -> bool:
    """Run a config, and return whether it has ended. Closing its Trainer prints the summary."""
    trainers: list[Trainer] = []
    with _showing_our_warnings(), ExitStack() as stack:

        def make_trainer(**arguments: Any) -> Trainer:
            trainers.append(_ResumableTrainer(**arguments))
            stack.enter_context(_StopOnCtrlC(trainers[0]).listening())
            return trainers[0]

        validate(config, "train")  # It imports the code_paths, which need not run twice.
        try:
            # llm-foundry builds a Trainer and fits it in one call.
            with patched(sys.modules[train.__module__], Trainer=make_trainer):
                train(as_omegaconf({**config, "code_paths": []}))
        except _Stopped:
            has_ended = False
        except BaseException:
            for summary in _callbacks(trainers, RunSummary):
                summary.abandon()
            raise
        else:
            has_ended = True
        trainers[0].close()
    (summary,) = _callbacks(trainers, RunSummary)
    if find_spec("matplotlib") and dist.get_global_rank() == 0 and summary.history.curves:
        curves = summary.history.curves.get(TRAIN_LOSS, []), dict(summary.history.held_out())
        plot_losses(*curves, folder / "losses.png")
        _say(f"The losses are drawn in {folder / 'losses.png'}", stderr=False)
    return has_ended


class _ResumableTrainer(Trainer):
    """A Trainer that can also resume a run that has ended, to save its model and sum it up."""

    def fit(self, **arguments: Any) -> None:
        state = self.state
        if share_done(state) < 1:
            if state.timestamp.batch > 0:
                _say(f"Resuming after step {int(state.timestamp.batch):,}.")
            super().fit(**arguments)
            return
        _say("This run has ended. To train on, raise max_duration; for a new run, set run_name.")
        (summary,) = _callbacks([self], RunSummary)
        scored = [curve[-1][0] for _, curve in summary.history.held_out()]
        if state.evaluators and int(state.timestamp.batch) not in scored:
            self.eval()  # It was cut off between its last checkpoint and its last evaluation.
        for callback in _callbacks([self], ModelExport | RunSummary):
            callback.fit_end(state, self.logger)


class _StopOnCtrlC(Callback):
    """Lets the step finish, saves a checkpoint, and then stops all ranks."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._is_asked = trainer, False

    @contextmanager
    def listening(self) -> Iterator[None]:
        self._trainer.state.callbacks.append(self)
        before = signal.signal(signal.SIGINT, self._note)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, before)

    def _note(self, number: int, frame: Any) -> None:
        if not self._is_asked and torch.utils.data.get_worker_info() is None:
            _say("Saving after this step. Press Ctrl-C again to stop at once, without saving.")
        self._is_asked = True
        if dist.get_world_size() == 1:  # Several ranks are ended by their parent.
            signal.signal(signal.SIGINT, signal.default_int_handler)

    def batch_checkpoint(self, state: State, logger: Logger) -> None:
        is_asked = state.device.tensor_to_device(torch.tensor(int(self._is_asked)))
        dist.all_reduce(is_asked, "MAX")
        if not is_asked or share_done(state) == 1:
            return
        for callback in state.callbacks[state.callbacks.index(self) + 1 :]:
            callback.run_event(Event.BATCH_CHECKPOINT, state, logger)  # llm-foundry's savers.
        savers = _callbacks([self._trainer], CheckpointSaver)
        if all(saver.last_checkpoint_batch != state.timestamp.batch for saver in savers):
            self._trainer.save_checkpoint_to_save_folder()
        raise _Stopped


def _callbacks(trainers: list[Trainer], kind: Any) -> list[Any]:
    return [
        each for trainer in trainers for each in trainer.state.callbacks if isinstance(each, kind)
    ]


def _say(text: str, *, stderr: bool = True, style: str | None = None) -> None:
    if dist.get_global_rank() == 0:
        make_console(stderr=stderr, soft_wrap=True).print(printable(text, keep="\n"), style=style)


@contextmanager
def _showing_our_warnings() -> Iterator[None]:
    """Show each of this library's warnings once. All warnings go to the log."""
    shown: set[str] = set()

    def show(message: Any, category: type[Warning], file: str, line: int, *rest: Any) -> None:
        sys.stderr.write(
            printable(warnings.formatwarning(message, category, file, line), keep="\n")
        )
        modules = (
            frame.f_globals.get("__name__", "")
            for frame, _ in traceback.walk_stack(sys._getframe(1))
        )
        raiser = next(module for module in modules if module != "warnings")
        if raiser.startswith("composer_masking.") and str(message) not in shown:
            shown.add(str(message))
            _say(f"Warning: {message}", style="yellow")

    with warnings.catch_warnings(), patched(warnings, showwarning=show):
        warnings.simplefilter("default", UserWarning)
        yield
