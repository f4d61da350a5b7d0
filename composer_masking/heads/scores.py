"""All that the standard metrics need of a microbatch, without its logits."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from torchmetrics import Metric

from composer_masking.adapters.pinned import full_name
from composer_masking.masks import IGNORE_INDEX
from composer_masking.metrics import LOGIT_ROWS
from composer_masking.plan.microbatch import Microbatch

_READS_LOSSES = (
    "composer.metrics.nlp.LanguageCrossEntropy",
    "composer.metrics.nlp.LanguagePerplexity",
    "composer_masking.metrics.LossPerSource",
)
_READS_HITS = (
    "composer.metrics.nlp.MaskedAccuracy",
    "llmfoundry.metrics.token_acc.TokenAccuracy",
)


def is_standard(metric: Metric) -> bool:
    """Whether a test pins that it reads only each target's loss, or whether it was predicted."""
    return full_name(type(metric)) in _READS_LOSSES + _READS_HITS


@dataclass(frozen=True)
class Scores:
    microbatch: Microbatch
    losses: Tensor  # Each target's cross-entropy.
    hits: Tensor  # Whether its label has the highest logit.

    def update(self, metric: Metric) -> None:
        """Give a standard metric logits of two classes, from which it gets these very scores."""
        if full_name(type(metric)) in _READS_HITS:
            columns = [self.hits.float(), (~self.hits).float()]
        else:
            losses = self.losses.float().clamp(min=0)
            columns = [-losses, (-torch.expm1(-losses)).log()]
        # One more position, which is ignored, keeps the tensors from being empty.
        logits = F.pad(torch.stack(columns, dim=1), (0, 0, 0, 1))[None].to(metric.device)
        labels = logits.new_zeros(logits.shape[:2], dtype=torch.long)
        labels[:, -1] = IGNORE_INDEX
        if getattr(metric, "needs_batch", False):
            rows = F.pad(self.microbatch.targets.rows, (0, 1))[None].to(metric.device)
            metric.update({**self.microbatch.batch, LOGIT_ROWS: rows}, logits, labels)
        else:
            metric.update(logits, labels)
