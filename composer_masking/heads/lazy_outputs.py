"""What a callback finds in ``state.outputs`` after a chunked head."""

from collections.abc import Callable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from composer_masking.heads.base import Logprobs
from composer_masking.heads.scores import Scores


@dataclass
class Computed:
    """What the head has worked out without keeping any logits."""

    loss: Tensor
    compared: dict[str, Tensor]
    scores: Scores
    make_logits: Callable[[], Tensor]
    logprobs: Logprobs | None = None
    logits: Tensor | None = None
    was_edited: bool = False


class LazyOutputs(MutableMapping[Any, Any]):
    """Like the model's own outputs, but the logits are computed only if they are read."""

    computed: Computed
    _values: dict[str, Any]

    def __init__(self, own: Mapping[str, Any], computed: Computed, *, has_loss: bool) -> None:
        values = {**({"loss": computed.loss} if has_loss else {}), **own, "logits": None}
        vars(self).update(_values=values, computed=computed, _own=own)

    def is_trained_as_computed(self, loss: Any) -> bool:
        """Whether ``loss`` may use the gradient that the head has already taken."""
        computed, logits = self.computed, self.computed.logits
        is_changed = loss is not computed.loss or loss._version
        if computed.was_edited or (is_changed and (computed.compared or logits is not None)):
            return False
        return logits is None or not (
            logits._version or logits._backward_hooks or logits.retains_grad
        )

    def to_tuple(self) -> tuple[Any, ...]:
        return tuple(self.values())

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice):
            return tuple(self[name] for name in list(self)[key])
        key = list(self)[key] if isinstance(key, int) else key
        if key == "logits" and self._values[key] is None:
            with torch.set_grad_enabled(self.computed.loss.requires_grad):
                self._values[key] = self.computed.logits = self.computed.make_logits()
        return self._values[key]

    def __setitem__(self, key: str, value: Any) -> None:
        self.computed.was_edited |= key in self._values
        self._values[key] = value

    def __delitem__(self, key: str) -> None:
        del self._values[key]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self[name] if name in self else getattr(self._own, name)

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value

    def __contains__(self, key: object) -> bool:
        return key in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)
