"""Run a function on local ranks, and never wait for one that has failed."""

import multiprocessing
import os
import socket
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from typing import Any

from composer_masking.errors import MaskingError, describe_error


def run_on_ranks(world_size: int, function: Callable[..., Any], *args: Any) -> Any:
    """Return rank 0's result, or raise the first error of any rank."""
    port = free_port()
    context = multiprocessing.get_context("spawn")
    processes, waiting, results = [], {}, {}
    try:
        for rank in range(world_size):
            receiver, sender = context.Pipe(duplex=False)
            process = context.Process(
                target=_run, args=(rank, world_size, port, sender, function, args)
            )
            process.start()
            sender.close()
            processes.append(process)
            waiting[receiver] = rank
        while waiting:
            for ready in wait(list(waiting)):
                assert isinstance(ready, Connection)
                rank = waiting.pop(ready)
                try:
                    results[rank], error = ready.recv()
                except EOFError:
                    error = f"rank {rank} died, perhaps out of memory; try --shrink or --rows"
                if error is not None:
                    raise MaskingError(error)
        for process in processes:
            process.join(timeout=10)
        return results[0]
    finally:
        for process in processes:
            process.kill()
            process.join()


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def become_local_rank(rank: int, size: int, port: int) -> None:
    """Set what Composer's launcher would, on the loopback address only."""
    os.environ.update(
        RANK=str(rank),
        LOCAL_RANK=str(rank),
        WORLD_SIZE=str(size),
        LOCAL_WORLD_SIZE=str(size),
        NODE_RANK="0",
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=str(port),
        GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo",
    )


def _run(
    rank: int, size: int, port: int, sender: Connection, function: Callable[..., Any], args: Any
) -> None:
    become_local_rank(rank, size, port)
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, (os.cpu_count() or 1) // size)))
    try:
        sender.send((function(*args), None))
    except Exception as error:
        sender.send((None, describe_error(error)))
