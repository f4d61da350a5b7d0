"""From a batch of prompts to a batch of the policy's completions, each with its reward."""

import json
import warnings
import zlib
from typing import Any

import numpy as np
import torch

from composer_masking.batches import Batch
from composer_masking.errors import MaskingError
from composer_masking.objectives.base import RunContext, Sample
from composer_masking.objectives.rewards import Rewards
from composer_masking.plan.dataset_info import NUM_SAMPLES
from composer_masking.plan.rows import pad_examples


class Rollouts:
    """Samples the policy's completions of a batch of prompts, and gives each its reward."""

    def __init__(self, options: Any) -> None:
        self.options, self.rewards = options, Rewards(options.reward)
        self._has_warned = False

    def __call__(self, batch: Batch, run: RunContext) -> tuple[dict[str, Any], list[Sample]]:
        """Return a batch of completions, those of one prompt together, and all ranks' samples.

        All ranks must call.
        """
        dataset_info, samples = run.loader.dataset_info, self.options.samples_per_prompt
        pairs = zip(batch["input_ids"], batch["attention_mask"].bool(), strict=True)
        prompts = [tokens[real].tolist() for tokens, real in pairs]
        asked = [
            (row, sample)
            for row, prompt in enumerate(prompts)
            if batch["row_weight"][row] and self._has_room(prompt, batch["where"][row], run)
            for sample in range(samples)
        ]
        rows = ((batch[NUM_SAMPLES] > 0).cumsum(0) - 1).tolist()
        places = list(map(run.place_of, rows))
        draws = np.zeros((len(asked), self.options.max_new_tokens))
        for at, (row, sample) in enumerate(asked):
            seed = [*_seed(batch, row, places[row], run), sample]
            draws[at] = np.random.default_rng(seed).random(self.options.max_new_tokens)
        stops = _stop_tokens(run)
        completions = run.sample([prompts[row] for row, _ in asked], torch.from_numpy(draws), stops)
        mine, error = [], None
        try:
            mine = self._judge(batch, asked, places, completions, stops, run)
        except MaskingError as failure:
            error = failure
        run.ranks.gather([], error)
        ranks = run.ranks.gather_objects(mine)[:: run.loader.replicas]
        everyones = sorted((each for rank in ranks for each in rank), key=lambda each: each[:2])

        nothing: dict[str, Any] = {
            "input_ids": [dataset_info.pad_token],
            "labels": [dataset_info.pad_token],
            "weights": [0],
        }
        examples, scores = [nothing] * (len(prompts) * samples), [0.0] * (len(prompts) * samples)
        for (row, sample), completion, judged in zip(asked, completions, mine, strict=True):
            labels = completion if dataset_info.has_decoder else prompts[row] + completion
            weights = [0.0] * (len(labels) - len(completion)) + [1.0] * len(completion)
            inputs = prompts[row] if dataset_info.has_decoder else labels
            at = row * samples + sample
            examples[at] = {"input_ids": inputs, "labels": labels, "weights": weights}
            scores[at] = judged.reward
        is_first = torch.arange(len(examples)) % samples == 0
        return {
            **pad_examples(
                examples,
                batch["row_weight"].repeat_interleave(samples).tolist(),
                pad_token=dataset_info.pad_token,
                has_decoder=dataset_info.has_decoder,
                multiple=dataset_info.pad_to_multiple_of,
            ),
            "source_id": batch["source_id"].repeat_interleave(samples),
            NUM_SAMPLES: batch[NUM_SAMPLES].repeat_interleave(samples) * is_first,
            "reward": torch.tensor(scores, dtype=torch.float64),
        }, everyones

    def _has_room(self, prompt: list[int], where: str, run: RunContext) -> bool:
        limit = run.loader.dataset_info.max_seq_len
        if (
            run.loader.dataset_info.has_decoder
            or len(prompt) + self.options.max_new_tokens <= limit
        ):
            return True
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"policy_optimization skips each prompt that leaves no room for max_new_tokens, "
                f"as {where} does: {len(prompt)} + {self.options.max_new_tokens} tokens exceed "
                f"max_seq_len {limit}; raise that",
                stacklevel=2,
            )
        return False

    def _judge(
        self,
        batch: Batch,
        asked: list[tuple[int, int]],
        places: list[int],
        completions: list[list[int]],
        stops: set[int],
        run: RunContext,
    ) -> list[Sample]:
        if not asked:
            return []
        dataset_info, rows = run.loader.dataset_info, [row for row, _ in asked]
        stored = [json.loads(batch["columns"][row]) for row in rows]
        names = dict.fromkeys(
            [*dataset_info.columns, *(key for record in stored for key in record)]
        )
        texts, with_special_tokens = (
            dataset_info.tokenizer.batch_decode(
                completions, skip_special_tokens=skips, clean_up_tokenization_spaces=False
            )
            for skips in (True, False)
        )
        columns = {
            **{name: [record.get(name) for record in stored] for name in names},
            "prompts": [batch["prompt"][row] for row in rows],
            "completions": texts,
        }
        finished = [completion[-1] in stops for completion in completions]
        on_request: Any = {"completion_ids": list(map(list, completions)), "finished": [*finished]}
        rewards = self.rewards(columns, on_request, [batch["where"][row] for row in rows])
        return [
            Sample(
                places[row],
                number,
                batch["where"][row],
                batch["prompt"][row],
                with_special_tokens[at],
                len(completions[at]),
                finished[at],
                *rewards[at],
            )
            for at, (row, number) in enumerate(asked)
        ]


def _seed(batch: Batch, row: int, place: int, run: RunContext) -> list[int]:
    """Return what gives a prompt the same draws on any number of ranks, and after a resume."""
    if run.loader.step is not None:
        return [run.loader.seed, 1, run.loader.step, place]
    # In evaluation it is the row itself, so that neither the batch size nor the order matters.
    line = batch["where"][row].rpartition(" ")[2]
    text = "\n".join([line, batch["prompt"][row], batch["columns"][row]])
    return [run.loader.seed, 0, zlib.crc32(text.encode())]


def _stop_tokens(run: RunContext) -> set[int]:
    assert run.adapter.transformer is not None
    dataset_info = run.loader.dataset_info
    of_the_data = {dataset_info.tokenizer.eos_token_id, dataset_info.end_token}
    return run.adapter.transformer.stop_tokens | {stop for stop in of_the_data if stop is not None}
