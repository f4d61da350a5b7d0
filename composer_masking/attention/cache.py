"""Keys and values that outlive their microbatch, and the gradient that other ones leave for them.

The kept positions always lie on one path, so each layer's buffer is a stack indexed by depth. A
microbatch writes its own keys on top, and attends within the buffer. In backward, it leaves a
gradient for all that is below it, and takes what was left for its own positions.

A hybrid's state cannot be sliced so. It is kept only at the depths from which some microbatch goes
on, as a leaf that collects their gradient.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from composer_masking.plan.layout import Microbatch, Outline, PrefixTree
from composer_masking.precision import rounding_tolerance
from composer_masking.reductions import widest_float


def cache_size(microbatches: Sequence[Outline]) -> int:
    """Return how many positions' keys and values a step holds at once."""
    trees = (each.tree for each in microbatches if each.tree and each.tree.uses_cache)
    return max((tree.past + tree.size for tree in trees), default=0)


class KeyCache:
    """One model's kept keys and values, for one run over a step's microbatches."""

    def __init__(self, microbatches: Sequence[Outline], device: torch.device) -> None:
        self._capacity = cache_size(microbatches)
        self._depth = max((each.tree.past for each in microbatches if each.tree), default=0)
        self.device, self._devices = device, [device] if device.type == "cuda" else []
        self._stacks: dict[tuple[nn.Module, int], _Stack] = {}
        self._microbatches = microbatches
        #: By depth, and then by the layer that it belongs to.
        self._states: dict[int, dict[Any, Tensor]] = {}
        #: For each kept microbatch that has run only once, by its depth: the state it started in.
        self._random_states: dict[int, list[Tensor]] = {}
        self._is_replaying = self._missed_a_gradient = False
        self._has_drifted: Tensor | bool = False
        #: Whether the model has drawn random numbers for a kept position.
        self.draws = False

    def extend(self, module: nn.Module, tree: PrefixTree, *new: Tensor) -> list[Tensor]:
        """Return a layer's kept keys and values, each followed by this microbatch's."""
        results = []
        for kind, tensor in enumerate(new):
            if (module, kind) not in self._stacks:
                self._stacks[module, kind] = _Stack(tensor, self._capacity, self._depth)
            stack = self._stacks[module, kind]
            if self._is_replaying:
                again = tensor.detach()[: tree.branches[0][1]]
                self._compare(stack.values[tree.past :], again, again.dtype)
            results.append(_Push.apply(tensor, stack, tree.past))
        return results

    def exits(self, tree: PrefixTree) -> list[int]:
        """Return the depths of a kept microbatch from which others go on."""
        return sorted(self._exits.get(tree, ()))

    def state(self, site: Any, depth: int) -> Tensor:
        return self._states[depth][site]

    def keep_state(self, site: Any, depth: int, state: Tensor) -> None:
        kept = state.detach().to(widest_float(state), copy=True)
        self._states.setdefault(depth, {})[site] = kept.requires_grad_()

    def reconnect(self, site: Any, depth: int, state: Tensor, output: Tensor) -> Tensor:
        """Return ``output``, whose backward pass gives ``state`` the gradient of its kept copy."""
        kept = self.state(site, depth)
        if self._is_replaying:
            self._compare(kept.detach(), state.detach(), output.dtype)
        return _Reconnect.apply(output, state, [kept])

    def forget_states(self, tree: PrefixTree) -> None:
        """Free the states below a kept microbatch's start, before it runs or once it is done."""
        self._states = {depth: each for depth, each in self._states.items() if depth <= tree.past}

    @cached_property
    def _exits(self) -> dict[PrefixTree, set[int]]:
        exits: dict[PrefixTree, set[int]] = {}
        above: list[PrefixTree] = []  # The kept microbatches on the latest path, from the root.
        for tree in (each.tree for each in reversed(self._microbatches) if each.tree):
            for depth in {depth for depth, *_ in tree.paths()} - {0}:
                owner = next(kept for kept in reversed(above) if kept.past < depth)
                exits.setdefault(owner, set()).add(depth)
            if tree.num_readers:
                while above and above[-1].past >= tree.past:
                    above.pop()
                above.append(tree)
        return exits

    @contextmanager
    def recording(self, microbatch: Microbatch) -> Iterator[None]:
        """Hold this around the pass without gradients of a microbatch that will run again."""
        before = self._random_state()
        yield
        if microbatch.tree is not None and microbatch.is_kept:
            self._random_states[microbatch.tree.past] = before
            self.draws |= not all(map(torch.equal, before, self._random_state()))

    def awaits(self, microbatch: Microbatch) -> bool:
        """Return whether this microbatch has had its first pass, and not yet its second."""
        tree = microbatch.tree
        return tree is not None and microbatch.is_kept and tree.past in self._random_states

    @contextmanager
    def replaying(self, microbatch: Microbatch) -> Iterator[None]:
        """Hold this around its second forward pass, which then draws the same dropout."""
        assert microbatch.tree is not None
        with torch.random.fork_rng(self._devices):
            on_cpu, *on_devices = self._random_states.pop(microbatch.tree.past)
            torch.set_rng_state(on_cpu)
            for device, state in zip(self._devices, on_devices, strict=True):
                torch.cuda.set_rng_state(state, device)
            self._is_replaying = True
            try:
                yield
            finally:
                self._is_replaying = False

    def note_backward(self, microbatch: Microbatch) -> None:
        """Call after a microbatch's backward pass, which should have taken all that it was left."""
        if microbatch.tree is not None and microbatch.is_kept:
            heights = (stack.height for stack in self._stacks.values())
            self._missed_a_gradient |= max(heights, default=0) > microbatch.tree.past
            self.forget_states(microbatch.tree)

    def failure(self) -> str | None:
        """Return why the step's gradient is wrong, if it is. This waits for the device."""
        if self._has_drifted:
            return "positions that ran twice gave other keys the second time"
        return "a backward pass did not reach the kept keys" if self._missed_a_gradient else None

    def _compare(self, kept: Tensor, again: Tensor, dtype: torch.dtype) -> None:
        tolerance = rounding_tolerance([dtype], again.device)
        gap, size = (
            tensor.norm(dtype=widest_float(again)) for tensor in (kept[: len(again)] - again, again)
        )
        self._has_drifted = self._has_drifted | (gap > tolerance * size)

    def _random_state(self) -> list[Tensor]:
        return [torch.get_rng_state(), *map(torch.cuda.get_rng_state, self._devices)]


