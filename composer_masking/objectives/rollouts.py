"""From a batch of prompts to a batch of the policy's completions, each with its reward."""

import json
import math
import warnings
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from composer_masking.batches import Batch
from composer_masking.errors import MaskingError
from composer_masking.objectives.base import RunContext
from composer_masking.objectives.rewards import Reward
from composer_masking.plan.dataset_info import NUM_SAMPLES
from composer_masking.plan.rows import pad_examples, pad_rows


class Rollouts:
    """Samples the policy's completions of a batch of prompts, and gives each its reward."""

    def __init__(self, options: Any) -> None:
        self.options, self.reward = options, Reward(options.reward)
        self._has_warned = False

    def __call__(self, batch: Batch, run: RunContext) -> dict[str, Any]:
        """Return a batch of completions, those of one prompt together. All ranks must call."""
        dataset_info, samples = run.loader.dataset_info, self.options.samples_per_prompt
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
        run.ranks.gather([], error)

        nothing: dict[str, Any] = {
            "input_ids": [dataset_info.pad_token],
            "labels": [dataset_info.pad_token],
            "weights": [0],
        }
        examples, scores = [nothing] * (len(prompts) * samples), [0.0] * (len(prompts) * samples)
        for (row, sample), completion, reward in zip(asked, completions, rewards, strict=True):
            labels = completion if dataset_info.has_decoder else prompts[row] + completion
            weights = [0.0] * (len(labels) - len(completion)) + [1.0] * len(completion)
            inputs = prompts[row] if dataset_info.has_decoder else labels
            at = row * samples + sample
            examples[at] = {"input_ids": inputs, "labels": labels, "weights": weights}
            scores[at] = reward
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
        }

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

    def _sample(
        self, prompts: list[Any], seeds: list[tuple[int, int]], run: RunContext
    ) -> list[Any]:
        dataset_info, model = run.loader.dataset_info, run.adapter.model
        assert run.adapter.transformer is not None
        # The same prompt gets the same draws on any number of ranks, and after a resume.
        generators = (np.random.default_rng([*run.loader.seed, *seed]) for seed in seeds)
        draws = [generator.random(self.options.max_new_tokens) for generator in generators]
        size = self.options.sampling_batch_size or max(len(prompts), 1)
        num_calls = math.ceil(len(prompts) / size)
        if run.is_sharded:
            num_calls = int(max(count for (count,) in run.ranks.gather([num_calls])))
        stops: set[Any] = {dataset_info.tokenizer.eos_token_id, dataset_info.end_token} - {None}
        completions = []
        with run.generating():
            for start in range(0, num_calls * size, size):
                # Under FSDP, a rank that has no prompts left must still run the model.
                some = prompts[start : start + size] or [[dataset_info.pad_token]]
                numbers = draws[start : start + size] or [np.zeros(self.options.max_new_tokens)]
                completions += sample_completions(
                    model.generate,
                    run.adapter.transformer.module,
                    some,
                    torch.from_numpy(np.stack(numbers)).to(run.ranks.device),
                    stop_tokens=stops,
                    temperature=self.options.temperature,
                    synced_gpus=run.is_sharded,
                )
        return completions[: len(prompts)]

    def _rewards(
        self, batch: Batch, rows: list[int], completions: list[Any], run: RunContext
    ) -> list[float]:
        if not rows:
            return []
        tokenizer, stored = (
            run.loader.dataset_info.tokenizer,
            [json.loads(batch["columns"][at]) for at in rows],
        )
        names = dict.fromkeys(
            [*run.loader.dataset_info.columns, *(name for record in stored for name in record)]
        )
        columns = {
            **{name: [record.get(name) for record in stored] for name in names},
            "prompts": [batch["prompt"][row] for row in rows],
            "completions": tokenizer.batch_decode(
                completions, skip_special_tokens=True, clean_up_tokenization_spaces=False
            ),
        }
        return self.reward(columns, [batch["where"][row] for row in rows])


def sample_completions(
    generate: Callable[..., Tensor],
    transformer: Any,
    prompts: Sequence[Sequence[int]],
    draws: Tensor,
    *,
    stop_tokens: Collection[int] = (),
    temperature: float = 1.0,
    **options: Any,
) -> list[list[int]]:
    """Sample with ``draws``, which is uniform in [0, 1) and of shape (prompts, most tokens).

    A completion then depends on its own draws alone, and not on what it is sampled beside. It ends
    with its first EOS or other stop token.
    """
    from transformers import GenerationConfig, LogitsProcessorList

    is_causal = not transformer.config.is_encoder_decoder
    defaults, side = transformer.generation_config, "left" if is_causal else "right"
    own = torch.tensor([] if defaults.eos_token_id is None else defaults.eos_token_id).flatten()
    stops = sorted({*stop_tokens, *own.long().tolist()})
    input_ids = pad_rows(prompts, 0, side=side).to(draws.device)
    attention = pad_rows([[1] * len(prompt) for prompt in prompts], 0, side=side)
    start = input_ids.shape[1] if is_causal else 1

    def draw(so_far: Tensor, logits: Tensor) -> Tensor:
        below = (logits.double() / temperature).softmax(1).cumsum(1)
        point = draws[:, so_far.shape[1] - start, None] * below[:, -1:]
        tokens = torch.searchsorted(below, point, right=True).clamp(max=logits.shape[1] - 1)
        return torch.zeros_like(logits).scatter_(1, tokens, 1)

    # A model's own top-k or repetition penalty would sample from another policy than is scored.
    config = GenerationConfig(
        max_new_tokens=draws.shape[1],
        eos_token_id=stops or None,
        decoder_start_token_id=defaults.decoder_start_token_id,
    )
    sampled = generate(
        input_ids=input_ids,
        attention_mask=attention.to(draws.device),
        generation_config=config,
        pad_token_id=0,
        logits_processor=LogitsProcessorList([draw]),
        use_model_defaults=False,
        **options,
    )[:, start:].cpu()
    is_stop = torch.isin(sampled, torch.tensor(stops, dtype=torch.long)).long()
    is_kept = is_stop.cumsum(1) - is_stop == 0
    return [row[kept].tolist() for row, kept in zip(sampled, is_kept, strict=True)]
