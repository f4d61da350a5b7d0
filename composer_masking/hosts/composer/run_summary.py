"""The logger ``run_summary``, which shows a progress bar and the numbers that matter."""

from composer import Logger, State, TimeUnit
from composer.loggers import ConsoleLogger, LoggerDestination, ProgressBarLogger
from composer.utils import dist

from composer_masking.hosts.composer.checkpoints import WithOptionalState
from composer_masking.plan.dataset_info import dataset_info_of
from composer_masking.terminal import is_logging
from composer_masking.train.export import Exporter
from composer_masking.train.summary import Summarizer


class RunSummary(Summarizer, WithOptionalState, LoggerDestination):
    """Show a progress bar, and at the end the few numbers that matter, for the whole run."""

    def fit_start(self, state: State, logger: Logger) -> None:
        prints = not is_logging() and any(
            isinstance(callback, ConsoleLogger | ProgressBarLogger) for callback in state.callbacks
        )
        if dist.get_global_rank() == 0 and not prints:
            self.open_the_bar(share_done(state))

    def batch_checkpoint(self, state: State, logger: Logger) -> None:
        # Not at the batch's end, where the monitor may not have logged yet.
        self.show_step(int(state.timestamp.batch), share_done(state))

    def fit_end(self, state: State, logger: Logger) -> None:
        self.finish()

    def close(self, state: State, logger: Logger) -> None:
        if state is None or dist.get_global_rank() != 0:
            self.abandon()
            return
        exports = [each for each in state.callbacks if isinstance(each, Exporter)]
        self.report(int(state.timestamp.batch), dataset_info_of(state.train_dataloader), exports)


def share_done(state: State) -> float:
    """Return how much of the fit is done. Composer's own figure moves only once an epoch."""
    duration, now = state.max_duration, state.timestamp
    if duration is not None and duration.unit == TimeUnit.EPOCH and state.dataloader_len:
        epochs = int(now.epoch) + int(now.batch_in_epoch) / int(state.dataloader_len)
        return min(epochs / int(duration), 1.0)
    return min(float(state.get_elapsed_duration() or 0), 1.0)
