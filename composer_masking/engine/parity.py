"""The start-up check: a faster way to run a model must match the model's own on a few rows.

For a model that is trained, it compares gradients in training mode. For one that is only consulted
or evaluated, it compares logits. All ranks run the same passes, on the run's device and precision.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from composer_masking.attention.cache import KeyCache
from composer_masking.attention.kernels import KERNELS, Kernel
from composer_masking.attention.sdpa import Rule, Sdpa
from composer_masking.attention.tree import Paths
from composer_masking.config import IGNORE_INDEX, WeightingOptions
from composer_masking.distributed import local_part
from composer_masking.engine.host import Host
from composer_masking.engine.model_pass import ModelPass
from composer_masking.errors import describe_error
from composer_masking.families.adapter import Adapter
from composer_masking.families.switches import in_mode, without_dropout
from composer_masking.heads.base import ChunkedPredictions, DenseHead, Head, LossSpec, find_logits
from composer_masking.masks import MaskRule
from composer_masking.patching import patched
from composer_masking.plan.costs import Budget
from composer_masking.plan.examples import read_examples
from composer_masking.plan.layout import Layout, Microbatch, Padded, PrefixTree
from composer_masking.plan.plan import Plan, make_plan
from composer_masking.reductions import rounding_tolerance

# A long prefix in common, a short one, and none. The last two rows together are as long as one.
_ROWS = [
    [11, 5, 17, 8, 14, 6, 19, 9, 22, 13, 24, 4],
    [11, 5, 17, 8, 14, 6, 21, 7, 12, 25],
    [11, 13, 4, 18, 10, 23, 26],
    [16, 20, 15, 3, 27],
]
# Every row is padded.
_WIDTH = 16
# Rows past a real window would take thousands of tokens, so the window is narrowed to this.
_WINDOW = 4
_WHOLE_BUDGET = Budget(len(_ROWS))
# Microbatches of this size keep a prefix longer than that window, and share one in a row too.
_SMALL_BUDGET = Budget(positions=9)
# For the kernel: branches below kept keys, below each other, and on their own.
_TREE = PrefixTree(((150, 70), (180, 9), (20, 140), (0, 33)), past=160)
# It keeps a float16 gradient in range, as a scaler would.
_LOSS_SCALE = 32.0
# A gradient is folded into this many sums. It is a prime, so no layer's width lines up with it.
_FOLD = 1021


class ParityCheck:
    """Runs four short rows the model's own way, and then with each layout and head to compare."""

    def __init__(self, host: Host, adapter: Adapter, *, is_trained: bool) -> None:
        assert adapter.transformer is not None
        self._host, self._adapter = host, adapter
        tokens = torch.tensor([row + [0] * (_WIDTH - len(row)) for row in _ROWS])
        real = tokens != 0
        tokens %= getattr(adapter.transformer.config, "vocab_size", int(tokens.max()) + 1)
        batch = {
            "input_ids": tokens,
            "attention_mask": real.long(),
            "sequence_id": real.long() - 1,
            "labels": tokens.masked_fill(~real, IGNORE_INDEX),
            "row": torch.arange(len(tokens)),
        }
        if adapter.has_decoder:
            batch["decoder_input_ids"] = tokens
        rule = MaskRule(
            shift_labels=bool(adapter.loss_shift), is_encoder_decoder=adapter.has_decoder
        )
        self._source = read_examples(batch, rule, WeightingOptions())
        # Such a hook may step an optimizer.
        acts_on_gradients = any(p._post_accumulate_grad_hooks for p in adapter.model.parameters())
        self.takes_gradients = (
            is_trained and adapter.loss_shift is not None and not acts_on_gradients
        )
        #: What flat rows attend with.
        self.kernel: type[Kernel] | None = None
        self._own: Tensor | None = None
        #: The types that logits have come in. FSDP2 may compute in a narrower one than it stores.
        self._logit_types: set[torch.dtype] = set()

    def failures(
        self, layout: Layout | None, head: Head | None, fallback_head: Head
    ) -> tuple[str | None, str | None]:
        """Return why each of the two fails, if it does. They are tried together first."""
        if layout and head and self.failure(layout, head) is None:
            return None, None
        return (
            self.failure(layout, fallback_head) if layout else None,
            self.failure(Padded(), head) if head else None,
        )

    def failure(self, layout: Layout, head: Head, *, keeps_keys: bool = False) -> str | None:
        """Return why this layout and head cannot be trusted together, if they fail on any rank."""

        def results() -> tuple[Tensor, Tensor]:
            if self._own is None:
                self._own = self._run(Padded(), DenseHead(), _WHOLE_BUDGET)
            budget = _SMALL_BUDGET if keeps_keys else _WHOLE_BUDGET
            return self._run(layout, head, budget), self._own

        return self._compare(results, "gradient was" if self.takes_gradients else "logits were")

    def documents_failure(self) -> str | None:
        """Return why a document that follows another in a row may not run as if it were alone."""
        tokens, length = self._source.batch["input_ids"][:1, : len(_ROWS[0])], len(_ROWS[0]) // 2
        positions, model = torch.arange(length).repeat(1, 2), self._adapter.model

        def second_half(start: int) -> Tensor:
            row = {"input_ids": tokens[:, start:], "position_ids": positions[:, start:]}
            with self._host.dry_run(model), in_mode(model, training=False):
                outputs = self._adapter.forward_without_loss(self._host.to_device(row))
            logits = find_logits(outputs)[0, -length:].float()
            return logits - logits.mean(1, keepdim=True)

        return self._compare(lambda: (second_half(0), second_half(length)), "logits were")

    def _compare(self, results: Callable[[], tuple[Tensor, Tensor]], what: str) -> str | None:
        reason, gap, size = None, 0.0, 0.0
        try:
            found, own = results()
            gap, size = float((found - own).norm()), float(own.norm())
        except Exception as raised:
            reason = f"on a tiny input it failed with: {describe_error(raised)}"
        ranks = self._host.ranks.gather([reason is not None, gap, size])
        if any(has_failed for has_failed, _, _ in ranks):
            return reason or "on a tiny input it failed on another rank"
        # Under FSDP, one rank's part of the gradient may be next to nothing.
        gap, size = torch.tensor(ranks)[:, 1:].amax(0).tolist()
        if (error := gap / max(size, 1e-30)) <= rounding_tolerance(
            self._types(), self._host.device
        ):
            return None
        return f"on a tiny input its {what} {error:.1%} off the model's own"

    @property
    def has_a_kernel(self) -> bool:
        """Whether PyTorch has an attention kernel for this device, precision and head size."""
        kernel, (dtype, *_, size) = KERNELS.get(self._host.device.type), self._attention_form()
        return kernel is not None and kernel.takes(dtype, size, None)

    def kernel_failure(self) -> str | None:
        """Return why that kernel cannot be trusted, from random tensors shaped like the model's."""
        try:
            error = kernel_error(self._host.device, *self._attention_form())
        except Exception as raised:
            return f"on a tiny input it failed with: {describe_error(raised)}"
        if error <= rounding_tolerance(self._types(), self._host.device):
            return None
        return f"on a tiny input it was {error:.1%} off"

    def _attention_form(self) -> tuple[torch.dtype, int, int, int]:
        assert self._adapter.transformer is not None
        config = self._adapter.transformer.layer_config
        heads = config.num_attention_heads
        return (
            max(self._types(), key=lambda dtype: torch.finfo(dtype).eps),
            heads,
            getattr(config, "num_key_value_heads", None) or heads,
            getattr(config, "head_dim", None) or config.hidden_size // heads,
        )

    def _run(self, layout: Layout, head: Head, budget: Budget) -> Tensor:
        host, model = self._host, self._adapter.model
        gathers = None if isinstance(head, DenseHead) else _WIDTH
        plan = make_plan([self._source], layout, budget, gather_multiple=gathers)
        cache = KeyCache(plan.outlines, host.device)

        def start(microbatch: Microbatch) -> tuple[ModelPass, Any]:
            run = ModelPass(self._adapter, head, microbatch, cache, self.kernel)
            return run, host.to_device(microbatch.batch)

        with host.dry_run(model), _repeatable(model, is_training=self.takes_gradients):
            if self.takes_gradients:
                return self._gradient(plan, start)
            order = plan.in_forward_order
            passes = map(start, order)
            logits = torch.cat([run.scored_logits(batch)(slice(None)) for run, batch in passes])
        self._logit_types.add(logits.dtype)
        rows = torch.cat([each.batch["row"][each.targets.rows] for each in order])
        logits = logits.float()[rows.argsort(stable=True)]
        # A softmax sees only how a position's logits differ from each other.
        return logits - logits.mean(1, keepdim=True)

    def _gradient(self, plan: Plan, start: Callable[[Microbatch], tuple[ModelPass, Any]]) -> Tensor:
        """Return the folded gradient of the mean loss."""
        model = self._adapter.model
        model.zero_grad(set_to_none=True)
        try:
            for before, microbatch in zip(plan.key_passes, plan.cut, strict=True):
                for run, batch in map(start, before):
                    run.compute_keys(batch)
                torch.clear_autocast_cache()  # What was cast without gradients has no graph.
                share = len(microbatch.targets) / plan.global_counts.targets
                self._add_gradient(*start(microbatch), _LOSS_SCALE * share)
            trained = (parameter for parameter in model.parameters() if parameter.requires_grad)
            return torch.cat([_folded(parameter.grad, self._host.device) for parameter in trained])
        finally:
            model.zero_grad(set_to_none=True)

    @torch.enable_grad()
    def _add_gradient(self, run: ModelPass, batch: Any, scale: float) -> None:
        """Run backward on the model's own loss, or on a chunked head's stand-in."""
        adapter, batch = self._adapter, run.head.with_labels(batch, run.microbatch)
        with run.forward():
            outputs = adapter.forward(run.inputs(batch))
            found = run.read(outputs, LossSpec(gradient_scale=scale))
        if isinstance(found, ChunkedPredictions):
            router_loss = adapter.router_loss(outputs)
            loss = found.means[0] + (0 if router_loss is None else router_loss)
        else:
            self._logit_types.add(found.logits.dtype)
            loss = adapter.loss(outputs, batch)
        with run.backward(), torch.autocast(run.device.type, enabled=False):
            (scale * (loss["total"] if isinstance(loss, Mapping) else loss)).backward()

    def _types(self) -> list[torch.dtype]:
        """Return the floating-point types that the model may compute in."""
        types = {parameter.dtype for parameter in self._adapter.model.parameters()}
        types |= self._logit_types
        for module in self._adapter.model.modules():
            types.add(
                getattr(vars(module).get("mixed_precision"), "param_dtype", None) or torch.float32
            )
        types.add(self._host.autocast_dtype or torch.float32)
        return [dtype for dtype in types if dtype.is_floating_point]


