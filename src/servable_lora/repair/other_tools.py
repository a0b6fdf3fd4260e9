"""Convert adapters from mlx-lm and Tinker, whose tensors are LoRA under other names and in another order."""

import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from servable_lora.artifacts import keys
from servable_lora.artifacts.evidence import Repair, RepairKind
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
    """Return the config and tensors of an mlx-lm adapter in PEFT's format.

    In mlx-lm, a layer adds `scale * x @ lora_a @ lora_b` (mlx_lm/tuner/lora.py).
    """
    settings = fields.get("lora_parameters")
    if fields.get("fine_tune_type", "lora") != "lora" or fields.get("use_dora"):
        raise RefusalError("This MLX adapter is DoRA or a full fine-tune, and not plain LoRA.", _FUSE)
    if not isinstance(settings, dict) or not _has_rank_and_scale(settings):
        raise RefusalError("The MLX config does not give the rank and scale in lora_parameters.", _FUSE)
    if "lora_layers" in fields and settings.get("alpha", settings["rank"]) != settings["rank"]:
        raise RefusalError("Some early versions of mlx-lm multiply the scale by alpha / rank, and some do not.", _FUSE)

    tensors = {}
    modules = set()
    for key, entry in read_header(folder / "adapters.safetensors").items():
        module, _, leaf = key.rpartition(".")
        if leaf not in ("lora_a", "lora_b"):
            raise RefusalError(f"The MLX adapter holds {key}, which is not a LoRA weight.", _FUSE)
        array = LazyArray.in_file(entry)
        if len(array.shape) == 2:
            array = _transposed(array)
        key_a, key_b = keys.lora_keys(module, embedding="embed_tokens" in module)
        name = key_a if leaf == "lora_a" else key_b
        tensors[name] = array
        modules.add(module)
    repairs.append(
        Repair(
            RepairKind.FROM_MLX.value, f"Renamed and transposed {count(len(tensors), 'tensor')} from mlx-lm's format."
        )
    )

    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": fields.get("model"),
        "r": settings["rank"],
        "lora_alpha": settings["scale"] * settings["rank"],
        "target_modules": sorted(modules),
    }
    return config, tensors


def _has_rank_and_scale(settings: Mapping[str, object]) -> bool:
    return all(type(settings.get(name)) in (int, float) for name in ("rank", "scale"))


def _transposed(array: LazyArray) -> LazyArray:
    return LazyArray(array.dtype, array.shape[::-1], lambda: array.load().T)


def split_experts(adapter: EditableAdapter) -> None:
    """Give each expert its own LoRA weights.

    Both tools keep a projection's experts in one tensor. In Tinker, all of them share its lora_A or its lora_B.
    """
    tensors = dict(adapter.tensors)
    split = 0
    for key_a in adapter.tensors:
        match = _STACKED.fullmatch(key_a)
        if not match:
            continue
        names = (key_a, key_a.replace(".lora_A.", ".lora_B."))
        pair = [tensors[name] for name in names if name in tensors and len(tensors[name].shape) == 3]
        if len(pair) < 2:
            continue
        sizes = {array.shape[0] for array in pair}
        experts = max(sizes)
        if sizes - {1} != {experts}:  # a tensor that the experts share has size 1
            continue

        layer, projection = match.groups()
        part = _part_name(layer, projection)
        for letter, name, array in zip("AB", names, pair, strict=True):
            whole = tensors.pop(name).load()
            for number in range(experts):
                key = f"{layer}.experts.{number}.{part}.lora_{letter}.weight"
                tensors[key] = LazyArray(array.dtype, array.shape[1:], partial(_expert, whole, number))
        split += 1

    if split:
        adapter.tensors = tensors
        adapter.record(
            RepairKind.SPLIT_EXPERTS, f"Split {count(split, 'projection')} into LoRA weights for each expert."
        )


def _part_name(layer: str, projection: str) -> str:
    """Return the name that an expert's projection has in this kind of layer, such as `w1` or `gate_proj`."""
    if layer.endswith("block_sparse_moe"):
        numbered_names = {name: numbered for numbered, name in _PROJECTIONS.items()}
        return numbered_names.get(projection, projection)
    return _PROJECTIONS.get(projection, projection)


def _expert(whole: Array, number: int) -> Array:
    return whole[number % len(whole)]  # type: ignore[no-any-return]
