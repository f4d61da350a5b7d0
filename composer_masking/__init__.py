"""One right gradient per batch, however it is cut into microbatches and spread over devices."""

from typing import Any

import lazy_loader

from composer_masking.errors import naming_what_to_install

__version__ = "0.1.0"

# The names are in __init__.pyi, and load on first use: `--help` does not need torch.
_load, __dir__, _names = lazy_loader.attach_stub(__name__, __file__)
__all__ = [name for name in _names if name != "testing"]


def __getattr__(name: str) -> Any:
    with naming_what_to_install(name):
        return _load(name)
