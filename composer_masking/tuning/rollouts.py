"""From a batch of prompts to a batch of the policy's completions, each with its reward."""

import json
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from composer.core import get_precision_context
from composer.utils import model_eval_mode
from torch.distributed.fsdp import FSDPModule

from composer_masking.batches import Batch
from composer_masking.errors import MaskingError
from composer_masking.plan.contents import NUM_SAMPLES
from composer_masking.plan.padding import pad_examples
from composer_masking.tuning.base import Run
from composer_masking.tuning.rewards import Reward
from composer_masking.tuning.sampling import sample_completions


@dataclass
class Rollouts:
    reward: Reward
    max_new_tokens: int
    temperature: float
    samples_per_prompt: int
    #: How many completions a rank samples at once; None is all.
    sampling_batch_size: int | None
    _has_warned: bool = False

    def __call__(self, batch: Batch, run: Run) -> dict[str, Any]:
        """A prompt's completions are neighbours. All ranks must call."""
        contents, samples = run.contents, self.samples_per_prompt
        pairs = zip(batch["input_ids"], batch["attention_mask"].bool(), strict=True)
        prompts = [tokens[real].tolist() for tokens, real in pairs]
        asked = [
            (row, sample)
            for row, prompt in enumerate(prompts)
            if batch["row_weight"][row] and self._has_room(prompt, batch["where"][row], run)
            for sample in range(samples)
        ]
        places = ((batch[NUM_SAMPLES] > 0).cumsum(0) - 1).tolist()
        seeds = [(run.place_of(places[row]), sample) for row, sample in asked]
        completions = self._sample([prompts[row] for row, _ in asked], seeds, run)
        rewards, error = [], None
        try:
            rewards = self._rewards(batch, [row for row, _ in asked], completions, run)
        except MaskingError as failure:
            error = failure
        run.gather([], error)

        nothing: dict[str, Any] = {
            "input_ids": [contents.pad_token],
            "labels": [contents.pad_token],
            "weights": [0],
        }
        examples, scores = [nothing] * (len(prompts) * samples), [0.0] * (len(prompts) * samples)
        for (row, sample), completion, reward in zip(asked, completions, rewards, strict=True):
            labels = completion if contents.has_decoder else prompts[row] + completion
            weights = [0.0] * (len(labels) - len(completion)) + [1.0] * len(completion)
            inputs = prompts[row] if contents.has_decoder else labels
            at = row * samples + sample
            examples[at] = {"input_ids": inputs, "labels": labels, "weights": weights}
            scores[at] = reward
        is_first = torch.arange(len(examples)) % samples == 0
        return {
            **pad_examples(
                examples,
                batch["row_weight"].repeat_interleave(samples).tolist(),
                pad_token=contents.pad_token,
                has_decoder=contents.has_decoder,
                multiple=contents.pad_to_multiple_of,
            ),
            "source_id": batch["source_id"].repeat_interleave(samples),
            NUM_SAMPLES: batch[NUM_SAMPLES].repeat_interleave(samples) * is_first,
            "reward": torch.tensor(scores, dtype=torch.float64),
        }

    def _has_room(self, prompt: list[int], where: str, run: Run) -> bool:
        limit = run.contents.max_seq_len
        if run.contents.has_decoder or len(prompt) + self.max_new_tokens <= limit:
            return True
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"policy_optimization skips each prompt that leaves no room for max_new_tokens, "
                f"as {where} does: {len(prompt)} + {self.max_new_tokens} tokens exceed max_seq_len "
                f"{limit}; raise that",
                stacklevel=2,
            )
        return False

    def _sample(self, prompts: list[Any], seeds: list[tuple[int, int]], run: Run) -> list[Any]:
        state, contents, model = run.state, run.contents, run.adapter.model
        assert run.adapter.transformer is not None
        # The same prompt gets the same draws on any number of ranks, and after a resume.
        is_training = state.dataloader is state.train_dataloader
        step = int(state.timestamp.batch if is_training else state.eval_timestamp.batch)
        draws = [
            np.random.default_rng([state.rank_zero_seed, is_training, step, *each]).random(
                self.max_new_tokens
            )
            for each in seeds
        ]
        size = self.sampling_batch_size or max(len(prompts), 1)
        turns = math.ceil(len(prompts) / size)
        if state.fsdp_enabled:
            turns = int(max(each for (each,) in run.gather([turns], None)))
        stops: set[Any] = {contents.tokenizer.eos_token_id, contents.end_token} - {None}
        precision = get_precision_context(state.precision, state.precision_config, False)
        completions = []
        with torch.no_grad(), model_eval_mode(model), precision, _root_gathered(model):
            for start in range(0, turns * size, size):
                # Under FSDP, a rank that has no prompts left must still run the model.
                some = prompts[start : start + size] or [[contents.pad_token]]
                numbers = draws[start : start + size] or [np.zeros(self.max_new_tokens)]
                completions += sample_completions(
                    model.generate,
                    run.adapter.transformer.module,
                    some,
                    state.device.tensor_to_device(torch.from_numpy(np.stack(numbers))),
                    stop_tokens=stops,
                    temperature=self.temperature,
                    synced_gpus=state.fsdp_enabled,
                )
        return completions[: len(prompts)]

    def _rewards(
        self, batch: Batch, rows: list[int], completions: list[Any], run: Run
    ) -> list[float]:
        if not rows:
            return []
        tokenizer, stored = (
            run.contents.tokenizer,
            [json.loads(batch["columns"][at]) for at in rows],
        )
        names = dict.fromkeys([*run.contents.columns, *(name for each in stored for name in each)])
        columns = {
            **{name: [each.get(name) for each in stored] for name in names},
            "prompts": [batch["prompt"][row] for row in rows],
            "completions": tokenizer.batch_decode(
                completions, skip_special_tokens=True, clean_up_tokenization_spaces=False
            ),
        }
        return self.reward(columns, [batch["where"][row] for row in rows])


@contextmanager
def _root_gathered(model: Any) -> Iterator[None]:
    """Composer's ``generate`` does this for FSDP1 only, and a seq2seq model's skips the root."""
    root = model.model if isinstance(model.model, FSDPModule) else None
    if root is not None:
        root._get_fsdp_state()._lazy_init()
        root.unshard()
    yield
    if root is not None:
        root.reshard()
