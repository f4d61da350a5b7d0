"""Run an objective's YAML, and work out the same step in float64 with plain loops."""

import contextlib
from dataclasses import dataclass
from statistics import fmean

import torch
import torch.nn.functional as F
import transformers
from composer import Callback
from composer.utils import dist
from llmfoundry import registry
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor

from composer_masking.hosts.composer.algorithms import collect_options, step_algorithms
from tests.data.support import write_jsonl
from tests.hosts.composer.support import shims
from tests.hosts.composer.support.foundry import train_yaml
from tests.hosts.composer.support.objectives import score_alone
from tests.support import reference
from tests.support.commands import example
from tests.support.runs import flatten
from tests.support.templates import byte_tokenizer

KEYS = {"dpo": "preference_tuning", "kto": "preference_tuning"}
PAIRS = [
    {"prompt": "Two and two make", "chosen": " four", "rejected": " five, I think"},
    {"prompt": "Sky?", "chosen": "Blue, by day", "rejected": "No", "weight": 2},
    {"prompt": "Two and three make", "chosen": " five", "rejected": " five or six", "weight": 0.5},
    {"prompt": "A long way to ask a very short question?", "chosen": "Y", "rejected": "N"},
    {"prompt": "Hi", "chosen": "Hello", "rejected": ""},
]
LABELLED = [
    {"prompt": "Sea?", "completion": "Wet", "label": True, "weight": 3},
    PAIRS[0],
    {"prompt": "Sand, on the other hand?", "completion": "Also quite wet", "label": False},
    {"prompt": "Sun?", "completion": "Cold", "label": 0},
    PAIRS[1],
]
PROMPTS = [
    {"prompt": "Count to three:", "letter": "a"},
    {"prompt": "Hi", "letter": "e", "weight": 2},
    {"prompt": "Count to four, and slowly:"},
]
ROWS = {"dpo": PAIRS, "kto": LABELLED, "ppo": PROMPTS, "grpo": PROMPTS}
ARGUMENTS = {
    "dpo": "beta: 0.3, label_smoothing: 0.1, chosen_weight: 0.5",
    "kto": "beta: 0.3, desirable_weight: 2.0, undesirable_weight: 1.5",
    "ppo": "samples_per_prompt: 2, gamma: 0.9, lam: 0.8, value_weight: 0.5, steps_per_rollout: 1, "
    "normalize_rewards: false",
    "grpo": "samples_per_prompt: 3",
}
SAMPLING = f"reward: {__name__}:reward, max_new_tokens: 6, temperature: 0.7, kl_weight: 0.2"
VALUE_HEAD = torch.linspace(-0.3, 0.4, 17)


def reward(prompts, completions, letter):
    rows = zip(prompts, completions, letter, strict=True)
    return [
        sum(map(ord, text + (extra or ""))) % 7 + len(prompt) / 9 for prompt, text, extra in rows
    ]


def key_of(objective):
    return f"algorithms.{KEYS.get(objective, 'policy_optimization')}"


def config(hub, folder, objective, model="llama", rows=None, has_reference=True):
    path = write_jsonl(folder / "rows.jsonl", rows or ROWS[objective])
    key = key_of(objective)
    settings = [f"variables.model={hub / model}", f"{key}={{{ARGUMENTS[objective]}}}"]
    settings += [] if objective in KEYS else [f"{key}={{{SAMPLING}}}"]
    settings += ["optimizer.lr=0.0", "max_duration=1ba", "eval_first=false", "max_seq_len=64"]
    settings += ["global_train_batch_size=6", "device_eval_batch_size=6"]
    name = "hf_t5" if model == "t5" else "hf_causal_lm"
    for loader in ("train_loader", "eval_loader"):
        options = f"data_files: {path}, shuffle: false, decoder_only_format: {model != 't5'}"
        settings.append(f"{loader}.dataset={{{options}}}")
    if has_reference:
        teacher = hub / ("t5_teacher" if model == "t5" else "teacher")
        options = f"name: {name}, pretrained: true, pretrained_model_name_or_path: {teacher}"
        settings.append(f"{key}.reference={{{options}}}")
    return example(hub, objective, f"model.name={name}", *settings)


def objective_of(state):
    return collect_options(step_algorithms(state)).objective


class MovedValueHead(Callback):
    """A head of zeros would send the model no gradient."""

    def before_load(self, state, logger):
        if getattr(objective_of(state), "value_head", None):
            objective_of(state).value_head.parameter.data.copy_(VALUE_HEAD)


@dataclass
class Result:
    logs: dict
    gradients: list
    #: For each step, every rank's batch.
    batches: list
    weights: torch.Tensor
    value_head: torch.Tensor | None
    value_gradient: torch.Tensor | None
    is_frozen_sharded: bool | None


@contextlib.contextmanager
def sharding(fsdp):
    """Yields the settings for that version of FSDP, or for none."""
    settings = {None: [], 1: ["fsdp_config={mixed_precision: FULL}"], 2: ["fsdp_config={}"]}
    with shims.fsdp_on_cpu(fsdp) if fsdp else contextlib.nullcontext():
        yield settings[fsdp]


