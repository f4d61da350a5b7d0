"""What each target and each row should weigh."""

from typing import Any

import torch
from torch import Tensor

from composer_masking.audit.check.reference import world
from composer_masking.audit.check.reference.model import ModelUnderTest
from composer_masking.audit.check.reference.picking import as_columns
from composer_masking.batches import by_name, with_values
from composer_masking.counting import real_tokens
from composer_masking.masks import document_starts

TARGETS, TOKENS, SEQUENCES, ROWS = "loss_generating", "total", "sequences", "rows"
SUM = "nothing"


def own_mask(name: str) -> str:
    return f"the mask of {name}"


class Shares:
    """What each of this rank's targets and rows should weigh. All ranks must build it."""

    def __init__(self, batch: Any, subject: ModelUnderTest) -> None:
        rule, declared = subject.rule, subject.declared
        named = by_name(batch, declared.target_key)
        labels = named["labels"]
        weights = as_columns(rule.weights(named).detach().double().cpu())
        self.scored = weights != 0
        is_packable = labels.ndim == 2 and not rule.has_decoder(named)
        documents = document_starts(named).cumsum(1).cpu() if is_packable else 0 * weights
        self.sequences = torch.zeros(len(weights), dtype=torch.float64)
        for row, (row_weights, row_documents) in enumerate(zip(weights, documents, strict=True)):
            for document in row_documents[row_weights != 0].unique():
                self.sequences[row] += 1
                if declared.reduction == "sequence_mean":
                    inside = row_documents == document
                    row_weights[inside] /= row_weights[inside].sum()

        denominator = weights if declared.reduction == "token_mean" else self.sequences
        #: What each target's loss is multiplied by in the global batch's loss.
        self.of_targets = weights / (_over_ranks(denominator) or 1)
        self.num_targets = int(_over_ranks(self.scored))
        self.mean = _over_ranks(self.of_targets) / max(self.num_targets, 1)
        stands_out = (self.of_targets - self.mean).abs() > 1e-9 * self.mean
        self.are_equal = not _over_ranks(stands_out & self.scored)

        unscored = ~self.scored.view_as(labels).to(labels.device)
        signed = labels if labels.dtype.is_signed or not unscored.any() else labels.long()
        values = {"labels": signed.masked_fill(unscored, subject.ignored_label)}
        values.update(subject.decoder_inputs(named) if rule.has_decoder(named) else {})
        if getattr(named.get("loss_mask"), "shape", None) == labels.shape:
            values["loss_mask"] = named["loss_mask"].masked_fill(unscored, 0)
        #: The batch as the model's forward() should get it, and as its loss() should.
        self.inputs = self.for_loss = with_values(batch, values, declared.target_key)
        if declared.reduction == "sequence_mean":
            self.for_loss = with_values(self.inputs, {"loss_mask": weights.view_as(labels).float()})
            self.inputs = self.for_loss if "loss_mask" in named else self.inputs

        counts = {
            TOKENS: torch.cat(real_tokens(named, rule), dim=1),
            SEQUENCES: self.sequences,
            ROWS: self.scored.any(1),
        }
        for name, over in declared.terms.items():
            if callable(over):
                counts[own_mask(name)] = over(self.for_loss)
            elif over not in (TARGETS, TOKENS, SEQUENCES):
                counts[own_mask(name)] = by_name(self.for_loss, declared.target_key)[over]
        #: For each thing that a loss can be a mean over, the share of each of a row's values.
        self.of = {TARGETS: self.of_targets}
        for key, count in counts.items():
            per_value = as_columns(torch.as_tensor(count).double().cpu())
            self.of[key] = per_value / (_over_ranks(per_value) or 1)
        self.of[SUM] = self.scored.any(1, keepdim=True).double()


def _over_ranks(values: Tensor) -> float:
    return sum(world.gather(values.sum().item()))
