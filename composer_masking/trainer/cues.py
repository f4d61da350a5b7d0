"""Write a step as one function from top to bottom, although Composer runs it.

A script is a generator. It yields the moment at which it wants to go on, and Composer works until
then. Its state is its local variables, so all of that goes when the pass ends or fails.
"""

from collections.abc import Callable, Generator
from typing import Any, NamedTuple

from composer import Event

# Composer's whole work on one microbatch, once that is on the device and transformed.
MICROBATCH = "microbatch"


class Cue(NamedTuple):
    moment: Event | str
    is_over: bool


Script = Generator[Cue, None, None]


def before(moment: Event | str) -> Cue:
    """Ahead of every algorithm and callback at that moment."""
    return Cue(moment, False)


def after(moment: Event | str) -> Cue:
    """When every algorithm and callback has had its turn."""
    return Cue(moment, True)


class Prompter:
    def __init__(self, script: Script) -> None:
        self._script = script
        self.awaited = next(script, None)

    def around(self, moment: Event | str, work: Callable[..., Any], *args: Any) -> Any:
        self._reach(before(moment))
        result = work(*args)
        self._reach(after(moment))
        return result

    def _reach(self, cue: Cue) -> None:
        if cue == self.awaited:
            self.awaited = next(self._script, None)
