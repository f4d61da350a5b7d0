"""Float64 references for distillation, PPO and KTO. Like the main one, they share no code."""

import torch

from tests.support import reference
from tests.support.models import build_model


def kind_of(transformer):
    return "seq2seq" if transformer.config.is_encoder_decoder else "causal"


def distillation_reference(
    student,
    teacher,
    batch,
    *,
    temperature,
    alpha,
    reduction="token_mean",
    divergence="forward_kl",
    num_tokens=None,
):
    student, kind = reference.in_float64(build_model(student)), kind_of(teacher)
    teacher = reference.in_float64(teacher)
    targets = reference.list_targets(batch, kind)
    shares = reference.target_shares(targets, reduction)
    inputs = {key: value for key, value in batch.items() if key not in ("labels", "loss_mask")}
    taught = reference.forward(lambda inputs: teacher(**inputs), inputs).logits.detach()
    scores = reference.predictions(
        reference.logits_of(reference.forward(student, batch)), targets, kind
    )
    divergences = []
    for ours, theirs in zip(scores, reference.predictions(taught, targets, kind), strict=True):
        p, q = ((each[:num_tokens] / temperature).softmax(0) for each in (theirs, ours))
        summands = {
            "forward_kl": p * (p / q).log(),
            "reverse_kl": q * (q / p).log(),
            "jensen_shannon": (p * (2 * p / (p + q)).log() + q * (2 * q / (p + q)).log()) / 2,
        }
        divergences.append(temperature**2 * summands[divergence].sum())
    cross_entropy = reference.weighted_sum(
        shares, reference.cross_entropies(scores, targets, batch)
    )
    distillation = reference.weighted_sum(shares, divergences)
    total = (1 - alpha) * cross_entropy + alpha * distillation
    losses = {"total": total, "cross_entropy": cross_entropy, "distillation": distillation}
    return reference.differentiate(student, losses)


def score_alone(transformer, prompt, completion, temperature=1.0):
    """One unpadded example: each completion token's log-probability, and the state before it."""
    if kind_of(transformer) == "seq2seq":
        inputs = {"input_ids": [prompt], "decoder_input_ids": [[0, *completion[:-1]]]}
    else:
        inputs = {"input_ids": [prompt + completion[:-1]]}
    inputs = {key: torch.tensor(value) for key, value in inputs.items()}
    outputs = reference.forward(lambda each: transformer(**each, output_hidden_states=True), inputs)
    states = outputs.get("decoder_hidden_states") or outputs.hidden_states
    logprobs = (outputs.logits[0, -len(completion) :] / temperature).log_softmax(-1)
    return logprobs[range(len(completion)), completion], states[-1][0, -len(completion) :]


def ppo_reference(model, prompts, completions, batch, reduction="token_mean"):
    model, policy, value = reference.in_float64(model), [], []
    for row, pair in enumerate(zip(prompts, completions, strict=True)):
        logprobs, states = score_alone(model.language_model, *pair)
        old_logprobs, advantages, old_values, returns = (
            batch[key][row][batch["labels"][row] != -100].double()
            for key in ("old_logprobs", "advantages", "old_values", "returns")
        )
        ratio, values = (logprobs - old_logprobs).exp(), model.value_head(states)[:, 0]
        policy.append(torch.max(-advantages * ratio, -advantages * ratio.clamp(0.8, 1.2)))
        clipped = old_values + (values - old_values).clamp(-0.2, 0.2)
        value.append(0.1 * 0.5 * torch.max((values - returns) ** 2, (clipped - returns) ** 2))

    def reduce(rows):
        if reduction == "token_mean":
            return torch.cat(rows).mean()
        return sum(row.mean() for row in rows) / len(rows)

    return reference.differentiate(model, {"policy": reduce(policy), "value": reduce(value)})


def kto_reference(model, frozen, prompts, completions, desirable):
    """Returns the gradient and loss, the baseline, and each row's reward."""
    model, frozen = reference.in_float64(model), reference.in_float64(frozen)

    def log_ratio(*pair):
        ours, theirs = (
            score_alone(each, *pair)[0].sum() for each in (model.language_model, frozen)
        )
        return ours - theirs.detach()

    mismatched = list(map(log_ratio, prompts, completions[1:] + completions[:1]))
    baseline = max(0.0, float(sum(mismatched)) / len(prompts)) if len(prompts) > 1 else 0.0
    ratios = list(map(log_ratio, prompts, completions))
    losses = [
        1 - torch.sigmoid(0.1 * (ratio - baseline))
        if is_desirable
        else 1.5 * (1 - torch.sigmoid(0.1 * (baseline - ratio)))
        for ratio, is_desirable in zip(ratios, desirable, strict=True)
    ]
    expected = reference.differentiate(model, {"total": sum(losses) / len(losses)})
    return expected, baseline, [0.1 * float(ratio) for ratio in ratios]


def _rows(lengths, seed):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(2, 40, (length,), generator=generator).tolist() for length in lengths]


PROMPTS = _rows([3, 12, 1, 7, 2, 15, 5, 4], seed=0)
COMPLETIONS = _rows([9, 2, 1, 14, 3, 11, 6, 1], seed=1)


def pad_on_the_left(batch):
    """Move each row's padding to its front, on both sides of a seq2seq batch."""
    is_seq2seq = batch["input_ids"].shape != batch["labels"].shape
    decoder = batch["labels"] != -100 if is_seq2seq else batch["attention_mask"]
    moved = {}
    for key, value in {
        **batch,
        **({"decoder_attention_mask": decoder} if is_seq2seq else {}),
    }.items():
        real = batch["attention_mask"] if key in ("input_ids", "attention_mask") else decoder
        pairs = zip(value, (real == 0).sum(1).tolist(), strict=True)
        moved[key] = (
            torch.stack([row.roll(pads) for row, pads in pairs]) if value.ndim == 2 else value
        )
    return moved