@torch.inference_mode(False)
@torch.enable_grad()
def kernel_error(
    device: torch.device, dtype: torch.dtype, heads: int, key_heads: int, size: int
) -> float:
    """Return the largest relative gap between the device's kernel and SDPA in float32."""
    generator, total = torch.Generator().manual_seed(0), _TREE.past + _TREE.size
    shapes = [(_TREE.size, heads, size)] * 2 + [(total, key_heads, size)] * 2
    upstream, *inputs = (
        torch.randn(shape, generator=generator).to(device, dtype).float() for shape in shapes
    )

    def results(attend: Callable[..., Tensor], dtype: torch.dtype) -> list[Tensor]:
        leaves = [tensor.to(dtype, copy=True).requires_grad_() for tensor in inputs]
        output = attend(*leaves).float()
        return [output.detach(), *torch.autograd.grad(output, leaves, upstream)]

    kernel, paths, errors = KERNELS[device.type], Paths(_TREE, device), []
    for rule in (Rule(size**-0.5, window=window) for window in (None, _WINDOW)):
        if kernel.takes(dtype, size, rule.window):
            with torch.autocast(device.type, enabled=False):
                found = results(partial(paths.with_kernel, kernel(rule.scale, rule.window)), dtype)
                sdpa = partial(paths.with_copies, partial(Sdpa(), rule), rule.window)
                right = results(sdpa, torch.float32)
            errors += [(a - b).norm() / b.norm() for a, b in zip(found, right, strict=True)]
    return float(torch.stack(errors).max())


@contextmanager
def _repeatable(model: nn.Module, *, is_training: bool) -> Iterator[None]:
    """Hold a model in a mode, without dropout, and with sliding windows narrower than the rows."""
    with ExitStack() as stack:
        stack.enter_context(without_dropout(model))
        stack.enter_context(in_mode(model, training=is_training))
        for module in model.modules():
            for owner in (module, getattr(module, "config", None)):
                window = getattr(owner, "__dict__", {}).get("sliding_window")
                if type(window) is int and window > _WINDOW:
                    stack.enter_context(patched(owner, sliding_window=_WINDOW))
        yield


def _folded(gradient: Tensor | None, device: torch.device) -> Tensor:
    # A second copy of a whole gradient might not fit. Its sums show a difference as well.
    if gradient is None:
        return torch.zeros(_FOLD, device=device)
    values = local_part(gradient).flatten()
    whole, rest = values.tensor_split([len(values) - len(values) % _FOLD])
    sums = whole.view(-1, _FOLD).sum(0, dtype=torch.float32) + F.pad(rest, (0, _FOLD - len(rest)))
    return sums.to(device)
