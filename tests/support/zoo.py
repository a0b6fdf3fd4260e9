"""A tiny random model of each of many architectures."""

import torch
import transformers

from tests.support import tiny
from tests.support.sampling import Sample

_EXPERTS = {"num_experts_per_tok": 2, "intermediate_size": 48}
_VISION = tiny.SIZES | {"intermediate_size": 96, "image_size": 32, "patch_size": 16}
_QWEN_VISION = {"depth": 2, "hidden_size": 64, "intermediate_size": 96, "num_heads": 2, "out_hidden_size": 64}
_QWEN_ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 6, 6]}}

TEXT = {
    "llama": {},
    "llama-tied": {"tie_word_embeddings": True},
    "qwen2": {},
    "qwen2-tied": {"tie_word_embeddings": True},
    "qwen3": {},
    "qwen3-tied": {"tie_word_embeddings": True},
    "mistral": {},
    "gemma": {"tie_word_embeddings": True},
    "gemma2": {
        "tie_word_embeddings": True,
        "attn_logit_softcapping": None,
        "query_pre_attn_scalar": 32,
        "hidden_act": "gelu_pytorch_tanh",  # published configs have it, and SGLang reads it
    },
    "gemma3_text": {"tie_word_embeddings": True, "query_pre_attn_scalar": 32},
    "gemma4_text": {
        "tie_word_embeddings": True,
        "attention_k_eq_v": True,
        "layer_types": ["sliding_attention", "full_attention"],
        "global_head_dim": 32,
        "num_global_key_value_heads": 1,
        "hidden_size_per_layer_input": 0,
    },
    "phi": {"num_key_value_heads": 2},
    "phi3": {},
    "granite": {},
    "olmo2": {},
    "cohere": {"tie_word_embeddings": True, "logit_scale": 1.0},
    "glm4": {},
    "smollm3": {},
    "apertus": {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}},
}
MULTIMODAL = {  # the text model's settings, and the rest
    "gemma3": ({"query_pre_attn_scalar": 32}, {"vision_config": _VISION, "mm_tokens_per_image": 4}),
    "smolvlm": ({"model_type": "llama"}, {"vision_config": _VISION, "pad_token_id": 0, "tie_word_embeddings": False}),
    "qwen2_5_vl": (_QWEN_ROPE, {"vision_config": _QWEN_VISION, "tie_word_embeddings": False}),
    "qwen3_vl": (_QWEN_ROPE, {"vision_config": _QWEN_VISION | {"deepstack_visual_indexes": [0]}}),
}
MIXTURES = {
    "qwen3_moe": _EXPERTS | {"num_experts": 4, "moe_intermediate_size": 48},
    "olmoe": _EXPERTS | {"num_experts": 4},
    "qwen2_moe": _EXPERTS | {"num_experts": 4, "moe_intermediate_size": 48, "shared_expert_intermediate_size": 48},
    "glm4_moe": _EXPERTS | {"n_routed_experts": 4, "moe_intermediate_size": 48, "first_k_dense_replace": 0},
    "mixtral": _EXPERTS | {"num_local_experts": 4},
    "gpt_oss": _EXPERTS | {"num_local_experts": 4, "intermediate_size": 96},
}
# PEFT takes the names of a shared expert's layers to mean all experts, so not every kind of sample can be made.
WITH_SHARED_EXPERTS = ["qwen2_moe", "glm4_moe"]
NAMES = [name for name in (*TEXT, *MULTIMODAL, *MIXTURES) if name not in WITH_SHARED_EXPERTS]
SAMPLE = Sample(left_out=r"^(?!(llama|qwen3-tied|phi3|gemma3|qwen3_moe)$)")


def save(name, folder):
    if name not in MULTIMODAL:
        return tiny.save_base(folder, name.removesuffix("-tied"), **(TEXT | MIXTURES)[name])
    text, rest = MULTIMODAL[name]
    tiny.save_tokenizer(folder)
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, text_config=tiny.SETTINGS | text, **rest)
    transformers.AutoModelForImageTextToText.from_config(config).bfloat16().save_pretrained(folder)
    return folder


def load(folder):
    """With the class that saved it."""
    (architecture,) = transformers.AutoConfig.from_pretrained(folder).architectures
    return getattr(transformers, architecture).from_pretrained(folder, dtype=torch.float32)
