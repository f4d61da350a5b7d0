"""Find out what a scalar loss is a mean over, where the user has not declared it.

Each answer is read from the autograd graph, or measured by running the model. Values are compared
only for equality up to rounding. What neither can settle is refused, with the line to add.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from composer_masking.batches import by_name
from composer_masking.config import MeanOver, Unit, WeightingOptions
from composer_masking.errors import MaskingError
from composer_masking.heads.base import Head, HeadOutput, LossSpec, Predictions
from composer_masking.hosts.composer.guards import DeferredErrors, RetryReason
from composer_masking.hosts.composer.outputs import LazyOutputs
from composer_masking.loss import Edge, Node, edge_of, nodes_behind, rounding_error
from composer_masking.models.driver import ModelDriver
from composer_masking.plan.columns import take_rows
from composer_masking.plan.layout import Microbatch
from composer_masking.plan.plan import Plan
from composer_masking.reductions import SEQUENCE_MARK

LONE_ENTRY = "loss"

# Runs the model and its loss on a batch, with this loss_mask if one is given, and leaves no trace.
# It returns None if the model cannot run like that.
DryRun = Callable[[Any, Tensor | None], Any]


@dataclass(frozen=True)
class ForwardPass:
    """One microbatch after the model has run on it."""

    plan: Plan
    microbatch: Microbatch
    driver: ModelDriver
    head: Head
    outputs: Any
    loss_mask: Tensor | None  # The weights as the model's own loss got them, if it did.
    deferred: DeferredErrors
    #: As in LossSpec.
    own_coefficient: float | None = 1.0

    def head_output(self) -> HeadOutput:
        if isinstance(self.outputs, LazyOutputs):
            return self.outputs.predictions
        return self.head.read(self.outputs, self.microbatch, LossSpec())

    def predictions(self) -> Predictions:
        if not isinstance(output := self.head_output(), Predictions):
            raise MaskingError(
                "the logits were not kept", "set chunk_logits: false in skip_masked_tokens"
            )
        return output

    def predictions_if_any(self) -> Predictions | None:
        try:
            return self.predictions()
        except MaskingError:
            return None


@dataclass(frozen=True)
class Mean:
    """What a scalar loss is a mean over."""

    over: MeanOver
    #: Over the targets only: whether it gives them all the same weight, whatever loss_mask says.
    is_even: bool = False


EVEN_MEAN = Mean(Unit.TARGETS, is_even=True)


class LossInference:
    """What has been learnt about one model's loss. It lasts for a fit."""

    def __init__(self, weighting: WeightingOptions) -> None:
        self.weighting = weighting
        self._is_per_row: dict[str, bool] = {}
        self._means: dict[tuple[str, bool], Mean] = {}
        self._is_cross_entropy: dict[str, bool] = {}
        self._measured_for_weights: set[str] = set()
        self._to_measure_for_weights: dict[str, bool] = {}  # Whether each one is trained.

    def is_per_row(self, name: str, value: Tensor, forward: ForwardPass) -> bool:
        """Tell one loss per row from a scalar, which look alike in a microbatch of one row."""
        num_rows = len(forward.microbatch.row_counts)
        is_per_row = value.shape == (num_rows,)
        is_over_targets = self.weighting.over(name) in (None, Unit.TARGETS)
        if not (is_over_targets and forward.microbatch.targets):
            return is_per_row  # On one row, the two readings then come to the same.
        if is_per_row and num_rows == 1:
            if name not in self._is_per_row:
                forward.deferred.request_retry(
                    RetryReason.SHAPE,
                    MaskingError(
                        f"the model's loss {name!r} has shape (1,) for one row, which may be a "
                        "scalar or that row's loss",
                        f"return a scalar of shape (), or add terms: {{{name}: sequences}}",
                    ),
                )
            return self._is_per_row.get(name, False)
        if self._is_per_row.setdefault(name, is_per_row) != is_per_row:
            raise MaskingError(
                f"the model's loss {name!r} is a scalar for some microbatches and one loss per row "
                "for others",
                "do not squeeze() the rows away",
            )
        return is_per_row

    def mean_of(self, name: str, value: Tensor, forward: ForwardPass) -> Mean:
        """Return what a scalar is, where ``terms`` leaves it a mean over the targets."""
        if not (forward.driver.has_own_loss and forward.microbatch.targets):
            return EVEN_MEAN
        known = (name, forward.loss_mask is not None)
        if known not in self._means:
            mean = self._read_graph(name, value, forward)
            if mean is None:
                return EVEN_MEAN  # The step will be run again.
            self._means[known] = mean
        is_unproven = self._means[known].is_even and name not in self._measured_for_weights
        if (
            is_unproven
            and forward.loss_mask is not None
            and self._num_weights(forward.microbatch) > 1
        ):
            self._to_measure_for_weights[name] = value.requires_grad
            forward.deferred.retry_reasons |= RetryReason.WEIGHTS
        return self._means[known]

    def is_cross_entropy(self, name: str, matches: Tensor) -> bool:
        """Return whether an entry is the cross-entropy. That waits for the device only once."""
        if name not in self._is_cross_entropy:
            self._is_cross_entropy[name] = bool(matches)
        return self._is_cross_entropy[name]

    def measure(
        self, retry_reasons: RetryReason, run: DryRun, plan: Plan, deferred: DeferredErrors
    ) -> bool:
        """Measure what any rank has asked for, and return whether the step must run again."""
        if retry_reasons & RetryReason.SHAPE:
            first = plan.microbatches[0]
            loss = run(take_rows(first.batch, [0, 0], len(first.row_counts)), None)
            for name, value in ({} if loss is None else name_entries(loss)).items():
                if value.ndim == 1:
                    self._is_per_row[name] = len(value) == 2
        return bool(retry_reasons & RetryReason.INVALIDATES_THE_STEP) or self._measure_weights(
            run, plan, deferred
        )

    def _read_graph(self, name: str, value: Tensor, forward: ForwardPass) -> Mean | None:
        predictions = forward.predictions_if_any()
        logits = edge_of(predictions.logits) if predictions and predictions.has_classes else None

        def is_logits(edge: Edge) -> bool:
            return edge == logits

        def is_mask(node: Node) -> bool:
            leaf = getattr(node, "variable", None)
            return leaf is not None and leaf is forward.loss_mask

        certain = nodes_behind([value], lambda edge: is_logits(edge) or is_opaque(edge[0]))
        reductions = {node.metadata.get(SEQUENCE_MARK.KEY) for node in certain} - {None}
        if reductions and self.weighting.reduction not in {"token_mean", *reductions}:
            raise MaskingError(
                f"the model's loss {name!r} is a {reductions.pop()}, but reduction is "
                f"{self.weighting.reduction!r}",
                "set the reduction in one place",
            )
        if reductions:
            return Mean(Unit.SEQUENCES)
        applies_weights = any(map(is_mask, certain))
        hidden = nodes_behind([value], is_logits) - certain
        may_be_otherwise = (
            (SEQUENCE_MARK.was_compiled and any(map(is_opaque, hidden)))
            or any(SEQUENCE_MARK.KEY in node.metadata for node in hidden)
            or (not applies_weights and any(map(is_mask, hidden)))
        )
        is_left_to_terms = (
            forward.deferred.retried & RetryReason.GRAPH and name in self.weighting.terms
        )
        if may_be_otherwise and not is_left_to_terms:
            forward.deferred.request_retry(
                RetryReason.GRAPH,
                MaskingError(
                    f"cannot tell what the model's loss {name!r} is a mean over, as its graph is "
                    "hidden",
                    f"add terms: {{{name}: sequences}}, or loss_mask if it applies that itself, or "
                    "else loss_generating",
                ),
            )
            return None
        return Mean(Unit.TARGETS, is_even=not applies_weights)

    def _measure_weights(self, run: DryRun, plan: Plan, deferred: DeferredErrors) -> bool:
        # An entry that applies loss_mask off the graph would get the weights a second time.
        microbatch = max(plan.microbatches, key=self._num_weights)
        even = (microbatch.weights != 0).float()
        if (shape := self._row_mask_shape(microbatch)) is not None:
            even = even.reshape(len(even), -1).amax(1).view(shape)
        uneven = even.clone()
        uneven.view(-1)[even.argmax()] *= 1000
        losses = [run(microbatch.batch, weights) for weights in (even, even, uneven)]
        pending, self._to_measure_for_weights = self._to_measure_for_weights, {}
        self._measured_for_weights.update(pending)
        is_void = False
        for name, is_trained in pending.items():
            declare = f"declare it with terms: {{{name}: loss_mask}}"
            if any(loss is None or name not in name_entries(loss) for loss in losses):
                deferred.warn(
                    f"could not run the model without gradients to see whether its loss {name!r} "
                    "applies a detached loss_mask",
                    f"if it does, {declare}",
                )
                continue
            first, again, other = (name_entries(loss)[name] for loss in losses)
            noise = 4 * (again - first).abs() + rounding_error(first, first.abs())
            if (other - first).abs() > noise:
                problem = f"the model's loss {name!r} applies loss_mask after detaching it"
                deferred.refuse(MaskingError(problem, f"use it as it is, or {declare}"), is_trained)
                self._means[name, True], is_void = Mean(Unit.TARGETS), True
        return is_void

    def _row_mask_shape(self, microbatch: Microbatch) -> torch.Size | None:
        """Return the shape of the loss_mask that the model gets, if that has one weight per row."""
        mask = by_name(microbatch.batch, self.weighting.target_key).get("loss_mask")
        if mask is None or self.weighting.reduction == "sequence_mean":
            return None
        return None if mask.shape == microbatch.weights.shape else mask.shape

    def _num_weights(self, microbatch: Microbatch) -> float:
        is_per_row = self._row_mask_shape(microbatch) is not None
        return microbatch.counts.rows if is_per_row else microbatch.counts.targets


