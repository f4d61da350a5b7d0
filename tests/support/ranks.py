"""Real gloo ranks that stay up between tests, as importing the stack takes longer than a test."""

import multiprocessing
import os
import pickle
import time
import traceback

import torch.distributed
from torch.distributed.elastic.utils.distributed import get_free_port

from composer_masking.launch import become_local_rank
from tests.support.tiny import HAS_COMPOSER

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    ["tests.hosts.composer.support.training" if HAS_COMPOSER else "tests.support.trainers"]
)


def place():
    """This process's rank, and how many there are."""
    if not torch.distributed.is_initialized():
        return 0, 1
    return torch.distributed.get_rank(), torch.distributed.get_world_size()


def is_last_rank():
    rank, size = place()
    return rank == size - 1


def silence_stderr():
    """Returns a descriptor of the stream as it was."""
    before = os.dup(2)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    return before


class Ranks:
    def __init__(self, size):
        self.size = size
        self._workers = []

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.stop()

    def run(self, function, *args, timeout=120, **kwargs):
        """Return each rank's result. An exception or a hang on any rank fails the test."""
        self._start()
        for _, pipe in self._workers:
            pipe.send_bytes(pickle.dumps((function, args, kwargs)))
        deadline = time.monotonic() + timeout
        results = {}
        try:
            while len(results) < self.size:
                assert time.monotonic() < deadline, f"a hang: only ranks {list(results)} finished"
                for rank, (_, pipe) in enumerate(self._workers):
                    if rank not in results and pipe.poll(0.005):
                        results[rank], failure = pickle.loads(pipe.recv_bytes())
                        assert failure is None, f"rank {rank} failed:\n{failure}"
        except BaseException:
            self.stop()
            raise
        return [results[rank] for rank in range(self.size)]

    def stop(self):
        while self._workers:
            process, _ = self._workers.pop()
            process.kill()
            process.join()

    def _start(self):
        port = get_free_port()
        for rank in range(len(self._workers), self.size):
            ours, theirs = CONTEXT.Pipe()
            process = CONTEXT.Process(target=_serve, args=(rank, self.size, port, theirs))
            process.start()
            theirs.close()
            self._workers.append((process, ours))


def _serve(rank, size, port, pipe):
    silence_stderr()  # pytest cannot capture it. Errors are sent back.
    become_local_rank(rank, size, port)
    if HAS_COMPOSER:
        from composer.utils import dist

        dist.initialize_dist("cpu", timeout=600)
    else:
        torch.distributed.init_process_group("gloo")
    while True:
        try:
            function, args, kwargs = pickle.loads(pipe.recv_bytes())
        except EOFError:
            return
        try:
            reply = pickle.dumps((function(*args, **kwargs), None))
        except BaseException:
            reply = pickle.dumps((None, traceback.format_exc()))
        pipe.send_bytes(reply)
