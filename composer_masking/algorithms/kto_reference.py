"""The part of KTO that belongs to the whole batch, done before the batch is cut."""

import math
from typing import Any

import torch
from composer import Algorithm, Event, Logger, State
from composer.core import get_precision_context
from composer.utils import dist
from torch import Tensor, nn

from composer_masking.errors import MaskingError
from composer_masking.masks import IGNORE_INDEX, Batch, MaskRule, document_starts, real_positions
from composer_masking.models.base import require_keys
from composer_masking.models.scoring import in_chunks, pad_rows, rule_for, score_labels
from composer_masking.objectives.kto import estimate_kl_baseline
from composer_masking.step.attach import TrainerLink
from composer_masking.step.exchange import stop_if_any_rank_failed
from composer_masking.step.family import freeze_beside

Part = dict[str, list[int]]  # A stretch of one row, by batch key.
_PAD_VALUES = {"input_ids": 0, "attention_mask": 0, "labels": IGNORE_INDEX}


class KTOReference(Algorithm):
    """Add ``reference_logprobs`` and ``kl_baseline``, one per row, to every batch.

    The baseline pairs each prompt of the global batch with the next row's completion, without
    gradient. The model's ``forward`` returns each row's log-probability, as in ``KTOModel``.

    Args:
        reference: A copy of the Hugging Face model from before training. It is frozen, and stays
            out of the optimizer and the checkpoint.
    """

    def __init__(self, reference: nn.Module) -> None:
        self.reference: Any = reference
        self.rule = rule_for(reference)

    def __repr__(self) -> str:
        return f"KTOReference(reference={type(self.reference).__name__!r})"

    def match(self, event: Event, state: State) -> bool:
        return event in (Event.BATCH_START, Event.EVAL_BATCH_START)

    def apply(self, event: Event, state: State, logger: Logger) -> None:
        policy = TrainerLink.of(state).model
        freeze_beside(policy, self.reference, "reference")
        device = state.device.module_to_device(self.reference).device
        batch, rows, error = state.batch, [], None
        try:
            rows = _split_rows(batch, self.rule)
        except MaskingError as masking_error:
            error = masking_error
        stop_if_any_rank_failed(error, state.device)

        def reference(chunk: Batch) -> Tensor:
            return score_labels(self.reference, chunk).logprobs.sum(1)

        size = int(state.device_train_microbatch_size or 1)
        with get_precision_context(state.precision, state.precision_config):
            reference_logprobs = in_chunks(reference, batch, size, device)
            if event == Event.BATCH_START:
                baseline = self._baseline(rows, policy, reference, size, device)
                logger.log_metrics({"kto/kl_baseline": baseline})
            else:
                baseline = 0.0  # Evaluation reports rewards, which do not use it.
        state.batch = {
            **batch,
            "desirable": torch.as_tensor(batch["desirable"]),
            "reference_logprobs": reference_logprobs,
            "kl_baseline": torch.full_like(reference_logprobs, baseline),
        }

    def _baseline(
        self, rows: list[tuple[Part, Part]], policy: Any, reference: Any, size: int, device: Any
    ) -> float:
        ranks = dist.all_gather_object((len(rows), [completion for _, completion in rows[:1]]))
        if sum(count for count, _ in ranks) < 2:
            return 0.0  # A lone row could only be paired with itself.
        after = dist.get_global_rank() + 1
        firsts = [first for _, found in ranks[after:] + ranks[:after] for first in found]
        completions = [completion for _, completion in rows[1:]] + firsts[:1]
        pairs = list(zip((prompt for prompt, _ in rows), completions, strict=False))
        # A sharded policy needs as many forward passes on every rank, so spare rows make them up.
        num_rows = (math.ceil(max(count for count, _ in ranks) / size) - 1) * size + 1
        spare = ({"input_ids": [0], "attention_mask": [1]}, {"labels": [IGNORE_INDEX]})
        mismatched = self._join(pairs + [spare] * (num_rows - len(pairs)))
        logprobs = [in_chunks(model, mismatched, size, device) for model in (policy, reference)]
        is_pair = torch.arange(len(logprobs[0])) < len(pairs)
        on_device = [each.to(device) for each in (*logprobs, is_pair)]
        return estimate_kl_baseline(*on_device, across_ranks=True).item()

    def _join(self, pairs: list[tuple[Part, Part]]) -> dict[str, Tensor]:
        # A prompt and another row's completion can be longer than any real row.
        limit = getattr(self.reference.config, "max_position_embeddings", None)
        return {
            key: pad_rows([(a.get(key, []) + b.get(key, []))[:limit] for a, b in pairs], pad)
            for key, pad in _PAD_VALUES.items()
        }


def _split_rows(batch: Batch, rule: MaskRule) -> list[tuple[Part, Part]]:
    """The unpadded prompt and completion of each row that has a target."""
    scored = rule.weights(batch) != 0
    require_keys(batch, ("input_ids", "desirable"), "give each row its tokens and one boolean")
    desirable = torch.as_tensor(batch["desirable"])
    if desirable.shape != scored.shape[:1] or ((desirable != 0) & (desirable != 1)).any():
        raise MaskingError(f"desirable is {desirable.tolist()}; give one boolean per row")
    real = real_positions(batch, "attention_mask", batch["input_ids"], "input_ids")
    if rule.shift_labels and (document_starts(batch) & real & real.roll(1, 1)).any():
        raise MaskingError("a row holds several documents, but KTO marks whole rows; do not pack")

    rows = []
    for row in scored.any(1).nonzero()[:, 0].tolist():
        tokens, labels = batch["input_ids"][row], batch["labels"][row]
        if rule.shift_labels:
            in_completion = scored[row].cumsum(0) > 0
            columns = {
                "input_ids": tokens,
                "attention_mask": real[row].long(),
                "labels": labels.masked_fill(~scored[row], IGNORE_INDEX),
            }
            prompt, completion = (
                {key: values[real[row] & side].tolist() for key, values in columns.items()}
                for side in (~in_completion, in_completion)
            )
        else:
            prompt = {"input_ids": tokens[real[row]].tolist()}
            prompt["attention_mask"] = [1] * len(prompt["input_ids"])
            completion = {"labels": labels[scored[row]].tolist()}
        rows.append((prompt, completion))
    return rows