def run(*arguments, fsdp=None):
    registry.callbacks.register("test_value_head", func=MovedValueHead)
    with sharding(fsdp) as settings:
        trainer, logs, recorder = train_yaml(*arguments, *settings, "callbacks.test_value_head={}")
        weights = flatten(trainer.state.model)
    objective = objective_of(trainer.state)
    head = getattr(getattr(objective, "value_head", None), "parameter", None)
    options = collect_options(step_algorithms(trainer.state))
    frozen = getattr(options.distillation or options.reference, "frozen", None)
    return Result(
        logs,
        recorder.gradients,
        list(zip(*dist.all_gather_object(recorder.batches), strict=True)),
        weights,
        None if head is None else head.detach(),
        None if head is None else head.grad,
        frozen and is_sharded(frozen.driver.model),
    )


def is_sharded(model):
    has_wrapper = any(isinstance(each, FullyShardedDataParallel) for each in model.modules())
    return has_wrapper or any(isinstance(each, DTensor) for each in model.parameters())


def load_models(hub, model):
    auto = (
        transformers.AutoModelForSeq2SeqLM if model == "t5" else transformers.AutoModelForCausalLM
    )
    names = model, "t5_teacher" if model == "t5" else "teacher"
    return [auto.from_pretrained(hub / name).double() for name in names]


def examples_of(row):
    encode = byte_tokenizer("<|im_end|>").encode
    sides = [(row["completion"], row["label"])] if "label" in row else []
    sides = sides or [(row["chosen"], True), (row["rejected"], False)]
    return [
        (encode(row["prompt"]), encode(text + "<|im_end|>"), is_good) for text, is_good in sides
    ]


def preference_reference(objective, policy, frozen, rows):
    """The gradient and the losses, then the other logged values."""

    def log_ratio(prompt, answer):
        ours, theirs = (score_alone(each, prompt, answer)[0].sum() for each in (policy, frozen))
        return ours - theirs.detach()

    examples = list(map(examples_of, rows))
    ratios = [[log_ratio(*each[:2]) for each in row] for row in examples]
    weights, baseline, logged = [row.get("weight", 1) for row in rows], 0.0, {}
    if objective == "dpo":
        margins = [0.3 * (chosen - rejected) for chosen, rejected in ratios]
        losses = [-0.9 * F.logsigmoid(each) - 0.1 * F.logsigmoid(-each) for each in margins]
    else:
        mismatched = [
            float(log_ratio(prompt, after[side % len(after)][1]))
            for row, after in zip(examples, examples[1:] + examples[:1], strict=True)
            for side, (prompt, _, _) in enumerate(row)
        ]
        baseline = logged["kl_baseline"] = max(sum(mismatched) / len(mismatched), 0.0)
        losses = [
            sum(
                2.0 * (1 - torch.sigmoid(0.3 * (ratio - baseline)))
                if is_good
                else 1.5 * (1 - torch.sigmoid(0.3 * (baseline - ratio)))
                for ratio, (_, _, is_good) in zip(row_ratios, row, strict=True)
            )
            / len(row)
            for row_ratios, row in zip(ratios, examples, strict=True)
        ]
    entries = {"total": reference.weighted_sum(weights, losses) / sum(weights)}
    if objective == "dpo":
        chosen = [-score_alone(policy, *row[0][:2])[0] for row in examples]
        num_targets = sum(w * len(each) for w, each in zip(weights, chosen, strict=True))
        extra = reference.weighted_sum(weights, map(sum, chosen)) / num_targets
        total = entries["total"] + 0.5 * extra
        entries = {"dpo": entries["total"], "chosen_cross_entropy": extra, "total": total}

    signed = [
        [(float(ratio), is_good) for ratio, (*_, is_good) in zip(*row, strict=True)]
        for row in zip(ratios, examples, strict=True)
    ]
    for name, side in (("reward_chosen", True), ("reward_rejected", False)):
        rewards = [0.3 * ratio for row in signed for ratio, is_good in row if is_good == side]
        logged[name] = sum(rewards) / len(rewards)
    for name, side in (("logprob_chosen", True), ("logprob_rejected", False)):
        chosen = [each for row in examples for each in row if bool(each[2]) == side]
        logged[name] = fmean(float(score_alone(policy, *each[:2])[0].sum()) for each in chosen)
    gains = [sum((r - baseline) * (1 if is_good else -1) for r, is_good in row) for row in signed]
    logged["accuracy"] = sum(gain > 0 for gain in gains) / len(rows)
    logged["margin"] = logged["reward_chosen"] - logged["reward_rejected"]
    return reference.differentiate(policy, entries), logged


def samples_in(batches):
    """By prompt, the completions that any rank drew."""
    tokenizer, found = byte_tokenizer("<|im_end|>"), {}
    for batch in batches:
        for tokens, real, labels in zip(
            *(batch[key] for key in ("input_ids", "attention_mask", "labels")), strict=True
        ):
            if completion := labels[labels != -100].tolist():
                prompt = tokens[real.bool()].tolist()
                prompt = prompt if "decoder_input_ids" in batch else prompt[: -len(completion)]
                found.setdefault(tokenizer.decode(prompt), []).append(completion)
    return found


