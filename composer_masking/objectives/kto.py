"""Kahneman-Tversky optimisation, whose baseline pairs prompts with the answers of other rows."""

import math
from collections import ChainMap
from typing import Any

import torch
from torch import Tensor

from composer_masking.batches import Batch
from composer_masking.config import IGNORE_INDEX
from composer_masking.errors import MaskingError, require_number, warn
from composer_masking.masks import document_starts, real_positions
from composer_masking.objectives.base import Context
from composer_masking.objectives.preferences import Answers, Preferences
from composer_masking.plan.columns import pad_rows
from composer_masking.plan.dataset_info import RowKind
from composer_masking.reductions import masked_mean, require_same_shape, widest_float

#: An example's prompt, then its answer's input tokens and labels.
Parts = tuple[list[int], list[int], list[int]]
_MOST_IMBALANCE = 1.5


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
            (at, place): [answer for _, *answer in parts]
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
            examples: list[Any] = [
                (prompt, *following[at, place][side % len(following[at, place])])
                for place, parts in by_place.items()
                for side, (prompt, *_) in enumerate(parts)
            ]
            # A rank without any has to run the model all the same.
            mismatched = _joined(examples or [([0], [], [IGNORE_INDEX])], context.max_seq_len)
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
    """Return the examples with targets, unpadded, by their row's place in the global batch."""
    is_causal, scored = context.policy.mask_rule(batch).shift_labels, batch["loss_mask"] != 0
    real = real_positions(batch, "attention_mask", batch["input_ids"], "input_ids")
    if is_causal and document_starts(batch).any():
        raise MaskingError("a row holds several documents, but KTO marks whole rows", "do not pack")
    by_place: dict[int, list[Parts]] = {}
    for row in scored.any(1).nonzero()[:, 0].tolist():
        tokens, labels = batch["input_ids"][row], batch["labels"][row]
        parts = tokens[real[row]], tokens[:0], labels[scored[row]]
        if is_causal:
            answer = real[row] & (scored[row].cumsum(0) > 0)
            labels = labels.masked_fill(~scored[row], IGNORE_INDEX)
            parts = tokens[real[row] & ~answer], tokens[answer], labels[answer]
        place = context.place_of(int(batch["group"][row]))
        by_place.setdefault(place, []).append(tuple(map(Tensor.tolist, parts)))  # type: ignore[arg-type]
    return by_place


def _joined(examples: list[Parts], limit: int | None) -> dict[str, Tensor]:
    """Return a batch of prompts joined to answers, each cut to ``limit`` tokens."""
    inputs = [(prompt + tokens)[:limit] for prompt, tokens, _ in examples]
    # Only a causal model's answers are among its inputs, where the labels go under them.
    labels = [
        [IGNORE_INDEX] * len(prompt) * bool(tokens) + rest for prompt, tokens, rest in examples
    ]
    return {
        "input_ids": pad_rows(inputs, 0),
        "attention_mask": pad_rows([[1] * len(row) for row in inputs], 0),
        "labels": pad_rows([row[:limit] for row in labels], IGNORE_INDEX),
    }
