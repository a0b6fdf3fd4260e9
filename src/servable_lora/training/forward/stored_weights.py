"""Read a base model's weights one at a time, under the names that transformers gives them."""

import collections
import functools
import mmap
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from servable_lora.artifacts import keys
from servable_lora.artifacts.base_model import read_entries
from servable_lora.formats.stored import StoredTensor

_DTYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F64": torch.float64,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I32": torch.int32,
    "I64": torch.int64,
    "BOOL": torch.bool,
}
_FUSED: dict[str, list[tuple[str, ...]]] = {
    "gate_up_proj": [("gate_proj", "up_proj"), ("w1", "w3")],
    "down_proj": [("down_proj",), ("w2",)],
    "up_proj": [("up_proj",)],
}
"""The tensors in which transformers 5 holds all experts of a layer, and the stored parts that make up each."""
_4_BIT_STATE = ".quant_state.bitsandbytes__"


class UnreadableWeightsError(Exception):
    """The weights are stored in a form that cannot be read one layer at a time."""


class StoredWeights:
    """The files are mapped into memory, and transformers' own loader gives each tensor its name without copying it.

    The loader would copy what it has to join or unpack. It gets an empty tensor in place of each of those, which takes
    no memory, and the real one is made when it is read.
    """

    def __init__(self, folder: Path, model_class: Any, config: Any, *, fuses_experts: bool) -> None:
        self._maps: dict[Path, mmap.mmap] = {}
        self._makers: dict[int, Callable[[], torch.Tensor]] = {}
        self._stored = {key: self._view(entry) for key, entry in read_entries(folder).items()}
        floats = [tensor for tensor in self._stored.values() if tensor.is_floating_point()]
        if not floats:
            raise UnreadableWeightsError("the base model's weights are not on this machine")
        self._dtype = max(floats, key=torch.Tensor.numel).dtype

        self._unpack_4_bits()
        if fuses_experts:
            self._fuse_experts()
        config.dtype = self._dtype
        loaded, report = model_class.from_pretrained(
            None, config=config, state_dict=self._stored, torch_dtype=self._dtype, output_loading_info=True
        )
        self.missing = set(report["missing_keys"])
        self._tensors: dict[str, torch.Tensor] = loaded.state_dict()

    def read(self, name: str) -> torch.Tensor:
        """Return a tensor in its stored type. Call `release` when it has been used."""
        if name in self.missing or name not in self._tensors:
            raise UnreadableWeightsError(f"the base model's files have no {name}")
        tensor = self._tensors[name]
        maker = self._makers.get(tensor.data_ptr())
        return maker() if maker else tensor

    def release(self) -> None:
        """Stop holding the parts of the files that have been read."""
        for mapped in self._maps.values():
            mapped.madvise(mmap.MADV_DONTNEED)

    def _view(self, entry: StoredTensor) -> torch.Tensor:
        if entry.strides or entry.dtype not in _DTYPES:
            raise UnreadableWeightsError(f"the base model has weights of the type {entry.dtype}")
        dtype = _DTYPES[entry.dtype]
        if entry.start == entry.end:
            return torch.empty(entry.shape, dtype=dtype)

        if entry.path not in self._maps:
            with entry.path.open("rb") as file:
                self._maps[entry.path] = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        values = (entry.end - entry.start) // dtype.itemsize
        return torch.frombuffer(self._maps[entry.path], dtype=dtype, count=values, offset=entry.start).view(entry.shape)

    def _put_off(self, key: str, shape: tuple[int, ...], make: Callable[[], torch.Tensor]) -> None:
        placeholder = torch.empty(shape, dtype=self._dtype)
        self._stored[key] = placeholder
        self._makers[placeholder.data_ptr()] = make

    def _unpack_4_bits(self) -> None:
        packed_keys = [key.partition(_4_BIT_STATE)[0] for key in self._stored if _4_BIT_STATE in key]
        for key in packed_keys:
            from bitsandbytes import functional

            parts = [name for name in self._stored if name.startswith(f"{key}.")]
            fields = {name.removeprefix(f"{key}."): self._stored.pop(name) for name in parts}
            state = functional.QuantState.from_dict(fields, torch.device("cpu"))
            unpack = functools.partial(functional.dequantize_4bit, self._stored[key], state)
            self._put_off(key, tuple(state.shape), unpack)

    def _fuse_experts(self) -> None:
        by_layer: dict[str, dict[int, dict[str, torch.Tensor]]] = collections.defaultdict(dict)
        for key in list(self._stored):
            expert = keys.split_expert(key.removesuffix(".weight"))
            if expert and key.endswith(".weight"):
                layer, number, part = expert
                by_layer[layer].setdefault(number, {})[part] = self._stored.pop(key)

        for layer, by_number in by_layer.items():
            experts = [by_number[number] for number in sorted(by_number)]
            unused = set(experts[0])
            for name, layouts in _FUSED.items():
                for parts in layouts:
                    if unused.issuperset(parts):
                        unused -= set(parts)
                        self._put_off_fusing(
                            f"{layer}.{name}", [[expert[part] for part in parts] for expert in experts]
                        )

    def _put_off_fusing(self, key: str, experts: list[list[torch.Tensor]]) -> None:
        rows = sum(len(part) for part in experts[0])
        shape = (len(experts), rows, experts[0][0].shape[1])

        def fuse() -> torch.Tensor:
            parts = [part for expert in experts for part in expert]
            return torch.cat(parts).view(shape)

        self._put_off(key, shape, fuse)
