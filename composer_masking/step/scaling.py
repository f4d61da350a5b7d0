"""Give each entry of a microbatch's loss its share of the whole batch's loss."""

from typing import Any

import torch
from torch import Tensor

from composer_masking.errors import MaskingError
from composer_masking.reductions import SEQUENCE_REDUCTION_TAG, widest_float
from composer_masking.step.entries import LossEntries
from composer_masking.step.exchange import Faults
from composer_masking.step.family import ModelFamily
from composer_masking.step.forward_pass import ForwardPass
from composer_masking.step.graph import nodes_behind, silent_zero, tensors_in
from composer_masking.step.options import StepOptions
from composer_masking.step.record import (
    SEQUENCES,
    TARGETS,
    TOTAL,
    WEIGHT,
    Microbatch,
)
from composer_masking.step.reweighting import CrossEntropyReweighter
from composer_masking.step.sparse_head import scored_logits


class LossScaler:
    """Scales losses so that Composer's plain average over all microbatches is the exact loss."""

    def __init__(self, options: StepOptions, family: ModelFamily) -> None:
        self.options = options
        self.family = family
        self._reweighter = CrossEntropyReweighter(family)
        # Found once, as it takes a walk over the whole graph.
        self._count_keys: dict[tuple[str, bool], str] = {}

    def zero_empty_entries(self, loss: Any, microbatch: Microbatch, faults: Faults) -> Any:
        """Replace the 0 / 0 of each entry that has nothing to average, before callbacks see it."""
        parsed = LossEntries.of(loss)
        empty = {
            name for name in parsed.entries if not microbatch.counts[self.options.count_key(name)]
        }
        return parsed.with_zeros(empty, faults) if empty else loss

    def scale(self, loss: Any, step: ForwardPass, faults: Faults) -> Tensor | dict[str, Tensor]:
        parsed = LossEntries.of(loss)
        missing = [name for name in self.options.terms if name not in parsed.entries]
        if missing:
            raise MaskingError(
                f"terms names {missing}, but the model's loss has only {list(parsed.entries)}; "
                "name entries of the loss, and return each one even when it is empty"
            )
        entries, trained = dict(parsed.entries), parsed.trained
        keys = {name: self._count_key(name, value, step) for name, value in entries.items()}
        router_loss = self.family.router_loss(step.outputs)
        if isinstance(loss, Tensor) and (router_loss is not None or self._teacher):
            entries, keys = {"cross_entropy": loss}, {"cross_entropy": keys["loss"]}
            if router_loss is not None:
                entries = {"cross_entropy": loss - router_loss, "router": router_loss}
                keys["router"] = TOTAL
            trained = list(entries)

        live = {
            name: self._share(keys[name], step) * _scalar(value)
            for name, value in entries.items()
            if step.microbatch.counts[keys[name]]
        }
        reweighted = self._reweighter.reweight(entries, keys, live, step, faults)
        parts = {name: live[name] for name in trained if name in live}
        dead = [value for name, value in entries.items() if name not in live]
        if parsed.own_total is not None:
            if live and len(set(keys.values())) == 1 and not reweighted and not self._teacher:
                # One denominator serves all, so the total may combine its entries in any way.
                name = next(iter(keys))
                parts = {name: self._share(keys[name], step) * _scalar(parsed.own_total)}
            elif live:
                parsed.check_total(faults, has_empty_entries=False)
            if not parts:
                dead.append(parsed.own_total)

        names = list(entries)
        if self._teacher:
            names.append("distillation")
            self._add_distillation(parts, live, keys, step)
        total = self._add_up(list(parts.values()), dead, step)
        if len(names) == 1 and not isinstance(loss, dict):
            return total
        nothing = torch.zeros_like(total)
        return {**{name: live.get(name, nothing) for name in names}, "total": total}

    @property
    def _teacher(self) -> bool:
        return self.options.teacher is not None

    def _count_key(self, name: str, value: Tensor, step: ForwardPass) -> str:
        """Which count an entry is a mean over: as declared, or else as its graph shows."""
        declared = self.options.count_key(name)
        if name == "lbl" and self.family.uses_megablocks and name not in self.options.terms:
            return TOTAL
        if declared != TARGETS or self.family.has_stock_loss or not step.microbatch.num_targets:
            return declared
        known = (name, step.record.has_uniform_weights)
        if known not in self._count_keys:
            self._count_keys[known] = self._read_count_key(name, value, step)
        return self._count_keys[known]

    def _read_count_key(self, name: str, value: Tensor, step: ForwardPass) -> str:
        nodes = nodes_behind([value])
        reductions = {node.metadata.get(SEQUENCE_REDUCTION_TAG) for node in nodes} - {None}
        if reductions and self.options.reduction not in {"token_mean", *reductions}:
            raise MaskingError(
                f"the model's loss {name!r} is a {reductions.pop()}, but reduction is "
                f"{self.options.reduction!r}; set the reduction in one place"
            )
        if reductions:
            return SEQUENCES
        applies_weights = step.loss_mask is not None and any(
            getattr(node, "variable", None) is step.loss_mask for node in nodes
        )
        return WEIGHT if applies_weights else TARGETS

    def _share(self, key: str, step: ForwardPass) -> float:
        local_count, record = step.microbatch.counts[key], step.record
        if key == WEIGHT:
            return local_count * step.scale_of_a_weight
        if key == TARGETS:
            return local_count * step.mean_weight * step.scale_of_a_weight
        return local_count * record.num_microbatches / record.counts[key]

    def _add_distillation(
        self,
        parts: dict[str, Tensor],
        live: dict[str, Tensor],
        keys: dict[str, str],
        step: ForwardPass,
    ) -> None:
        teacher = self.options.teacher
        assert teacher is not None
        if "distillation" in keys:
            raise MaskingError("the model's loss has an entry 'distillation' already; rename it")
        if not step.microbatch.num_targets:
            return
        student = scored_logits(step.outputs, step.microbatch, is_sparse=step.microbatch.is_sparse)
        losses = teacher.losses(student, step.batch, step.microbatch)
        factors = step.microbatch.target_weights * step.scale_of_a_weight
        live["distillation"] = (factors.to(losses, non_blocking=True) * losses).sum()
        for name in parts:
            if keys[name] in (TARGETS, WEIGHT, SEQUENCES):
                parts[name] = (1 - teacher.alpha) * parts[name]
        parts["distillation"] = teacher.alpha * live["distillation"]

    def _add_up(self, parts: list[Tensor], dead: list[Tensor], step: ForwardPass) -> Tensor:
        """Return a fresh tensor, as Composer multiplies the total in place."""
        total = dead[0].new_zeros((), dtype=torch.float32) if not parts else sum(parts, start=0.0)
        if any(not value.requires_grad for value in dead):
            # A model's own guard returned a constant, and the ranks would wait for its gradients.
            dead = [*dead, *tensors_in(step.outputs)]
        if dead:
            total = total + silent_zero(dead, live=parts)
        if not parts and step.record.counts[TARGETS]:
            # SAM takes a rank's loss of exactly 0 for a failure, and skips the second pass that
            # the other ranks wait for. This is far below anything that a log can show.
            total = total + 1e-30
        assert isinstance(total, Tensor)
        return total


def _scalar(value: Tensor) -> Tensor:
    return value.reshape(()).to(widest_float(value))
