"""The base model, from its config and the headers of its weights files."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from servable_lora.artifacts import model_config
from servable_lora.artifacts.base_layers import Experts, Size, Stored, find_layers
from servable_lora.artifacts.pooling import Pooling, read_pooling
from servable_lora.errors import ReadError
from servable_lora.formats.headers import read_header
from servable_lora.formats.small_files import read_object, read_optional
from servable_lora.formats.stored import StoredTensor
from servable_lora.formats.tokenizer_files import read_tokenizer

MODEL_FILES = ("model.safetensors", "pytorch_model.bin")
_EMBEDDINGS = ("embed_tokens", "word_embeddings", "tok_embeddings", "wte", "embed_in", "backbone.embeddings")


class BaseModel(msgspec.Struct, frozen=True, kw_only=True):
    """The model that vLLM loads beneath the adapter."""

    id: str
    """A Hub id, or the absolute path of a folder."""
    revision: str | None = None
    architecture: str | None = None
    dtype: str | None = None
    quantization: str | None = None
    lacks_quantized_weights: bool = False
    """Whether its config names a quantization although all its tensors are ordinary weights."""
    stored_bytes: int | None = None
    """The size of its tensors, if it is quantized."""
    remote_code: bool = False
    """Whether its config comes as code of its own."""
    vocab_size: int | None = None
    """The rows of its embedding."""
    config_vocab_size: int | None = None
    token_count: int | None = None
    """The size of its tokenizer, which need not equal `vocab_size`."""
    chat_templates: tuple[str, ...] | None = None
    """The SHA-256 of each of its templates. Null if it has no tokenizer."""
    tokenizer_sha256: str | None = None
    """Of its `tokenizer.json`, if that is on this machine."""
    tokenizer_error: str | None = None
    """Why one of its tokenizer's files could not be read."""
    tokenizer_needs_transformers_5: bool = False
    has_only_rope_parameters: bool = False
    """Whether its config lacks `rope_theta`, as when transformers 5 has saved it."""
    eos_token: str | None = None
    stop_ids: tuple[int, ...] = ()
    """The further tokens at which its generation config stops."""
    tied_embeddings: bool = False
    labels: int = 2
    """Those of its config, which has two unless it says otherwise."""
    pooling: Pooling | None = None
    """If it is a sentence-transformers model."""
    settings: dict[str, Any] = {}
    """The entries of its config that decide what the language model computes."""
    experts: dict[str, Experts] = {}
    modules: dict[str, Size] = {}
    """Each linear or embedding layer's weight shape. Where quantization hides it, the number of values, or null."""

    @property
    def parameters(self) -> int:
        """The rough number of parameters. Norms and biases are left out, and a tied embedding counts twice."""
        total = 0
        for experts in self.experts.values():
            if experts.shape:
                total += 3 * experts.count * math.prod(experts.shape)
        for size in self.modules.values():
            if isinstance(size, tuple):
                total += math.prod(size)
            elif size:
                total += size
        return total

    @property
    def has_all_shapes(self) -> bool:
        return bool(self.modules) and all(isinstance(size, tuple) for size in self.modules.values())


def read_folder(folder: Path, name: str, revision: str | None = None) -> BaseModel:
    return describe(folder, name, revision, read_entries(folder))


def read_entries(folder: Path) -> dict[str, StoredTensor]:
    """Return every tensor of the model's weights, or nothing if a weights file is missing."""
    entries: dict[str, StoredTensor] = {}
    for file in weights_files(folder):
        entries.update(read_header(file))
    return entries


def weights_files(folder: Path) -> list[Path]:
    """Return the files of the model's weights, or nothing if one of them is missing."""
    for file in MODEL_FILES:
        names = _shard_names(folder, file)
        if all((folder / name).is_file() for name in names):
            return [folder / name for name in sorted(names)]
    return []


def _shard_names(folder: Path, file: str) -> set[str]:
    """Return the names of the shards that `file` is split into, or its own name if no index lists any."""
    index = folder / f"{file}.index.json"
    if index.is_file():
        weight_map = read_object(index).get("weight_map")
        if isinstance(weight_map, dict):
            return {Path(str(name)).name for name in weight_map.values()}
    return {file}


