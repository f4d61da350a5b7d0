"""Which Adapter answers for a model."""

from torch import nn

from composer_masking.adapters.base import Adapter
from composer_masking.adapters.huggingface import HuggingFaceAdapter
from composer_masking.adapters.mpt import MPTAdapter

# The narrowest family comes first.
_FAMILIES = (MPTAdapter, HuggingFaceAdapter)


def adapter_for(model: nn.Module) -> Adapter:
    return next((family for family in _FAMILIES if family.answers_for(model)), Adapter)(model)
