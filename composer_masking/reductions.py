"""Masked log-probabilities, statistics and loss reductions.

Masked inputs are replaced before any arithmetic, so NaN or infinity there reaches neither a value
nor a gradient. An empty mask gives 0, still on the graph. Results are float32 or wider.
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from composer_masking.config import IGNORE_INDEX, REDUCTIONS
from composer_masking.errors import MaskingError, choose
from composer_masking.masks import as_weights, build_loss_mask, get_token_labels


class SequenceMark:
    """How ``reduce_loss`` tells the step that a result is a mean over sequences.

    The mark is left on the result's autograd node, so it holds however the model scales the result.
    Compiled code has no such node. There only ``was_compiled`` is set, and the step clears it.
    """

    KEY = "composer_masking.reduction"

    def __init__(self) -> None:
        self.was_compiled = False

    def leave_on(self, loss: Tensor, reduction: str) -> None:
        if torch.compiler.is_compiling():
            self.was_compiled = True
        elif loss.grad_fn is not None:
            loss.grad_fn.metadata[self.KEY] = reduction  # type: ignore[index]


SEQUENCE_MARK = SequenceMark()


def masked_mean(
    values: Tensor,
    mask: Tensor,
    dim: int | tuple[int, ...] | None = None,
    *,
    across_ranks: bool = False,
) -> Tensor:
    """Return ``Σ(mask · values) / Σmask`` over ``dim``, or over everything.

    ``mask`` has the shape of ``values`` or of its leading dimensions. With ``across_ranks`` both
    sums run over all ranks, and every rank must make the call.

    >>> masked_mean(torch.tensor([1.0, 3.0, 100.0]), torch.tensor([1, 1, 0]))
    tensor(2.)
    """
    weights, values = apply_mask(mask, values=values)
    sums = torch.stack([(weights * values).sum(dim), weights.sum(dim)])
    total, count = _sum_over_ranks(sums) if across_ranks else sums
    return safe_divide(total, count)


def masked_var(values: Tensor, mask: Tensor, *, across_ranks: bool = False) -> Tensor:
    """Return the unbiased variance ``Σw(x - mean)² / (Σw - Σw² / Σw)``; 0 for one value or none.

    >>> masked_var(torch.tensor([1.0, 3.0, 100.0]), torch.tensor([1, 1, 0]))
    tensor(2.)
    """
    return _centre(values, mask, across_ranks)[1]


def masked_whiten(values: Tensor, mask: Tensor, *, across_ranks: bool = False) -> Tensor:
    """Return ``(values - mean) / sqrt(variance + 1e-8)``, and 0 where masked.

    >>> masked_whiten(torch.tensor([1.0, 3.0, 100.0]), torch.tensor([1, 1, 0]))
    tensor([-0.7071,  0.7071,  0.0000])
    """
    deviations, variance = _centre(values, mask, across_ranks)
    return deviations * torch.rsqrt(variance + 1e-8)


def reduce_loss(
    losses: Tensor,
    mask: Tensor,
    reduction: str = "token_mean",
    *,
    sequence_id: Tensor | None = None,
) -> Tensor:
    """Reduce losses of shape (rows, positions) or (rows,) to a scalar.

    With S a sequence's weighted loss sum, n its weight sum and B the number of sequences that have
    a target, ``token_mean`` is ``ΣS / Σn``, ``sequence_mean`` is ``Σ(S / n) / B`` and
    ``sequence_sum`` is ``ΣS / B``. With ``sequence_id``, each packed document is a sequence.

    >>> losses = torch.tensor([[4.0, 0.0, 0.0], [2.0, 2.0, 2.0]])
    >>> mask = torch.tensor([[1, 0, 0], [1, 1, 1]])
    >>> [reduce_loss(losses, mask, kind).item() for kind in REDUCTIONS]
    [2.5, 3.0, 5.0]
    """
    reduction = choose("reduction", reduction, REDUCTIONS)
    if reduction == "token_mean":
        return masked_mean(losses, mask)
    if losses.ndim not in (1, 2):
        raise MaskingError(
            f"losses has shape {tuple(losses.shape)}", "give (rows, positions) or (rows,)"
        )
    weights, losses = apply_mask(mask, losses=losses)
    if losses.ndim == 1:
        weights, losses = weights[:, None], losses[:, None]
    starts = torch.zeros_like(weights, dtype=torch.bool)
    if sequence_id is not None:
        require_same_shape(losses=losses, sequence_id=sequence_id)
        starts[:, 1:] = sequence_id[:, 1:] != sequence_id[:, :-1]
    document = starts.cumsum(1)
    sums, counts = sum_by_document(weights * losses, document), sum_by_document(weights, document)
    per_sequence = safe_divide(sums, counts) if reduction == "sequence_mean" else sums
    loss = safe_divide(per_sequence.sum(), (counts > 0).sum())
    SEQUENCE_MARK.leave_on(loss, reduction)
    return loss


def sum_by_document(values: Tensor, document: Tensor) -> Tensor:
    """Return, in column d of each row, the sum of the values of that row's document d."""
    return torch.zeros_like(values).scatter_add(1, document, values)


