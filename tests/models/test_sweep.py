"""Every decoder of the newest Transformers. The list of flat types is this sweep's result."""

import contextlib

import pytest

from composer_masking.models.flat_types import FLAT_TYPES, FLAT_WITHOUT_MASK_FUNCTIONS
from composer_masking.models.records import text_config_of
from tests.support import sweep
from tests.support.marks import quick_only
from tests.support.runs import TOLERANCE
from tests.support.tiny import HAS_COMPOSER
from tests.support.zoo import default_config

#: No model that runs on text alone, and in float64, could be made of their default configs.
NO_TINY_MODEL = """
    apertus1p5 blip blip-2 blt chameleon cosmos3_edge deepseek_ocr2 diffusion_gemma
    dots3_note emu3 ernie4_5_vl_moe fast_vlm florence2 gemma3n gemma4_assistant
    gemma4_unified_assistant glm5_next granite4_vision hunyuan_vl hy_v4_vl idefics inkling2
    inkling2_loop inkling2_loop_text inkling2_text inkling_mm_model instructblip instructblipvideo
    janus kolibri1_1 kosmos-2 molmo2 molmo3 muse_spark musicgen musicgen_melody nemotron_h_omni
    perception_lm pi0 pi05 qwen2_5_omni_thinker qwen3_omni_moe_thinker qwen4_exp qwen4_exp_text
    reformer xlm zamba
""".split()
#: As they are by default, these attend both ways, or do not train on the next token.
NOT_CAUSAL = """
    bart bert bert-generation big_bird bigbird_pegasus blenderbot blenderbot-small camembert cpmant
    data2vec-text electra ernie evolla git marian mbart megatron-bert mvp paligemma pegasus
    pix2struct plbart pp_formulanet prophetnet rembert roberta roberta-prelayernorm roc_bert
    roformer t5gemma2 trocr udop vision-encoder-decoder whisper xlm-roberta xlm-roberta-xl xlnet
    xmod
""".split()
#: Doge's router loss is of another kind. Phi-4-multimodal has its towers inside its embedding.
KEEP_THEIR_ROWS = ["doge", "phi4_multimodal"]
TYPES = sorted({*sweep.CAUSAL, *sweep.MULTIMODAL} - {*NO_TINY_MODEL, *NOT_CAUSAL})
QUICK = ["deepseek_v32", "jamba", "llama4_text", "minimax", "opt", "qwen4_text"]
on_the_newest = pytest.mark.skipif(HAS_COMPOSER, reason="the list is of Transformers 5")


def cases_of(model):
    """Whole, cut inside the prefix, and padded on the left if the model itself can take that."""
    right, left = sweep.tree(), sweep.tree(left_padding=True)
    expected, on_the_left = (sweep.whole_batch_reference(model, each) for each in (right, left))
    assert expected.gradient.norm() > 0
    cases = [(right, None, expected), (right, 7, expected)]
    return cases + [(left, None, on_the_left)] * bool(on_the_left.gradient.isfinite().all())


def is_exact_when_flat(model, cases):
    with sweep.as_if_flat(model), contextlib.suppress(Exception):
        errors, stages = sweep.errors_and_stages(model, cases)
        return "keep_keys" in stages and max(errors) <= TOLERANCE
    return False


@on_the_newest
@pytest.mark.parametrize("model_type", [] if HAS_COMPOSER else quick_only(TYPES, QUICK))
def test_a_type_is_listed_if_it_is_exact_when_flat_and_is_deduplicated_if_not(model_type):
    model = sweep.tiny_decoder(model_type)
    cases = cases_of(model)
    is_listed = {model_type, text_config_of(model.config).model_type} <= FLAT_TYPES
    assert is_exact_when_flat(model, cases) == is_listed
    if is_listed:  # The engine then trusts that this is the model's own loss.
        batch, _, expected = cases[0]
        assert model(**batch).loss.item() == pytest.approx(expected.losses["total"], rel=TOLERANCE)
    else:
        errors, stages = sweep.errors_and_stages(model, cases[:1])
        assert max(errors) <= TOLERANCE
        assert ("share_prefixes" in stages) == (model_type not in KEEP_THEIR_ROWS)
        assert "keep_keys" not in stages


@on_the_newest
def test_each_listed_type_is_swept():
    swept = FLAT_TYPES & {*TYPES}
    inside = {text_config_of(default_config(name)).model_type for name in swept}
    assert swept | inside == FLAT_TYPES > FLAT_WITHOUT_MASK_FUNCTIONS


@on_the_newest
@pytest.mark.slow
@pytest.mark.parametrize("model_type", NO_TINY_MODEL)
def test_no_type_is_left_out_that_could_be_swept(model_type):
    with pytest.raises(Exception, check=lambda error: not isinstance(error, NameError)):  # noqa: B017
        cases_of(sweep.tiny_decoder(model_type))
