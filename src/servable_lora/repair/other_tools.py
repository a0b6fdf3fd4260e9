"""Adapters from mlx-lm and Tinker, whose tensors are LoRA under other names and in another order."""

import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from servable_lora.artifacts import keys
from servable_lora.artifacts.evidence import Repair
from servable_lora.errors import RefusalError
from servable_lora.formats.headers import read_header
from servable_lora.repair.arrays import Array, LazyArray
from servable_lora.repair.editable import EditableAdapter
from servable_lora.text import count

_FUSE = "Merge it with mlx_lm.fuse, and serve the result."
_STACKED = re.compile(r"(.+)\.(?:experts|switch_mlp)\.(w[123]|gate_proj|down_proj|up_proj)\.lora_A\.weight")
_PROJECTIONS = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}


def read_mlx(
    folder: Path, fields: Mapping[str, Any], repairs: list[Repair]
) -> tuple[dict[str, Any], dict[str, LazyArray]]:
    """PEFT's config and tensors. A layer adds `scale * x @ lora_a @ lora_b` (mlx_lm/tuner/lora.py)."""
    settings = fields.get("lora_parameters")
    if fields.get("fine_tune_type", "lora") != "lora" or fields.get("use_dora"):
        raise RefusalError("This MLX adapter is DoRA or a full fine-tune, and not plain LoRA.", _FUSE)
    if not isinstance(settings, dict) or not all(
        type(settings.get(name)) in (int, float) for name in ("rank", "scale")
    ):
        raise RefusalError("The MLX config does not give the rank and scale in lora_parameters.", _FUSE)
    if "lora_layers" in fields and settings.get("alpha", settings["rank"]) != settings["rank"]:
        raise RefusalError("Some early versions of mlx-lm multiply the scale by alpha / rank, and some do not.", _FUSE)
    tensors, modules = {}, set()
    for key, entry in read_header(folder / "adapters.safetensors").items():
        module, _, leaf = key.rpartition(".")
        if leaf not in ("lora_a", "lora_b"):
            raise RefusalError(f"The MLX adapter holds {key}, which is not a LoRA weight.", _FUSE)
        array, name = LazyArray.in_file(entry), keys.lora_keys(module, "embed_tokens" in module)[leaf == "lora_b"]
        tensors[name] = _transposed(array) if len(array.shape) == 2 else array
        modules.add(module)
    repairs.append(Repair("from-mlx", f"Renamed and transposed {count(len(tensors), 'tensor')} from mlx-lm's format."))
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": fields.get("model"),
        "r": settings["rank"],
        "lora_alpha": settings["scale"] * settings["rank"],
        "target_modules": sorted(modules),
    }, tensors


def _transposed(array: LazyArray) -> LazyArray:
    return LazyArray(array.dtype, array.shape[::-1], lambda: array.load().T)


def split_experts(adapter: EditableAdapter) -> None:
    """Both tools keep a projection's experts in one tensor. In Tinker, all of them share its lora_A or its lora_B."""
    tensors, split = dict(adapter.tensors), 0
    for match in filter(None, map(_STACKED.fullmatch, adapter.tensors)):
        names = (match[0], match[0].replace(".lora_A.", ".lora_B."))
        pair = [tensors[name] for name in names if name in tensors and len(tensors[name].shape) == 3]
        if len(pair) < 2 or (sizes := {array.shape[0] for array in pair}) - {1} != {experts := max(sizes)}:
            continue
        parts = (
            {new: old for old, new in _PROJECTIONS.items()} if match[1].endswith("block_sparse_moe") else _PROJECTIONS
        )
        for letter, name, array in zip("AB", names, pair, strict=True):
            whole = tensors.pop(name).load()
            for number in range(experts):
                key = f"{match[1]}.experts.{number}.{parts.get(match[2], match[2])}.lora_{letter}.weight"
                tensors[key] = LazyArray(array.dtype, array.shape[1:], partial(_expert, whole, number))
        split += 1
    if split:
        adapter.tensors = tensors
        adapter.record("split-experts", f"Split {count(split, 'projection')} into LoRA weights for each expert.")


def _expert(whole: Array, number: int) -> Array:
    return whole[number % len(whole)]  # type: ignore[no-any-return]
