"""Make an error in reading the data one error on every rank, and not a hang of the others."""

from collections.abc import Callable
from typing import TypeVar

from composer.utils import dist

from composer_masking.errors import MaskingError, describe_error

Result = TypeVar("Result")


def from_every_rank(work: Callable[[], Result]) -> list[Result]:
    """Each rank's result of ``work``. Before the ranks have met, there is only this one's."""
    if not (dist.is_initialized() and dist.get_world_size() > 1):
        return [work()]
    result, error = None, None
    try:
        result = work()
    except Exception as raised:
        error = raised
    ranks = dist.all_gather_object((result, error and describe_error(error)))
    for rank, (_, message) in enumerate(ranks):
        if message is not None:
            is_everywhere = all(other == message for _, other in ranks)
            raise MaskingError(
                message if is_everywhere else f"on rank {rank}: {message}"
            ) from error
    return [result for result, _ in ranks]  # type: ignore[misc]