class _Stack:
    """One layer's keys, or its values. The first ``height`` of them have a gradient waiting."""

    def __init__(self, like: Tensor, capacity: int, depth: int) -> None:
        self.values = like.new_empty((capacity, *like.shape[1:]))
        self.height, self._depth = 0, depth
        self._gradient: Tensor | None = None

    def exchange(self, gradient: Tensor, past: int) -> Tensor:
        """Keep the gradient of the first ``past``. Return the rest, with what waited for it."""
        if self._gradient is None:
            shape = (self._depth, *gradient.shape[1:])
            self._gradient = gradient.new_zeros(shape, dtype=widest_float(gradient))
        self._gradient[:past] += gradient[:past]
        top, waiting = gradient[past:].clone(), self._gradient[past : self.height]
        if len(waiting) > len(top):
            return top  # They belong to a microbatch that has not taken them, and stay to show it.
        top[: len(waiting)] += waiting
        waiting.zero_()
        self.height = past
        return top


class _Push(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, new: Tensor, stack: _Stack, past: int) -> Tensor:
        context.stack, context.past = stack, past
        stack.values[past : past + len(new)] = new
        return stack.values[: past + len(new)].detach()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return context.stack.exchange(gradient, context.past), None, None


class _Reconnect(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, output: Tensor, state: Tensor, kept: list[Tensor]) -> Tensor:
        context.kept = kept[0]
        return output.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient, context.kept.grad, None
