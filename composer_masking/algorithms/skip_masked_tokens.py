"""YAML ``skip_masked_tokens``."""

from composer_masking.algorithms.base import StepAlgorithm
from composer_masking.errors import require_bool
from composer_masking.trainer.options import StepOptions


class SkipMaskedTokens(StepAlgorithm):
    """Compute the exact gradient without the work that the mask throws away.

    A stage that would not be exact for the run turns itself off, with a warning. Without
    ``LossTokenWeighting`` beside it, that algorithm's defaults apply.

    Args:
        trim_padding: Group rows by length, and drop the rows and columns that nothing needs.
        sparse_logits: Run the LM head, the loss and the train metrics on scored positions only.

    >>> SkipMaskedTokens(sparse_logits=False)
    SkipMaskedTokens(trim_padding=True, sparse_logits=False)
    """

    def __init__(self, *, trim_padding: bool = True, sparse_logits: bool = True) -> None:
        self.trim_padding = require_bool("trim_padding", trim_padding)
        self.sparse_logits = require_bool("sparse_logits", sparse_logits)
        super().__init__(trim_padding=trim_padding, sparse_logits=sparse_logits)

    def configure(self, options: StepOptions) -> None:
        options.trim_padding = self.trim_padding
        options.sparse_logits = self.sparse_logits
