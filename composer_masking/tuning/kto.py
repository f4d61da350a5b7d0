"""Kahneman-Tversky optimisation."""

from typing import Any

from composer.utils import dist
from torch import Tensor

from composer_masking.batches import Batch
from composer_masking.objectives.kto import estimate_kl_baseline, kto_loss
from composer_masking.plan.contents import Kind
from composer_masking.plan.examples import STAYS_WITH
from composer_masking.tuning.base import Means, Run
from composer_masking.tuning.mismatching import SPARE, Part, join_parts, split_rows
from composer_masking.tuning.preferences import Preferences
from composer_masking.tuning.reference import Reference


class KTO(Preferences):
    name = "kto"
    kinds = (Kind.LABELLED, Kind.PAIRS)
    needs = "KTO needs prompt, completion and label, or prompt, chosen and rejected"
    logged = (*Preferences.logged, "kl_baseline")
    scores_one_side = True

    def __init__(
        self, reference: Reference, *, beta: float, chosen_weight: float, **weights: float
    ) -> None:
        super().__init__(reference, beta=beta, chosen_weight=chosen_weight)
        self.weights = weights

    def baseline(self, batch: Batch, run: Run, means: Means) -> float:
        """Each prompt gets the answer of the global batch's next row, on whichever rank."""
        by_row: dict[int, list[tuple[Part, Part]]] = {}
        scored_rows = batch[STAYS_WITH][batch["loss_mask"].any(1)] % 2**32 - 1
        for row, parts in zip(
            scored_rows.tolist(), split_rows(batch, run.rule(batch)), strict=True
        ):
            by_row.setdefault(run.place_of(row), []).append(parts)
        mine = {place: [answer for _, answer in parts] for place, parts in by_row.items()}
        answers: dict[int, Any] = {}
        for theirs in dist.all_gather_object(mine):
            answers.update(theirs)
        if len(answers) < 2:
            return 0.0  # A lone row could only be paired with itself.
        places = sorted(answers)
        following = dict(zip(places, [answers[at] for at in places[1:] + places[:1]], strict=True))
        pairs = [
            (prompt, following[place][side % len(following[place])])
            for place, parts in by_row.items()
            for side, (prompt, _) in enumerate(parts)
        ]
        mismatched = join_parts(pairs or [SPARE], run.contents.max_seq_len)
        if "sequence_id" in batch:
            mismatched["sequence_id"] = mismatched["attention_mask"] - 1
        columns = (
            run.score_policy(mismatched).logprobs.sum(1),
            run.score_reference(mismatched).sum(1),
            run.rule(mismatched).weights(mismatched).any(1),
        )
        on_device = map(run.state.device.tensor_to_device, columns)
        baseline = estimate_kl_baseline(*on_device, across_ranks=True)
        means.add("kl_baseline", baseline, baseline.new_ones(()))
        return baseline.item()

    def losses(self, log_ratios: Tensor, batch: Batch) -> Tensor:
        return kto_loss(
            log_ratios,
            0 * log_ratios,
            batch["desirable"],
            kl_baseline=batch["kl_baseline"],
            beta=self.beta,
            **self.weights,
        )
