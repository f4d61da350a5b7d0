"""What each target and each row should weigh, worked out apart from the step planner."""

import torch
from composer.utils import dist
from torch import Tensor

from composer_masking.counting import real_tokens
from composer_masking.masks import Batch, MaskRule, document_starts
from composer_masking.step.options import StepOptions
from composer_masking.step.record import SEQUENCES, TARGETS, TOTAL, WEIGHT


class Shares:
    """This rank's part of one step. Every rank must build it, as the denominators are global."""

    def __init__(self, batch: Batch, rule: MaskRule, options: StepOptions) -> None:
        weights = rule.weights(batch).detach().double().cpu()
        self.scored = weights != 0
        sequences = torch.zeros(len(weights), dtype=torch.float64)
        documents = (
            0 * weights if rule.has_decoder(batch) else document_starts(batch).cumsum(1).cpu()
        )
        for row, (row_weights, row_documents) in enumerate(zip(weights, documents, strict=True)):
            for document in row_documents[row_weights != 0].unique():
                sequences[row] += 1
                if options.reduction == "sequence_mean":
                    inside = row_documents == document
                    row_weights[inside] /= row_weights[inside].sum()

        denominator = weights if options.reduction == "token_mean" else sequences
        #: What each target's loss is multiplied by in the global batch's loss.
        self.of_targets = weights / (_over_ranks(denominator) or 1)
        self.num_targets = int(_over_ranks(self.scored))
        self.mean = _over_ranks(self.of_targets) / max(self.num_targets, 1)
        stands_out = (self.of_targets - self.mean).abs() > 1e-9 * self.mean
        self.are_equal = not _over_ranks(stands_out & self.scored)

        counts = {SEQUENCES: sequences, TOTAL: torch.cat(real_tokens(batch, rule), dim=1)}
        masked = {**batch, "labels": batch["labels"].masked_fill(~self.scored, rule.ignore_index)}
        is_per_token = getattr(batch.get("loss_mask"), "shape", None) == weights.shape
        if is_per_token or options.reduction == "sequence_mean":
            masked["loss_mask"] = weights
        for name, over in options.masked_terms.items():
            counts[options.count_key(name)] = (
                masked[over] if isinstance(over, str) else over(masked)
            )
        #: What a row's own mean is multiplied by, for each thing that it can be a mean over.
        self.of_rows = {
            TARGETS: self.mean * self.scored.sum(1).double(),
            WEIGHT: self.of_targets.sum(1),
        }
        for key, count in counts.items():
            per_row = torch.as_tensor(count).double().reshape(len(weights), -1).sum(1)
            self.of_rows[key] = per_row / (_over_ranks(per_row) or 1)


def _over_ranks(values: Tensor) -> float:
    return sum(dist.all_gather_object(values.sum().item()))
