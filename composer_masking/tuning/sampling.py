"""Draw completions from a model's own distribution, with random numbers that the caller gives."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from composer_masking.plan.padding import pad_rows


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
    """``draws`` is uniform in [0, 1), of shape (prompts, most tokens), and on the model's device.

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
