"""Set attributes on objects that are not ours, for a while."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

_ABSENT = object()


class Patches:
    """They last until ``close``."""

    def __init__(self) -> None:
        self._undo: list[tuple[Any, str, Any, Any]] = []

    def set(self, owner: Any, name: str, value: Any) -> None:
        self._undo.append((owner, name, value, owner.__dict__.get(name, _ABSENT)))
        setattr(owner, name, value)

    def close(self) -> None:
        """Undo each change, except where the user has since set something else."""
        while self._undo:
            owner, name, ours, original = self._undo.pop()
            if getattr(owner, name) is not ours:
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
