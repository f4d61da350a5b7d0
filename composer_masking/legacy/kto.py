"""KTOModel, and the algorithm KTOReference that it needs."""

import math
from typing import Any

import torch
from composer import Algorithm, Event, Logger, State
from composer.core import get_precision_context
from composer.utils import dist
from torch import Tensor, nn
from torchmetrics import Metric

from composer_masking.batches import Batch, by_name
from composer_masking.errors import MaskingError
from composer_masking.hosts.composer.frozen import freeze_beside
from composer_masking.hosts.composer.host import ranks_of, retry_if_any_rank_is_out_of_memory
from composer_masking.hosts.composer.link import TrainerLink
from composer_masking.legacy.scoring import Policy, in_chunks, require_keys, rule_for, score_labels
from composer_masking.masks import (
    get_token_labels,
)
from composer_masking.metrics import GroupedMean
from composer_masking.objectives.kto import (
    SPARE,
    RowSegment,
    estimate_kl_baseline,
    join_parts,
    kto_loss,
    split_rows,
)
from composer_masking.reductions import reduce_loss, widest_float

_EVENTS = (
    Event.BATCH_START,
    Event.BEFORE_TRAIN_BATCH,
    Event.AFTER_TRAIN_BATCH,
    Event.EVAL_BATCH_START,
    Event.EVAL_BEFORE_FORWARD,
)


class KTOModel(Policy):
    """A policy trained on rows that are each marked ``desirable`` or not, in any mix.

    Train it with :class:`KTOReference`, which adds the reference's log-probabilities and the
    baseline to each batch. The arguments are those of :func:`kto_loss`.
    """

    def __init__(
        self,
        language_model: nn.Module,
        *,
        beta: float = 0.1,
        desirable_weight: float = 1.0,
        undesirable_weight: float = 1.0,
    ) -> None:
        super().__init__(language_model)
        self.beta = beta
        self.desirable_weight = desirable_weight
        self.undesirable_weight = undesirable_weight

    def forward(self, batch: Batch) -> Tensor:
        """Return each row's log-probability of its completion."""
        return score_labels(self.language_model, batch).logprobs.sum(1)

    def loss(self, outputs: Tensor, batch: Batch) -> Tensor:
        require_keys(batch, ("reference_logprobs", "kl_baseline"), "add the KTOReference algorithm")
        losses = kto_loss(
            outputs,
            batch["reference_logprobs"],
            batch["desirable"],
            kl_baseline=batch["kl_baseline"],
            beta=self.beta,
            desirable_weight=self.desirable_weight,
            undesirable_weight=self.undesirable_weight,
        )
        return reduce_loss(losses, self.rule.weights(batch).any(1), "sequence_mean")

    def get_metrics(self, is_train: bool = False) -> dict[str, Metric]:
        return {"reward": GroupedMean(["undesirable", "desirable"])}

    def update_metric(self, batch: Batch, outputs: Any, metric: Metric) -> None:
        rewards = self.beta * (outputs - batch["reference_logprobs"])
        metric.update(rewards, batch["desirable"].long(), self.rule.weights(batch).any(1))