def policy_reference(objective, policy, frozen, samples, reduction="token_mean", old_policy=None):
    """The policy's gradient and the losses, the value head's gradient, and the other logs."""
    tokenizer, head = byte_tokenizer("<|im_end|>"), VALUE_HEAD.double().requires_grad_()
    rollouts = []
    for row in PROMPTS:
        prompt, completions = tokenizer.encode(row["prompt"]), samples[row["prompt"]]
        texts = [tokenizer.decode(each, skip_special_tokens=True) for each in completions]
        scores = reward([row["prompt"]] * len(texts), texts, [row.get("letter")] * len(texts))
        scores = torch.tensor(scores, dtype=torch.float64)
        for completion, score in zip(completions, scores, strict=True):
            logprobs, states = score_alone(policy, prompt, completion, 0.7)
            if policy.config.is_encoder_decoder:
                states = states * policy.config.d_model**-0.5  # As T5 gives them to its tied head.
            rollouts.append(
                {
                    "weight": row.get("weight", 1),
                    "score": score,
                    "row": row,
                    "logprobs": logprobs,
                    "old": score_alone(old_policy or policy, prompt, completion, 0.7)[0].detach(),
                    "frozen": score_alone(frozen, prompt, completion, 0.7)[0].detach(),
                    "logits": policy.get_output_embeddings()(states).detach() / 0.7,
                    "values": states @ head[:-1] + head[-1],
                    "advantages": (score - scores.mean()) / (scores.std() + 1e-4),
                }
            )
    if objective == "ppo":
        _estimate_advantages(rollouts)

    def mean(values_of):
        sums = [each["weight"] * values_of(each).sum() for each in rollouts]
        counts = [each["weight"] * len(each["old"]) for each in rollouts]
        if reduction == "sequence_mean":
            return sum(a / b for a, b in zip(sums, counts, strict=True)) / len(sums)
        return sum(sums) / (sum(counts) if reduction == "token_mean" else len(sums))

    def surrogate(each):
        ratio = (each["logprobs"] - each["old"]).exp()
        return torch.max(-each["advantages"] * ratio, -each["advantages"] * ratio.clamp(0.8, 1.2))

    def distance(each):
        return (each["frozen"] - each["logprobs"]).exp() - (each["frozen"] - each["logprobs"]) - 1

    losses, value_gradient = {"policy": mean(surrogate)}, None
    if objective == "ppo":
        losses["value"] = mean(lambda each: (each["values"] - each["returns"]) ** 2 / 2)
        losses["total"] = losses["policy"] + 0.5 * losses["value"]
        (value_gradient,) = torch.autograd.grad(losses["total"], head, retain_graph=True)
    else:
        losses["kl"] = mean(distance)
        losses["total"] = losses["policy"] + 0.2 * losses["kl"]
    logits = torch.cat([each["logits"] for each in rollouts])
    logged = {
        "entropy": float(torch.distributions.Categorical(logits=logits).entropy().mean()),
        "reward": float(sum(each["score"] for each in rollouts)) / len(rollouts),
        "completion_length": sum(len(each["old"]) for each in rollouts) / len(rollouts),
        "kl": float(torch.cat(list(map(distance, rollouts))).mean()),
    }
    groups = [[float(each["score"]) for each in rollouts if each["row"] is row] for row in PROMPTS]
    logged |= {
        "reward_std": float(torch.tensor(groups).std(correction=0)),
        "completion_length_min": min(len(each["old"]) for each in rollouts),
        "completion_length_max": max(len(each["old"]) for each in rollouts),
        "truncated_fraction": fmean(each[-1] != 1 for group in samples.values() for each in group),
        "equal_rewards_fraction": fmean(min(group) == max(group) for group in groups),
    }
    if objective == "ppo":
        values, returns = (
            torch.cat([each[key] for each in rollouts]).detach() for key in ("values", "returns")
        )
        logged["value_loss"] = float((values - returns).square().mean() / 2)
        logged["explained_variance"] = float(1 - (returns - values).var() / returns.var())
    return reference.differentiate(policy, losses), value_gradient, logged


def _estimate_advantages(rollouts):
    for each in rollouts:
        rewards, values = -0.2 * (each["old"] - each["frozen"]), each["values"].detach()
        rewards[-1] += each["score"]
        surprises = rewards + 0.9 * F.pad(values[1:], (0, 1)) - values
        each["advantages"] = torch.stack(
            [
                sum((0.9 * 0.8) ** ahead * one for ahead, one in enumerate(surprises[at:]))
                for at in range(len(values))
            ]
        )
        each["returns"] = each["advantages"] + values
    everything = torch.cat([each["advantages"] for each in rollouts])
    for each in rollouts:
        each["advantages"] = (each["advantages"] - everything.mean()) / everything.std()
