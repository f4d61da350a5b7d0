"""The whole batch's gradient, one row at a time, without the Trainer or the step planner."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from composer import State
from composer.core import get_precision_context
from composer.utils import dist
from torch import Tensor

from composer_masking.audit.shares import Shares
from composer_masking.errors import MaskingError
from composer_masking.masks import IGNORE_INDEX, Batch, MaskRule
from composer_masking.objectives.distillation import distillation_loss
from composer_masking.reductions import SEQUENCE_REDUCTION_TAG
from composer_masking.step.entries import LossEntries
from composer_masking.step.family import ModelFamily, call_without_labels, find_logits
from composer_masking.step.graph import nodes_behind
from composer_masking.step.options import StepOptions
from composer_masking.step.record import SEQUENCES, TARGETS, WEIGHT
from composer_masking.step.rows import crop, take_rows


@dataclass
class Measurement:
    gradient: Tensor
    losses: dict[str, float]


def take_gradient(model: torch.nn.Module) -> Tensor:
    """Move the gradient into one vector on the CPU, leaving the model none to step with."""
    parameters = [each for each in model.parameters() if each.requires_grad]
    gradients = [torch.zeros_like(each) if each.grad is None else each.grad for each in parameters]
    flat = torch.cat([each.detach().flatten().float().cpu() for each in gradients])
    model.zero_grad(set_to_none=True)
    return flat


class Reference:
    """The right answer for one step. Each rank holds its own rows, and all ranks must call."""

    def __init__(
        self, batch: Batch, family: ModelFamily, rule: MaskRule, options: StepOptions, state: State
    ) -> None:
        self.family, self.options, self.state = family, options, state
        self.shift = int(rule.shifts(batch))
        self.shares = Shares(batch, rule, options)
        labels, unscored = batch["labels"], ~self.shares.scored
        self.batch = {**batch, "labels": labels.masked_fill(unscored, family.ignored_label(rule))}
        if rule.has_decoder(batch) and "decoder_input_ids" not in batch:
            raw_labels = labels.masked_fill(labels == rule.ignore_index, IGNORE_INDEX)
            inputs = family.decoder_inputs(raw_labels)
            self.batch.update({} if inputs is None else {"decoder_input_ids": inputs})
        if isinstance(mask := batch.get("loss_mask"), Tensor) and mask.shape == labels.shape:
            self.batch["loss_mask"] = mask.masked_fill(unscored, 0)

    def measure(self, *, unpadded: bool = False) -> Measurement:
        """``unpadded`` cuts off each row's trailing padding, so that other kernels run."""
        losses: dict[str, float] = defaultdict(float)
        for row, scored in enumerate(self.shares.scored):
            if not (scored.any() or self.options.terms):
                continue
            with get_precision_context(self.state.precision, self.state.precision_config):
                terms = self._row_terms(row, unpadded)
            for name, value in terms.items():
                losses[name] += value.item()
            if terms["total"].requires_grad:
                terms["total"].backward()
        gradient = self.state.device.tensor_to_device(take_gradient(self.family.model))
        dist.all_reduce(gradient)
        ranks = dist.all_gather_object(dict(losses))
        names = dict.fromkeys(["total", *(name for each in ranks for name in each)])
        totals = {name: sum(each.get(name, 0.0) for each in ranks) for name in names}
        return Measurement(gradient.cpu(), totals)

    def _row_terms(self, row: int, unpadded: bool) -> dict[str, Tensor]:
        """This row's part of each logged loss, and of their total."""
        batch = take_rows(self.batch, [row], len(self.shares.scored))
        if unpadded and self.shift and batch.get("attention_mask") is not None:
            real = batch["attention_mask"][0]
            batch = crop(batch, len(real), int(real.nonzero().max()) + 1)
        batch = self.state.device.batch_to_device(batch)
        if self.family.has_stock_loss and not self.options.terms:
            outputs = call_without_labels(self.family, batch)
            terms = {"cross_entropy": self._weigh(self._cross_entropies(outputs, batch, row), row)}
            trained = {"cross_entropy": TARGETS}
        else:
            outputs, terms, trained = self._own_terms(batch, row)

        teacher, parts = self.options.teacher, {name: terms[name] for name in trained}
        if teacher is not None and self.shares.scored[row].any():
            with torch.no_grad():
                taught = self._scored_logits(call_without_labels(teacher.family, batch), row)
            losses = distillation_loss(
                self._scored_logits(outputs, row), taught, temperature=teacher.temperature
            )
            terms["distillation"] = self._weigh(losses, row)
            for name, key in trained.items():
                if key in (TARGETS, WEIGHT, SEQUENCES):
                    parts[name] = (1 - teacher.alpha) * parts[name]
            parts["distillation"] = teacher.alpha * terms["distillation"]
        return {**terms, "total": sum(parts.values(), torch.zeros(()))}

    def _own_terms(
        self, batch: dict[str, Any], row: int
    ) -> tuple[Any, dict[str, Tensor], dict[str, str]]:
        """Run a model's own loss on one row. Each entry is a mean, which its share makes a sum."""
        weights = None
        if self.options.reduction == "sequence_mean" or not self.shares.are_equal:
            weights = batch.get("loss_mask")
            if weights is None or self.options.reduction == "sequence_mean":
                weights = self.shares.of_targets[row : row + 1] / self.shares.mean
            weights = torch.as_tensor(weights).float().to(batch["labels"].device).requires_grad_()
        weighted = batch if weights is None else {**batch, "loss_mask": weights}
        outputs = self.family.model(dict(weighted if "loss_mask" in batch else batch))
        loss = LossEntries.of(self.family.model.loss(outputs, dict(weighted)))

        entries, trained = dict(loss.entries), loss.trained
        keys = {name: self._mean_over(name, value, weights) for name, value in entries.items()}
        unweighted = {name: entries[name] for name in trained if keys[name] == TARGETS}
        if loss.own_total is not None and len(set(keys.values())) == 1:
            key = next(iter(keys.values()))
            if weights is None or key != TARGETS:
                entries["total"], keys["total"], trained = loss.own_total, key, ["total"]
        terms = {
            name: float(self.shares.of_rows[keys[name]][row]) * value.float().reshape(())
            for name, value in entries.items()
            if self.shares.of_rows[keys[name]][row]
        }
        if weights is not None and unweighted and self.shares.scored[row].any():
            self._reweight_cross_entropy(terms, unweighted, outputs, batch, row)
        return outputs, terms, {name: keys[name] for name in trained if name in terms}

    def _mean_over(self, name: str, value: Tensor, weights: Tensor | None) -> str:
        key = self.options.count_key(name)
        if key != TARGETS or not value.requires_grad:
            return key
        if any(SEQUENCE_REDUCTION_TAG in node.metadata for node in nodes_behind([value])):
            return SEQUENCES
        if weights is None:
            return TARGETS
        (slope,) = torch.autograd.grad(value, weights, allow_unused=True, retain_graph=True)
        return TARGETS if slope is None else WEIGHT

    def _reweight_cross_entropy(
        self,
        terms: dict[str, Tensor],
        entries: dict[str, Tensor],
        outputs: Any,
        batch: Batch,
        row: int,
    ) -> None:
        try:
            losses = self._cross_entropies(outputs, batch, row)
        except MaskingError:
            return
        plain = losses.mean().item()
        name = min(entries, key=lambda name: abs(entries[name].item() - plain))
        if abs(entries[name].item() - plain) <= plain / 2:
            terms[name] = terms[name] - self.shares.mean * losses.sum() + self._weigh(losses, row)

    def _scored_logits(self, outputs: Any, row: int) -> Tensor:
        return find_logits(outputs)[0, self.shares.scored[row].nonzero()[:, 0] - self.shift].float()

    def _cross_entropies(self, outputs: Any, batch: Batch, row: int) -> Tensor:
        targets = batch["labels"][0, self.shares.scored[row].nonzero()[:, 0]]
        return F.cross_entropy(self._scored_logits(outputs, row), targets.long(), reduction="none")

    def _weigh(self, losses: Tensor, row: int) -> Tensor:
        return (self.shares.of_targets[row, self.shares.scored[row]].to(losses) * losses).sum()
