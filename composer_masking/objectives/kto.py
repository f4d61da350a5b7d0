"""Kahneman-Tversky optimisation, whose baseline pairs prompts with the answers of other rows."""

import math
from collections import ChainMap

import torch
from torch import Tensor

from composer_masking.batches import Batch
from composer_masking.config import IGNORE_INDEX
from composer_masking.errors import MaskingError, require_number, warn
from composer_masking.masks import MaskRule, document_starts, real_positions
from composer_masking.objectives.base import Context
from composer_masking.objectives.preferences import Answers, Preferences
from composer_masking.plan.columns import pad_rows
from composer_masking.plan.dataset_info import RowKind
from composer_masking.reductions import masked_mean, require_same_shape, widest_float

#: An example's prompt and its answer, each as lists by batch key.
Parts = tuple[dict[str, list[int]], dict[str, list[int]]]
#: For a rank that has to run the model, and has nothing to score.
_SPARE = ({"input_ids": [0], "attention_mask": [1]}, {"labels": [IGNORE_INDEX]})
_MOST_IMBALANCE = 1.5
_PAD_VALUES = {"input_ids": 0, "attention_mask": 0, "labels": IGNORE_INDEX}


def kto_loss(
    policy_logprobs: Tensor,
    reference_logprobs: Tensor,
    desirable: Tensor,
    *,
    kl_baseline: Tensor | float,
    beta: float = 0.1,
    desirable_weight: float = 1.0,
    undesirable_weight: float = 1.0,
) -> Tensor:
    """Return one loss per example, in the order given, for any mix of the two kinds.

    The log-probabilities are sums over each completion. With ``r = policy - reference`` and z the
    baseline, a desirable example costs ``desirable_weight · σ(beta · (z - r))`` and an undesirable
    one ``undesirable_weight · σ(beta · (r - z))``. Only the policy gets a gradient.

    >>> policy, reference = torch.tensor([-1.0, -1.0]), torch.tensor([-3.0, -3.0])
    >>> kto_loss(policy, reference, torch.tensor([True, False]), kl_baseline=0.0)
    tensor([0.4502, 0.5498])
    """
    require_number("beta", beta, 0, math.inf)
    require_number("desirable_weight", desirable_weight, 0, math.inf)
    require_number("undesirable_weight", undesirable_weight, 0, math.inf)
    desirable = torch.as_tensor(desirable, device=policy_logprobs.device)
    require_same_shape(
        policy_logprobs=policy_logprobs, reference_logprobs=reference_logprobs, desirable=desirable
    )
    if desirable.dtype != torch.bool and ((desirable != 0) & (desirable != 1)).any():
        raise MaskingError("desirable holds values other than 0 and 1", "give one boolean per row")
    dtype = widest_float(policy_logprobs, reference_logprobs)
    baseline = torch.as_tensor(kl_baseline, dtype=dtype, device=desirable.device).detach()
    if baseline.numel() != 1:
        require_same_shape(policy_logprobs=policy_logprobs, kl_baseline=baseline)
    margin = beta * (policy_logprobs.to(dtype) - reference_logprobs.detach().to(dtype) - baseline)
    return torch.where(
        desirable.bool(),
        desirable_weight * torch.sigmoid(-margin),
        undesirable_weight * torch.sigmoid(margin),
    )


@torch.no_grad()
def estimate_kl_baseline(
    policy_logprobs: Tensor,
    reference_logprobs: Tensor,
    mask: Tensor | None = None,
    *,
    across_ranks: bool = False,
) -> Tensor:
    """Return ``max(0, mean(policy - reference))`` over mismatched prompts and completions.

    >>> estimate_kl_baseline(torch.tensor([-1.0, -2.0]), torch.tensor([-2.0, -4.0]))
    tensor(1.5000)
    """
    require_same_shape(policy_logprobs=policy_logprobs, reference_logprobs=reference_logprobs)
    log_ratio = policy_logprobs - reference_logprobs
    if mask is None:
        mask = torch.ones_like(log_ratio, dtype=torch.bool)
    return masked_mean(log_ratio, mask, across_ranks=across_ranks).clamp(min=0)