class KTOReference(Algorithm):
    """Add ``reference_logprobs`` and ``kl_baseline``, one per row, to every batch.

    The baseline pairs each prompt of the global batch with the next row's completion, without
    gradient. The model's ``forward`` returns each row's log-probability, as in ``KTOModel``.

    Args:
        reference: A copy of the Hugging Face model from before training. It is frozen, and stays
            out of the optimizer and the checkpoint.
    """

    def __init__(self, reference: nn.Module) -> None:
        self.reference: Any = reference
        self.rule = rule_for(reference)
        self._unscored: tuple[Batch, list[tuple[RowSegment, RowSegment]]] | None = None
        self._targets_scored: Tensor | None = None

    def __repr__(self) -> str:
        return f"KTOReference(reference={type(self.reference).__name__!r})"

    def match(self, event: Event, state: State) -> bool:
        return event in _EVENTS

    def apply(self, event: Event, state: State, logger: Logger) -> None:
        if event in (Event.BATCH_START, Event.EVAL_BATCH_START):
            rows = self._add_columns(state)
            self._unscored = (state.batch, rows) if event == Event.BATCH_START else None
        # Composer retries a step that runs out of memory from BEFORE_TRAIN_BATCH on. It has cut
        # the batch by then, but into views, which see the columns being filled in.
        scores_now = Event.BEFORE_TRAIN_BATCH if state.auto_microbatching else Event.BATCH_START
        if event == scores_now and self._unscored is not None:
            batch, rows = self._unscored
            batch["reference_logprobs"].copy_(self._run(self._reference, batch, state))
            baseline = self._baseline(rows, state)
            batch["kl_baseline"].fill_(baseline)
            logger.log_metrics({"kto/kl_baseline": baseline})
            self._unscored, self._targets_scored = None, self.rule.weights(batch) != 0
        elif event == Event.AFTER_TRAIN_BATCH:
            self._require_same_targets(state)
        elif event == Event.EVAL_BEFORE_FORWARD:
            # Evaluation reports rewards, which do not use the baseline.
            logprobs = self._run(self._reference, state.batch, state, len(state.batch["labels"]))
            state.batch["reference_logprobs"] = state.device.tensor_to_device(logprobs)

    def _add_columns(self, state: State) -> list[tuple[RowSegment, RowSegment]]:
        freeze_beside(TrainerLink.of(state).model, self.reference, "reference")
        state.device.module_to_device(self.reference)
        batch, rows, error = state.batch, [], None
        try:
            if any(
                getattr(algorithm, "isolate_documents", False) for algorithm in state.algorithms
            ):
                raise MaskingError(
                    "KTO scores whole rows, which isolate_documents would take apart; leave it "
                    "out, and give one example to a row"
                )
            _require_labelled(batch)
            rows = split_rows(batch, self.rule)
        except MaskingError as masking_error:
            error = masking_error
        ranks_of(state).gather(error=error)
        dtype = widest_float(next(self.reference.parameters()))
        state.batch = {
            **batch,
            "desirable": torch.as_tensor(batch["desirable"]),
            "reference_logprobs": torch.full((len(batch["labels"]),), math.nan, dtype=dtype),
            "kl_baseline": torch.zeros(len(batch["labels"]), dtype=dtype),
        }
        return rows

    def _require_same_targets(self, state: State) -> None:
        assert self._targets_scored is not None
        error = None
        if not torch.equal(self.rule.weights(state.batch) != 0, self._targets_scored):
            error = MaskingError(
                "a callback changed the targets after KTO's reference had scored them; make the "
                "change in the collator or in the DataSpec's batch_transforms"
            )
        ranks_of(state).gather(error=error)

    def _reference(self, batch: Batch) -> Tensor:
        return score_labels(self.reference, batch).logprobs.sum(1)

    def _run(self, model: Any, batch: Batch, state: State, size: int | None = None) -> Tensor:
        with get_precision_context(state.precision, state.precision_config):
            return in_chunks(model, batch, size or _chunk_size(state), self.reference.device)

    def _baseline(self, rows: list[tuple[RowSegment, RowSegment]], state: State) -> float:
        retry_if_any_rank_is_out_of_memory(state)
        ranks = dist.all_gather_object((len(rows), [completion for _, completion in rows[:1]]))
        if sum(count for count, _ in ranks) < 2:
            return 0.0  # A lone row could only be paired with itself.
        after, size = dist.get_global_rank() + 1, _chunk_size(state)
        firsts = [first for _, found in ranks[after:] + ranks[:after] for first in found]
        completions = [completion for _, completion in rows[1:]] + firsts[:1]
        pairs = list(zip((prompt for prompt, _ in rows), completions, strict=False))
        # A sharded policy needs as many forward passes on every rank, so spare rows make them up.
        num_rows = (math.ceil(max(count for count, _ in ranks) / size) - 1) * size + 1
        limit = getattr(self.reference.config, "max_position_embeddings", None)
        mismatched = join_parts(pairs + [SPARE] * (num_rows - len(pairs)), limit)
        models = TrainerLink.of(state).model, self._reference
        logprobs = [self._run(model, mismatched, state) for model in models]
        retry_if_any_rank_is_out_of_memory(state)
        is_pair = torch.arange(len(logprobs[0])) < len(pairs)
        on_device = [column.to(self.reference.device) for column in (*logprobs, is_pair)]
        return estimate_kl_baseline(*on_device, across_ranks=True).item()


def _chunk_size(state: State) -> int:
    return max(int(state.device_train_microbatch_size or 1), 1)


def _require_labelled(batch: Batch) -> None:
    labels = get_token_labels(by_name(batch))
    require_keys(batch, ("input_ids", "desirable"), "give each row its tokens and one boolean")
    desirable = torch.as_tensor(batch["desirable"])
    if desirable.shape != labels.shape[:1] or ((desirable != 0) & (desirable != 1)).any():
        raise MaskingError(f"desirable is {desirable.tolist()}; give one boolean per row")
