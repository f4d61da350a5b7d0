"""The link to Composer's Trainer. No other file touches Composer's private names.

An Algorithm sees neither the train DataSpec nor the accumulation mode, and Composer logs the loss
before backward, so no public hook can make both the gradient and the log right.
"""

import copy
import sys
import traceback
import weakref
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import AbstractContextManager, closing
from functools import cached_property, partial
from types import FrameType
from typing import Any, NamedTuple

import composer
from composer import DataSpec, Evaluator, Event, Logger, State, Trainer
from composer.callbacks import CheckpointSaver
from composer.distributed import DDPSyncStrategy
from composer.distributed.shared_utils import generate_oom_hook
from composer.trainer import trainer as trainer_module
from composer.utils import load_checkpoint, maybe_create_object_store_from_uri, parse_uri
from torch import Tensor, nn
from torchmetrics import Metric

from composer_masking.counting import get_num_tokens_in_batch
from composer_masking.engine.host import StartUpResults
from composer_masking.errors import MaskingError, WarnOnce
from composer_masking.hosts.composer.drivers import driver_for
from composer_masking.hosts.composer.reference import LoadArguments
from composer_masking.models.driver import ModelDriver
from composer_masking.patching import Patches, patched
from composer_masking.plan.costs import Budget
from composer_masking.plan.plan import Plan

# Composer's whole work on one microbatch, once that is on the device and transformed.
MICROBATCH = "microbatch"
SUPPORTED_COMPOSER = "mosaicml>=0.32.1,<0.33"
TRAINER_NAMES = (
    "_compute_and_log_metrics",
    "_ddp_sync_strategy",
    "_eval_loop",
    "_iter_dataloader",
    "_original_model",
    "_spin_dataloaders_to_cur_epoch",
    "_train_data_spec",
    "_train_microbatch",
    "_train_microbatches",
    "accumulate_train_batch_on_tokens",
)
# After this many steps without running out of memory, Composer stops watching for it under FSDP.
STEPS_TO_TRUST_A_SIZE = 3
_LINK = "_composer_masking_link"

Metrics = dict[str, Metric]


class HookPoint(NamedTuple):
    """A moment in Composer's loop: just before an event's handlers run, or just after."""

    moment: Event | str
    is_over: bool


StepGenerator = Generator[HookPoint, None, None]


def before(moment: Event | str) -> HookPoint:
    """Return the point just before the algorithms and callbacks of a moment run."""
    return HookPoint(moment, False)


def after(moment: Event | str) -> HookPoint:
    """Return the point just after the algorithms and callbacks of a moment have run."""
    return HookPoint(moment, True)


def require_supported_composer() -> None:
    version = composer.__version__
    if not version.startswith("0.32.") or version == "0.32.0":
        raise _unsupported(f"Composer {version} is not supported")


def counts_one_token_type(data_spec: DataSpec) -> bool:
    """Return whether a DataSpec counts with ``get_num_tokens_in_batch``, and so with one type."""
    function = getattr(data_spec, "_get_num_tokens_in_batch", None)
    if isinstance(function, partial) and "token_type" not in function.keywords:
        function = function.func
    return function is get_num_tokens_in_batch


