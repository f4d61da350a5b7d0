"""`composer-masking check`: read the YAML, and start the ranks. This imports none of the stack."""

import os
import pickle
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from composer_masking.audit.check.report import CheckReport, CheckRequest
from composer_masking.audit.foundry.config import precheck_before_imports, read_config
from composer_masking.errors import MaskingError, describe_error
from composer_masking.terminal import quietly

_PASSED_ON = ("skip_masked_tokens", "masked_finetuning", "policy_optimization")


def run_check(request: CheckRequest) -> CheckReport:
    config = read_config(request.path, request.overrides)
    with quietly():
        precheck_before_imports(config)
    with tempfile.TemporaryDirectory() as folder:
        arguments = request, config, Path(folder)
        if request.world_size == 1:
            return _check_on_this_rank(*arguments)
        return run_on_ranks(request.world_size, Path(folder), _check_on_this_rank, *arguments)


def _check_on_this_rank(
    request: CheckRequest, config: dict[str, Any], scratch: Path
) -> CheckReport:
    with quietly() as caught:
        from composer_masking.audit.check.building import build_and_check

        report = build_and_check(request, config, scratch)
    messages = dict.fromkeys(str(warning.message) for warning in caught)
    report.notes += [message for message in messages if message.startswith(_PASSED_ON)]
    return report


def run_on_ranks(world_size: int, scratch: Path, function: Callable[..., Any], *args: Any) -> Any:
    """Return rank 0's result, or raise the first error of any rank."""
    import torch.multiprocessing
    from torch.distributed.elastic.utils.distributed import get_free_port

    try:
        arguments = world_size, get_free_port(), scratch, function, args
        torch.multiprocessing.spawn(_run, arguments, world_size)
    except torch.multiprocessing.ProcessExitedException as ended:
        report = scratch / f"error{ended.error_index}"
        died = f"rank {ended.error_index} died, perhaps out of memory; try --shrink or --rows"
        raise MaskingError(report.read_text() if report.exists() else died) from None
    return pickle.loads((scratch / "result0").read_bytes())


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
    rank: int, size: int, port: int, scratch: Path, function: Callable[..., Any], args: Any
) -> None:
    import torch

    become_local_rank(rank, size, port)
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, (os.cpu_count() or 1) // size))
    try:
        (scratch / f"result{rank}").write_bytes(pickle.dumps(function(*args)))
    except Exception as error:
        (scratch / f"error{rank}").write_text(describe_error(error))
        os._exit(1)  # Closing the Trainer could wait for a rank that is waiting for this one.
