"""The model that a policy is measured against: a given one, or the policy as it was first built."""

import copy
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from composer import State
from composer.utils import dist
from torch import nn

from composer_masking.adapters.base import Adapter
from composer_masking.adapters.pinned import inherits
from composer_masking.loss.frozen import FrozenModel, ModelOrConfig
from composer_masking.loss.vocabulary import shared_vocabulary
from composer_masking.patching import patched

ROLES = ("policy", "reference")
_SWITCHABLE = (
    "peft.tuners.tuners_utils.BaseTunerLayer",
    "peft.utils.other.AuxiliaryTrainingWrapper",
)


class Reference:
    def __init__(self, given: ModelOrConfig | None) -> None:
        self.given = given
        self._copy: nn.Module | None = None
        self.frozen: FrozenModel | None = None

    @property
    def is_the_policy(self) -> bool:
        """With its adapters off."""
        return self.given is None and self._copy is None

    def remember(self, model: nn.Module) -> None:
        """Call before the model is sharded, and before any checkpoint is loaded into it."""
        self._copy = self.frozen = None
        if self.given is None and not _trains_only_adapters(model):
            tokenizer = getattr(model, "tokenizer", None)
            self._copy = copy.deepcopy(model, {id(tokenizer): tokenizer})

    def load(self, state: State, policy: Adapter) -> FrozenModel | None:
        """None means the policy with its adapters off. All ranks must call."""
        if self.frozen is not None:
            return self.frozen
        if self.given is not None:
            self.frozen = FrozenModel(self.given, ROLES[1], state, policy.model)
            shared_vocabulary(policy, self.frozen.adapter, ROLES)
        elif self._copy is not None:
            self.frozen = FrozenModel(self._copy, ROLES[1], state, policy.model, is_ours=True)
            for parameter in () if self.frozen.is_sharded else self._copy.parameters():
                dist.broadcast(parameter.data, 0)  # As DDP does for the policy.
            if state.load_path and state.timestamp.batch == 0:
                warnings.warn(
                    "the reference is the model as it was built, without the weights of load_path; "
                    "to start from those, export them, and name the export as the model",
                    stacklevel=2,
                )
        return self.frozen


@contextmanager
def adapters_off(model: nn.Module) -> Iterator[None]:
    """PEFT's own switch also changes ``requires_grad``, which FSDP and DDP have relied on."""
    with ExitStack() as stack:
        for module in filter(_is_switchable, model.modules()):
            stack.enter_context(patched(module, _disable_adapters=True))
        yield


def _is_switchable(module: nn.Module) -> bool:
    return any(inherits(module, name) for name in _SWITCHABLE)


def _trains_only_adapters(model: Any) -> bool:
    """LoRA may also train the model's own biases, which no switch puts back."""
    added = {
        id(parameter)
        for module in filter(_is_switchable, model.modules())
        for name, parameter in module.named_parameters()
        if not name.startswith(("base_layer.", "original_module."))
    }
    return bool(added) and all(
        id(each) in added for each in model.parameters() if each.requires_grad
    )
