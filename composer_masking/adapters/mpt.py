"""llm-foundry's MPT, whose wrapper computes the loss after the model has returned its logits."""

from torch import nn

from composer_masking.adapters.base import stock_owner
from composer_masking.adapters.huggingface import HuggingFaceAdapter


class MPTAdapter(HuggingFaceAdapter):
    """The wrapper's loss is the pinned one, even around a subclass of the model."""

    @classmethod
    def answers_for(cls, model: nn.Module) -> bool:
        owner = stock_owner(model, "loss") or ""
        return super().answers_for(model) and owner.endswith(".ComposerMPTCausalLM")

    @property
    def may_overwrite_logits(self) -> bool:
        return False

    @property
    def wrapped_shift(self) -> int:
        return 1
