"""The start-up check: a faster way to run a model must match the model's own on a few rows.

For a model that is trained, it compares gradients in training mode. For one that is only consulted
or evaluated, it compares logits. All ranks run the same passes, on the run's device and precision.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from composer import State
from composer.core import Precision
from torch import Tensor, nn

from composer_masking.adapters.base import Adapter
from composer_masking.adapters.dropout import without_dropout
from composer_masking.errors import describe_error
from composer_masking.heads.base import Head, LossRecipe
from composer_masking.heads.dense import DenseHead
from composer_masking.heads.model_pass import ModelPass
from composer_masking.loss.graph import local_part
from composer_masking.masks import IGNORE_INDEX
from composer_masking.patching import patched
from composer_masking.plan.examples import read_examples
from composer_masking.plan.layouts.base import Layout
from composer_masking.plan.layouts.padded import Padded
from composer_masking.plan.plan import make_plan
from composer_masking.plan.weighting import Weighting
from composer_masking.trainer.apart import leaving_no_trace
from composer_masking.trainer.ranks import gather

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


class Proof:
    def __init__(self, state: State, adapter: Adapter, *, is_trained: bool) -> None:
        assert adapter.transformer is not None
        self._state, self._adapter = state, adapter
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
        rule = Weighting().rule(shifts=bool(adapter.wrapped_shift), has_decoder=adapter.has_decoder)
        self._source = read_examples(batch, rule, Weighting())
        # Such a hook may step an optimizer.
        acts_on_gradients = any(p._post_accumulate_grad_hooks for p in adapter.model.parameters())
        self.takes_gradients = (
            is_trained and adapter.wrapped_shift is not None and not acts_on_gradients
        )
        self._own: Tensor | None = None

    def failures(
        self, layout: Layout | None, head: Head | None, plainer_head: Head
    ) -> tuple[str | None, str | None]:
        """Why each cannot be trusted. They are tried apart only if they fail together."""
        if layout and head and self.failure(layout, head) is None:
            return None, None
        return (
            self.failure(layout, plainer_head) if layout else None,
            self.failure(Padded(), head) if head else None,
        )

    def failure(self, layout: Layout, head: Head) -> str | None:
        """Why the two cannot be trusted together, if they failed on any rank."""
        reason, gap, size = None, 0.0, 0.0
        try:
            if self._own is None:
                self._own = self._run(Padded(), DenseHead())
            gap, size = float((self._run(layout, head) - self._own).norm()), float(self._own.norm())
        except Exception as raised:
            reason = f"on a tiny input it failed with: {describe_error(raised)}"
        ranks = gather(self._state, [reason is not None, gap, size])
        if any(has_failed for has_failed, _, _ in ranks):
            return reason or "on a tiny input it failed on another rank"
        # Under FSDP, one rank's part of the gradient may be next to nothing.
        gap, size = torch.tensor(ranks)[:, 1:].amax(0).tolist()
        if (error := gap / max(size, 1e-30)) <= self._tolerance():
            return None
        what = "gradient was" if self.takes_gradients else "logits were"
        return f"on a tiny input its {what} {error:.1%} off the model's own"

    def _run(self, layout: Layout, head: Head) -> Tensor:
        state, model = self._state, self._adapter.model
        gathers = None if isinstance(head, DenseHead) else _WIDTH
        (microbatch,) = make_plan([self._source], layout, len(_ROWS), gather_multiple=gathers).cut
        batch: Any = state.device.batch_to_device(microbatch.batch)
        run = ModelPass(self._adapter, head, microbatch, batch["labels"].device)
        with leaving_no_trace(state, model), _repeatable(model, is_training=self.takes_gradients):
            if self.takes_gradients:
                return self._gradient(run, head.present(batch, microbatch))
            logits = run.scored_logits(batch)(slice(None)).float()
        logits = logits[microbatch.batch["row"][microbatch.targets.rows].argsort(stable=True)]
        # A softmax sees only how a position's logits differ from each other.
        return logits - logits.mean(1, keepdim=True)

    @torch.enable_grad()
    def _gradient(self, run: ModelPass, batch: Any) -> Tensor:
        """Of the model's own loss, with the calls that a training step makes."""
        model, head = self._adapter.model, run.head
        model.zero_grad(set_to_none=True)
        try:
            with run.forward():
                outputs = model(run.inputs(batch))
                outputs = head.complete(
                    outputs, run.microbatch, LossRecipe(gradient_scale=_LOSS_SCALE)
                )
            with head.taking_the_loss(outputs):
                loss = model.loss(outputs, batch)
            with run.backward(), torch.autocast(run.device.type, enabled=False):
                (_LOSS_SCALE * (loss["total"] if isinstance(loss, Mapping) else loss)).backward()
            trained = (each for each in model.parameters() if each.requires_grad)
            return torch.cat([_folded(each.grad, run.device) for each in trained])
        finally:
            model.zero_grad(set_to_none=True)

    def _tolerance(self) -> float:
        types = {each.dtype for each in self._adapter.model.parameters()}
        # FSDP may compute in a narrower type than it stores.
        for module in self._adapter.model.modules():
            types.add(
                getattr(vars(module).get("mixed_precision"), "param_dtype", None) or torch.float32
            )
        if self._state.precision in (Precision.AMP_BF16, Precision.AMP_FP8):
            types.add(torch.bfloat16)
        # TF32 has the digits of float16.
        uses_tf32 = self._state.device.name == "gpu" and torch.backends.cuda.matmul.allow_tf32
        if uses_tf32 or self._state.precision == Precision.AMP_FP16:
            types.add(torch.float16)
        step = max(torch.finfo(each).eps for each in types if each.is_floating_point)
        return max(_FLOAT32_TOLERANCE, _ROUNDING_STEPS * step)


@contextmanager
def _repeatable(model: nn.Module, *, is_training: bool) -> Iterator[None]:
    """In that mode, without dropout, and with every sliding window narrower than the rows."""
    with ExitStack() as stack:
        stack.enter_context(without_dropout(model))
        for module in model.modules():
            stack.enter_context(patched(module, training=is_training))
            for owner in (module, getattr(module, "config", None)):
                window = getattr(owner, "__dict__", {}).get("sliding_window")
                if type(window) is int and window > _WINDOW:
                    stack.enter_context(patched(owner, sliding_window=_WINDOW))
        yield


def _folded(gradient: Tensor | None, device: torch.device) -> Tensor:
    """A second copy of a whole gradient might not fit. Its sums show a difference as well."""
    if gradient is None:
        return torch.zeros(_FOLD, device=device)
    values = local_part(gradient).flatten()
    whole, rest = values.tensor_split([len(values) - len(values) % _FOLD])
    sums = whole.view(-1, _FOLD).sum(0, dtype=torch.float32) + F.pad(rest, (0, _FOLD - len(rest)))
    return sums.to(device)
