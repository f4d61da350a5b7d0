"""Before a faster way to run a model is trusted, it must match the model's own on a tiny input.

All ranks run the same passes, on the run's device and in its precision.
"""

from collections.abc import Callable
from typing import Any

import torch
from composer import State
from composer.core import Precision
from composer.utils import model_eval_mode
from torch import Tensor

from composer_masking.adapters.base import Adapter
from composer_masking.errors import describe_error
from composer_masking.heads.base import Head
from composer_masking.heads.dense import DenseHead
from composer_masking.heads.model_pass import ModelPass
from composer_masking.masks import IGNORE_INDEX
from composer_masking.plan.examples import read_examples
from composer_masking.plan.layouts.base import Layout
from composer_masking.plan.layouts.padded import Padded
from composer_masking.plan.weighting import Weighting
from composer_masking.trainer.apart import leaving_no_trace
from composer_masking.trainer.ranks import gather

# A long prefix in common, a short one, and none. The last two rows together are as long as one.
_ROWS = [
    [11, 5, 17, 8, 14, 6, 19, 9],
    [11, 5, 17, 8, 14, 21, 7, 12],
    [11, 13, 4, 18, 10, 0, 0, 0],
    [16, 20, 15, 3, 0, 0, 0, 0],
]
# Two right ways differ by rounding alone: about this many steps of the narrowest type, or less.
_ROUNDING_STEPS = 8
_FLOAT32_TOLERANCE = 1e-3


class Proof:
    def __init__(self, state: State, adapter: Adapter) -> None:
        assert adapter.transformer is not None
        self._state, self._adapter = state, adapter
        tokens = torch.tensor(_ROWS)
        real = tokens != 0
        tokens %= adapter.transformer.config.vocab_size
        batch = {
            "input_ids": tokens,
            "attention_mask": real.long(),
            "labels": tokens.masked_fill(~real, IGNORE_INDEX),
            "row": torch.arange(len(tokens)),
        }
        if adapter.layout_without_padding is not None:
            batch["sequence_id"] = real.long() - 1
        if adapter.has_decoder:
            batch["decoder_input_ids"] = tokens
        rule = Weighting().rule(shifts=bool(adapter.wrapped_shift), has_decoder=adapter.has_decoder)
        self._source = read_examples(batch, rule, Weighting())
        self._own: Tensor | None = None

    def failure_of_layout(self, layout: Layout) -> str | None:
        return self._failure(lambda: self._logits(layout, DenseHead()))

    def failure_of_head(self, head: Head) -> str | None:
        return self._failure(lambda: self._logits(Padded(), head))

    def _failure(self, run: Callable[[], Tensor]) -> str | None:
        """Why it cannot be trusted, if it failed on any rank."""
        reason = None
        try:
            if self._own is None:
                self._own = self._logits(Padded(), DenseHead())
            # A softmax sees only how a position's logits differ from each other.
            own, ours = (
                each.float() - each.float().mean(1, keepdim=True) for each in (self._own, run())
            )
            if (
                not (error := float((ours - own).norm() / own.norm().clamp(min=1e-30)))
                <= self._tolerance()
            ):
                reason = f"on a tiny input its logits were {error:.1%} off the model's own"
        except Exception as raised:
            reason = f"on a tiny input it failed with: {describe_error(raised)}"
        has_failed = any(each for (each,) in gather(self._state, [reason is not None]))
        return reason or ("on a tiny input it failed on another rank" if has_failed else None)

    def _logits(self, layout: Layout, head: Head) -> Tensor:
        """Those of the targets, in the batch's order."""
        state, model = self._state, self._adapter.model
        (group,) = layout.cut(self._source, len(_ROWS))
        microbatch = layout.lay_out(self._source, group)
        batch: Any = state.device.batch_to_device(microbatch.batch)
        run = ModelPass(self._adapter, head, microbatch, batch["labels"].device)
        with leaving_no_trace(state, model), model_eval_mode(model):
            logits = run.scored_logits(batch)(slice(None))
        return logits[microbatch.batch["row"][microbatch.targets.rows].argsort(stable=True)]

    def _tolerance(self) -> float:
        assert self._own is not None
        types = {self._own.dtype, *(each.dtype for each in self._adapter.model.parameters())}
        if self._state.precision in (Precision.AMP_BF16, Precision.AMP_FP8):
            types.add(torch.bfloat16)
        # TF32 has the digits of float16.
        uses_tf32 = self._own.is_cuda and torch.backends.cuda.matmul.allow_tf32
        if uses_tf32 or self._state.precision == Precision.AMP_FP16:
            types.add(torch.float16)
        step = max(torch.finfo(each).eps for each in types if each.is_floating_point)
        return max(_FLOAT32_TOLERANCE, _ROUNDING_STEPS * step)
