"""A signal is noted whatever the run is doing when it comes."""

import io
import os
import signal
import sys

import torch

from composer_masking.distributed import Ranks
from composer_masking.train.guards import StopRequest


def test_a_signal_in_the_middle_of_a_write_still_asks_for_a_checkpoint(monkeypatch):
    class Interrupted(io.RawIOBase):
        def writable(self):
            return True

        def write(self, data):
            os.kill(os.getpid(), signal.SIGTERM)
            return len(data)

    request = StopRequest(Ranks(torch.device("cpu")))
    with monkeypatch.context() as patch, request.listening():
        patch.setattr(sys, "stderr", io.TextIOWrapper(io.BufferedWriter(Interrupted())))
        print("Step 1", file=sys.stderr, flush=True)
    assert request.agreed() == signal.SIGTERM
