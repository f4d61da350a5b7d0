"""The library's error type, and the check of an option against its allowed values."""

from collections.abc import Sequence


class MaskingError(ValueError):
    """Input or configuration that cannot be trained on exactly. The message names the cure."""


def choose(name: str, value: object, allowed: Sequence[str]) -> str:
    """Return the allowed spelling of ``value``, whatever its letter case."""
    if isinstance(value, str) and value.strip().lower() in allowed:
        return value.strip().lower()
    raise MaskingError(f"{name} is {value!r}; use one of {', '.join(map(repr, allowed))}")


def require_bool(name: str, value: object) -> bool:
    """Refuse anything but a real boolean: the quoted YAML string 'false' would count as true."""
    if not isinstance(value, bool):
        raise MaskingError(f"{name} is {value!r}; use true or false, without quotes")
    return value


def require_number(name: str, value: object, low: float, high: float) -> float:
    """Refuse anything but a number in the closed range from ``low`` to ``high``."""
    if isinstance(value, bool) or not isinstance(value, int | float) or not low <= value <= high:
        raise MaskingError(f"{name} is {value!r}; use a number from {low:g} to {high:g}")
    return float(value)


def describe_error(error: BaseException) -> str:
    """A few lines for a person: ours as they are, others with their type and their cause."""
    if isinstance(error, MaskingError):
        return str(error)
    lines = f"{type(error).__name__}: {error}".strip().splitlines()[:6]
    if error.__cause__ is not None and str(error.__cause__) not in str(error):
        lines += f"caused by: {error.__cause__}".splitlines()[:2]
    return "\n".join(lines)
