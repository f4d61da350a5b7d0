"""Callbacks of `train` that see to it that a run which stops has a checkpoint to go on from."""

from contextlib import AbstractContextManager
from pathlib import Path

from composer import Callback, Event, Logger, State, Trainer
from composer.callbacks import CheckpointSaver
from composer.utils import dist

from composer_masking.engine.finiteness import conclude
from composer_masking.hosts.composer.host import ComposerHost, ranks_of
from composer_masking.hosts.composer.link import TrainerLink, hold_back_rotation
from composer_masking.hosts.composer.run_summary import share_done
from composer_masking.train.guards import StopRequest


class Stopped(Exception):
    """Ends a fit whose checkpoint has been saved, after a signal of this ``number``."""

    def __init__(self, number: int) -> None:
        self.number = number


class StopOnSignal(Callback):
    """After Ctrl-C or SIGTERM, lets the step finish, saves a checkpoint, and stops all ranks."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._request = trainer, StopRequest(ranks_of(trainer.state))

    def listening(self) -> AbstractContextManager[None]:
        self._trainer.state.callbacks.append(self)
        return self._request.listening()

    def batch_checkpoint(self, state: State, logger: Logger) -> None:
        if not (number := self._request.agreed()) or share_done(state) == 1:
            return
        for callback in state.callbacks[state.callbacks.index(self) + 1 :]:
            callback.run_event(Event.BATCH_CHECKPOINT, state, logger)  # llm-foundry's savers.
        if all(saver.last_checkpoint_batch != state.timestamp.batch for saver in _savers(state)):
            self._trainer.save_checkpoint_to_save_folder()
        raise Stopped(number)


class KeepsAGoodCheckpoint(Callback):
    """Stops at a step that is not finite, and removes no checkpoint until a later one has trained.

    A step can ruin the weights and be finite itself. Only the next one shows it.
    """

    def __init__(self, state: State) -> None:
        self._state = state
        self._rotations = [hold_back_rotation(saver, state) for saver in _savers(state)]
        self._proven = self._latest()

    def after_train_batch(self, state: State, logger: Logger) -> None:
        link = TrainerLink.of(state)
        if link.options is None:  # Our algorithms have looked already.
            # Composer logs NaN for a microbatch without targets, so only the gradient can tell.
            host, step = ComposerHost(state), int(state.timestamp.batch) + 1
            conclude(link.model, 0.0, host.scaler, host.ranks).require_finite(step)

    def batch_end(self, state: State, logger: Logger) -> None:
        self.accept_the_latest()

    def accept_the_latest(self) -> None:
        self._proven = self._latest()
        for rotate in self._rotations:
            rotate()

    def go_back(self) -> None:
        """Have a resume start from the last checkpoint whose weights gave a finite step."""
        for link, target in self._latest().items():
            if target != self._proven[link]:
                link.unlink(missing_ok=True)
                if (proven := self._proven[link]) is not None:
                    link.symlink_to(proven)

    def _latest(self) -> dict[Path, Path | None]:
        state = self._state
        # Of a sharded checkpoint, only the first rank keeps a link.
        has_links = not (state.fsdp_sharded_state_dict_enabled and dist.get_global_rank())
        names = (saver.latest_filename for saver in _savers(state) if has_links)
        links = (Path(name.format(state)) for name in names if name is not None)
        return {link: link.readlink() if link.is_symlink() else None for link in links}


def _savers(state: State) -> list[CheckpointSaver]:
    return [callback for callback in state.callbacks if isinstance(callback, CheckpointSaver)]
