"""Run a model to measure it, without the run being any different for it."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from composer import State
from composer.core import get_precision_context
from torch import nn


@contextmanager
def leaving_no_trace(state: State, model: nn.Module) -> Iterator[None]:
    """No gradient, no compilation, and the random state and the buffers end as they began."""
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
    devices = [torch.cuda.current_device()] if state.device.name == "gpu" else []
    # fp8 would keep a history of what it sees, and refuses many shapes.
    precision = get_precision_context(
        state.precision, state.precision_config, fp8_autocast_enabled=False
    )
    with torch.no_grad(), torch.random.fork_rng(devices), torch.compiler.set_stance("force_eager"):
        try:
            with precision:
                yield
        finally:
            for buffer, saved in buffers:
                if buffer.shape == saved.shape and not torch.equal(buffer, saved.to(buffer)):
                    buffer.copy_(saved)
