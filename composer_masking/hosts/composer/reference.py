"""The model that a policy is measured against: a given one, or the policy as the run started."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from composer import State
from composer.utils import dist, parse_uri, partial_format
from torch import nn

from composer_masking.distributed import local_part
from composer_masking.errors import MaskingError, warn
from composer_masking.hosts.composer.frozen import FrozenModel, ModelOrConfig
from composer_masking.models.driver import ModelDriver
from composer_masking.models.switches import adapters_are_idle, copy_to_freeze, trains_only_adapters
from composer_masking.models.vocabulary import shared_vocabulary

_NAME_A_REFERENCE = "or set `reference` to the model that the run started from"


@dataclass(frozen=True)
class ReferenceOrigin:
    """How to rebuild a reference: the model as built, with the weights of any ``load_path``."""

    #: Whether the policy gives it with its adapters off, so that there is nothing to rebuild.
    adapters_off: bool = False
    load_path: str | None = None
    ignore_keys: list[str] | None = None
    #: None where the release that saved the checkpoint kept none.
    checksum: int | None = None


@dataclass(frozen=True)
class LoadArguments:
    """What the Trainer was asked to load, before ``autoresume`` may have chosen otherwise."""

    path: str | None
    ignore_keys: Any
    is_in_a_store: bool  # Whether a path names an object in ``load_object_store``.
    #: Loads a checkpoint's weights into a model, leaving out those keys. All ranks must call.
    load_weights: Callable[[nn.Module, str, Any], None]

    def resolve(self, path: str, run_name: str | None) -> str:
        """Return a path that stays valid when a link such as ``latest-rank0.pt`` moves on."""
        path = partial_format(str(path), run_name=run_name, rank=0, local_rank=0, node_rank=0)
        return path if self._is_remote(path) else str(Path(path).resolve())

    def finds(self, path: str) -> bool:
        """Return whether every rank finds a path. All must call."""
        return all(dist.all_gather_object(self._is_remote(path) or Path(path).exists()))

    def _is_remote(self, path: str) -> bool:
        return self.is_in_a_store or bool(parse_uri(path)[0])


@torch.no_grad()
def checksum(model: nn.Module) -> int:
    """Return a checksum of the weights, alike under any sharding and in float32 or bfloat16."""
    total = sum(
        int(local_part(parameter).to(torch.bfloat16).view(torch.int16).sum(dtype=torch.int64))
        for name, parameter in model.named_parameters()
        # LoRA draws its first matrix anew in each process, and it does nothing until B has learnt.
        if "lora_A" not in name
    )
    return sum(set(dist.all_gather_object(total)))  # Replicas have equal totals, and count once.


class Reference:
    """The reference of DPO, KTO, PPO or GRPO, and how to get it back after a resume."""

    def __init__(self, given: ModelOrConfig | None) -> None:
        self.given = given
        self.frozen: FrozenModel | None = None
        #: How many entries are real tokens, if the two models are padded differently.
        self.vocabulary: int | None = None
        #: Known once the run has started, or a checkpoint of it has been loaded.
        self.origin: ReferenceOrigin | None = None
        self._copy: nn.Module | None = None
        self._trains_only_adapters = self._is_resumed = False

    def snapshot(self, model: nn.Module, loading: LoadArguments) -> None:
        """Copy the model, which must be neither sharded nor loaded from a checkpoint yet."""
        self._copy = self.frozen = self.origin = None
        self._is_resumed = False
        if self.given is not None:
            return
        self._loading, self._trains_only_adapters = loading, trains_only_adapters(model)
        self._copy = copy_to_freeze(model)

    def resume(self, origin: ReferenceOrigin | None) -> None:
        """Take a checkpoint's ``origin``, which is None if its run had no default reference yet."""
        if self._copy is not None:
            self.origin, self._is_resumed = origin, True

    def resume_version_1(self) -> None:
        if self._copy is None:
            return
        self.origin = ReferenceOrigin(adapters_off=self._trains_only_adapters)
        without = "any adapter" if self._trains_only_adapters else "the weights of any load_path"
        warn(
            "this checkpoint is from a release whose default reference was the model as built, "
            f"without {without}, and the run goes on with that reference",
            "to take these weights as the reference, start a new run with load_weights_only: true",
        )

    def finalize(self, state: State, policy: nn.Module) -> None:
        """Fix the default reference, before the first step or evaluation. All ranks must call."""
        if (model := self._copy) is None:
            return
        if self.origin is None:
            self.origin = self._start(model, state, policy)
        elif not self.origin.adapters_off:
            self.origin = self._rebuild(model, self.origin, state, policy)
        self._copy = None  # Only now, so that a fit after a refusal is refused too.

    def load(self, state: State, policy: ModelDriver) -> FrozenModel | None:
        """Return the reference, or None for the policy without adapters. All ranks must call."""
        if self.frozen is None and self.given is not None:
            self.frozen = FrozenModel(self.given, "reference", state, policy.model)
            self.vocabulary = shared_vocabulary(policy, self.frozen.driver, "reference")
        return self.frozen

    def _start(self, model: nn.Module, state: State, policy: nn.Module) -> ReferenceOrigin:
        if self._is_resumed and state.timestamp.batch > 0:
            warn(
                "the checkpoint's run had no default reference, so from here on the reference is "
                "the checkpoint itself",
                "to keep an earlier one, set `reference`",
            )
        if self._trains_only_adapters and all(dist.all_gather_object(adapters_are_idle(policy))):
            return ReferenceOrigin(adapters_off=True)
        path = state.load_path and self._loading.resolve(state.load_path, state.run_name)
        is_as_asked = str(state.load_path) == str(self._loading.path)
        keys = self._loading.ignore_keys if is_as_asked else None
        self.frozen = self.frozen or FrozenModel(model, "reference", state, policy, is_ours=True)
        if not _copy_weights(policy, model) and path:
            self._loading.load_weights(model, path, keys)
        listed = list(keys) if keys and not callable(keys) else None
        return ReferenceOrigin(load_path=path, ignore_keys=listed, checksum=checksum(model))

    def _rebuild(
        self, model: nn.Module, origin: ReferenceOrigin, state: State, policy: nn.Module
    ) -> ReferenceOrigin:
        path = origin.load_path and self._find(origin.load_path, state)
        asked = self._loading.ignore_keys  # No checkpoint can hold a function.
        keys = origin.ignore_keys or (asked if callable(asked) else None)
        # With this setting only the first rank reads a checkpoint, and sharding then spreads it.
        if path and state.load_monolith_rank0_only:
            self._loading.load_weights(model, path, keys)
        self.frozen = self.frozen or FrozenModel(model, "reference", state, policy, is_ours=True)
        if path and not state.load_monolith_rank0_only:
            self._loading.load_weights(model, path, keys)
        for parameter in () if self.frozen.is_sharded else model.parameters():
            dist.broadcast(parameter.data, 0)  # As DDP does for the policy.
        if origin.checksum not in (None, current := checksum(model)):
            source = f"with the weights of {path!r}" if path else "as built"
            raise MaskingError(
                f"the reference of this resumed run is the model {source}, which is no longer what "
                "the run started from",
                f"build the model as it was then, {_NAME_A_REFERENCE}",
            )
        return replace(origin, load_path=path, checksum=current)

    def _find(self, recorded: str, state: State) -> str:
        # The config's own load_path says where the file is now, if it has been moved.
        places = [recorded]
        if self._loading.path and str(self._loading.path) != str(state.load_path):
            places.append(self._loading.resolve(self._loading.path, state.run_name))
        for place in places:
            if self._loading.finds(place):
                return place
        raise MaskingError(
            f"this run started from {recorded!r}, which is its reference and is gone",
            f"put it back, {_NAME_A_REFERENCE}",
        )


@torch.no_grad()
def _copy_weights(source: nn.Module, target: nn.Module) -> bool:
    """Copy one model's weights to another, or return False if they are split differently."""
    sources, targets = (list(map(local_part, model.parameters())) for model in (source, target))
    is_alike = [parameter.shape for parameter in sources] == [
        parameter.shape for parameter in targets
    ]
    if not all(dist.all_gather_object(is_alike)):
        return False
    for new, old in zip([*targets, *target.buffers()], [*sources, *source.buffers()], strict=False):
        if new.shape == old.shape:  # A buffer may be a cache that has grown.
            new.copy_(old)
    return True