class KTO(Preferences):
    """Trains on single answers, by each one's log-ratio beside a baseline."""

    kinds = (RowKind.LABELLED, RowKind.PAIRS)
    needs = "KTO needs prompt, completion and label, or prompt, chosen and rejected"
    otherwise = "give it one of those"
    scores_one_side = True
    _has_compared_labels = False

    def annotate(self, batch: Batch) -> Batch:
        if not self._has_compared_labels:
            self._has_compared_labels = True
            self._warn_if_unbalanced(*self.context.label_weights)
        return super().annotate(batch)

    def baseline(self, batches: list[Batch]) -> float:
        # Each prompt gets the answer of the next row, on whichever rank and in whichever batch.
        context, policy = self.context, self.context.policy
        rows = [_parts_by_place(batch, context) for batch in batches]
        local = {
            (at, place): [answer for _, answer in parts]
            for at, by_place in enumerate(rows)
            for place, parts in by_place.items()
        }
        answers = dict(ChainMap(*context.ranks.gather_objects(local)))
        if len(answers) < 2:
            return 0.0  # A lone row could only be paired with itself.
        places = sorted(answers)
        following = dict(zip(places, [answers[at] for at in places[1:] + places[:1]], strict=True))
        scored = []
        for at, by_place in enumerate(rows):
            pairs = [
                (prompt, following[at, place][side % len(following[at, place])])
                for place, parts in by_place.items()
                for side, (prompt, _) in enumerate(parts)
            ]
            mismatched = _joined(pairs or [_SPARE], context.max_seq_len)
            if "sequence_id" in batches[at]:
                mismatched["sequence_id"] = mismatched["attention_mask"] - 1
            logprobs, reference = policy.logprobs(mismatched), self._reference_logprobs(mismatched)
            is_scored = policy.mask_rule(mismatched).weights(mismatched).any(1)
            scored.append((logprobs.sum(1), reference.sum(1), is_scored))
        columns = (torch.cat(each).to(context.ranks.device) for each in zip(*scored, strict=True))
        baseline = estimate_kl_baseline(*columns, across_ranks=context.ranks.size > 1).item()
        self._statistics["kl_baseline"] = baseline
        return baseline

    def example_losses(self, answers: Answers, batch: Batch) -> Tensor:
        return kto_loss(
            answers.log_ratios,
            0 * answers.log_ratios,
            batch["desirable"],
            kl_baseline=batch["kl_baseline"],
            beta=self.options.beta,
            desirable_weight=self.options.desirable_weight,
            undesirable_weight=self.options.undesirable_weight,
        )

    def _warn_if_unbalanced(self, desirable: float, undesirable: float) -> None:
        sides = {"desirable": desirable, "undesirable": undesirable}
        rare, common = sorted(sides, key=sides.__getitem__)
        weights = {side: getattr(self.options, f"{side}_weight") for side in sides}
        heavier = sides[common] * weights[common] > _MOST_IMBALANCE * sides[rare] * weights[rare]
        if not (heavier and sides[common] > _MOST_IMBALANCE * sides[rare]):
            return
        cure = f"add {rare} rows"
        if sides[rare]:
            weight = weights[common] * sides[common] / sides[rare]
            cure = f"set {rare}_weight: {weight:.3g} and {common}_weight: {weights[common]:g}"
        warn(
            f"preference_tuning: {sides[rare] / (desirable + undesirable):.0%} of the answers are "
            f"{rare}, so KTO will mostly learn from the others",
            cure,
            key="preference_tuning",
        )


def _parts_by_place(batch: Batch, context: Context) -> dict[int, list[Parts]]:
    """Return the examples with targets, by their row's place in the global batch."""
    by_place: dict[int, list[Parts]] = {}
    rows = batch["group"][batch["loss_mask"].any(1)].tolist()
    for row, parts in zip(rows, _split(batch, context.policy.mask_rule(batch)), strict=True):
        by_place.setdefault(context.place_of(row), []).append(parts)
    return by_place


def _split(batch: Batch, rule: MaskRule) -> list[Parts]:
    """Return the unpadded prompt and completion of each row that has a target."""
    scored = rule.weights(batch) != 0
    real = real_positions(batch, "attention_mask", batch["input_ids"], "input_ids")
    if rule.shift_labels and document_starts(batch).any():
        raise MaskingError("a row holds several documents, but KTO marks whole rows", "do not pack")

    rows = []
    for row in scored.any(1).nonzero()[:, 0].tolist():
        tokens, labels = batch["input_ids"][row], batch["labels"][row]
        if rule.shift_labels:
            in_completion = scored[row].cumsum(0) > 0
            columns = {
                "input_ids": tokens,
                "attention_mask": real[row].long(),
                "labels": labels.masked_fill(~scored[row], IGNORE_INDEX),
            }
            prompt, completion = (
                {key: values[real[row] & side].tolist() for key, values in columns.items()}
                for side in (~in_completion, in_completion)
            )
        else:
            prompt = {"input_ids": tokens[real[row]].tolist()}
            prompt["attention_mask"] = [1] * len(prompt["input_ids"])
            completion = {"labels": labels[scored[row]].tolist()}
        rows.append((prompt, completion))
    return rows


def _joined(pairs: list[Parts], limit: int | None) -> dict[str, Tensor]:
    """Return a batch of prompts joined to answers, each cut to ``limit`` tokens."""
    return {
        key: pad_rows([(a.get(key, []) + b.get(key, []))[:limit] for a, b in pairs], pad)
        for key, pad in _PAD_VALUES.items()
    }
