"""Tell a hook that only looks at a model from one that changes it, each time that it is called.

Skipping gives a hook other shapes. One that returns nothing and edits nothing cannot turn that into
another gradient, so a monitor may stay. Any other is a modification that no test knows.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as torch_module

from composer_masking.models.modifications import Modification, function_of, is_known_hook
from composer_masking.plan.columns import tensors_in

_KINDS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


class HookWatch:
    """Notes the hooks that change a model. ``around_the_logits`` are the head and its parents."""

    def __init__(self, model: nn.Module, around_the_logits: list[nn.Module]) -> None:
        self._model, self._names = model, dict[nn.Module, str]()
        self.modifications: dict[Modification, None] = {}
        #: The hooks that have been given a tensor on the graph, and may have kept it.
        self._readers: dict[tuple[str, nn.Module], None] = {}
        self.follow(around_the_logits)

    def follow(self, around_the_logits: list[nn.Module]) -> None:
        """Watch the modules that the model has now."""
        self.close()
        self._around_the_logits = around_the_logits
        self._names = {module: name for name, module in self._model.named_modules()}
        self._readers = {key: None for key in self._readers if key[1] in self._names}

    def watch_new_hooks(self) -> None:
        """Wrap each hook that is not yet watched. A callback may add one at any time."""
        for hooks in self._registries():
            for key, hook in hooks.items():
                if not (self._is_watched(hook) or is_known_hook(hook)):
                    hooks[key] = _Watched(hook, self)

    def note(self, hook: Any, module: nn.Module, *, has_acted: bool) -> None:
        if module not in self._names:  # A global hook is called for other models too.
            return
        if has_acted:
            self._add(_name_of(hook), module, "changes what passes through it")
        elif module is not self._model and torch.is_grad_enabled():
            self._readers[_name_of(hook), module] = None

    def suspect_the_readers(self) -> None:
        """Count each hook that saw an activation as a change. Call when the loss was altered."""
        for name, module in self._readers:
            self._add(name, module, "may have kept what a callback adds to the loss")

    def hooks_on_the_logits(self) -> Iterator[str]:
        """Yield a reason for each hook that would see the chunked head's made-up logit."""
        for module in self._around_the_logits:
            for hook in (hook for kind in _KINDS[1:] for hook in getattr(module, kind).values()):
                if not is_known_hook(hook):
                    name = type(module).__name__
                    yield f"{name} has a hook, {_name_of(hook)}, which may read its logits"

    def close(self) -> None:
        for hooks in self._registries():
            for key, hook in hooks.items():
                if isinstance(hook, _Watched) and hook.watch is self:
                    hooks[key] = hook.func

    def _add(self, hook_name: str, module: nn.Module, what: str) -> None:
        place = self._names[module] or type(module).__name__
        is_in_the_body = module not in self._around_the_logits
        reason = f"the hook {hook_name} on {place} {what}"
        self.modifications[Modification(reason, is_in_the_body)] = None

    def _registries(self) -> Iterator[dict[int, Any]]:
        yield from (getattr(torch_module, f"_global{kind}") for kind in _KINDS)
        yield from (vars(module)[kind] for module in self._names for kind in _KINDS)

    def _is_watched(self, hook: Any) -> bool:
        return isinstance(hook, _Watched) and (hook.watch is self or self._is_watched(hook.func))


@dataclass(eq=False)
class _Watched:
    """Calls a user's hook, and notes whether it changed anything."""

    func: Callable[..., Any]  # Named as in `partial`, so that both are unwrapped alike.
    watch: HookWatch

    @torch.compiler.disable
    def __call__(self, module: nn.Module, *passing: Any) -> Any:
        before = _state_of(passing)
        result = self.func(module, *passing)
        is_replaced = result is not None and not any(result is value for value in passing[-1:])
        self.watch.note(self.func, module, has_acted=is_replaced or _state_of(passing) != before)
        return result

    def __reduce__(self) -> Any:
        # A copy of the model gets the hook alone.
        return _unwrapped, (self.func,)


def _state_of(passing: Any) -> list[tuple[int, int, int]]:
    return [
        (id(tensor), tensor._version, len(tensor._backward_hooks or ()))
        for tensor in tensors_in(passing)
        if not tensor.is_inference()
    ]


def _unwrapped(hook: Any) -> Any:
    return _unwrapped(hook.func) if isinstance(hook, _Watched) else hook


def _name_of(hook: Any) -> str:
    function = function_of(hook)
    return getattr(function, "__qualname__", type(function).__name__)
