"""What the step asks of such an objective, and what the objective may ask of the run."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from composer import State
from composer.utils import dist
from torch import Tensor

from composer_masking.adapters.base import Adapter
from composer_masking.adapters.dropout import disable_dropout
from composer_masking.batches import Batch
from composer_masking.errors import MaskingError
from composer_masking.loss.terms import Term
from composer_masking.masks import MaskRule
from composer_masking.metrics import GroupedMean
from composer_masking.plan.contents import Contents, Kind
from composer_masking.plan.counts import Over
from composer_masking.tuning.reference import Reference


@dataclass(frozen=True)
class Outputs:
    """The policy's results, each shaped like the labels, and 0 where there is no target."""

    logprobs: Tensor
    entropies: Tensor
    values: Tensor | None = None


@dataclass(frozen=True)
class Run:
    """Every rank must make each of these calls. They take and give tensors on the CPU."""

    state: State
    adapter: Adapter
    contents: Contents
    #: How many neighbouring ranks hold the same rows.
    replicas: int
    rule: Callable[[Batch], MaskRule]
    score_policy: Callable[[Batch], Outputs]
    score_reference: Callable[[Batch], Tensor]
    #: Returns every rank's numbers, or raises any rank's error on all.
    gather: Callable[[Sequence[float], Exception | None], list[list[float]]]

    def place_of(self, row: int) -> int:
        """Where a row of this rank's is in the global batch, as a sampler deals rows in turn."""
        shards = dist.get_world_size() // self.replicas
        return row * shards + dist.get_global_rank() // self.replicas


class Means(GroupedMean):
    """What an objective logs for a step or an evaluation."""

    def add(self, name: str, values: Tensor, mask: Tensor) -> None:
        self.update(values, values.new_full((), self.groups.index(name)).long(), mask)


class PolicyObjective(ABC):
    """Its methods come in the order of a run."""

    name: str
    #: The rows that it trains on, and the end of "the row has ..., but ...".
    kinds: tuple[Kind, ...]
    needs: str
    #: The names in its ``Means``, which are logged under its prefix.
    prefix: str
    logged: tuple[str, ...]
    temperature = 1.0
    #: From the last hidden states to one value each, if it has a value head.
    values: Callable[[Tensor], Tensor] | None = None

    def __init__(self, reference: Reference | None) -> None:
        self.reference = reference

    def start(self, model: Any, adapter: Adapter) -> None:
        """The model is as it was first built."""
        if adapter.has_own_loss or adapter.output_embedding is None:
            raise MaskingError(
                f"{self.name} takes the place of a stock language model's loss, and {adapter.name} "
                "is not one; use hf_causal_lm, mpt_causal_lm or hf_t5"
            )
        # With dropout, the policy would differ from its reference before the first update.
        disable_dropout(model)

    def expand(self, batch: Batch, run: Run, means: Means) -> Batch:
        """Turn the loader's batch into the one that callbacks see."""
        return batch

    @abstractmethod
    def annotate(self, batch: Batch, run: Run, means: Means) -> Batch:
        """Add, once in a step, all that belongs to the whole batch."""

    def start_pass(self, state: State) -> None:  # noqa: B027
        """A step may be run again, and only its last pass counts."""

    @abstractmethod
    def terms(self, outputs: Outputs, batch: Batch, weights: Tensor, means: Means) -> list[Term]:
        """For one microbatch on the device. ``weights`` are the labels', on the CPU."""

    def end_step(self, state: State) -> None:  # noqa: B027
        pass

    @abstractmethod
    def evaluate(self, batch: Batch, run: Run, means: Means) -> Batch:
        """Add to ``means``, and return the batch for the model's own metrics."""

    def summarise(self, means: dict[str, float]) -> dict[str, float]:
        """The log keys and their values."""
        return {f"{self.prefix}/{name}": value for name, value in means.items()}

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:  # noqa: B027
        pass


def term(name: str, values: Tensor, weights: Tensor, over: Over, coefficient: float = 1.0) -> Term:
    return Term(name, values, weights if weights.any() else 0.0, over, coefficient)
