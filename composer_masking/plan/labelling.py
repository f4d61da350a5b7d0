"""Write the mask rule into a batch, so that a model's own loss scores only the targets."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from composer_masking.batches import Batch
from composer_masking.errors import MaskingError
from composer_masking.masks import DECODER_KEYS, IGNORE_INDEX, MaskRule


@dataclass(frozen=True)
class Labelling:
    """What a model needs of its batches. Its Adapter supplies this."""

    ignored_label: int = IGNORE_INDEX
    #: What a seq2seq model would derive from its labels; None if it does not say.
    decoder_inputs: Callable[[Tensor], Tensor | None] = lambda labels: None
    #: Values to replace, without which the model's result would depend on the cut.
    settle_inputs: Callable[[Batch], Batch] = lambda batch: {}

    def masked_values(
        self, batch: Batch, rule: MaskRule, scored: Tensor, *, keeps_rows: bool
    ) -> dict[str, Any]:
        """The values to replace in the batch. With ``keeps_rows``, no row will be left out."""
        labels = batch["labels"]
        has_decoder_keys = any(batch.get(key) is not None for key in DECODER_KEYS)
        if rule.is_encoder_decoder is False and has_decoder_keys:
            raise MaskingError(
                "the batch has decoder inputs but the model is not an encoder-decoder; "
                "set decoder_only_format: true in the loader's dataset"
            )
        if not labels.is_floating_point() and (labels[scored] < 0).any():
            raise MaskingError(
                f"labels holds {labels[scored].min().item()} but ignore_index is "
                f"{rule.ignore_index}; set ignore_index to the label that marks unscored positions"
            )
        labelled = labels != rule.ignore_index
        # A row that is left out keeps its label, as a classifier need not know how to skip one.
        hidden = ~scored if labels.ndim == 2 or keeps_rows else ~labelled
        values = {"labels": self._hide(labels, hidden, labelled), **self.settle_inputs(batch)}
        if batch.get("loss_mask") is not None:
            loss_mask = torch.as_tensor(batch["loss_mask"], device=labels.device)
            is_per_label = loss_mask.shape == labels.shape
            values["loss_mask"] = loss_mask.masked_fill(~scored, 0) if is_per_label else loss_mask

        if rule.has_decoder(batch) and all(batch.get(key) is None for key in DECODER_KEYS[1:]):
            # The model would derive these from the masked labels, and so lose real inputs.
            inputs = self.decoder_inputs(labels.masked_fill(~labelled, IGNORE_INDEX))
            if inputs is not None:
                values["decoder_input_ids"] = inputs
            elif _hides_a_decoder_input(labelled, scored):
                raise MaskingError(
                    "masking these labels would change the decoder's inputs, as the batch has no "
                    "decoder_input_ids; have the collator add them"
                )
        return values

    def _hide(self, labels: Tensor, hidden: Tensor, labelled: Tensor) -> Tensor:
        if labels.ndim == 1 and labels.is_floating_point() and (hidden & labelled).any():
            raise MaskingError(
                f"row {(hidden & labelled).nonzero()[0].item()} has weight 0 but cannot be left "
                "out here, and no value marks a float label as ignored; remove such rows"
            )
        if labels.dtype.is_signed:
            return labels.masked_fill(hidden, self.ignored_label)
        # Bytes and booleans would wrap the ignored label around into a real one.
        return labels.long().masked_fill(hidden, self.ignored_label) if hidden.any() else labels


def _hides_a_decoder_input(labelled: Tensor, scored: Tensor) -> bool:
    precedes_a_target = scored.flip(1).cumsum(1).flip(1) > 0
    return bool((labelled & ~scored & precedes_a_target).any())
