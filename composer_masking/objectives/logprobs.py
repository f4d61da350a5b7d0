"""Each label's log-probability from whole logits, for a loss that a user writes."""

import torch
import torch.nn.functional as F
from torch import Tensor

from composer_masking.config import IGNORE_INDEX
from composer_masking.errors import MaskingError
from composer_masking.masks import build_loss_mask, get_token_labels
from composer_masking.reductions import expand_mask, widest_float


def token_logprobs(
    logits: Tensor,
    labels: Tensor,
    mask: Tensor | None = None,
    *,
    shift_labels: bool = True,
    ignore_index: int = IGNORE_INDEX,
    attention_mask: Tensor | None = None,
) -> Tensor:
    """Return ``log p(label)``, aligned with ``labels`` and 0 wherever there is no target.

    ``logits`` is (rows, positions, vocabulary). With ``shift_labels`` the logits at t score label
    t + 1; pass ``False`` for seq2seq and masked LMs. If padding has labels, pass the result of
    :func:`build_loss_mask` as ``mask``, or the ``attention_mask`` of the labels' side. A mask only
    selects here: its weights are for the reduction.

    >>> token_logprobs(torch.zeros(1, 3, 4), torch.tensor([[1, 2, -100]]))
    tensor([[ 0.0000, -1.3863,  0.0000]])
    """
    batch = {"labels": get_token_labels({"labels": labels}), "attention_mask": attention_mask}
    scored = build_loss_mask(batch, shift_labels=shift_labels, ignore_index=ignore_index) != 0
    if logits.shape[:-1] != labels.shape:
        raise MaskingError(
            f"logits has shape {tuple(logits.shape)} but labels has {tuple(labels.shape)}",
            "give unshifted logits, with one row of scores per label",
        )
    if mask is not None:
        scored &= expand_mask(mask, labels.shape, "labels") != 0
    # Labels move to the logits and the results move back: rolling the logits would copy them.
    shift = int(shift_labels)
    predicts = scored.roll(-shift, 1)
    targets = torch.where(scored, labels, 0).roll(-shift, 1).long()
    logits = torch.where(predicts[..., None], logits, 0).to(widest_float(logits))
    losses = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none")
    return torch.where(predicts, -losses.view_as(labels), 0).roll(shift, 1)
