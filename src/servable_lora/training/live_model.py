"""Read the model that is being trained. Nothing here communicates with other ranks, or needs a parameter's values."""

import re
from collections.abc import Container, Mapping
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
    """Return the model that saves the LoRA adapters, beneath any wrappers, or None if there are no such adapters."""
    for module in model.modules():
        if isinstance(module, PeftModel) or vars(module).get("_hf_peft_config_loaded"):
            configs = getattr(module, "peft_config", {}).values()
            if configs and all(config.peft_type == "LORA" for config in configs):
                return cast(LoraModel, module)
            return None
    return None


def network(model: LoraModel) -> Any:
    """Return the transformers model, which has the LoRA layers in it."""
    inner = model.get_base_model() if isinstance(model, PeftModel) else model
    return getattr(inner, "_orig_mod", inner)


def is_compiled(outer: torch.nn.Module, model: Any) -> bool:
    """Whether `torch.compile` traces the whole model. It would then compile again when a hook comes or goes."""
    modules = [outer, model, network(model), network(model).base_model]
    return any(hasattr(module, "_orig_mod") or module._compiled_call_impl for module in modules)


def is_adapter_part(name: str) -> bool:
    return bool(_ADAPTER_PART.search(name))


def probed_task(model: LoraModel, *, has_value_head: bool) -> Output | None:
    """Return the kind of output that the live model can give in one forward pass, or None if there is none."""
    if getattr(model.config, "is_encoder_decoder", False):
        return None
    if model.get_output_embeddings() is not None:
        return "classify" if has_value_head else "generate"
    if any(name.rpartition(".")[2] == "score" for name, _ in model.named_modules()):
        return "classify"
    return None


def pooling(outer: torch.nn.Module) -> Pooling | None:
    """Return the pooling of a sentence-transformers model, which is a sequence of steps, or None for another model."""
    if not any(cls.__module__.startswith("sentence_transformers.") for cls in type(outer).__mro__):
        return None

    steps: list[Any] = list(outer.children())
    classes = [type(step).__name__ for step in steps]
    config = {}
    if "Pooling" in classes:
        config = steps[classes.index("Pooling")].get_config_dict()
    return pooling_of(classes, config, getattr(steps[0], "modality_config", None))


def adapter_folders(model: LoraModel) -> dict[str, str]:
    """Return where `save_pretrained` puts each adapter, relative to the folder that it is given."""
    if isinstance(model, PeftModel):
        return {name: "." if name == "default" else name for name in model.peft_config}
    return dict.fromkeys(model.active_adapters(), ".")


def active_adapters(model: LoraModel) -> list[str]:
    if callable(model.active_adapters):
        return list(model.active_adapters())
    return list(model.active_adapters)


def frozen_adapters(model: LoraModel) -> set[str]:
    """Return the adapters that are neither trained nor active."""
    trained = set()
    for name in _trainable(model):
        match = _ADAPTER_PART.search(name)
        if match:
            trained.add(match["adapter"])
    return set(model.peft_config) - trained - set(active_adapters(model))


def trained_adapter(model: LoraModel) -> str | None:
    """Return the first active adapter that is being trained, or else the first active one."""
    trained = {match["adapter"] for match in map(_ADAPTER_PART.search, _trainable(model)) if match}
    active = active_adapters(model)
    return next((name for name in active if name in trained), active[0] if active else None)


def lora_layers(model: LoraModel, adapter: str) -> dict[str, Any]:
    """Return the layers that have this adapter, by their names in the adapter's file."""
    layers = {}
    for path, layer in model.named_modules():
        if isinstance(layer, LoraLayer) and adapter in layer.r:
            layers[keys.without_prefix(keys.without_wrappers(path))] = layer
    return layers


def unsaved_parameters(model: torch.nn.Module, not_optimized: Container[str]) -> tuple[str, ...]:
    """Return the names of the parameters that training changes and that no adapter holds."""
    changing = [name for name in _trainable(model) if name not in not_optimized]
    return tuple(name for name in changing if not is_adapter_part(name) and "_flat_param" not in name)


def not_optimized(model: torch.nn.Module, optimizer: object) -> frozenset[str]:
    """Return the names of the parameters that get gradients, but that the optimizer is known not to hold.

    An optimizer that holds none of them has flat copies, as DeepSpeed's does, and shows nothing.
    """
    held = {id(parameter) for group in getattr(optimizer, "param_groups", ()) for parameter in group["params"]}
    trainable = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    others = [name for name, parameter in trainable.items() if id(parameter) not in held]
    if len(others) == len(trainable):
        return frozenset()
    return frozenset(map(keys.without_wrappers, others))


def _trainable(model: LoraModel | torch.nn.Module) -> list[str]:
    return [keys.without_wrappers(name) for name, parameter in model.named_parameters() if parameter.requires_grad]


