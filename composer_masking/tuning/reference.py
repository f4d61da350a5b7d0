"""The model that a policy is measured against: a given one, or the policy as the run started."""

import copy
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from composer import State
from composer.utils import dist
from torch import nn

from composer_masking.adapters.base import Adapter
from composer_masking.adapters.pinned import inherits
from composer_masking.errors import MaskingError
from composer_masking.loss.frozen import FrozenModel, ModelOrConfig
from composer_masking.loss.graph import local_part
from composer_masking.loss.vocabulary import shared_vocabulary
from composer_masking.patching import patched
from composer_masking.tuning.origin import Loading, Origin, checksum

ROLES = ("policy", "reference")
_SWITCHABLE = (
    "peft.tuners.tuners_utils.BaseTunerLayer",
    "peft.utils.other.AuxiliaryTrainingWrapper",
)
# LoRA adds the product of two matrices, of which these start at zero.
_ZERO_AT_FIRST, _OTHER_FACTORS = {"lora_B", "lora_embedding_A"}, {"lora_A", "lora_embedding_B"}
_NAME_A_REFERENCE = "or set `reference` to the model that the run started from"


class Reference:
    def __init__(self, given: ModelOrConfig | None) -> None:
        self.given = given
        self.frozen: FrozenModel | None = None
        #: Known once the run has started, or a checkpoint of it has been loaded.
        self.origin: Origin | None = None
        self._copy: nn.Module | None = None
        self._trains_only_adapters = self._is_resumed = False

    def remember(self, model: nn.Module, loading: Loading) -> None:
        """Call before the model is sharded, and before any checkpoint is loaded into it."""
        self._copy = self.frozen = self.origin = None
        self._is_resumed = False
        if self.given is not None:
            return
        self._loading, self._trains_only_adapters = loading, _trains_only_adapters(model)
        tokenizer = getattr(model, "tokenizer", None)
        kept: dict[int, Any] = {id(tokenizer): tokenizer}
        if self._trains_only_adapters:  # The copy then shares the memory of all other weights.
            kept |= {id(p): copy.copy(p) for p in model.parameters() if not p.requires_grad}
        self._copy = copy.deepcopy(model, kept)

    def resume(self, origin: Origin | None) -> None:
        """``origin`` is None if the checkpoint's run had another reference, or had not started."""
        if self._copy is not None:
            self.origin, self._is_resumed = origin, True

    def resume_version_1(self) -> None:
        if self._copy is None:
            return
        self.origin = Origin(adapters_off=self._trains_only_adapters)
        without = "any adapter" if self._trains_only_adapters else "the weights of any load_path"
        warnings.warn(
            "this checkpoint is from a release whose default reference was the model as built, "
            f"without {without}, and the run goes on with that reference; to take these weights as "
            "the reference, start a new run with load_weights_only: true",
            stacklevel=2,
        )

    def settle(self, state: State, policy: nn.Module) -> None:
        """Fix the default reference, before the first step or evaluation. All ranks must call."""
        if (model := self._copy) is None:
            return
        if self.origin is None:
            self.origin = self._start(model, state, policy)
        elif not self.origin.adapters_off:
            self.origin = self._rebuild(model, self.origin, state, policy)
        self._copy = None  # Only now, so that a fit after a refusal is refused too.

    def load(self, state: State, policy: Adapter) -> FrozenModel | None:
        """None means the policy with its adapters off. All ranks must call."""
        if self.frozen is None and self.given is not None:
            self.frozen = FrozenModel(self.given, ROLES[1], state, policy.model)
            shared_vocabulary(policy, self.frozen.adapter, ROLES)
        return self.frozen

    def _start(self, model: nn.Module, state: State, policy: nn.Module) -> Origin:
        if self._is_resumed and state.timestamp.batch > 0:
            warnings.warn(
                "the checkpoint's run had no default reference, so from here on the reference is "
                "the checkpoint itself; to keep an earlier one, set `reference`",
                stacklevel=2,
            )
        if self._trains_only_adapters and all(dist.all_gather_object(_adapters_are_idle(policy))):
            return Origin(adapters_off=True)
        path = state.load_path and self._loading.resolve(state.load_path, state.run_name)
        is_as_asked = str(state.load_path) == str(self._loading.path)
        keys = self._loading.ignore_keys if is_as_asked else None
        self.frozen = self.frozen or FrozenModel(model, ROLES[1], state, policy, is_ours=True)
        if not _copy_weights(policy, model) and path:
            self._loading.load_weights(model, path, keys)
        listed = list(keys) if keys and not callable(keys) else None
        return Origin(load_path=path, ignore_keys=listed, checksum=checksum(model))

    def _rebuild(self, model: nn.Module, origin: Origin, state: State, policy: nn.Module) -> Origin:
        path = origin.load_path and self._find(origin.load_path, state)
        asked = self._loading.ignore_keys  # No checkpoint can hold a function.
        keys = origin.ignore_keys or (asked if callable(asked) else None)
        # With this setting only the first rank reads a checkpoint, and sharding then spreads it.
        if path and state.load_monolith_rank0_only:
            self._loading.load_weights(model, path, keys)
        self.frozen = self.frozen or FrozenModel(model, ROLES[1], state, policy, is_ours=True)
        if path and not state.load_monolith_rank0_only:
            self._loading.load_weights(model, path, keys)
        for parameter in () if self.frozen.is_sharded else model.parameters():
            dist.broadcast(parameter.data, 0)  # As DDP does for the policy.
        if origin.checksum not in (None, found := checksum(model)):
            source = f"with the weights of {path!r}" if path else "as built"
            raise MaskingError(
                f"the reference of this resumed run is the model {source}, which is no longer "
                f"what the run started from; build the model as it was then, {_NAME_A_REFERENCE}"
            )
        return replace(origin, load_path=path, checksum=found)

    def _find(self, recorded: str, state: State) -> str:
        """The config's own load_path says where the file is now, if it has been moved."""
        places = [recorded]
        if self._loading.path and str(self._loading.path) != str(state.load_path):
            places.append(self._loading.resolve(self._loading.path, state.run_name))
        for place in places:
            if self._loading.finds(place):
                return place
        raise MaskingError(
            f"this run started from {recorded!r}, which is its reference and is gone; put it back, "
            f"{_NAME_A_REFERENCE}"
        )


