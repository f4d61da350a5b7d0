"""The settings that the algorithms give to the one step that they share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from torch import Tensor

from composer_masking.masks import IGNORE_INDEX, Batch
from composer_masking.step.record import SEQUENCES, TARGETS, TOTAL, term_count

if TYPE_CHECKING:
    from composer_masking.step.teacher import Teacher

Term = str | Callable[[Batch], Tensor]
NAMED_DENOMINATORS = (TARGETS, TOTAL, SEQUENCES)


@dataclass
class StepOptions:
    reduction: str = "token_mean"
    shift_labels: bool | None = None
    ignore_index: int = IGNORE_INDEX
    mask_document_boundaries: bool = False
    terms: Mapping[str, Term] = field(default_factory=dict)
    trim_padding: bool = False
    sparse_logits: bool = False
    teacher: "Teacher | None" = None

    @property
    def masked_terms(self) -> dict[str, Term]:
        """The terms that bring a mask of their own."""
        return {name: over for name, over in self.terms.items() if over not in NAMED_DENOMINATORS}

    def count_key(self, entry: str) -> str:
        """The count that an entry of the loss is declared to be a mean over."""
        over = self.terms.get(entry, TARGETS)
        return str(over) if over in NAMED_DENOMINATORS else term_count(entry)
