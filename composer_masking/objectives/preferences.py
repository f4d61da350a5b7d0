"""What preference objectives share: a mean over the rows of the data, of which a pair is one."""

from abc import abstractmethod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from composer_masking.batches import Batch
from composer_masking.config import IGNORE_INDEX
from composer_masking.objectives.base import Context, Objective, row_numbers, row_weights
from composer_masking.reductions import safe_divide

CHOSEN_LOSS = "chosen_cross_entropy"


class Answers(NamedTuple):
    """Sums over each example's answer, in which a message's weight counts and a row's does not."""

    logprobs: Tensor
    #: The policy's log-probability less the reference's, or None without a reference.
    log_ratios: Any
    lengths: Tensor


class Preferences(Objective):
    """An objective over chosen and rejected answers, which the column ``desirable`` tells apart."""

    prefix = "preference"
    logged = (
        *(f"{what}_{side}" for what in ("reward", "logprob") for side in ("chosen", "rejected")),
        *("accuracy", "loss", CHOSEN_LOSS),
    )
    reads_groups = True
    #: Whether half of a pair says anything without the other.
    scores_one_side = False

    def __init__(self, options: Any, loss_name: str = "") -> None:
        super().__init__(options)
        self._loss_name = loss_name or self.name
        self.coefficients = {self._loss_name: 1.0}
        if options.chosen_weight:
            self.coefficients[CHOSEN_LOSS] = options.chosen_weight

    @abstractmethod
    def example_losses(self, answers: Answers, batch: Batch) -> Tensor:
        """Return one loss for each example. Both examples of a pair get the pair's."""

    def baseline(self, batches: list[Batch]) -> float:
        """Return the log-ratio that counts as neither good nor bad in these batches."""
        return 0.0

    def begin(self, context: Context) -> None:
        super().begin(context)
        #: An evaluation's batches. They wait for the baseline, which is that of all its rows.
        self._evaluated: list[tuple[Answers, Batch]] = []

    def annotate(self, batch: Batch) -> Batch:
        batch = self._with_shares(batch)
        return _with_baseline(batch, self.baseline([batch]))

    def losses(self, logprobs: Tensor, batch: Batch) -> dict[str, Tensor]:
        losses = self._judge(self._answers(logprobs, batch), batch)
        total_share, total_chosen = batch["totals"][0]
        chosen = (batch["loss_mask"] * batch["desirable"][:, None] * -logprobs).sum()
        parts = {
            self._loss_name: safe_divide(losses.sum(), total_share),
            CHOSEN_LOSS: safe_divide(chosen, total_chosen),
        }
        return {name: parts[name] for name in self.coefficients}

    def evaluate(self, batch: Batch) -> Batch:
        weighed = self._with_shares(batch)
        answers = self._answers(self.context.policy.logprobs(batch), weighed)
        # Only KTO's baseline reads the tokens again.
        keys = weighed if self.scores_one_side else ("group", "desirable", "share", "row_weight")
        kept = {key: weighed[key] for key in keys if key != "reference_logprobs"}
        self._evaluated.append((answers, kept))
        labels = batch["labels"].masked_fill(~batch["desirable"][:, None], IGNORE_INDEX)
        return {**batch, "labels": labels}

    def end_evaluation(self) -> dict[str, float]:
        baseline = self.baseline([batch for _, batch in self._evaluated])
        for answers, batch in self._evaluated:
            self._judge(answers, _with_baseline(batch, baseline))
        self._evaluated = []
        return super().end_evaluation()

    def _means(self) -> dict[str, float]:
        means = super()._means()
        if {"reward_chosen", "reward_rejected"} <= means.keys():
            means["margin"] = means["reward_chosen"] - means["reward_rejected"]
        if "loss" in means:
            means["loss"] += self.options.chosen_weight * means.pop(CHOSEN_LOSS, 0.0)
        return means

    def _with_shares(self, batch: Batch) -> Batch:
        """Add the reference, each example's ``share`` of its row's weight, and the two ``totals``.

        Those are what the loss and the chosen answers' cross-entropy are divided by.
        """
        weights = self.context.policy.mask_rule(batch).weights(batch)
        if self.uses_reference:
            batch = {**batch, "reference_logprobs": self._reference_logprobs(batch)}
        batch = {**batch, "group": row_numbers(batch), "row_weight": row_weights(batch)}
        is_scored = weights.any(1)
        num_scored = sum_by_group(is_scored.float(), batch)
        is_scored &= (num_scored == 2) | self.scores_one_side
        shares = safe_divide(batch["row_weight"].double() * is_scored, num_scored)
        chosen = weights.double().sum(1) * batch["desirable"]
        totals = self.context.ranks.sum(torch.stack([shares.sum(), chosen.sum()]))
        totals = totals.expand(len(shares), 2)
        return {**batch, "loss_mask": weights, "share": shares, "totals": totals}

    def _answers(self, logprobs: Tensor, batch: Batch) -> Answers:
        mask = batch["loss_mask"]
        if self.options.chosen_weight:
            self._log(CHOSEN_LOSS, -logprobs, mask * batch["desirable"][:, None])
        within, log_ratios = safe_divide(mask, batch["row_weight"][:, None]), None
        if self.uses_reference:
            log_ratios = (within * (logprobs - batch["reference_logprobs"])).sum(1)
        return Answers((within * logprobs.double()).sum(1), log_ratios, within.double().sum(1))

    def _judge(self, answers: Answers, batch: Batch) -> Tensor:
        """Log the answers, and return each example's loss times its share."""
        desirable, shares = batch["desirable"], batch["share"]
        losses, is_scored = self.example_losses(answers, batch), shares > 0
        # Without a reference, an answer's reward goes by its mean log-probability, as in SimPO.
        scores = answers.log_ratios
        scores = safe_divide(answers.logprobs, answers.lengths) if scores is None else scores
        gains = torch.where(desirable, 1, -1) * (scores - batch["kl_baseline"])
        is_right = sum_by_group(gains * is_scored, batch) > 0
        self._log("accuracy", is_right, safe_divide(shares, batch["row_weight"]))
        for side, is_side in (("chosen", desirable), ("rejected", ~desirable)):
            self._log(f"reward_{side}", self.options.beta * scores, is_scored & is_side)
            self._log(f"logprob_{side}", answers.logprobs, is_scored & is_side)
        self._log("loss", losses, shares)
        return shares * losses


def _with_baseline(batch: Batch, baseline: float) -> Batch:
    return {**batch, "kl_baseline": torch.full(batch["share"].shape, baseline)}


def sum_by_group(values: Tensor, batch: Batch) -> Tensor:
    """Return, for each example, the sum of the values of all examples of its group."""
    first = torch.searchsorted(batch["group"].sort().values, batch["group"])
    return torch.zeros_like(values).index_add(0, first, values)[first]
