"""The start-up check: a faster way to run a model must match the model's own on a few rows.

For a model that is trained, it compares gradients in training mode. For one that is only consulted
or evaluated, it compares logits. All ranks run the same passes, on the run's device and precision.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from composer_masking.config import IGNORE_INDEX, WeightingOptions
from composer_masking.distributed import local_part
from composer_masking.engine.host import Host
from composer_masking.engine.model_pass import ModelPass
from composer_masking.errors import describe_error
from composer_masking.families.adapter import Adapter
from composer_masking.families.switches import in_mode, without_dropout
from composer_masking.heads.base import ChunkedPredictions, DenseHead, Head, LossSpec
from composer_masking.masks import MaskRule
from composer_masking.patching import patched
from composer_masking.plan.costs import Budget
from composer_masking.plan.examples import read_examples
from composer_masking.plan.layout import Layout, Padded
from composer_masking.plan.plan import make_plan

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
# Two right ways differ by rounding alone: about this many steps of the narrowest type, or less.
_ROUNDING_STEPS = 8
_FLOAT32_TOLERANCE = 1e-3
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

    def failure(self, layout: Layout, head: Head) -> str | None:
        """Return why this layout and head cannot be trusted together, if they fail on any rank."""
        reason, gap, size = None, 0.0, 0.0
        try:
            if self._own is None:
                self._own = self._run(Padded(), DenseHead())
            gap, size = float((self._run(layout, head) - self._own).norm()), float(self._own.norm())
        except Exception as raised:
            reason = f"on a tiny input it failed with: {describe_error(raised)}"
        ranks = self._host.ranks.gather([reason is not None, gap, size])
        if any(has_failed for has_failed, _, _ in ranks):
            return reason or "on a tiny input it failed on another rank"
        # Under FSDP, one rank's part of the gradient may be next to nothing.
        gap, size = torch.tensor(ranks)[:, 1:].amax(0).tolist()
        if (error := gap / max(size, 1e-30)) <= self._tolerance():
            return None
        what = "gradient was" if self.takes_gradients else "logits were"
        return f"on a tiny input its {what} {error:.1%} off the model's own"

    def _run(self, layout: Layout, head: Head) -> Tensor:
        host, model = self._host, self._adapter.model
        gathers = None if isinstance(head, DenseHead) else _WIDTH
        (microbatch,) = make_plan(
            [self._source], layout, Budget(len(_ROWS)), gather_multiple=gathers
        ).cut
        batch = host.to_device(microbatch.batch)
        run = ModelPass(self._adapter, head, microbatch, host.device)
        with host.dry_run(model), _repeatable(model, is_training=self.takes_gradients):
            if self.takes_gradients:
                return self._gradient(run, head.with_labels(batch, microbatch))
            logits = run.scored_logits(batch)(slice(None))
        self._logit_types.add(logits.dtype)
        logits = logits.float()
        logits = logits[microbatch.batch["row"][microbatch.targets.rows].argsort(stable=True)]
        # A softmax sees only how a position's logits differ from each other.
        return logits - logits.mean(1, keepdim=True)

    @torch.enable_grad()
    def _gradient(self, run: ModelPass, batch: Any) -> Tensor:
        """Return the folded gradient of the model's own loss, or of a chunked head's stand-in."""
        adapter, model = self._adapter, self._adapter.model
        model.zero_grad(set_to_none=True)
        try:
            with run.forward():
                outputs = adapter.forward(run.inputs(batch))
                found = run.read(outputs, LossSpec(gradient_scale=_LOSS_SCALE))
            if isinstance(found, ChunkedPredictions):
                router_loss = adapter.router_loss(outputs)
                loss = found.means[0] + (0 if router_loss is None else router_loss)
            else:
                self._logit_types.add(found.logits.dtype)
                loss = adapter.loss(outputs, batch)
            with run.backward(), torch.autocast(run.device.type, enabled=False):
                (_LOSS_SCALE * (loss["total"] if isinstance(loss, Mapping) else loss)).backward()
            trained = (parameter for parameter in model.parameters() if parameter.requires_grad)
            return torch.cat([_folded(parameter.grad, run.device) for parameter in trained])
        finally:
            model.zero_grad(set_to_none=True)

    def _tolerance(self) -> float:
        types = {parameter.dtype for parameter in self._adapter.model.parameters()}
        types |= self._logit_types
        for module in self._adapter.model.modules():
            types.add(
                getattr(vars(module).get("mixed_precision"), "param_dtype", None) or torch.float32
            )
        types.add(self._host.autocast_dtype or torch.float32)
        if self._host.device.type == "cuda" and torch.backends.cuda.matmul.allow_tf32:
            types.add(torch.float16)  # TF32 has its digits.
        step = max(torch.finfo(dtype).eps for dtype in types if dtype.is_floating_point)
        return max(_FLOAT32_TOLERANCE, _ROUNDING_STEPS * step)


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
