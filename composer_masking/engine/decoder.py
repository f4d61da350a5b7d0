"""Run a model for sampling: each prompt once, and then only the samples that go on."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from os.path import commonprefix
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from composer_masking.attention.decoding import DecodingAttention, PromptSpan
from composer_masking.engine.host import Host
from composer_masking.heads.base import find_logits
from composer_masking.models.driver import ModelDriver
from composer_masking.plan.columns import pad_rows


class Decoder(ABC):
    """Gives the next token's logits for a list of prompts, in which a prompt may be repeated.

    Under FSDP, a rank that has no more to run must call :meth:`wait_for_the_others`.
    """

    def __init__(
        self, host: Host, driver: ModelDriver, prompts: Sequence[Sequence[int]], max_new_tokens: int
    ) -> None:
        assert driver.facts is not None
        self._host, self._driver, self._facts = host, driver, driver.facts
        numbers = {prompt: at for at, prompt in enumerate(dict.fromkeys(map(tuple, prompts)))}
        self._prompts, self._prompt_of = list(numbers), [numbers[tuple(each)] for each in prompts]
        self._max_new_tokens, self._announces = max_new_tokens, host.is_sharded

    @abstractmethod
    def start(self, max_positions: int) -> Tensor:
        """Run the prompts, ``max_positions`` at a time. Return the logits of each first token."""

    @abstractmethod
    def advance(self, tokens: Tensor, running: Tensor) -> Tensor:
        """Feed each sample its token. Return the next logits of the ``running`` samples."""

    @classmethod
    def wait_for_the_others(cls, host: Host, driver: ModelDriver) -> None:
        """Run the model on one token as long as any rank does, where a pass is a collective."""
        while host.is_sharded and host.ranks.any(False):
            idle = cls(host, driver, [[0]], 0)
            idle._announces = False
            idle.start(1)

    @contextmanager
    def _running(self, wanted: Tensor | slice) -> Iterator[None]:
        """Return the context of a pass whose head runs only on the ``wanted`` positions."""

        def gather(module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
            # A tied MPT also calls this module with token ids, for the input lookup.
            return (args[0][:, wanted], *args[1:]) if args[0].is_floating_point() else None

        assert self._driver.output_embedding is not None
        if self._announces:
            self._host.ranks.gather([True])
        with self._driver.output_embedding.register_forward_pre_hook(gather):
            yield


class FlatDecoder(Decoder):
    """Runs the flat layout, so a prompt's keys are stored once, and a common prefix runs once."""

    def start(self, max_positions: int) -> Tensor:
        lengths, logits = list(map(len, self._prompts)), []
        # Each prompt keeps a position of its own, whose logits give its first token.
        common = min(len(commonprefix(self._prompts)), min(lengths) - 1)
        self._attention = DecodingAttention(
            self._facts,
            lengths,
            common,
            self._prompt_of,
            self._max_new_tokens,
            self._host.device,
        )
        whole = [
            PromptSpan(0, 0, common),
            *(PromptSpan(at, common, n) for at, n in enumerate(lengths)),
        ]
        for spans in _in_passes(whole, max_positions):
            tokens, positions, ends = list[int](), list[int](), list[int]()
            for prompt, start, stop in spans:
                tokens += self._prompts[prompt][start:stop]
                positions += range(start, stop)
                ends += [len(tokens) - 1] if stop == lengths[prompt] else []
            self._attention.expect_prompts(spans)
            last = self._run(*map(torch.tensor, (tokens, positions, ends or [0])))
            logits.append(last[: len(ends)])
        return torch.cat(logits)[self._prompt_of]

    def advance(self, tokens: Tensor, running: Tensor) -> Tensor:
        return self._run(tokens[running], self._attention.expect_samples(running), slice(None))

    def _run(self, tokens: Tensor, positions: Tensor, wanted: Tensor | slice) -> Tensor:
        inputs = {"input_ids": tokens[None], "position_ids": positions[None]}
        batch = self._driver.with_body_inputs({}, inputs, self._host.device)
        with self._running(wanted), self._attention.in_use():
            return find_logits(self._driver.forward_without_loss(batch))[0]


class CachedDecoder(Decoder):
    """Runs padded rows with the model's own cache, which is copied for each sample of a prompt."""

    _cache: Any
    _encoded: Tensor | None

    def start(self, max_positions: int) -> Tensor:
        side, device = "right" if self._facts.has_decoder else "left", self._host.device
        tokens = pad_rows(self._prompts, 0, side=side).to(device)
        self._mask = pad_rows([[1] * len(each) for each in self._prompts], 0, side=side).to(device)
        self._rows = torch.tensor(self._prompt_of, device=device)
        inputs: dict[str, Any] = {"input_ids": tokens}
        if self._facts.has_decoder:
            first = self._facts.module.generation_config.decoder_start_token_id
            inputs["decoder_input_ids"] = torch.full_like(tokens[:, :1], first)
        return self._run(inputs, tokens.shape[1])[self._rows]

    def advance(self, tokens: Tensor, running: Tensor) -> Tensor:
        rows, self._rows = self._rows[running], torch.arange(len(running), device=running.device)
        if not rows.equal(torch.arange(len(self._mask), device=rows.device)):
            self._mask, self._encoded = _take_rows((self._mask, self._encoded), rows)
            if hasattr(self._cache, "reorder_cache"):
                self._cache.reorder_cache(rows)
            else:
                self._cache = _take_rows(self._cache, rows)
        inputs = {"past_key_values": self._cache}
        if self._facts.has_decoder:
            inputs |= {
                "encoder_outputs": (self._encoded,),
                "decoder_input_ids": tokens[running, None],
            }
        else:
            inputs["input_ids"] = tokens[running, None]
            self._mask = F.pad(self._mask, (0, 1), value=1)
        return self._run(inputs, 1)

    def _run(self, inputs: dict[str, Any], width: int) -> Tensor:
        facts = self._facts
        needs_positions = not (facts.has_decoder or facts.family.discounts_padding)
        if needs_positions and "position_ids" in facts.forward_args:
            inputs["position_ids"] = (self._mask.cumsum(1) - 1).clamp(min=0)[:, -width:]
        # A ComposerModel would not pass the cache on.
        model: Any = self._driver.model
        is_bare = model is self._facts.module or hasattr(model, "peft_config")
        with self._running(slice(-1, None)):
            outputs = (model if is_bare else model.model)(
                **inputs, attention_mask=self._mask, use_cache=True
            )
        self._cache = outputs["past_key_values"]
        self._encoded = outputs.get("encoder_last_hidden_state")
        return outputs["logits"][:, -1]


def _take_rows(tensors: Any, rows: Tensor) -> Any:
    if isinstance(tensors, tuple | list):
        return type(tensors)(_take_rows(inner, rows) for inner in tensors)
    return None if tensors is None else tensors[rows]


def _in_passes(spans: list[PromptSpan], most: int) -> Iterator[list[PromptSpan]]:
    """Yield the spans in order, cut and grouped into passes of at most ``most`` positions."""
    group: list[PromptSpan] = []
    room = most
    for prompt, start, stop in spans:
        while start < stop:
            size = min(stop - start, room)
            group.append(PromptSpan(prompt, start, start + size))
            start, room = start + size, room - size
            if not room:
                yield group
                group, room = [], most
    yield from [group] if group else []