class MicrobatchLoop:
    """Composer's loop over the microbatches of one step, to be run beside a StepGenerator."""

    def __init__(
        self, trainer: Any, microbatches: Sequence[Any], losses: dict[str, Tensor], options: Any
    ) -> None:
        #: The generator may change their number until BEFORE_TRAIN_BATCH is over, and each one
        #: until the one before it is.
        self.microbatches = list(microbatches)
        self._trainer, self._losses, self._options = trainer, losses, options
        self._losses_before = {key: value.clone() for key, value in losses.items()}
        self._device_batch = trainer.state.batch

    def run(self, steps: StepGenerator) -> Any:
        """Run the loop, and resume ``steps`` at each HookPoint that it yields.

        That lets a step be written from top to bottom although Composer runs the loop. The step's
        state is its local variables, so all of that goes when the pass ends or fails.
        """
        trainer, awaited = self._trainer, next(steps, None)
        run_event, train_microbatch = trainer.engine.run_event, trainer._train_microbatch

        def around(moment: Event | str, work: Callable[..., Any], *args: Any) -> Any:
            nonlocal awaited
            awaited = next(steps, None) if awaited == before(moment) else awaited
            result = work(*args)
            awaited = next(steps, None) if awaited == after(moment) else awaited
            return result

        with (
            closing(steps),
            patched(trainer.engine, run_event=lambda event: around(event, run_event, event)),
            patched(trainer, _train_microbatch=partial(around, MICROBATCH, train_microbatch)),
        ):
            result = trainer.__class__._train_microbatches(
                trainer, self.microbatches, self._losses, *self._options[0], **self._options[1]
            )
        if awaited is not None:
            raise _unsupported(f"this Trainer's step never came to {awaited.moment}")
        return result

    def discard(self) -> None:
        """Forget a run. Composer clears the gradients at the start of the next."""
        state = self._trainer.state
        state.batch, state.outputs, state.loss = self._device_batch, None, None
        self._losses.clear()
        self._losses.update(self._losses_before)
        for metric in (state.train_metrics or {}).values():
            metric.reset()


class TrainerLink:
    """What the library has changed on one Trainer, and the plan of its latest step."""

    @classmethod
    def of(cls, state: State) -> "TrainerLink":
        """Return the state's link. The first call must come from inside one of its events."""
        if not hasattr(state, _LINK):
            if (trainer := running_trainer(state)) is None:
                problem = "no composer.Trainer is running this event"
                raise MaskingError(problem, "pass the algorithm or callback to a Trainer")
            setattr(state, _LINK, cls(trainer))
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
        self._patches = Patches()
        self.plan: Plan | None = None
        self.warn = WarnOnce()
        self.evaluator_finds_its_size = False
        # Kept here for the algorithms, which several Trainers may share.
        self.options: Any = None
        self.fit: Any = None
        self.evaluation: Any = None
        #: What `check` cuts a step by, where that is not the run's own budget.
        self.budget: Budget | None = None
        #: `check` turns this off, and names such a step in its report.
        self.requires_finite_steps = True
        #: Called when a step's gradient is whole, before any algorithm clips it.
        self.before_clipping: Callable[[State], None] | None = None
        #: As in Host. `check` sets it, as its models stay the same from fit to fit.
        self.start_up_results: dict[nn.Module, StartUpResults] | None = None

    @property
    def model(self) -> nn.Module:
        """The ComposerModel, outside any DDP wrapper."""
        return self._trainer._original_model

    @cached_property
    def driver(self) -> ModelDriver:
        """The model's driver, which keeps what has been measured until the fit ends."""
        return driver_for(self.model)

    @property
    def data_spec(self) -> DataSpec:
        return self._trainer._train_data_spec

    @property
    def accumulates_on_tokens(self) -> bool:
        return self._trainer.accumulate_train_batch_on_tokens

    @property
    def averages_only_once(self) -> bool:
        """Whether DDP makes no collective in the backward passes before a step's last."""
        return self._trainer._ddp_sync_strategy != DDPSyncStrategy.MULTI_AUTO_SYNC

    def replace_data_spec(self, **functions: Callable[..., Any]) -> None:
        """Accumulate on tokens, by a copy of the user's DataSpec with these functions replaced."""
        data_spec = copy.copy(self.data_spec)
        vars(data_spec).update(functions)
        self._patches.set(self._trainer, "_train_data_spec", data_spec)
        self._patches.set(self._trainer, "accumulate_train_batch_on_tokens", True)

    def direct_steps(self, direct: Callable[[MicrobatchLoop], Any]) -> None:
        """Hand each pass over a step's microbatches to ``direct``, which must run it."""

        def train_microbatches(microbatches: Any, losses: Any, *args: Any, **kwargs: Any) -> Any:
            return direct(MicrobatchLoop(self._trainer, microbatches, losses, (args, kwargs)))

        self._patches.set(self._trainer, "_train_microbatches", train_microbatches)

    def watch_memory_for_a_step(self, state: State) -> None:
        """Put back the hooks by which FSDP ranks hear that one is out of memory.

        Composer takes them off again at the end of the step, unless it has to lower the size.
        """
        if state.fsdp_enabled and not state.automicrobatch_fsdp_hook_handles:
            state.automicrobatch_fsdp_hook_handles = trainer_module._readd_fsdp_sync_hooks(
                state.fsdp_modules, generate_oom_hook(state.device)
            )

    def filter_metrics(self, keep: Callable[[str, Metrics], Metrics]) -> None:
        """Let Composer log only ``keep(label, metrics)``. This outlives a fit."""

        def compute_and_log(dataloader_label: str, metrics: Metrics) -> None:
            kept = keep(dataloader_label, metrics)
            self._trainer_class._compute_and_log_metrics(self._trainer, dataloader_label, kept)

        self._trainer._compute_and_log_metrics = compute_and_log

    def surround_evaluations(
        self, around: Callable[[Evaluator, Metrics], AbstractContextManager[Any]]
    ) -> None:
        """Run each evaluator's loop inside ``around(evaluator, metrics)``. This outlives a fit."""

        def eval_loop(evaluator: Evaluator, metrics: Metrics, *args: Any, **kwargs: Any) -> None:
            with around(evaluator, metrics):
                self._trainer_class._eval_loop(self._trainer, evaluator, metrics, *args, **kwargs)

        self._trainer._eval_loop = eval_loop

    def restore(self) -> None:
        """Undo all that was done for a fit."""
        self._patches.close()
        vars(self).pop("driver", None)
        fit, self.fit = self.fit, None
        if fit is not None:
            fit.close()


