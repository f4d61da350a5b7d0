"""Keep the stack's own chatter out of a command's output."""

import contextlib
import logging
import os
import sys
import warnings
from collections.abc import Iterator

_ENVIRONMENT = {
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    # On MosaicML's platform, the Trainer would otherwise add a logger that reports to the run.
    "MOSAICML_PLATFORM": "false",
}


@contextlib.contextmanager
def quietly() -> Iterator[list[warnings.WarningMessage]]:
    """Collect warnings, drop log lines, and keep standard output free for the report."""
    saved = {key: os.environ.get(key) for key in _ENVIRONMENT}
    os.environ.update(_ENVIRONMENT)
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(record=True) as caught, contextlib.redirect_stdout(sys.stderr):
            warnings.simplefilter("always", UserWarning)
            yield caught
    finally:
        logging.disable(logging.NOTSET)
        for key, value in saved.items():
            os.environ.pop(key) if value is None else os.environ.update({key: value})
