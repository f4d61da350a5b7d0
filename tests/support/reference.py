"""The float64 whole-batch reference: plain loops, and nothing from the library."""

import copy
from collections import defaultdict
from itertools import compress
from typing import NamedTuple
from unittest import mock

import torch


class Target(NamedTuple):
    row: int
    column: int
    weight: float
    document: int


def list_targets(batch, kind="causal", mask_document_boundaries=False):
    """``kind`` is causal, seq2seq or masked."""
    rows = {key: value.tolist() for key, value in batch.items() if torch.is_tensor(value)}
    attention = rows.get("decoder_attention_mask" if kind == "seq2seq" else "attention_mask")
    targets = []
    for row, labels in enumerate(rows["labels"]):
        document = 0
        for column, label in enumerate(labels):
            starts_document = False
            if column and "sequence_id" in rows:
                starts_document |= len(set(rows["sequence_id"][row][column - 1 : column + 1])) > 1
            if column and "position_ids" in rows:
                starts_document |= rows["position_ids"][row][column] == 0
            document += starts_document
            weight = rows["loss_mask"][row] if "loss_mask" in rows else 1
            weight = weight[column] if isinstance(weight, list) else weight
            if label == -100 or not weight or (attention and not attention[row][column]):
                continue
            if kind == "causal" and (
                column == 0
                or (attention and not attention[row][column - 1])
                or (mask_document_boundaries and starts_document)
            ):
                continue
            targets.append(Target(row, column, float(weight), document))
    return targets


def count_prefixes(batch):
    """The distinct prefixes that a causal batch's targets depend on."""
    tokens, real = batch["input_ids"].tolist(), batch["attention_mask"].tolist()
    last_targets = {target.row: target.column for target in list_targets(batch)}
    return len(
        {
            tuple(compress(tokens[row][: end + 1], real[row]))
            for row, last in last_targets.items()
            for end in range(last)
            if real[row][end]
        }
    )


def target_shares(targets, reduction="token_mean"):
    """What each target's loss is multiplied by in the batch's loss."""
    sequences = defaultdict(float)
    for target in targets:
        sequences[target.row, target.document] += target.weight
    divisors = {
        "token_mean": lambda target: sum(sequences.values()),
        "sequence_mean": lambda target: sequences[target.row, target.document] * len(sequences),
        "sequence_sum": lambda target: len(sequences),
    }
    return [target.weight / divisors[reduction](target) for target in targets]


def in_float64(model):
    model = copy.deepcopy(model).double()
    for config in (getattr(module, "config", None) for module in model.modules()):
        if hasattr(config, "_experts_implementation"):
            config._experts_implementation = "eager"  # The grouped kernel has no float64.
    return model


def forward(model, batch):
    """The outputs for the whole batch. A seq2seq model derives its inputs from the raw labels."""
    softmax = torch.nn.functional.softmax

    def softmax_without_downcast(scores, dim, dtype=None, **_):
        return softmax(scores, dim)

    # transformers drops to float32 in attention, where float64's lowest value overflows.
    with (
        mock.patch("torch.nn.functional.softmax", softmax_without_downcast),
        mock.patch("torch.finfo", return_value=torch.finfo(torch.float32)),
    ):
        if not hasattr(model, "base_model_prefix"):
            return model(dict(batch))
        return model(**{key: batch[key] for key in batch.keys() - {"loss_mask", "sequence_id"}})


def logits_of(outputs):
    return outputs if torch.is_tensor(outputs) else outputs["logits"]


def predictions(logits, targets, kind):
    """The row of logits that predicts each target."""
    return [logits[target.row, target.column - (kind == "causal")] for target in targets]


def cross_entropies(scores, targets, batch):
    return [
        cross_entropy(row, batch["labels"][target.row, target.column])
        for row, target in zip(scores, targets, strict=True)
    ]


def weighted_sum(shares, values):
    terms = [share * value for share, value in zip(shares, values, strict=True)]
    return sum(terms, torch.zeros((), dtype=torch.float64))


class Expected(NamedTuple):
    gradient: torch.Tensor
    losses: dict


def differentiate(model, losses):
    """The gradient of ``losses['total']``, or else of their sum, and the value of each."""
    losses = {"total": sum(losses.values()), **losses}
    parameters = [each for each in model.parameters() if each.requires_grad]
    total = losses["total"] + sum(0 * each.sum() for each in parameters)
    gradient = torch.cat([each.flatten() for each in torch.autograd.grad(total, parameters)])
    return Expected(gradient, {name: float(value) for name, value in losses.items()})


def cross_entropy(scores, label):
    return scores.logsumexp(0) - scores[label]


def language_model_reference(
    model, batch, kind="causal", *, entries=None, unweighted=(), reduction="token_mean", **rule
):
    """``entries`` maps each logged name to a function of one target's scores and its label.

    Those in ``unweighted`` have the weighted gradient, but are logged as their plain mean.
    """
    model = in_float64(model)
    targets = list_targets(batch, kind, **rule)
    scores = predictions(logits_of(forward(model, batch)), targets, kind)
    labels = [batch["labels"][target.row, target.column] for target in targets]
    shares = target_shares(targets, reduction)
    equal_shares = [sum(shares) / len(shares) for _ in shares]
    losses = {}
    for name, function in (entries or {"total": cross_entropy}).items():
        values = list(map(function, scores, labels))
        losses[name] = weighted_sum(shares, values)
        if name in unweighted:
            losses[name] = (
                losses[name] + (weighted_sum(equal_shares, values) - losses[name]).detach()
            )
    return differentiate(model, losses)


def relative_error(actual, expected):
    """The distance as a fraction of ``expected``'s norm; from 0, any distance is infinite."""
    actual, expected = (torch.as_tensor(each, dtype=torch.float64) for each in (actual, expected))
    distance = (actual - expected).norm()
    return 0.0 if distance == 0 else float(distance / expected.norm())
