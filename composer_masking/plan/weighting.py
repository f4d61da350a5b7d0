"""What the user has declared about the loss."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from composer_masking.batches import TargetKey
from composer_masking.masks import IGNORE_INDEX, MaskRule
from composer_masking.plan.counts import Over, OwnMask, Unit

Declaration = str | Callable[[Any], Tensor]
NAMED_UNITS = tuple(unit.value for unit in (Unit.TARGETS, Unit.TOKENS, Unit.SEQUENCES))


@dataclass(frozen=True)
class Weighting:
    """The arguments of ``LossTokenWeighting``."""

    reduction: str = "token_mean"
    shift_labels: bool | None = None
    ignore_index: int = IGNORE_INDEX
    mask_document_boundaries: bool = False
    terms: Mapping[str, Declaration] = field(default_factory=dict)
    target_key: TargetKey = None
    isolate_documents: bool = False

    def over(self, entry: str) -> Over | None:
        """What ``terms`` says that an entry of the loss is a mean over."""
        if entry not in self.terms:
            return None
        return Unit(self.terms[entry]) if self.terms[entry] in NAMED_UNITS else OwnMask(entry)

    @property
    def own_masks(self) -> list[OwnMask]:
        return [over for over in map(self.over, self.terms) if isinstance(over, OwnMask)]

    def rule(self, *, shifts: bool, has_decoder: bool | None = None) -> MaskRule:
        return MaskRule(
            shift_labels=shifts,
            ignore_index=self.ignore_index,
            mask_document_boundaries=self.mask_document_boundaries or self.isolate_documents,
            is_encoder_decoder=has_decoder,
        )
