"""More tiny models, for forward passes through vLLM. Each is its default config with every size made small."""

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from tests.support import tiny

_SMALL = {
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"], 4),
    **dict.fromkeys(["num_experts_per_tok", "moe_topk", "moe_k", "linear_num_value_heads"], 2),
    **dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size", "shared_intermediate_size"], 48),
    **dict.fromkeys(["intermediate_size", "intermediate_size_mlp", "ffn_dim"], 48),
    **dict.fromkeys(["n_group", "topk_group", "first_k_dense_replace", "linear_num_key_heads"], 1),
    **dict.fromkeys(["q_lora_rank", "kv_lora_rank", "v_head_dim", "linear_key_head_dim", "linear_value_head_dim"], 32),
    **dict.fromkeys(["qk_nope_head_dim", "qk_rope_head_dim", "rotary_dim"], 16),
    "word_embed_proj_dim": 64,
}
_ENCODER = tiny.SIZES | {"intermediate_size": 96, "depth": 2, "num_heads": 2, "embed_dim": 64, "out_hidden_size": 64}
_ALL_HEADS = {"num_key_value_heads": 2}
# vLLM uses its latent attention only at the published sizes.
_LATENT = _ALL_HEADS | {"head_dim": 64, "qk_rope_head_dim": 64, "kv_lora_rank": 512}
_SIGMOID = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
_TIED = {"tie_word_embeddings": True}


def _sections(*sections, **more):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(sections), **more}}


_AS_THEY_ARE = """
    arcee cwm ernie4_5 ernie4_5_moe exaone4 exaone_moe flex_olmo glm gpt_bigcode granite_swa granitemoe granitemoe_swa
    granitemoeshared hunyuan_v1_dense hunyuan_v1_moe hyperclovax internlm3 iquestcoder jais2 kolibri1 mellum ministral3
    nemotron olmo olmo3 opt seed_oss stablelm starcoder2
"""
_NOT_REGISTERED = "bitnet helium ministral nanochat solar_open"  # vLLM falls back on its Transformers back end
TEXT = {
    **{name: {} for name in (_AS_THEY_ARE + _NOT_REGISTERED).split()},
    **dict.fromkeys(["axk1", "deepseek_v2", "minicpm3", "youtu"], _LATENT),
    **dict.fromkeys(["gpt_neox", "gptj", "persimmon"], _ALL_HEADS),
    **dict.fromkeys(["qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"], _HYBRID),
    "afmoe": {"score_func": "sigmoid", "route_norm": True, "n_group": 1, "topk_group": 1},
    "cohere2": _TIED | {"logit_scale": 1.0},
    "deepseek_v3": _LATENT | _SIGMOID,
    "glm4_moe_lite": _LATENT | _SIGMOID | {"first_k_dense_replace": 1},
    "hy_v3": {"first_k_dense_replace": 1, "expert_hidden_dim": 48, "route_norm": True, "qk_norm": True},
    "llama4_text": {"num_experts_per_tok": 1},
    "minimax_m2": {"rotary_dim": 32, "scoring_func": "sigmoid", "use_routing_bias": True},
    "nemotron_h": {"layers_block_type": ["attention", "mlp", "moe"], "moe_shared_expert_intermediate_size": 48},
    "vaultgemma": _TIED | {"query_pre_attn_scalar": 32},
}
MULTIMODAL = {  # the text model's settings
    **{name: {} for name in ["idefics3", "internvl", "llava", "llava_next", "llava_next_video", "mistral3"]},
    "glm4v": _sections(2, 3, 3, partial_rotary_factor=0.5),
    "glm4v_moe": _sections(2, 3, 3, partial_rotary_factor=0.5) | {"use_qk_norm": False},
    "qwen2_vl": _sections(4, 6, 6),
    **dict.fromkeys(["qwen3_5", "qwen3_5_moe"], _HYBRID | _sections(2, 1, 1, partial_rotary_factor=0.25)),
}
NAMES = [*TEXT, *MULTIMODAL]


def _small(default, sizes):
    return {name: value for name, value in sizes.items() if hasattr(default, name)}


def save(name, folder):
    default = transformers.AutoConfig.for_model(name)
    text = tiny.SETTINGS | {"tie_word_embeddings": False} | _small(default.get_text_config(), _SMALL)
    if name in TEXT:
        return tiny.save_base(folder, name, **text | TEXT[name])
    text |= {"model_type": default.text_config.model_type, **MULTIMODAL[name]}
    vision = {"model_type": default.vision_config.model_type, **_small(default.vision_config, _ENCODER)}
    rest = _small(default, {"projection_dim": 64, "hidden_size": 64, "pad_token_id": 0, "vocab_size": tiny.VOCAB_SIZE})
    config = type(default)(
        text_config=text, vision_config=vision, tie_word_embeddings=text["tie_word_embeddings"], **rest
    )
    tiny.save_tokenizer(folder)
    torch.manual_seed(0)
    getattr(transformers, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES[name])(config).bfloat16().save_pretrained(folder)
    return folder
