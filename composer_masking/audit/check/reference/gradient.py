"""The whole batch's gradient, one row at a time, without the Trainer or the step."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from composer_masking.audit.check.reference import world
from composer_masking.audit.check.reference.entries import Entry, Rows, classify_entries
from composer_masking.audit.check.reference.model import (
    ModelUnderTest,
    cross_entropies,
    logits_of,
    router_logits,
)
from composer_masking.audit.check.reference.picking import pick_rows, without_trailing_padding
from composer_masking.audit.check.reference.shares import ROWS, SEQUENCES, TARGETS, Shares
from composer_masking.batches import by_name


@dataclass
class Measurement:
    """A step's gradient, and its losses by name."""

    gradient: Tensor
    losses: dict[str, float]
    #: For a mean whose values cancel, their mean size, which its rounding goes with.
    magnitudes: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class _Part:
    """Some of a named loss: what it adds to the log, and what to the gradient."""

    name: str
    logged: float
    trained: Tensor | None
    coefficient: float


def read_gradient(model: torch.nn.Module) -> Tensor:
    """Return the model's whole gradient as one vector on the CPU."""
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    gradients = [
        torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        for parameter in parameters
    ]
    whole = (
        gradient.full_tensor() if isinstance(gradient, DTensor) else gradient
        for gradient in gradients
    )
    return torch.cat([gradient.detach().flatten().float().cpu() for gradient in whole])


def take_gradient(model: torch.nn.Module) -> Tensor:
    gradient = read_gradient(model)
    model.zero_grad(set_to_none=True)
    return gradient


