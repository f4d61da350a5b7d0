"""Run a flat model for sampling: each prompt once, and then only the samples that go on."""

from collections.abc import Iterator, Sequence
from os.path import commonprefix
from typing import Any

import torch
from torch import Tensor, nn

from composer_masking.attention.decoding import DecodingAttention, Span
from composer_masking.engine.host import Host
from composer_masking.families.adapter import Adapter
from composer_masking.heads.base import find_logits


class FlatDecoder:
    """Gives the next token's logits for each of these prompts, of which several may be alike.

    Under FSDP, a rank that has no more to run must call :func:`wait_for_the_others`.
    """

    def __init__(
        self, host: Host, adapter: Adapter, prompts: Sequence[Sequence[int]], max_new_tokens: int
    ) -> None:
        assert adapter.transformer is not None
        self._host, self._adapter = host, adapter
        numbers = {prompt: at for at, prompt in enumerate(dict.fromkeys(map(tuple, prompts)))}
        self._prompts, self._prompt_of = list(numbers), [numbers[tuple(each)] for each in prompts]
        lengths = list(map(len, self._prompts))
        # Each prompt keeps a position of its own, whose logits give its first token.
        self._common = min(len(commonprefix(self._prompts)), min(lengths) - 1)
        self._attention = DecodingAttention(
            adapter.transformer, lengths, self._common, self._prompt_of, max_new_tokens, host.device
        )

    def start(self, max_positions: int, *, announces: bool = True) -> Tensor:
        """Run the prompts, at most this many positions at a time. Return the first logits."""
        logits = []
        for spans in self._passes(max_positions):
            tokens, positions, ends = list[int](), list[int](), list[int]()
            for prompt, start, stop in spans:
                tokens += self._prompts[prompt][start:stop]
                positions += range(start, stop)
                ends += [len(tokens) - 1] if stop == len(self._prompts[prompt]) else []
            self._attention.expect_prompts(spans)
            wanted = torch.tensor(ends or [0])
            found = self._run(torch.tensor(tokens), torch.tensor(positions), wanted, announces)
            logits.append(found[: len(ends)])
        return torch.cat(logits)[self._prompt_of]

    def advance(self, tokens: Tensor, running: Tensor) -> Tensor:
        """Return the next logits of the samples that go on, given as indices into the last ones."""
        return self._run(tokens[running], self._attention.expect_samples(running))

    def _passes(self, most: int) -> Iterator[list[Span]]:
        whole = [Span(at, self._common, len(prompt)) for at, prompt in enumerate(self._prompts)]
        spans: list[Span] = []
        room = most
        for prompt, start, stop in [Span(0, 0, self._common), *whole]:
            while start < stop:
                size = min(stop - start, room)
                spans.append(Span(prompt, start, start + size))
                start, room = start + size, room - size
                if not room:
                    yield spans
                    spans, room = [], most
        yield from [spans] if spans else []

    def _run(
        self,
        tokens: Tensor,
        positions: Tensor,
        wanted: Tensor | None = None,
        announces: bool = True,
    ) -> Tensor:
        def gather(module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
            return None if wanted is None else (args[0][:, wanted.to(args[0].device)], *args[1:])

        adapter, inputs = (
            self._adapter,
            {"input_ids": tokens[None], "position_ids": positions[None]},
        )
        assert adapter.output_embedding is not None
        if announces and self._host.is_sharded:
            self._host.ranks.gather([True])
        with self._attention.in_use(), adapter.output_embedding.register_forward_pre_hook(gather):
            batch = adapter.with_body_inputs({}, inputs, self._host.device)
            return find_logits(adapter.forward_without_loss(batch))[0]


def wait_for_the_others(host: Host, adapter: Adapter) -> None:
    """Run the model on one token as long as any rank does, where a pass is a collective."""
    while host.is_sharded and any(is_busy for (is_busy,) in host.ranks.gather([False])):
        FlatDecoder(host, adapter, [[0]], 0).start(1, announces=False)
