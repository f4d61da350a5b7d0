"""What the algorithms share: each only configures the step, so their order does not matter."""

from abc import abstractmethod
from typing import Any

from composer import Algorithm, Event, Logger, State

from composer_masking.errors import MaskingError
from composer_masking.trainer.events import EVENTS, handle_event
from composer_masking.trainer.link import require_supported_composer
from composer_masking.trainer.options import StepOptions
from composer_masking.tuning.preferences import Preferences


class StepAlgorithm(Algorithm):
    """The first of these in a Trainer runs the step for all of them."""

    def __init__(self, **arguments: Any) -> None:
        require_supported_composer()
        # Composer stores the repr in checkpoints, and the default one holds a memory address.
        listed = ", ".join(f"{name}={value!r}" for name, value in arguments.items())
        self._repr = f"{type(self).__name__}({listed})"

    def __repr__(self) -> str:
        return self._repr

    @abstractmethod
    def configure(self, options: StepOptions) -> None:
        """Write this algorithm's settings into the step's."""

    def match(self, event: Event, state: State) -> bool:
        return event in EVENTS and step_algorithms(state)[0] is self

    def apply(self, event: Event, state: State, logger: Logger) -> None:
        handle_event(event, state, logger, collect_options(step_algorithms(state)))


def step_algorithms(state: State) -> list[StepAlgorithm]:
    return [each for each in state.algorithms if isinstance(each, StepAlgorithm)]


def collect_options(algorithms: list[StepAlgorithm]) -> StepOptions:
    options = StepOptions()
    kinds = [type(algorithm) for algorithm in algorithms]
    for algorithm in algorithms:
        if kinds.count(type(algorithm)) > 1:
            raise MaskingError(f"{type(algorithm).__name__} is listed twice; keep one")
        algorithm.configure(options)
    objective, reduction = options.policy_objective, options.weighting.reduction
    if objective is not None and options.objectives:
        raise MaskingError(f"distillation cannot be added to {objective.name}; keep one of them")
    if isinstance(objective, Preferences) and reduction != "token_mean":
        raise MaskingError(f"{objective.name} is always a mean over rows; leave reduction out")
    return options