@contextmanager
def adapters_off(model: nn.Module) -> Iterator[None]:
    """PEFT's own switch also changes ``requires_grad``, which FSDP and DDP have relied on."""
    with ExitStack() as stack:
        for module in filter(_is_switchable, model.modules()):
            stack.enter_context(patched(module, _disable_adapters=True))
        yield


def _is_switchable(module: nn.Module) -> bool:
    return any(inherits(module, name) for name in _SWITCHABLE)


def _added_parameters(model: nn.Module) -> Iterator[tuple[str, nn.Parameter]]:
    """Each with the name of its kind, such as ``lora_A``."""
    for module in filter(_is_switchable, model.modules()):
        for name, parameter in module.named_parameters():
            if (kind := name.partition(".")[0]) not in ("base_layer", "original_module"):
                yield kind, parameter


def _trains_only_adapters(model: nn.Module) -> bool:
    """LoRA may also train the model's own biases, which no switch puts back."""
    added = {id(parameter) for _, parameter in _added_parameters(model)}
    return bool(added) and all(
        id(each) in added for each in model.parameters() if each.requires_grad
    )


def _adapters_are_idle(model: nn.Module) -> bool:
    """Whether this rank's part of them is new LoRA, which changes nothing."""
    parameters = list(_added_parameters(model))
    return bool(parameters) and all(
        kind in _OTHER_FACTORS or (kind in _ZERO_AT_FIRST and not local_part(parameter).any())
        for kind, parameter in parameters
    )


@torch.no_grad()
def _copy_weights(source: nn.Module, target: nn.Module) -> bool:
    """Returns False if they are laid out differently, as under tensor parallelism."""
    theirs, ours = (list(map(local_part, model.parameters())) for model in (source, target))
    is_alike = [each.shape for each in theirs] == [each.shape for each in ours]
    if not all(dist.all_gather_object(is_alike)):
        return False
    for our, their in zip([*ours, *target.buffers()], [*theirs, *source.buffers()], strict=False):
        if our.shape == their.shape:  # A buffer may be a cache that has grown.
            our.copy_(their)
    return True
