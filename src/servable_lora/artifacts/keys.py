"""The names of an adapter's tensors."""

import re

PREFIX = "base_model.model."
DOWN_PROJECTIONS = ("down_proj", "w2")
HEADS = ("score", "classifier")

# vllm/lora/utils.py, `parse_fine_tuned_lora_name` and `is_base_embedding_weights`
_LORA_KEY = re.compile(r"(?P<path>.+)\.(?:lora_(?P<linear>[AB])\.weight|lora_embedding_(?P<embedding>[AB]))", re.DOTALL)
LORA_ENDINGS = ((".lora_A.weight", ".lora_B.weight", False), (".lora_embedding_A", ".lora_embedding_B", True))
"""How the keys of a pair end, and whether it is then for an embedding."""
_COPIES = (".embed_tokens.base_layer.weight", ".lm_head.base_layer.weight")
_EXPERT = re.compile(r"(.+\.experts)\.([0-9]{1,9})\.([^.]+)")
_LAYER_NUMBER = re.compile(r"(?<=\.)\d+(?=\.|$)")
TOWER = re.compile(r"vis(ion|ual)|audio|image|video|speech|tower|connector|projector|merger|encoder|resampler")
_WRAPPERS = re.compile(r"(?:^|(?<=\.))(?:module|_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")


def split_lora_key(key: str) -> tuple[str, str, bool] | None:
    """Return a LoRA weight's module path, its letter (A or B), and whether it belongs to an embedding.

    Return None for any other tensor.
    """
    match = _LORA_KEY.fullmatch(key)
    if match is None:
        return None
    letter = match["linear"] or match["embedding"]
    return match["path"], letter, bool(match["embedding"])


def lora_keys(module: str, embedding: bool) -> tuple[str, str]:
    path = f"{PREFIX}{module}"
    if embedding:
        return f"{path}.lora_embedding_A", f"{path}.lora_embedding_B"
    return f"{path}.lora_A.weight", f"{path}.lora_B.weight"


def without_prefix(key: str) -> str:
    if not key.startswith(PREFIX):
        return key
    return key.replace(PREFIX, "")


def without_wrappers(key: str) -> str:
    """Drop the segments that DDP, FSDP, torch.compile and activation checkpointing add to a path."""
    return _WRAPPERS.sub("", key)


def copied_module(key: str) -> str | None:
    """Return the module's name, if this key is the copy of a base embedding that PEFT saves beside embedding LoRA."""
    if not key.endswith(_COPIES):
        return None
    return without_prefix(key).removesuffix(".base_layer.weight")


def is_head(key: str) -> bool:
    """Whether this is the weight or the bias of a classification head."""
    module, _, leaf = key.rpartition(".")
    return leaf in ("weight", "bias") and module.rpartition(".")[2] in HEADS


def is_tower(module: str) -> bool:
    """Whether the name suggests a part outside the language model. Use it for layers that no record covers."""
    return bool(TOWER.search(module))


def is_expert(module: str) -> bool:
    return ".experts." in f".{module}."


def split_expert(module: str) -> tuple[str, int, str] | None:
    """Split a name like `mlp.experts.3.up_proj` into `mlp.experts`, 3 and `up_proj`."""
    match = _EXPERT.fullmatch(module)
    if match is None:
        return None
    return match[1], int(match[2]), match[3]


def fused_experts(module: str) -> tuple[str, str] | None:
    """Return the layer and the parameter to which vLLM assigns a pair from PEFT's `target_parameters`."""
    if module.endswith(".experts"):
        return module, "down_proj"
    if module.endswith(".experts.base_layer"):
        return module.removesuffix(".base_layer"), "gate_up_proj"
    return None


def expert_layer(module: str) -> str | None:
    """Return the `experts` module that a pair belongs to, in either layout."""
    if not is_expert(module):
        return None
    parts = fused_experts(module) or split_expert(module)
    return parts[0] if parts else None


def any_layer(module: str) -> str:
    """Replace layer numbers with `*`, so that `model.layers.3.mlp.up_proj` becomes `model.layers.*.mlp.up_proj`."""
    return _LAYER_NUMBER.sub("*", module)


def short(key: str) -> str:
    return key.removeprefix(PREFIX).removesuffix(".weight")