class SavedNames:
    """Selects the entries of the state dict that PEFT may put in an adapter's file, the same ones on every rank."""

    def __init__(self, model: LoraModel, base_vocab_size: int | None) -> None:
        layers = [layer for layer in (model.get_input_embeddings(), model.get_output_embeddings()) if layer is not None]
        resized = base_vocab_size not in (None, vocab_size(model))
        self.has_embeddings = resized or any(isinstance(layer, LoraLayer) for layer in layers)
        self._biases = any(config.bias != "none" for config in model.peft_config.values())

        names = []
        if self.has_embeddings:
            names = [name for name, module in model.named_modules() if module in layers]
        self._embeddings = tuple(f"{keys.without_wrappers(name)}." for name in names)

    def __contains__(self, name: object) -> bool:
        if not isinstance(name, str):
            return False
        if is_adapter_part(name):
            return True
        if self._biases and name.endswith(".bias"):
            return True
        return bool(self._embeddings) and keys.without_wrappers(name).startswith(self._embeddings)


def vocab_size(model: LoraModel) -> int | None:
    embedding = model.get_input_embeddings()
    for layer in embedding.modules():
        if isinstance(layer, torch.nn.Embedding):
            shape = getattr(layer.weight, "ds_shape", layer.weight.shape)
            if len(shape) == 2:
                return int(shape[0])
            return int(layer.num_embeddings)  # FSDP has flattened the weight
    return None


def quantization(model: LoraModel) -> str | None:
    config = getattr(model.config, "quantization_config", None)
    method = config.get("quant_method") if isinstance(config, dict) else getattr(config, "quant_method", None)
    if method is None:
        return None
    return str(getattr(method, "value", method))


def read_base(model: LoraModel, loading: Mapping[str, Any]) -> BaseModel:
    """Read the base model as the engine will load it: from its files, not as training has changed it.

    This uses no network. `loading` is what is known of the arguments that `from_pretrained` got.
    """
    name = model.config.name_or_path
    if not name:
        raise ReadError("The model was not loaded from a folder or the Hub, so there is no base to serve it on")

    revisions = [getattr(model.config, "_commit_hash", None), loading.get("revision")]
    revisions += [as_revision(config.revision) for config in model.peft_config.values()]
    revision = next(filter(None, revisions), None)
    cache_dir = loading.get("cache_dir")
    cache = expanded(cache_dir) if cache_dir else None
    try:
        base = read_loaded(name, revision, cache)
    except ReadError as error:
        raise ReadError(f"The base model {name} could not be read: {error}") from error
    if base.has_all_shapes:
        return base

    # Its weights are quantized. The live layers know the shapes that the files do not show.
    shapes = _layer_shapes(model)
    if not base.modules:
        return msgspec.structs.replace(base, modules=dict(shapes))

    modules = dict(base.modules)
    for module, size in base.modules.items():
        if not isinstance(size, tuple):
            modules[module] = shapes.get(module, size)
    return msgspec.structs.replace(base, modules=modules)


def _layer_shapes(model: LoraModel) -> dict[str, Shape]:
    shapes = {}
    for path, module in model.named_modules():
        name = keys.without_prefix(keys.without_wrappers(path)).removesuffix(".base_layer")
        if is_adapter_part(name) or keys.is_expert(name):
            continue
        if isinstance(module, torch.nn.Embedding):
            shapes[name] = (module.num_embeddings, module.embedding_dim)
        elif isinstance(getattr(module, "in_features", None), int):
            shapes[name] = (module.out_features, module.in_features)
    return shapes


def planned_adapter(model: LoraModel, name: str) -> Adapter:
    """Return the adapter that a save will write, with names and shapes but no values."""
    config = parse_config(_planned_config(model, name))
    tensors = _planned_tensors(model, name)
    return Adapter(config, tensors, SAFETENSORS_FILE, file_names=(CONFIG_FILE, SAFETENSORS_FILE))


def _planned_config(model: LoraModel, name: str) -> dict[str, Any]:
    fields = model.peft_config[name].to_dict()

    # PEFT lists every name that a classification head can have. Those without a module are removed after a save.
    listed = fields["modules_to_save"]
    if listed:
        paths = [keys.without_wrappers(path) for path, _ in model.named_modules()]
        existing = [suffix for suffix in listed if any(path.endswith(suffix) for path in paths)]
        fields["modules_to_save"] = existing or None

    return {key: sorted(value) if isinstance(value, set) else value for key, value in fields.items()}


def _planned_tensors(model: LoraModel, name: str) -> dict[str, Tensor]:
    tensors = {}
    for path, layer in model.named_modules():
        if isinstance(layer, LoraLayer) and name in layer.r:
            if name in layer.lora_embedding_A:
                a_name = "lora_embedding_A"
                b_name = "lora_embedding_B"
            else:
                a_name = "lora_A.weight"
                b_name = "lora_B.weight"
            module = keys.without_wrappers(path)
            rank = layer.r[name] * getattr(layer, "num_experts", 1)
            tensors[f"{module}.{a_name}"] = Tensor("F32", (rank, layer.in_features))
            tensors[f"{module}.{b_name}"] = Tensor("F32", (layer.out_features, rank))
        elif path.rpartition(".")[2] in keys.HEADS and name in getattr(layer, "modules_to_save", ()):
            for part_path, part in layer.modules_to_save[name].named_modules(prefix=path):
                if isinstance(part, torch.nn.Linear):
                    key = f"{keys.without_wrappers(part_path)}.weight"
                    tensors[key] = Tensor("F32", (part.out_features, part.in_features))
    return tensors
