"""A tiny random model of an architecture: its default config in transformers, with every size made small."""

import re
from pathlib import Path
from typing import Any

import torch
import transformers

_SIZES = {
    **dict.fromkeys(["hidden_size", "word_embed_proj_dim"], 64),
    **dict.fromkeys(["num_hidden_layers", "num_attention_heads", "num_experts_per_tok", "moe_topk", "moe_k"], 2),
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"], 4),
    **dict.fromkeys(["intermediate_size", "moe_intermediate_size", "intermediate_size_mlp", "ffn_dim"], 48),
    **dict.fromkeys(["shared_expert_intermediate_size", "shared_intermediate_size"], 48),
    **dict.fromkeys(["num_key_value_heads", "n_group", "topk_group", "first_k_dense_replace"], 1),
    **dict.fromkeys(["q_lora_rank", "v_head_dim", "query_pre_attn_scalar"], 32),
    "qk_nope_head_dim": 16,
    "logit_scale": 1.0,
    "attn_logit_softcapping": None,  # SGLang's attention for CPUs leaves it out
}
_TEXT = {"head_dim": 32, "vocab_size": 259, "max_position_embeddings": 256, "initializer_range": 0.08}
_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_ENCODER = _SIZES | {
    "depth": 2,
    "num_heads": 2,
    "embed_dim": 64,
    "out_hidden_size": 64,
    "deepstack_visual_indexes": [0],
}
_LATENT = {"num_key_value_heads": 2, "head_dim": 64, "qk_rope_head_dim": 64, "kv_lora_rank": 512}
_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_MOST_PARAMETERS = 50_000_000

# Settings by model type: those that must match the small sizes, and those that SGLang reads from published configs.
_SETTINGS: dict[str, dict[str, Any]] = {
    "apertus": {"rope_parameters": _ROPE},
    "gemma2": {"hidden_act": "gelu_pytorch_tanh"},
    "glm4v(_moe)?": {
        "rope_parameters": _ROPE | {"mrope_section": [2, 3, 3], "partial_rotary_factor": 0.5},
        "use_qk_norm": False,
    },
    "hy_v3": {"first_k_dense_replace": 1, "expert_hidden_dim": 48, "route_norm": True, "qk_norm": True},
    "phi": {"num_key_value_heads": 2},
    r"qwen[\d_]+vl(_moe)?": {"rope_parameters": _ROPE | {"mrope_section": [4, 6, 6]}},
}


def exists(architecture: str) -> bool:
    return architecture.endswith(("ForCausalLM", "ForConditionalGeneration")) and architecture in dir(transformers)


def save(architecture: str, folder: Path, *, tied: bool) -> Any:
    """Save a tiny random model in the folder, and return it as it is loaded from there."""
    model_class = getattr(transformers, architecture)
    config = _small_config(model_class.config_class(), tied)
    with torch.device("meta"):
        if model_class(config).num_parameters() > _MOST_PARAMETERS:
            raise ValueError("its config could not be made small")

    torch.manual_seed(0)
    model_class(config).save_pretrained(folder)
    return model_class.from_pretrained(folder, dtype=torch.float32).eval()


def _small_config(default: Any, tied: bool) -> Any:
    config_class = type(default)
    text_config = default.get_text_config()
    text = _TEXT | _TOKENS | {"tie_word_embeddings": tied} | _known_to(text_config, _SIZES)
    if hasattr(text_config, "kv_lora_rank"):
        text |= _LATENT
    for model_types, settings in _SETTINGS.items():
        if re.fullmatch(model_types, default.model_type):
            text |= settings
            break
    if text_config is default:
        return config_class(**text)

    vision = {"model_type": default.vision_config.model_type, **_known_to(default.vision_config, _ENCODER)}
    text["model_type"] = text_config.model_type
    return config_class(text_config=text, vision_config=vision, tie_word_embeddings=tied)


def _known_to(config: Any, settings: dict[str, Any]) -> dict[str, Any]:
    """Return the settings for which the config has an attribute."""
    return {name: value for name, value in settings.items() if hasattr(config, name)}
