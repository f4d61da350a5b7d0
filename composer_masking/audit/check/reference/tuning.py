"""The right answer for each objective: one example at a time, and the loss in float64.

The samples and their rewards are the trainer's. All else is worked out again.
"""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from composer_masking.audit.check.reference import world
from composer_masking.audit.check.reference.gradient import Measurement, take_gradient
from composer_masking.audit.check.reference.model import ModelUnderTest, logits_of
from composer_masking.audit.check.reference.shares import Shares
from composer_masking.errors import MaskingError

_PREFERENCES = ("dpo", "kto", "ipo", "simpo")


@dataclass(frozen=True)
class Tuning:
    """What the reference needs to know of a run with an objective."""

    objective: str
    arguments: Mapping[str, Any]
    #: The reference model, if one was given.
    frozen: Any
    #: Otherwise, each trained parameter with the value that it had when the run started.
    start: Sequence[tuple[Tensor, Tensor]]
    value_head: Tensor | None
    max_seq_len: int
    #: The user's own loss per pair, if that is the objective.
    function: Any = None


@dataclass
class _Answer:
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
    """The right answer for one step of an objective. All ranks must make each call."""

    logged_unweighted: list[str] = []
    entries: dict[str, Any] = {}
    teacher = None

    def __init__(self, batch: Any, subject: ModelUnderTest, tuning: Tuning) -> None:
        if not (tuning.function or tuning.objective in (*_PREFERENCES, "ppo", "grpo")):
            raise MaskingError(
                f"no verdict: check has no second opinion on the objective {tuning.objective!r}"
            )
        self.subject, self.tuning, self.shares = subject, tuning, Shares(batch, subject)
        self.shift = int(subject.rule.shift_labels)
        self._batch, self._vocabulary = batch, _real_vocabulary(subject.model, tuning.frozen)
        #: The sum of the reference model's log-probabilities on all ranks, once measured.
        self.reference_logprob = 0.0

    def measure(self, *, unpadded: bool = False) -> Measurement:
        mine = list(self._examples())
        with torch.no_grad():
            for example in mine:
                example.logprobs, example.values = self._run(
                    example.prompt, example.answer, example.weights
                )
                example.frozen = self._run_frozen(example.prompt, example.answer, example.weights)
        ranks = world.gather(mine)
        mine = ranks[world.rank()]
        everything = [example for rank in ranks for example in rank]
        self.reference_logprob = sum(float(example.frozen.sum()) for example in everything)
        for example in everything:
            example.logprobs.requires_grad_()
            example.values.requires_grad_()
        is_preference = self.tuning.function or self.tuning.objective in _PREFERENCES
        losses = self._preferences(everything, mine) if is_preference else self._policy(everything)
        (
            losses["total"]
            + sum(0 * (example.logprobs + example.values).sum() for example in everything)
        ).backward()
        for example in mine:
            logprobs, values = self._run(example.prompt, example.answer, example.weights)
            (logprobs @ example.logprobs.grad + values @ example.values.grad).backward()
        gradient = world.add_up(take_gradient(self.subject.model).to(self.subject.host.device))
        magnitudes = dict.fromkeys(["policy", "total"], float(losses.pop("magnitude", 0)))
        logged = {name: float(loss) for name, loss in losses.items()}
        return Measurement(gradient, logged, magnitudes)

    def _examples(self) -> Iterator[_Answer]:
        batch, weights = self._batch, self.subject.rule.weights(self._batch).double()
        rows = ((batch["num_samples"] > 0).cumsum(0) - 1) * world.size()
        for at in weights.any(1).nonzero()[:, 0].tolist():
            scored = weights[at].nonzero()[:, 0]
            span = slice(int(scored[0]) * self.shift, int(scored[-1]) + 1)
            tokens = batch["input_ids"][at][batch["attention_mask"][at].bool()]
            yield _Answer(
                row=int(rows[at]) + world.rank(),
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
        """Return each answer token's log-probability and value, or 0 where it has no weight."""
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
        logits = logits[:, : self._vocabulary] / self.tuning.arguments.get("temperature", 1.0)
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

    def _preferences(self, examples: list[_Answer], mine: list[_Answer]) -> dict[str, Tensor]:
        settings, name = self.tuning.arguments, self.tuning.objective
        name = "pair" if self.tuning.function else name
        beta, rows = settings["beta"], self._by_row(examples)
        baseline = self._baseline(rows, mine) if name == "kto" else 0.0

        def log_ratio(each: _Answer) -> Tensor:
            return (each.weights / each.row_weight) @ (each.logprobs - each.frozen)

        def loss_of(row: list[_Answer]) -> Tensor:
            if name == "dpo":
                margin = beta * (log_ratio(row[0]) - log_ratio(row[1]))
                smoothing = settings["label_smoothing"]
                return -(1 - smoothing) * F.logsigmoid(margin) - smoothing * F.logsigmoid(-margin)
            if name == "ipo":
                return (log_ratio(row[0]) - log_ratio(row[1]) - 0.5 / beta).square()
            if name == "simpo":
                won, lost = (each.weights @ each.logprobs / each.weights.sum() for each in row)
                return F.softplus(settings["gamma"] - beta * (won - lost), threshold=1e3)
            if name == "pair":
                return self._own_loss(row)
            sides = [
                settings["desirable_weight" if example.is_desirable else "undesirable_weight"]
                * (
                    1
                    - torch.sigmoid(
                        (1 if example.is_desirable else -1) * beta * (log_ratio(example) - baseline)
                    )
                )
                for example in row
            ]
            return torch.stack(sides).mean()

        counted = [row for row in rows if name == "kto" or len(row) == 2]
        zero = torch.zeros((), dtype=torch.float64, requires_grad=True)
        total = sum((row[0].row_weight * loss_of(row) for row in counted), zero)
        losses = {name: total / (sum(row[0].row_weight for row in counted) or 1)}
        chosen = [example for example in examples if example.is_desirable]
        cross_entropy = sum((-example.weights @ example.logprobs for example in chosen), zero)
        cross_entropy = cross_entropy / (
            sum(float(example.weights.sum()) for example in chosen) or 1
        )
        total = losses[name] + settings["chosen_weight"] * cross_entropy
        return {**losses, "chosen_cross_entropy": cross_entropy, "total": total}

    def _own_loss(self, pair: list[_Answer]) -> Tensor:
        sums = {}
        for side, example in zip(("chosen", "rejected"), pair, strict=True):
            weights = example.weights[None] / example.row_weight
            sums[side], sums[f"{side}_length"] = weights @ example.logprobs, weights.sum(1)
            sums[f"reference_{side}"] = weights @ example.frozen
        arguments: dict[str, Any] = {}
        for name, parameter in inspect.signature(self.tuning.function).parameters.items():
            if parameter.kind == parameter.VAR_KEYWORD:
                arguments |= {key: sums[key] for key in sums if not key.startswith("reference")}
            elif name in sums or parameter.default is parameter.empty:
                arguments[name] = sums[name] if name in sums else self.tuning.arguments[name]
        return self.tuning.function(**arguments)[0]

    def _by_row(self, examples: list[_Answer]) -> list[list[_Answer]]:
        ordered = sorted(examples, key=lambda example: example.row)
        return [list(row) for _, row in groupby(ordered, lambda example: example.row)]

    def _baseline(self, rows: list[list[_Answer]], mine: list[_Answer]) -> float:
        ratios, ids = [], set(map(id, mine))
        for row, following in zip(rows, rows[1:] + rows[:1], strict=True):
            for side, example in enumerate(row if len(rows) > 1 and id(row[0]) in ids else []):
                other = following[side % len(following)]
                room = max(self.tuning.max_seq_len - len(example.prompt) * self.shift, 0)
                pair = example.prompt, other.answer[:room], other.weights[:room]
                with torch.no_grad():
                    ratios += (
                        [float((self._run(*pair)[0] - self._run_frozen(*pair)).sum())]
                        if room
                        else []
                    )
        everyones = [ratio for rank in world.gather(ratios) for ratio in rank]
        return max(sum(everyones) / max(len(everyones), 1), 0.0)

    def _policy(self, examples: list[_Answer]) -> dict[str, Tensor]:
        settings, reduction = self.tuning.arguments, self.subject.declared.reduction

        def mean(values: list[Tensor]) -> Tensor:
            sums = torch.stack(
                [example.weights @ v for example, v in zip(examples, values, strict=True)]
            )
            counts = torch.stack([example.weights.sum() for example in examples])
            if reduction == "token_mean":
                return sums.sum() / counts.sum()
            return (sums / counts if reduction == "sequence_mean" else sums).mean()

        if self.tuning.objective == "grpo":
            groups = {
                id(example): [one.reward for one in row]
                for row in self._by_row(examples)
                for example in row
            }
            rewards = [
                torch.tensor(groups[id(example)], dtype=torch.float64) for example in examples
            ]
            pairs = zip(examples, rewards, strict=True)
            advantages = [
                (example.reward - group.mean()) / (group.std() + 1e-4) for example, group in pairs
            ]
            gaps = [example.frozen - example.logprobs for example in examples]
            name = "kl"
            weight = settings["kl_weight"]
            other = mean([gap.exp() - gap - 1 for gap in gaps])
        else:
            size = torch.tensor([each.reward for each in examples], dtype=torch.float64).norm()
            scale = size / len(examples) ** 0.5 if settings["normalize_rewards"] and size else 1.0
            advantages = [self._advantages(example, scale) for example in examples]
            errors = [
                example.values - example.values.detach() - a
                for example, a in zip(examples, advantages, strict=True)
            ]
            name = "value"
            weight = settings["value_weight"]
            other = mean([error**2 / 2 for error in errors])
            together = torch.cat(advantages)
            advantages = [
                (advantage - together.mean()) / (together.var() + 1e-8).sqrt()
                for advantage in advantages
            ]
        ratios = [(example.logprobs - example.logprobs.detach()).exp() for example in examples]
        surrogates = [-a * ratio for a, ratio in zip(advantages, ratios, strict=True)]
        policy, size = mean(surrogates), mean([surrogate.abs() for surrogate in surrogates])
        return {"policy": policy, name: other, "total": policy + weight * other, "magnitude": size}

    def _advantages(self, example: _Answer, scale: Any) -> Tensor:
        settings, values = self.tuning.arguments, example.values.detach()
        gamma, lam = settings["gamma"], settings["lam"]
        rewards = settings["kl_weight"] * (example.frozen - example.logprobs.detach())
        rewards[-1] += example.reward
        surprises = rewards / scale + gamma * F.pad(values[1:], (0, 1)) - values
        ahead = torch.arange(len(values))[None] - torch.arange(len(values))[:, None]
        return ((gamma * lam) ** ahead.clamp(min=0).double() * (ahead >= 0)) @ surprises


def _real_vocabulary(*models: Any) -> int | None:
    """Return how many entries are tokens, if the models' vocabularies are padded differently."""
    present = [model for model in models if model is not None]
    if len({model.config.get_text_config().vocab_size for model in present}) == 1:
        return None
    return max(len(model.tokenizer) for model in present if getattr(model, "tokenizer", None))
