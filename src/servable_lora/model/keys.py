"""The names of an adapter's tensors."""

import re

PREFIX = "base_model.model."

# vllm/lora/utils.py, `parse_fine_tuned_lora_name` and `is_base_embedding_weights` (0.30 to 0.35)
_FACTOR = re.compile(r"(?P<path>.+)\.(?:lora_(?P<linear>[AB])\.weight|lora_embedding_(?P<embedding>[AB]))", re.DOTALL)
_COPIES = (".embed_tokens.base_layer.weight", ".lm_head.base_layer.weight")
_WRAPPERS = re.compile(r"(?:^|(?<=\.))(?:module|_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")


def split_factor(key: str) -> tuple[str, str, bool] | None:
    """A LoRA factor's path, its letter, and whether it is an embedding's. None for any other tensor."""
    match = _FACTOR.fullmatch(key)
    return match and (match["path"], match["linear"] or match["embedding"], bool(match["embedding"]))


def without_prefix(key: str) -> str:
    return key.replace(PREFIX, "") if key.startswith(PREFIX) else key


def without_wrappers(key: str) -> str:
    """Drop the segments that DDP, FSDP, torch.compile and activation checkpointing add to a path."""
    return _WRAPPERS.sub("", key)


def copied_module(key: str) -> str | None:
    """The module, if this is the copy of a base embedding that PEFT saves beside embedding LoRA."""
    return without_prefix(key).removesuffix(".base_layer.weight") if key.endswith(_COPIES) else None


def is_expert(module: str) -> bool:
    return "experts" in module.split(".")


def any_layer(module: str) -> str:
    """`model.layers.3.mlp.up_proj` becomes `model.layers.*.mlp.up_proj`."""
    return re.sub(r"(?<=\.)\d+(?=\.)", "*", module)


def short(key: str) -> str:
    return key.removeprefix(PREFIX).removesuffix(".weight")
