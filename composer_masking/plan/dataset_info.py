"""What the library's loader says about its batches, for the parts of a run that need to know."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple

#: The batch key that says how many rows of the file each example stands for: 1, or 0 for a later
#: example of the same row.
NUM_SAMPLES = "num_samples"
#: The batch key with each example's file and line.
WHERE = "where"
UNNAMED = "default"  # The source of a row that names none.
WEIGHT_COLUMNS = ("weight", "loss_mask")


class RowKind(Enum):
    """What a row holds. The values complete "the row has ..."."""

    ANSWERS = "an answer to train on"
    PAIRS = "a chosen and a rejected answer"
    LABELLED = "an answer with a label"
    PROMPTS = "a prompt alone"


class SourceTargets(NamedTuple):
    """What ``max_seq_len`` leaves of one source's targets, held out or not."""

    label: str
    kept: int
    lost: int
    #: The least ``max_seq_len`` that would lose no target.
    needed_length: int
    #: The number of prompts of each length, among the rows that have no answer.
    prompt_lengths: Mapping[int, int] = {}

    @property
    def lost_share(self) -> float:
        return self.lost / (self.kept + self.lost or 1)


class Holdout(NamedTuple):
    """Which rows are held out, and whether a loader reads those or the others."""

    fraction: float = 0.0
    seed: int = 0
    is_read: bool = False


@dataclass(frozen=True)
class DatasetInfo:
    """What the loader ``masked_finetuning`` says about its batches."""

    #: Each kind of row, and where the first one is.
    kinds: dict[RowKind, str]
    max_seq_len: int
    has_decoder: bool
    pad_token: int
    tokenizer: Any
    pad_to_multiple_of: int = 1
    #: By ``source_id``. It is empty if neither the config nor any row names a source.
    source_names: tuple[str, ...] = ()
    #: The file and line of the first weight that is neither 0 nor 1, and of the first such row.
    first_weight: str | None = None
    first_row_weight: str | None = None
    #: The other columns that any prompt has.
    columns: tuple[str, ...] = ()
    #: Where any row is a chat, the token that ends a turn.
    end_token: int | None = None
    #: The template that writes its chats, unless the tokenizer has none and no row needs one.
    chat_template: str | dict[str, str] | None = None
    targets: tuple[SourceTargets, ...] = ()
    max_lost: float = 1.0
    holdout: Holdout = Holdout()
    #: The total weight of an epoch's desirable answers, and that of its undesirable ones.
    labels: tuple[float, float] = (0, 0)


class FixedBatches(list[Any]):
    """Batches that a loader has given, to be trained on as if they still came from it."""

    def __init__(self, batches: Iterable[Any], dataset_info: DatasetInfo | None) -> None:
        super().__init__(batches)
        self.dataset_info = dataset_info


def dataset_info_of(loader: Any) -> DatasetInfo | None:
    dataset_info = getattr(loader, "dataset_info", None)
    return dataset_info if isinstance(dataset_info, DatasetInfo) else None


def max_seq_len_of(loader: Any) -> int:
    """Return the loader's ``max_seq_len``, or 0 if it does not say."""
    dataset_info = dataset_info_of(loader)
    return 0 if dataset_info is None else dataset_info.max_seq_len


def dropped_weight_columns(loader: Any) -> list[str]:
    """Return the weight columns in MDS shards that one of llm-foundry's data sets would drop."""
    dataset = getattr(loader, "dataset", None)
    if not type(dataset).__module__.startswith("llmfoundry."):
        return []
    shards = getattr(dataset, "shards", ())
    columns = {name for shard in shards for name in getattr(shard, "column_names", ())}
    return [name for name in WEIGHT_COLUMNS if name in columns]
