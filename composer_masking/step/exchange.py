"""All that ranks say to each other: the counts before a step, and any fault after it."""

import math
import zlib
from collections.abc import Iterable, Mapping, Sequence

import torch
from composer.devices import Device
from composer.utils import dist
from torch import Tensor

from composer_masking.errors import MaskingError
from composer_masking.step.record import (
    BASE_COUNTS,
    TARGETS,
    Counts,
    Microbatch,
    StepRecord,
    term_count,
)


def count_over_ranks(
    microbatches: Sequence[Microbatch],
    filler: Microbatch | None,
    counts: Counts,
    term_names: Sequence[str],
    device: Device,
    error: Exception | None,
    fingerprint: int,
) -> StepRecord:
    """Gather every rank's counts in one collective. With a filler, all ranks run equally many."""
    count_keys = [*BASE_COUNTS, *map(term_count, term_names)]
    targets = [each.num_targets for each in microbatches]
    lightest, heaviest = _weight_range(microbatches)
    local = {
        **{key: counts.get(key, 0.0) for key in count_keys},
        "failed": error is not None,
        "fingerprint": fingerprint,
        "microbatches": len(microbatches),
        "min_targets": min(targets, default=math.inf),
        "max_targets": max(targets, default=0),
        "empty": targets.count(0),
        "lightest": lightest,
        "heaviest": heaviest,
        "body": sum(each.body_positions for each in microbatches),
        "head": sum(each.head_positions for each in microbatches),
        "filler_body": filler.body_positions if filler else 0,
        "filler_head": filler.head_positions if filler else 0,
    }
    ranks = _gather(local, device)
    if any(ranks["failed"]):
        raise_on_all_ranks(error)

    per_rank = max(1, int(max(ranks["microbatches"])))
    fillers = [per_rank - count if filler else 0 for count in ranks["microbatches"]]

    def positions(part: str) -> int:
        in_fillers = zip(fillers, ranks[f"filler_{part}"], strict=True)
        return int(sum(ranks[part]) + sum(count * size for count, size in in_fillers))

    return StepRecord(
        counts={key: sum(ranks[key]) for key in count_keys},
        rank_targets=tuple(map(int, ranks[TARGETS])),
        rank_fingerprints=tuple(map(int, ranks["fingerprint"])),
        microbatches_per_rank=per_rank,
        min_microbatch_targets=0 if any(fillers) else int(min(ranks["min_targets"])),
        max_microbatch_targets=int(max(ranks["max_targets"])),
        num_empty_microbatches=int(sum(ranks["empty"]) + sum(fillers)),
        has_uniform_weights=max(ranks["heaviest"]) <= min(ranks["lightest"]),
        body_positions=positions("body"),
        head_positions=positions("head"),
    )


def stop_if_any_rank_failed(error: Exception | None, device: Device) -> None:
    if any(_gather({"failed": error is not None}, device)["failed"]):
        raise_on_all_ranks(error)


def raise_on_all_ranks(error: Exception | None) -> None:
    """Raise this rank's error, or else another rank's. Every rank must make the call."""
    messages = dist.all_gather_object(None if error is None else str(error))
    if error is not None:
        raise error
    rank, message = next(each for each in enumerate(messages) if each[1] is not None)
    raise MaskingError(f"on rank {rank}: {message}")


class Faults:
    """Problems found during a step, held back until all ranks can stop together.

    Raising at once would leave the other ranks waiting in backward, and reading a flag that is on
    the device would stall it in every microbatch.
    """

    def __init__(self) -> None:
        self._found: list[tuple[Tensor | bool, str]] = []
        self._loss_keys: dict[str, None] = {}

    def add(self, message: str, when: Tensor | bool = True) -> None:
        self._found.append((when, message))

    def note_loss_keys(self, keys: Iterable[str]) -> None:
        self._loss_keys.update(dict.fromkeys(keys))

    def raise_if_any(self, device: Device) -> None:
        flags = [device.tensor_to_device(torch.as_tensor(when)) for when, _ in self._found]
        raised = torch.stack(flags).tolist() if flags else []
        error = MaskingError(self._found[raised.index(True)][1]) if any(raised) else None
        keys = list(self._loss_keys)
        local = {"failed": error is not None, "keys": zlib.crc32(repr(keys).encode())}
        ranks = _gather(local, device)
        if any(ranks["failed"]):
            raise_on_all_ranks(error)
        if len(set(ranks["keys"])) > 1:
            # Composer would add up unrelated entries, or wait for one that never comes.
            raise MaskingError(
                f"the entries of the loss differ between ranks: {dist.all_gather_object(keys)}; "
                "return the same keys in the same order, even when an entry is empty"
            )


def _gather(local: Mapping[str, float], device: Device) -> dict[str, list[float]]:
    if dist.get_world_size() == 1:
        return {key: [value] for key, value in local.items()}
    # float64 holds every count of one step exactly.
    mine = device.tensor_to_device(torch.tensor(list(local.values()), dtype=torch.float64))
    return dict(zip(local, torch.stack(list(dist.all_gather(mine))).T.tolist(), strict=True))


def _weight_range(microbatches: Sequence[Microbatch]) -> tuple[float, float]:
    weights = [each.target_weights for each in microbatches if each.num_targets]
    if not weights:
        return math.inf, 0.0
    lightest, heaviest = torch.stack(torch.cat(weights).aminmax()).tolist()
    return lightest, heaviest
