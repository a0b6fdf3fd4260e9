"""A model that is built from its files alone, and holds the weights of one layer at a time."""

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import peft
import torch
import transformers
from accelerate import init_empty_weights
from peft.utils import load_peft_weights

from servable_lora.artifacts import keys, model_config
from servable_lora.training.forward import outputs
from servable_lora.training.forward.job import Job
from servable_lora.training.forward.outputs import Outputs, Replace
from servable_lora.training.forward.quantized_values import as_quantized, in_8_bits
from servable_lora.training.forward.stored_weights import StoredWeights

_ADAPTER = "default"
_CHUNK_VALUES = 1 << 19
_INT8_OUTLIER = 6.0  # bitsandbytes keeps a feature in 16 bits if it has a larger value


def read_config(job: Job) -> Any:
    model_class = getattr(transformers, job.settings.model_class)
    config = model_class.config_class.from_pretrained(job.base_folder, attn_implementation="eager")
    vars(config).pop("quantization_config", None)  # `StoredWeights` unpacks the weights
    return config


class StreamedModel:
    def __init__(self, job: Job, weights: StoredWeights, overrides: Mapping[str, Any]) -> None:
        self._settings = job.settings
        self._weights = weights
        self._dtype = torch.float32
        self._positions: list[int] = []

        with init_empty_weights():
            network = getattr(transformers, job.settings.model_class)(_with_overrides(read_config(job), overrides))
        self._names = self._replace_parameters(network)
        self._buffers = self._read_buffers(network)
        self._stream_weights(network)
        self._model = _with_adapter(network, job).eval()
        self._model.get_output_embeddings().register_forward_pre_hook(self._at_compared_positions)

    def run(self, ids: Sequence[int], gain: float, like: Outputs, dtype: torch.dtype, replace: Replace) -> Outputs:
        self._dtype = dtype
        self._positions = outputs.compared_positions(len(ids))
        for parameter in self._names:
            self._unload(parameter)
        for buffer, values, is_stored in self._buffers:
            is_rounded = is_stored or self._settings.has_rounded_buffers
            buffer.data = values.to(dtype) if is_rounded else values

        with (
            torch.no_grad(),
            outputs.amplified(self._model, _ADAPTER, gain),
            outputs.keeping_states(self._model, replace) as states,
        ):
            logits = self._model(input_ids=torch.tensor([ids]), use_cache=False).logits[0]
        if len(logits) == len(ids):  # the model has not called its head as a module
            logits = logits[self._positions]
        return outputs.outputs_of(logits, ids, states, like)

    def _replace_parameters(self, network: torch.nn.Module) -> dict[torch.Tensor, str]:
        """Give each parameter a place on the CPU, without values. Return their names."""
        names: dict[torch.Tensor, str] = {}
        for path, module in network.named_modules():
            for leaf, empty in list(module.named_parameters(recurse=False)):
                parameter = torch.nn.Parameter(torch.zeros(()).expand(empty.shape), requires_grad=False)
                module.register_parameter(leaf, parameter)
                names[parameter] = f"{path}.{leaf}".lstrip(".")
        return names

    def _read_buffers(self, network: torch.nn.Module) -> list[tuple[torch.Tensor, torch.Tensor, bool]]:
        """Fill the buffers that the files have. Return each buffer of floats, its values, and whether it is stored."""
        stored_names = network.state_dict().keys() - self._weights.missing
        floats = []
        for name, buffer in network.named_buffers():
            if name in stored_names:
                buffer.data = self._weights.read(name).clone()
            if buffer.is_floating_point():
                floats.append((buffer, buffer.float().clone(), name in stored_names))
        return floats

    def _stream_weights(self, network: Any) -> None:
        """Make each layer, and each module outside of the layers, read its weights when it is called."""
        head = network.get_output_embeddings()
        units = {layer: list(layer.parameters()) for layer in outputs.layers_of(network).values()}
        in_layers = {module for layer in units for module in layer.modules()}
        for module in network.modules():
            if type(module) is torch.nn.Linear:
                module.forward = functools.partial(self._linear, module)  # type: ignore[method-assign]
            if module not in in_layers:
                units[module] = list(module.parameters(recurse=False))

        for module, parameters in units.items():
            if module is head and type(head) is torch.nn.Linear:
                head.forward = functools.partial(self._head, head)  # type: ignore[method-assign]
            elif isinstance(module, torch.nn.Embedding) and module is network.get_input_embeddings():
                module.forward = functools.partial(self._embed, module, module.forward)  # type: ignore[method-assign]
            elif parameters:
                module.register_forward_pre_hook(functools.partial(self._before, parameters))
                module.register_forward_hook(functools.partial(self._after, parameters))

    def _at_compared_positions(self, _head: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> torch.Tensor:
        return inputs[0][:, self._positions]

    def _before(self, parameters: Sequence[torch.Tensor], *_: object) -> None:
        for parameter in parameters:
            parameter.data = self._values(parameter)
            self._weights.release()

    def _after(self, parameters: Sequence[torch.Tensor], *_: object) -> None:
        for parameter in parameters:
            self._unload(parameter)

    def _unload(self, parameter: torch.Tensor) -> None:
        """A module that reads another's weights then gets NaN, and not a wrong number that could pass for a fault."""
        parameter.data = torch.full((), torch.nan, dtype=self._dtype).expand(parameter.shape)

    def _values(self, parameter: torch.Tensor) -> torch.Tensor:
        name = self._names[parameter]
        values = self._weights.read(name)
        quantization = self._settings.quantized.get(name)
        if quantization:
            values = as_quantized(values, quantization)
        return values.to(self._dtype, copy=True)

    def _embed(
        self, layer: torch.nn.Embedding, forward: Callable[..., torch.Tensor], ids: torch.Tensor
    ) -> torch.Tensor:
        """Run the embedding on a table that has only the rows for these ids."""
        needed, rows = ids.unique(return_inverse=True)  # type: ignore[no-untyped-call]
        stored = self._weights.read(self._names[layer.weight])
        table = torch.empty(len(needed), stored.shape[1], dtype=self._dtype)
        for row, token in enumerate(needed.tolist()):
            table[row] = stored[token]
            self._weights.release()

        unloaded = layer.weight.data
        layer.weight.data = table
        layer.padding_idx = None  # it is for gradients, and would be outside of this table
        output = forward(rows)
        layer.weight.data = unloaded
        return output

    def _linear(self, layer: torch.nn.Linear, inputs: torch.Tensor) -> torch.Tensor:
        """Compute in float32 and round the result, as a GPU does. Most CPUs are slow in 16 bits."""
        quantization = self._settings.quantized.get(self._names[layer.weight])
        wide = inputs.float()
        if quantization and quantization.kind == "int8" and self._dtype != torch.float32:
            is_outlier = wide.abs() > _INT8_OUTLIER
            wide = torch.where(is_outlier, wide, in_8_bits(wide.masked_fill(is_outlier, 0)))
        bias = None if layer.bias is None else layer.bias.float()
        return torch.nn.functional.linear(wide, layer.weight.float(), bias).to(inputs.dtype)

    def _head(self, head: torch.nn.Linear, inputs: torch.Tensor) -> torch.Tensor:
        """Compute the logits from a part of the vocabulary at a time, since the head can be larger than a layer."""
        stored = self._weights.read(self._names[head.weight])
        parts = []
        for rows in torch.split(stored, max(_CHUNK_VALUES // stored.shape[1], 1)):
            parts.append(torch.nn.functional.linear(inputs.float(), rows.to(self._dtype).float()))
            self._weights.release()
        logits = torch.cat(parts, -1)
        if head.bias is not None:
            logits += self._values(head.bias)
        return logits.to(inputs.dtype)


def _with_overrides(config: Any, overrides: Mapping[str, Any]) -> Any:
    config = copy.deepcopy(config)
    text_config = config.get_text_config()
    for name, value in overrides.get("text_config", overrides).items():
        if name == model_config.ROPE and not hasattr(text_config, name):  # transformers 4
            text_config.rope_theta = value.get("rope_theta", text_config.rope_theta)
            text_config.rope_scaling = value
        else:
            setattr(text_config, name, value)
    return config


def _with_adapter(network: torch.nn.Module, job: Job) -> Any:
    saved = load_peft_weights(str(job.adapter_folder), device="cpu")
    tensors = {keys.without_wrappers(key): tensor for key, tensor in saved.items() if ".lora_" in key}
    config = peft.PeftConfig.from_pretrained(str(job.adapter_folder))
    config.init_lora_weights = True  # any other would read or change the base weights
    if not isinstance(config.target_modules, str):
        config.target_modules = {keys.without_wrappers(name) for name in config.target_modules or ()}
    config.task_type = None
    config.modules_to_save = None
    model = peft.get_peft_model(network, config)
    peft.set_peft_model_state_dict(model, tensors)
    return model