def is_opaque(node: Node) -> bool:
    """Return whether a node ties each output to all of its inputs, as compiled code does."""
    if not isinstance(node, BackwardCFunction):
        return False
    function: Any = node
    return function.name() == "CompiledFunctionBackward" or len(function._input_metadata) > 1


def traced_loss_mask(
    driver: ModelDriver, plan: Plan, microbatch: Microbatch, batch: Any, device: torch.device
) -> Tensor | None:
    """Return weights that ask for a gradient, so that the graph shows which entries used them."""
    if not (driver.has_own_loss and isinstance(batch, Mapping)):
        return None
    if plan.reduction == "sequence_mean":
        weights = microbatch.weights.float().to(device, non_blocking=True)
    elif not plan.has_equal_weights and batch.get("loss_mask") is not None:
        weights = batch["loss_mask"]
    else:
        return None
    return (weights if weights.is_floating_point() else weights.float()).detach().requires_grad_()


def inject_loss_mask(batch: Any, weights: Tensor | None, *, to: Literal["forward", "loss"]) -> Any:
    """Return the batch with the weights as its ``loss_mask``. A forward() gets no new key."""
    if weights is None or (batch.get("loss_mask") is None) == (to == "forward"):
        return batch
    return {**batch, "loss_mask": weights}


def name_entries(loss: Any) -> dict[str, Tensor]:
    """Name the entries as Composer logs them."""
    if isinstance(loss, Mapping):
        entries = dict(loss)
    elif isinstance(loss, tuple | list):
        entries = {f"loss{position}": value for position, value in enumerate(loss)}
    else:
        entries = {LONE_ENTRY: loss}
    if not entries:
        raise MaskingError("the model's loss is empty", "return at least one tensor")
    for name, value in entries.items():
        if not isinstance(value, Tensor):
            raise MaskingError(f"the model's loss {name!r} is {value!r}", "return a tensor")
    return entries
