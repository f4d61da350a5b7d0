"""Float64 references for distillation, PPO and KTO. Like the main one, they share no code."""

import torch

from tests.hosts.composer.support.models import build_model
from tests.support import reference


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


def _rows(lengths, seed):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(2, 40, (length,), generator=generator).tolist() for length in lengths]


PROMPTS = _rows([3, 12, 1, 7, 2, 15, 5, 4], seed=0)
