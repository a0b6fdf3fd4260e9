"""Compare the base model in memory with its files, by its first values and its config.

Nothing here communicates with other ranks.
"""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from peft.tuners.lora import LoraLayer

from servable_lora.artifacts import fingerprint, keys, model_config
from servable_lora.artifacts.base_lookup import read_starts
from servable_lora.artifacts.fingerprint import VALUES, Fingerprint, WeightComparison
from servable_lora.artifacts.lora_config import changes_base
from servable_lora.formats.small_files import read_object
from servable_lora.formats.stored import StoredTensor, Values, read_start
from servable_lora.repair.base_weights import BaseWeights
from servable_lora.rules import Check
from servable_lora.training.live_model import is_adapter_part
from servable_lora.training.upstream import LoraModel

_FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_WRAPPER = re.compile(r"\.(base_layer|original_module|token_adapter)(?=\.)")
_FIRST_EXPERT = {"gate_up_proj": ("gate_proj", "w1"), "down_proj": ("down_proj", "w2")}


class Start(NamedTuple):
    """The first values of one frozen tensor."""

    values: Values
    shape: tuple[int, ...]
    levels: Values | None = None
    """For a quantized tensor, every value that an element can have.

    Both `values` and `levels` are then relative to the largest of the first `block` values.
    """
    block: int = 0


def sample(model: LoraModel) -> dict[str, Start]:
    """Return the first values of each frozen base tensor, by its name.

    Call this on rank 0, whose shard holds the start of each tensor. Tensors that FSDP1 has flattened are left out.
    """
    changed_modules = _changed_modules(model)
    starts = {}
    for path, module in model.named_modules():
        if module in changed_modules or is_adapter_part(f"{path}.-") or _is_later_expert(path):
            continue
        for leaf, parameter in module.named_parameters(recurse=False):
            if parameter.requires_grad:
                continue
            start = _start(module, parameter)
            if start is not None:
                name = keys.without_prefix(keys.without_wrappers(f"{path}.{leaf}"))
                starts[_WRAPPER.sub("", name)] = start
    return starts


def _changed_modules(model: LoraModel) -> set[torch.nn.Module]:
    """Return the base layers whose weights an adapter has changed, by a merge or by its initialization."""
    inits = {name: config.init_lora_weights for name, config in model.peft_config.items()}
    changing_adapters = {name for name, init in inits.items() if changes_base(init) or init == "loftq"}
    layers = (layer for layer in model.modules() if isinstance(layer, LoraLayer))
    return {layer.get_base_layer() for layer in layers if layer.merged or changing_adapters.intersection(layer.r)}


def _is_later_expert(path: str) -> bool:
    """Whether the module belongs to an expert other than the first of its layer."""
    expert = keys.split_expert(path)
    if expert is None:
        return False
    _, number, _ = expert
    return number != 0


def _start(module: torch.nn.Module, parameter: Any) -> Start | None:
    """Return the parameter's first values, or None if this rank cannot read them."""
    local = getattr(parameter, "ds_tensor", parameter)
    if getattr(local, "final_location", None) == "nvme" or local.is_meta or not local.numel():
        return None
    local = local.to_local().detach() if hasattr(local, "to_local") else local.data
    if type(local) is not torch.Tensor or not local.is_contiguous() or not local.dim():
        return None

    quant_state = getattr(parameter, "quant_state", None)
    if quant_state:
        return _start_in_4_bits(local, quant_state)

    shape = tuple(getattr(parameter, "ds_shape", parameter.shape))
    first = local.view(-1)[: min(VALUES, shape[-1], local.shape[-1])]
    if type(module).__name__ == "Linear8bitLt" and first.dtype == torch.int8:
        return Start(_numpy(first) / 127, shape, np.linspace(-1, 1, 255), shape[-1])
    if first.dtype in _FLOATS:
        return Start(_numpy(first), shape)
    return None


def _start_in_4_bits(local: torch.Tensor, quant_state: Any) -> Start | None:
    """Unpack the first values of a bitsandbytes tensor, which has two values in a byte, the high half first."""
    if getattr(quant_state, "packing_format_for_cpu", False):
        return None

    packed = local.view(-1).view(torch.uint8)[: VALUES // 2].cpu().numpy()
    levels = _numpy(quant_state.code)
    codes = np.stack([packed >> 4, packed & 15], 1).ravel()
    return Start(levels[codes], tuple(quant_state.shape), levels, quant_state.blocksize)


def _numpy(tensor: torch.Tensor) -> Values:
    return tensor.to("cpu", torch.float32, copy=True).numpy()


def compare(starts: Mapping[str, Start], check: Check) -> tuple[Fingerprint, WeightComparison | None]:
    """Return the live model's fingerprint, by the names in the base model's files, and how it compares with them."""
    assert check.base is not None
    files = BaseWeights(check)
    starts_by_key = {}
    for name, start in starts.items():
        for key in _keys_in_files(name, start, files):
            starts_by_key[key] = start

    stored = read_starts(check.base, starts_by_key)
    live = {key: fingerprint.encode(_unquantized(starts_by_key[key], files.entries[key])) for key in stored}
    return live, fingerprint.compare(live, stored)


def _keys_in_files(name: str, start: Start, files: BaseWeights) -> Iterator[str]:
    """Yield the keys of the stored tensors that should begin with the same values as this live tensor.

    A key is yielded only if the shapes show that transformers has loaded the tensor without rearranging it.
    """
    module, _, leaf = name.rpartition(".")
    is_3d = len(start.shape) == 3
    if files.is_tied_head(name) or (is_3d and start.shape[1] == start.shape[2]):
        return

    key = files.key(name)
    if key and files.entries[key].shape == start.shape:
        yield key

    if is_3d:  # transformers has joined the experts
        for part in _FIRST_EXPERT.get(leaf, ()):
            key = files.key(f"{module}.0.{part}.weight")
            if key and files.entries[key].shape[-1] == start.shape[-1]:
                yield key


def _unquantized(start: Start, entry: StoredTensor) -> Values:
    """Return the live values on the scale of the stored ones.

    If quantizing the stored values gives the live ones, the stored values are returned in their place.
    """
    if start.levels is None:
        return start.values
    block = read_start(entry, start.block)
    if block is None:
        return start.values

    largest = np.abs(block).max() or 1.0
    stored = block[: len(start.values)]
    nearest = np.abs(stored[:, None] / largest - start.levels).min(1)
    is_same = (np.abs(stored / largest - start.values) <= nearest + 2.0**-5).all()  # they may have been rounded first
    if is_same:
        return stored
    return start.values * largest


def config_overrides(model: LoraModel, folder: Path) -> dict[str, Any]:
    """Return the live settings that differ from the config in `folder`, in the form of vLLM's `--hf-overrides`."""
    saved_config = type(model.config).from_pretrained(folder)
    saved = model_config.settings(saved_config.to_dict())
    live = model_config.settings(model.config.to_dict())

    changed = model_config.changes(saved, live)
    if changed and "text_config" in read_object(folder / "config.json"):
        return {"text_config": changed}
    return changed
