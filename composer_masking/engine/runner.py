"""One model for the length of a run: its heads, and what rules out each stage of skipping."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import nn

from composer_masking.attention.kernels import Kernel
from composer_masking.batches import Batch
from composer_masking.config import SkipOptions, Stage
from composer_masking.distributed import is_under_fsdp
from composer_masking.engine.hooks import HookWatch
from composer_masking.engine.host import Host, StartUpResults
from composer_masking.engine.kernel_check import trusted_kernel
from composer_masking.engine.parity import ParityCheck
from composer_masking.heads import products
from composer_masking.heads.base import DenseHead, Head, HiddenStates
from composer_masking.heads.chunked import ChunkedHead
from composer_masking.heads.sparse import SparseHead
from composer_masking.models.driver import ModelDriver
from composer_masking.models.linear_parts import shape_of
from composer_masking.models.misreading import require_understood
from composer_masking.models.modifications import Modification
from composer_masking.models.probe import probe_batch
from composer_masking.models.records import BOTH_SIDES
from composer_masking.plan.columns import take_rows
from composer_masking.plan.costs import Costs, Rounding
from composer_masking.plan.deduplicated import Deduplicated
from composer_masking.plan.flat import Flat
from composer_masking.plan.layout import Layout, Microbatch, Padded
from composer_masking.plan.trimmed import Trimmed

_IN_ONE_MICROBATCH = Trimmed(rounding=Rounding(), costs=Costs(microbatch=2**20))


class _Candidates(NamedTuple):
    """The layouts and heads that nothing rules out before they are tried."""

    trimmed: Layout | None
    rearranged: Layout | None
    sparse: Head | None
    chunked: Head | None


class ModelRunner:
    """One model and its heads. All ranks must build it together, as that runs the start-up check.

    A frozen model has a ``role``, such as teacher.
    """

    def __init__(
        self,
        host: Host,
        driver: ModelDriver,
        skipping: SkipOptions,
        *,
        is_trained: bool = False,
        role: str | None = None,
    ) -> None:
        self.driver, self.role = driver, role
        if driver.facts is not None:
            require_understood(driver.facts.module.config, driver.name)
        self._host, self._skipping, self._is_trained = host, skipping, is_trained
        self.is_compiled = _is_compiled(driver.model if role else host.model)
        self.is_sharded = is_under_fsdp(driver.model) if role else host.is_sharded
        self.hooks = HookWatch(driver.model, _around_the_logits(driver))
        #: The attention kernel for flat rows, if the start-up check has passed it.
        self.kernel: type[Kernel] | None = None
        #: Whether the model has had modules or settings replaced since its start-up check.
        self.has_changed = False
        self._heads: dict[type[Head], Head] = {}
        self.hidden_states: HiddenStates | None = None
        #: The patches that have come to light so far, and the hooks that have changed a tensor.
        self._modifications: list[Modification] = []
        self._results = host.start_up_results.setdefault(driver.model, StartUpResults())
        self._failures = self._results.failures.setdefault(is_trained, {})
        self._structure = driver.structure()
        has_a_head = not driver.has_own_loss and driver.output_embedding is not None
        self._has_a_check = skipping.skips and has_a_head
        if self._skipping.skips:
            driver.rescan()
            self.hooks.watch_new_hooks()
            self._check_made_up_rows()
            self.note_modifications()

    @property
    def keeps_documents_apart(self) -> bool | None:
        """Whether restarting positions, with no mask, keep documents apart; None if not tried."""
        return self._failures["documents"] is None if "documents" in self._failures else None

    @property
    def awaits_real_rows(self) -> bool:
        return self._has_a_check and "real rows" not in self._failures

    def head(self, kind: type[Head]) -> Head:
        """Return this model's head of a kind. It is made once, and keeps its hooks if compiled."""
        if kind not in self._heads:
            self._heads[kind] = kind(
                self.driver,
                self.is_sharded,
                keep_hooks=self.is_compiled,
                is_read_late=self._host.reads_logits_late,
            )
        return self._heads[kind]

    def rescan(self) -> None:
        """Look at the model again, which its owner may have changed since the last step."""
        self.driver.rescan()
        if (structure := self.driver.structure()) != self._structure:
            self._structure, self.has_changed = structure, True
            self._remove_heads()
            if self.driver.facts is not None:
                self.driver.facts.forget_modules()
            self.hooks.follow(_around_the_logits(self.driver))
        self.note_modifications()

    def check_again(self) -> None:
        """Repeat the start-up check, after any rank's model has changed. All ranks must call."""
        self.has_changed, self.driver.measured = False, None
        self._failures.clear()
        self._check_made_up_rows()

    def check_real_rows(self, excerpt: Batch) -> None:
        """Repeat the passed stages' checks on an excerpt of a batch, the same on all ranks."""
        parity, failures = self._parity(excerpt), self._failures
        layout, flat, head, chunked = self._candidates(parity)
        layout = None if failures["trim_padding"] else layout
        head = None if failures["sparse_logits"] else head
        if layout and head and not any(self._start_up_failure("remove_padding")):
            layout = flat or layout
        if head and not any(self._start_up_failure("chunk_logits")):
            head = chunked or head
        if (layout or head) and parity.failure(layout or Padded(), head or DenseHead()):
            failures.update({key: why for key, why in self._find_failures(parity).items() if why})
        failures["real rows"] = None
        self.forget_weights()

    def note_modifications(self) -> None:
        """Take note of the patches and hooks that rule out more than the earlier ones did."""
        known = self.modified_parts
        if False not in known:  # A change outside the body has ruled everything out.
            self._modifications += [
                modification
                for modification in (*self.driver.modifications, *self.hooks.modifications)
                if modification.is_in_the_body not in known
            ]

    @property
    def modified_parts(self) -> set[bool]:
        """``is_in_the_body`` of each modification that has been noted."""
        return {modification.is_in_the_body for modification in self._modifications}

    def obstacles(self, stage: Stage, *, shifts: bool = True) -> Iterator[str]:
        """Yield the reasons against a stage that are known before a step. This walks the model."""
        yield from self.driver.obstacles(stage, shifts=shifts)
        if stage not in ("trim_padding", "sparse_logits"):
            yield from self._start_up_failure(stage)

    def late_obstacles(self, stage: Stage) -> Iterator[str]:
        """Yield the reasons against ``trim_padding`` or ``sparse_logits`` that a run has shown."""
        for modification in self._modifications:
            if stage == "trim_padding" or not modification.is_in_the_body:
                yield modification.reason
        yield from filter(None, [self._failures.get(stage)])

    def keep_hidden_states(self) -> None:
        """From now on, let each pass read the head's inputs, as a value head needs."""
        if self.hidden_states is None and (head := self.driver.output_embedding) is not None:
            self.hidden_states = HiddenStates(head)

    def gains_by_chunking(self, microbatch: Microbatch) -> bool:
        # A few targets' logits take less memory than the copy of the head that chunks need.
        if microbatch.gathered_positions is None or self.is_compiled:
            return True
        vocabulary, features = max(map(shape_of, self.driver.head_parts))
        size = 4 * (microbatch.gathered_positions + 1)
        return size > features or size * vocabulary > products.CHUNK_BYTES

    def forget_weights(self) -> None:
        """Free the tensors that the heads have kept from the latest passes."""
        if self.hidden_states is not None:
            self.hidden_states.caught = None
        for head in self._heads.values():
            head.weight_copies.clear()

    def close(self) -> None:
        self._remove_heads()
        self.hooks.close()

    def _remove_heads(self) -> None:
        if self.hidden_states is not None:
            self.hidden_states.handle.remove()
            self.hidden_states = None
        while self._heads:
            self._heads.popitem()[1].remove_hooks()

    def _parity(self, excerpt: Batch | None = None) -> ParityCheck:
        parity = ParityCheck(self._host, self.driver, is_trained=self._is_trained, excerpt=excerpt)
        parity.kernel = self.kernel
        return parity

    def _check_made_up_rows(self) -> None:
        if not self._has_a_check:
            return
        driver, results = self.driver, self._results
        if results.has_failed_flat:
            driver.family = replace(driver.family, trimming=BOTH_SIDES)
        if not (self._failures or driver.family.is_pinned or driver.family.trimming is None):
            self._measure_the_loss()
        parity = self._parity()
        if not self._failures and isinstance(self._candidates(parity).rearranged, Deduplicated):
            results.positionwise = set(parity.positionwise())
        driver.positionwise = results.positionwise
        if driver.facts and isinstance(self._candidates(parity).rearranged, Flat):
            self.kernel = parity.kernel = trusted_kernel(self._host, driver.facts, parity.run_type)
        if self._failures:  # The model has been checked in another precision, or an earlier fit.
            return
        self._failures.update(self._find_failures(parity))
        if driver.layout_without_padding is Flat and (why := self._failures.get("remove_padding")):
            self._host.warn_of_speed(
                f"remove_padding is off outside the linear layers, because {why}"
            )
            results.has_failed_flat = True
            self._failures.clear()
            self._check_made_up_rows()
            return
        if self._failures.get("chunk_logits", "it was not tried") is None:
            self._failures["chunk_logits"] = parity.transform_failure()
        unmasked = {"position_ids": torch.zeros(())}
        if driver.loss_shift and not driver.attends_across_documents(unmasked):
            self._failures["documents"] = parity.documents_failure()
        self.forget_weights()

    def _measure_the_loss(self) -> None:
        """Find out whether the loss of a decoder that no test pins is the plain cross-entropy."""
        driver, host = self.driver, self._host
        assert driver.facts is not None
        row = take_rows(probe_batch(driver.facts.config, has_decoder=False), [0], num_rows=4)
        with suppress(Exception), host.dry_run(driver.model):  # Or it is measured on a real row.
            driver.measured = driver.measure(host.to_device(row))

    def _candidates(self, parity: ParityCheck) -> _Candidates:
        driver, options = self.driver, self._skipping
        shifts, kind = bool(driver.loss_shift), driver.layout_without_padding
        trims = options.trim_padding and not any(driver.obstacles("trim_padding", shifts=shifts))
        # A router's loss, which only training adds, rules trimming out for training alone.
        trims &= not (parity.takes_gradients and any(driver.needs_of_stock_microbatches()))
        gathers = options.sparse_logits and not any(driver.obstacles("sparse_logits"))
        rearranges = trims and gathers and options.remove_padding
        rearranges &= not any(driver.obstacles("remove_padding"))
        chunks = gathers and options.chunk_logits and not any(driver.obstacles("chunk_logits"))
        return _Candidates(
            trimmed=_IN_ONE_MICROBATCH if trims else None,
            rearranged=kind() if kind and rearranges and parity.can_rearrange else None,
            sparse=self.head(SparseHead) if gathers else None,
            chunked=self.head(ChunkedHead) if chunks else None,
        )

    def _find_failures(self, parity: ParityCheck) -> dict[str, str | None]:
        """Return, for each stage that was tried, why it has failed, or None if it has passed."""
        trimmed, layout, sparse, chunked = self._candidates(parity)
        of_trimming, of_gathering = parity.failures(trimmed, sparse, DenseHead())
        failures = {"trim_padding": of_trimming, "sparse_logits": of_gathering}
        if sparse is None:
            return failures
        keeps = isinstance(layout, Flat) and self._skipping.keep_keys
        # Most models pass with everything on, which shows each stage in one go.
        of_layout = of_head = of_keeping = None
        if not keeps or parity.failure(Flat(), chunked or sparse, keeps_keys=True):
            of_layout, of_head = parity.failures(layout, chunked, sparse)
            if keeps and not of_layout:
                of_keeping = parity.failure(Flat(), sparse, keeps_keys=True)
        if layout:
            failures["remove_padding"] = of_layout
        if keeps:
            failures["keep_keys"] = of_keeping
        if chunked:
            failures["chunk_logits"] = of_head
        return failures

    def _start_up_failure(self, stage: str) -> Iterator[str]:
        return filter(None, [self._failures.get(stage, "it has had no start-up check")])


def _around_the_logits(driver: ModelDriver) -> list[nn.Module]:
    """Return the head's modules, and each module that holds the head."""
    model, head = driver.model, driver.output_embedding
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
