"""Make a model's forward pass repeatable without leaving training mode."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

_NOISE_SETTING = re.compile("dropout|pdrop|layerdrop|drop_prob|drop_rate|drop_p$|jitter")


def disable_dropout(model: nn.Module) -> None:
    """Set every dropout rate to 0, also those that attention layers keep as plain numbers.

    >>> layer = nn.Dropout(0.5)
    >>> disable_dropout(layer)
    >>> layer.p
    0.0
    """
    for settings, name in _rates(model):
        settings[name] = 0.0


@contextmanager
def without_dropout(model: nn.Module) -> Iterator[None]:
    saved = [(settings, name, settings[name]) for settings, name in _rates(model)]
    disable_dropout(model)
    try:
        yield
    finally:
        for settings, name, rate in saved:
            settings[name] = rate


def _rates(model: nn.Module) -> Iterator[tuple[dict[str, Any], str]]:
    """The attributes of each module or config that has a rate, and the rate's name."""
    for module in model.modules():
        if "Dropout" in type(module).__name__ and isinstance(getattr(module, "p", None), float):
            yield vars(module), "p"
        for owner in (module, getattr(module, "config", None)):
            settings = getattr(owner, "__dict__", {})
            for name, value in settings.items():
                if isinstance(value, float) and _NOISE_SETTING.search(name):
                    yield settings, name
