"""Warnings that are given once in a fit."""

import warnings


class Notices:
    def __init__(self, *, is_quiet: bool = False) -> None:
        self._is_quiet = is_quiet
        self._told: set[str] = set()

    def warn(self, message: str, *, topic: str | None = None) -> None:
        """With a ``topic``, only the first message on it is given."""
        if not self._is_quiet and (topic or message) not in self._told:
            self._told.add(topic or message)
            warnings.warn(message, stacklevel=2)