def apply_mask(mask: Tensor, **tensors: Tensor) -> tuple[Tensor, ...]:
    """Return the mask as weights, then each tensor with 0 in its masked slots.

    All come back in one shape and one type, float32 or wider.
    """
    require_same_shape(**tensors)
    name, first = next(iter(tensors.items()))
    dtype = widest_float(mask, *tensors.values())
    weights = expand_mask(mask, first.shape, name).to(first.device, dtype)
    return weights, *(torch.where(weights != 0, tensor.to(dtype), 0) for tensor in tensors.values())


def expand_mask(mask: Tensor, shape: torch.Size, name: str) -> Tensor:
    """Return ``mask`` as weights of ``shape``, lining it up with the leading dimensions."""
    # On an accelerator, checking the values would stall it in every loss.
    weights = as_weights("mask", mask, check=mask.device.type == "cpu")
    weights = weights.reshape((*weights.shape, *[1] * (len(shape) - weights.ndim)))
    if weights.ndim != len(shape) or any(
        size not in (1, wanted) for size, wanted in zip(weights.shape, shape, strict=True)
    ):
        raise MaskingError(
            f"mask has shape {tuple(mask.shape)} but {name} needs {tuple(shape)}",
            "give one weight per position or per row",
        )
    return weights.expand(shape)


def require_same_shape(**tensors: Tensor) -> None:
    (first_name, first), *others = tensors.items()
    for name, tensor in others:
        if tensor.shape != first.shape:
            raise MaskingError(
                f"{name} has shape {tuple(tensor.shape)} but {first_name} has {tuple(first.shape)}",
                "give them the same shape",
            )


def widest_float(*tensors: Tensor) -> torch.dtype:
    return torch.float64 if any(t.dtype == torch.float64 for t in tensors) else torch.float32


def safe_divide(total: Tensor, count: Tensor) -> Tensor:
    """Divide, where a count of 0 implies a total of 0 and gives 0."""
    return total / torch.where(count == 0, 1, count)


def _centre(values: Tensor, mask: Tensor, across_ranks: bool) -> tuple[Tensor, Tensor]:
    weights, values = apply_mask(mask, values=values)
    mean = masked_mean(values, weights, across_ranks=across_ranks)
    deviations = torch.where(weights != 0, values - mean, 0)
    sums = torch.stack(
        [
            (weights * deviations.square()).sum(),
            weights.sum(),
            weights.square().sum(),
            (weights != 0).sum(),
        ]
    )
    squares, total, total_of_squares, count = _sum_over_ranks(sums) if across_ranks else sums
    # With one value the denominator is 0 only up to rounding, so the count decides.
    degrees = torch.where(count > 1, total - safe_divide(total_of_squares, total), 0)
    return deviations, safe_divide(squares, degrees)


def _sum_over_ranks(tensor: Tensor) -> Tensor:
    if not (dist.is_available() and dist.is_initialized()):
        return tensor
    from torch.distributed.nn.functional import all_reduce

    return all_reduce(tensor)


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
