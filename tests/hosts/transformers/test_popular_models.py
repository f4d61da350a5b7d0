"""The models that people fine-tune, tiny and random, loaded by TRL and trained at its defaults."""

import pytest

from tests.support import sweep, trainers
from tests.support.trainers import assert_same_run, fit, needs_trl

pytestmark = needs_trl


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 1e4, **settings}}


STRETCHED = {"factor": 2.0, "original_max_position_embeddings": 128}
LONG_ROPE = {"short_factor": [1.0, 1.5, 2.0], "long_factor": [3.0, 4.0, 5.0], **STRETCHED}
GRANITE = {"position_embedding_type": "nope"}
DENSE = {"num_local_experts": 0, "num_experts_per_tok": 0, "router_aux_loss_coef": 0.0}
#: Each model's type, and what its released config has that the type's default one does not.
POPULAR = {
    "Llama 3": ("llama", rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **STRETCHED)),
    "Qwen2.5": ("qwen2", {"tie_word_embeddings": True}),
    "Qwen3": ("qwen3", {}),
    "Qwen3-MoE": ("qwen3_moe", {"norm_topk_prob": True}),
    "Qwen3.5": ("qwen3_5", {}),
    "Qwen3.5-MoE": ("qwen3_5_moe", {}),
    "Qwen3-VL": ("qwen3_vl", {}),
    "Qwen2.5-VL": ("qwen2_5_vl", {}),
    "Gemma 2": ("gemma2", {}),
    "Gemma 3 1B": ("gemma3_text", {}),
    "Gemma 3 4B": ("gemma3", {}),
    "Gemma 4": ("gemma4", {"use_bidirectional_attention": "vision"}),
    "Gemma 4 26B": ("gemma4", {"enable_moe_block": True, **sweep.GEMMA_EXPERTS}),
    "Mistral 7B": ("mistral", {}),
    "Mistral 3": ("mistral3", {}),
    "Ministral 3": ("ministral3", {}),
    "Phi-4": ("phi3", {}),
    "Phi-4-mini": (
        "phi3",
        rope("longrope", partial_rotary_factor=0.75, **LONG_ROPE)
        | {"original_max_position_embeddings": 128},
    ),
    "gpt-oss": ("gpt_oss", {}),
    "SmolLM3": ("smollm3", {}),
    "OLMo 3": ("olmo3", {}),
    "LFM2": ("lfm2", {}),
    "Granite 4": ("granitemoehybrid", GRANITE),
    "Granite 4 dense": ("granitemoehybrid", GRANITE | DENSE),
    "Nemotron 3": ("nemotron_h", {}),
    "GLM-4.5": ("glm4_moe", {}),
    "DeepSeek-V3": ("deepseek_v3", rope("yarn", mscale=1.0, mscale_all_dim=1.0, **STRETCHED)),
}


@pytest.mark.parametrize("name", POPULAR)
def test_stocks_update_for_under_half_the_positions(tmp_path, name):
    model_type, settings = POPULAR[name]
    model = sweep.tiny_decoder(model_type, **settings)
    if hasattr(config := model.config.get_text_config(), "output_router_logits"):
        config.output_router_logits = False  # As it is released. TRL turns it on.
    model.save_pretrained(tmp_path)
    data = trainers.rows("completions", count=8, common=70)
    options = {"model": tmp_path, "trainer_options": {"train_dataset": data}, "max_steps": 1}
    options |= {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}
    if model_type == "granitemoehybrid":  # TRL 1.14's default leaves out its `logits_scaling`.
        options["loss_type"] = "nll"
    ours, stock = (fit("sft", attached, **options) for attached in ({}, None))
    assert_same_run(ours, stock)
    assert ours.total("body_positions") + ours.total("no_grad_positions") < ours.total("total") / 2
    assert "keep_keys, chunk_logits" in ours.printed
