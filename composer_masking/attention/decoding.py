"""Attention for sampling, which stores each prompt's keys once, however many samples read them.

A sample attends to three stretches: the prefix that all prompts have in common, the rest of its own
prompt, and the tokens that it has drawn so far.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from composer_masking.attention.sdpa import Rule, Sdpa
from composer_masking.attention.tree import Attention
from composer_masking.models.facts import ModelFacts
from composer_masking.reductions import widest_float


class PromptSpan(NamedTuple):
    """Some neighbouring positions of one prompt. Those of the common prefix belong to the first."""

    prompt: int
    start: int
    stop: int


class _Stored(NamedTuple):
    """One layer's keys and values, stacked along the first axis."""

    common: Tensor  # (2, heads, positions, size)
    rest: Tensor  # (2, prompts, heads, positions, size)
    drawn: Tensor  # (2, samples, heads, positions, size)


class DecodingAttention(Attention):
    """Attends for prompts of these ``lengths``. ``prompt_of`` has each sample's, in order."""

    def __init__(
        self,
        facts: ModelFacts,
        lengths: Sequence[int],
        common: int,
        prompt_of: Sequence[int],
        max_new_tokens: int,
        device: torch.device,
    ) -> None:
        super().__init__(facts)
        self._common, self._max_new_tokens = common, max_new_tokens
        self._lengths = torch.tensor(lengths, device=device)
        self._num_prompts, self._widest = len(lengths), max(lengths) - common
        counts, numbers = [0] * len(lengths), []
        for prompt in prompt_of:
            numbers.append(counts[prompt])
            counts[prompt] += 1
        self._group_size = max(counts)
        #: For each sample that is still running, its prompt and its number in that one's group.
        self._prompts, self._numbers = torch.tensor([prompt_of, numbers], device=device)
        self._stored: dict[nn.Module, _Stored] = {}
        self._spans: Sequence[PromptSpan] = ()
        self._num_drawn, self._sdpa = 0, Sdpa()
        self._masks: dict[int | None, Tensor] = {}

    def expect_prompts(self, spans: Sequence[PromptSpan]) -> None:
        """Ready the next pass for these spans, end to end. A prompt's must come in order."""
        self._spans, self._sdpa = spans, Sdpa()

    def expect_samples(self, running: Tensor) -> Tensor:
        """Ready the next pass for one token of these samples of the last. Return its positions."""
        if len(running) < len(self._prompts):
            self._prompts, self._numbers = self._prompts[running], self._numbers[running]
            for module, stored in self._stored.items():
                self._stored[module] = stored._replace(drawn=stored.drawn[:, running])
        self._spans, self._masks = (), {}
        self._num_drawn += 1
        return self._lengths[self._prompts] + self._num_drawn - 1

    def _attend(
        self, module: nn.Module, rule: Rule, query: Tensor, key: Tensor, value: Tensor, options: Any
    ) -> Tensor:
        new = torch.stack([key, value])
        if module not in self._stored:
            heads, size = key.shape[1:]
            self._stored[module] = _Stored(
                key.new_zeros(2, heads, self._common, size),
                key.new_zeros(2, self._num_prompts, heads, self._widest, size),
                key.new_zeros(2, len(self._prompts), heads, self._max_new_tokens, size),
            )
        stored = self._stored[module]
        if not self._spans:
            stored.drawn[:, :, :, self._num_drawn - 1] = new
            return self._for_samples(rule, stored, query)
        sizes = [span.stop - span.start for span in self._spans]
        pieces = zip(self._spans, query.split(sizes), new.split(sizes, 1), strict=True)
        return torch.cat([self._for_a_span(rule, stored, *piece) for piece in pieces])

    def _for_a_span(
        self, rule: Rule, stored: _Stored, span: PromptSpan, query: Tensor, new: Tensor
    ) -> Tensor:
        if span.stop <= self._common:
            stored.common[:, :, span.start : span.stop] = new.transpose(1, 2)
            path = stored.common[:, :, : span.stop]
        else:
            rest = stored.rest[:, span.prompt, :, : span.stop - self._common]
            rest[:, :, span.start - self._common :] = new.transpose(1, 2)
            path = torch.cat([stored.common, rest], dim=2)
        return self._sdpa.on_paths(rule, ([len(query)], [span.stop]), query, *path.transpose(1, 2))

    def _for_samples(self, rule: Rule, stored: _Stored, query: Tensor) -> Tensor:
        # Each key head serves a group of query heads: (samples, heads, group, size).
        query = query.unflatten(1, (stored.common.shape[1], -1))
        stretches = stored.common, stored.rest, stored.drawn[:, :, :, : self._num_drawn]
        products: Any = self._with_common, self._with_prompts, torch.matmul
        pairs = list(zip(products, stretches, strict=True))
        scores = torch.cat([multiply(query, keys.mT) for multiply, (keys, _) in pairs], dim=-1)
        scores = scores.to(widest_float(scores)) * rule.scale
        scores = scores if rule.cap is None else rule.cap * torch.tanh(scores / rule.cap)
        scores = scores.masked_fill(self._is_hidden(rule.window), -math.inf)
        width = scores.shape[-1]
        if rule.sinks is not None:
            sinks = rule.sinks.view(*query.shape[1:3], 1).expand(len(query), -1, -1, -1)
            scores = torch.cat([scores, sinks], dim=-1)
        shares = scores.softmax(-1)[..., :width].to(query.dtype)
        parts = shares.split([stretch.shape[-2] for stretch in stretches], dim=-1)
        first, *rest = (
            multiply(part, values)
            for part, (multiply, (_, values)) in zip(parts, pairs, strict=True)
        )
        return sum(rest, first).flatten(1, 2)

    def _with_common(self, rows: Tensor, shared: Tensor) -> Tensor:
        """Multiply every sample's rows by one matrix for each head."""
        product = rows.transpose(0, 1).flatten(1, 2) @ shared
        return product.unflatten(1, (len(rows), rows.shape[2])).transpose(0, 1)

    def _with_prompts(self, rows: Tensor, shared: Tensor) -> Tensor:
        """Multiply each sample's rows by its prompt's matrix, which is not copied for it."""
        _, heads, group, size = rows.shape
        grid = rows.new_zeros(self._num_prompts, heads, self._group_size, group, size)
        grid[self._prompts, :, self._numbers] = rows
        product = (grid.flatten(2, 3) @ shared).unflatten(2, (self._group_size, group))
        return product[self._prompts, :, self._numbers]

    def _is_hidden(self, window: int | None) -> Tensor:
        """Return, for each sample and stored key, whether it is padding or outside the window."""
        if window not in self._masks:
            lengths, width = self._lengths[self._prompts, None], self._common + self._widest
            columns = torch.arange(width + self._num_drawn, device=lengths.device)
            positions = torch.where(columns < width, columns, columns - width + lengths)
            is_hidden = (columns < width) & (columns >= lengths)
            if window is not None:
                is_hidden |= lengths + self._num_drawn - 1 - positions >= window
            self._masks[window] = is_hidden[:, None, None]
        return self._masks[window]