def hold_back_rotation(saver: CheckpointSaver, state: State) -> Callable[[], None]:
    """Keep a saver from removing its older checkpoints. Return the function that removes them."""
    rotate = partial(saver._rotate_checkpoints, state.fsdp_sharded_state_dict_enabled)
    vars(saver)["_rotate_checkpoints"] = lambda **_: None
    return rotate if saver.num_checkpoints_to_keep >= 0 else lambda: None


def running_trainer(state: State | None = None) -> Trainer | None:
    """Return the Trainer that is calling. With ``state``, only the one that has it counts."""
    for frame in _trainer_frames():
        caller = frame.f_locals["self"]
        if state is None or vars(caller).get("state") is state:
            return caller
    return None


def load_arguments_of(state: State, logger: Logger) -> LoadArguments:
    """Return the Trainer's arguments for loading. Call at INIT, as it keeps them nowhere."""
    frames = (frame.f_locals for frame in _trainer_frames() if frame.f_code.co_name == "__init__")
    arguments = next(frames, {})
    store, excluded = map(arguments.get, ("load_object_store", "load_exclude_algorithms"))

    def load_weights(model: nn.Module, path: str, ignore_keys: Any) -> None:
        stand_in = copy.copy(state)
        vars(stand_in).update(model=model, _apply_fsdp=lambda: None)
        load_checkpoint(
            parse_uri(path)[2],
            stand_in,
            logger,
            store or maybe_create_object_store_from_uri(path),
            load_weights_only=True,
            strict_model_weights=False,
            progress_bar=False,
            ignore_keys=ignore_keys,
            exclude_algorithms=excluded,
        )

    path, ignore_keys = map(arguments.get, ("load_path", "load_ignore_keys"))
    return LoadArguments(path, ignore_keys, store is not None, load_weights)


def _trainer_frames() -> Iterator[FrameType]:
    # Reading a frame's locals makes it keep them, so only the Trainer's own frames are given.
    for frame, _ in traceback.walk_stack(sys._getframe(1).f_back):
        is_a_method = frame.f_code.co_varnames[:1] == ("self",)
        if is_a_method and frame.f_globals is vars(trainer_module):
            yield frame


def _unsupported(problem: str) -> MaskingError:
    return MaskingError(problem, f"composer-masking needs {SUPPORTED_COMPOSER}")
