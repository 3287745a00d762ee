"""Says which tokenizer class `AutoTokenizer` picks for the `model_type` in a config.json.

tests/interop/test_tokenizer_folders.py compares these tables with those of `transformers`.
"""

# These types get no class, so tokenizer.json is taken as it is, whatever class the folder names.
_CLASSLESS = """
    EvollaModel arctic aria beam bigbird_pegasus canary chatlm cohere_asr ernie4_5
    ernie4_5_moe flex_olmo fuyu glm glm4 glm4_moe glm4_moe_lite glm4v glm4v_moe glm_image
    glmasr got_ocr2 gpt_bigcode gradium_phonon_tts granite granitemoe granitemoehybrid
    granitemoeshared h2ovl_chat hyperclovax hyperclovax_vlm internlm2 internlm3 iquestcoder
    jamba kimi_k25 kimi_linear kosmos-2 llava llava_next mimo_v2_flash minicpm3 minicpm_ocr
    minicpmv minicpmv4_6 minicpmv4_7 minimax_m2 ministral ministral3 mistral mistral3
    mistral_large4 mixtral modernbert modernbert-decoder molmo molmo2 nemo_speechlm nemotron
    nvfp4 nystromformer olmo2 olmo3 olmo_hybrid omniasr opencua openvla paddleocr_vl
    pegasus_x persimmon phi3 phi3_v phimoe pix2struct pixtral pocket_tts smolvlm stablelm
    step3_vl umt5 vipllava voxtral voxtral_realtime xlm-roberta-xl
"""
CLASSLESS_TYPES = frozenset(_CLASSLESS.split())

# These types get this class, whatever class the folder names.
FORCED_CLASSES = {
    "hyperclovax_vision_v2": "GPT2",
    "qwen2": "Qwen2",
    "qwen3_5": "Qwen3_5",
    "qwen3_5_moe": "Qwen3_5",
    "qwen3_5_moe_text": "Qwen3_5",
    "qwen4_exp": "Qwen3_5",
    "siglip2": "Siglip2",
}

# These types get this class if the folder names none.
DEFAULT_CLASSES = {
    **dict.fromkeys(["gpt2", "gpt_neo", "gptj", "opt", "phi", "codegen", "starcoder2"], "GPT2"),
    **dict.fromkeys(["gpt_neox", "mamba", "mamba2", "mpt", "olmo", "olmoe", "rwkv"], "GPTNeoX"),
    **dict.fromkeys(["roberta", "bart", "longformer"], "Roberta"),
    **dict.fromkeys(["bert", "distilbert", "electra"], "Bert"),
    **dict.fromkeys(["qwen2_moe", "qwen3", "qwen3_moe"], "Qwen2"),
    **dict.fromkeys(["gemma", "gemma2", "gemma3", "gemma3_text"], "Gemma"),
    **dict.fromkeys(["t5", "mt5"], "T5"),
    "xlm-roberta": "XLMRoberta",
    "llama": "",
}
