"""Convolutions and recurrent scans for a flat row, in which each branch continues its own path.

A hybrid model mixes tokens through a few functions that Transformers shares by name. They are
wrapped here and not replaced, so a GPU still runs the kernels of fla, mamba_ssm or the Hub. A
convolution's state is its last few inputs, and a scan's is what its kernel returns.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, cached_property
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from composer_masking.attention.cache import KeyCache
from composer_masking.models.facts import ModelFacts
from composer_masking.models.modifications import own_convolutions
from composer_masking.models.switches import without_hub_kernels
from composer_masking.patching import patched
from composer_masking.plan.layout import PrefixTree

# Kernels work in chunks of this size, so a shorter common stretch is scanned again in each branch.
SHORTEST_RUN = 64
# Runs share a call while the shortest is this part of the longest, or more.
_EVEN_ENOUGH = 0.75
# Not a context variable, as a GPU's backward pass runs on another thread.
_in_use: list["TreeMixers"] = []


class _Signature(NamedTuple):
    """A scan's arguments: those with one entry per position, and those for its states."""

    per_position: tuple[int | str, ...]
    initial_state: str
    returns_state: str
    #: Whether it returns a pair even if no state is asked for.
    always_returns_a_pair: bool


_DELTA_RULE = _Signature((0, 1, 2, "g", "beta"), "initial_state", "output_final_state", True)
_SCANS = {
    "torch_chunk_gated_delta_rule": _DELTA_RULE,
    "chunk_kimi_delta_attention": _DELTA_RULE,
    "mamba2_chunk_scan": _Signature((0, 1, 3, 4), "initial_states", "return_final_states", False),
}


class _Run(NamedTuple):
    """Positions of the row that are scanned in one go.

    A state is named by the position that it follows. A kept one is named by ``-1 - depth``.
    """

    positions: np.ndarray
    origin: int
    #: How many runs of this microbatch come before it on its path, or None if none follows it.
    level: int | None


