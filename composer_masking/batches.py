"""Read and replace the labels of a batch, whether it is a mapping or a tuple."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from composer_masking.errors import MaskingError

Batch = Mapping[str, Any]
# As in Composer's own algorithms: a key, an index, or a getter and a setter.
TargetKey = str | int | tuple[Callable[[Any], Any], Callable[[Any, Any], Any]] | None


def require_target_key(target_key: Any) -> TargetKey:
    is_pair = isinstance(target_key, tuple | list) and len(target_key) == 2
    is_key = isinstance(target_key, str | int | None) and not isinstance(target_key, bool)
    if not (is_key or (is_pair and all(map(callable, target_key)))):
        raise MaskingError(
            f"target_key is {target_key!r}",
            "give the labels' key in a mapping, their index in a tuple, or a pair of functions "
            "that get and set them",
        )
    return target_key


def by_name(batch: Any, target_key: TargetKey = None) -> Batch:
    """Return the batch as the mask rule reads it: a mapping with the targets under ``labels``.

    >>> by_name(("inputs", "targets"))
    {'labels': 'targets'}
    """
    require_target_key(target_key)
    if isinstance(batch, Mapping) and target_key in (None, "labels"):
        return batch
    others = batch if isinstance(batch, Mapping) else {}
    return {**others, "labels": _find_labels(batch, target_key)}


def with_values(batch: Any, values: Batch, target_key: TargetKey = None) -> Any:
    """Return a copy of the batch in which these values of :func:`by_name` are replaced.

    >>> with_values(("inputs", "targets"), {"labels": "masked"})
    ('inputs', 'masked')
    """
    others = {key: value for key, value in values.items() if key != "labels"}
    changed = {**batch, **others} if isinstance(batch, Mapping) else batch
    if "labels" not in values:
        return changed
    if isinstance(target_key, tuple | list):
        return target_key[1](_copy_containers(changed), values["labels"])
    if isinstance(batch, Mapping):
        return {**changed, "labels" if target_key is None else target_key: values["labels"]}
    items = list(batch)
    items[1 if target_key is None else int(target_key)] = values["labels"]
    return like(batch, items)


def without_labels(batch: Batch) -> dict[str, Any]:
    return {key: value for key, value in batch.items() if key != "labels"}


def like(sequence: Sequence[Any], items: list[Any]) -> Sequence[Any]:
    """Return ``items`` as a list or a tuple, whichever ``sequence`` is."""
    return items if isinstance(sequence, list) else tuple(items)


def _find_labels(batch: Any, target_key: TargetKey) -> Any:
    if isinstance(target_key, tuple | list):
        return target_key[0](batch)
    key = 1 if target_key is None else target_key
    if isinstance(batch, Mapping):
        if key in batch:
            return batch[key]
        holds = f"the batch has only {list(batch)}"
    elif isinstance(batch, tuple | list):
        if isinstance(key, int) and -len(batch) <= key < len(batch):
            return batch[key]
        holds = f"the batch is a {type(batch).__name__} of length {len(batch)}"
    else:
        raise MaskingError(
            f"the batch is a {type(batch).__name__}",
            "have the collator return a mapping with 'labels', or a tuple of inputs and labels",
        )
    raise MaskingError(f"no labels are at {key!r}, as {holds}", "set target_key to where they are")


def _copy_containers(value: Any) -> Any:
    # A user's setter may write in place, and the batch that it came from must not change.
    if isinstance(value, Mapping):
        return {key: _copy_containers(inner) for key, inner in value.items()}
    if isinstance(value, tuple | list):
        return like(value, [_copy_containers(inner) for inner in value])
    return value
