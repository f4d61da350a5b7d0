"""Score a batch's labels under a Hugging Face model: what PPOModel and KTOModel share."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from composer import ComposerModel
from torch import Tensor, nn

from composer_masking.batches import Batch
from composer_masking.errors import MaskingError
from composer_masking.families.switches import disable_dropout
from composer_masking.families.transformer import Transformer
from composer_masking.masks import MaskRule, get_token_labels
from composer_masking.objectives.base import token_logprobs
from composer_masking.plan.rows import take_rows


class Scores(NamedTuple):
    """The results of ``score_labels``, each aligned with the labels."""

    logprobs: Tensor  # 0 where there is no target.
    weights: Tensor  # From the mask rule.
    hidden_states: Tensor | None  # The last layer's state that predicts each label.


def rule_for(language_model: Any) -> MaskRule:
    is_encoder_decoder = bool(language_model.config.is_encoder_decoder)
    return MaskRule(shift_labels=not is_encoder_decoder, is_encoder_decoder=is_encoder_decoder)


def score_labels(language_model: Any, batch: Batch, *, hidden_states: bool = False) -> Scores:
    """Run the model once. The result does not depend on the padding, nor on which side it is.

    >>> from transformers import GPT2Config, GPT2LMHeadModel
    >>> model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=4, n_head=1, vocab_size=9))
    >>> batch = {"input_ids": torch.tensor([[3, 4, 5]]), "labels": torch.tensor([[-100, -100, 5]])}
    >>> score_labels(model, batch).logprobs < 0
    tensor([[False, False,  True]])
    """
    rule, labels = rule_for(language_model), get_token_labels(batch)
    weights = rule.weights(batch)
    keys = ["input_ids", "attention_mask"]
    keys += (
        ["position_ids"] if rule.shift_labels else ["decoder_input_ids", "decoder_attention_mask"]
    )
    inputs = {key: batch[key] for key in keys if batch.get(key) is not None}
    transformer = Transformer.inside(language_model)
    assert transformer is not None
    if not rule.shift_labels and "decoder_input_ids" not in inputs:
        inputs["decoder_input_ids"] = transformer.decoder_inputs(labels)
    if (
        rule.shift_labels
        and "attention_mask" in inputs
        and "position_ids" in transformer.forward_args
    ):
        # As generate() numbers them, so that left padding does not move learned positions.
        positions = (inputs["attention_mask"].long().cumsum(1) - 1).clamp(min=0)
        inputs.setdefault("position_ids", positions)

    outputs = language_model(**inputs, output_hidden_states=hidden_states, use_cache=False)
    logprobs = token_logprobs(outputs.logits, labels, weights != 0, shift_labels=rule.shift_labels)
    if not hidden_states:
        return Scores(logprobs, weights, None)
    if rule.shift_labels:
        return Scores(logprobs, weights, outputs.hidden_states[-1].roll(1, 1))
    return Scores(logprobs, weights, outputs.decoder_hidden_states[-1])


@torch.no_grad()
def in_chunks(
    function: Callable[[Batch], Tensor], batch: Batch, size: int, device: torch.device
) -> Tensor:
    """Apply ``function`` to ``size`` rows at a time on ``device``. The result is on the CPU."""
    rows = range(len(batch["input_ids"]))
    results = []
    for start in rows[::size]:
        chunk = take_rows(batch, rows[start : start + size], len(rows))
        moved = {
            key: value.to(device) if torch.is_tensor(value) else value
            for key, value in chunk.items()
        }
        results.append(function(moved).cpu())
    return torch.cat(results)


class Policy(ComposerModel):
    """A Hugging Face causal or seq2seq model, trained on log-probabilities of its labels."""

    supports_trimming = True

    def __init__(self, language_model: nn.Module) -> None:
        super().__init__()
        # With dropout, the policy would differ from its reference before the first update.
        disable_dropout(language_model)
        self.language_model: Any = language_model
        self.rule = rule_for(language_model)
        self.shift_labels = self.rule.shift_labels

    def eval_forward(self, batch: Batch, outputs: Any = None) -> Any:
        return self(batch) if outputs is None else outputs


def require_keys(batch: Batch, keys: tuple[str, ...], cure: str) -> None:
    missing = [key for key in keys if key not in batch]
    if missing:
        raise MaskingError(f"the batch has no {', '.join(map(repr, missing))}; {cure}")
