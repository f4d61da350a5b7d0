"""A model's greedy answers to a few held-out prompts, which show what training has changed."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from operator import not_
from typing import Any

import torch
from torch.utils.data import IterableDataset

from composer_masking.config import SkipOptions
from composer_masking.engine.host import Host
from composer_masking.engine.sampler import Sampler
from composer_masking.heads.base import LossSpec
from composer_masking.models.driver import ModelDriver
from composer_masking.plan.dataset_info import DatasetInfo, dataset_info_of

_PROMPTS, _ROWS_TO_CHOOSE_FROM = 3, 64
# An answer may be twice as long as the row's own, within these bounds.
_FEWEST_TOKENS, _MOST_TOKENS = 64, 256
# At this temperature, the likeliest token is all but certain.
_GREEDY = 1e-4


@dataclass
class Preview:
    prompt: str
    answer: str
    has_stopped: bool


def preview(host: Host, driver: ModelDriver, loader: Any) -> list[Preview]:
    """Answer some prompts of an evaluation loader, if that is ours. All ranks must call."""
    dataset_info = dataset_info_of(loader)
    if dataset_info is None or driver.has_own_loss or isinstance(loader.dataset, IterableDataset):
        return []
    rows = (loader.dataset[at] for at in range(min(len(loader.dataset), _ROWS_TO_CHOOSE_FROM)))
    examples = (example for row in rows for example in row["examples"][:1])
    lengths = dict(filter(None, (_prompt_of(example, dataset_info) for example in examples)))
    # The shortest answers show soonest whether the model stops.
    prompts = sorted(lengths, key=lambda prompt: (lengths[prompt], len(prompt)))[:_PROMPTS]
    if not prompts:
        return []
    assert driver.facts is not None
    context = getattr(driver.facts.config, "max_position_embeddings", None) or 2**30
    length = min(max(2 * lengths[prompts[-1]], _FEWEST_TOKENS), _MOST_TOKENS)
    length = max(min(length, context - max(map(len, prompts))), 1)
    tokenizer = dataset_info.tokenizer
    stops = {each for each in (tokenizer.eos_token_id, dataset_info.end_token) if each is not None}
    stops |= driver.facts.stop_tokens
    spec = LossSpec(temperature=_GREEDY)
    draws = torch.full((len(prompts), length), 0.5, dtype=torch.float64)
    answers = Sampler(host, driver, SkipOptions(), spec, None)([*map(list, prompts)], draws, stops)
    decode = partial(tokenizer.decode, skip_special_tokens=True)
    return [
        Preview(decode(prompt), decode(answer), has_stopped=answer[-1] in stops)
        for prompt, answer in zip(prompts, answers, strict=True)
    ]


def _prompt_of(
    example: dict[str, list[int]], dataset_info: DatasetInfo
) -> tuple[tuple[int, ...], int] | None:
    """Return what comes before an example's first answer, and that answer's length."""
    tokens, weights = example["input_ids"], example["weights"]
    if dataset_info.has_decoder:
        return tuple(tokens), len(weights)
    start = len(list(takewhile(not_, weights)))
    length = len(list(takewhile(bool, weights[start:])))
    return (tuple(tokens[:start]), length) if start > 1 else None  # Plain text has no prompt.


def compare(before: Sequence[Preview], after: Sequence[Preview]) -> Iterator[str]:
    """Yield the lines that show each prompt, any answer before training, and the one after."""
    for at, last in enumerate(after):
        yield f"Held-out prompt: {_shortened(last.prompt[::-1])[::-1]}"
        for when, answers in {"before": before[at : at + 1], "after": [last]}.items():
            for shown in answers:
                stop = "stops" if shown.has_stopped else "does not stop"
                yield f"  {when} ({stop}): {_shortened(shown.answer)}"


def _shortened(text: str, most: int = 200) -> str:
    words = " ".join(text.split())
    return words if len(words) <= most else f"{words[:most]}..."
