"""Find a user's reward function, call it, and name the row on which it fails."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from composer_masking.errors import MaskingError, describe_error, quote
from composer_masking.lookup import import_function


class Reward:
    """A user's reward function."""

    def __init__(self, given: str | Callable[..., Any]) -> None:
        self._function = given if callable(given) else import_function("reward", given)
        self.name = given if isinstance(given, str) else getattr(given, "__name__", "callable")
        parameters = inspect.signature(self._function).parameters
        takes_all = any(
            parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values()
        )
        self._accepted = None if takes_all else set(parameters)

    def __call__(self, columns: Mapping[str, list[Any]], places: Sequence[str]) -> list[float]:
        """Return one checked reward per completion. ``places`` names their rows, for errors."""
        if self._accepted is not None:
            columns = {key: column for key, column in columns.items() if key in self._accepted}
        try:
            result = self._function(**columns)
        except Exception as error:
            raise MaskingError(
                f"{self._failing_row(columns, places)}: the reward {self.name} raised "
                f"{describe_error(error)!r}; mend the function, or the row"
            ) from error
        rewards = result.tolist() if hasattr(result, "tolist") else result
        if not isinstance(rewards, Sequence) or len(rewards) != len(places):
            raise MaskingError(
                f"the reward {self.name} returned {quote(result)} for {len(places)} completions, "
                f"the first of them from {places[0]}; return a list with one number for each"
            )
        return [
            self._as_number(reward, place) for reward, place in zip(rewards, places, strict=True)
        ]

    def _as_number(self, reward: Any, place: str) -> float:
        number = reward.item() if getattr(reward, "shape", None) == () else reward
        if not (isinstance(number, int | float) and math.isfinite(number)):
            raise MaskingError(
                f"{place}: the reward {self.name} returned {quote(reward)}; return a finite number"
            )
        return float(number)

    def _failing_row(self, columns: Mapping[str, list[Any]], places: Sequence[str]) -> str:
        for at, place in enumerate(places):
            try:
                self._function(**{key: column[at : at + 1] for key, column in columns.items()})
            except Exception:
                return place
        return f"the batch that starts at {places[0]}"
