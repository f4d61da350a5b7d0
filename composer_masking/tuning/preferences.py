"""What DPO and KTO share: a mean over the rows of the file, of which a pair is one."""

from abc import abstractmethod

import torch
from composer.utils import dist
from torch import Tensor

from composer_masking.batches import Batch
from composer_masking.loss.terms import Term
from composer_masking.masks import IGNORE_INDEX
from composer_masking.plan.contents import NUM_SAMPLES
from composer_masking.plan.counts import Unit
from composer_masking.plan.examples import STAYS_WITH
from composer_masking.reductions import safe_divide
from composer_masking.tuning.base import Means, Outputs, PolicyObjective, Run, term
from composer_masking.tuning.reference import Reference

CHOSEN_LOSS = "chosen_cross_entropy"


class Preferences(PolicyObjective):
    prefix = "preference"
    logged: tuple[str, ...] = ("accuracy", "reward_chosen", "reward_rejected", "loss", CHOSEN_LOSS)
    reference: Reference
    #: Whether half of a pair says anything without the other.
    scores_one_side: bool

    def __init__(self, reference: Reference, *, beta: float, chosen_weight: float) -> None:
        super().__init__(reference)
        self.beta, self.chosen_weight = beta, chosen_weight

    @abstractmethod
    def losses(self, log_ratios: Tensor, batch: Batch) -> Tensor:
        """One for each example."""

    def baseline(self, batch: Batch, run: Run, means: Means) -> float:
        """The log-ratio that counts as neither good nor bad."""
        return 0.0

    def annotate(self, batch: Batch, run: Run, means: Means) -> Batch:
        reference, weights = run.score_reference(batch), run.rule(batch).weights(batch)
        rows = (batch[NUM_SAMPLES] > 0).cumsum(0)
        batch = {**batch, "loss_mask": weights, STAYS_WITH: rows + (dist.get_global_rank() << 32)}
        is_scored = weights.any(1)
        num_scored = sum_by_row(is_scored.float(), batch)
        is_scored &= (num_scored == 2) | self.scores_one_side
        shares = safe_divide(batch["row_weight"].double() * is_scored, num_scored)
        chosen = weights.double().sum(1) * batch["desirable"]
        totals = torch.tensor(run.gather([float(shares.sum()), float(chosen.sum())], None)).sum(0)
        return {
            **batch,
            "reference_logprobs": reference,
            "kl_baseline": torch.full(shares.shape, self.baseline(batch, run, means)),
            # Each example's part of its row's weight, and what the step's terms are divided by.
            "share": shares,
            "totals": totals.expand(len(shares), 2),
        }

    def terms(self, outputs: Outputs, batch: Batch, weights: Tensor, means: Means) -> list[Term]:
        mask, desirable = batch["loss_mask"], batch["desirable"]
        # A message's weight counts inside its answer's sum, and the row's outside it.
        within = safe_divide(mask, batch["row_weight"][:, None])
        log_ratios = (within * (outputs.logprobs - batch["reference_logprobs"])).sum(1)
        losses, shares = self.losses(log_ratios, batch), batch["share"] * mask.any(1)
        rewards, counts = self.beta * log_ratios, safe_divide(shares, batch["row_weight"])
        gains = torch.where(desirable, 1, -1) * (log_ratios - batch["kl_baseline"])
        means.add("accuracy", (sum_by_row(gains * (shares > 0), batch) > 0).float(), counts)
        means.add("reward_chosen", rewards, (shares > 0) & desirable)
        means.add("reward_rejected", rewards, (shares > 0) & ~desirable)
        means.add("loss", losses, shares)
        totals = batch["totals"][0]
        found = {self.name: (safe_divide(shares, totals[0]) * losses, 1.0)}
        if self.chosen_weight:
            chosen = mask * desirable[:, None]
            means.add(CHOSEN_LOSS, -outputs.logprobs, chosen)
            cross_entropies = safe_divide(chosen, totals[1]) * -outputs.logprobs
            found[CHOSEN_LOSS] = cross_entropies, self.chosen_weight
        return [
            term(name, parts.float().sum(), weights.any().double(), Unit.STEP, coefficient)
            for name, (parts, coefficient) in found.items()
        ]

    def evaluate(self, batch: Batch, run: Run, means: Means) -> Batch:
        annotated = self.annotate(batch, run, means)
        self.terms(run.score_policy(batch), annotated, annotated["loss_mask"], means)
        labels = batch["labels"].masked_fill(~batch["desirable"][:, None], IGNORE_INDEX)
        return {**batch, "labels": labels}

    def summarise(self, means: dict[str, float]) -> dict[str, float]:
        if {"reward_chosen", "reward_rejected"} <= means.keys():
            means["margin"] = means["reward_chosen"] - means["reward_rejected"]
        if "loss" in means:
            means["loss"] += self.chosen_weight * means.pop(CHOSEN_LOSS, 0.0)
        return super().summarise(means)


def sum_by_row(values: Tensor, batch: Batch) -> Tensor:
    """For each example, the sum over the examples of its row."""
    rows = batch[STAYS_WITH]
    group = torch.searchsorted(rows.sort().values, rows)
    return torch.zeros_like(values).index_add(0, group, values)[group]
