"""The base model, from its config and the headers of its weights files."""

import math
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
        """Roughly: norms and biases are left out, and a tied embedding counts twice."""
        experts = (3 * each.count * math.prod(each.shape or (0,)) for each in self.experts.values())
        return sum(experts) + sum(math.prod(s) if isinstance(s, tuple) else s or 0 for s in self.modules.values())

    @property
    def has_all_shapes(self) -> bool:
        return bool(self.modules) and all(isinstance(size, tuple) for size in self.modules.values())


def read_folder(folder: Path, name: str, revision: str | None = None) -> BaseModel:
    return describe(folder, name, revision, read_entries(folder))


def read_entries(folder: Path) -> dict[str, StoredTensor]:
    """Every tensor of the model's weights. Empty unless they are all there."""
    return {key: entry for file in weights_files(folder) for key, entry in read_header(file).items()}


def weights_files(folder: Path) -> list[Path]:
    """The files of the model's weights. Empty unless they are all there."""
    for file in MODEL_FILES:
        index = folder / f"{file}.index.json"
        shards = read_object(index).get("weight_map") if index.is_file() else None
        names = {Path(str(name)).name for name in shards.values()} if isinstance(shards, dict) else {file}
        if all((folder / name).is_file() for name in names):
            return [folder / name for name in sorted(names)]
    return []


def input_embedding(names: Mapping[str, object]) -> str | None:
    """The token embedding among a model's modules or tensors."""
    return next((name for name in names if name.removesuffix(".weight").endswith(_EMBEDDINGS)), None)


def describe(folder: Path, name: str, revision: str | None, tensors: Mapping[str, Stored]) -> BaseModel:
    """Combine the config and tokenizer in `folder` with the shapes of the model's tensors."""
    config = read_object(folder / "config.json")
    text = _section(config, "text_config") or config
    quantization = _section(config, "quantization_config") or _section(text, "quantization_config")
    modules, experts = find_layers(tensors, quantization)
    embedding = modules.get(input_embedding(modules) or "")
    has_head = any(module.endswith(("lm_head", "output_layer", "embed_out", "output")) for module in modules)
    headless = embedding is not None and not has_head
    architectures = config.get("architectures")
    tokenizer = read_tokenizer(folder)
    fields = {
        "id": name,
        "revision": revision,
        "architecture": architectures[0] if isinstance(architectures, list) and architectures else None,
        "dtype": config.get("dtype") or config.get("torch_dtype") or text.get("dtype") or text.get("torch_dtype"),
        "quantization": quantization.get("quant_method", "unknown") if quantization else None,
        "lacks_quantized_weights": bool(quantization and tensors) and not any(map(_is_quantized, tensors.items())),
        "remote_code": "AutoConfig" in _section(config, "auto_map"),
        "vocab_size": embedding[0] if isinstance(embedding, tuple) else text.get("vocab_size"),
        "config_vocab_size": text.get("vocab_size"),
        "token_count": tokenizer and tokenizer.token_count,
        "chat_templates": tokenizer and tokenizer.templates,
        "eos_token": tokenizer and tokenizer.eos_token,
        "stop_ids": stop_ids(folder),
        "tokenizer_sha256": tokenizer and tokenizer.sha256,
        "tokenizer_error": tokenizer and tokenizer.error,
        "labels": len(_section(config, "id2label")) or 2,
        "settings": model_config.settings(config),
        "tied_embeddings": headless or bool(config.get("tie_word_embeddings", text.get("tie_word_embeddings"))),
    }
    try:
        base = msgspec.convert(fields, BaseModel)
    except msgspec.ValidationError as error:
        raise ReadError(f"config.json is not a transformers model config ({error})") from error
    modules |= {"lm_head": embedding} if headless else {}
    return msgspec.structs.replace(base, modules=modules, experts=experts, pooling=read_pooling(folder))


def _is_quantized(entry: tuple[str, Stored]) -> bool:
    """If only the KV cache is quantized, its scales are all that shows it."""
    name, tensor = entry
    return tensor.dtype not in ("F32", "F16", "BF16") or name.endswith(("_scale", "_scale_inv"))


def _section(config: dict[str, Any], name: str) -> dict[str, Any]:
    return section if isinstance(section := config.get(name), dict) else {}


def stop_ids(folder: Path) -> list[int]:
    config = read_optional(folder / "generation_config.json") or read_optional(folder / "config.json")
    ids = config.get("eos_token_id")
    return [each for each in (ids if isinstance(ids, list) else [ids]) if type(each) is int]
