"""What the base model in memory is, apart from its files: its first values, and its config. Nothing communicates."""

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
from servable_lora.engines.protocol import Check
from servable_lora.formats.small_files import read_object
from servable_lora.formats.stored import StoredTensor, Values, read_start
from servable_lora.repair.base_weights import BaseWeights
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
    """For a quantized tensor, all that a value can be. Both are relative to the largest of the first `block`."""
    block: int = 0


def sample(model: LoraModel) -> dict[str, Start]:
    """Call it on rank 0, whose shard of a tensor is its start. What FSDP1 has flattened is left out."""
    inits = {name: config.init_lora_weights for name, config in model.peft_config.items()}
    changing = {name for name, init in inits.items() if changes_base(init) or init == "loftq"}
    layers = (layer for layer in model.modules() if isinstance(layer, LoraLayer))
    changed = {layer.get_base_layer() for layer in layers if layer.merged or changing.intersection(layer.r)}
    return {
        _WRAPPER.sub("", keys.without_prefix(keys.without_wrappers(f"{path}.{leaf}"))): start
        for path, module in model.named_modules()
        if module not in changed and not is_adapter_part(f"{path}.-") and (keys.split_expert(path) or (0, 0))[1] == 0
        for leaf, parameter in module.named_parameters(recurse=False)
        if not parameter.requires_grad and (start := _start(module, parameter))
    }


def _start(module: Any, parameter: Any) -> Start | None:
    local = getattr(parameter, "ds_tensor", parameter)
    if getattr(local, "final_location", None) == "nvme" or local.is_meta or not local.numel():
        return None
    local = local.to_local().detach() if hasattr(local, "to_local") else local.data
    if type(local) is not torch.Tensor or not local.is_contiguous() or not local.dim():
        return None
    if state := getattr(parameter, "quant_state", None):  # bitsandbytes: two values in a byte, the high half first
        if getattr(state, "packing_format_for_cpu", False):
            return None
        packed, levels = local.view(-1).view(torch.uint8)[: VALUES // 2].cpu().numpy(), _numpy(state.code)
        return Start(levels[np.stack([packed >> 4, packed & 15], 1).ravel()], (*state.shape,), levels, state.blocksize)
    shape = tuple(getattr(parameter, "ds_shape", parameter.shape))
    first = local.view(-1)[: min(VALUES, shape[-1], local.shape[-1])]
    if type(module).__name__ == "Linear8bitLt" and first.dtype == torch.int8:
        return Start(_numpy(first) / 127, shape, np.linspace(-1, 1, 255), shape[-1])
    return Start(_numpy(first), shape) if first.dtype in _FLOATS else None


def _numpy(tensor: torch.Tensor) -> Values:
    return tensor.to("cpu", torch.float32, copy=True).numpy()


def compare(starts: Mapping[str, Start], check: Check) -> tuple[Fingerprint, WeightComparison | None]:
    """The fingerprint, by the names in the base model's files, and how it compares with them."""
    assert check.base is not None
    files = BaseWeights(check)
    found = {key: start for name, start in starts.items() for key in _keys_in_files(name, start, files)}
    stored = read_starts(check.base, found)
    live = {key: fingerprint.encode(_unquantized(found[key], files.entries[key])) for key in stored}
    return live, fingerprint.compare(live, stored)


def _keys_in_files(name: str, start: Start, files: BaseWeights) -> Iterator[str]:
    """Only where the shapes show that transformers has loaded the tensor without rearranging it."""
    module, _, leaf = name.rpartition(".")
    if files.is_tied_head(name) or (len(start.shape) == 3 and start.shape[1] == start.shape[2]):
        return
    if key := files.key(name):
        yield from [key] * (files.entries[key].shape == start.shape)
    for part in _FIRST_EXPERT.get(leaf, ()) if len(start.shape) == 3 else ():  # it has joined the experts
        if (key := files.key(f"{module}.0.{part}.weight")) and files.entries[key].shape[-1] == start.shape[-1]:
            yield key


def _unquantized(start: Start, entry: StoredTensor) -> Values:
    """If quantizing the stored values gives the live ones, the stored values stand for them."""
    if start.levels is None or (block := read_start(entry, start.block)) is None:
        return start.values
    largest, stored = np.abs(block).max() or 1.0, block[: len(start.values)]
    nearest = np.abs(stored[:, None] / largest - start.levels).min(1)
    is_same = (np.abs(stored / largest - start.values) <= nearest + 2.0**-5).all()  # they may have been rounded first
    return stored if is_same else start.values * largest


def config_overrides(model: LoraModel, folder: Path) -> dict[str, Any]:
    """In the form that vLLM's `--hf-overrides` takes."""
    saved, live = type(model.config).from_pretrained(folder), model.config
    changed = model_config.changes(*(model_config.settings(each.to_dict()) for each in (saved, live)))
    return {"text_config": changed} if changed and "text_config" in read_object(folder / "config.json") else changed
