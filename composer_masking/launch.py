"""Start ranks on this machine, which talk on the loopback address only."""

import atexit
import os
import pickle
import signal
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

from composer_masking.errors import MaskingError

Result = TypeVar("Result")

#: The exit status of a process that Ctrl-C has stopped.
INTERRUPTED = 128 + signal.SIGINT
#: Ctrl-C, and what a cluster's scheduler sends.
STOPPING_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def run_on_ranks(world_size: int, work: Callable[[], Result], *, if_one_dies: str) -> Result:
    """Return rank 0's result of ``work``, or raise the first error of any rank.

    A SIGTERM and the first Ctrl-C are passed on to the ranks, and a second Ctrl-C ends them.
    """
    import torch.multiprocessing
    from torch.distributed.elastic.utils.distributed import get_free_port

    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        arguments = world_size, get_free_port(), scratch, work
        ranks = torch.multiprocessing.spawn(_run, arguments, world_size, join=False)
        try:
            _wait_for(ranks)
        except torch.multiprocessing.ProcessExitedException as ended:
            if ended.exit_code == INTERRUPTED:
                raise KeyboardInterrupt from None
            report = scratch / f"error{ended.error_index}"
            if report.exists():
                raise pickle.loads(report.read_bytes()) from None
            died = f"rank {ended.error_index} died, perhaps out of memory"
            raise MaskingError(died, if_one_dies) from None
        finally:
            for process in ranks.processes:
                process.kill()
        return pickle.loads((scratch / "result0").read_bytes())


def _wait_for(ranks: Any) -> None:
    def pass_on(number: int, frame: Any) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        for pid in ranks.pids():
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    before = {number: signal.signal(number, pass_on) for number in STOPPING_SIGNALS}
    try:
        while not ranks.join():
            pass
    except Exception:
        if signal.getsignal(signal.SIGINT) is pass_on:
            raise
        raise KeyboardInterrupt from None  # A rank that is still starting up just dies of it.
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def is_launched() -> bool:
    """Return whether a launcher such as torchrun has made this process one of several."""
    return int(os.environ.get("WORLD_SIZE", 1)) > 1


def meet_the_other_ranks(timeout: float, *, on_gpu: bool = True) -> Any:
    """Join any other processes of a run, and return this one's device. That is a GPU if it may."""
    import torch

    device = torch.device("cpu")
    if on_gpu and torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))))
    if is_launched() and not torch.distributed.is_initialized():
        backend = "nccl" if device.type == "cuda" else "gloo"
        torch.distributed.init_process_group(backend, timeout=timedelta(seconds=timeout))
        atexit.register(torch.distributed.destroy_process_group)  # Or its threads abort the exit.
    return device


def become_local_rank(rank: int, size: int, port: int) -> None:
    """Set what Composer's launcher would."""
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


def _run(rank: int, size: int, port: int, scratch: Path, work: Callable[[], Any]) -> None:
    # After a failure, closing the Trainer could wait for a rank that is waiting for this one.
    try:
        import torch

        become_local_rank(rank, size, port)
        if "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(max(1, (os.cpu_count() or 1) // size))
        (scratch / f"result{rank}").write_bytes(pickle.dumps(work()))
    except KeyboardInterrupt:
        os._exit(INTERRUPTED)
    except Exception as error:
        (scratch / f"error{rank}").write_bytes(pickle.dumps(MaskingError.of(error)))
        os._exit(1)
