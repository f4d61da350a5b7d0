"""`check --shrink` needs no weights, and gives the verdict that the real model would."""

import json

import pytest
import transformers

from composer_masking.hosts.composer.check import building
from tests.hosts.composer.test_cli import assert_bad_input
from tests.support.commands import report, run
from tests.support.templates import byte_tokenizer
from tests.support.zoo import KINDS

QUICK = ["--shrink", "--steps", 1, "--rows", 4]
# llm-foundry does not find the layers of these.
NOT_IN_FOUNDRY = """
    bert bert-generation big_bird biogpt camembert cpmant data2vec-text electra ernie falcon_mamba
    git gpt_neox_japanese mamba mamba2 mega megatron-bert open-llama rembert roberta
    roberta-prelayernorm roc_bert roformer rwkv xglm xlm xlm-roberta xlm-roberta-xl xlnet xmod
""".split()
# These do not run at a tiny size, or have a loss that scores no target.
NOT_SHRUNK = """
    codegen dbrx emu3 jetmoe mllama moshi nemotron prophetnet qdqbert recurrent_gemma reformer
    speech_to_text_2 transfo-xl xlm-prophetnet zamba2 gptsan-japanese qwen2_audio
""".split()
WITHOUT_DEFAULTS = "musicgen musicgen_melody phi4_multimodal encoder-decoder".split()


def saved(config, folder):
    config.save_pretrained(folder)
    byte_tokenizer("<|endoftext|>").save_pretrained(folder)
    return f"variables.model={folder}"


@pytest.fixture
def sizes(monkeypatch):
    """How many parameters each model has that `check` builds."""
    found, build = [], building.build_composer_model

    def build_and_count(*arguments, **options):
        model = build(*arguments, **options)
        found.append(sum(each.numel() for each in model.parameters()))
        return model

    monkeypatch.setattr(building, "build_composer_model", build_and_count)
    return found


def test_a_70b_gpu_config(tiny_hub, tmp_path):
    config = transformers.LlamaConfig(
        vocab_size=128256,
        hidden_size=8192,
        intermediate_size=28672,
        num_hidden_layers=80,
        num_attention_heads=64,
        num_key_value_heads=8,
        pad_token_id=128004,
    )
    arguments = [saved(config, tmp_path), "--shrink", "--steps", 1, "max_seq_len=128"]
    replaced = "\n".join(report("check", tiny_hub, "gpu_fsdp", *arguments)["replaced"])
    for setting in ("fsdp_config", "amp_bf16 -> fp32", "flash_attention", "-> cpu", "128 -> 8"):
        assert setting in replaced


@pytest.mark.parametrize(
    ("name", "arguments", "status"),
    [
        (
            "mpt_pretrain",
            ["model={attn_config: {attn_impl: flash}, loss_fn: fused_crossentropy}"],
            0,
        ),
        pytest.param("distillation", [], 0, marks=pytest.mark.slow),
        pytest.param("dpo", [], 0, marks=pytest.mark.slow),
        ("t5", ["algorithms=null"], 1),
    ],
)
def test_the_verdict_is_kept(tiny_hub, name, arguments, status):
    assert report("check", tiny_hub, name, *QUICK, *arguments, status=status)["replaced"]


@pytest.mark.slow
def test_megablocks_with_only_the_keys_that_it_needs(tiny_hub):
    experts = "ffn_type: mb_dmoe, moe_num_experts: 16, moe_top_k: 4, moe_world_size: 1"
    found = report("check", tiny_hub, "mpt_pretrain", *QUICK, f"model.ffn_config={{{experts}}}")
    assert "lbl" in found["cut_dependent"][0]


def test_nested_sizes_and_experts(tiny_hub, tmp_path, sizes):
    config = transformers.DbrxConfig(
        d_model=6144,
        n_heads=48,
        n_layers=40,
        attn_config={"kv_n_heads": 8, "clip_qkv": 8, "rope_theta": 500000},
        ffn_config={"ffn_hidden_size": 10752, "moe_num_experts": 16, "moe_top_k": 4},
    )
    assert report("check", tiny_hub, "quickstart", saved(config, tmp_path), *QUICK)["passed"]
    assert sizes[0] < 2_000_000


@pytest.mark.parametrize("arguments", [QUICK, []], ids=["shrunk", "whole"])
def test_a_teacher_with_two_tokens_swapped(tiny_hub, tmp_path, arguments):
    transformers.AutoModelForCausalLM.from_pretrained(tiny_hub / "teacher").save_pretrained(
        tmp_path
    )
    byte_tokenizer("<|im_end|>").save_pretrained(tmp_path)
    core = json.loads((tmp_path / "tokenizer.json").read_text())
    ids = core["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    (tmp_path / "tokenizer.json").write_text(json.dumps(core))
    result = run("check", tiny_hub, "distillation", f"variables.teacher={tmp_path}", *arguments)
    assert_bad_input(result, "'a'")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "model_type"),
    [(kind, name) for kind in ("CausalLM", "Seq2SeqLM") for name in KINDS[kind] if name != "mpt"],
)
def test_every_type_passes_or_is_refused_by_name(tiny_hub, tmp_path, sizes, kind, model_type):
    """Transformers' MPT is left out, as llm-foundry's takes its name once one has been saved."""
    if model_type in WITHOUT_DEFAULTS:
        pytest.skip("Transformers cannot make or save its default config")
    config = transformers.AutoConfig.for_model(model_type)
    model = saved(config, tmp_path)
    name = "t5" if kind == "Seq2SeqLM" else "quickstart"
    result = run("check", tiny_hub, name, model, *QUICK)
    if model_type not in NOT_IN_FOUNDRY + NOT_SHRUNK:
        assert result.exit_code == 0, result.output
        assert sizes[0] < 20_000_000
        return
    assert result.exit_code == 2, result.output
    (line,) = result.stderr.splitlines()
    assert f"of type {config.model_type!r}" in line
    assert ("llm-foundry cannot train" in line) == (model_type in NOT_IN_FOUNDRY)
