"""From a batch of prompts to a batch of the policy's completions, each with its reward.

The prompts are ``input_ids`` with an ``attention_mask``. Three lists of strings may come with them:
``prompt``, their text; ``where``, their file and line; and ``columns``, their further fields as
JSON objects, which the rewards get.
"""

import json
import zlib
from typing import Any, NamedTuple

import numpy as np
import torch

from composer_masking.batches import Batch
from composer_masking.config import PolicyOptions
from composer_masking.errors import WarnOnce
from composer_masking.objectives.base import Context, row_numbers, row_weights
from composer_masking.objectives.rewards import Rewards
from composer_masking.plan.columns import pad_examples
from composer_masking.plan.dataset_info import NUM_SAMPLES, WHERE


class Sample(NamedTuple):
    """One completion of a policy's, and its reward."""

    #: Its prompt's place in the global batch, and its own among that prompt's samples.
    place: int
    number: int
    where: str
    prompt: str
    completion: str
    length: int
    is_finished: bool
    reward: float
    #: If there are several functions, what each gave, or None where it does not apply.
    rewards: dict[str, float | None]


class Rollouts:
    """Samples the policy's completions of a batch of prompts, and gives each its reward."""

    def __init__(self, options: PolicyOptions) -> None:
        self.options: Any = options
        self.rewards, self._warn = Rewards(options.reward), WarnOnce()

    def __call__(self, batch: Batch, context: Context) -> tuple[dict[str, Any], list[Sample]]:
        """Return a batch of completions, those of one prompt together, and all ranks' samples.

        A prompt of weight 0 or without room keeps its examples, which then have no targets.
        """
        options, tokenizer, facts = self.options, context.tokenizer, context.policy.driver.facts
        assert facts is not None
        pairs = zip(batch["input_ids"], batch["attention_mask"].bool(), strict=True)
        prompts = [tokens[real].tolist() for tokens, real in pairs]
        batch = {**_with_texts(batch, prompts, tokenizer), "row_weight": row_weights(batch)}
        batch["place"] = list(map(context.place_of, row_numbers(batch).tolist()))
        limit = None if facts.has_decoder else context.max_seq_len
        asked = [
            (row, number)
            for row, prompt in enumerate(prompts)
            if batch["row_weight"][row] and self._has_room(prompt, batch[WHERE][row], limit)
            for number in range(options.samples_per_prompt)
        ]
        draws = np.zeros((len(asked), options.max_new_tokens))
        for uniform, (row, number) in zip(draws, asked, strict=True):
            np.random.default_rng([*_seed(batch, row, context), number]).random(out=uniform)
        ends = (tokenizer.eos_token_id, context.end_token)
        stops = facts.stop_tokens | {token for token in ends if token is not None}
        completions = context.policy.complete(
            [prompts[row] for row, _ in asked],
            torch.from_numpy(draws),
            stops,
            options.temperature,
            options.sampling_batch_size,
        )
        samples, _ = context.ranks.together(
            lambda: self._judge(batch, asked, completions, stops, context) if asked else []
        )
        ranks = context.ranks.gather_objects(samples)[:: context.replicas]
        everyones = sorted((each for rank in ranks for each in rank), key=lambda each: each[:2])

        pad, repeats = tokenizer.pad_token_id or 0, options.samples_per_prompt
        nothing: dict[str, Any] = {"input_ids": [pad], "labels": [pad], "weights": [0]}
        examples = [nothing] * (len(prompts) * repeats)
        rewards = torch.zeros(len(examples), dtype=torch.float64)
        for (row, number), completion, sample in zip(asked, completions, samples, strict=True):
            labels = completion if facts.has_decoder else prompts[row] + completion
            examples[row * repeats + number] = {
                "input_ids": prompts[row] if facts.has_decoder else labels,
                "labels": labels,
                "weights": [0.0] * (len(labels) - len(completion)) + [1.0] * len(completion),
            }
            rewards[row * repeats + number] = sample.reward
        sampled = pad_examples(
            examples,
            batch["row_weight"].repeat_interleave(repeats).tolist(),
            pad_token=pad,
            has_decoder=facts.has_decoder,
            multiple=context.width_multiple,
        )
        # A trainer's logs go by these two, if the batch has them.
        if "source_id" in batch:
            sampled["source_id"] = batch["source_id"].repeat_interleave(repeats)
        if NUM_SAMPLES in batch:
            is_first = torch.arange(len(examples)) % repeats == 0
            sampled[NUM_SAMPLES] = batch[NUM_SAMPLES].repeat_interleave(repeats) * is_first
        return {**sampled, "reward": rewards}, everyones

    def _has_room(self, prompt: list[int], where: str, limit: int | None) -> bool:
        if limit is None or len(prompt) + self.options.max_new_tokens <= limit:
            return True
        self._warn(
            "policy_optimization skips each prompt that leaves no room for max_new_tokens, as "
            f"{where} does: {len(prompt)} + {self.options.max_new_tokens} tokens exceed "
            f"max_seq_len {limit}",
            "raise that",
            key="policy_optimization",
            topic="no room",
        )
        return False

    def _judge(
        self,
        batch: Batch,
        asked: list[tuple[int, int]],
        completions: list[list[int]],
        stops: set[int],
        context: Context,
    ) -> list[Sample]:
        """Call the rewards. ``asked`` has each completion's row, and its number in that row."""
        wheres, prompts, columns = (
            [batch[key][row] for row, _ in asked] for key in (WHERE, "prompt", "columns")
        )
        records = list(map(json.loads, columns))
        names = dict.fromkeys([*context.fields, *(key for record in records for key in record)])
        texts, with_special_tokens = (
            context.tokenizer.batch_decode(
                completions, skip_special_tokens=skips, clean_up_tokenization_spaces=False
            )
            for skips in (True, False)
        )
        arguments = {name: [record.get(name) for record in records] for name in names}
        arguments |= {"prompts": [*prompts], "completions": texts}
        finished = [completion[-1] in stops for completion in completions]
        on_request: Any = {"completion_ids": list(map(list, completions)), "finished": [*finished]}
        rewards = self.rewards(arguments, on_request, wheres)
        return [
            Sample(
                batch["place"][row],
                number,
                wheres[at],
                prompts[at],
                with_special_tokens[at],
                len(completions[at]),
                finished[at],
                *rewards[at],
            )
            for at, (row, number) in enumerate(asked)
        ]


def _with_texts(batch: Batch, prompts: list[list[int]], tokenizer: Any) -> dict[str, Any]:
    return {
        WHERE: [f"prompt {number}" for number in range(1, len(prompts) + 1)],
        "columns": ["{}"] * len(prompts),
        "prompt": batch.get("prompt") or tokenizer.batch_decode(prompts),
        **batch,
    }


def _seed(batch: Batch, row: int, context: Context) -> list[int]:
    """Return what gives a prompt the same draws on any number of ranks, and after a resume."""
    if context.step is not None:
        return [context.seed, 1, context.step, batch["place"][row]]
    # In evaluation it is the row itself, so that neither the batch size nor the order matters.
    line = batch[WHERE][row].rpartition(" ")[2]
    text = "\n".join([line, batch["prompt"][row], batch["columns"][row]])
    return [context.seed, 0, zlib.crc32(text.encode())]
