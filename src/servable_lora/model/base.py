"""The base model, from its config and its safetensors headers."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec

from servable_lora.errors import ReadError
from servable_lora.model import keys
from servable_lora.model.tokenizer import read_token_count
from servable_lora.model.weights import Entry, read_header

Shape = tuple[int, int]


class BaseModel(msgspec.Struct, frozen=True, kw_only=True):
    """The model that vLLM loads beneath the adapter."""

    id: str
    """A Hub id, or the absolute path of a folder."""
    revision: str | None = None
    architecture: str | None = None
    dtype: str | None = None
    quantization: str | None = None
    vocab_size: int | None = None
    token_count: int | None = None
    """The size of its tokenizer, which need not equal `vocab_size`."""
    tied_embeddings: bool = False
    modules: dict[str, Shape | None] = {}
    """Each linear or embedding layer's weight shape, or null where quantization hides it. Experts are left out."""


def read_folder(folder: Path, name: str, revision: str | None = None) -> BaseModel:
    entries = read_entries(folder)
    return describe(folder, name, revision, ((key, entry.shape) for key, entry in entries.items()))


def read_entries(folder: Path) -> dict[str, Entry]:
    """Every tensor of the model's weights. Empty unless they are all there, as safetensors."""
    index = folder / "model.safetensors.index.json"
    shards = _read_json(index).get("weight_map") if index.is_file() else None
    names = {str(name) for name in shards.values()} if isinstance(shards, dict) else {"model.safetensors"}
    if not all((folder / name).is_file() for name in names):
        return {}
    return {key: entry for name in sorted(names) for key, entry in read_header(folder / name).items()}


def describe(folder: Path, name: str, revision: str | None, shapes: Iterable[tuple[str, tuple[int, ...]]]) -> BaseModel:
    """Combine the config and tokenizer in `folder` with the shapes of the model's tensors."""
    config = _read_json(folder / "config.json")
    text = config["text_config"] if isinstance(config.get("text_config"), dict) else config
    quantization = config.get("quantization_config")
    modules = _modules(shapes)
    embedding = next((shape for module, shape in modules.items() if module.endswith("embed_tokens")), None)
    tied = embedding is not None and not any(module.endswith("lm_head") for module in modules)
    architectures = config.get("architectures")
    fields = {
        "id": name,
        "revision": revision,
        "architecture": architectures[0] if isinstance(architectures, list) and architectures else None,
        "dtype": config.get("dtype") or config.get("torch_dtype"),
        "quantization": quantization.get("quant_method", "unknown") if isinstance(quantization, dict) else None,
        "vocab_size": embedding[0] if embedding else text.get("vocab_size"),
        "token_count": read_token_count(folder),
        "tied_embeddings": tied or bool(config.get("tie_word_embeddings")),
        "modules": {**modules, "lm_head": embedding} if tied else modules,
    }
    try:
        return msgspec.convert(fields, BaseModel)
    except msgspec.ValidationError as error:
        raise ReadError(f"config.json is not a transformers model config ({error})") from error


def _modules(shapes: Iterable[tuple[str, tuple[int, ...]]]) -> dict[str, Shape | None]:
    modules: dict[str, Shape | None] = {}
    packed = set()
    for key, shape in sorted(shapes):
        module, _, leaf = key.rpartition(".")
        if keys.is_expert(module):
            continue
        if leaf == "weight" and len(shape) == 2:
            modules[module] = (shape[0], shape[1])
        elif leaf in ("qweight", "weight_packed"):  # GPTQ and AWQ; compressed-tensors
            packed.add(module)
        elif leaf == "absmax":  # bitsandbytes, 4-bit
            packed.add(module.removesuffix(".weight"))
    return {**modules, **dict.fromkeys(sorted(packed))}


def _read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise ReadError(f"it has no {path.name}") from None
    except (OSError, ValueError, RecursionError) as error:
        raise ReadError(f"its {path.name} cannot be read ({error})") from error
    if not isinstance(content, dict):
        raise ReadError(f"its {path.name} does not hold a JSON object")
    return content
