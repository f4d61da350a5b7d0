"""The link to Composer's Trainer. No other file touches Composer's private names.

An Algorithm sees neither the train DataSpec nor the accumulation mode, and Composer logs the loss
before backward, so no public hook can make both the gradient and the log right.
"""

import copy
import inspect
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import composer
from composer import DataSpec, State, Trainer
from torch import nn
from torchmetrics import Metric

from composer_masking.errors import MaskingError
from composer_masking.step.record import StepRecord

SUPPORTED_COMPOSER = "mosaicml>=0.32.1,<0.33"
TRAINER_NAMES = (
    "_compute_and_log_metrics",
    "_original_model",
    "_train_data_spec",
    "_train_microbatch",
    "accumulate_train_batch_on_tokens",
)
_LINK = "_composer_masking_link"

Metrics = dict[str, Metric]


def require_supported_composer() -> None:
    version = composer.__version__
    if not version.startswith("0.32.") or version == "0.32.0":
        raise _unsupported(f"Composer {version} is not supported")


class TrainerLink:
    """What the library has changed on one Trainer, and the record of its latest step."""

    @classmethod
    def of(cls, state: State) -> "TrainerLink":
        """Return the state's link. The first call must come from inside one of its events."""
        if not hasattr(state, _LINK):
            setattr(state, _LINK, cls(_find_trainer(state)))
        return getattr(state, _LINK)

    def __init__(self, trainer: Trainer) -> None:
        require_supported_composer()
        for name in TRAINER_NAMES:
            if not hasattr(trainer, name):
                raise _unsupported(f"this Composer's Trainer has no {name}")
        # Composer keeps every State until exit and closes a Trainer when it is collected, so a
        # strong reference from here would leave the Trainer's callbacks open for good.
        self._trainer: Any = weakref.proxy(trainer)
        self._trainer_class = type(trainer)
        self._undo: list[tuple[str, Any, Any]] = []
        self.record: StepRecord | None = None
        self.runner: Any = None

    @property
    def model(self) -> nn.Module:
        """The ComposerModel, outside any DDP wrapper."""
        return self._trainer._original_model

    @property
    def data_spec(self) -> DataSpec:
        return self._trainer._train_data_spec

    @property
    def accumulates_on_tokens(self) -> bool:
        return self._trainer.accumulate_train_batch_on_tokens

    def replace_data_spec(self, **functions: Callable[..., Any]) -> None:
        """Train through a copy of the user's DataSpec in which these functions are replaced."""
        data_spec = copy.copy(self.data_spec)
        vars(data_spec).update(functions)
        self._set("_train_data_spec", data_spec)

    def accumulate_on_tokens(self) -> None:
        self._set("accumulate_train_batch_on_tokens", True)

    def around_microbatch(self, scope: Callable[[], AbstractContextManager[Any]]) -> None:
        """Run each microbatch inside ``scope()``, which can clean up after an exception."""

        def train_microbatch(*args: Any, **kwargs: Any) -> Any:
            with scope():
                return self._trainer_class._train_microbatch(self._trainer, *args, **kwargs)

        self._set("_train_microbatch", train_microbatch)

    def filter_metrics(self, keep: Callable[[str, Metrics], Metrics]) -> None:
        """Let Composer log only ``keep(label, metrics)``. This outlives a fit."""

        def compute_and_log(dataloader_label: str, metrics: Metrics) -> None:
            kept = keep(dataloader_label, metrics)
            self._trainer_class._compute_and_log_metrics(self._trainer, dataloader_label, kept)

        self._trainer._compute_and_log_metrics = compute_and_log

    def restore(self) -> None:
        """Undo the changes made for a fit, except where the user has since set something else."""
        while self._undo:
            name, ours, original = self._undo.pop()
            if getattr(self._trainer, name) is not ours:
                continue
            if original is None:
                delattr(self._trainer, name)
            else:
                setattr(self._trainer, name, original)

    def _set(self, name: str, value: Any) -> None:
        self._undo.append((name, value, self._trainer.__dict__.get(name)))
        setattr(self._trainer, name, value)


def _find_trainer(state: State) -> Trainer:
    frame = inspect.currentframe()
    while frame is not None:
        caller = frame.f_locals.get("self")
        if isinstance(caller, Trainer) and getattr(caller, "state", None) is state:
            return caller
        frame = frame.f_back
    raise MaskingError(
        "no composer.Trainer is running this event; pass the algorithm or callback to a Trainer"
    )


def _unsupported(problem: str) -> MaskingError:
    return MaskingError(f"{problem}; composer-masking needs {SUPPORTED_COMPOSER}")
