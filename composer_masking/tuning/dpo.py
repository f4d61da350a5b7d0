"""Direct preference optimisation."""

from torch import Tensor

from composer_masking.batches import Batch
from composer_masking.objectives.dpo import dpo_loss
from composer_masking.plan.contents import Kind
from composer_masking.tuning.preferences import Preferences, sum_by_row
from composer_masking.tuning.reference import Reference


class DPO(Preferences):
    name = "dpo"
    kinds = (Kind.PAIRS,)
    needs = "DPO needs prompt, chosen and rejected; for answers with labels, use objective: kto"
    scores_one_side = False

    def __init__(
        self, reference: Reference, *, beta: float, chosen_weight: float, label_smoothing: float = 0
    ) -> None:
        super().__init__(reference, beta=beta, chosen_weight=chosen_weight)
        self.label_smoothing = label_smoothing

    def losses(self, log_ratios: Tensor, batch: Batch) -> Tensor:
        """Both examples of a pair get the pair's loss, and each has half of its weight."""
        desirable = batch["desirable"]
        chosen, rejected = (
            sum_by_row(log_ratios * side, batch) for side in (desirable, ~desirable)
        )
        return dpo_loss(chosen, rejected, beta=self.beta, label_smoothing=self.label_smoothing)
