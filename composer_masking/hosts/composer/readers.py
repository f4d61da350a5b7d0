"""Find whatever in a Trainer reads a microbatch or its logits, and may rely on their shapes."""

from collections.abc import Iterator, Mapping

from composer import Callback, Event, State
from torchmetrics import Metric

from composer_masking.hosts.composer.drivers import stock_owner
from composer_masking.hosts.composer.outputs import is_standard
from composer_masking.models.driver import ModelDriver
from composer_masking.patching import full_name, inherits

_READS_POSITIONS = "llmfoundry.callbacks.loss_perp_v_len_callback.LossPerpVsContextLengthLogger"
_LOSS_EVENTS = (
    Event.BEFORE_FORWARD,
    Event.AFTER_FORWARD,
    Event.BEFORE_LOSS,
    Event.AFTER_LOSS,
    Event.BEFORE_BACKWARD,
)
_EVALUATION_EVENTS = (Event.EVAL_BEFORE_FORWARD, Event.EVAL_AFTER_FORWARD, Event.EVAL_BATCH_END)
# The callbacks of these packages leave evaluation's outputs alone, but for those below.
_KNOWN_PACKAGES = ("composer.", "llmfoundry.", "composer_masking.")
_READS_EVALUATION = (
    "composer.callbacks.image_visualizer.ImageVisualizer",
    "llmfoundry.callbacks.eval_output_logging_callback.EvalOutputLogging",
)


def readers_of_training(state: State, driver: ModelDriver) -> Iterator[str]:
    for callback in state.callbacks:
        if inherits(callback, _READS_POSITIONS) or getattr(callback, "needs_full_batch", False):
            yield f"{type(callback).__name__} reads every position"
    for algorithm in state.algorithms:
        if any(algorithm.match(event, state) for event in _LOSS_EVENTS):
            yield f"{type(algorithm).__name__} may change the outputs or the loss"
    if not (driver.has_own_loss and getattr(driver.model, "supports_trimming", False)):
        yield from _metrics(state.train_metrics or {}, "train", driver)


def readers_of_evaluation(
    state: State, driver: ModelDriver, metrics: Mapping[str, Metric]
) -> Iterator[str]:
    for callback in state.callbacks:
        if _may_read_evaluation(callback):
            yield f"{type(callback).__name__} may read the batch or the outputs of an evaluation"
    for algorithm in state.algorithms:
        is_ours = full_name(type(algorithm)).startswith("composer_masking.")
        if not is_ours and any(algorithm.match(event, state) for event in _EVALUATION_EVENTS):
            yield f"{type(algorithm).__name__} may change an evaluation"
    if not stock_owner(driver.model, "eval_forward"):
        yield f"{type(driver.model).__name__} has an eval_forward of its own"
    yield from _metrics(metrics, "eval", driver)


def _metrics(metrics: Mapping[str, Metric], kind: str, driver: ModelDriver) -> Iterator[str]:
    model = driver.model
    for name, metric in metrics.items():
        if not is_standard(metric):
            yield f"the {kind} metric {name} may read unscored positions"
        if not (stock_owner(model, "eval_forward") and stock_owner(model, "update_metric")):
            yield f"{type(model).__name__} updates its metrics in a way of its own"


def _may_read_evaluation(callback: Callback) -> bool:
    names = ["run_event", *(event.value for event in _EVALUATION_EVENTS)]
    is_known = all(full_name(getattr(callback, name)).startswith(_KNOWN_PACKAGES) for name in names)
    return not is_known or any(inherits(callback, name) for name in _READS_EVALUATION)
