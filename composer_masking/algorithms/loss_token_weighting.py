"""YAML ``loss_token_weighting``."""

from collections.abc import Mapping

from composer_masking.algorithms.base import StepAlgorithm
from composer_masking.batches import TargetKey, require_target_key
from composer_masking.errors import MaskingError, choose, require_bool, yaml_key
from composer_masking.masks import IGNORE_INDEX, MaskRule
from composer_masking.plan.weighting import NAMED_UNITS, Declaration, Weighting
from composer_masking.reductions import REDUCTIONS
from composer_masking.trainer.options import StepOptions


class LossTokenWeighting(StepAlgorithm):
    """Make the gradient and the logged loss those of the whole batch, however it is cut.

    Args:
        reduction: ``token_mean``, ``sequence_mean`` or ``sequence_sum``; see ``reduce_loss``.
        shift_labels: Whether the model's loss shifts its labels. ``None`` asks the model.
        ignore_index: The label that marks a position as unscored.
        mask_document_boundaries: Drop each target that follows another document in its row.
        terms: What each named entry of the loss is a mean over: ``loss_generating`` (the default),
            ``total``, ``sequences``, a batch key that holds a mask, or a function from the batch
            to weights.
        target_key: Where the labels are: by default ``labels`` in a mapping, and 1 in a tuple.
        isolate_documents: Train the documents of a packed row as if each had a row of its own.

    >>> LossTokenWeighting("Sequence_Mean").reduction
    'sequence_mean'
    """

    @yaml_key("loss_token_weighting")
    def __init__(
        self,
        reduction: str = "token_mean",
        *,
        shift_labels: bool | None = None,
        ignore_index: int = IGNORE_INDEX,
        mask_document_boundaries: bool = False,
        terms: Mapping[str, Declaration] | None = None,
        target_key: TargetKey = None,
        isolate_documents: bool = False,
    ) -> None:
        MaskRule(  # Checks the arguments now, and not at the first step.
            shift_labels=True if shift_labels is None else shift_labels,
            ignore_index=ignore_index,
            mask_document_boundaries=mask_document_boundaries,
        )
        require_target_key(target_key)
        self.target_key = target_key
        self.isolate_documents = require_bool("isolate_documents", isolate_documents)
        self.reduction = choose("reduction", reduction, REDUCTIONS)
        self.shift_labels = shift_labels
        self.ignore_index = ignore_index
        self.mask_document_boundaries = mask_document_boundaries
        self.terms = _read_terms({} if terms is None else terms)
        super().__init__(
            reduction=self.reduction,
            shift_labels=shift_labels,
            ignore_index=ignore_index,
            mask_document_boundaries=mask_document_boundaries,
            terms={name: _without_addresses(over) for name, over in self.terms.items()},
            **({} if target_key is None else {"target_key": _without_addresses(target_key)}),
            **({"isolate_documents": True} if isolate_documents else {}),
        )

    def configure(self, options: StepOptions) -> None:
        options.weighting = Weighting(
            reduction=self.reduction,
            shift_labels=self.shift_labels,
            ignore_index=self.ignore_index,
            mask_document_boundaries=self.mask_document_boundaries,
            terms=self.terms,
            target_key=self.target_key,
            isolate_documents=self.isolate_documents,
        )


def _without_addresses(value: object) -> object:
    return value if isinstance(value, str | int) else getattr(value, "__name__", "callable")


def _read_terms(terms: Mapping[str, Declaration]) -> dict[str, Declaration]:
    if not isinstance(terms, Mapping) or not all(
        isinstance(over, str) or callable(over) for over in terms.values()
    ):
        raise MaskingError(
            f"terms is {terms!r}; map each entry of the loss to 'loss_generating', 'total', "
            "'sequences', a batch key or a function"
        )
    return {
        name: over.lower() if isinstance(over, str) and over.lower() in NAMED_UNITS else over
        for name, over in terms.items()
    }