def input_embedding(names: Mapping[str, object]) -> str | None:
    """Return the name of the token embedding among a model's modules or tensors."""
    for name in names:
        if name.removesuffix(".weight").endswith(_EMBEDDINGS):
            return name
    return None


def describe(folder: Path, name: str, revision: str | None, tensors: Mapping[str, Stored]) -> BaseModel:
    """Combine the config and tokenizer in `folder` with the shapes of the model's tensors."""
    config = read_object(folder / "config.json")
    text = _section(config, "text_config") or config
    quantization = _section(config, "quantization_config") or _section(text, "quantization_config")

    modules, experts = find_layers(tensors, quantization)
    embedding = modules.get(input_embedding(modules) or "")
    has_head = any(module.endswith(("lm_head", "output_layer", "embed_out", "output")) for module in modules)
    is_headless = embedding is not None and not has_head
    if is_headless:
        modules["lm_head"] = embedding

    lacks_quantized_weights = False
    if quantization and tensors:
        lacks_quantized_weights = not any(_is_quantized(key, tensor) for key, tensor in tensors.items())

    tokenizer = read_tokenizer(folder)
    fields = {
        "id": name,
        "revision": revision,
        "architecture": _architecture(config),
        "dtype": config.get("dtype") or config.get("torch_dtype") or text.get("dtype") or text.get("torch_dtype"),
        "quantization": quantization.get("quant_method", "unknown") if quantization else None,
        "lacks_quantized_weights": lacks_quantized_weights,
        "stored_bytes": sum(map(_size, tensors.values())) if quantization else None,
        "remote_code": "AutoConfig" in _section(config, "auto_map"),
        "vocab_size": embedding[0] if isinstance(embedding, tuple) else text.get("vocab_size"),
        "config_vocab_size": text.get("vocab_size"),
        "stop_ids": stop_ids(folder),
        "labels": len(_section(config, "id2label")) or 2,
        "settings": model_config.settings(config),
        "has_only_rope_parameters": model_config.has_only_rope_parameters(config),
        "tied_embeddings": is_headless or bool(config.get("tie_word_embeddings", text.get("tie_word_embeddings"))),
    }
    if tokenizer:
        fields |= {
            "token_count": tokenizer.token_count,
            "chat_templates": tokenizer.templates,
            "eos_token": tokenizer.eos_token,
            "tokenizer_sha256": tokenizer.sha256,
            "tokenizer_error": tokenizer.error,
            "tokenizer_needs_transformers_5": tokenizer.needs_transformers_5,
        }

    try:
        base = msgspec.convert(fields, BaseModel)
    except msgspec.ValidationError as error:
        raise ReadError(f"config.json is not a transformers model config ({error})") from error
    return msgspec.structs.replace(base, modules=modules, experts=experts, pooling=read_pooling(folder))


def _architecture(config: dict[str, Any]) -> object:
    architectures = config.get("architectures")
    if isinstance(architectures, list) and architectures:
        return architectures[0]
    return None


def _is_quantized(name: str, tensor: Stored) -> bool:
    """Whether this tensor shows that the model is quantized. If only the KV cache is, only its scales show that."""
    return tensor.dtype not in ("F32", "F16", "BF16") or name.endswith(("_scale", "_scale_inv"))


def _size(tensor: Stored) -> int:
    """Return its bytes. The name of a type has its bits, as in `BF16` or `F8_E4M3`."""
    bits = re.search(r"\d+", tensor.dtype)
    return math.prod(tensor.shape) * (int(bits[0]) if bits else 8) // 8


def _section(config: dict[str, Any], name: str) -> dict[str, Any]:
    section = config.get(name)
    return section if isinstance(section, dict) else {}


def stop_ids(folder: Path) -> list[int]:
    config = read_optional(folder / "generation_config.json") or read_optional(folder / "config.json")
    ids = config.get("eos_token_id")
    if not isinstance(ids, list):
        ids = [ids]
    return [token_id for token_id in ids if type(token_id) is int]
