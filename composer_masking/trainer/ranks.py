"""All that ranks say to each other. Every rank must make each call."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from composer import State
from composer.distributed.shared_utils import generate_oom_hook
from composer.utils import dist

from composer_masking.errors import MaskingError

Result = TypeVar("Result")


def gather(
    state: State, numbers: Sequence[float] = (), error: Exception | None = None
) -> list[list[float]]:
    """Return every rank's numbers, in one collective. If any has an error, all raise it."""
    ranks = [[float(error is not None), *numbers]]
    if dist.get_world_size() > 1:
        # float64 holds every count of one step exactly.
        mine = state.device.tensor_to_device(torch.tensor(ranks[0], dtype=torch.float64))
        ranks = torch.stack(list(dist.all_gather(mine))).tolist()
    if not any(failed for failed, *_ in ranks):
        return [rank[1:] for rank in ranks]
    messages = dist.all_gather_object(None if error is None else str(error))
    if error is not None:
        raise error
    rank, message = next(each for each in enumerate(messages) if each[1] is not None)
    raise MaskingError(f"on rank {rank}: {message}")


def together(
    state: State,
    work: Callable[[], Result],
    describe: Callable[[Result], Sequence[float]],
    num_numbers: int,
) -> tuple[Result, list[list[float]]]:
    """Return this rank's result, and every rank's numbers about its own. An error reaches all."""
    try:
        result = work()
        numbers = describe(result)
    except Exception as error:
        gather(state, [0.0] * num_numbers, error)
        raise
    return result, gather(state, numbers)


def retry_if_any_rank_is_out_of_memory(state: State) -> None:
    """Such a rank waits in a collective of Composer's, and would never come to one of ours."""
    if state.auto_microbatching and dist.get_world_size() > 1:
        generate_oom_hook(state.device)()