class TreeMixers:
    """One hybrid model's convolutions and scans for one microbatch."""

    def __init__(
        self, tree: PrefixTree, facts: ModelFacts, key_cache: KeyCache, *, is_second_pass: bool
    ) -> None:
        self._tree, self._facts, self._cache = tree, facts, key_cache
        self._is_second_pass = is_second_pass
        #: The depths of this microbatch from which others go on.
        self._exits = key_cache.exits(tree)
        self._paths = list(tree.paths())
        self._halos = cache(self._find_halos)
        self._convolved: list[nn.Module] = []
        self._num_scans = 0

    @property
    def ran_in_every_layer(self) -> bool:
        """Whether each mixer came here once. A fused kernel may go round, and mix the branches."""
        mixers = self._facts.mixers
        convolutions = sum(len(own_convolutions(mixer)) for mixer in mixers)
        scans = sum(any(hasattr(part, "A_log") for part in mixer.modules()) for mixer in mixers)
        return len(self._convolved) == convolutions and self._num_scans == scans

    @contextmanager
    def in_use(self) -> Iterator[None]:
        mixers = self._facts.mixers
        with ExitStack() as stack:
            for home in {sys.modules[type(mixer).__module__] for mixer in mixers}:
                names = vars(home).keys() & {"causal_conv1d_forward", *_SCANS}
                wrappers = {name: _wrapper(name, getattr(home, name)) for name in names}
                if hasattr(home, "mamba2_split_conv1d_scan_combined"):
                    wrappers["mamba2_split_conv1d_scan_combined"] = _not_fused
                stack.enter_context(patched(home, **wrappers))
                stack.enter_context(without_hub_kernels([getattr(home, "mamba2_scan_forward", 0)]))
            stack.enter_context(without_hub_kernels(mixers))
            _in_use.append(self)
            stack.callback(_in_use.pop)
            yield

    def convolve(
        self, own: Callable[..., Tensor], layer: nn.Conv1d, inputs: Tensor, *args: Any, **named: Any
    ) -> Tensor:
        """Convolve (1, channels, positions), with the end of its path before each branch."""
        self._convolved.append(layer)
        halo = (layer.kernel_size[0] - 1) * named.get("dilation", layer.dilation[0])
        depths, extended, outputs, exits = self._halos(halo)
        row = inputs[0].T
        kept = (self._cache.state(layer, depth).to(row.dtype) for depth in depths)
        table = torch.cat([row, row.new_zeros(halo, row.shape[1]), *kept])
        result = own(layer, table.index_select(0, extended)[None].mT, *args, **named)
        result = result[0].T.index_select(0, outputs)[None].mT
        return self._leave(layer, result, [table.index_select(0, index) for index in exits])

    def scan(self, own: Callable[..., Any], form: _Signature, *args: Any, **named: Any) -> Any:
        """Scan tensors of (1, positions, ...). Each run starts from the state that it follows."""
        self._num_scans += 1
        # Its mixer has just convolved, also when checkpointing runs the layers in another order.
        site = self._convolved[-1], "scan"
        arguments: dict[Any, Any] = dict([*enumerate(args), *named.items()])
        states = {-1 - at: self._cache.state(site, at) for at, *_ in self._paths if at}
        calls, places = self._calls
        outputs = []
        for runs, index in calls:
            call = {**arguments, form.returns_state: runs[0].level is not None}
            for key in form.per_position:
                call[key] = arguments[key][0].index_select(0, index).unflatten(0, (len(runs), -1))
            before = [states.get(run.origin) for run in runs]
            if (like := next((state for state in before if state is not None), None)) is not None:
                filled = [torch.zeros_like(like) if state is None else state for state in before]
                call[form.initial_state] = torch.stack(filled)
            positional = [call.pop(at) for at in range(len(args))]
            result = own(*positional, **call)
            output, after = result if isinstance(result, tuple) else (result, None)
            if runs[0].level is not None:
                states.update(zip((int(run.positions[-1]) for run in runs), after, strict=True))
            outputs.append(output.flatten(0, 1))
        output = torch.cat(outputs).index_select(0, places)[None]
        output = self._leave(site, output, [states[at - self._tree.past - 1] for at in self._exits])
        return (output, None) if form.always_returns_a_pair else output

    def _leave(self, site: Any, output: Tensor, states: Sequence[Tensor]) -> Tensor:
        """Keep the state at each exit. In the second pass, give it the gradient of its readers."""
        for depth, state in zip(self._exits, states, strict=True):
            if self._is_second_pass:
                output = self._cache.reconnect(site, depth, state, output)
            else:
                self._cache.keep_state(site, depth, state)
        return output

    def _find_halos(self, halo: int) -> tuple[list[int], Tensor, Tensor, list[Tensor]]:
        """Index a table of the row's inputs, ``halo`` zeros, and as many for each kept depth.

        Return those depths, each branch behind its last inputs, where the row's own positions are
        among these, and the last inputs at each exit.
        """
        depths = sorted({depth for depth, *_ in self._paths} - {0})
        first = {depth: self._tree.size + halo * at for at, depth in enumerate([0, *depths])}
        pieces = [
            np.concatenate([first[depth] + np.arange(halo), path, own])[len(path) :]
            for depth, path, own in self._paths
        ]
        is_own = np.concatenate([np.arange(len(piece)) >= halo for piece in pieces])
        exits = [pieces[0][depth - self._tree.past :][:halo] for depth in self._exits]
        extended, outputs = np.concatenate(pieces), np.flatnonzero(is_own)
        return depths, self._index(extended), self._index(outputs), list(map(self._index, exits))

    @cached_property
    def _calls(self) -> tuple[list[tuple[list[_Run], Tensor]], Tensor]:
        """Each call's runs and their padded positions, and each position's place in the outputs."""
        runs = list(self._runs())
        # Padding would spoil a state, so the runs that give one share a call only if alike.
        givers = sorted((run for run in runs if run.level is not None), key=_level_and_length)
        groups = [list(group) for _, group in groupby(givers, _level_and_length)]
        longest = np.inf
        for run in sorted((run for run in runs if run.level is None), key=lambda r: -len(r[0])):
            if max(len(run.positions), SHORTEST_RUN) < _EVEN_ENOUGH * longest:
                groups.append([])
                longest = len(run.positions)
            groups[-1].append(run)
        calls, places, size = [], np.zeros(self._tree.size, dtype=np.int64), 0
        for group in groups:
            width = len(group[0].positions)
            for positions, *_ in group:
                places[positions] = size + np.arange(len(positions))
                size += width
            padded = [np.pad(run.positions, (0, width - len(run[0])), "edge") for run in group]
            calls.append((group, self._index(np.concatenate(padded))))
        return calls, self._index(places)

    def _runs(self) -> Iterator[_Run]:
        """Yield runs that end at each exit, each leaf, and each fork that is worth a state."""
        exits = {depth - self._tree.past - 1 for depth in self._exits}
        forks = {int(path[-1]) for _, path, _ in self._paths if len(path)}
        ends, levels = np.array(sorted(exits | forks), dtype=np.int64), dict[int, int]()
        for depth, path, own in self._paths:
            whole, start, origin = np.concatenate([path, own]), 0, -1 - depth
            for at in np.flatnonzero(np.isin(whole, ends)).tolist():
                end, is_long = int(whole[at]), at + 1 - start >= SHORTEST_RUN
                if at >= len(path) and (end in exits or is_long):
                    levels[end] = levels.get(origin, -1) + 1
                    yield _Run(whole[start : at + 1], origin, levels[end])
                if end in levels:
                    start, origin = at + 1, end
            if start < len(whole):
                yield _Run(whole[start:], origin, None)

    def _index(self, positions: np.ndarray) -> Tensor:
        return torch.from_numpy(positions).to(self._cache.device, non_blocking=True)


def _level_and_length(run: _Run) -> tuple[int | None, int]:
    return run.level, len(run.positions)


@cache  # A compiled model then finds the same function in every pass.
def _wrapper(name: str, own: Callable[..., Any]) -> Callable[..., Any]:
    @torch.compiler.disable
    def mix(*args: Any, **named: Any) -> Any:
        if name in _SCANS:
            return _in_use[-1].scan(own, _SCANS[name], *args, **named)
        return _in_use[-1].convolve(own, *args, **named)

    return mix


def _not_fused(*args: Any, **named: Any) -> None:
    """Stand in for Mamba's fused kernel. Given None, a mixer convolves and scans in two calls."""
