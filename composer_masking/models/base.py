"""What the PPO and KTO models share."""

from typing import Any

from composer import ComposerModel
from torch import nn

from composer_masking.adapters.dropout import disable_dropout
from composer_masking.batches import Batch
from composer_masking.errors import MaskingError
from composer_masking.models.scoring import rule_for


class Policy(ComposerModel):
    """A Hugging Face causal or seq2seq model, trained on log-probabilities of its labels."""

    supports_trimming = True

    def __init__(self, language_model: nn.Module) -> None:
        super().__init__()
        # With dropout, the policy would differ from its reference before the first update.
        disable_dropout(language_model)
        self.language_model: Any = language_model
        self.rule = rule_for(language_model)
        self.shift_labels = self.rule.shift_labels

    def eval_forward(self, batch: Batch, outputs: Any = None) -> Any:
        return self(batch) if outputs is None else outputs


def require_keys(batch: Batch, keys: tuple[str, ...], cure: str) -> None:
    missing = [key for key in keys if key not in batch]
    if missing:
        raise MaskingError(f"the batch has no {', '.join(map(repr, missing))}; {cure}")