class GradientReference:
    """The right answer for one step. Each rank holds its own rows, and all ranks must call."""

    def __init__(self, batch: Any, subject: ModelUnderTest, teacher: Any = None) -> None:
        self.subject, self.teacher = subject, teacher
        self.shares = Shares(batch, subject)
        self.shift = int(subject.rule.shifts(by_name(batch, subject.declared.target_key)))
        self.entries: dict[str, Entry] = {}
        if not subject.is_plain:
            self.entries = classify_entries(subject, self.shares)

    @property
    def logged_unweighted(self) -> list[str]:
        return [name for name, entry in self.entries.items() if self._is_logged_unweighted(entry)]

    def measure(self, *, unpadded: bool = False) -> Measurement:
        """Compute the gradient. ``unpadded`` drops trailing padding, so other kernels run."""
        subject, shares = self.subject, self.shares
        # Flash attention keeps a packed row's documents apart only if it meets no padding.
        unpadded |= getattr(subject.config, "_attn_implementation", None) == "flash_attention_2"
        losses: dict[str, float] = defaultdict(float)
        self._choices = self._count_choices()
        for row in range(len(shares.scored)):
            rows = Rows(shares.inputs, shares.for_loss).pick([row], len(shares.scored))
            if unpadded and self.shift and subject.is_stock:
                rows = Rows(*map(without_trailing_padding, (rows.inputs, rows.for_loss)))
            for parts in self._passes(rows, row):
                for part in parts:
                    losses["total"] += part.coefficient * part.logged
                    losses[part.name] += part.logged if part.name != "total" else 0
                trained = [
                    part.coefficient * part.trained
                    for part in parts
                    if part.coefficient and part.trained is not None and part.trained.requires_grad
                ]
                if trained:
                    torch.stack(trained).sum().backward()
        gradient = world.add_up(take_gradient(subject.model).to(subject.host.device))
        ranks = world.gather(dict(losses))
        names = dict.fromkeys(["total", *(name for rank in ranks for name in rank)])
        totals = {name: sum(rank.get(name, 0.0) for rank in ranks) for name in names}
        return Measurement(gradient, totals)

    def _passes(self, rows: Rows, row: int) -> Iterator[list[_Part]]:
        """Yield the row's parts of the loss, a forward pass at a time."""
        scored = self.shares.scored[row]
        if scored.any() and (self.subject.is_plain or self.teacher is not None):
            yield list(self._parts_from_logits(rows.inputs, row))
        if self._choices is not None:
            yield [self._router_part(rows.inputs, self._choices)]
        if any(self.shares.of[entry.over][row].any() for entry in self.entries.values()):
            yield list(self._own_parts(rows, row))
        if self.shares.are_equal or not any(entry.is_even for entry in self.entries.values()):
            return
        # A mean over targets that all have one weight needs no weights.
        shares = self.shares.of_targets[row]
        for share in shares[scored].unique().tolist():
            group = (shares == share)[None, : _width(rows, self.subject)]
            _, values = rows.scoring(group.double(), self.subject).run(self.subject)
            yield [
                self._part(name, share * int(group.sum()) * values[name].float().sum(), entry)
                for name, entry in self.entries.items()
                if entry.is_even
            ]

    def _routed(self, inputs: Any) -> tuple[Tensor, int]:
        """Return a row's probabilities, as (layers × tokens, experts), and a token's choices."""
        with router_logits(self.subject.model) as passes, self.subject.on_device(inputs) as batch:
            logits_of(self.subject.model, batch)
        ((logits, top_k),) = passes
        return logits.flatten(0, 1).softmax(1), top_k

    @torch.no_grad()
    def _count_choices(self) -> tuple[Tensor, int] | None:
        """Return each expert's share of all ranks' routed tokens, and their number."""
        if not self.subject.router_coefficient:
            return None
        counts, num_rows = [], len(self.shares.scored)
        for row in range(num_rows):
            shares, top_k = self._routed(pick_rows(self.shares.inputs, [row], num_rows))
            counts.append(shares.topk(top_k).indices.flatten().bincount(minlength=shares.shape[1]))
        total = torch.stack(world.gather(torch.stack(counts).sum(0).cpu())).sum(0)
        return total * top_k / total.sum(), int(total.sum()) // top_k

    def _router_part(self, inputs: Any, choices: tuple[Tensor, int]) -> _Part:
        (fractions, num_routed), (shares, _) = choices, self._routed(inputs)
        value = len(fractions) * (shares.sum(0) * fractions.to(shares)).sum() / num_routed
        value = self.subject.router_coefficient * value
        return _Part("router", value.item(), value, 1.0)

    def _parts_from_logits(self, inputs: Any, row: int) -> Iterator[_Part]:
        subject, declared = self.subject, self.subject.declared
        columns = self.shares.scored[row].nonzero()[:, 0]

        def scored_logits(model: Any) -> Tensor:
            with subject.on_device(inputs) as batch:
                logits = logits_of(model, batch)
            return logits.reshape(-1, logits.shape[-1])[columns - self.shift].float()

        def weighed(name: str, losses: Tensor, coefficient: float) -> _Part:
            value = (self.shares.of_targets[row, columns].to(losses) * losses).sum()
            return _Part(name, value.item(), value, coefficient)

        logits = scored_logits(subject.model)
        if subject.is_plain:
            losses = cross_entropies(logits, inputs["labels"][0, columns])
            yield weighed("cross_entropy", losses, 1 - declared.alpha)
        if self.teacher is not None:
            with torch.no_grad():
                frozen = scored_logits(self.teacher)
            if frozen.shape != logits.shape:
                tokenizers = (
                    getattr(model, "tokenizer", None) for model in (subject.model, self.teacher)
                )
                real = max(len(tokenizer) for tokenizer in tokenizers if tokenizer is not None)
                logits, frozen = logits[:, :real], frozen[:, :real]
            learnt, taught = (
                (scores / declared.temperature).log_softmax(-1) for scores in (logits, frozen)
            )
            divergences = _divergence(declared.divergence, taught, learnt)
            yield weighed("distillation", declared.temperature**2 * divergences, declared.alpha)

    def _own_parts(self, rows: Rows, row: int) -> Iterator[_Part]:
        # On one row, each entry is that row's mean, which its share makes a sum.
        _, values = rows.run(self.subject)
        for name, entry in self.entries.items():
            shares, value = self.shares.of[entry.over][row], values[name].float().flatten()
            if not shares.any():
                continue
            if entry.is_per_label:
                counted = shares.nonzero()[:, 0]
                yield self._part(name, (shares[counted].to(value) * value[counted]).sum(), entry)
            elif not entry.is_even or self.shares.are_equal:
                yield self._part(name, float(shares.sum()) * value.sum(), entry)
            elif self._is_logged_unweighted(entry):
                logged = self.shares.mean * int(shares.count_nonzero()) * value.item()
                yield _Part(name, logged, None, self._coefficient(entry))

    def _part(self, name: str, value: Tensor, entry: Entry) -> _Part:
        logged = 0.0 if self._is_logged_unweighted(entry) else value.item()
        return _Part(name, logged, value, self._coefficient(entry))

    def _is_logged_unweighted(self, entry: Entry) -> bool:
        return entry.is_even and not (entry.is_cross_entropy or self.shares.are_equal)

    def _coefficient(self, entry: Entry) -> float:
        gives_way = entry.over in (TARGETS, SEQUENCES, ROWS)
        return entry.is_trained * (1 - self.subject.declared.alpha * gives_way)


def _divergence(kind: str, taught: Tensor, learnt: Tensor) -> Tensor:
    def from_to(first: Tensor, second: Tensor) -> Tensor:
        return (first.exp() * (first - second).where(first.exp() > 0, 0)).sum(-1)

    if kind == "jensen_shannon":
        middle = ((taught.exp() + learnt.exp()) / 2).clamp(min=1e-37).log()
        return (from_to(taught, middle) + from_to(learnt, middle)) / 2
    return from_to(taught, learnt) if kind == "forward_kl" else from_to(learnt, taught)


def _width(rows: Rows, subject: ModelUnderTest) -> int:
    return by_name(rows.inputs, subject.declared.target_key)["labels"].numel()
