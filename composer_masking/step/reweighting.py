"""Give unequal weights to a model whose own cross-entropy weighs every target the same."""

import torch
import torch.nn.functional as F
from torch import Tensor

from composer_masking.errors import MaskingError
from composer_masking.reductions import widest_float
from composer_masking.step.exchange import Faults
from composer_masking.step.family import ModelFamily
from composer_masking.step.forward_pass import ForwardPass
from composer_masking.step.record import SEQUENCES, TARGETS, WEIGHT, WEIGHT_SQUARED
from composer_masking.step.sparse_head import scored_logits

# How far an entry may be from the plain cross-entropy and still be taken for it plus a small
# folded-in term, such as a z-loss. It only tells entries apart: no result is rounded by it.
AUXILIARY_MARGIN = 0.1


class CrossEntropyReweighter:
    def __init__(self, family: ModelFamily) -> None:
        self.family = family
        # Found once, as it takes a wait for the device.
        self._cross_entropy_entry: dict[tuple[str, ...], str | None] = {}
        self._may_detach = True

    def reweight(
        self,
        entries: dict[str, Tensor],
        keys: dict[str, str],
        live: dict[str, Tensor],
        step: ForwardPass,
        faults: Faults,
    ) -> bool:
        """Correct the cross-entropy among the ``live`` entries, and return whether there was one.

        Adding ``Σ(w - mean w) · loss`` does that, and keeps whatever else the entry holds.
        """
        unweighted = [name for name in live if keys[name] == TARGETS]
        if step.record.has_uniform_weights or not unweighted:
            return False
        candidates = tuple(unweighted)
        if self._cross_entropy_entry.get(candidates, "") is None:
            return False
        has_weighted_entry = bool({WEIGHT, SEQUENCES} & set(keys.values()))
        try:
            losses = _cross_entropies(step)
            if candidates not in self._cross_entropy_entry:
                self._cross_entropy_entry[candidates] = self._find_cross_entropy(
                    {name: entries[name] for name in unweighted}, losses.mean()
                )
        except MaskingError:
            if not has_weighted_entry:
                raise
            self._cross_entropy_entry[candidates] = None
            return False
        name = self._cross_entropy_entry[candidates]
        assert name is not None
        if step.loss_mask is not None and self._may_detach and _has_unequal_weights(step):
            # Only once: over a long run, a folded-in term would match by chance sooner or later.
            self._may_detach = False
            _notice_detached_weights(name, entries[name], losses, step, faults)
        excess = step.microbatch.target_weights - step.mean_weight
        factors = excess * step.scale_of_a_weight
        live[name] = live[name] + (factors.to(losses, non_blocking=True) * losses).sum()
        return True

    def _find_cross_entropy(self, entries: dict[str, Tensor], cross_entropy: Tensor) -> str:
        if self.family.has_stock_loss and len(entries) == 1:
            return next(iter(entries))
        expected = cross_entropy.item()
        gaps = {
            name: abs(value.item() - expected)
            for name, value in entries.items()
            if value.requires_grad
        }
        name = min(gaps, key=gaps.__getitem__, default=None)
        if name is None or gaps[name] > AUXILIARY_MARGIN * expected + 1e-3:
            raise MaskingError(
                f"the targets have unequal weights, but no entry of the model's loss "
                f"({list(entries)}) applies them or is the mean cross-entropy of its logits; "
                "compute the loss as masked_mean(losses, build_loss_mask(batch))"
            )
        return name


def _has_unequal_weights(step: ForwardPass) -> bool:
    counts = step.microbatch.counts
    return counts[WEIGHT_SQUARED] * counts[TARGETS] > 1.001 * counts[WEIGHT] ** 2


def _notice_detached_weights(
    name: str, value: Tensor, losses: Tensor, step: ForwardPass, faults: Faults
) -> None:
    """An entry that applied the weights off the graph would now get them a second time."""
    weights = step.microbatch.target_weights
    value, losses = value.detach().reshape(()), losses.detach()
    weighted = ((weights / weights.sum()).to(losses, non_blocking=True) * losses).sum()
    faults.add(
        f"the model's loss {name!r} applies loss_mask after detaching it; use it as it is, or "
        f"declare it with terms: {{{name}: loss_mask}}",
        when=((value - weighted).abs() < 1e-6 * weighted)
        & ((value - losses.mean()).abs() > 1e-4 * weighted),
    )


def _cross_entropies(step: ForwardPass) -> Tensor:
    microbatch = step.microbatch
    logits = scored_logits(step.outputs, microbatch, is_sparse=microbatch.is_sparse)
    targets = microbatch.batch["labels"].flatten()[microbatch.label_index]
    if targets.is_floating_point():
        raise MaskingError("labels are not token ids; weight the loss with masked_mean")
    targets = targets.to(logits.device, torch.long, non_blocking=True)
    return F.cross_entropy(logits.to(widest_float(logits)), targets, reduction="none")
