"""Each label's log-probability, and the interface of an objective that is a loss over those."""

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from composer_masking.batches import Batch
from composer_masking.config import IGNORE_INDEX, OBJECTIVES, MeanOver, ObjectiveOptions
from composer_masking.distributed import Ranks
from composer_masking.errors import MaskingError
from composer_masking.families.adapter import Adapter
from composer_masking.families.switches import disable_dropout
from composer_masking.lookup import function_name
from composer_masking.loss import Term
from composer_masking.masks import MaskRule, build_loss_mask, get_token_labels
from composer_masking.metrics import GroupedMean
from composer_masking.plan.dataset_info import DatasetInfo, RowKind
from composer_masking.reductions import expand_mask, widest_float


def token_logprobs(
    logits: Tensor,
    labels: Tensor,
    mask: Tensor | None = None,
    *,
    shift_labels: bool = True,
    ignore_index: int = IGNORE_INDEX,
    attention_mask: Tensor | None = None,
) -> Tensor:
    """Return ``log p(label)``, aligned with ``labels`` and 0 wherever there is no target.

    ``logits`` is (rows, positions, vocabulary). With ``shift_labels`` the logits at t score label
    t + 1; pass ``False`` for seq2seq and masked LMs. If padding has labels, pass the result of
    :func:`build_loss_mask` as ``mask``, or the ``attention_mask`` of the labels' side. A mask only
    selects here: its weights are for the reduction.

    >>> token_logprobs(torch.zeros(1, 3, 4), torch.tensor([[1, 2, -100]]))
    tensor([[ 0.0000, -1.3863,  0.0000]])
    """
    batch = {"labels": get_token_labels({"labels": labels}), "attention_mask": attention_mask}
    scored = build_loss_mask(batch, shift_labels=shift_labels, ignore_index=ignore_index) != 0
    if logits.shape[:-1] != labels.shape:
        raise MaskingError(
            f"logits has shape {tuple(logits.shape)} but labels has {tuple(labels.shape)}",
            "give unshifted logits, with one row of scores per label",
        )
    if mask is not None:
        scored &= expand_mask(mask, labels.shape, "labels") != 0
    # Labels move to the logits and the results move back: rolling the logits would copy them.
    shift = int(shift_labels)
    predicts = scored.roll(-shift, 1)
    targets = torch.where(scored, labels, 0).roll(-shift, 1).long()
    logits = torch.where(predicts[..., None], logits, 0).to(widest_float(logits))
    losses = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none")
    return torch.where(predicts, -losses.view_as(labels), 0).roll(shift, 1)


@dataclass(frozen=True)
class PolicyOutputs:
    """The policy's results, each shaped like the labels, and 0 where there is no target."""

    logprobs: Tensor
    entropies: Tensor
    values: Tensor | None = None


class LoaderContext(NamedTuple):
    """What a host knows of the loader that a batch came from."""

    dataset_info: DatasetInfo
    #: How many neighbouring ranks hold the same rows.
    replicas: int
    seed: int
    #: How many steps have been trained before this batch, or None in an evaluation.
    step: int | None


class Sample(NamedTuple):
    """One completion of a policy's, and what it was given for it."""

    #: Its prompt's place in the global batch, and its own in that prompt's group.
    place: int
    number: int
    where: str
    prompt: str
    completion: str
    length: int
    is_finished: bool
    reward: float
    #: If there are several functions, what each gave, or None where it does not apply.
    rewards: dict[str, float | None]


@dataclass(frozen=True)
class RunContext:
    """What an objective may ask of its run. All ranks must make each call, with CPU tensors."""

    adapter: Adapter
    ranks: Ranks
    loader: LoaderContext
    is_sharded: bool
    rule: Callable[[Batch], MaskRule]
    score_policy: Callable[[Batch], PolicyOutputs]
    score_reference: Callable[[Batch], Tensor]
    #: From prompts, uniform draws of (prompts, most tokens) and stop tokens, to completions.
    sample: Callable[[list[list[int]], Tensor, set[int]], list[list[int]]]

    @property
    def num_shards(self) -> int:
        """How many different parts of the global batch the ranks hold."""
        return self.ranks.size // self.loader.replicas

    def place_of(self, row: int) -> int:
        """Return a local row's index in the global batch, as a sampler deals rows in turn."""
        return row * self.num_shards + self.ranks.rank // self.loader.replicas


