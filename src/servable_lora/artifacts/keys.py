"""The names of an adapter's tensors."""

import re

PREFIX = "base_model.model."
DOWN_PROJECTIONS = ("down_proj", "w2")
HEADS = ("score", "classifier")

# vllm/lora/utils.py, `parse_fine_tuned_lora_name` and `is_base_embedding_weights`
_LORA_KEY = re.compile(r"(?P<path>.+)\.(?:lora_(?P<linear>[AB])\.weight|lora_embedding_(?P<embedding>[AB]))", re.DOTALL)
_COPIES = (".embed_tokens.base_layer.weight", ".lm_head.base_layer.weight")
_EXPERT = re.compile(r"(.+\.experts)\.([0-9]{1,9})\.([^.]+)")
_LAYER_NUMBER = re.compile(r"(?<=\.)\d+(?=\.|$)")
TOWER = re.compile(r"vis(ion|ual)|audio|image|video|speech|tower|connector|projector|merger|encoder|resampler")
_WRAPPERS = re.compile(r"(?:^|(?<=\.))(?:module|_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")


def split_lora_key(key: str) -> tuple[str, str, bool] | None:
    """A LoRA weight's module path, its letter (A or B), and whether it is an embedding's. None for other tensors."""
    match = _LORA_KEY.fullmatch(key)
    return match and (match["path"], match["linear"] or match["embedding"], bool(match["embedding"]))


def lora_keys(module: str, embedding: bool) -> tuple[str, str]:
    a, b = ("lora_embedding_A", "lora_embedding_B") if embedding else ("lora_A.weight", "lora_B.weight")
    return f"{PREFIX}{module}.{a}", f"{PREFIX}{module}.{b}"


def without_prefix(key: str) -> str:
    return key.replace(PREFIX, "") if key.startswith(PREFIX) else key


def without_wrappers(key: str) -> str:
    """Drop the segments that DDP, FSDP, torch.compile and activation checkpointing add to a path."""
    return _WRAPPERS.sub("", key)


def copied_module(key: str) -> str | None:
    """The module, if this is the copy of a base embedding that PEFT saves beside embedding LoRA."""
    return without_prefix(key).removesuffix(".base_layer.weight") if key.endswith(_COPIES) else None


def is_head(key: str) -> bool:
    """Whether this is the weight or the bias of a classification head."""
    module, _, leaf = key.rpartition(".")
    return leaf in ("weight", "bias") and module.rpartition(".")[2] in HEADS


def is_tower(module: str) -> bool:
    """Whether the name suggests a part outside the language model. For layers that no record covers."""
    return bool(TOWER.search(module))


def is_expert(module: str) -> bool:
    return ".experts." in f".{module}."


def split_expert(module: str) -> tuple[str, int, str] | None:
    """`mlp.experts.3.up_proj` becomes `mlp.experts`, 3 and `up_proj`."""
    match = _EXPERT.fullmatch(module)
    return match and (match[1], int(match[2]), match[3])


def fused_experts(module: str) -> tuple[str, str] | None:
    """The layer and the parameter that vLLM takes a pair from PEFT's `target_parameters` to be on."""
    if not module.endswith((".experts", ".experts.base_layer")):
        return None
    return (
        (module, "down_proj") if module.endswith(".experts") else (module.removesuffix(".base_layer"), "gate_up_proj")
    )


def expert_layer(module: str) -> str | None:
    """The `experts` module that a pair belongs to, in either layout."""
    parts = is_expert(module) and (fused_experts(module) or split_expert(module))
    return parts[0] if parts else None


def any_layer(module: str) -> str:
    """`model.layers.3.mlp.up_proj` becomes `model.layers.*.mlp.up_proj`."""
    return _LAYER_NUMBER.sub("*", module)


def short(key: str) -> str:
    return key.removeprefix(PREFIX).removesuffix(".weight")
