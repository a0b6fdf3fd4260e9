"""Reading the model that is being trained. Nothing here communicates, or needs a parameter's values."""

import re
from collections.abc import Mapping
from typing import Any, cast

import msgspec
import torch
from peft import PeftModel
from peft.tuners.lora import LoraLayer

from servable_lora.artifacts import keys
from servable_lora.artifacts.adapter import SAFETENSORS_FILE, Adapter
from servable_lora.artifacts.base_layers import Shape
from servable_lora.artifacts.base_lookup import as_revision, read_loaded
from servable_lora.artifacts.base_model import BaseModel
from servable_lora.artifacts.evidence import Output
from servable_lora.artifacts.lora_config import CONFIG_FILE, parse_config
from servable_lora.artifacts.pooling import Pooling, pooling_of
from servable_lora.errors import ReadError
from servable_lora.formats.scanning import Tensor
from servable_lora.storage.paths import expanded
from servable_lora.training.upstream import LoraModel

_ADAPTER_PART = re.compile(r"\.(?:lora_\w+|modules_to_save|trainable_tokens_\w+)\.(?P<adapter>[^.]+)")


def lora_model(model: torch.nn.Module) -> LoraModel | None:
    """The model that saves the LoRA adapters, beneath any wrappers. None if there are none."""
    for module in model.modules():
        if isinstance(module, PeftModel) or vars(module).get("_hf_peft_config_loaded"):
            configs = getattr(module, "peft_config", {}).values()
            return (
                cast(LoraModel, module) if configs and all(config.peft_type == "LORA" for config in configs) else None
            )
    return None


def is_adapter_part(name: str) -> bool:
    return bool(_ADAPTER_PART.search(name))


def probed_task(model: LoraModel, *, has_value_head: bool) -> Output | None:
    """What the live model can be asked for in one forward pass."""
    if getattr(model.config, "is_encoder_decoder", False):
        return None
    if model.get_output_embeddings() is not None:
        return "classify" if has_value_head else "generate"
    return "classify" if any(name.rpartition(".")[2] == "score" for name, _ in model.named_modules()) else None


def pooling(outer: Any) -> Pooling | None:
    """Of a sentence-transformers model, which is a sequence of steps."""
    if not any(each.__module__.startswith("sentence_transformers.") for each in type(outer).__mro__):
        return None
    steps: list[Any] = list(outer.children())
    classes = [type(step).__name__ for step in steps]
    config = steps[classes.index("Pooling")].get_config_dict() if "Pooling" in classes else {}
    return pooling_of(classes, config, getattr(steps[0], "modality_config", None))


def adapter_folders(model: LoraModel) -> dict[str, str]:
    """Where `save_pretrained` puts each adapter, relative to the folder that it is given."""
    if isinstance(model, PeftModel):
        return {name: "." if name == "default" else name for name in model.peft_config}
    return dict.fromkeys(model.active_adapters(), ".")


def active_adapters(model: LoraModel) -> list[str]:
    return list(model.active_adapters() if callable(model.active_adapters) else model.active_adapters)


def frozen_adapters(model: LoraModel) -> set[str]:
    trained = {match["adapter"] for name in _trainable(model) if (match := _ADAPTER_PART.search(name))}
    return set(model.peft_config) - trained - set(active_adapters(model))


def lora_layers(model: LoraModel, adapter: str) -> dict[str, Any]:
    """By their names in the adapter's file."""
    layers = ((path, layer) for path, layer in model.named_modules() if isinstance(layer, LoraLayer))
    return {keys.without_prefix(keys.without_wrappers(path)): layer for path, layer in layers if adapter in layer.r}


def unsaved_parameters(model: torch.nn.Module) -> tuple[str, ...]:
    """The parameters that training changes and that no adapter holds."""
    return tuple(name for name in _trainable(model) if not _ADAPTER_PART.search(name) and "_flat_param" not in name)


def _trainable(model: LoraModel | torch.nn.Module) -> list[str]:
    return [keys.without_wrappers(name) for name, parameter in model.named_parameters() if parameter.requires_grad]


class SavedNames:
    """Which entries of the state dict PEFT may put in an adapter's file. The answer is the same on every rank."""

    def __init__(self, model: LoraModel, base_vocab_size: int | None) -> None:
        layers = [layer for layer in (model.get_input_embeddings(), model.get_output_embeddings()) if layer is not None]
        resized = base_vocab_size not in (None, vocab_size(model))
        self.has_embeddings = resized or any(isinstance(layer, LoraLayer) for layer in layers)
        self._biases = any(config.bias != "none" for config in model.peft_config.values())
        names = [name for name, module in model.named_modules() if module in layers] if self.has_embeddings else []
        self._embeddings = tuple(f"{keys.without_wrappers(name)}." for name in names)

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and bool(
            _ADAPTER_PART.search(name)
            or (self._biases and name.endswith(".bias"))
            or (self._embeddings and keys.without_wrappers(name).startswith(self._embeddings))
        )


