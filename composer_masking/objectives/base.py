"""What all objectives share. An objective is written on the engine's verbs, and knows no trainer.

A host trains one step of it like this::

    objective.begin(Context(policy, reference))
    batch = objective.annotate(objective.roll_out(rows))
    policy.forward_backward(batch, loss=objective)
    logs = objective.end_step()
"""

import pkgutil
from abc import abstractmethod
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from composer_masking.batches import Batch
from composer_masking.config import OBJECTIVES, ObjectiveOptions
from composer_masking.distributed import Ranks
from composer_masking.engine.losses import Loss
from composer_masking.engine.verbs import Verbs, logprobs_at
from composer_masking.errors import MaskingError
from composer_masking.lookup import function_name
from composer_masking.loss import weighted_sum
from composer_masking.models.driver import ModelDriver
from composer_masking.models.switches import adapters_off, disable_dropout
from composer_masking.plan.dataset_info import DatasetInfo, RowKind


@dataclass(frozen=True)
class Context:
    """The models of a step or an evaluation, and what is known of its rows beyond their columns."""

    policy: Verbs
    #: Without one, the reference is the policy with its LoRA adapters off.
    reference: Verbs | None = None
    #: It turns completions into text for the rewards.
    tokenizer: Any = None
    #: A token that ends a completion, beside the model's and the tokenizer's EOS.
    end_token: int | None = None
    seed: int = 0
    #: How many steps have been trained before this batch, or None in an evaluation.
    step: int | None = 0
    #: The most tokens of an example that the objective makes itself.
    max_seq_len: int | None = None
    #: What the width of such a batch is rounded up to.
    width_multiple: int = 1
    #: Every field that some prompt has. A reward gets None for a row without it.
    fields: Sequence[str] = ()
    #: The total weight of an epoch's desirable answers, and that of its undesirable ones.
    label_weights: tuple[float, float] = (0, 0)
    #: How many neighbouring ranks hold the same rows.
    replicas: int = 1

    @classmethod
    def of(
        cls, policy: Verbs, reference: Verbs | None, dataset_info: DatasetInfo, **others: Any
    ) -> "Context":
        """Return the context for the rows of the loader ``masked_finetuning``."""
        return cls(
            policy,
            reference,
            tokenizer=dataset_info.tokenizer,
            end_token=dataset_info.end_token,
            max_seq_len=dataset_info.max_seq_len,
            width_multiple=dataset_info.pad_to_multiple_of,
            fields=dataset_info.columns,
            label_weights=dataset_info.labels,
            **others,
        )

    @property
    def ranks(self) -> Ranks:
        return self.policy.host.ranks

    @property
    def num_shards(self) -> int:
        """How many different parts of the global batch the ranks hold."""
        return self.ranks.size // self.replicas

    def place_of(self, row: int) -> int:
        """Return a local row's index in the global batch, as a sampler deals rows in turn."""
        return row * self.num_shards + self.ranks.rank // self.replicas


class Objective(Loss):
    """A loss over the targets' log-probabilities. Its methods come in the order of a run.

    All ranks must make each call, with their own rows on the CPU. Beside ``input_ids``,
    ``attention_mask`` and ``labels``, a batch may have the columns ``group``, which is equal for
    the examples of one row of the data, ``row_weight`` and ``loss_mask``.
    """

    #: The kinds of row that it trains on. For any other, an error says what it needs, and the cure.
    kinds: tuple[RowKind, ...]
    needs: str
    otherwise: str
    #: The means that it logs, under its prefix.
    prefix: str
    logged: tuple[str, ...]
    uses_reference = True
    spec = logprobs_at(1.0)

    def __init__(self, options: Any) -> None:
        self.name, self.options = function_name(options.objective), options

    def start(self, driver: ModelDriver) -> None:
        """Check and ready the policy, once, as it was first built."""
        if driver.has_own_loss or driver.output_embedding is None:
            raise MaskingError(
                f"{self.name} takes the place of a stock language model's loss, and {driver.name} "
                "is not one",
                "use hf_causal_lm, mpt_causal_lm or hf_t5",
            )
        # With dropout, the policy would differ from its reference before the first update.
        disable_dropout(driver.model)

    def begin(self, context: Context) -> None:
        """Begin a step or an evaluation."""
        self.context = context
        #: For each of ``logged``, this rank's weighted sum and its weight.
        self._sums: dict[str, Tensor] = {}
        #: What is logged of the whole batch, and is the same on all ranks.
        self._statistics: dict[str, float] = {}

    def roll_out(self, batch: Batch) -> Batch:
        """Return the examples to train on, which an on-policy objective samples from prompts."""
        return batch

    @abstractmethod
    def annotate(self, batch: Batch) -> Batch:
        """Return the batch with the further columns that ``losses`` reads."""

    def start_pass(self, loss_scale: float) -> None:
        self._sums = {}

    def end_step(self) -> dict[str, float]:
        """Finish a step whose gradient has been taken, and return its log keys and values."""
        return self._logs()

    @abstractmethod
    def evaluate(self, batch: Batch) -> Batch:
        """Score one batch of an evaluation. Return the examples for the model's own metrics."""

    def end_evaluation(self) -> dict[str, float]:
        """Return the log keys and values of all batches since :meth:`begin`."""
        return self._logs()

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass

    def _reference_logprobs(self, batch: Batch) -> Tensor:
        policy, reference = self.context.policy, self.context.reference
        with nullcontext() if reference else adapters_off(policy.driver.model):
            return (reference or policy).logprobs(batch, temperature=self.spec.temperature)

    def _log(self, name: str, values: Tensor, weights: Tensor) -> None:
        """Add some values to the weighted mean of this name."""
        sums = torch.stack(
            [weighted_sum(values.detach().double(), weights), weights.sum().double()]
        )
        self._sums[name] = self._sums.get(name, 0) + sums

    def _means(self) -> dict[str, float]:
        """Return each mean over all ranks, unless it has no values."""
        nothing = torch.zeros(2, dtype=torch.float64)
        sums = torch.stack([self._sums.get(name, nothing).cpu() for name in self.logged])
        pairs = zip(self.logged, self.context.ranks.sum(sums).tolist(), strict=True)
        return {name: total / weight for name, (total, weight) in pairs if weight}

    def _logs(self) -> dict[str, float]:
        values = {**self._means(), **self._statistics}
        del self.context  # It would keep the models alive.
        return {f"{self.prefix}/{name}": value for name, value in values.items()}


def row_numbers(batch: Batch) -> Tensor:
    """Return, for each example, the number of its row among this rank's rows."""
    groups = batch.get("group", torch.arange(len(batch["input_ids"])))
    return torch.as_tensor(groups).unique(return_inverse=True)[1]


def row_weights(batch: Batch) -> Tensor:
    return batch.get("row_weight", torch.ones(len(batch["input_ids"])))


def build_objective(options: ObjectiveOptions) -> Objective:
    """Return the objective that the options name, from ``OBJECTIVES`` or the user's own."""
    function = options.objective
    if function in OBJECTIVES:
        function = pkgutil.resolve_name(f"{__package__}.{OBJECTIVES[function][1]}")
        if isinstance(function, type):
            return function(options)
    return pkgutil.resolve_name(f"{__package__}.pairs:PairLoss")(options, function)
