"""YAML ``skip_masked_tokens``."""

from composer_masking.algorithms.base import StepAlgorithm
from composer_masking.errors import require_bool, yaml_key
from composer_masking.trainer.options import StepOptions

_SWITCHES = (
    "trim_padding",
    "sparse_logits",
    "remove_padding",
    "share_prefixes",
    "chunk_logits",
    "balance_ranks",
)


class SkipMaskedTokens(StepAlgorithm):
    """Compute the exact gradient without the work that the mask throws away.

    A stage that would not be exact for the run turns itself off, with a warning. Without
    ``LossTokenWeighting`` beside it, that algorithm's defaults apply.

    Args:
        trim_padding: Group rows by length, and drop the rows and columns that nothing needs.
        sparse_logits: Run the LM head, the loss and the metrics on scored positions only.
        remove_padding: Run each microbatch as one row without padding. It needs both of the above.
        share_prefixes: In that row, run each prefix that examples have in common only once.
        chunk_logits: Compute the logits of a few targets at a time. It needs ``sparse_logits``.
        balance_ranks: Move examples between ranks to even out the work. It needs ``trim_padding``.

    >>> SkipMaskedTokens(sparse_logits=False)
    SkipMaskedTokens(trim_padding=True, sparse_logits=False)
    >>> SkipMaskedTokens(balance_ranks=False)
    SkipMaskedTokens(trim_padding=True, sparse_logits=True, balance_ranks=False)
    """

    @yaml_key("skip_masked_tokens")
    def __init__(
        self,
        *,
        trim_padding: bool = True,
        sparse_logits: bool = True,
        remove_padding: bool = True,
        share_prefixes: bool = True,
        chunk_logits: bool = True,
        balance_ranks: bool = True,
    ) -> None:
        self.trim_padding = require_bool("trim_padding", trim_padding)
        self.sparse_logits = require_bool("sparse_logits", sparse_logits)
        self.remove_padding = require_bool("remove_padding", remove_padding)
        self.share_prefixes = require_bool("share_prefixes", share_prefixes)
        self.chunk_logits = require_bool("chunk_logits", chunk_logits)
        self.balance_ranks = require_bool("balance_ranks", balance_ranks)
        # Checkpoints hold the repr, so it names the later switches only when they are off.
        turned_off = {name: False for name in _SWITCHES[2:] if not getattr(self, name)}
        super().__init__(trim_padding=trim_padding, sparse_logits=sparse_logits, **turned_off)

    def configure(self, options: StepOptions) -> None:
        for name in _SWITCHES:
            setattr(options, name, getattr(self, name))
