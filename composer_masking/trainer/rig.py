"""One model, with the heads that can run it, and all that is known to stand in their way."""

from collections.abc import Iterator
from functools import cached_property

import torch
from composer import State
from torch import nn

from composer_masking.adapters.base import Adapter
from composer_masking.adapters.modifications import Modification
from composer_masking.adapters.output_layer import shape_of
from composer_masking.heads import products
from composer_masking.heads.base import Head
from composer_masking.heads.chunked import ChunkedHead
from composer_masking.heads.dense import DenseHead
from composer_masking.heads.sparse import SparseHead
from composer_masking.loss.frozen import FrozenModel
from composer_masking.plan.costs import Costs
from composer_masking.plan.layouts.base import Layout
from composer_masking.plan.layouts.trimmed import Trimmed
from composer_masking.plan.microbatch import Microbatch
from composer_masking.plan.shapes import Rounding
from composer_masking.trainer.hooks import HookWatch
from composer_masking.trainer.link import TrainerLink
from composer_masking.trainer.options import StepOptions
from composer_masking.trainer.proof import Proof

_IN_ONE_MICROBATCH = Trimmed(rounding=Rounding(), costs=Costs(microbatch=2**20))


class Rig:
    """All ranks must build it together. ``frozen`` is given for a teacher or a reference."""

    def __init__(
        self,
        state: State,
        adapter: Adapter,
        options: StepOptions,
        frozen: FrozenModel | None = None,
        *,
        is_trained: bool = False,
    ) -> None:
        self.adapter, self.role = adapter, frozen and frozen.role
        self.is_compiled = _is_compiled(adapter.model if frozen else state.model)
        self._is_sharded = frozen.is_sharded if frozen else state.fsdp_enabled
        self.skips = options.trim_padding or options.sparse_logits
        self.hooks = HookWatch(adapter.model, _around_the_logits(adapter))
        #: Those that have come to light since the run began, and every hook that has acted.
        self._modifications: list[Modification] = []
        self._failures: dict[str, str | None] = {}
        if self.skips:
            self.hooks.watch_new_hooks()
            if not adapter.has_own_loss and adapter.output_embedding is not None:
                self._prove_once(state, options, is_trained)
            self.look_for_modifications()

    @cached_property
    def sparse_head(self) -> SparseHead:
        assert self.adapter.output_embedding is not None
        return SparseHead(self.adapter.output_embedding, keep_hooks=self.is_compiled)

    @cached_property
    def chunked_head(self) -> ChunkedHead:
        return ChunkedHead(self.adapter, is_sharded=self._is_sharded, keep_hooks=self.is_compiled)

    def look_for_modifications(self) -> bool:
        """Returns whether one was found that rules out more than the earlier ones."""
        before = {each.is_in_the_body for each in self._modifications}
        if False in before:
            return False
        self._modifications += [
            each
            for each in (*self.adapter.modifications(), *self.hooks.modifications)
            if each.is_in_the_body not in before
        ]
        return {each.is_in_the_body for each in self._modifications} != before

    def late_obstacles(self, stage: str) -> Iterator[str]:
        """For ``trim_padding`` or ``sparse_logits``, those that only running the model shows."""
        for each in self._modifications:
            if stage == "trim_padding" or not each.is_in_the_body:
                yield each.reason
        yield from filter(None, [self._failures.get(stage)])

    def rearranging_obstacles(self) -> Iterator[str]:
        yield from self.adapter.rearranging_obstacles()
        yield from filter(None, [self._failures.get("remove_padding", "it has not been proved")])

    def chunking_obstacles(self) -> Iterator[str]:
        yield from self.adapter.chunking_obstacles()
        yield from filter(None, [self._failures.get("chunk_logits", "it has not been proved")])

    def gains_by_chunking(self, microbatch: Microbatch) -> bool:
        """A few targets' logits take less memory than the copy of the head that chunks need."""
        if microbatch.gathered_positions is None or self.is_compiled:
            return True
        vocabulary, features = max(map(shape_of, self.adapter.head_parts))
        size = 4 * (microbatch.gathered_positions + 1)
        return size > features or size * vocabulary > products.CHUNK_BYTES

    def forget_weights(self) -> None:
        if "chunked_head" in vars(self):
            self.chunked_head.forget_weights()

    def close(self) -> None:
        for name in {"sparse_head", "chunked_head"} & vars(self).keys():
            getattr(self, name).remove_hooks()
        self.hooks.close()

    def _prove_once(self, state: State, options: StepOptions, is_trained: bool) -> None:
        kept, key = TrainerLink.of(state).proofs, (self.adapter.model, is_trained)
        if kept is not None:
            self._failures = kept.setdefault(key, {})
        if not self._failures:
            self._prove(Proof(state, self.adapter, is_trained=is_trained), options)

    def _prove(self, proof: Proof, options: StepOptions) -> None:
        adapter, failures = self.adapter, self._failures
        shifts, flat = bool(adapter.wrapped_shift), adapter.layout_without_padding
        trims = options.trim_padding and not any(adapter.trimming_obstacles(shifts=shifts))
        # A router's loss, which only training adds, rules trimming out for training alone.
        trims &= not (proof.takes_gradients and any(adapter.recutting_obstacles()))
        layout: Layout | None = _IN_ONE_MICROBATCH if trims else None
        gathers = options.sparse_logits and not any(adapter.gathering_obstacles())
        head: Head | None = self.sparse_head if gathers else None
        failures["trim_padding"], failures["sparse_logits"] = proof.failures(
            layout, head, DenseHead()
        )
        if not gathers:
            return
        rearranges = trims and options.remove_padding and not any(adapter.rearranging_obstacles())
        chunks = options.chunk_logits and not any(adapter.chunking_obstacles())
        layout = flat() if flat and rearranges else None
        head = self.chunked_head if chunks else None
        of_layout, of_head = proof.failures(layout, head, self.sparse_head)
        if layout:
            failures["remove_padding"] = of_layout
        if head:
            failures["chunk_logits"] = of_head
        self.forget_weights()


def _around_the_logits(adapter: Adapter) -> list[nn.Module]:
    """The head's modules, and each module that holds the head."""
    model, head = adapter.model, adapter.output_embedding
    names = model.named_modules(remove_duplicate=False)
    paths = [name.split(".") for name, each in names if each is head]
    holders = {".".join(path[:depth]) for path in paths for depth in range(len(path))}
    return [*map(model.get_submodule, sorted(holders)), *(() if head is None else head.modules())]


def _is_compiled(model: torch.nn.Module) -> bool:
    return any(
        hasattr(module.forward, "_torchdynamo_orig_callable")
        or getattr(module, "_compiled_call_impl", None) is not None
        for module in model.modules()
    )