class ObjectiveMetrics(GroupedMean):
    """What an objective logs for a step or an evaluation."""

    def __init__(self, groups: Sequence[str]) -> None:
        super().__init__(groups)
        #: All ranks' samples, in the order of their rows.
        self.samples: list[Sample] = []
        #: The batches of an evaluation that can be scored only once it has seen all.
        self.waiting: list[Any] = []

    def add(self, name: str, values: Tensor, mask: Tensor) -> None:
        self.update(values, values.new_full((), self.groups.index(name)).long(), mask)


class PolicyObjective(ABC):
    """A loss over each target's log-probability. Its methods come in the order of a run."""

    #: The rows that it trains on, the end of "the row has ..., but ...", and the cure for that.
    kinds: tuple[RowKind, ...]
    needs: str
    otherwise: str
    #: The names in its ``ObjectiveMetrics``, which are logged under its prefix.
    prefix: str
    logged: tuple[str, ...]
    temperature = 1.0
    uses_reference = True
    #: From the last hidden states to one value each, if it has a value head.
    values: Callable[[Tensor], Tensor] | None = None

    def __init__(self, options: Any) -> None:
        self.name = function_name(options.objective)
        self.options = options

    def start(self, model: Any, adapter: Adapter) -> None:
        """Check and ready the model, which is as it was first built."""
        if adapter.has_own_loss or adapter.output_embedding is None:
            raise MaskingError(
                f"{self.name} takes the place of a stock language model's loss, and {adapter.name} "
                "is not one",
                "use hf_causal_lm, mpt_causal_lm or hf_t5",
            )
        # With dropout, the policy would differ from its reference before the first update.
        disable_dropout(model)

    def expand(self, batch: Batch, run: RunContext, metrics: ObjectiveMetrics) -> Batch:
        """Turn the loader's batch into the one that callbacks see."""
        return batch

    @abstractmethod
    def annotate(self, batch: Batch, run: RunContext, metrics: ObjectiveMetrics) -> Batch:
        """Add, once in a step, all that belongs to the whole batch."""

    def start_pass(self, loss_scale: float) -> None:  # noqa: B027
        """Start a pass over a step. A step may be run again, and only its last pass counts."""

    @abstractmethod
    def terms(
        self, outputs: PolicyOutputs, batch: Batch, weights: Tensor, metrics: ObjectiveMetrics
    ) -> list[Term]:
        """Return a microbatch's terms. Its labels' ``weights`` alone are on the CPU."""

    def end_step(self, ranks: Ranks) -> None:  # noqa: B027
        pass

    @abstractmethod
    def evaluate(self, batch: Batch, run: RunContext, metrics: ObjectiveMetrics) -> Batch:
        """Add to ``metrics``, and return the batch for the model's own metrics."""

    def end_evaluation(self, run: RunContext, metrics: ObjectiveMetrics) -> None:  # noqa: B027
        pass

    def summarise(self, metrics: dict[str, float], samples: list[Sample]) -> dict[str, float]:
        """Return the log keys and their values."""
        return {f"{self.prefix}/{name}": value for name, value in metrics.items()}

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:  # noqa: B027
        pass


def term(
    name: str, values: Tensor, weights: Tensor, over: MeanOver, coefficient: float = 1.0
) -> Term:
    return Term(name, values, weights if weights.any() else 0.0, over, coefficient)


def build_objective(options: ObjectiveOptions) -> PolicyObjective:
    """Return the objective that the options name, from ``OBJECTIVES`` or the user's own."""
    function = options.objective
    if function in OBJECTIVES:
        function = pkgutil.resolve_name(f"{__package__}.{OBJECTIVES[function][1]}")
        if isinstance(function, type):
            return function(options)
    return pkgutil.resolve_name(f"{__package__}.pairs:PairLoss")(options, function)
