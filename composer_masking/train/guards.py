"""What keeps a run of `train` from harm, under either trainer."""

import logging
import re
import signal
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

from composer_masking.distributed import Ranks, on_rank_zero
from composer_masking.errors import MaskingError, MaskingWarning, NotFinite
from composer_masking.launch import STOPPING_SIGNALS
from composer_masking.patching import patched
from composer_masking.terminal import printable, say
from composer_masking.train.folder import Claim

HAS_ENDED = "This run has ended. To train on, raise max_duration; for a new run, set run_name."

# Their decay is the share by which each step shrinks the weights, whatever the learning rate.
_UNSCALED_DECAY = ("decoupled_adamw", "decoupled_lionw", "clip_lion", "adalr_lion")
_MOST_DECAY = 1e-3
# Other libraries' warnings that mean that the run is not the one that was meant.
_SERIOUS = re.compile(
    "were not used when initializing|newly initialized|high value of `weight_decay`|"
    r"Dropped \d+ examples|Truncating (TARGET |CONTEXT )?sequence|Resizing the model embeddings|"
    "Found these unexpected keys|is not supported for this model"
)
# With an adapter, a checkpoint is meant to lack most weights.
_MISSING_KEYS = "Found these missing keys"


def require_gentle_decay(optimizer: Mapping[str, Any]) -> None:
    name = optimizer.get("name")
    for group in (optimizer, *(optimizer.get("param_groups") or ())):
        if name in _UNSCALED_DECAY and (decay := group.get("weight_decay") or 0) > _MOST_DECAY:
            raise MaskingError(
                f"weight_decay is {decay:g}, and {name} does not scale it by the learning rate, so "
                f"each step would shrink every weight by {decay:.1%}",
                "set optimizer.name=adamw, where it means what it does in other trainers, or give "
                f"it as {decay * optimizer.get('lr', 1e-3):.3g}",
            )


class StopRequest:
    """Notes Ctrl-C or SIGTERM, so that the step can finish and leave a checkpoint."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks, self._number = ranks, 0

    @contextmanager
    def listening(self) -> Iterator[None]:
        with ExitStack() as stack:
            for number in STOPPING_SIGNALS:
                stack.callback(signal.signal, number, signal.signal(number, self._note))
            yield

    def agreed(self) -> int:
        """Return the number of any rank's signal, or 0. All ranks must call."""
        return int(max(number for (number,) in self._ranks.gather([self._number])))

    def _note(self, number: int, frame: Any) -> None:
        is_first, self._number = not self._number, number
        if is_first and torch.utils.data.get_worker_info() is None:
            again = " Press Ctrl-C again to stop at once, without saving."
            with suppress(RuntimeError):  # The signal has come in the middle of another write.
                say("Saving after this step." + again * (number == signal.SIGINT))
        if self._ranks.size == 1:  # Several ranks are ended by their parent.
            signal.signal(signal.SIGINT, signal.default_int_handler)


def note_divergence(error: NotFinite, claim: Claim, optimizer: Any) -> NotFinite:
    """Let the run go on at another learning rate. Return the error, which says so."""
    on_rank_zero(lambda: claim.note(has_diverged=True))
    if claim.checkpoints is None:
        return error
    lower = optimizer.param_groups[0]["initial_lr"] / 10
    return NotFinite(
        error.problem,
        f"{error.cure}\nThe same command goes on from the last good checkpoint, and now takes "
        f"another learning rate, such as optimizer.lr={lower:.1e}",
    )


def restore_rates(optimizer: Any, schedulers: Iterable[Any], rates: list[float]) -> None:
    """Put the config's learning rates back, which a checkpoint has replaced with its own."""
    for group, rate in zip(optimizer.param_groups, rates, strict=True):
        if group["initial_lr"] != rate:
            group["lr"] *= rate / group["initial_lr"]
            group["initial_lr"] = rate
    for scheduler in schedulers:
        scheduler.base_lrs = rates


@contextmanager
def showing_warnings(*, has_adapter: bool) -> Iterator[None]:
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
