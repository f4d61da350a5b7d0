"""Make a model's forward pass repeatable without leaving training mode."""

import re

from torch import nn

_NOISE_SETTING = re.compile("dropout|pdrop|layerdrop|drop_prob|drop_rate|drop_p$|jitter")


def disable_dropout(model: nn.Module) -> None:
    """Set every dropout rate to 0, also those that attention layers keep as plain numbers.

    >>> layer = nn.Dropout(0.5)
    >>> disable_dropout(layer)
    >>> layer.p
    0.0
    """
    for module in model.modules():
        if "Dropout" in type(module).__name__ and isinstance(getattr(module, "p", None), float):
            vars(module)["p"] = 0.0
        for owner in (module, getattr(module, "config", None)):
            settings = getattr(owner, "__dict__", {})
            for name, value in settings.items():
                if isinstance(value, float) and _NOISE_SETTING.search(name):
                    settings[name] = 0.0
