"""One right gradient per batch, however it is cut into microbatches and spread over devices."""

import lazy_loader

__version__ = "0.1.0"

# The names are in __init__.pyi, and load on first use: `--help` does not need torch.
__getattr__, __dir__, _names = lazy_loader.attach_stub(__name__, __file__)
__all__ = [name for name in _names if name != "testing"]
