"""One model for the length of a run: its heads, and whatever rules out a faster one."""

from collections.abc import Iterator
from functools import cached_property

import torch
from torch import nn

from composer_masking.attention.kernels import KERNELS, Kernel
from composer_masking.config import SkipOptions
from composer_masking.engine.hooks import HookWatch
from composer_masking.engine.host import Host
from composer_masking.engine.parity import ParityCheck
from composer_masking.families.adapter import Adapter
from composer_masking.families.modifications import Modification
from composer_masking.families.transformer import shape_of
from composer_masking.heads import products
from composer_masking.heads.base import DenseHead, Head
from composer_masking.heads.chunked import ChunkedHead
from composer_masking.heads.sparse import MergedHead, SparseHead
from composer_masking.plan.costs import Costs, Rounding
from composer_masking.plan.flat import Flat
from composer_masking.plan.layout import Layout, Microbatch
from composer_masking.plan.trimmed import Trimmed

_IN_ONE_MICROBATCH = Trimmed(rounding=Rounding(), costs=Costs(microbatch=2**20))


class ModelRunner:
    """One model and its heads. All ranks must build it together, as that runs the start-up check.

    A frozen model has a ``role``, such as teacher, and says whether it ``is_sharded``.
    """

    def __init__(
        self,
        host: Host,
        adapter: Adapter,
        skipping: SkipOptions,
        *,
        is_trained: bool = False,
        role: str | None = None,
        is_sharded: bool = False,
    ) -> None:
        self.adapter, self.role = adapter, role
        self.is_compiled = _is_compiled(adapter.model if role else host.model)
        self.is_sharded = is_sharded if role else host.is_sharded
        self.skips = skipping.trim_padding or skipping.sparse_logits
        self.hooks = HookWatch(adapter.model, _around_the_logits(adapter))
        #: Those that have come to light since the run began, and every hook that has acted.
        self._modifications: list[Modification] = []
        self._failures: dict[str, str | None] = {}
        self._device = host.device
        if not self.skips:
            return
        adapter.rescan()
        self.hooks.watch_new_hooks()
        if host.parity_results is not None:
            self._failures = host.parity_results.setdefault((adapter.model, is_trained), {})
        if not (self._failures or adapter.has_own_loss or adapter.output_embedding is None):
            self._check_parity(ParityCheck(host, adapter, is_trained=is_trained), skipping)
        if reason := self._failures.get("kernel"):
            host.warn(
                f"skip_masked_tokens: attention uses SDPA and not PyTorch's flash kernel, because "
                f"{reason}. That costs only speed."
            )
        self.note_modifications()

    @property
    def kernel(self) -> type[Kernel] | None:
        """The attention kernel for flat rows, if the start-up check has passed it."""
        has_passed = self._failures.get("kernel", "unchecked") is None
        return KERNELS[self._device.type] if has_passed else None

    @property
    def keeps_documents_apart(self) -> bool:
        """Whether the start-up check has seen it do so, for restarting positions and no mask."""
        return self._failures.get("documents", "unchecked") is None

    @cached_property
    def sparse_head(self) -> SparseHead:
        assert self.adapter.output_embedding is not None
        return SparseHead(self.adapter.output_embedding, keep_hooks=self.is_compiled)

    @cached_property
    def merged_head(self) -> MergedHead:
        assert self.adapter.output_embedding is not None
        return MergedHead(self.adapter.output_embedding, keep_hooks=self.is_compiled)

    @cached_property
    def chunked_head(self) -> ChunkedHead:
        return ChunkedHead(self.adapter, is_sharded=self.is_sharded, keep_hooks=self.is_compiled)

    def note_modifications(self) -> bool:
        """Return whether a newly found modification rules out more than the earlier ones did."""
        before = {found.is_in_the_body for found in self._modifications}
        if False in before:
            return False
        self._modifications += [
            found
            for found in (*self.adapter.modifications, *self.hooks.modifications)
            if found.is_in_the_body not in before
        ]
        return {found.is_in_the_body for found in self._modifications} != before

    def found_at_run_time(self, stage: str) -> Iterator[str]:
        """Yield the reasons against ``trim_padding`` or ``sparse_logits`` that a run has shown."""
        for found in self._modifications:
            if stage == "trim_padding" or not found.is_in_the_body:
                yield found.reason
        yield from filter(None, [self._failures.get(stage)])

    def why_not_remove_padding(self) -> Iterator[str]:
        yield from self.adapter.why_not_remove_padding()
        yield from self._start_up_failure("remove_padding")

    def why_not_keep_keys(self) -> Iterator[str]:
        return self._start_up_failure("keep_keys")

    def why_not_chunk(self) -> Iterator[str]:
        yield from self.adapter.why_not_chunk()
        yield from self._start_up_failure("chunk_logits")

    def gains_by_chunking(self, microbatch: Microbatch) -> bool:
        # A few targets' logits take less memory than the copy of the head that chunks need.
        if microbatch.gathered_positions is None or self.is_compiled:
            return True
        vocabulary, features = max(map(shape_of, self.adapter.head_parts))
        size = 4 * (microbatch.gathered_positions + 1)
        return size > features or size * vocabulary > products.CHUNK_BYTES

    def forget_weights(self) -> None:
        if "chunked_head" in vars(self):
            self.chunked_head.forget_weights()

    def close(self) -> None:
        for name in {"sparse_head", "merged_head", "chunked_head"} & vars(self).keys():
            getattr(self, name).remove_hooks()
        self.hooks.close()

    def _check_parity(self, parity: ParityCheck, options: SkipOptions) -> None:
        adapter, failures = self.adapter, self._failures
        shifts, flat = bool(adapter.loss_shift), adapter.layout_without_padding
        trims = options.trim_padding and not any(adapter.why_not_trim(shifts=shifts))
        # A router's loss, which only training adds, rules trimming out for training alone.
        trims &= not (parity.takes_gradients and any(adapter.why_not_regroup()))
        layout: Layout | None = _IN_ONE_MICROBATCH if trims else None
        gathers = options.sparse_logits and not any(adapter.why_not_gather())
        head: Head | None = self.sparse_head if gathers else None
        failures["trim_padding"], failures["sparse_logits"] = parity.failures(
            layout, head, DenseHead()
        )
        if not gathers:
            return
        rearranges = trims and options.remove_padding and not any(adapter.why_not_remove_padding())
        chunks = options.chunk_logits and not any(adapter.why_not_chunk())
        layout = flat() if flat and rearranges else None
        head = self.chunked_head if chunks else None
        keeps = isinstance(layout, Flat) and options.keep_keys
        if isinstance(layout, Flat) and parity.has_a_kernel:
            failures["kernel"] = parity.kernel_failure()
        parity.kernel = self.kernel
        unmasked = {"position_ids": torch.zeros(())}
        if isinstance(layout, Flat) and not adapter.attends_across_documents(unmasked):
            failures["documents"] = parity.documents_failure()
        # Most models pass with everything on, which shows each stage in one go.
        of_layout = of_head = of_keeping = None
        if not keeps or parity.failure(Flat(), head or self.sparse_head, keeps_keys=True):
            of_layout, of_head = parity.failures(layout, head, self.sparse_head)
            if keeps and not of_layout:
                of_keeping = parity.failure(Flat(), self.sparse_head, keeps_keys=True)
        if layout:
            failures["remove_padding"] = of_layout
        if keeps:
            failures["keep_keys"] = of_keeping
        if head:
            failures["chunk_logits"] = of_head
        self.forget_weights()

    def _start_up_failure(self, stage: str) -> Iterator[str]:
        return filter(None, [self._failures.get(stage, "it has had no start-up check")])


def _around_the_logits(adapter: Adapter) -> list[nn.Module]:
    """Return the head's modules, and each module that holds the head."""
    model, head = adapter.model, adapter.output_embedding
    names = model.named_modules(remove_duplicate=False)
    paths = [name.split(".") for name, module in names if module is head]
    holders = {".".join(path[:depth]) for path in paths for depth in range(len(path))}
    return [*map(model.get_submodule, sorted(holders)), *(() if head is None else head.modules())]


def _is_compiled(model: torch.nn.Module) -> bool:
    return any(
        hasattr(module.forward, "_torchdynamo_orig_callable")
        or getattr(module, "_compiled_call_impl", None) is not None
        for module in model.modules()
    )
