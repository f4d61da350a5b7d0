"""One model, with the heads that can run it and what its proofs have shown."""

from collections.abc import Iterator
from functools import cached_property

import torch
from composer import State
from torch import nn

from composer_masking.adapters.base import Adapter
from composer_masking.adapters.output_layer import shape_of
from composer_masking.adapters.pinned import full_name
from composer_masking.heads import products
from composer_masking.heads.chunked import ChunkedHead
from composer_masking.heads.sparse import SparseHead
from composer_masking.loss.frozen import FrozenModel
from composer_masking.plan.microbatch import Microbatch
from composer_masking.trainer.options import StepOptions
from composer_masking.trainer.proof import Proof

_HOOKS_THAT_READ_NOTHING = ("composer_masking.", "torch.distributed.", "composer.distributed.")


class Rig:
    """All ranks must build it together. ``frozen`` is given for a teacher or a reference."""

    def __init__(
        self,
        state: State,
        adapter: Adapter,
        options: StepOptions,
        frozen: FrozenModel | None = None,
    ) -> None:
        self.adapter, self.role = adapter, frozen and frozen.role
        self.is_compiled = _is_compiled(adapter.model if frozen else state.model)
        self._is_sharded = frozen.is_sharded if frozen else state.fsdp_enabled
        self._failures: dict[str, str | None] = {}
        if not options.sparse_logits or any(adapter.gathering_obstacles()):
            return
        proof, layout = Proof(state, adapter), adapter.layout_without_padding
        may_rearrange = not any(
            [*adapter.trimming_obstacles(shifts=True), *adapter.rearranging_obstacles()]
        )
        if options.trim_padding and options.remove_padding and layout and may_rearrange:
            self._failures["layout"] = proof.failure_of_layout(layout())
        if options.chunk_logits and not any(adapter.chunking_obstacles()):
            self._failures["head"] = proof.failure_of_head(self.chunked_head)
            self.forget_weights()

    @cached_property
    def sparse_head(self) -> SparseHead:
        assert self.adapter.output_embedding is not None
        return SparseHead(self.adapter.output_embedding, keep_hooks=self.is_compiled)

    @cached_property
    def chunked_head(self) -> ChunkedHead:
        return ChunkedHead(self.adapter, is_sharded=self._is_sharded, keep_hooks=self.is_compiled)

    def rearranging_obstacles(self) -> Iterator[str]:
        yield from self.adapter.rearranging_obstacles()
        yield from filter(None, [self._failures.get("layout", "it has not been proved")])

    def chunking_obstacles(self) -> Iterator[str]:
        yield from self.adapter.chunking_obstacles()
        yield from filter(None, [self._failures.get("head", "it has not been proved")])

    def hooks_on_the_logits(self) -> Iterator[str]:
        """These would see the chunked head's made-up logit. A callback may add one at any step."""
        for module in self._modules_with_logits:
            for hook in (*module._forward_hooks.values(), *module._backward_hooks.values()):
                name = full_name(getattr(hook, "func", getattr(hook, "hook", hook)))
                if not name.startswith(_HOOKS_THAT_READ_NOTHING):
                    yield f"{type(module).__name__} has a hook, which may read its logits"

    def gains_by_chunking(self, microbatch: Microbatch) -> bool:
        """A few targets' logits take less memory than the copy of the head that chunks need."""
        if microbatch.gathered_positions is None or self.is_compiled:
            return True
        vocabulary, features = max(map(shape_of, self._head_parts))
        size = 4 * (microbatch.gathered_positions + 1)
        return size > features or size * vocabulary > products.CHUNK_BYTES

    def forget_weights(self) -> None:
        if "chunked_head" in vars(self):
            self.chunked_head.forget_weights()

    def close(self) -> None:
        for name in {"sparse_head", "chunked_head"} & vars(self).keys():
            getattr(self, name).remove_hooks()

    @cached_property
    def _head_parts(self) -> list[nn.Module]:
        return list(self.adapter.head_parts)

    @cached_property
    def _modules_with_logits(self) -> list[nn.Module]:
        """The head's layers, and each module that holds one."""
        model: nn.Module = self.adapter.model
        names = model.named_modules(remove_duplicate=False)
        paths = [name.split(".") for name, each in names if each in self._head_parts]
        around = {".".join(path[:depth]) for path in paths for depth in range(len(path) + 1)}
        return [model.get_submodule(name) for name in sorted(around)]


def _is_compiled(model: torch.nn.Module) -> bool:
    return any(
        hasattr(module.forward, "_torchdynamo_orig_callable")
        or getattr(module, "_compiled_call_impl", None) is not None
        for module in model.modules()
    )
