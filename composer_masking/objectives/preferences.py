"""What preference objectives share: a mean over the rows of the file, of which a pair is one."""

from abc import abstractmethod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from composer_masking.batches import Batch
from composer_masking.config import IGNORE_INDEX, Unit
from composer_masking.loss import Term
from composer_masking.objectives.base import (
    ObjectiveMetrics,
    PolicyObjective,
    PolicyOutputs,
    RunContext,
    Sample,
    term,
)
from composer_masking.plan.dataset_info import NUM_SAMPLES
from composer_masking.plan.examples import STAYS_WITH
from composer_masking.reductions import safe_divide

CHOSEN_LOSS = "chosen_cross_entropy"


class Answers(NamedTuple):
    """Sums over each example's answer, in which a message's weight counts and a row's does not."""

    logprobs: Tensor
    #: The policy's log-probability less the reference's, or None without a reference.
    log_ratios: Any
    lengths: Tensor


class Preferences(PolicyObjective):
    """An objective over chosen and rejected answers. Its loss is a mean over the file's rows."""

    prefix = "preference"
    logged: tuple[str, ...] = (
        *(f"{what}_{side}" for what in ("reward", "logprob") for side in ("chosen", "rejected")),
        *("accuracy", "loss", CHOSEN_LOSS),
    )
    #: Whether half of a pair says anything without the other.
    scores_one_side: bool

    @property
    def loss_name(self) -> str:
        return self.name

    @abstractmethod
    def losses(self, answers: Answers, batch: Batch) -> Tensor:
        """Return one loss for each example."""

    def baseline(self, batches: list[Batch], run: RunContext, metrics: ObjectiveMetrics) -> float:
        """Return the log-ratio that counts as neither good nor bad in these batches."""
        return 0.0

    def annotate(self, batch: Batch, run: RunContext, metrics: ObjectiveMetrics) -> Batch:
        batch = self._with_shares(batch, run)
        return _with_baseline(batch, self.baseline([batch], run, metrics))

    def terms(
        self, outputs: PolicyOutputs, batch: Batch, weights: Tensor, metrics: ObjectiveMetrics
    ) -> list[Term]:
        losses = self._score(self._answers(outputs, batch, metrics), batch, metrics)
        totals = batch["totals"][0]
        found = {self.loss_name: (safe_divide(losses, totals[0]), 1.0)}
        if self.options.chosen_weight:
            chosen = batch["loss_mask"] * batch["desirable"][:, None]
            cross_entropies = safe_divide(chosen, totals[1]) * -outputs.logprobs
            found[CHOSEN_LOSS] = cross_entropies, self.options.chosen_weight
        return [
            term(name, parts.float().sum(), weights.any().double(), Unit.STEP, coefficient)
            for name, (parts, coefficient) in found.items()
        ]

    def evaluate(self, batch: Batch, run: RunContext, metrics: ObjectiveMetrics) -> Batch:
        weighed = self._with_shares(batch, run)
        answers = self._answers(run.score_policy(batch), weighed, metrics)
        if self.scores_one_side:  # Its baseline is that of all rows, or it would follow the batch.
            metrics.waiting.append((answers, {**weighed, "reference_logprobs": None}))
        else:
            self._score(answers, _with_baseline(weighed, 0.0), metrics)
        labels = batch["labels"].masked_fill(~batch["desirable"][:, None], IGNORE_INDEX)
        return {**batch, "labels": labels}

    def end_evaluation(self, run: RunContext, metrics: ObjectiveMetrics) -> None:
        baseline = self.baseline([batch for _, batch in metrics.waiting], run, metrics)
        for answers, batch in metrics.waiting:
            self._score(answers, _with_baseline(batch, baseline), metrics)
        metrics.waiting.clear()

    def summarise(self, metrics: dict[str, float], samples: list[Sample]) -> dict[str, float]:
        if {"reward_chosen", "reward_rejected"} <= metrics.keys():
            metrics["margin"] = metrics["reward_chosen"] - metrics["reward_rejected"]
        if "loss" in metrics:
            metrics["loss"] += self.options.chosen_weight * metrics.pop(CHOSEN_LOSS, 0.0)
        return super().summarise(metrics, samples)

    def _with_shares(self, batch: Batch, run: RunContext) -> Batch:
        weights, rows = run.rule(batch).weights(batch), (batch[NUM_SAMPLES] > 0).cumsum(0)
        if self.uses_reference:
            batch = {**batch, "reference_logprobs": run.score_reference(batch)}
        batch = {**batch, "loss_mask": weights, STAYS_WITH: rows + (run.ranks.rank << 32)}
        is_scored = weights.any(1)
        num_scored = sum_by_row(is_scored.float(), batch)
        is_scored &= (num_scored == 2) | self.scores_one_side
        shares = safe_divide(batch["row_weight"].double() * is_scored, num_scored)
        chosen = weights.double().sum(1) * batch["desirable"]
        totals = torch.tensor(run.ranks.gather([float(shares.sum()), float(chosen.sum())])).sum(0)
        # Each example's part of its row's weight, and what the step's terms are divided by.
        return {**batch, "share": shares, "totals": totals.expand(len(shares), 2)}

    def _answers(self, outputs: PolicyOutputs, batch: Batch, metrics: ObjectiveMetrics) -> Answers:
        mask, logprobs = batch["loss_mask"], outputs.logprobs
        if self.options.chosen_weight:
            metrics.add(CHOSEN_LOSS, -logprobs, mask * batch["desirable"][:, None])
        within, log_ratios = safe_divide(mask, batch["row_weight"][:, None]), None
        if self.uses_reference:
            log_ratios = (within * (logprobs - batch["reference_logprobs"])).sum(1)
        return Answers((within * logprobs.double()).sum(1), log_ratios, within.double().sum(1))

    def _score(self, answers: Answers, batch: Batch, metrics: ObjectiveMetrics) -> Tensor:
        """Add to the metrics, and return each example's loss times its share."""
        desirable, shares = batch["desirable"], batch["share"] * (answers.lengths > 0)
        losses, is_scored = self.losses(answers, batch), shares > 0
        # Without a reference, an answer's reward goes by its mean log-probability, as in SimPO.
        scores = answers.log_ratios
        scores = safe_divide(answers.logprobs, answers.lengths) if scores is None else scores
        gains = torch.where(desirable, 1, -1) * (scores - batch["kl_baseline"])
        is_right = sum_by_row(gains * is_scored, batch) > 0
        metrics.add("accuracy", is_right.float(), safe_divide(shares, batch["row_weight"]))
        for side, is_side in (("chosen", desirable), ("rejected", ~desirable)):
            metrics.add(f"reward_{side}", self.options.beta * scores, is_scored & is_side)
            metrics.add(f"logprob_{side}", answers.logprobs, is_scored & is_side)
        metrics.add("loss", losses, shares)
        return shares * losses


def _with_baseline(batch: Batch, baseline: float) -> Batch:
    return {**batch, "kl_baseline": torch.full(batch["share"].shape, baseline)}


def sum_by_row(values: Tensor, batch: Batch) -> Tensor:
    """Return, for each example, the sum of the values of all examples of its row."""
    rows = batch[STAYS_WITH]
    group = torch.searchsorted(rows.sort().values, rows)
    return torch.zeros_like(values).index_add(0, group, values)[group]
