"""Work with objects of other packages: patch them for a while, and tell them apart by name."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from types import FunctionType
from typing import Any

_ABSENT = object()


class Patches:
    """Attributes that have been set on other objects, and that ``close`` puts back."""

    def __init__(self) -> None:
        self._undo: list[tuple[Any, str, Any, Any]] = []

    def set(self, owner: Any, name: str, value: Any) -> None:
        self._undo.append((owner, name, value, owner.__dict__.get(name, _ABSENT)))
        setattr(owner, name, value)

    def close(self) -> None:
        """Undo each change, except where the user has since set something else."""
        while self._undo:
            owner, name, installed, original = self._undo.pop()
            if getattr(owner, name) is not installed:
                continue
            if original is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, original)


@contextmanager
def patched(owner: Any, **values: Any) -> Iterator[None]:
    with closing(Patches()) as patches:
        for name, value in values.items():
            patches.set(owner, name, value)
        yield


def full_name(value: Any) -> str:
    """Return the module and name of a class or a function, which tell it from a namesake."""
    while hasattr(value, "_torchdynamo_orig_callable"):
        value = value._torchdynamo_orig_callable
    return f"{getattr(value, '__module__', None)}.{getattr(value, '__qualname__', None)}"


def home_of(function: Any) -> str:
    """Return the module that a callable's code is in, whichever name it has copied."""
    function = getattr(function, "__func__", function)
    if isinstance(function, FunctionType):
        return function.__globals__.get("__name__", "")
    return (function if isinstance(function, type) else type(function)).__module__


def inherits(value: object, name: str) -> bool:
    """Return ``isinstance`` by a class's full name, for a package that need not be installed."""
    return name in map(full_name, type(value).__mro__)
