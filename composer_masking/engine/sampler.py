"""Sample a policy's completions. Each depends on its own draws alone, and not on its neighbours."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule

from composer_masking.config import SkipOptions
from composer_masking.engine.decoder import CachedDecoder, Decoder, FlatDecoder
from composer_masking.engine.host import Host
from composer_masking.engine.memory import is_out_of_memory
from composer_masking.errors import NotFinite
from composer_masking.heads.base import LossSpec, find_logits
from composer_masking.models.driver import ModelDriver
from composer_masking.models.probe import WINDOW, probe_rows
from composer_masking.models.switches import in_mode, with_narrow_windows
from composer_masking.patching import patched
from composer_masking.plan.columns import pad_rows
from composer_masking.plan.flat import Flat

NO_TOKEN = -1
# Without `max_positions`, prompts run this many positions at a time.
_PROMPT_POSITIONS = 4096


class Sampler:
    """Samples ``batch_size`` completions at a time, or else as many as fit. All ranks must call."""

    def __init__(
        self,
        host: Host,
        driver: ModelDriver,
        skipping: SkipOptions,
        spec: LossSpec,
        batch_size: int | None,
    ) -> None:
        assert driver.facts is not None
        self._host, self._driver, self._facts = host, driver, driver.facts
        self._skipping, self._spec = skipping, spec
        # An embedding may be padded past the tokenizer's last id, and no text has such a token.
        tokenizer = getattr(driver.model, "tokenizer", None)
        self._vocabulary = spec.vocabulary or (
            tokenizer and max(tokenizer.get_vocab().values()) + 1
        )
        self._batch_size = batch_size
        self._positions = skipping.fixed_positions or _PROMPT_POSITIONS
        self._is_right: dict[type[Decoder], bool] = {}

    def __call__(self, prompts: list[list[int]], draws: Tensor, stops: set[int]) -> list[list[int]]:
        """Return a completion of each prompt, from uniform draws of shape (prompts, tokens)."""
        vars(self).pop("decoder", None)  # The model may have been changed since the last call.
        with self._sampling():
            completions = self._sample(prompts, draws.to(self._host.device), stops)
        # Only now, as the other ranks may be waiting in a pass until here.
        has_failed = any(NO_TOKEN in completion for completion in completions)
        if self._host.ranks.any(has_failed):
            raise NotFinite(
                "the model's logits hold NaN or infinity, so no token can be drawn",
                "resume from an earlier checkpoint with a lower learning rate or a wider precision",
            )
        return completions

    def _sample(self, prompts: list[list[int]], draws: Tensor, stops: set[int]) -> list[list[int]]:
        completions = list[list[int]]()
        if self._host.is_sharded and self.decoder is None:
            return self._generate_in_step(prompts, draws, stops)
        sample = self._generate if self.decoder is None else self._decode
        while len(completions) < len(prompts):
            span = slice(len(completions), len(completions) + (self._batch_size or len(prompts)))
            try:
                completions += sample(prompts[span], draws[span], stops)
                continue
            except Exception as error:
                # A sharded rank that has left a pass cannot join the others in it again.
                is_least = len(prompts[span]) == 1 and self._positions <= 64
                if not is_out_of_memory(error) or self._host.is_sharded or is_least:
                    raise
            self._take_less(len(prompts[span]))  # Only here has the error let go of its tensors.
        if self.decoder is not None:
            self.decoder.wait_for_the_others(self._host, self._driver)
        return completions

    @cached_property
    def decoder(self) -> type[Decoder] | None:
        """The fastest decoder that gives the model's own logits on its device, if any does."""
        for decoder in self._candidates():
            if decoder not in self._is_right:
                with with_narrow_windows(self._driver.model, WINDOW):
                    ranks = self._host.ranks.gather([self._agrees(decoder)])
                self._is_right[decoder] = all(agrees for (agrees,) in ranks)
            if self._is_right[decoder]:
                return decoder
            self._host.warn_of_speed(
                f"sampling does without its {decoder.__name__}, whose logits differ from the "
                "model's own"
            )
        return None

    def _candidates(self) -> Iterator[type[Decoder]]:
        driver, host = self._driver, self._host
        if any(driver.obstacles("sparse_logits")):
            return
        against_flat = [
            *driver.obstacles("trim_padding", shifts=True),
            *driver.obstacles("remove_padding"),
            *host.obstacles("remove_padding", driver),
        ]
        # A hybrid's states, and RoPE that follows a row's length, need the model's own cache.
        is_flat = driver.layout_without_padding is Flat and self._skipping.remove_padding
        if is_flat and not (self._facts.mixers or self._facts.rope_threshold):
            yield from [] if against_flat else [FlatDecoder]
        # Only `generate` can size a cache that does not grow. Under FSDP, a rank that runs its
        # encoder cannot keep step with one that does not.
        has_fixed_cache = getattr(self._facts.config, "cache_implementation", None)
        if not (has_fixed_cache or (host.is_sharded and self._facts.has_decoder)):
            yield CachedDecoder

    def _agrees(self, kind: type[Decoder]) -> bool:
        driver, device = self._driver, self._host.device
        first, second, third, fourth = probe_rows(self._facts.config)
        # One prompt comes twice, and its tokens go on past the window. The other starts past it.
        prompts = [first[: WINDOW - 1], first[: WINDOW - 1], third[: WINDOW + 1]]
        following = [first[-2:], second[-2:], fourth[-2:]]
        decoder, running = kind(self._host, driver, prompts, 2), torch.arange(3, device=device)
        logits = [decoder.start(self._positions)]
        logits += [
            decoder.advance(ids, running) for ids in torch.tensor(following, device=device).T
        ]
        expected = []
        for prompt, tokens in zip(prompts, following, strict=True):
            inputs = {"input_ids": prompt + tokens}
            if self._facts.has_decoder:
                start = self._facts.module.generation_config.decoder_start_token_id
                inputs = {"input_ids": prompt, "decoder_input_ids": [start, *tokens]}
            batch = {key: torch.tensor([ids], device=device) for key, ids in inputs.items()}
            batch["sequence_id"] = torch.zeros_like(batch["input_ids"])  # MPT may need it.
            expected.append(find_logits(driver.forward_without_loss(batch))[0, -3:].float())
        decoded, whole = torch.stack(logits, 1), torch.stack(expected)
        tolerance = 1e-3 if decoded.dtype.itemsize > 2 and not self._host.autocast_dtype else 0.1
        return bool(torch.dist(decoded.float(), whole) <= tolerance * whole.norm())

    @contextmanager
    def _sampling(self) -> Iterator[None]:
        with (
            torch.no_grad(),
            in_mode(self._driver.model, training=False),
            self._host.autocast(allows_fp8=False),
            torch.compiler.set_stance("force_eager"),  # Every pass has another shape.
            # A router's loss would be computed in every pass, from a mask that no longer fits.
            patched(self._facts.config, output_router_logits=False)
            if self._driver.has_router_loss
            else nullcontext(),
        ):
            yield

    def _take_less(self, failed: int) -> None:
        self._batch_size = math.ceil(failed / 2)
        self._positions = min(self._positions, max(self._positions // 2, 64))
        torch.cuda.empty_cache()
        self._host.warn(
            f"sampling ran out of memory, and goes on with {self._batch_size} completions at a "
            "time",
            f"set {self._host.sampling_option} to that or less to spare the retry",
            topic="sampling memory",
        )

    def _decode(self, prompts: list[list[int]], draws: Tensor, stops: set[int]) -> list[list[int]]:
        assert self.decoder is not None
        decoder = self.decoder(self._host, self._driver, prompts, draws.shape[1] - 1)
        logits, rows = decoder.start(self._positions), list(range(len(prompts)))
        completions: list[list[int]] = [[] for _ in prompts]
        ends = {*stops, NO_TOKEN}
        for step in range(draws.shape[1]):
            real = logits[:, : self._vocabulary]
            tokens = draw_tokens(real, draws[rows, step], self._spec.temperature)
            for row, token in zip(rows, tokens.tolist(), strict=True):
                completions[row].append(token)
            running = [at for at, row in enumerate(rows) if completions[row][-1] not in ends]
            if not running or step + 1 == draws.shape[1]:
                break
            rows = [rows[at] for at in running]
            logits = decoder.advance(tokens, torch.tensor(running, device=tokens.device))
        return completions

    def _generate(
        self, prompts: list[list[int]], draws: Tensor, stops: set[int]
    ) -> list[list[int]]:
        model: Any = self._driver.model
        with _root_gathered(model):
            return sample_completions(
                model.generate,
                self._facts.module,
                prompts,
                draws,
                stop_tokens=stops,
                temperature=self._spec.temperature,
                vocabulary=self._vocabulary,
                synced_gpus=self._host.is_sharded,
            )

    def _generate_in_step(
        self, prompts: list[list[int]], draws: Tensor, stops: set[int]
    ) -> list[list[int]]:
        size, completions = self._batch_size or max(len(prompts), 1), []
        counts = self._host.ranks.gather([math.ceil(len(prompts) / size)])
        for start in range(0, int(max(count for (count,) in counts)) * size, size):
            # A rank that has no prompts left must still run the model.
            some, numbers = prompts[start : start + size], draws[start : start + size]
            numbers = numbers if some else draws.new_zeros(1, draws.shape[1])
            completions += self._generate(some or [[0]], numbers, stops)
        return completions[: len(prompts)]


def draw_tokens(logits: Tensor, draws: Tensor, temperature: float) -> Tensor:
    """Return each row's first token at which the cumulative probability exceeds the row's draw.

    Logits that give no probabilities, such as NaN, get ``NO_TOKEN``.
    """
    below = (logits.double() / temperature).softmax(1).cumsum(1)
    tokens = torch.searchsorted(below, draws[:, None] * below[:, -1:], right=True)
    return tokens[:, 0].clamp(max=logits.shape[1] - 1).masked_fill(below[:, -1].isnan(), NO_TOKEN)


def sample_completions(
    generate: Callable[..., Tensor],
    model: Any,
    prompts: Sequence[Sequence[int]],
    draws: Tensor,
    *,
    stop_tokens: Collection[int] = (),
    temperature: float = 1.0,
    vocabulary: int | None = None,
    **options: Any,
) -> list[list[int]]:
    """Sample through ``generate``, with ``draws`` in [0, 1) of shape (prompts, most tokens).

    A completion then depends on its own draws alone, and not on what it is sampled beside. It ends
    with its first stop token.
    """
    from transformers import GenerationConfig, LogitsProcessorList

    is_causal = not model.config.is_encoder_decoder
    defaults, side = model.generation_config, "left" if is_causal else "right"
    stops = sorted(stop_tokens)
    input_ids = pad_rows(prompts, 0, side=side).to(draws.device)
    attention = pad_rows([[1] * len(prompt) for prompt in prompts], 0, side=side)
    start = input_ids.shape[1] if is_causal else 1

    drawn: list[Tensor] = []

    def draw(so_far: Tensor, logits: Tensor) -> Tensor:
        tokens = draw_tokens(logits[:, :vocabulary], draws[:, so_far.shape[1] - start], temperature)
        drawn.append(tokens)
        return torch.zeros_like(logits).scatter_(1, tokens[:, None].clamp(min=0), 1)

    window = getattr(model.config.get_text_config(), "sliding_window", None)
    # A model's own top-k or repetition penalty would sample from another policy than is scored.
    config = GenerationConfig(
        max_new_tokens=draws.shape[1],
        eos_token_id=stops or None,
        pad_token_id=0,
        # Some caches show a layer more or fewer keys than its window does.
        use_cache=input_ids.shape[1] + draws.shape[1] <= (window or math.inf),
        decoder_start_token_id=defaults.decoder_start_token_id,
    )
    with patched(model, generation_config=config):
        generate(
            input_ids=input_ids,
            attention_mask=attention.to(draws.device),
            generation_config=config,
            logits_processor=LogitsProcessorList([draw]),
            **options,
        )
    sampled = torch.stack(drawn, dim=1).cpu()
    is_stop = torch.isin(sampled, torch.tensor(stops, dtype=torch.long)).long()
    is_kept = is_stop.cumsum(1) - is_stop == 0
    return [row[kept].tolist() for row, kept in zip(sampled, is_kept, strict=True)]


@contextmanager
def _root_gathered(model: Any) -> Iterator[None]:
    """Gather FSDP2's root weights, as a seq2seq or PEFT model's ``generate`` skips its forward."""
    root = model if isinstance(model, FSDPModule) else getattr(model, "model", None)
    if isinstance(root, FSDPModule):
        root._get_fsdp_state()._lazy_init()
        root.unshard()
    yield
    if isinstance(root, FSDPModule):
        root.reshard()
