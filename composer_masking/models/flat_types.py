"""The model types that run flat. `tests/models/test_sweep.py` finds them, and keeps this true."""

FLAT_TYPES = frozenset(
    """
    afmoe apertus apertus1p5_text arcee aria aria_text axk1 aya_vision bailing_hybrid bamba beam
    biogpt bitnet codegen cohere cohere2 cohere2_moe cohere2_vision cohere_compass
    cohere_compass_text cosmos3_omni ctrl cwm dbrx deepseek_v2 deepseek_v3 deepseek_vl
    deepseek_vl_hybrid dots1 ergo ernie4_5 ernie4_5_moe exaone exaone4 exaone4_5 exaone_moe falcon
    falcon_h1 flex_olmo flint fuyu gemma gemma2 gemma3 gemma3_text gemma3n_text gemma4 gemma4_text
    gemma4_unified gemma4_unified_text glm glm4 glm46v glm4_moe glm4_moe_lite glm4v glm4v_moe
    glm4v_moe_text glm4v_text glm_ocr glm_ocr_text glmga got_ocr2 gpt-sw3 gpt2 gpt_bigcode gpt_neox
    gpt_oss gptj granite granite_docling granite_docling_text granite_swa granitemoe granitemoe_swa
    granitemoehybrid granitemoeshared helium hunyuan_v1_dense hunyuan_v1_moe hy_v3 hyperclovax
    hyperclovax_vision_v2 idefics2 idefics3 internlm3 internvl iquestcoder jais2 jetmoe kimi_k25
    kimi_linear kolibri1 laguna lara_mini lfm2 lfm2_moe lfm2_vl lfm3 lfm3_vl lighton_ocr llama llava
    llava_next llava_next_video llava_onevision llava_onevision1_5 longcat_flash mamba2 mellum
    mimo_v2_flash minicpm3 minicpm5_moe minicpm_ocr minicpmv4_6 minicpmv4_7 minimax_m2 minimax_m3_vl
    minimax_m3_vl_text ministral ministral3 mistral mistral3 mistral4 mixtral mllama
    mllama_text_model modernbert-decoder moshi moss_transcribe_diarize muse_glimmer
    muse_glimmer_text nanochat nemotron nemotron_h olmo olmo2 olmo3 olmo_hybrid olmoe ovis2 ovis2_5
    paddleocr_vl paddleocr_vl_text param2moe persimmon phi phi3 phimoe pp_chart2table qianfan_ocr
    qwen2 qwen2_5_vl qwen2_5_vl_text qwen2_moe qwen2_vl qwen2_vl_text qwen3 qwen3_5 qwen3_5_moe
    qwen3_5_moe_text qwen3_5_text qwen3_moe qwen3_next qwen3_vl qwen3_vl_moe qwen3_vl_moe_text
    qwen3_vl_text sarvam_mla sarvam_moe seed_oss shieldgemma2 smollm3 smolvlm solar_open stablelm
    starcoder2 step3p5 step3p7 vaultgemma video_llama_3 video_llava vipllava youtu zamba2
    """.split()
)
#: Before 4.53, Transformers does not say what a layer's mask is. Only these then run flat.
FLAT_WITHOUT_MASK_FUNCTIONS = frozenset(
    """
    cohere cohere2 deepseek_v3 gemma gemma2 gemma3_text glm glm4 gpt2 gpt_neox granite helium llama
    mistral mixtral olmo olmo2 phi phi3 qwen2 qwen3 qwen3_moe starcoder2
    """.split()
)
