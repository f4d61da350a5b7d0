"""The sampler draws what one row at a time would, and runs only the positions that it needs."""

import warnings

import pytest
import torch

from composer_masking.attention.decoding import DecodingAttention
from composer_masking.config import SkipOptions
from composer_masking.engine.decoder import CachedDecoder, FlatDecoder
from composer_masking.engine.host import PyTorchHost
from composer_masking.engine.sampler import Sampler
from composer_masking.errors import MaskingError
from composer_masking.heads.base import LossSpec
from composer_masking.models.driver import HuggingFaceDriver
from tests.models.test_families import FLAT_CASES, quirky
from tests.support import tiny, trainers

SYSTEM = [5, 9, 2, 7, 7, 3, 8]
DISTINCT = [[*SYSTEM, 4, 4, 6], [*SYSTEM, 2], SYSTEM + [4, 3, 9, 9, 2, 6, 5, 8]]
PROMPTS = [DISTINCT[0]] * 3 + [DISTINCT[1]] + [DISTINCT[2]] * 2
DRAWS = torch.rand(len(PROMPTS), 8, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
STOPS = {1, 2, 3, 4, 5}


def sampler_of(model, batch_size=None, **skipping):
    host, driver = PyTorchHost(model, None), HuggingFaceDriver(model)
    return Sampler(host, driver, SkipOptions(**skipping), LossSpec(temperature=0.8), batch_size)


@torch.no_grad()
def one_at_a_time(model, stops=STOPS):
    completions = []
    for prompt, draws in zip(PROMPTS, DRAWS, strict=True):
        completions.append(tokens := [])
        for draw in draws:
            inputs = {"input_ids": torch.tensor([prompt + tokens])}
            if model.config.is_encoder_decoder:
                inputs = {
                    "input_ids": torch.tensor([prompt]),
                    "decoder_input_ids": torch.tensor([[0, *tokens]]),
                }
            logits = model.eval()(**inputs, use_cache=False).logits[0, -1]
            tokens.append(int(((logits.double() / 0.8).softmax(0).cumsum(0) <= draw).sum()))
            if tokens[-1] in stops:
                break
    return completions


@pytest.mark.parametrize(("model_type", "attention"), FLAT_CASES)
def test_every_flat_type_draws_its_own_tokens(model_type, attention):
    model = quirky(model_type, attention)
    sampler = sampler_of(model, max_positions=6)
    assert sampler(PROMPTS, DRAWS, STOPS) == one_at_a_time(model) and sampler.decoder is FlatDecoder


@pytest.mark.parametrize("model_type", sorted({*tiny.TYPES} - {*tiny.MASKED}))
def test_every_type_draws_its_own_tokens_without_the_flat_layout(model_type):
    model = tiny.tiny_transformer(model_type)
    sampler = sampler_of(model, remove_padding=False)
    assert sampler(PROMPTS, DRAWS, STOPS) == one_at_a_time(model)
    has_fixed_cache = tiny.HAS_COMPOSER and model_type in ("cohere2", "gemma2", "gemma3_text")
    assert sampler.decoder is (None if has_fixed_cache else CachedDecoder)


def test_a_cached_decoder_runs_each_prompt_once_and_no_finished_sample():
    model, rows = tiny.tiny_transformer("opt"), []
    sampler = sampler_of(model)
    sampler(PROMPTS[:1], DRAWS[:1], STOPS)
    model.lm_head.register_forward_hook(lambda *call: rows.append(len(call[2])))
    lengths = list(map(len, sampler(PROMPTS, DRAWS, set(range(12)))))
    assert rows == [3, *(sum(n > step for n in lengths) for step in range(1, max(lengths)))]
    assert rows[-1] < len(PROMPTS)


@pytest.mark.parametrize("max_positions", [None, 6])
def test_each_prompt_runs_once_and_no_finished_sample_runs_on(max_positions):
    model, sizes = quirky("llama", "sdpa"), []
    sampler = sampler_of(model, max_positions=max_positions)
    sampler(PROMPTS[:1], DRAWS[:1], STOPS)  # The first call also tries the decoder.
    model.model.norm.register_forward_hook(lambda *call: sizes.append(call[2].shape[1]))
    completions = sampler(PROMPTS, DRAWS, STOPS)
    assert len({*map(len, completions)}) > 1 and max(sizes) <= (max_positions or 19)
    prompts = len(SYSTEM) + sum(len(each) - len(SYSTEM) for each in DISTINCT)
    assert sum(sizes) == prompts + sum(len(each) - 1 for each in completions)


@pytest.mark.parametrize("is_flat", [True, False])
def test_out_of_memory_halves_the_batch_and_draws_the_same(is_flat):
    model, failures = quirky("llama", "sdpa"), []
    expected, sampler = one_at_a_time(model), sampler_of(model, remove_padding=is_flat)
    sampler(PROMPTS[:1], DRAWS[:1], STOPS)

    def hold_two(module, inputs, logits):
        if logits.shape[:2].numel() > 2:
            failures.append(logits.shape)
            raise torch.OutOfMemoryError("CUDA out of memory")

    model.lm_head.register_forward_hook(hold_two)
    with pytest.warns(UserWarning, match="with 3 completions at a time; set max_positions"):
        assert sampler(PROMPTS, DRAWS, STOPS) == expected
    count = len(failures)
    assert sampler(PROMPTS, DRAWS, STOPS) == expected and len(failures) == count


def test_an_error_that_no_smaller_batch_cures_is_raised():
    model = quirky("llama", "sdpa")
    sampler = sampler_of(model)
    sampler(PROMPTS[:1], DRAWS[:1], STOPS)

    def fail(*call):
        raise torch.OutOfMemoryError("CUDA out of memory")

    model.lm_head.register_forward_hook(fail)
    with pytest.raises(torch.OutOfMemoryError), warnings.catch_warnings(action="ignore"):
        sampler(PROMPTS, DRAWS, STOPS)


def test_a_decoder_that_disagrees_with_the_model_is_not_used(monkeypatch):
    hides = DecodingAttention._is_hidden
    monkeypatch.setattr(DecodingAttention, "_is_hidden", lambda *call: hides(*call) & False)
    model = quirky("llama", "sdpa")
    with pytest.warns(UserWarning, match="differ from the model's own"):
        assert sampler_of(model)(PROMPTS, DRAWS, STOPS) == one_at_a_time(model)


def with_generate(sampler):
    vars(sampler)["decoder"] = None
    return sampler


EACH_WAY = {
    "flat": sampler_of,
    "cached": lambda model: sampler_of(model, remove_padding=False),
    "generate": lambda model: with_generate(sampler_of(model)),
}
each_way = pytest.mark.parametrize("way", EACH_WAY)


@each_way
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_logits_that_are_not_finite_are_an_error(way, value):
    model = tiny.tiny_transformer("llama")
    sampler = EACH_WAY[way](model)
    sampler(PROMPTS, DRAWS, STOPS)
    model.lm_head.register_forward_hook(lambda *call: call[2].index_fill(2, torch.tensor(7), value))
    with pytest.raises(MaskingError, match="logits hold NaN or infinity"):
        sampler(PROMPTS, DRAWS, STOPS)


@each_way
def test_no_id_past_the_tokenizers_is_drawn(way):
    model = tiny.tiny_transformer("llama", vocab_size=4 * tiny.VOCAB)
    assert max(map(max, EACH_WAY[way](model)(PROMPTS, DRAWS, STOPS))) >= tiny.VOCAB
    model.tokenizer = trainers.tokenizer()
    assert max(map(max, EACH_WAY[way](model)(PROMPTS, DRAWS, STOPS))) < tiny.VOCAB


@each_way
@pytest.mark.parametrize("model_type", ["gemma2", "gemma3_text", "mistral"])
def test_a_window_that_ends_among_the_drawn_tokens(way, model_type):
    model = tiny.tiny_transformer(model_type, sliding_window=16)
    model.generation_config.eos_token_id = None
    assert EACH_WAY[way](model)(PROMPTS, DRAWS, set()) == one_at_a_time(model, set())


@each_way
@pytest.mark.parametrize("model_type", ["mixtral", "qwen3_moe"])
def test_a_model_with_a_router_loss(way, model_type):
    model = tiny.tiny_transformer(model_type, output_router_logits=True)
    assert EACH_WAY[way](model)(PROMPTS, DRAWS, STOPS) == one_at_a_time(model)
    assert model.config.output_router_logits


def test_generate_leaves_out_the_models_own_settings():
    model = tiny.tiny_transformer("llama")
    vars(model.generation_config).update(repetition_penalty=3.0, do_sample=True, top_k=2)
    assert EACH_WAY["generate"](model)(PROMPTS, DRAWS, STOPS) == one_at_a_time(model)
