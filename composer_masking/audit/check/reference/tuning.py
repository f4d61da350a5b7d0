"""The right answer for DPO, KTO, PPO and GRPO: one example at a time, and the loss in float64.

The samples and their rewards are the trainer's. All else is worked out again.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch
import torch.nn.functional as F
from composer.utils import dist
from torch import Tensor

from composer_masking.audit.check.reference.gradient import Measurement, take_gradient
from composer_masking.audit.check.reference.shares import Shares
from composer_masking.audit.check.reference.subject import Subject, logits_of


@dataclass(frozen=True)
class Tuning:
    objective: str
    arguments: Mapping[str, Any]
    #: The reference model, if one was given.
    frozen: Any
    #: Otherwise, each trained parameter with the value that it had when the run started.
    start: Sequence[tuple[Tensor, Tensor]]
    value_head: Tensor | None
    max_seq_len: int


@dataclass
class _Example:
    row: int  # Its row's place in the global batch.
    prompt: list[int]
    answer: list[int]
    weights: Tensor
    row_weight: float
    is_desirable: bool
    reward: float
    logprobs: Any = None
    frozen: Any = None
    values: Any = None


class TuningReference:
    """Each rank holds its own rows, and all ranks must call."""

    logged_unweighted: list[str] = []
    entries: dict[str, Any] = {}
    teacher = None

    def __init__(self, batch: Any, subject: Subject, tuning: Tuning) -> None:
        self.subject, self.tuning, self.shares = subject, tuning, Shares(batch, subject)
        self.shift = int(subject.rule.shift_labels)
        self._batch = batch
        #: The sum of the reference model's log-probabilities on all ranks, once measured.
        self.reference_logprob = 0.0

    def measure(self, *, unpadded: bool = False) -> Measurement:
        mine = list(self._examples())
        with torch.no_grad():
            for each in mine:
                each.logprobs, each.values = self._run(each.prompt, each.answer, each.weights)
                each.frozen = self._run_frozen(each.prompt, each.answer, each.weights)
        ranks = dist.all_gather_object(mine)
        mine, everything = ranks[dist.get_global_rank()], [e for rank in ranks for e in rank]
        self.reference_logprob = sum(float(each.frozen.sum()) for each in everything)
        for each in everything:
            each.logprobs.requires_grad_()
            each.values.requires_grad_()
        is_preference = self.tuning.objective in ("dpo", "kto")
        losses = self._preferences(everything, mine) if is_preference else self._policy(everything)
        (losses["total"] + sum(0 * (e.logprobs + e.values).sum() for e in everything)).backward()
        for each in mine:
            logprobs, values = self._run(each.prompt, each.answer, each.weights)
            (logprobs @ each.logprobs.grad + values @ each.values.grad).backward()
        gradient = self.subject.state.device.tensor_to_device(take_gradient(self.subject.model))
        dist.all_reduce(gradient)
        magnitudes = dict.fromkeys(["policy", "total"], float(losses.pop("magnitude", 0)))
        logged = {name: float(each) for name, each in losses.items()}
        return Measurement(gradient.cpu(), logged, magnitudes)

    def _examples(self) -> Iterator[_Example]:
        batch, weights = self._batch, self.subject.rule.weights(self._batch).double()
        rows = ((batch["num_samples"] > 0).cumsum(0) - 1) * dist.get_world_size()
        for at in weights.any(1).nonzero()[:, 0].tolist():
            scored = weights[at].nonzero()[:, 0]
            span = slice(int(scored[0]) * self.shift, int(scored[-1]) + 1)
            tokens = batch["input_ids"][at][batch["attention_mask"][at].bool()]
            yield _Example(
                row=int(rows[at]) + dist.get_global_rank(),
                prompt=(tokens[: span.start] if self.shift else tokens).tolist(),
                answer=(tokens if self.shift else batch["labels"][at])[span].tolist(),
                weights=weights[at, span],
                row_weight=float(batch["row_weight"][at]) if "row_weight" in batch else 1.0,
                is_desirable="desirable" in batch and bool(batch["desirable"][at]),
                reward=float(batch["reward"][at]) if "reward" in batch else 0.0,
            )

    def _run(
        self, prompt: list[int], answer: list[int], weights: Tensor, model: Any = None
    ) -> tuple[Tensor, Tensor]:
        """The log-probability and the value at each of the answer's tokens; 0 without weight."""
        tokens = torch.tensor([prompt + answer[:-1] if self.shift else prompt])
        inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
        if self.shift:
            inputs["sequence_id"] = 0 * tokens
        else:
            start = int(self._batch["decoder_input_ids"][0, 0])
            inputs["decoder_input_ids"] = torch.tensor([[start, *answer[:-1]]])
        states: list[Tensor] = []
        head = self.subject.transformer.get_output_embeddings()
        hook = head.register_forward_pre_hook(lambda _, args: states.append(args[0]))
        with hook, self.subject.on_device(inputs) as batch:
            logits = logits_of(model or self.subject.model, batch)[0, -len(answer) :].float()
        logits = logits / self.tuning.arguments.get("temperature", 1.0)
        logprobs = logits.log_softmax(-1)[range(len(answer)), answer].double().cpu() * (
            weights != 0
        )
        if self.tuning.value_head is None or model is not None:
            return logprobs, torch.zeros_like(logprobs)
        head_weights, hidden = self.tuning.value_head.double(), states[-1][0, -len(answer) :]
        return logprobs, hidden.double().cpu() @ head_weights[:-1] + head_weights[-1]

    def _run_frozen(self, prompt: list[int], answer: list[int], weights: Tensor) -> Tensor:
        def swap() -> None:
            for parameter, other in self.tuning.start:
                parameter.data, other.data = other.data, parameter.data

        swap()
        try:
            return self._run(prompt, answer, weights, self.tuning.frozen or self.subject.model)[0]
        finally:
            swap()

    def _preferences(self, examples: list[_Example], mine: list[_Example]) -> dict[str, Tensor]:
        settings, name = self.tuning.arguments, self.tuning.objective
        beta, rows = settings["beta"], self._by_row(examples)
        baseline = self._baseline(rows, mine) if name == "kto" else 0.0

        def log_ratio(each: _Example) -> Tensor:
            return (each.weights / each.row_weight) @ (each.logprobs - each.frozen)

        def loss_of(row: list[_Example]) -> Tensor:
            if name == "dpo":
                margin, doubt = (
                    beta * (log_ratio(row[0]) - log_ratio(row[1])),
                    settings.get("label_smoothing", 0),
                )
                return -(1 - doubt) * F.logsigmoid(margin) - doubt * F.logsigmoid(-margin)
            sides = [
                settings.get("desirable_weight" if each.is_desirable else "undesirable_weight", 1)
                * (
                    1
                    - torch.sigmoid(
                        (1 if each.is_desirable else -1) * beta * (log_ratio(each) - baseline)
                    )
                )
                for each in row
            ]
            return torch.stack(sides).mean()

        counted = [row for row in rows if name == "kto" or len(row) == 2]
        zero = torch.zeros((), dtype=torch.float64, requires_grad=True)
        total = sum((row[0].row_weight * loss_of(row) for row in counted), zero)
        losses = {name: total / (sum(row[0].row_weight for row in counted) or 1)}
        chosen = [each for each in examples if each.is_desirable]
        cross_entropy = sum((-each.weights @ each.logprobs for each in chosen), zero)
        cross_entropy = cross_entropy / (sum(float(each.weights.sum()) for each in chosen) or 1)
        total = losses[name] + settings["chosen_weight"] * cross_entropy
        return {**losses, "chosen_cross_entropy": cross_entropy, "total": total}

    def _by_row(self, examples: list[_Example]) -> list[list[_Example]]:
        ordered = sorted(examples, key=lambda each: each.row)
        return [list(row) for _, row in groupby(ordered, lambda each: each.row)]

    def _baseline(self, rows: list[list[_Example]], mine: list[_Example]) -> float:
        ratios, own = [], set(map(id, mine))
        for row, following in zip(rows, rows[1:] + rows[:1], strict=True):
            for side, each in enumerate(row if len(rows) > 1 and id(row[0]) in own else []):
                other = following[side % len(following)]
                room = max(self.tuning.max_seq_len - len(each.prompt) * self.shift, 0)
                pair = each.prompt, other.answer[:room], other.weights[:room]
                with torch.no_grad():
                    ratios += (
                        [float((self._run(*pair)[0] - self._run_frozen(*pair)).sum())]
                        if room
                        else []
                    )
        everyones = [ratio for rank in dist.all_gather_object(ratios) for ratio in rank]
        return max(sum(everyones) / max(len(everyones), 1), 0.0)

    def _policy(self, examples: list[_Example]) -> dict[str, Tensor]:
        settings, reduction = self.tuning.arguments, self.subject.declared.reduction

        def mean(values: list[Tensor]) -> Tensor:
            sums = torch.stack([e.weights @ v for e, v in zip(examples, values, strict=True)])
            counts = torch.stack([each.weights.sum() for each in examples])
            if reduction == "token_mean":
                return sums.sum() / counts.sum()
            return (sums / counts if reduction == "sequence_mean" else sums).mean()

        if self.tuning.objective == "grpo":
            groups = {
                id(each): [one.reward for one in row]
                for row in self._by_row(examples)
                for each in row
            }
            rewards = [torch.tensor(groups[id(each)], dtype=torch.float64) for each in examples]
            pairs = zip(examples, rewards, strict=True)
            advantages = [(e.reward - group.mean()) / (group.std() + 1e-4) for e, group in pairs]
            gaps = [each.frozen - each.logprobs for each in examples]
            name, weight, other = "kl", settings["kl_weight"], mean([e.exp() - e - 1 for e in gaps])
        else:
            advantages = [self._advantages(each) for each in examples]
            errors = [
                e.values - e.values.detach() - a for e, a in zip(examples, advantages, strict=True)
            ]
            name, weight, other = (
                "value",
                settings.get("value_weight", 0.1),
                mean([e**2 / 2 for e in errors]),
            )
            together = torch.cat(advantages)
            advantages = [
                (e - together.mean()) / (together.var() + 1e-8).sqrt() for e in advantages
            ]
        ratios = [(each.logprobs - each.logprobs.detach()).exp() for each in examples]
        surrogates = [-a * ratio for a, ratio in zip(advantages, ratios, strict=True)]
        policy, size = mean(surrogates), mean([each.abs() for each in surrogates])
        return {"policy": policy, name: other, "total": policy + weight * other, "magnitude": size}

    def _advantages(self, example: _Example) -> Tensor:
        settings, values = self.tuning.arguments, example.values.detach()
        gamma, lam = settings.get("gamma", 1.0), settings.get("lam", 0.95)
        rewards = settings["kl_weight"] * (example.frozen - example.logprobs.detach())
        rewards[-1] += example.reward
        surprises = rewards + gamma * F.pad(values[1:], (0, 1)) - values
        ahead = torch.arange(len(values))[None] - torch.arange(len(values))[:, None]
        return ((gamma * lam) ** ahead.clamp(min=0).double() * (ahead >= 0)) @ surprises
