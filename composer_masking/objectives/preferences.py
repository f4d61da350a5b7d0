"""What DPO and KTO share: a mean over the rows of the file, of which a pair is one."""

from abc import abstractmethod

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
    term,
)
from composer_masking.plan.dataset_info import NUM_SAMPLES
from composer_masking.plan.examples import STAYS_WITH
from composer_masking.reductions import safe_divide

CHOSEN_LOSS = "chosen_cross_entropy"


class Preferences(PolicyObjective):
    """An objective over chosen and rejected answers. Its loss is a mean over the file's rows."""

    prefix = "preference"
    logged: tuple[str, ...] = ("accuracy", "reward_chosen", "reward_rejected", "loss", CHOSEN_LOSS)
    #: Whether half of a pair says anything without the other.
    scores_one_side: bool

    @abstractmethod
    def losses(self, log_ratios: Tensor, batch: Batch) -> Tensor:
        """Return one loss for each example."""

    def baseline(self, batch: Batch, run: RunContext, metrics: ObjectiveMetrics) -> float:
        """Return the log-ratio that counts as neither good nor bad."""
        return 0.0

    def annotate(self, batch: Batch, run: RunContext, metrics: ObjectiveMetrics) -> Batch:
        reference, weights = run.score_reference(batch), run.rule(batch).weights(batch)
        rows = (batch[NUM_SAMPLES] > 0).cumsum(0)
        batch = {**batch, "loss_mask": weights, STAYS_WITH: rows + (run.ranks.rank << 32)}
        is_scored = weights.any(1)
        num_scored = sum_by_row(is_scored.float(), batch)
        is_scored &= (num_scored == 2) | self.scores_one_side
        shares = safe_divide(batch["row_weight"].double() * is_scored, num_scored)
        chosen = weights.double().sum(1) * batch["desirable"]
        totals = torch.tensor(run.ranks.gather([float(shares.sum()), float(chosen.sum())])).sum(0)
        return {
            **batch,
            "reference_logprobs": reference,
            "kl_baseline": torch.full(shares.shape, self.baseline(batch, run, metrics)),
            # Each example's part of its row's weight, and what the step's terms are divided by.
            "share": shares,
            "totals": totals.expand(len(shares), 2),
        }

    def terms(
        self, outputs: PolicyOutputs, batch: Batch, weights: Tensor, metrics: ObjectiveMetrics
    ) -> list[Term]:
        mask, desirable = batch["loss_mask"], batch["desirable"]
        # A message's weight counts inside its answer's sum, and the row's outside it.
        within = safe_divide(mask, batch["row_weight"][:, None])
        log_ratios = (within * (outputs.logprobs - batch["reference_logprobs"])).sum(1)
        losses, shares = self.losses(log_ratios, batch), batch["share"] * mask.any(1)
        rewards, counts = self.options.beta * log_ratios, safe_divide(shares, batch["row_weight"])
        gains = torch.where(desirable, 1, -1) * (log_ratios - batch["kl_baseline"])
        metrics.add("accuracy", (sum_by_row(gains * (shares > 0), batch) > 0).float(), counts)
        metrics.add("reward_chosen", rewards, (shares > 0) & desirable)
        metrics.add("reward_rejected", rewards, (shares > 0) & ~desirable)
        metrics.add("loss", losses, shares)
        totals = batch["totals"][0]
        found = {self.name: (safe_divide(shares, totals[0]) * losses, 1.0)}
        if self.options.chosen_weight:
            chosen = mask * desirable[:, None]
            metrics.add(CHOSEN_LOSS, -outputs.logprobs, chosen)
            cross_entropies = safe_divide(chosen, totals[1]) * -outputs.logprobs
            found[CHOSEN_LOSS] = cross_entropies, self.options.chosen_weight
        return [
            term(name, parts.float().sum(), weights.any().double(), Unit.STEP, coefficient)
            for name, (parts, coefficient) in found.items()
        ]

    def evaluate(self, batch: Batch, run: RunContext, metrics: ObjectiveMetrics) -> Batch:
        annotated = self.annotate(batch, run, metrics)
        self.terms(run.score_policy(batch), annotated, annotated["loss_mask"], metrics)
        labels = batch["labels"].masked_fill(~batch["desirable"][:, None], IGNORE_INDEX)
        return {**batch, "labels": labels}

    def summarise(self, metrics: dict[str, float]) -> dict[str, float]:
        if {"reward_chosen", "reward_rejected"} <= metrics.keys():
            metrics["margin"] = metrics["reward_chosen"] - metrics["reward_rejected"]
        if "loss" in metrics:
            metrics["loss"] += self.options.chosen_weight * metrics.pop(CHOSEN_LOSS, 0.0)
        return super().summarise(metrics)


def sum_by_row(values: Tensor, batch: Batch) -> Tensor:
    """Return, for each example, the sum of the values of all examples of its row."""
    rows = batch[STAYS_WITH]
    group = torch.searchsorted(rows.sort().values, rows)
    return torch.zeros_like(values).index_add(0, group, values)[group]
