"""KTO on Composer's Trainer."""

from typing import Any

from torch import Tensor, nn
from torchmetrics import Metric

from composer_masking.batches import Batch
from composer_masking.metrics import GroupedMean
from composer_masking.models.base import Policy, require_keys
from composer_masking.models.scoring import score_labels
from composer_masking.objectives.kto import kto_loss
from composer_masking.reductions import reduce_loss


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