def vocab_size(model: LoraModel) -> int | None:
    embedding = model.get_input_embeddings()
    layer = next((module for module in embedding.modules() if isinstance(module, torch.nn.Embedding)), None)
    if layer is None:
        return None
    shape = getattr(layer.weight, "ds_shape", layer.weight.shape)
    return int(shape[0] if len(shape) == 2 else layer.num_embeddings)  # FSDP flattens it


def quantization(model: LoraModel) -> str | None:
    config = getattr(model.config, "quantization_config", None)
    method = config.get("quant_method") if isinstance(config, dict) else getattr(config, "quant_method", None)
    return None if method is None else str(getattr(method, "value", method))


def read_base(model: LoraModel, loading: Mapping[str, Any]) -> BaseModel:
    """The base model as the engine will load it: from its files, not as training has changed it. It uses no network.

    `loading` is what is known of the arguments that `from_pretrained` got.
    """
    name = model.config.name_or_path
    if not name:
        raise ReadError("The model was not loaded from a folder or the Hub, so there is no base to serve it on")
    revisions = [getattr(model.config, "_commit_hash", None), loading.get("revision")]
    revisions += [as_revision(config.revision) for config in model.peft_config.values()]
    cache = expanded(folder) if (folder := loading.get("cache_dir")) else None
    try:
        base = read_loaded(name, next(filter(None, revisions), None), cache)
    except ReadError as error:
        raise ReadError(f"The base model {name} could not be read: {error}") from error
    if base.has_all_shapes:
        return base
    # Its weights are quantized. The live layers know the shapes that the files do not show.
    shapes = _layer_shapes(model)
    modules = {
        name: shapes.get(name, size) if not isinstance(size, tuple) else size for name, size in base.modules.items()
    } or dict(shapes)
    return msgspec.structs.replace(base, modules=modules)


def _layer_shapes(model: LoraModel) -> dict[str, Shape]:
    shapes = {}
    for path, module in model.named_modules():
        name = keys.without_prefix(keys.without_wrappers(path)).removesuffix(".base_layer")
        if _ADAPTER_PART.search(name) or keys.is_expert(name):
            continue
        if isinstance(module, torch.nn.Embedding):
            shapes[name] = (module.num_embeddings, module.embedding_dim)
        elif isinstance(getattr(module, "in_features", None), int):
            shapes[name] = (module.out_features, module.in_features)
    return shapes


def planned_adapter(model: LoraModel, name: str) -> Adapter:
    """The adapter that a save will write, with names and shapes but no values."""
    fields = model.peft_config[name].to_dict()
    # PEFT lists every name that a classification head can have. Those without a module are removed after a save.
    if listed := fields["modules_to_save"]:
        paths = [keys.without_wrappers(path) for path, _ in model.named_modules()]
        fields["modules_to_save"] = [each for each in listed if any(path.endswith(each) for path in paths)] or None
    config = parse_config({key: sorted(value) if isinstance(value, set) else value for key, value in fields.items()})
    tensors = {}
    for path, layer in model.named_modules():
        if isinstance(layer, LoraLayer) and name in layer.r:
            a, b = ("lora_A.weight", "lora_B.weight")
            if name in layer.lora_embedding_A:
                a, b = ("lora_embedding_A", "lora_embedding_B")
            path = keys.without_wrappers(path)
            rank = layer.r[name] * getattr(layer, "num_experts", 1)
            tensors[f"{path}.{a}"] = Tensor("F32", (rank, layer.in_features))
            tensors[f"{path}.{b}"] = Tensor("F32", (layer.out_features, rank))
        elif path.rpartition(".")[2] in keys.HEADS and name in getattr(layer, "modules_to_save", ()):
            for inner, part in layer.modules_to_save[name].named_modules(prefix=path):
                if isinstance(part, torch.nn.Linear):
                    key = f"{keys.without_wrappers(inner)}.weight"
                    tensors[key] = Tensor("F32", (part.out_features, part.in_features))
    return Adapter(config, tensors, SAFETENSORS_FILE, file_names=(CONFIG_FILE, SAFETENSORS_FILE))
