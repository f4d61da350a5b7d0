"""``group_by_prefix`` beneath a Trainer: a sampler in place of its random one."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch.utils.data import Sampler

from composer_masking.errors import MaskingError
from composer_masking.hosts.transformers.losses import POST_TRAINERS, is_trls
from composer_masking.patching import inherits
from composer_masking.plan.ordering import Prefixes, advice, dealt

# A larger data set is read only where grouping is asked for.
_MOST_ROWS_FOR_ADVICE = 200_000
_ROWS_PER_READ = 1024


class GroupedSampler(Sampler[int]):
    """Gives every row once an epoch, for Accelerate to deal to the ranks a batch at a time."""

    def __init__(self, trainer: Any) -> None:
        require_groupable(trainer)
        args, self._rows = trainer.args, trainer.train_dataset
        self._seed = args.seed if args.data_seed is None else args.data_seed
        self._trainer, self._ranks = trainer, args.world_size
        self._batch_rows = args.train_batch_size
        self.step_rows = self._ranks * self._batch_rows * args.gradient_accumulation_steps
        self.prefixes = Prefixes(_tokens_in(self._rows, _column_of(trainer)))

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[int]:
        # Some releases of Accelerate give `set_epoch` a 0 once they have skipped batches.
        epoch = int(self._trainer.state.epoch or 0)
        order = self.prefixes.shuffled(self.step_rows, self._seed + epoch)
        return iter(dealt(order, self.step_rows, self._ranks, self._batch_rows).tolist())


def require_groupable(trainer: Any) -> None:
    if reason := _why_not_groupable(trainer):
        raise MaskingError(f"group_by_prefix cannot order the rows, as {reason}", "leave it out")


def advice_on_grouping(trainer: Any) -> str | None:
    """Return what grouping would save, if that is much and the rows are quick to read."""
    rows = trainer.train_dataset
    is_stored = isinstance(rows, list) or _is_plain_arrow(rows)
    if not is_stored or len(rows) > _MOST_ROWS_FOR_ADVICE or _why_not_groupable(trainer):
        return None
    try:
        sampler = GroupedSampler(trainer)
    except (TypeError, ValueError):  # The collator makes tokens of something else.
        return None
    return advice(sampler.prefixes.saving(sampler.step_rows), "group_by_prefix=True")


def _why_not_groupable(trainer: Any) -> str | None:
    args, rows, column = trainer.args, trainer.train_dataset, _column_of(trainer)
    if is_trls(trainer, *POST_TRAINERS) and not is_trls(trainer, "DPO"):
        return f"{type(trainer).__name__} needs an order of its own"
    strategy = getattr(args, "train_sampling_strategy", "random")
    if strategy != "random" or getattr(args, "group_by_length", False):
        return "the trainer's arguments ask for another order"
    if not hasattr(rows, "__len__") or inherits(rows, "torch.utils.data.dataset.IterableDataset"):
        return "the data set is a stream"
    if not (len(rows) and isinstance(first := rows[0], Mapping) and column in first):
        return f"the data set has no {column}"
    return None


def _column_of(trainer: Any) -> str:
    return "prompt_ids" if is_trls(trainer, "DPO") else "input_ids"


def _is_plain_arrow(rows: Any) -> bool:
    return inherits(rows, "datasets.arrow_dataset.Dataset") and rows.format["type"] != "custom"


def _tokens_in(rows: Any, column: str) -> Iterator[Any]:
    if not _is_plain_arrow(rows):
        yield from (rows[at][column] for at in range(len(rows)))
        return
    for table in rows.with_format("arrow", [column]).iter(_ROWS_PER_READ):
        yield from table[column].to_numpy()
