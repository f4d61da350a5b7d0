"""Find the user's reward functions, call them, and name the row on which one fails."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from composer_masking.config import weighted_rewards
from composer_masking.errors import MaskingError, describe_error, quote
from composer_masking.lookup import function_name, import_function

Columns = Mapping[str, list[Any]]


class Rewards:
    """The weighted sum of one reward function or several."""

    def __init__(self, given: Any) -> None:
        listed = weighted_rewards(given)
        self._functions = [Reward(each, may_abstain=len(listed) > 1) for each, _ in listed]
        self._weights = [weight for _, weight in listed]
        names = [function.name.rpartition(":")[2] for function in self._functions]
        #: Each function's name in the log. A lone function has none, and is just the reward.
        self.names = [
            name if names.count(name) == 1 else f"{name}_{at + 1}"
            for at, name in enumerate(names if isinstance(given, Mapping | list | tuple) else [])
        ]

    def __call__(
        self, columns: Columns, on_request: Columns, places: Sequence[str]
    ) -> list[tuple[float, dict[str, float | None]]]:
        """Return each completion's reward, and its parts. ``places`` names their rows."""
        results = [function(columns, on_request, places) for function in self._functions]
        return [
            (
                sum(
                    weight * (part or 0.0)
                    for weight, part in zip(self._weights, parts, strict=True)
                ),
                dict(zip(self.names, parts, strict=False)),
            )
            for parts in zip(*results, strict=True)
        ]


class Reward:
    """One reward function. If it ``may_abstain``, it can give None for a completion."""

    def __init__(self, given: str | Callable[..., Any], *, may_abstain: bool) -> None:
        self._function = given if callable(given) else import_function("reward", given)
        self.name, self._may_abstain = function_name(given), may_abstain
        self._parameters = inspect.signature(self._function).parameters
        self._takes_all = any(
            parameter.kind == parameter.VAR_KEYWORD for parameter in self._parameters.values()
        )

    def __call__(
        self, columns: Columns, on_request: Columns, places: Sequence[str]
    ) -> list[float | None]:
        columns = {
            key: column
            for key, column in {**on_request, **columns}.items()
            if key in self._parameters or (self._takes_all and key in columns)
        }
        try:
            result = self._function(**columns)
        except Exception as error:
            raise MaskingError(
                f"{self._failing_row(columns, places)}: the reward {self.name} raised "
                f"{describe_error(error)!r}",
                "mend the function, or the row",
            ) from error
        rewards = result.tolist() if hasattr(result, "tolist") else result
        if not isinstance(rewards, Sequence) or len(rewards) != len(places):
            raise MaskingError(
                f"the reward {self.name} returned {quote(result)} for {len(places)} completions, "
                f"the first of them from {places[0]}",
                "return a list with one number for each",
            )
        return [
            None if reward is None and self._may_abstain else self._as_number(reward, place)
            for reward, place in zip(rewards, places, strict=True)
        ]

    def _as_number(self, reward: Any, place: str) -> float:
        number = reward.item() if getattr(reward, "shape", None) == () else reward
        if not (isinstance(number, int | float) and math.isfinite(number)):
            raise MaskingError(
                f"{place}: the reward {self.name} returned {quote(reward)}",
                "return a finite number",
            )
        return float(number)

    def _failing_row(self, columns: Columns, places: Sequence[str]) -> str:
        """Find the row by halving, as each call may be paid for."""

        def fails_on(rows: list[str]) -> bool:
            chosen = [at for at, place in enumerate(places) if place in rows]
            try:
                self._function(**{key: [columns[key][at] for at in chosen] for key in columns})
            except Exception:
                return True
            return False

        rows, has_failed = list(dict.fromkeys(places)), True
        while len(rows) > 1:
            first, second = rows[: len(rows) // 2], rows[len(rows) // 2 :]
            has_failed = fails_on(first)
            rows = first if has_failed else second
        if has_failed or fails_on(rows):
            return rows[0]
        return f"the batch that starts at {places[0]}, though no row of it fails alone"
